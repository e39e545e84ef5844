"""The shapes of ``signal``: which part of the full result a mode keeps, and which input slides."""

import functools
from math import prod
from typing import NamedTuple

from convtune.core.problem import Shape
from convtune.errors import ArgumentError
from convtune.filtering.arguments import check_reach
from convtune.filtering.stencil import Reach

# The border of a stencil, for each of SciPy's names.
BOUNDARIES = {"fill": "constant", "wrap": "wrap", "symm": "reflect"}
BOUNDARIES |= {"pad": "constant", "circular": "wrap", "symmetric": "reflect"}


class Options(NamedTuple):
    mode: str
    method: str = "auto"
    boundary: str = "fill"
    correlates: bool = False
    is_spectral: bool = False  # follow the conventions of ``fftconvolve``
    is_2d: bool = False  # or those of ``convolve2d``


class Recipe(NamedTuple):
    """How a convolution of two shapes becomes a cross-correlation of an image with a kernel."""

    swapped: bool  # in2 is the image
    image: tuple[slice, ...]  # the part of the image that the result depends on
    kernel: tuple[slice, ...]  # likewise, and reversed where it slides
    reach: Reach
    result: Shape


def check_shapes(first: Shape, second: Shape, options: Options) -> None:
    if options.is_2d and not len(first) == len(second) == 2:
        raise _refusal(first, second, "two axes each")
    if len(first) != len(second):
        raise _refusal(first, second, "the same number of axes")
    if not options.is_spectral and (0 in second or (0 in first and options.mode != "same")):
        raise _refusal(first, second, "no empty array")


def _refusal(first: Shape, second: Shape, expected: str) -> ArgumentError:
    return ArgumentError(f"in1 and in2 have the shapes {first} and {second}; expected {expected}")


@functools.lru_cache(256)
def recipe_for(
    first: Shape, second: Shape, options: Options, axes: Shape | None, has_fill: bool
) -> Recipe:
    has_zeros = BOUNDARIES[options.boundary] == "constant" and not has_fill
    has_border = not has_zeros and options.mode != "valid"
    sliding = _sliding_axes(first, second, options, axes, has_border)
    # With zeros around them the inputs commute, and the smaller is the better kernel.
    sizes = [(prod([shape[axis] for axis in sliding]), prod(shape)) for shape in (first, second)]
    is_larger = sizes[1][1] > sizes[0][1] if options.is_2d else sizes[1] > sizes[0]
    swapped = is_larger and not has_border
    steps: list[tuple[slice, slice, tuple[int, int] | None, int]] = []
    for axis, (n, m) in enumerate(zip(first, second, strict=True)):
        start, count = _window(n, m, options)
        size, taps = (m, n) if swapped else (n, m)
        if axis in sliding:
            before, after = taps - 1 - start, start + count - size
            crop = slice(max(0, -before), size + min(0, after))
            steps.append((crop, slice(None, None, -1), (max(0, before), max(0, after)), count))
        elif n == 1:  # the results along this axis are those of in2's cells
            crops = slice(None), slice(start, start + count)
            steps.append((crops[swapped], crops[not swapped], None, count))
        else:
            steps.append((slice(None), slice(None), None, n))
    recipe = Recipe(swapped, *zip(*steps, strict=True))
    check_reach(recipe.reach, first if swapped else second, "in1" if swapped else "in2")
    return recipe


def _sliding_axes(
    first: Shape, second: Shape, options: Options, axes: Shape | None, has_border: bool
) -> list[int]:
    """Return the axes to convolve. Where an input has the length 1, that is mere broadcasting."""
    if axes == ():
        raise ArgumentError("axes is empty; expected at least one axis, or None for all")
    both = [axis for axis, m in enumerate(second) if m > 1 and (first[axis] > 1 or has_border)]
    sliding = [axis for axis in both if axes is None or axis in axes]
    if any(first[axis] != second[axis] for axis in both if axis not in sliding):
        raise _refusal(first, second, f"them to broadcast along all axes but {axes}")
    compared = sliding if options.is_spectral else range(len(first))
    larger = {first[axis] > second[axis] for axis in compared if first[axis] != second[axis]}
    if options.mode == "valid" and len(larger) > 1:
        expected = "one to be at least as large as the other along every axis, for mode='valid'"
        raise _refusal(first, second, expected)
    return sliding


def _window(first: int, second: int, options: Options) -> tuple[int, int]:
    """Return the start and the length of a mode's part of the full result, along one axis."""
    if options.mode == "same":
        return (second if options.is_2d and options.correlates else second - 1) // 2, first
    if options.mode == "valid":
        return min(first, second) - 1, abs(first - second) + 1
    return 0, first + second - 1
