"""Looking through the local cache and the shared sources together."""

from convtune.cache.entry import Entry, count_environments, merge
from convtune.cache.fit import same_hardware
from convtune.cache.shared import Source, open_sources
from convtune.cache.store import open_store
from convtune.config import Settings


def lookup(key: str, settings: Settings, refresh: bool = False) -> Entry | None:
    """Return what all layers know of a key, merged."""
    local = open_store(settings.cache_dir).get(key, refresh)
    sources = open_sources(settings.shared)
    found = _shared(sources, key)
    if sources and not found:
        # The line that was wanted may be out of order, or damaged: the user must hear of that.
        for source in sources:
            source.validate()
        found = _shared(sources, key)
    found += [local] if local else []
    return merge(*found) if found else None


def all_keys(settings: Settings) -> list[str]:
    shared = (source.all_keys() for source in open_sources(settings.shared))
    return sorted(set(open_store(settings.cache_dir).all_keys()).union(*shared))


def other_versions(entry: Entry, settings: Settings) -> list[Entry]:
    """Return the entries of the same problem on the same hardware, with other libraries."""
    store = open_store(settings.cache_dir)
    environments = set(store.environments())
    for source in open_sources(settings.shared):
        alike = (key for key in source.all_keys() if key.endswith(entry.problem))
        environments.update(count_environments(alike))
    keys = (
        entry._replace(environment=environment).key
        for environment in sorted(environments)
        if environment != entry.environment and same_hardware(environment, entry.environment)
    )
    return [other for key in keys if (other := lookup(key, settings))]


def troubles(settings: Settings) -> list[str]:
    """Return why shared bundles are left out, if any are."""
    return [trouble for source in open_sources(settings.shared) for trouble in source.troubles]


def _shared(sources: list[Source], key: str) -> list[Entry]:
    return [entry for source in sources for entry in source.get(key)]
