"""Checking a call, and finding its problem and the views that put its arrays in memory order.

This depends only on shapes, strides and options, so a plan does it once for each signature.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from convtune.backends.base import Backend
from convtune.conv.arguments import Descriptions
from convtune.conv.complex import real_problem
from convtune.core.dtypes import (
    DTYPES,
    EIGHT_BITS,
    PARTS,
    checked_dtype,
    dtype_name,
    epilogue_dtype,
    numpy_dtype,
)
from convtune.core.geometry import check_ranks, forward_problem, warn_if_not_spatial
from convtune.core.problem import (
    BACKWARD_DATA,
    BACKWARD_FILTER,
    DEFAULT_SLOPE,
    FORWARD,
    NCHW,
    ROLES,
    Epilogue,
    Problem,
    Shape,
)
from convtune.core.quantization import Quantization, quantized
from convtune.core.strides import (
    from_logical,
    is_dense,
    logical_axes,
    overlaps_itself,
    read_order,
    to_logical,
)
from convtune.descriptors import ConvolutionDescriptor
from convtune.errors import ArgumentError, ArgumentTypeError
from convtune.interop.arrays import Spec, check_alike

NAMES = {FORWARD: ("x", "w"), BACKWARD_DATA: ("dy", "w"), BACKWARD_FILTER: ("x", "dy")}
_OPERAND_DTYPES = (*DTYPES, *EIGHT_BITS)
_BIAS = 3  # its position, after those of the operands and the result


class Request(NamedTuple):
    """A call's arguments, other than its arrays."""

    pass_: str
    conv: ConvolutionDescriptor
    layout: str
    shape: Shape | None = None  # of the result, for the backward passes
    alpha: bool = False  # is a number other than 1
    beta: bool = False  # is not 0
    activation: str | None = None
    slope: float = DEFAULT_SLOPE
    names: tuple[str, str] = NAMES[FORWARD]
    quantization: Quantization | None = None
    frozen: bool = False  # the second operand is given as a ``FrozenFilter``


class Call(NamedTuple):
    """A problem on a device, and how the caller arranges its axes."""

    backend: Backend
    problem: Problem
    layout: str
    batched: bool
    dtype: np.dtype[Any]  # of the first operand
    names: tuple[str, str]

    @property
    def tuned(self) -> Problem:
        """The problem that the device runs: for a complex call, the equivalent real problem."""
        return real_problem(self.problem) if self.dtype.kind == "c" else self.problem

    def dtype_at(self, position: int) -> np.dtype[Any]:
        """Return the dtype of the first operand (0), the second (1), the result (2) or the bias."""
        problem = self.problem
        if not problem.result:
            return self.dtype
        return numpy_dtype((*problem.dtypes, problem.bias_dtype)[position])

    def has_batch(self, position: int) -> bool:
        """Tell whether the first operand (0), the second (1) or the result (2) has all its axes."""
        return self.batched or ROLES[self.problem.pass_][position] == "w"

    def shape(self, position: int) -> Shape:
        return from_logical(self.problem.shapes[position], self.layout, self.has_batch(position))

    def axes(self, position: int) -> Shape:
        """Return the transposition that puts the caller's axes into memory order."""
        rank = len(self.problem.w)
        return _axes(rank, self.layout, self.has_batch(position), self.problem.order)


@functools.cache
def _axes(rank: int, layout: str, batched: bool, order: str) -> Shape:
    where = logical_axes(rank if batched else rank - 1, layout, batched)
    return from_logical(where if batched else (0, *where), order, batched)


class View(NamedTuple):
    """How one of the caller's arrays becomes a dense operand in memory order."""

    axes: Shape | None  # None where the axes are in memory order already
    usable: bool  # False if the array must be copied


class Binding(NamedTuple):
    """A call, with the view of each of its arrays."""

    call: Call
    first: View
    second: View
    bias: View | None
    z: View | None
    out: View | None
    scales: View | None  # alpha, if it is an array
    result_shape: Shape  # in memory order
    result_axes: Shape | None  # the transposition from memory order to the caller's order


