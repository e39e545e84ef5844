"""Giving freed memory back to the system. glibc keeps blocks of up to 32 MiB until it is asked."""

import ctypes
import sys
import weakref
from collections.abc import Callable
from functools import partial


def _malloc_trim() -> Callable[..., object]:
    function = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    if function is None:
        return id  # does nothing
    # As a weak reference's callback it is given that reference, which the C function ignores.
    function.argtypes = [ctypes.c_size_t, ctypes.py_object]
    return partial(function, 0)


_trim = _malloc_trim()
_references: set[weakref.ref[object]] = set()


class _Trimmer:
    pass


def trim() -> None:
    _trim(None)


def trimmer() -> object:
    """Return an object that trims as it is freed. That runs no Python, so Ctrl-C is safe."""
    made = _Trimmer()
    _references.difference_update([old for old in list(_references) if old() is None])
    _references.add(weakref.ref(made, _trim))  # a callback runs only if its reference lives
    return made
