"""A filter that never changes, together with the forms into which candidates have packed it."""

from collections.abc import Hashable

import numpy as np

from convtune import backends
from convtune.backends.base import Backend, Candidate
from convtune.backends.device import Array
from convtune.core.dtypes import epilogue_dtype
from convtune.core.problem import NCHW, memory_axes
from convtune.core.strides import is_dense, read_order
from convtune.errors import DeviceError
from convtune.interop.arrays import spec_of

# Each input size may choose another packing. On the CPU the oldest form makes way for a new one.
# A GPU has only a few packings, and drops none: a stream or a CUDA graph may still be reading it.
MOST_FORMS = 6


class FrozenFilter:
    """Its own copies of a filter, a bias and scales, for use from any thread and on any stream.

    ``w`` is a NumPy or CuPy array with the axes K, C, spatial. The plan of a frozen problem takes
    this object as its second operand.
    """

    def __init__(
        self, w: Array, bias: Array | None = None, scales: Array | None = None, copy: bool = True
    ) -> None:
        """Without ``copy``, the caller promises that ``w`` never changes, so it may be kept."""
        spec = spec_of(w, "w")
        self.backend = backend = spec.backend
        self.order = read_order([(spec.shape, spec.strides)], spec.dtype.itemsize, NCHW)
        with backend.active():
            if backend.capturing():
                raise DeviceError(
                    "a filter cannot be frozen during CUDA graph capture, which only records its "
                    "copy; freeze it before the capture"
                )
            w = w.transpose(memory_axes(w.ndim, self.order))
            is_usable = spec.aligned and is_dense(w.shape, w.strides, w.dtype.itemsize)
            self._dense = w if is_usable and not copy else backend.dense_copy(w)
            self.bias = None if bias is None else backend.dense_copy(bias).reshape(-1)
            backend.synchronize()  # the next call may be on another stream
        self.scales = None if scales is None else kept_scales(backend, scales, w.dtype.name)
        self.w = _with_logical_axes(self._dense, self.order)
        self.factors: Array | None = None  # on a CPU, w is multiplied by these as it is packed
        # Each packed form with its address, by the problem's order and the candidate's packing.
        self.forms: dict[tuple[str, Hashable], tuple[Array, int]] = {}

    def packed_for(self, candidate: Candidate, order: str) -> Array:
        """Return the candidate's second operand for a problem in ``order``.

        The filter's device must be current. Two threads may both pack, and one form is kept.
        """
        key, backend = (order, candidate.packing), self.backend
        if found := self.forms.get(key):
            return found[0]
        packed = candidate.pack(self._in_order(order))
        if backend.capturing():
            return packed  # it is written only when the graph runs, so other calls cannot use it
        backend.synchronize()
        packed = self.forms.setdefault(key, (packed, backend.pointer(packed)))[0]
        if backend.name == "cpu":
            for old in list(self.forms)[:-MOST_FORMS]:
                self.forms.pop(old, None)
        return packed

    def _in_order(self, order: str) -> Array:
        with np.errstate(under="ignore"):
            w = self.w if self.factors is None else self.w * self.factors
        w = w.transpose(memory_axes(w.ndim, order))
        return w if is_dense(w.shape, w.strides, w.dtype.itemsize) else self.backend.dense_copy(w)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the plain filter alone: a packed form may not suit the next machine."""
        with self.backend.active():
            dense, bias, scales = (
                None if array is None else self.backend.download(array)
                for array in (self._dense, self.bias, self.scales)
            )
        return restore, (self.backend.name, dense, self.order, bias, scales)


def kept_scales(backend: Backend, scales: Array, dtype: str) -> Array:
    """Copy an alpha for each filter into the epilogue's dtype, for later use on any stream."""
    with backend.active():
        if backend.capturing():
            raise DeviceError(
                "alpha cannot be copied during CUDA graph capture; make the plan beforehand"
            )
        kept = backend.converted(scales, np.dtype(epilogue_dtype(dtype))).reshape(-1)
        backend.synchronize()
    return kept


def restore(
    device: str, dense: Array, order: str, bias: Array | None, scales: Array | None = None
) -> FrozenFilter:
    """Rebuild a pickled filter on its device. Pickles name this function."""
    backend = backends.by_name(device)
    with backend.active():
        w = _with_logical_axes(backend.upload(dense), order)
        bias, scales = (None if a is None else backend.upload(a) for a in (bias, scales))
        return FrozenFilter(w, bias, scales)


def _with_logical_axes(dense: Array, order: str) -> Array:
    return dense.transpose(tuple(map(memory_axes(dense.ndim, order).index, range(dense.ndim))))
