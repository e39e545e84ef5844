"""Workloads in every format, many devices, and what the choices look like."""
