"""Running a chosen candidate on the caller's arrays."""

from functools import partial

import numpy as np

from convtune.backends.base import Array, Backend, Operands
from convtune.calls import Binding, Call, View
from convtune.complex_conv import run_as_real
from convtune.errors import OutOfMemoryError, UnsupportedError
from convtune.tuning.selection import Selection

_BYTE = np.dtype(np.uint8)


def execute(binding: Binding, selection: Selection, given: Operands) -> Array:
    """Compute the result. ``given`` has the caller's own arrays, with ``out`` or None as result."""
    backend, out = binding.call.backend, given.result
    try:
        operands = _operands(binding, given)
        run(binding.call, selection, operands)
    except MemoryError as error:
        raise OutOfMemoryError(
            f"{backend.name} has no room for {binding.call.problem}: {error}"
        ) from error
    result, axes = operands.result, binding.result_axes
    if axes is not None:
        result = result.transpose(axes)
    if out is None:
        return result
    if not backend.overlap(out, result):
        backend.copy(out, result)
    return out


def run(call: Call, selection: Selection, operands: Operands) -> None:
    """Write the result, given operands that are dense and in memory order."""
    backend = call.backend
    if call.dtype.kind == "c":
        run_as_real(backend, call.problem, operands, partial(_run, backend, selection))
    else:
        _run(backend, selection, operands)


def operand(backend: Backend, array: Array, view: View) -> Array:
    """Return the array dense and in memory order, copied only if it must be."""
    if view.axes is not None:
        array = array.transpose(view.axes)
    if view.usable:
        return array
    copy = backend.temporary(array.shape, array.dtype)
    backend.copy(copy, array)
    return copy


def _operands(binding: Binding, given: Operands) -> Operands:
    call, backend = binding.call, binding.call.backend
    first = operand(backend, given.first, binding.first)
    second = operand(backend, given.second, binding.second)
    bias = None if binding.bias is None else operand(backend, given.bias, binding.bias)
    out, z = given.result, None
    if given.beta:
        source, view = (out, binding.out) if given.z is None else (given.z, binding.z)
        assert view is not None
        z = operand(backend, source, view)
    if binding.out is None:
        result = backend.empty(binding.result_shape, call.dtype)
    else:
        in_place = given.z is None or given.z is out
        read = (first, second, bias, None if in_place else z)
        if binding.out.usable and not any(a is not None and backend.overlap(out, a) for a in read):
            result = z if z is not None and in_place else operand(backend, out, binding.out)
        else:
            result = backend.temporary(binding.result_shape, call.dtype)
    return Operands(first, second, result, bias, z, given.alpha, given.beta)


def _run(backend: Backend, selection: Selection, operands: Operands) -> None:
    candidate = selection.candidate
    while True:
        try:
            size = candidate.workspace
            workspace = backend.temporary((size,), _BYTE) if size else None
        except MemoryError as error:
            candidate = selection.smaller_than(candidate, error)
            continue
        try:
            return candidate.run(operands, workspace)
        except UnsupportedError as error:
            candidate = selection.instead_of(candidate, error)
