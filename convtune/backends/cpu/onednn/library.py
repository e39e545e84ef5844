"""Finding oneDNN, and its C interface through ctypes."""

import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import suppress
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import Any

from convtune.core import address_space
from convtune.core.interrupts import Finalized
from convtune.errors import UnsupportedError

_FILES = {"darwin": "libdnnl.3.dylib", "win32": "dnnl.dll"}
_CPU_ENGINE = 1
_OUT_OF_MEMORY = 1
_SEQUENTIAL, _OPENMP, _SYCL = 1, 2, 512  # runtimes that oneDNN can be built for
_OWNED = (
    "stream",
    "memory_desc",
    "memory",
    "post_ops",
    "primitive_attr",
    "primitive_desc",
    "primitive",
)
_P, _NEW = c_void_p, POINTER(c_void_p)


class _Version(ctypes.Structure):
    _fields_ = (
        ("release", c_int * 3),
        ("commit", c_char_p),
        ("cpu_runtime", c_uint),
        ("gpu_runtime", c_uint),
    )


# Every function returns a status, unless it is in _RESULTS.
_ARGUMENTS: dict[str, list[Any]] = {
    "version": [],
    "set_primitive_cache_capacity": [c_int],
    "engine_create": [_NEW, c_int, c_size_t],
    "stream_create": [_NEW, _P, c_uint],
    "memory_desc_create_with_strides": [_NEW, c_int, _P, c_int, _P],
    "memory_desc_create_with_tag": [_NEW, c_int, _P, c_int, c_int],
    "memory_desc_clone": [_NEW, _P],
    "memory_desc_equal": [_P, _P],
    "memory_desc_get_size": [_P],
    "memory_create": [_NEW, _P, _P, _P],
    "memory_set_data_handle": [_P, _P],
    "primitive_attr_create": [_NEW],
    "primitive_attr_set_scratchpad_mode": [_P, c_int],
    "primitive_attr_set_fpmath_mode": [_P, c_int],
    "primitive_attr_set_post_ops": [_P, _P],
    "post_ops_create": [_NEW],
    "post_ops_append_sum": [_P, c_float, c_int, c_int],
    "post_ops_append_eltwise": [_P, c_int, c_float, c_float],
    "convolution_forward_primitive_desc_create": [_NEW, _P, c_int, c_int, *[_P] * 9],
    "convolution_backward_data_primitive_desc_create": [_NEW, _P, c_int, *[_P] * 9],
    "convolution_backward_weights_primitive_desc_create": [_NEW, _P, c_int, *[_P] * 10],
    "reorder_primitive_desc_create": [_NEW, *[_P] * 5],
    "primitive_desc_next_impl": [_P],
    "primitive_desc_query": [_P, c_int, c_int, POINTER(c_char_p)],
    "primitive_desc_query_md": [_P, c_int, c_int],
    "primitive_create": [_NEW, _P],
    "primitive_execute": [_P, _P, c_int, _P],
    **{f"{kind}_destroy": [_P] for kind in _OWNED},
}
_RESULTS = {
    "version": POINTER(_Version),
    "memory_desc_get_size": c_size_t,
    "primitive_desc_query_md": _P,
}


class Argument(ctypes.Structure):
    _fields_ = (("role", c_int), ("memory", c_void_p))


class Library:
    """oneDNN's C functions, as attributes without the prefix ``dnnl_``."""

    def __init__(self, native: ctypes.CDLL) -> None:
        self.native = native
        for name, arguments in _ARGUMENTS.items():
            function = getattr(native, f"dnnl_{name}")
            function.argtypes, function.restype = arguments, _RESULTS.get(name, c_int)
            setattr(self, name, function)
        version = self.version().contents
        self.release = tuple(version.release)
        # The threads of TBB and SYCL cannot be limited from here, and SYCL's streams do not wait.
        if version.cpu_runtime not in (_SEQUENTIAL, _OPENMP) or version.gpu_runtime == _SYCL:
            raise UnsupportedError("this oneDNN is not built for OpenMP")
        self._threaded = version.cpu_runtime == _OPENMP
        self.gets_team(2)  # raises AttributeError now, if OpenMP's functions cannot be reached
        # That cache knows an implementation by its place in the list, and miscounts after a hit. It
        # then gives one implementation's kernel to another, whose filter has a different layout.
        check(self.set_primitive_cache_capacity(0), "to empty its cache")
        self.engine = c_void_p()
        check(self.engine_create(byref(self.engine), _CPU_ENGINE, 0), "start")

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)

    def gets_team(self, threads: int) -> bool:
        """Tell whether OpenMP is sure to grant the calling thread a team of this size.

        oneDNN divides its work beforehand. In a smaller team it leaves the missing threads'
        shares undone, or waits for those threads for ever.
        """
        return threads == 1 or (
            self._threaded
            and not self.native.omp_in_parallel()
            and not self.native.omp_get_dynamic()
            and self.native.omp_get_thread_limit() >= threads
            and self.native.omp_get_max_active_levels() > 0
        )

    def new(self, kind: str, function: str, *arguments: Any) -> "Owned":
        made = Owned()
        check(getattr(self, function)(byref(made.pointer), *arguments), function)
        made.when_freed(getattr(self, f"{kind}_destroy"), made.pointer)
        return made


class Owned(Finalized):
    """A oneDNN object that is destroyed with this wrapper. ctypes passes it as its pointer."""

    def __init__(self) -> None:
        self.pointer = self._as_parameter_ = c_void_p()


def check(status: int, action: str) -> None:
    if status == _OUT_OF_MEMORY:
        raise MemoryError(f"oneDNN ran out of memory in {action}")
    if status:
        raise UnsupportedError(f"oneDNN refused {action}, with status {status}")


def dims(values: Any) -> Any:
    """Return an array of 12 dimensions, all of which oneDNN reads whatever the rank."""
    return (c_int64 * 12)(*values)


def _places() -> Iterator[str]:
    """Yield the paths where a wheel or conda puts the library, then its bare file name."""
    file = _FILES.get(sys.platform, "libdnnl.so.3")
    # A wheel's lib folder is two above its site-packages, whatever pip's prefix was.
    sites = [Path(place) for place in map(str, sys.path) if place.endswith("-packages")]
    for prefix in (Path(sys.prefix), *(place.parent.parent.parent for place in sites)):
        for folder in ("lib", "Library/bin"):
            if (path := Path(prefix, folder, file)).exists():
                yield str(path)
    yield file


@functools.cache
def load() -> Library | None:
    """Return the first usable oneDNN, or None if there is none."""
    if not address_space.has_room(address_space.ONEDNN_LIBRARY):
        return None  # the library might load, and leave no room for a convolution
    for place in _places():
        with suppress(OSError, AttributeError, UnsupportedError):
            library = Library(ctypes.CDLL(place))
            if library.release[0] == 3:
                return library
    return None
