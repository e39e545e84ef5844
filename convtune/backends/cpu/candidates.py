"""Which algorithms, tile sizes and divisions among threads compete for a problem."""

import itertools
from collections.abc import Iterator
from math import prod

from convtune.backends.base import Candidate
from convtune.backends.cpu.algorithm import Algorithm
from convtune.backends.cpu.col2im import Col2im
from convtune.backends.cpu.depthwise import Depthwise
from convtune.backends.cpu.fft import Fft
from convtune.backends.cpu.im2col import Im2col
from convtune.backends.cpu.onednn import offers as onednn
from convtune.backends.cpu.pointwise import Pointwise
from convtune.backends.cpu.runner import Parameters, Runner, task_for
from convtune.backends.cpu.tap import Tap
from convtune.backends.cpu.task import Task
from convtune.backends.cpu.winograd import Winograd2, Winograd4
from convtune.errors import UnsupportedError, suggestion
from convtune.problem import BACKWARD_FILTER, Problem

# In the heuristic's order: those that round the least come before Winograd and FFT.
ALGORITHMS: dict[str, type[Algorithm]] = {
    algorithm.name: algorithm
    for algorithm in (Pointwise, Depthwise, Col2im, Im2col, Winograd4, Winograd2, Fft, Tap)
}

# Waking a thread costs about as much as this much work, in multiplications.
_WORK_PER_THREAD = 4_000_000
# Moving an element costs about as much as this many multiplications.
_COST_OF_A_MOVE = 16


def build(problem: Problem, name: str, threads: int) -> Candidate:
    """Return a candidate by its name. An algorithm's name alone gives its likeliest parameters."""
    if name.startswith("onednn:"):
        return onednn.build(problem, name, threads)
    if name in ALGORITHMS:
        parameters = next(_parameters(ALGORITHMS[name], problem, threads, 1), None)
        if parameters is None:
            raise UnsupportedError(f"{name} does not apply to this problem")
    else:
        parameters = Parameters.parse(name)
    if parameters.algorithm not in ALGORITHMS:
        raise UnsupportedError(
            f"{name!r} is unknown; {suggestion(parameters.algorithm, ALGORITHMS)}"
        )
    if parameters.position_parts * parameters.channel_parts > threads:
        raise UnsupportedError(f"{name!r} needs more than the {threads} threads in use")
    return Runner(problem, ALGORITHMS[parameters.algorithm], parameters)


def candidates(problem: Problem, effort: str, limit: int, threads: int) -> Iterator[Candidate]:
    fits = False
    for candidate in itertools.chain(
        onednn.offers(problem, effort, threads), _own(problem, effort, threads)
    ):
        fits = fits or candidate.workspace <= limit
        yield candidate
    if not fits:
        yield _leanest(problem, limit, threads)


def _own(problem: Problem, effort: str, threads: int) -> Iterator[Runner]:
    seen, sizes = set(), 5 if effort == "exhaustive" else 2
    for algorithm in ALGORITHMS.values():
        task = task_for(algorithm, problem)
        if task is None or not algorithm.promising(task):
            continue
        for parameters in _parameters(algorithm, problem, threads, sizes):
            runner = Runner(problem, algorithm, parameters)
            # Tile sizes beyond the problem's own are one candidate.
            if (runner.family, runner.extent) not in seen:
                seen.add((runner.family, runner.extent))
                yield runner


def _leanest(problem: Problem, limit: int, threads: int) -> Runner:
    """Shrink the tiles of the low-memory algorithm until it fits, or can shrink no more."""
    first = next(_parameters(Tap, problem, threads, 1))
    tile = first.tile
    while True:
        runner = Runner(problem, Tap, Parameters(Tap.name, tile, 1, 1))
        if runner.workspace <= limit or tile == 1:
            return runner
        tile //= 2


def _parameters(
    algorithm: type[Algorithm], problem: Problem, threads: int, sizes: int
) -> Iterator[Parameters]:
    task = task_for(algorithm, problem)
    if task is None:
        return
    for split in _splits(task, threads):
        for tile in algorithm.tile_sizes(task)[:sizes]:
            yield Parameters(algorithm.name, tile, *split)


def _splits(task: Task, threads: int) -> list[tuple[int, int]]:
    """Return how many parts to make of the positions and of the channels, the likeliest first."""
    positions = prod(task.output)
    moved = positions * task.groups * (task.channels * task.taps + task.filters) + task.filter_size
    work = positions * task.filter_size + _COST_OF_A_MOVE * moved
    useful = max(1, min(threads, work // _WORK_PER_THREAD))
    most = task.groups if task.groups > 1 else max(1, task.written_channels // 16)
    channel_parts = max(n for n in range(1, min(useful, most) + 1) if useful % n == 0)
    by_positions, by_channels = (useful, 1), (useful // channel_parts, channel_parts)
    # Threads that divide the positions each read the whole filter; the others, the whole input.
    if task.groups > 1:
        splits = [by_positions, by_channels] if task.channels_last else [by_channels, by_positions]
    elif positions < 2 * task.written_channels:
        splits = [by_channels, by_positions]
    elif positions < 32 * task.written_channels or task.pass_ == BACKWARD_FILTER:
        splits = [by_positions, by_channels]
    else:
        splits = [by_positions]
    if work < 8 * _WORK_PER_THREAD:
        splits.append((1, 1))
    return list(dict.fromkeys(splits))
