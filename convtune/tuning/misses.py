"""Saying why a problem is not in the cache."""

from convtune.backends.base import Backend
from convtune.cache.entry import Entry, split_key
from convtune.cache.store import open_store
from convtune.config import Settings
from convtune.problem import Problem


def explain_miss(backend: Backend, problem: Problem, settings: Settings) -> str:
    store = open_store(settings.cache_dir)
    key = Entry.blank(backend.environment, problem.pass_, problem.key).key
    start = f"{problem} is not in the cache for {backend.name}, and on_miss is 'error'."
    if entry := store.get(key):
        searched = "; ".join(_width(s.effort, s.workspace_limit) for s in entry.searches)
        return (
            f"{start} It was tuned with {searched}, which has no answer for "
            f"{_width(settings.effort, settings.workspace_limit)}, "
            f"deterministic={settings.deterministic}."
        )
    wanted = split_key(key)
    others = (differences(wanted, fields) for fields in map(split_key, store.all_keys()))
    nearest = min(filter(None, others), key=_distance, default=None)
    if nearest is None:
        return f"{start} The cache ({store.place}) has no entries: run 'convtune warm'."
    listing = (f"{name} is {ours} here, {theirs} there" for name, (ours, theirs) in nearest.items())
    return f"{start} The nearest entry differs: {'; '.join(listing)}."


def _width(effort: str | None, limit: int | None) -> str:
    return f"effort={effort or 'any'}, workspace_limit={'any' if limit is None else limit}"


def differences(ours: dict[str, str], theirs: dict[str, str]) -> dict[str, tuple[str, str]]:
    names = dict.fromkeys([*ours, *theirs])
    pairs = {name: (ours.get(name, "absent"), theirs.get(name, "absent")) for name in names}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _distance(
    found: dict[str, tuple[str, str]],
) -> tuple[int, int, list[tuple[str, tuple[str, str]]]]:
    """Count fields, then axes. The same layer's other passes are warmed with it, so come last."""
    axes = sum(
        a != b
        for ours, theirs in found.values()
        for a, b in zip(ours.split("x"), theirs.split("x"), strict=False)
    )
    return 2 * len(found) + ("pass" in found), axes, sorted(found.items())
