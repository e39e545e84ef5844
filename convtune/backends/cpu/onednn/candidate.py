"""One oneDNN implementation, with the reorders around it, as a candidate.

A large batch can be cut into parts of a few samples, so that reordered activations stay in the
cache and the workspace stays small.
"""

import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from ctypes import c_void_p
from functools import cached_property, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convtune.backends.base import Launcher
from convtune.backends.cpu.epilogue import finish_dense, needs_spare
from convtune.backends.cpu.onednn import errata, primitives
from convtune.backends.cpu.onednn.estimate import run_seconds, setup_seconds
from convtune.backends.cpu.onednn.fusion import fused_steps, remaining_steps
from convtune.backends.cpu.onednn.library import Argument, Library, Owned, check
from convtune.backends.cpu.onednn.primitives import (
    BIAS,
    SCRATCHPAD,
    SOURCE,
    TARGET,
    Operation,
    Packing,
)
from convtune.backends.cpu.pointers import LINE, CompiledCandidate, address, aligned_empty, array_at
from convtune.backends.cpu.threads import openmp
from convtune.backends.device import Array, Operands
from convtune.core.dtypes import numpy_dtype
from convtune.core.problem import BACKWARD_FILTER, ROLES, Epilogue, Problem
from convtune.errors import UnsupportedError

_NAME = re.compile(
    r"onednn:([\w:+]{1,80}),order=(NCHW|NHWC|any),batch=(all|[1-9]\d{0,3}),threads=([1-9]\d{0,3})"
    r"(?:,dtype=(bfloat16))?",
    re.ASCII,
)
_IN_ORDER_STREAM = 1
# The base addresses from which a ``_Place`` is counted.
_FIRST, _SECOND, _RESULT, _BIAS, _Z, _WORKSPACE = range(6)


class Parameters(NamedTuple):
    implementation: str
    order: str  # of the activations that oneDNN's convolution sees
    batch: int | None  # the most samples at a time; None for all, so that any batch size builds
    threads: int
    dtype: str = "float32"  # of the operands that oneDNN's convolution sees

    @property
    def name(self) -> str:
        rest = f"order={self.order},batch={self.batch or 'all'},threads={self.threads}"
        dtype = "" if self.dtype == "float32" else f",dtype={self.dtype}"
        return f"onednn:{self.implementation},{rest}{dtype}"

    @classmethod
    def parse(cls, name: str) -> "Parameters":
        match = _NAME.fullmatch(name)
        if match is None:
            raise UnsupportedError(f"{name!r} does not name a oneDNN implementation")
        batch = None if match[3] == "all" else int(match[3])
        return cls(match[1], match[2], batch, int(match[4]), match[5] or "float32")

    def samples(self, batch: int) -> int:
        """Return the size of the equal parts into which a batch is cut."""
        if self.batch is None:
            return batch
        return next(size for size in range(self.batch, 0, -1) if batch % size == 0)

    def estimate(self, problem: Problem) -> float:
        parts = problem.x[0] // self.samples(problem.x[0])
        return run_seconds(
            problem, self.implementation, self.order, parts, self.threads, self.dtype
        )


def applies(problem: Problem) -> bool:
    # oneDNN has no float64 on the CPU, and counts elements of one sample in 32 bits.
    small = max(prod(shape[1:]) for shape in problem.shapes) < 2**28
    has_dtype = problem.dtype in ("float16", "bfloat16", "float32")
    return has_dtype and not problem.flip and len(problem.x) > 2 and small


def implementations(
    library: Library, problem: Problem, parameters: Parameters, post_ops: bool = False
) -> Iterator[Operation]:
    """Yield one operation again and again, moved on to each implementation in oneDNN's order.

    oneDNN plans for the count of OpenMP threads that is set while this generator runs.
    """
    part = problem._replace(x=(parameters.samples(problem.x[0]), *problem.x[1:]))
    fused = fused_steps(problem, post_ops, parameters.dtype)
    operation = primitives.convolution(library, part, parameters.order, fused, parameters.dtype)
    yield operation
    while operation.advance():
        yield operation


