"""The double of ``convtune.backends.cuda.interop``: foreign memory on the emulated GPU."""

import threading
from contextlib import contextmanager

import numpy as np

from tests.emulation.memory import Allocation, DeviceArray


class _Lease:
    """Makes a block the device's memory for as long as some array views it."""

    def __init__(self, double, block):
        self.double, self.block = double, block
        self.__array_interface__ = {
            "data": (block.pointer, False),
            "shape": (block.size,),
            "typestr": "|u1",
            "version": 3,
        }
        with double.lock:
            double.leases[block.pointer] = double.leases.get(block.pointer, 0) + 1
            allocation = Allocation(block.size, block.device, double.runtime.stream())
            double.runtime.memory.live[block.pointer] = allocation

    def __del__(self):
        double, pointer = self.double, self.block.pointer
        with double.lock:
            double.leases[pointer] -= 1
            if not double.leases[pointer]:
                del double.leases[pointer], double.runtime.memory.live[pointer]


class EmulatedInterop:
    def __init__(self, runtime):
        self.runtime, self.leases, self.lock = runtime, {}, threading.RLock()
        self.borrowed = []  # the size of each allocation from another library
        self.in_step = []  # pairs of the stream that worked and the one that waited
        self._local, self._own_empty = threading.local(), runtime.empty
        runtime.empty = self._empty

    def view(self, block, shape, strides, dtype):
        if 0 in shape:
            return DeviceArray(np.empty(shape, dtype), block.device)
        memory = np.asarray(_Lease(self, block))
        return DeviceArray(np.ndarray(shape, dtype, memory, 0, strides), block.device)

    def from_dlpack(self, array):
        return array.on_device

    @contextmanager
    def borrowing(self, stream, allocate, release):
        previous, self._local.allocate = getattr(self._local, "allocate", None), allocate
        try:
            with self.runtime.use_stream(stream):
                yield
        finally:
            self._local.allocate = previous

    def on_stream(self, stream):
        return self.runtime.use_stream(stream)

    @contextmanager
    def in_step_with(self, stream):
        self.in_step.append((self.runtime.stream(), stream))
        yield

    def _empty(self, shape, dtype):
        allocate = getattr(self._local, "allocate", None)
        if allocate is None:
            return self._own_empty(shape, dtype)
        size = int(np.prod(shape, dtype=np.int64)) * np.dtype(dtype).itemsize
        # Memory of the host is less aligned than a GPU's.
        block = allocate(size + 512)
        self.borrowed.append(size)
        aligned = block._replace(pointer=block.pointer + -block.pointer % 512, size=size)
        return self.view(aligned, shape, None, dtype)
