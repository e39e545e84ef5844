"""The convolutions: one call each, tuned at first sight and remembered."""

from typing import Any

from convtune import config
from convtune.arguments import (
    LAYOUT,
    MODE,
    ONE,
    ZERO,
    activation_name,
    check_destination,
    convolution,
    describe_all,
    residual_scale,
    scalar,
)
from convtune.arrays import Spec, check_layout, describe, from_logical, read_order, to_logical
from convtune.backends.base import Array, Operands
from convtune.calls import NAMES, Request, resolve
from convtune.complex_conv import complex_sum, conjugate
from convtune.descriptors import ConvolutionDescriptor, checked_shape, integers
from convtune.dtypes import dtype_name
from convtune.errors import ArgumentError
from convtune.execution import execute
from convtune.foreign import takes_foreign_arrays
from convtune.geometry import check_ranks, transposed_shapes
from convtune.problem import BACKWARD_DATA, BACKWARD_FILTER, FORWARD, NCHW, Shape, memory_axes
from convtune.tuning.tuner import select


@takes_foreign_arrays
def conv_forward(
    x: Array,
    w: Array,
    conv: ConvolutionDescriptor | None = None,
    *,
    bias: Array | None = None,
    activation: str | None = None,
    z: Array | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    padding: Any = ZERO,
    stride: Any = ONE,
    dilation: Any = ONE,
    groups: int = ONE,
    mode: str = MODE,
    layout: str = LAYOUT,
    out: Array | None = None,
) -> Array:
    """Return ``activation(alpha * conv(x, w) + beta * z + bias)``.

    ``beta`` is 1 when ``z`` is given and 0 otherwise; with ``beta`` and no ``z``, ``out`` takes
    the place of ``z``. Give the geometry as ``conv`` or as keywords, not both.
    """
    conv = convolution(conv, padding, stride, dilation, groups, mode)
    given = Operands(x, w, out, bias, z, scalar(alpha, "alpha"), residual_scale(beta, z))
    return _compute(FORWARD, conv, layout, given, activation=activation_name(activation))


@takes_foreign_arrays
def conv_backward_data(
    dy: Array,
    w: Array,
    x_shape: Shape,
    conv: ConvolutionDescriptor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    padding: Any = ZERO,
    stride: Any = ONE,
    dilation: Any = ONE,
    groups: int = ONE,
    mode: str = MODE,
    layout: str = LAYOUT,
    out: Array | None = None,
) -> Array:
    """Return ``alpha * dx + beta * out``, where dx is the gradient of the input."""
    conv = convolution(conv, padding, stride, dilation, groups, mode)
    given = Operands(dy, w, out, None, None, scalar(alpha, "alpha"), scalar(beta, "beta"))
    return _compute(BACKWARD_DATA, conv, layout, given, checked_shape(x_shape, "x_shape"))


@takes_foreign_arrays
def conv_backward_filter(
    x: Array,
    dy: Array,
    w_shape: Shape,
    conv: ConvolutionDescriptor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    padding: Any = ZERO,
    stride: Any = ONE,
    dilation: Any = ONE,
    groups: int = ONE,
    mode: str = MODE,
    layout: str = LAYOUT,
    out: Array | None = None,
) -> Array:
    """Return ``alpha * dw + beta * out``, where dw is the gradient of the filter."""
    conv = convolution(conv, padding, stride, dilation, groups, mode)
    given = Operands(x, dy, out, None, None, scalar(alpha, "alpha"), scalar(beta, "beta"))
    return _compute(BACKWARD_FILTER, conv, layout, given, checked_shape(w_shape, "w_shape"))


