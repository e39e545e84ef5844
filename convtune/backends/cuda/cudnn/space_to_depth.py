"""Space-to-depth: a strided layer with few channels, as a layer of stride 1 with many.

Tensor cores want 8 or 16 channels, and a network's stem has 3. So each block of ``stride`` cells of
x becomes one cell, whose channels are those of the block's cells (its *phases*) in turn. The filter
is rearranged likewise: 7x7 at stride 2 with 3 channels becomes 4x4 with 16.

The filter is first padded with zeros to whole blocks, here to 8x8. Those zero taps meet cells
outside a result's true window, and zero times NaN or infinity is NaN. So the copy of x raises a
flag if it meets such a value, and only then does a last kernel recompute the results that are NaN.
"""

from collections.abc import Callable
from itertools import chain
from math import gcd, prod

from convtune.backends.cuda.copies import Axis, Dense, Steps
from convtune.backends.cuda.device import CudaDevice, epilogue_constants
from convtune.core.dtypes import ITEMSIZE
from convtune.core.problem import BACKWARD_DATA, FORWARD, Problem

_MOST_CHANNELS = 4
_REPAIRING_THREADS = 2**16  # few, since nearly always each only reads the flag


def applies(problem: Problem) -> bool:
    on_tensor_cores = ITEMSIZE[problem.dtype] == 2 or problem.tf32 or problem.is_integer
    is_stem = problem.groups == 1 and problem.w[1] <= _MOST_CHANNELS and prod(problem.stride) > 1
    overlaps = all(map(int.__ge__, problem.w[2:], problem.stride)) and prod(problem.dilation) == 1
    return on_tensor_cores and is_stem and overlaps and problem.pass_ != BACKWARD_DATA


def needs_repair(problem: Problem) -> bool:
    """Tell whether there are zero taps that count. Their gradients are simply dropped."""
    may_meet_nan = problem.pass_ == FORWARD and not problem.is_integer
    return may_meet_nan and any(map(int.__mod__, problem.w[2:], problem.stride))


def rearranged(problem: Problem) -> Problem:
    """Return the problem of stride 1 that has the same y."""
    kernel = [-(-taps // step) for taps, step in zip(problem.w[2:], problem.stride, strict=True)]
    cells = [outputs + taps - 1 for outputs, taps in zip(problem.y[2:], kernel, strict=True)]
    channels, rank = _phase_channels(problem) * prod(problem.stride), len(kernel)
    return problem._replace(
        x=(problem.x[0], channels, *cells),
        w=(problem.w[0], channels, *kernel),
        padding=((0, 0),) * rank,
        stride=(1,) * rank,
        flip=False,
    )


def gather(problem: Problem, role: str, target: Dense) -> list[Axis]:
    """Return the copy that rearranges the caller's ``"x"`` or ``"w"``."""
    source = Dense.of(getattr(problem, role), problem.order)
    phases = (1, 1, *problem.stride)
    extents = [cells * count for cells, count in zip(target.shape, phases, strict=True)]
    extents[1] = _phase_channels(problem)
    places = _places(problem, role)
    axes = zip(extents, phases, *source, places, _steps(problem, target), strict=True)
    return [
        Axis(extent, count, size, place, place.times(step), steps)
        for extent, count, size, step, place, steps in axes
    ]


def scatter_filter(problem: Problem, source: Dense) -> list[Axis]:
    """Return the copy that turns a rearranged filter's gradient into the caller's."""
    return [
        Axis(axis.size, axis.phases, axis.size, axis.place, axis.target, axis.source)
        for axis in gather(problem, "w", source)
    ]


def bind_repair(
    device: CudaDevice, problem: Problem, given: Problem, filter_order: str
) -> Callable[..., None]:
    """Return a function of (stream, flag, x, w, result, z, bias, scales, alpha, beta).

    ``given`` is the rearranged problem, with as much of the epilogue as cuDNN applies.
    """
    x, w = Dense.of(given.x, given.order), Dense.of(given.w, filter_order)
    y, missing = Dense.of(given.y, given.order), 5 - len(given.x)
    x_steps, w_steps = (
        (x.strides[0], 0, *x.strides[2:]),
        (0, w.strides[0], *[0] * len(given.stride)),
    )
    origins = [*zip(*y, x_steps, w_steps, strict=True), *[(1, 1, 0, 0)] * missing]
    axes = zip(
        problem.w, (1, 1, *problem.stride), *(_steps(problem, t) for t in (x, w)), strict=True
    )
    taps = [(count, phases, *in_x, *in_w) for count, phases, in_x, in_w in axes][1:]
    taps += [(1, 1, *[0] * 6)] * missing
    stem = prod(given.y), prod(problem.w[1:]), *chain(*origins, *taps)
    types, constants = epilogue_constants(given)
    threads = min(prod(given.y), _REPAIRING_THREADS)
    return device.kernel(given.dtype, "repair", threads, "PPPPPPP" + types, *constants, *stem)


def _phase_channels(problem: Problem) -> int:
    """Return the channels of one phase, padded so that all phases together suit tensor cores."""
    total = 16 if problem.is_integer else 8
    multiple = total // gcd(total, prod(problem.stride))
    return problem.w[1] + -problem.w[1] % multiple


def _places(problem: Problem, role: str) -> list[Steps]:
    """Return where each cell and phase lies along the axes of the caller's x or w."""
    axes = zip(problem.stride, problem.padding, problem.w[2:], strict=True)
    if role == "x":
        spatial = [Steps(-before, step, 1) for step, (before, _), _ in axes]
    else:
        spatial = [Steps(k - 1, -s, -1) if problem.flip else Steps(0, s, 1) for s, _, k in axes]
    return [Steps(0, 1), Steps(0, 1), *spatial]


def _steps(problem: Problem, tensor: Dense) -> list[Steps]:
    """Return the offsets of each axis's cells and phases in a rearranged tensor."""
    leading, channel, *spatial = tensor.strides
    block = channel * _phase_channels(problem)
    phases = (block * prod(problem.stride[axis + 1 :]) for axis in range(len(spatial)))
    return [Steps(0, leading), Steps(0, channel), *map(Steps, [0] * len(spatial), spatial, phases)]
