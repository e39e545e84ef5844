"""The state that one call of a program shares among its steps.

On a CPU, a step only queues its launches. The graph flushes the queue before PyTorch reads a
result, so consecutive steps run from compiled code, with one team of threads.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.profiler import record_function

from convtune import backends
from convtune.backends.base import Launch
from convtune.backends.cpu.compiled import launches
from convtune.backends.cpu.compiled.launches import COPY_AXES, Kernel
from convtune.backends.cpu.pointers import LINE, address, aligned_empty
from convtune.backends.device import Array
from convtune.core import heap
from convtune.core.problem import Shape
from convtune.interop import torch_internals
from convtune.torch.graph.strided import as_copy, as_transposition
from convtune.torch.kernel import TensorPlan
from convtune.tuning.select.selection import Selection

MOST_KEPT = 2**25  # bytes of one operand or result of PyTorch's that may outlast a call
_WORTH_TRIMMING = 2**23  # bytes
_BUILDS = {torch.float32: "float32", torch.int8: "int8", torch.uint8: "int8"}  # that transpose
_FEW_ROWS = 4  # with fewer, a transposition's vectors are mostly empty
_MOST_GATHERED = 2**18  # elements that are copied one by one. PyTorch is quicker with more


class Prepared(NamedTuple):
    """What a step needs for inputs of one shape."""

    shapes: Any
    plan: TensorPlan
    strides: tuple[Shape, ...]  # of x, of the filter and of the result, when dense
    alignment: int
    buffer: int | None
    result: Tensor | None  # a view of that buffer


class Queue(NamedTuple):
    """The launches that have yet to run."""

    calls: list[object]
    selections: list[Selection]  # that count the convolutions among them
    owners: list[Any]  # of the memory that they use


class Run:
    """The buffers and prepared steps of a program. It serves one call at a time."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.observed = False  # a mode or a tracer wants to see PyTorch's own operators
        self.is_profiled = False
        self.conditions: tuple[Any, ...] = ()  # the settings and flags that steps were prepared for
        self.prepared: dict[Hashable, Prepared] = {}
        self.tapes: dict[Hashable, Any] = {}  # what a stretch or a step may queue again
        self.is_outsized = False  # this call's tapes may hold a tensor of more than MOST_KEPT
        self.queue, self.threads = Queue([], [], []), 1
        self._sizes = dict(enumerate(sizes))  # buffers with negative numbers hold operands' copies
        self._results: dict[tuple[int, Hashable], Tensor] = {}
        self._workspace = _memory(0)
        self._buffers: dict[int, Array] = {}
        self._outgrown = 0  # bytes of dropped buffers, which the heap may still hold

    def result_of(
        self, step: Hashable, buffer: int, shape: Shape, strides: Shape, dtype: torch.dtype
    ) -> Tensor:
        """Return a step's view of its buffer. It stays the same tensor while its form does."""
        view = self._results.get((buffer, step))
        if view is not None and (view.shape, view.stride(), view.dtype) == (shape, strides, dtype):
            return view
        count = max(1, prod(shape))
        size = count * dtype.itemsize
        if buffer not in self._buffers or len(self._buffers[buffer]) < size:
            # Drop the views of the old buffer, so that its memory is freed.
            self.prepared = {s: p for s, p in self.prepared.items() if p.buffer != buffer}
            self._results = {key: v for key, v in self._results.items() if key[0] != buffer}
            self.tapes = {}
            self.queue.owners.append(old := self._buffers.get(buffer, ()))  # a launch may wait
            self._outgrown += len(old)
            self._buffers[buffer] = _memory(max(size, self._sizes.get(buffer, 0)))
        # Each result is centred. Two threads then keep to their own halves of the buffer.
        start = (len(self._buffers[buffer]) - size) // (2 * LINE) * LINE
        with torch.inference_mode(False):  # later calls may be outside that mode
            part = torch.frombuffer(self._buffers[buffer], dtype=dtype, count=count, offset=start)
            view = part.as_strided(shape, strides)
        self._results[buffer, step] = view
        return view

    def has_room(self, workspace: int) -> bool:
        return workspace <= len(self._workspace)

    def enqueue(self, launch: Launch, *owners: Any) -> None:
        call, workspace = launch
        if not self.has_room(workspace):
            self._workspace = _memory(workspace)
        self.queue.owners.append(owners)
        self.queue.calls.append(call)

    def flush(self) -> None:
        queue, self.queue = self.queue, Queue([], [], [])
        if queue.calls:
            launches.run(queue.calls, address(self._workspace))
            for selection in queue.selections:
                selection.count_call()

    def dense(self, tensor: Tensor, strides: Shape, operand: int, alignment: int = 1) -> Tensor:
        """Return an aligned tensor that is dense with these strides, copied only if it must be.

        On a CPU, whose ``alignment`` is 1, the copy is only queued. All steps use the same memory
        for the ``operand`` of each number, so the copy serves only the present step.
        """
        is_aligned = alignment == 1 or tensor.data_ptr() % alignment == 0
        if is_aligned and has_strides(tensor, strides):
            return tensor
        if alignment > 1:
            return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
        return self.copied(tensor, strides, ~operand)

    def copied(self, tensor: Tensor, strides: Shape, buffer: int) -> Tensor:
        """Queue a CPU tensor's copy into a buffer. PyTorch makes it if no compiled kernel can."""
        copy = self.result_of(None, buffer, tensor.shape, strides, tensor.dtype)
        if not self.queues_copy(tensor, copy):
            self.enqueue((lambda _: copy.copy_(tensor), 0))
        return copy

    def queues_copy(self, tensor: Tensor, copy: Tensor) -> bool:
        """Queue a CPU tensor's copy into a dense one. Tell whether a compiled kernel could."""
        build = _BUILDS.get(tensor.dtype)
        if not (build and tensor.numel() and launches.has_layers(build)) or tensor.is_neg():
            return False
        form = tensor.shape, tensor.stride(), copy.stride()
        x, y = tensor.data_ptr(), copy.data_ptr()
        if (rows := as_transposition(*form)) and rows[1] >= _FEW_ROWS:
            kernel = Kernel("transpose", *rows, y, rows[2], x)
        else:
            sizes, steps = as_copy(*form)
            is_slow = steps[0] != 1 and prod(sizes) > _MOST_GATHERED
            if is_slow or build != "float32" or len(sizes) > COPY_AXES:
                return False
            rows = prod(sizes[2:]), sizes[1], sizes[0]
            kernel = Kernel("copy", *rows, y, rows[2], x, sizes=sizes, steps=steps)
        self.enqueue(kernel.bound(build, self.threads), tensor, copy)
        return True

    def begin(self, conditions: tuple[Any, ...], observed: bool) -> None:
        self.is_profiled = torch_internals.is_profiling()
        if conditions != self.conditions or observed:
            self.prepared, self.tapes = {}, {}
            self.threads = backends.host(conditions[0].threads or conditions[1]).threads
        elif self.is_profiled:
            self.tapes = {}
        self.conditions, self.observed = conditions, observed

    def end(self) -> None:
        self.queue = Queue([], [], [])  # after an error, some of it has not run
        if self.is_outsized:
            self.tapes, self.is_outsized = {}, False
        if self._outgrown > _WORTH_TRIMMING:
            self._outgrown = 0
            heap.trim()

    @contextmanager
    def profiled(self, name: str) -> Iterator[None]:
        """Make a block's launches one row of PyTorch's profiler."""
        with record_function(f"convtune::{name}"):
            yield
            self.flush()


def has_strides(tensor: Tensor, strides: Shape) -> bool:
    """Tell whether memory holds a tensor's values at these strides, apart from axes of size 1."""
    given = tensor.stride()
    is_same = given == strides or all(
        size < 2 or a == b for size, a, b in zip(tensor.shape, given, strides, strict=True)
    )
    return is_same and not tensor.is_neg()


def rows_of(x: Tensor) -> tuple[int, int, int]:
    """Return a tensor's samples, the positions of each, and its channels."""
    samples, channels, *cells = x.shape
    return samples, prod(cells), channels


def _memory(size: int) -> Array:
    """NumPy asks Linux for huge pages, and PyTorch does not."""
    return aligned_empty((size,), np.dtype(np.uint8), least=0)
