"""The double of ``convtune.backends.cuda.runtime.Runtime``."""

import itertools
import threading
import weakref
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from convtune.backends.cuda.runtime import Interval, Properties
from tests.emulation import kernels
from tests.emulation.cublas import EmulatedCusolver
from tests.emulation.memory import Allocation, DeviceArray, Memory, Region, meet

KERNEL_SECONDS = 4e-6
LAUNCH_SECONDS = 10e-6  # of the host, for each kernel
_KINDS = {"P": np.uint64, "q": np.int64, "f": np.float32, "d": np.float64}


class _Thread(threading.local):
    def __init__(self):
        self.device = 0
        self.streams = {}
        self.contexts = set()
        self.graph = None
        self.strict_capture = False  # PyTorch's mode, in which the libraries may not allocate
        self.note = None
        self.usable = None  # the last stream of another library that was found usable
        self.clock = None  # when the device will be idle; it runs only during a timing
        self.host_clock = 0.0


@dataclass
class Workspace:
    """A block of ``stream_workspace``. Only cuBLAS would touch it, so it has no contents."""

    ptr: int
    size: int
    stream: int


class EmulatedRuntime:
    array_type = DeviceArray

    def __init__(self, models):
        self.models = models
        self.memory = Memory()
        self.thread = _Thread()
        self.copies = self.synchronizations = 0
        self.releases = []  # the bytes in use at each
        self.launches = []
        self.last_stream = None  # of convtune's own kernels
        self.fault = None  # an error that has ended the context
        self.written = 0  # bytes that fills have pushed through L2
        self._read_at = {}
        self.workspaces = weakref.WeakValueDictionary()  # those not yet dropped, by address
        self._addresses = itertools.count(2**60, 2**30)
        self.cusolver = EmulatedCusolver(self)

    # What tests use in place of CuPy's own API.

    @contextmanager
    def use_stream(self, stream):
        previous, device = self.stream(), self.thread.device
        self.thread.streams[device] = stream
        try:
            yield
        finally:
            self.thread.streams[device] = previous

    @contextmanager
    def capture(self, strict=False):
        """Record work in a list of steps and run none of it."""
        self.thread.graph = graph = []
        self.thread.strict_capture = strict
        try:
            with self.use_stream(0xCA97):
                yield graph
        finally:
            self.thread.graph = None

    @contextmanager
    def launching_on(self, stream):
        """Surround a launch, which goes to the current stream or to one that was found usable.

        The other stream is PyTorch's. Its tensors come as bare addresses, which cannot be checked.
        """
        if stream == self.stream():
            yield
            return
        assert stream == self.thread.usable, "the launch is not on the caller's stream"
        self.memory.foreign.block = Allocation(0, self.thread.device, stream)
        try:
            with self.use_stream(stream):
                yield
        finally:
            del self.memory.foreign.block

    def enqueue(self, work, regions, seconds=KERNEL_SECONDS, host_seconds=LAUNCH_SECONDS):
        """Run ``work`` on the regions, or record it; during a timing, only count its time."""
        device = self.thread.device

        def step():
            with np.errstate(all="ignore"):
                work(*(self.memory.open(region, device) for region in regions))

        if self.thread.graph is not None:
            self.thread.graph.append(step)
        elif self.thread.clock is not None:
            self.thread.host_clock += host_seconds
            self.thread.clock = max(self.thread.clock, self.thread.host_clock) + seconds
        else:
            step()

    def wait(self):
        assert self.thread.graph is None, "a synchronization has ruined the capture"
        if self.fault:
            raise RuntimeError(self.fault)

    def read_from_l2(self, pointer):
        """Note that a kernel reads a tensor, and tell whether the last read left it in L2."""
        last, self._read_at[pointer] = self._read_at.get(pointer), self.written
        return (
            last is not None and self.written - last < self.models[self.thread.device].l2_mib << 20
        )

    # The runtime's own methods.

    def device_count(self):
        return len(self.models)

    def properties(self, index):
        model = self.models[index]
        sizes = model.multiprocessors, model.memory_mib << 20, model.l2_mib << 20
        return Properties(model.name, model.capability, *sizes)

    @contextmanager
    def use_device(self, index):
        previous, self.thread.device = self.thread.device, index
        try:
            yield
        finally:
            self.thread.device = previous

    def bind_context(self, index):
        assert index == self.thread.device, "this would change the caller's current device"
        self.thread.contexts.add(index)

    def stream(self):
        return self.thread.streams.get(self.thread.device, 0)

    def capturing(self):
        return self.thread.graph is not None

    def usual_stream(self, index):
        return self.stream() if index == self.thread.device and not self.capturing() else None

    def stream_is_usable(self, index, stream):
        usable = index == self.thread.device and not self.capturing()
        self.thread.usable = stream if usable else None
        return usable

    def elapsed(self, prepare, work):
        self.wait()
        thread = self.thread
        thread.clock = thread.host_clock = 0.0
        try:
            prepare()
            start, began = thread.clock, thread.host_clock
            work()
            # Rounded, so that the length of the delay leaves no trace in the last bits.
            seconds, host = (
                round(t, 12) for t in (thread.clock - start, thread.host_clock - began)
            )
            return Interval(seconds, thread.host_clock > start, host)
        finally:
            thread.clock = None

    def synchronize(self):
        self.wait()
        self.synchronizations += 1

    def locate(self, array):
        return array.device, Region.of(array).pointer

    def empty(self, shape, dtype):
        array = self.memory.allocate(shape, dtype, self.thread.device, self.stream())
        if self.thread.note is not None:
            self.thread.note(array)
        return array

    def typed(self, block, dtype):
        return DeviceArray(block.values.view(dtype), block.device)

    def scratch(self, size):
        array = self.empty((size,), np.dtype(np.uint8))
        return SimpleNamespace(ptr=self.locate(array)[1], array=array)

    def stream_workspace(self, size, stream):
        assert not self.capturing(), "the graph would use the block after its pool has it back"
        block = Workspace(next(self._addresses), size, stream)
        self.workspaces[block.ptr] = block
        return block

    def borrowed(self, size):
        return None

    def lasting_zeros(self, size):
        return self.memory.lasting_zeros(size, self.thread.device)

    def lasting_stream(self):
        return next(self._addresses)

    @contextmanager
    def noting_blocks(self, note):
        previous, self.thread.note = self.thread.note, note
        try:
            yield
        finally:
            self.thread.note = previous

    def release_memory(self):
        self.wait()
        self.releases.append(self.memory.used)

    def upload(self, host):
        self.wait()
        array = self.empty(host.shape, host.dtype)
        array.values[...] = host
        return array

    def download(self, array):
        self.wait()
        return self.memory.open(Region.of(array), self.thread.device).copy()

    def copy(self, target, source):
        assert target.dtype == source.dtype
        assert not meet(target.values, source.values), "CuPy would race, or allocate a copy"
        self.copies += 1
        self.enqueue(np.copyto, [Region.of(target), Region.of(source)])

    def _computed(self, function, array, shape, dtype):
        result = self.empty(shape, dtype)

        def work(target, source):
            target[...] = function(source)

        self.enqueue(work, [Region.of(result), Region.of(array)])
        return result

    def converted(self, array, dtype):
        return self._computed(lambda values: values, array, array.shape, dtype)

    def assign(self, target, source, where):
        given = {"src": source, "where": True if where is None else where}
        arrays = {name: value for name, value in given.items() if not np.isscalar(value)}
        assert not any(meet(target.values, array.values) for array in arrays.values())

        def work(values, *read):
            np.copyto(values, casting="unsafe", **given | dict(zip(arrays, read, strict=True)))

        self.enqueue(work, [Region.of(array) for array in (target, *arrays.values())])

    def round(self, array):
        self.enqueue(lambda values: np.rint(values, out=values), [Region.of(array)])

    def elementwise(self, ufunc, array, *other):
        numbers = [value for value in other if np.isscalar(value)]
        arrays = [array, *other[len(numbers) :]]

        def compute(*values):
            return getattr(np, ufunc)(*values, *numbers)

        def work(target, *values):
            target[...] = compute(*values)

        result = self.empty(array.shape, compute(*(np.empty(0, a.dtype) for a in arrays)).dtype)
        self.enqueue(work, [Region.of(a) for a in (result, *arrays)])
        return result

    def extremes(self, array):
        values = self.download(array)
        return values.min().item(), values.max().item()

    def fill_bytes(self, array, byte):
        assert array.values.flags.c_contiguous
        region = Region.of_bytes(Region.of(array).pointer, array.nbytes)
        self.written += array.nbytes
        self.enqueue(lambda values: values.fill(byte), [region])

    def take(self, flat, indices):
        return self.upload(self.download(flat)[indices])

    def sum(self, array, axes, dtype):
        kept = tuple(n for axis, n in enumerate(array.shape) if axis not in axes)
        result, sums = self.empty(kept, array.dtype), self.empty(kept, dtype)

        def work(target, wide, source):
            target[...] = wide[...] = source.astype(dtype).sum(axes)

        self.enqueue(work, [Region.of(result), Region.of(sums), Region.of(array)])
        return result

    def qr(self, matrix):
        assert matrix.ndim == 2 and not self.capturing()
        return tuple(map(self.upload, np.linalg.qr(self.download(matrix))))

    def launch(self, source, name, count, arguments):
        assert count > 0, "CUDA refuses an empty grid"
        if name == "delay":
            hertz = self.models[self.thread.device].clock_mhz * 1e6
            return self.enqueue(lambda: None, [], int(arguments[0]) / hertz)
        self.launches.append(name)
        self.last_stream = self.stream()
        starts = [Region.of_bytes(pointer, 1) for pointer in kernels.pointers(arguments)]
        self.enqueue(lambda *checked: kernels.run(source, name, arguments), starts)

    def bind(self, source, name, threads, types, constants):
        kinds = [_KINDS[code] for code in types]
        fixed = [np.int64(value) if isinstance(value, int) else value for value in constants]
        device = self.thread.device

        def launch(stream, *values):
            self.bind_context(device)
            if (
                name == "batch_norms"
            ):  # it goes to PyTorch's stream, whether or not that is captured
                self.thread.usable = stream
            with np.errstate(over="ignore"):
                arguments = [kind(value) for kind, value in zip(kinds, values, strict=True)]
            with self.launching_on(stream):
                self.launch(source, name, threads, (*arguments, *fixed))

        return launch