@takes_foreign_arrays
def conv_backward_bias(dy: Array, *, layout: str = LAYOUT) -> Array:
    """Return the gradient of the bias: ``dy``, which has a batch axis, summed to ``(K,)``."""
    spec = Spec(*describe(dy, "dy"))
    dtype_name(spec.dtype, "the dtype of dy", or_complex=True)
    if not 2 <= len(spec.shape) <= 5:
        raise ArgumentError(f"dy has shape {spec.shape}; expected 2 to 5 axes, the batch included")
    channel = 1 if check_layout(layout) == NCHW else len(spec.shape) - 1
    axes = tuple(axis for axis in range(len(spec.shape)) if axis != channel)
    with spec.backend.active():
        if spec.dtype.kind == "c":
            return complex_sum(spec.backend, dy, axes)
        return spec.backend.sum(dy, axes)


@takes_foreign_arrays
def conv_transpose(
    x: Array,
    w: Array,
    conv: ConvolutionDescriptor | None = None,
    *,
    bias: Array | None = None,
    output_padding: Any = 0,
    padding: Any = ZERO,
    stride: Any = ONE,
    dilation: Any = ONE,
    groups: int = ONE,
    mode: str = MODE,
    layout: str = LAYOUT,
    out: Array | None = None,
) -> Array:
    """Return the transposed convolution, with PyTorch's meaning of ``w`` and the paddings."""
    conv = convolution(conv, padding, stride, dilation, groups, mode)
    dy, shape = as_backward_data(x, w, conv, output_padding, check_layout(layout))
    if w.dtype.kind == "c":
        # The backward-data pass conjugates its filter, and a transposed convolution does not.
        dtype_name(w.dtype, "the dtype of w", or_complex=True)
        w = conjugate(describe(w, "w")[3], w)
    return _compute(
        BACKWARD_DATA, conv, layout, Operands(dy, w, out, bias), shape, names=("x", "w")
    )


def as_backward_data(
    x: Array, w: Array, conv: ConvolutionDescriptor, output_padding: Any, layout: str
) -> tuple[Array, Shape]:
    """Return the ``dy`` and ``x_shape`` whose backward-data pass is the transposed convolution."""
    spec, w_shape = Spec(*describe(x, "x")), describe(w, "w")[0]
    batched = check_ranks(spec.shape, w_shape, "x", "w")
    given, extra = (
        to_logical(spec.shape, layout, batched),
        integers(output_padding, "output_padding", 0),
    )
    output, needed = transposed_shapes(given, to_logical(w_shape, layout), conv, extra)
    if needed != given:
        x = _zero_extended(x, spec, needed, layout, batched)
    return x, from_logical(output, layout, batched)


def _zero_extended(x: Array, spec: Spec, shape: Shape, layout: str, batched: bool) -> Array:
    logical = to_logical(spec.shape, layout, batched), to_logical(spec.strides, layout, batched, 0)
    order = read_order([logical], spec.dtype.itemsize, layout)
    axes = memory_axes(len(shape), order)
    with spec.backend.active():
        dense = spec.backend.temporary(from_logical(shape, order), spec.dtype)
        spec.backend.fill_bytes(dense, 0)
        extended = dense.transpose(from_logical(tuple(map(axes.index, range(len(shape)))), layout))
        extended = extended if batched else extended[0]
        spec.backend.copy(extended[tuple(map(slice, spec.shape))], x)
    return extended


def _compute(
    pass_: str,
    conv: ConvolutionDescriptor,
    layout: str,
    given: Operands,
    shape: Shape | None = None,
    activation: str | None = None,
    names: tuple[str, str] | None = None,
) -> Array:
    first, second, out, bias, z, alpha, beta = given
    settings, names = config.current(), names or NAMES[pass_]
    request = Request(
        pass_,
        conv,
        check_layout(layout),
        shape,
        alpha != 1,
        beta != 0,
        activation,
        settings.allow_tf32,
        names,
    )
    binding = resolve(request, *describe_all(names, first, second, bias, z, out))
    check_destination(out, z, beta)
    call = binding.call
    with call.backend.active():
        return execute(binding, select(call.backend, call.tuned, settings), given)
