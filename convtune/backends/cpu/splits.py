"""The ways to divide a task among threads."""

from math import prod

from convtune.backends.cpu.task import Task
from convtune.core.problem import BACKWARD_FILTER

# How many multiplications take as long as moving one element.
_COST_OF_A_MOVE = 16
_ENOUGH_POSITIONS = 48  # for a thread


def work_of(task: Task) -> int:
    """Return a rough size of the task, in multiplications, whatever the algorithm."""
    positions, weights = prod(task.output), task.filter_size
    moved = positions * task.groups * (task.channels * task.taps + task.filters) + weights
    return positions * weights + _COST_OF_A_MOVE * moved


def splits(
    task: Task, threads: int, wake_cost: int, in_network: bool = False
) -> list[tuple[int, int]]:
    """Return pairs of (parts of the positions, parts of the channels), the likeliest first.

    Giving a thread its work costs about as much as ``wake_cost`` multiplications. A layer
    ``in_network`` finds each run of its positions in one core's cache, and should leave it there. A
    timing of the layer alone cannot see that.
    """
    positions, work = prod(task.output), work_of(task)
    useful = max(1, min(threads, work // wake_cost))
    if useful == 1:
        return [(1, 1)]
    most = task.groups if task.groups > 1 else max(1, task.written_channels // 16)
    channel_parts = max(n for n in range(1, min(useful, most) + 1) if useful % n == 0)
    by_positions, by_channels = (useful, 1), (useful // channel_parts, channel_parts)
    # Threads that divide the positions each read the whole filter; the others, the whole input.
    has_many = positions >= _ENOUGH_POSITIONS * useful
    widest = task.groups * max(task.channels, task.filters)
    if in_network and has_many and task.filter_size <= positions * widest:
        found = [by_positions]
    elif in_network and task.channels == 1 and task.groups >= 64 * useful:
        found = [by_channels]  # as the layer before it, whose filter outweighs so few positions
    elif task.groups > 1:
        found = [by_positions, by_channels] if task.channels_last else [by_channels, by_positions]
    elif positions < 2 * task.written_channels:
        found = [by_channels, by_positions]
    elif positions < 32 * task.written_channels or task.pass_ == BACKWARD_FILTER:
        found = [by_positions, by_channels]
    else:
        found = [by_positions]
    if work < 8 * wake_cost:
        found.append((1, 1))
    return list(dict.fromkeys(found))