class _Call(NamedTuple):
    """A launcher's arguments."""

    first: int
    second: int
    result: int
    bias: int
    z: int
    alpha: float
    beta: float
    workspace: int
    stream: int


class _Place(NamedTuple):
    base: int
    offset: int = 0
    step: int = 0  # from one part of the batch to the next


class _Step(NamedTuple):
    operation: Operation
    places: dict[int, _Place]


class OnednnCandidate(CompiledCandidate):
    packing: Packing | None

    def __init__(
        self,
        library: Library,
        problem: Problem,
        parameters: Parameters,
        packing: Packing | None = None,
    ) -> None:
        """A frozen filter is packed as the implementation likes, unless ``packing`` says how."""
        if fault := errata.known_fault(problem, parameters.implementation):
            raise UnsupportedError(f"oneDNN's {parameters.implementation} {fault}")
        if parameters.dtype not in ("float32", problem.dtype):
            raise UnsupportedError(f"{parameters.name!r} does not take {problem.dtype}")
        if not library.gets_team(parameters.threads):
            raise UnsupportedError(f"OpenMP may not grant oneDNN {parameters.threads} threads")
        samples, self._parameters = parameters.samples(problem.x[0]), parameters
        self.library, self.problem, self.threads = library, problem, parameters.threads
        self.name = parameters.name
        self.family = f"onednn:{parameters.implementation}:{parameters.order}:{parameters.threads}"
        self.estimate = parameters.estimate(problem)
        self.setup = setup_seconds(problem, parameters.order)
        self._part = problem._replace(x=(samples, *problem.x[1:]))
        self._parts = problem.x[0] // samples
        self.packing, self._bytes = packing, 0
        self._idle: deque[_Bindings] = deque()
        openmp.limited(self.threads, lambda: self._plan(*self._operation()))
        self.workspace = self._bytes and self._bytes + LINE

    def _operation(self) -> tuple[Operation, Epilogue]:
        """Return the convolution, and the steps that it fuses. Some kernels refuse post-ops."""
        wanted, problem = self._parameters.implementation, self.problem
        for post_ops in (True, False):
            with suppress(UnsupportedError):
                for operation in implementations(self.library, problem, self._parameters, post_ops):
                    if operation.implementation == wanted:
                        return operation, fused_steps(problem, post_ops, self._parameters.dtype)
        raise UnsupportedError(f"oneDNN has no {wanted} for this")

    def _reserve(self, size: int) -> _Place:
        place = _Place(_WORKSPACE, self._bytes)
        self._bytes += -(-size // LINE) * LINE
        return place

    def _own(self, position: int) -> _Place:
        filter_ = ROLES[self.problem.pass_][position] == "w"
        return _Place(position, 0, 0 if filter_ else self._part.sizes[position])

    def _layout(self, role: str) -> Owned:
        """Describe the caller's x, w or y, for one part of the batch."""
        return primitives.layout(self.library, self._part, role, self._part.order, self._part.dtype)

    def _plan(self, operation: Operation, fused: Epilogue) -> None:
        """Lay out the steps that run before the batch, for each part of it, and after it."""
        problem, library = self._part, self.library
        self._left = remaining_steps(problem.epilogue, fused)  # for NumPy to do
        self._finishes = self._left != Epilogue()
        self.before: list[_Step] = []
        self.each: list[_Step] = []
        self.after: list[_Step] = []
        places = {BIAS: _Place(_BIAS)} if fused.bias else {}
        roles, arguments = ROLES[problem.pass_], primitives.ARGUMENTS[problem.pass_]
        for position in (_FIRST, _SECOND):
            own = self._layout(roles[position])
            wanted, place = operation.layout(arguments[position]), self._own(position)
            if problem.frozen and position == _SECOND:
                self.packing = self.packing or Packing(library, wanted)
                own = self.packing.layout
            if not library.memory_desc_equal(own, wanted):
                source, place = place, self._reserve(operation.size(arguments[position]))
                step = _Step(
                    primitives.reorder(library, own, wanted), {SOURCE: source, TARGET: place}
                )
                (self.each if source.step else self.before).append(step)
            places[arguments[position]] = place
        self.each.append(_Step(operation, places))
        places[arguments[_RESULT]] = self._plan_result(
            operation, roles[_RESULT], arguments[_RESULT]
        )
        if fused.beta:  # the convolution adds to what its result holds, so put z there first
            copy = primitives.reorder(library, self._layout("y"), operation.layout(TARGET))
            z = self._own(_RESULT)._replace(base=_Z)
            self.each.insert(0, _Step(copy, {SOURCE: z, TARGET: places[TARGET]}))
        steps = self.before + self.each + self.after
        scratchpad = self._reserve(max(step.operation.size(SCRATCHPAD) for step in steps))
        for step in steps:
            if step.operation.size(SCRATCHPAD):
                step.places[SCRATCHPAD] = scratchpad

    def _plan_result(self, operation: Operation, role: str, argument: int) -> _Place:
        """Return where the convolution writes. The epilogue needs float32, separate from z."""
        problem, left, size = self._part, self._left, operation.size(argument)
        self._count = prod(problem.shapes[_RESULT])
        staged = left.beta or (left != Epilogue() and problem.dtype != "float32")
        self._staged = self._reserve(4 * self._count) if staged else None
        self._spare = self._reserve(4 * self._count * needs_spare(left))
        place = self._staged or self._own(_RESULT)
        dtype = "float32" if staged else problem.dtype
        own = primitives.layout(self.library, problem, role, problem.order, dtype)
        made = operation.layout(argument)
        self._sums: tuple[int, int, int] | None = None
        if problem.pass_ == BACKWARD_FILTER and self._parts > 1:
            total, written = self._reserve(size), self._reserve(size)
            self._sums = total.offset, written.offset, size // 4
        elif self.library.memory_desc_equal(own, made):
            return place
        else:
            total = written = self._reserve(size)
        step = _Step(primitives.reorder(self.library, made, own), {SOURCE: total, TARGET: place})
        (self.after if role == "w" else self.each).append(step)
        return written

    def pack(self, w: Array) -> Array:
        assert self.packing is not None
        packed, layout = (
            aligned_empty((self.packing.size,), np.dtype(np.uint8)),
            self.packing.layout,
        )

        def reorder() -> None:
            operation = primitives.reorder(self.library, self._layout("w"), layout)
            arrays = {SOURCE: w, TARGET: packed}
            if size := operation.size(SCRATCHPAD):
                arrays[SCRATCHPAD] = np.empty(size, np.uint8)
            step = _Step(operation, {role: _Place(at) for at, role in enumerate(arrays)})
            bindings = _Bindings(self.library, [step], [], [])
            bindings.run(bindings.before, tuple(map(address, arrays.values())), 0)

        openmp.limited(1, reorder)
        return packed

    def launcher(self) -> Launcher:
        return self._launch

    def _launch(self, *arguments: Any) -> None:
        job = partial(self._execute, _Call(*arguments))
        if self.threads == 1:
            openmp.limited(1, job)
        else:
            openmp.where_safe(openmp.limited, self.threads, job)

    @cached_property
    def _on_one_thread(self) -> "OnednnCandidate":
        parameters = self._parameters._replace(threads=1)
        return OnednnCandidate(self.library, self.problem, parameters, self.packing)

    def _execute_alone(self, call: _Call) -> None:
        """Serve a call that may not get its team, such as one from inside a parallel region."""
        alone = self._on_one_thread
        if alone.workspace > self.workspace:
            larger = np.empty(alone.workspace, np.uint8)
            call = call._replace(workspace=address(larger))
        alone._launch(*call)

    def _execute(self, call: _Call) -> None:
        if not self.library.gets_team(self.threads):
            return self._execute_alone(call)
        try:
            bindings = self._idle.pop()
        except IndexError:
            bindings = _Bindings(self.library, self.before, self.each, self.after)
        memory = call.workspace + -call.workspace % LINE
        bases = call.first, call.second, call.result, call.bias, call.z, memory
        bindings.run(bindings.before, bases, 0)
        for part in range(self._parts):
            bindings.run(bindings.each, bases, part)
            if self._sums is not None:
                _accumulate(memory, *self._sums, first=part == 0)
            elif self._finishes and self.problem.pass_ != BACKWARD_FILTER:
                self._finish(call, memory, part)
        bindings.run(bindings.after, bases, 0)
        if self._finishes and self.problem.pass_ == BACKWARD_FILTER:
            self._finish(call, memory, 0)
        self._idle.append(bindings)

    def _finish(self, call: _Call, memory: int, part: int) -> None:
        """Apply what oneDNN left of the epilogue to one part of the result."""
        count, left, dtype = self._count, self._left, numpy_dtype(self.problem.dtype)
        start = part * count * dtype.itemsize
        result = array_at(call.result + start, count, dtype)
        z = array_at(call.z + start if left.beta else 0, count, dtype)
        channels = self.problem.shapes[2][1]
        bias = array_at(call.bias if left.bias else 0, channels, dtype)
        alpha = _floats(int(call.alpha), channels) if left.scales else call.alpha
        values = result if self._staged is None else _floats(memory + self._staged.offset, count)
        spare = _floats(memory + self._spare.offset, count) if needs_spare(left) else None
        operands = Operands(values, None, result, bias, z, alpha, call.beta)
        finish_dense(self._part._replace(epilogue=left), operands, spare, self.threads)


def _floats(start: int, count: int) -> Array:
    return array_at(start, count, np.float32)


@np.errstate(all="ignore")
def _accumulate(memory: int, total_at: int, part_at: int, count: int, first: bool) -> None:
    """Add one part's filter gradient to the total. Both have the same layout, oneDNN's own."""
    total, part = _floats(memory + total_at, count), _floats(memory + part_at, count)
    if first:
        total[...] = part
    else:
        np.add(total, part, out=total)


class _Bindings:
    """The stream and memory objects that carry addresses to oneDNN, for one run at a time."""

    def __init__(self, library: Library, *stages: list[_Step]) -> None:
        self._library = library
        self._stream = library.new("stream", "stream_create", library.engine, _IN_ORDER_STREAM)
        self._kept: list[Owned] = []  # all objects whose addresses a run uses
        self.before, self.each, self.after = (list(map(self._bind, steps)) for steps in stages)

    def _bind(self, step: _Step) -> "_Bound":
        library, arguments, places = self._library, [], []
        for role, place in step.places.items():
            memory = library.new(
                "memory", "memory_create", step.operation.layout(role), library.engine, None
            )
            self._kept.append(memory)
            arguments.append(Argument(role, memory.pointer))
            places.append((memory.pointer, *place))
        # If two threads make the primitive at once, the operation keeps only the second one's.
        self._kept.append(primitive := step.operation.primitive)
        return primitive.pointer, (Argument * len(arguments))(*arguments), places

    def run(self, steps: "list[_Bound]", bases: tuple[int, ...], part: int) -> None:
        library, stream = self._library, self._stream.pointer
        for primitive, arguments, places in steps:
            for memory, base, offset, step in places:
                library.memory_set_data_handle(memory, bases[base] + offset + part * step)
            if status := library.primitive_execute(primitive, stream, len(places), arguments):
                check(status, "a launch")


_Bound = tuple[c_void_p, object, list[tuple[c_void_p, int, int, int]]]
