"""The slower branch of a plan: it runs a candidate on arrays, and copies them where needed."""

from functools import partial

import numpy as np

from convtune.backends.base import Backend
from convtune.backends.device import Array, Operands
from convtune.conv.arguments import Given
from convtune.conv.calls import Binding, Call, View
from convtune.conv.complex import run_as_real
from convtune.conv.frozen_filter import FrozenFilter
from convtune.core.dtypes import epilogue_dtype
from convtune.errors import OutOfMemoryError, UnsupportedError
from convtune.tuning.select.selection import Selection

_BYTE = np.dtype(np.uint8)


def execute(binding: Binding, selection: Selection, given: Given) -> Array:
    """Run a call on the caller's arrays, whatever their strides and however they overlap."""
    first, second, bias, z, out, alpha, beta = given
    call, backend = binding.call, binding.call.backend
    try:
        first = operand(backend, first, binding.first)
        second = operand(backend, second, binding.second)
        if binding.bias is not None:
            bias = operand(backend, bias, binding.bias)
        if binding.scales is not None:
            alpha = scales_operand(binding, alpha)
        if out is None:
            z = operand(backend, z, binding.z) if beta and binding.z else None
            result = backend.empty(binding.result_shape, call.dtype_at(2))
        else:
            read = (
                (first,) if call.problem.frozen else (first, second, bias, binding.scales and alpha)
            )
            z, result = _z_and_result(binding, read, z, out, beta)
        run(call, selection, Operands(first, second, result, bias, z, alpha, beta))
    except MemoryError as error:
        raise OutOfMemoryError(f"{backend.name} has no room for {call.problem}: {error}") from error
    if binding.result_axes is not None:
        result = result.transpose(binding.result_axes)
    if out is None:
        return result
    if not backend.overlap(out, result):
        backend.copy(out, result)
    return out


def run(call: Call, selection: Selection, operands: Operands) -> None:
    """Write the result, given operands that are dense and in memory order."""
    backend = call.backend
    if call.dtype.kind == "c":
        run_as_real(backend, call.problem, operands, partial(_run, call, selection))
    else:
        _run(call, selection, operands)


def operand(backend: Backend, array: Array, view: View) -> Array:
    """Return the array dense and in memory order, copied only if it must be."""
    if view.axes is not None:
        array = array.transpose(view.axes)
    return array if view.usable else backend.dense_copy(array)


def scales_operand(binding: Binding, alpha: Array) -> Array:
    """Return an alpha for each filter dense and in the epilogue's dtype."""
    assert binding.scales is not None
    if binding.scales.usable:
        return alpha
    return binding.call.backend.converted(
        alpha, np.dtype(epilogue_dtype(binding.call.problem.dtype))
    )


def _z_and_result(
    binding: Binding, read: tuple[Array, ...], z: Array | None, out: Array, beta: float
) -> tuple[Array | None, Array]:
    """Return the array that beta scales, and the array to write: ``out``, or else a temporary."""
    backend, view = binding.call.backend, binding.out
    assert view is not None
    if not beta:
        z = None
    elif z is out or binding.z is None:
        z = operand(backend, out, view)
        if view.usable and _apart(backend, out, read):
            return z, z
    else:
        z = operand(backend, z, binding.z)
    if view.usable and _apart(backend, out, (*read, z)):
        return z, operand(backend, out, view)
    return z, backend.temporary(binding.result_shape, binding.call.dtype_at(2))


def _apart(backend: Backend, out: Array, others: tuple[Array | None, ...]) -> bool:
    return not any(other is not None and backend.overlap(out, other) for other in others)


def _run(call: Call, selection: Selection, operands: Operands) -> None:
    backend, candidate, second = call.backend, selection.candidate, operands.second
    while True:
        try:
            size = candidate.workspace
            workspace = backend.temporary((size,), _BYTE) if size else None
        except MemoryError as error:
            candidate = selection.smaller_than(candidate, error)
            continue
        try:
            if isinstance(second, FrozenFilter):  # a substitute may pack in another way
                operands = operands._replace(
                    second=second.packed_for(candidate, call.problem.order)
                )
            return selection.metered(candidate.run)(operands, workspace)
        except UnsupportedError as error:
            candidate = selection.instead_of(candidate, error)
