"""The persistent cache of searches, and the bundles that carry it to other machines."""

from convtune.cache.exchange import entries, export, load, merge, pull, push

__all__ = ["entries", "export", "load", "merge", "pull", "push"]
