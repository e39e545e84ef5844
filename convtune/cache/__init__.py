"""The persistent cache of searches."""
