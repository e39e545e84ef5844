"""Batched linear algebra on cuBLAS."""
