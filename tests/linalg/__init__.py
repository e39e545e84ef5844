"""Batched linear algebra, on every device."""
