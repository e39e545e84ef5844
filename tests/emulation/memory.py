"""Device memory: arrays that can be viewed but not read, and pointers that can be checked."""

import ctypes
import threading
import weakref
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

# Every search allocates a block as large as L2, and touching all of it would slow the tests.
_MOST_POISONED = 2**23


class DeviceArray:
    """The part of ``cupy.ndarray`` that launches nothing. Any other use of it is an error."""

    def __init__(self, values, device):
        self.values, self.device = values, device
        self.shape, self.strides, self.dtype = values.shape, values.strides, values.dtype
        self.size, self.ndim, self.nbytes = values.size, values.ndim, values.nbytes
        self.flags = SimpleNamespace(c_contiguous=values.flags.c_contiguous)

    def reshape(self, *shape):
        return DeviceArray(self.values.reshape(*shape, copy=False), self.device)

    def transpose(self, *axes):
        return DeviceArray(self.values.transpose(*axes), self.device)

    def view(self, dtype):
        assert "float8" not in str(dtype), "CuPy has no float8"
        return DeviceArray(self.values.view(dtype), self.device)

    def __getitem__(self, index):
        parts = index if isinstance(index, tuple) else (index,)
        assert all(isinstance(part, slice | int | None) or part is ... for part in parts)
        return DeviceArray(self.values[parts if ... in parts else (*parts, ...)], self.device)

    def __array__(self, *args, **kwargs):
        raise TypeError("implicit read of device memory from the host")

    __bool__ = __float__ = __iter__ = __array__


class Region(NamedTuple):
    """Memory as a kernel knows it: by address, which keeps nothing alive."""

    pointer: int
    shape: tuple
    strides: tuple
    dtype: np.dtype

    @classmethod
    def of(cls, array):
        assert isinstance(array, DeviceArray), f"{type(array)} is not on the device"
        return cls(array.values.ctypes.data, array.shape, array.strides, array.dtype)

    @classmethod
    def of_bytes(cls, pointer, size):
        return cls(pointer, (size,), (1,), np.dtype(np.uint8))


class Allocation(NamedTuple):
    size: int
    device: int
    stream: int


class Memory:
    def __init__(self):
        self.live = {}
        self._lasting = {}  # what comes with a handle, and so does not count as used
        self.capacity = float("inf")
        self.largest_block = float("inf")
        self.peak = 0
        self.foreign = threading.local()  # its block, if any, stands for all unknown addresses
        self._lock = threading.RLock()

    @property
    def used(self):
        return sum(block.size for block in self.live.copy().values())

    def allocate(self, shape, dtype, device, stream):
        size = int(np.prod(shape, dtype=np.int64)) * np.dtype(dtype).itemsize
        if size > self.largest_block or self.used + size > self.capacity:
            raise MemoryError(f"out of memory allocating {size} bytes")
        buffer = np.empty(size + 512, np.uint8)
        buffer[:_MOST_POISONED] = 0xFF
        offset = -buffer.ctypes.data % 512
        pointer = buffer.ctypes.data + offset
        with self._lock:
            self.live[pointer] = Allocation(size, device, stream)
            self.peak = max(self.peak, self.used)
        weakref.finalize(buffer, self.live.pop, pointer)
        return DeviceArray(buffer[offset : offset + size].view(dtype).reshape(shape), device)

    def lasting_zeros(self, size, device):
        zeros = np.zeros(size + 512, np.uint8)
        pointer = zeros.ctypes.data + -zeros.ctypes.data % 512
        self._lasting[pointer] = Allocation(size, device, 0), zeros
        return pointer

    def allocation(self, pointer, size=1):
        lasting = {start: block for start, (block, _) in self._lasting.copy().items()}
        for start, block in (self.live | lasting).items():
            if start <= pointer and pointer + size <= start + block.size:
                return block
        if hasattr(self.foreign, "block"):
            return self.foreign.block
        raise AssertionError(f"illegal access: {size} bytes at {pointer:#x} are not allocated")

    def open(self, region, device):
        """Return a region as a NumPy array, if all of it is allocated on the device."""
        if 0 in region.shape:
            return np.empty(region.shape, region.dtype)
        reach = [(n - 1) * step for n, step in zip(region.shape, region.strides, strict=True)]
        low = region.pointer + sum(r for r in reach if r < 0)
        size = sum(map(abs, reach)) + region.dtype.itemsize
        assert self.allocation(low, size).device == device, "memory of another device"
        buffer = (ctypes.c_uint8 * size).from_address(low)
        return np.ndarray(region.shape, region.dtype, buffer, region.pointer - low, region.strides)


def meet(a, b):
    (a_low, a_high), (b_low, b_high) = byte_bounds(a), byte_bounds(b)
    return a.size > 0 and b.size > 0 and a_low < b_high and b_low < a_high
