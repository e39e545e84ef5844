"""Choosing an algorithm: from the cache, by a search, or by the heuristic."""
