"""The compiled methods' plans, as candidates. Each method's own file in csrc/conv/ says where it
applies, what it offers and what that costs."""

import re
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convtune.backends.base import Launcher
from convtune.backends.cpu import cost
from convtune.backends.cpu.compiled import library
from convtune.backends.cpu.compiled.library import Build, Context
from convtune.backends.cpu.pointers import CompiledCandidate, aligned_empty
from convtune.backends.cpu.splits import splits
from convtune.backends.cpu.task import Task
from convtune.backends.cpu.threads import openmp
from convtune.backends.device import Array
from convtune.core.problem import Problem, Shape
from convtune.errors import UnsupportedError

WAKE_COST = 400_000  # the multiplications that take as long as giving a thread its work
_CALL = 3 * cost.CALL  # the Python around a launch
_SMALL_WORKSPACE = 2**16  # bytes; a call that needs more takes far longer than NumPy's allocation

_SIZE, _PARTS = r"([1-9]\d{0,8})", r"([1-9]\d{0,3})"
_TILED_NAME = re.compile(
    rf"native:(?!fft,)(\w+),tile={_SIZE},threads={_PARTS}x{_PARTS},filter=(whole|panel)", re.ASCII
)
_FFT_NAME = re.compile(rf"native:fft,lengths={_SIZE}x{_SIZE}x{_SIZE},threads={_PARTS}x1", re.ASCII)
# Beyond this many elements in the filter or in a tile's source, 64-bit sizes could overflow.
_MOST_ELEMENTS = 2**48


class Schedule(NamedTuple):
    """What a candidate's name says: a method, its tiles, and its division among threads."""

    method: str
    tile: int  # positions
    position_parts: int
    channel_parts: int
    whole_filter: bool  # the workspace holds the whole packed filter, not one panel at a time
    lengths: Shape = ()  # of the FFT's transforms, which it has in place of a tile

    @property
    def threads(self) -> int:
        return self.position_parts * self.channel_parts

    @property
    def name(self) -> str:
        threads = f"threads={self.position_parts}x{self.channel_parts}"
        if self.method == "fft":
            return f"native:fft,lengths={'x'.join(map(str, self.lengths))},{threads}"
        held = "whole" if self.whole_filter else "panel"
        return f"native:{self.method},tile={self.tile},{threads},filter={held}"

    @classmethod
    def parse(cls, name: str) -> "Schedule":
        if match := _FFT_NAME.fullmatch(name):
            *lengths, threads = map(int, match.groups())
            return cls("fft", 0, threads, 1, True, tuple(lengths))
        if (match := _TILED_NAME.fullmatch(name)) and match[1] in library.METHODS:
            return cls(match[1], int(match[2]), int(match[3]), int(match[4]), match[5] == "whole")
        raise UnsupportedError(f"{name!r} does not name a compiled kernel")


class PlannedCandidate(CompiledCandidate):
    def __init__(self, build: Build, task: Task, context: Context, schedule: Schedule) -> None:
        method, self.name = schedule.method, schedule.name
        plan = build.plan(task, context, method, schedule)
        if isinstance(plan, str):
            raise UnsupportedError(f"{self.name!r} cannot run: {plan}")
        self.family = f"native:{method}:{schedule.position_parts}x{schedule.channel_parts}"
        self.notes = (plan["note"],) if plan["note"] else ()
        self.workspace, self.estimate = plan["workspace"], _CALL + plan["seconds"]
        self.allocates = self.workspace <= _SMALL_WORKSPACE
        self._packed_size, self._dtype = plan["packed_size"], task.dtype
        if self._packed_size:
            self.packing = ("native", method, self._packed_size, *plan["packed_layout"])
        self.capsule = plan["launch"].__self__  # holds the plan, for compiled code that runs it
        self.binder = plan["bind"]
        self._launch, self._pack = (_safe(plan[name], schedule) for name in ("launch", "pack"))

    def pack(self, w: Array) -> Array:
        if self.packing is None:
            return w
        packed = aligned_empty((self._packed_size,), self._dtype, least=0)
        self._pack(w, packed, np.empty(self.workspace, np.uint8))
        return packed

    def launcher(self) -> Launcher:
        return self._launch


def _safe(function: Callable[..., None], schedule: Schedule) -> Callable[..., None]:
    """A single thread starts no team, so it may call the function even after a fork."""
    return function if schedule.threads == 1 else partial(openmp.where_safe, function)


def _kernels_for(problem: Problem) -> Build | None:
    """One build serves int8 and uint8. It writes no floats of 16 bits."""
    if problem.is_integer and problem.result not in ("float16", "bfloat16"):
        return library.load("int8")
    return None if problem.result else library.load(problem.dtype)


def build(problem: Problem, name: str, threads: int) -> PlannedCandidate:
    if (kernels := _kernels_for(problem)) is None:
        dtypes = " to ".join(filter(None, (problem.dtype, problem.result)))
        raise UnsupportedError(f"this installation has no compiled kernels for {dtypes}")
    schedule, task = Schedule.parse(name), task_of(problem)
    if schedule.threads > threads:
        raise UnsupportedError(f"{name!r} needs more than the {threads} threads in use")
    if not countable(task):
        raise UnsupportedError(f"native:{schedule.method} does not apply to this problem")
    return PlannedCandidate(kernels, task, _context(problem, threads), schedule)


def offers(problem: Problem, effort: str, threads: int) -> list[cost.Offer]:
    kernels = _kernels_for(problem)
    if kernels is None or not countable(task := task_of(problem)):
        return []
    context, in_network = _context(problem, threads), problem.frozen and task.channels_last
    divisions = tuple(splits(task, threads, WAKE_COST, in_network))

    def make(fields: dict[str, Any]) -> list[PlannedCandidate]:
        return [PlannedCandidate(kernels, task, context, Schedule(**fields))]

    found = kernels.offers(task, context, divisions, effort == "exhaustive")
    return [cost.Offer(_CALL + seconds, partial(make, fields)) for seconds, fields in found]


def _context(problem: Problem, pool: int) -> Context:
    epilogue = problem.epilogue
    return Context(
        problem.frozen, epilogue.scales, epilogue.activation, epilogue.slope, pool, library.CHECKED
    )


def task_of(problem: Problem) -> Task:
    """Return the task with four axes. A pointwise task has all its cells in the last axis."""
    task = Task.of(problem)
    if task.taps == 1 and task.unit_stride and task.input == task.output:
        cells, ones = (task.input[0], prod(task.input[1:])), (1, 1)
        task = task._replace(
            input=cells, output=cells, kernel=ones, stride=ones, dilation=ones, before=(0, 0)
        )
    missing = 4 - len(task.input)
    geometry = task.input, task.output, task.kernel, task.stride, task.dilation
    sizes = [(axes[0], *[1] * missing, *axes[1:]) for axes in geometry]
    before = (0,) * missing + task.before
    return Task._make((*task[:4], *sizes, before, *task[10:]))


def countable(task: Task) -> bool:
    """Tell whether the kernels' arithmetic can neither overflow nor divide by zero."""
    if 0 in (*task.input, *task.output, task.filter_size):
        return False
    extent = task.input_extent(tuple(map(max, task.input, task.output)))
    positions = prod(map(max, extent, task.stride))  # a stride counts even where it is never taken
    source = positions * task.groups * (task.channels + task.filters)
    return max(source, task.filter_size) <= _MOST_ELEMENTS
