"""Staged copies: padded or reordered copies of tensors, at the start of a workspace."""

from collections.abc import Sequence
from itertools import accumulate, cycle
from math import prod

from convtune.core.dtypes import ITEMSIZE
from convtune.core.problem import Shape

# Each copy, and the library's workspace after the copies, is aligned like a new allocation.
_ALIGNMENT = 512


def offsets(shapes: Sequence[Shape | None], *dtypes: str) -> list[int]:
    """Return the byte at which each copy starts, and then their end. None stands for no copy.

    Give one dtype for all copies, or one for each.
    """
    pairs = zip(shapes, cycle(dtypes))
    sizes = (0 if shape is None else prod(shape) * ITEMSIZE[dtype] for shape, dtype in pairs)
    return list(accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))
