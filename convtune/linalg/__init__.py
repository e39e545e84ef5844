"""Factorizations and solvers for stacks of matrices, on the CPU and on GPUs."""

from convtune.linalg.solvers import inv, lstsq, lu_factor, lu_solve, qr, solve, solve_triangular
from convtune.linalg.status import LinAlgError

__all__ = [
    "LinAlgError",
    "inv",
    "lstsq",
    "lu_factor",
    "lu_solve",
    "qr",
    "solve",
    "solve_triangular",
]