def find_problem(request: Request, first: Spec, second: Spec, bias: bool) -> tuple[Problem, bool]:
    """Return the problem, with TF32 and alignment still unset, and whether x has a batch axis."""
    roles, layout = ROLES[request.pass_], request.layout
    shapes = dict(zip(roles, (first.shape, second.shape, request.shape), strict=True))
    names = dict(zip(roles, (*request.names, f"{roles[2]}_shape"), strict=True))
    x, w, dy = shapes["x"], shapes["w"], shapes["y"]
    assert x is not None and w is not None
    batched = check_ranks(x, w, names["x"], names["w"])
    dtype = checked_dtype(first.dtype, f"the dtype of {request.names[0]}", _OPERAND_DTYPES)
    result = request.quantization and request.quantization.dtype
    if dtype not in EIGHT_BITS and result not in (None, dtype):
        raise ArgumentTypeError(
            f"dtype is {result}, but x is {dtype}; only 8-bit operands give another dtype"
        )
    if dtype in PARTS and request.activation is not None:
        raise ArgumentError(f"activation is {request.activation!r}; expected None for {dtype}")
    problem = forward_problem(
        to_logical(x, layout, batched), to_logical(w, layout), request.conv, PARTS.get(dtype, dtype)
    )
    if dy is not None and dy != (expected := from_logical(problem.y, layout, batched)):
        raise ArgumentError(
            f"{names['y']} has shape {dy}; expected {expected}, "
            f"for {names['x']} {x} and {names['w']} {w}"
        )
    logical = [
        (to_logical(spec.shape, layout, whole), to_logical(spec.strides, layout, whole, 0))
        for spec, whole in ((first, batched), (second, batched or roles[1] == "w"))
    ]
    order = read_order(logical, first.dtype.itemsize, layout)
    epilogue = Epilogue(request.alpha, request.beta, bias, request.activation, request.slope)
    problem = problem._replace(
        pass_=request.pass_, order=order, epilogue=epilogue, frozen=request.frozen
    )
    return problem.canonical(), batched


def resolve(request: Request, arrays: Descriptions, allow_tf32: bool | None = None) -> Binding:
    """Check a call, given descriptions of its two operands, bias, z, out and any scales."""
    first, second, bias, z, out, *scales = (array and Spec(*array) for array in arrays)
    assert first is not None and second is not None
    problem, batched = find_problem(request, first, second, bias is not None)
    if scales:
        problem = problem._replace(epilogue=problem.epilogue._replace(scales=True))
    problem = quantized(problem, request.quantization or Quantization())
    call = Call(first.backend, problem, request.layout, batched, first.dtype, request.names)
    _check_arrays(call, first, second, bias, z, out)
    warn_if_not_spatial(problem.w, request.conv)
    wanted = request.conv.allow_tf32 if request.conv.allow_tf32 is not None else allow_tf32
    used = ((first, 0), (second, 1), (z if request.beta else None, 2), (out, 2))
    problem = problem._replace(
        tf32=bool(wanted) and first.backend.has_tf32 and problem.dtype == "float32",
        # A copy is always aligned, so only arrays that are used in place matter.
        # cuDNN's engines for 8 bits all need alignment, so there a misaligned array is copied.
        aligned=bool(problem.result)
        or all(spec.aligned or not _dense(call, spec, at) for spec, at in used if spec),
    )
    return _binding(call._replace(problem=problem), first, second, bias, z, out, *scales)


def bind(call: Call, arrays: Descriptions) -> Binding:
    """Check a call's arrays against a known problem, and find their views."""
    first, second, bias, z, out, *scales = (array and Spec(*array) for array in arrays)
    assert first is not None and second is not None
    _check_arrays(call, first, second, bias, z, out)
    return _binding(call, first, second, bias, z, out, *scales)


