"""A complex convolution as one real convolution with twice the channels and filters.

A channels-last complex array is a real one whose channels are real and imaginary parts in turn.
Each weight a + bi becomes the matrix [[a, -b], [b, a]]. Its transpose is that of the conjugate,
so the real backward passes are the conjugate adjoints.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from convtune.backends.base import Backend
from convtune.backends.device import Array, Operands
from convtune.core.problem import BACKWARD_FILTER, FORWARD, NCHW, NHWC, Problem, Shape


@functools.lru_cache(256)
def real_problem(problem: Problem) -> Problem:
    """Return the problem that stands for a complex one with these shapes and this dtype's parts."""
    (batch, channels, *cells), (filters, depth, *kernel) = problem.x, problem.w
    # A filter's gradient is added to out only once it is complex again.
    beta = problem.epilogue.beta and problem.pass_ != BACKWARD_FILTER
    return problem._replace(
        x=(batch, 2 * channels, *cells),
        w=(2 * filters, 2 * depth, *kernel),
        order=NHWC,
        epilogue=problem.epilogue._replace(beta=beta),
    ).canonical()


def run_as_real(
    backend: Backend, problem: Problem, given: Operands, run: Callable[[Operands], None]
) -> None:
    """Write a complex result, given a function that runs the real problem."""
    if not given.result.size:
        return
    first_shape, second_shape, result_shape = problem.shapes
    first = _real_image(backend, problem, given.first, first_shape)
    if problem.pass_ == BACKWARD_FILTER:
        real = real_problem(problem)
        matrices = backend.temporary(real.in_memory(real.w), first.dtype)
        second = _real_image(backend, problem, given.second, second_shape)
        run(Operands(first, second, matrices, alpha=given.alpha))
        _fold(backend, problem, matrices, given)
        return
    target = result = _channels_last(problem, given.result, result_shape)
    if not _is_channels_last(problem, result_shape):
        result = backend.temporary(target.shape, target.dtype)
    real_result = _interleaved(result)
    z = None if given.z is None else _real_image(backend, problem, given.z, result_shape)
    if given.z is given.result and result is target:
        z = real_result
    bias = None if given.bias is None else _interleaved(given.bias.reshape(result_shape[1]))
    matrices = _matrices(backend, _channels_last(problem, given.second, second_shape))
    alpha = given.alpha if given.scales is None else _each_twice(backend, given.scales)
    run(Operands(first, matrices, real_result, bias, z, alpha, given.beta))
    if result is not target:
        backend.copy(target, result)


def conjugate(backend: Backend, array: Array) -> Array:
    with backend.active():
        result = backend.dense_copy(array)
        backend.copy(parts(result)[..., 1], _negated(backend, parts(array)[..., 1]))
    return result


def complex_sum(backend: Backend, array: Array, axes: Shape) -> Array:
    sums = backend.sum(parts(array), axes)
    result = backend.empty(sums.shape[:-1], array.dtype)
    backend.copy(parts(result), sums)
    return result


def _real_dtype(array: Array) -> np.dtype[Any]:
    return np.dtype(f"{array.dtype.byteorder}f{array.dtype.itemsize // 2}")


def parts(array: Array) -> Array:
    """Return a view with one more axis: the real part, then the imaginary one."""
    return array[..., None].view(_real_dtype(array))


def _interleaved(dense: Array) -> Array:
    flat = dense.reshape(dense.size).view(_real_dtype(dense))
    return flat.reshape(*dense.shape[:-1], 2 * dense.shape[-1])


def _each_twice(backend: Backend, scales: Array) -> Array:
    """Return the scales of the real problem: one for each part of a complex channel."""
    return backend.dense_copy(scales.reshape(-1, 1), (scales.size, 2)).reshape(-1)


def _is_channels_last(problem: Problem, shape: Shape) -> bool:
    return problem.order == NHWC or shape[1] == 1 or all(size == 1 for size in shape[2:])


def _channels_last(problem: Problem, operand: Array, shape: Shape) -> Array:
    """Return a view of an operand with its channels as the last axis."""
    whole = operand.reshape(problem.in_memory(shape))
    return whole if problem.order == NHWC else whole.transpose(0, *range(2, len(shape)), 1)


def _real_image(backend: Backend, problem: Problem, operand: Array, shape: Shape) -> Array:
    image = _channels_last(problem, operand, shape)
    return _interleaved(image if _is_channels_last(problem, shape) else backend.dense_copy(image))


def _combine(backend: Backend, operands: Operands) -> None:
    """Write ``alpha * first + beta * z``, for dense real arrays of one size."""
    result = operands.result
    if result.size:
        flat = Problem(FORWARD, (result.size, 1), (1, 1), result.dtype.name, NCHW, (), (), ())
        backend.epilogue(flat, operands)


def _negated(backend: Backend, real: Array) -> Array:
    copy = backend.dense_copy(real)
    _combine(backend, Operands(copy, None, copy, alpha=-1.0))
    return copy


def _matrices(backend: Backend, w: Array) -> Array:
    """Return the real filter for a complex one. Both have their channels last."""
    filters, *kernel, depth = w.shape
    real, imaginary = parts(w)[..., 0], parts(w)[..., 1]
    matrices = backend.temporary((filters, 2, *kernel, depth, 2), real.dtype)
    backend.copy(matrices[:, 0, ..., 0], real)
    backend.copy(matrices[:, 0, ..., 1], _negated(backend, imaginary))
    backend.copy(matrices[:, 1, ..., 0], imaginary)
    backend.copy(matrices[:, 1, ..., 1], real)
    return matrices.reshape(2 * filters, *kernel, 2 * depth)


def _fold(backend: Backend, problem: Problem, matrices: Array, given: Operands) -> None:
    """Write the gradient of each weight, given those of its matrix's four entries."""
    filters, depth, *kernel = problem.w
    matrices = matrices.reshape(filters, 2, *kernel, depth, 2)
    dw = given.result
    if given.z is not None:
        dw = backend.temporary(dw.shape, dw.dtype)
    halves = parts(_channels_last(problem, dw, problem.w))
    for part, sign in ((0, 1.0), (1, -1.0)):
        total = backend.dense_copy(matrices[:, part, ..., 0])
        other = backend.dense_copy(matrices[:, 1 - part, ..., 1])
        _combine(backend, Operands(total, None, total, None, other, beta=sign))
        backend.copy(halves[..., part], total)
    if given.z is not None:
        total = _interleaved(dw)
        _combine(
            backend, Operands(total, None, total, None, _interleaved(given.z), beta=given.beta)
        )
        backend.copy(given.result, dw)
