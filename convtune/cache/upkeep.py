"""Finding the entries that are of no more use here."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from convtune.cache.entry import parts_of_key
from convtune.cache.fit import same_hardware
from convtune.cache.store import Store


class Unused(NamedTuple):
    """Keys, by the reason why no call on this machine can hit them."""

    damaged: list[str]
    other_versions: list[str]  # of this machine's hardware, with other libraries
    other_hardware: list[str]


def unused(store: Store, devices: Iterable[Mapping[str, str]]) -> Unused:
    here = [tuple(sorted(environment.items())) for environment in devices]
    found = Unused(store.damaged_keys(), [], [])
    for key in sorted(set(store.all_keys()) - set(found.damaged)):
        environment = parts_of_key(key)[0]
        if environment not in here:
            ours = any(same_hardware(environment, own) for own in here)
            (found.other_versions if ours else found.other_hardware).append(key)
    return found