def _binding(
    call: Call,
    first: Spec,
    second: Spec,
    bias: Spec | None,
    z: Spec | None,
    out: Spec | None,
    scales: Spec | None = None,
) -> Binding:
    axes, shape = call.axes(2), call.shape(2)
    return Binding(
        call,
        view(call, first, 0),
        View(None, True) if call.problem.frozen else view(call, second, 1),
        bias and View(None, _in_place(bias)),
        z and view(call, z, 2),
        out and view(call, out, 2),
        scales and _scales_view(call, scales),
        tuple(shape[axis] for axis in axes),
        _unless_identity(tuple(axes.index(axis) for axis in range(len(axes)))),
    )


def view(call: Call, spec: Spec, position: int) -> View:
    usable = _dense(call, spec, position) and (spec.aligned or not call.problem.aligned)
    return View(_unless_identity(call.axes(position)), usable)


def _scales_view(call: Call, spec: Spec) -> View:
    """Check an alpha for each filter. It is used in place if it has the epilogue's dtype."""
    dtype = dtype_name(spec.dtype, "the dtype of alpha")
    _check_place_and_shape(call, "alpha", spec, bias_shapes(call))
    return View(None, _in_place(spec) and dtype == epilogue_dtype(call.problem.dtype))


def _in_place(spec: Spec) -> bool:
    return spec.aligned and is_dense(spec.shape, spec.strides, spec.dtype.itemsize)


def check_array(call: Call, name: str, spec: Spec, position: int) -> None:
    """Refuse an array whose device, dtype or shape is not what the call has at that position."""
    dtype = call.dtype_at(position)
    if not call.problem.result:
        check_alike(name, spec.backend.name, spec.dtype, call.backend.name, dtype)
    elif spec.dtype != dtype:
        of_w, of_bias = f"for an x of {call.dtype}", "in the units of alpha times the sums"
        reason = ("as planned", of_w, "which is the result's", of_bias)[position]
        raise ArgumentTypeError(f"{name} has the dtype {spec.dtype}; expected {dtype}, {reason}")
    shapes = bias_shapes(call) if position == _BIAS else [call.shape(position)]
    _check_place_and_shape(call, name, spec, shapes)


def _check_place_and_shape(call: Call, name: str, spec: Spec, shapes: list[Shape]) -> None:
    check_alike(name, spec.backend.name, None, call.backend.name, None)
    if spec.shape not in shapes:
        expected = " or ".join(map(str, dict.fromkeys(shapes)))
        raise ArgumentError(f"{name} has shape {spec.shape}; expected {expected}")


def bias_shapes(call: Call) -> list[Shape]:
    """Return ``(K,)``, and the shapes that broadcast against the result's channel axis."""
    result = call.problem.shapes[2]
    whole = from_logical((1, result[1]) + (1,) * (len(result) - 2), call.layout)
    shorter = range(2) if call.layout == NCHW else range(len(whole))
    return [result[1:2], *(whole[dropped:] for dropped in shorter)]


def _check_arrays(call: Call, *specs: Spec | None) -> None:
    names = (*call.names, "bias", "z", "out")
    for name, spec, position in zip(names, specs, (0, 1, _BIAS, 2, 2), strict=True):
        if spec is not None:
            check_array(call, name, spec, position)
    out = specs[-1]
    if out is not None and overlaps_itself(out.shape, out.strides, out.dtype.itemsize):
        raise ArgumentError(f"out has strides {out.strides}, so that its elements share memory")


def _dense(call: Call, spec: Spec, position: int) -> bool:
    axes = call.axes(position)
    shape, strides = (tuple(values[axis] for axis in axes) for values in (spec.shape, spec.strides))
    return is_dense(shape, strides, spec.dtype.itemsize)


def _unless_identity(axes: Shape) -> Shape | None:
    return None if axes == tuple(range(len(axes))) else axes
