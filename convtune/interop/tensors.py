"""PyTorch's tensors as NumPy or CuPy arrays on the same memory, and back.

Views are made from the pointer. ``Tensor.numpy`` lacks bfloat16 and forbids resizing the storage
ever after, and DLPack costs several times as much.
"""

import functools
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convtune import backends, config
from convtune.backends.base import Backend
from convtune.backends.cuda import interop
from convtune.backends.device import Array
from convtune.core.dtypes import numpy_dtype
from convtune.core.problem import NCHW, Shape, dense_strides
from convtune.errors import ArgumentError, ArgumentTypeError
from convtune.interop import torch_internals

current_stream = torch_internals.current_stream


def gpu_index(tensor: Tensor) -> int | None:
    return tensor.get_device() if tensor.is_cuda else None


def backend_of(tensor: Tensor) -> Backend:
    index = gpu_index(tensor)
    return backends.host(1) if index is None else backends.gpus().backends[index]


@functools.cache
def dtype_of(dtype: torch.dtype) -> np.dtype[Any]:
    return numpy_dtype(str(dtype).removeprefix("torch."))


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def refuse_gradient(tensor: Tensor, name: str) -> None:
    """Refuse a tensor that needs a gradient, which a function of arrays would lose."""
    if (tensor.requires_grad and torch.is_grad_enabled()) or torch_internals.has_tangent(tensor):
        raise ArgumentError(
            f"{name} is a tensor that requires grad, and this function would drop its gradient; "
            "use convtune.torch, or detach the tensor"
        )


def as_array(tensor: Tensor, name: str) -> Array:
    """Return a view of a tensor, or a copy if the tensor is lazily conjugated or negated."""
    if not (tensor.is_cpu or (tensor.is_cuda and torch.version.hip is None)):
        raise ArgumentError(f"{name} is on the device {tensor.device}; expected the CPU or CUDA")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise ArgumentTypeError(f"{name} is a sparse or nested tensor; expected a dense one")
    try:
        dtype = dtype_of(tensor.dtype)
    except TypeError:
        wanted = "a plain integer, as from int_repr()" if tensor.is_quantized else "a float"
        raise ArgumentTypeError(f"{name} has the dtype {tensor.dtype}; expected {wanted}") from None
    tensor = resolved(tensor)
    strides = tuple(step * dtype.itemsize for step in tensor.stride())
    try:
        return view(tensor, tuple(tensor.shape), strides, dtype)
    except RuntimeError as error:
        raise ArgumentTypeError(
            f"{name} is a tensor without memory of its own ({error}); use convtune.torch"
        ) from error


def resolved(tensor: Tensor) -> Tensor:
    """Return a tensor whose memory holds its values."""
    if tensor.is_conj() or tensor.is_neg() or torch_internals.is_zero_tensor(tensor):
        return tensor.clone()
    return tensor


class _HostMemory:
    """Describes memory to NumPy. A view keeps this object alive, and with it the storage."""

    def __init__(self, owner: object, interface: dict[str, Any]) -> None:
        self.owner, self.__array_interface__ = owner, interface


def view(tensor: Tensor, shape: Shape, strides: Shape, dtype: np.dtype[Any]) -> Array:
    """Return an array that starts at a tensor's first element. Strides are in bytes."""
    pointer, index, storage = tensor.data_ptr(), gpu_index(tensor), tensor.untyped_storage()
    if not pointer and 0 not in shape:
        raise RuntimeError("its storage is empty")
    if index is not None:
        size = storage.nbytes() - (pointer - storage.data_ptr()) if pointer else 0
        block = interop.Block(pointer, size, index, storage)
        return interop.load().view(block, shape, strides, dtype)
    if not pointer:
        return np.empty(shape, dtype)
    interface = {"data": (pointer, False), "shape": shape, "strides": strides, "version": 3}
    interface["typestr"] = f"|V{dtype.itemsize}"
    return np.asarray(_HostMemory(storage, interface)).view(dtype)


def dense_view(tensor: Tensor, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Return a C-contiguous array on the memory of a dense tensor."""
    strides = tuple(step * dtype.itemsize for step in dense_strides(shape, NCHW))
    return view(tensor, shape, strides, dtype)


class CudaMemory:
    """Gives a plan PyTorch's stream and allocator on one GPU."""

    def __init__(self, device: torch.device, index: int) -> None:
        self._index = index
        self._bytes = functools.partial(torch.empty, dtype=torch.uint8, device=device)
        self._is_usable = backends.gpus().runtime.stream_is_usable

    def usual_stream(self) -> int | None:
        stream = current_stream(self._index)
        return stream if self._is_usable(self._index, stream) else None

    def scratch(self, size: int) -> tuple[Tensor, int]:
        try:
            block = self._bytes(size)
        except torch.OutOfMemoryError as error:
            raise MemoryError(str(error)) from error
        return block, block.data_ptr()


class Loan:
    """Makes NumPy or CuPy work use PyTorch's stream and allocator, or its count of CPU threads."""

    def __init__(self, like: Tensor) -> None:
        self._like, self._index = like, gpu_index(like)
        # Weak references, so that memory which a search frees goes back to PyTorch at once.
        self._storages: list[weakref.ref[torch.UntypedStorage]] = []

    def active(self) -> AbstractContextManager[None]:
        if self._index is None:
            return config.following(torch.get_num_threads())
        return self._on_gpu(self._index)

    @contextmanager
    def _on_gpu(self, index: int) -> Iterator[None]:
        borrowing = interop.load().borrowing(current_stream(index), self._allocate, _empty_cache)
        with backends.gpus().backends[index].active(), borrowing:
            yield

    def _allocate(self, size: int) -> interop.Block:
        assert self._index is not None
        storage = CudaMemory(self._like.device, self._index).scratch(size)[0].untyped_storage()
        self._storages.append(weakref.ref(storage))
        return interop.Block(storage.data_ptr(), size, self._index, storage)

    def as_tensor(self, array: Array) -> Tensor:
        """Return a tensor on a result's memory."""
        dtype, size = getattr(torch, array.dtype.name), array.dtype.itemsize
        if not array.size:
            return self._like.new_empty(array.shape, dtype=dtype)
        if self._index is None:
            is_foreign = dtype in (torch.bfloat16, torch.float8_e4m3fn)  # to NumPy
            carrier = array.view(f"i{size}") if is_foreign else array
            return torch.from_numpy(carrier).view(dtype)
        pointer = backends.gpus().runtime.locate(array)[1]
        for storage in (self._like.untyped_storage(), *(found() for found in self._storages)):
            if storage is not None and 0 <= pointer - storage.data_ptr() < storage.nbytes():
                offset = (pointer - storage.data_ptr()) // size
                strides = [step // size for step in array.strides]
                blank = torch.empty(0, dtype=dtype, device=self._like.device)
                return blank.set_(storage, offset, array.shape, strides)
        with self.active():
            copy = backend_of(self._like).dense_copy(array)
        return self.as_tensor(copy)


def _empty_cache() -> None:
    if torch_internals.empties_cache_after_search():
        torch.cuda.empty_cache()


def mark_written(tensor: Tensor, name: str) -> None:
    """Let autograd notice that a tensor which it has saved is about to change."""
    if tensor.is_conj() or tensor.is_neg():
        raise ArgumentError(f"{name} is a conjugated or negated view; expected a plain tensor")
    torch.autograd.graph.increment_version(tensor)
