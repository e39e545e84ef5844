"""The convolution functions. A new problem is tuned at its first call, and then remembered."""

from functools import partial
from typing import Any

from numpy import ndarray

from convtune import backends, config
from convtune.backends.device import Array
from convtune.conv.arguments import (
    LAYOUT,
    MODE,
    ONE,
    ZERO,
    Given,
    check_destination,
    checked_activation,
    convolution,
    describe_all,
    is_scaling_number,
    quantization,
    residual_scale,
    scalar,
    scalar_or_scales,
    with_native_arrays,
)
from convtune.conv.calls import NAMES
from convtune.conv.complex import complex_sum, conjugate
from convtune.conv.plan import ArrayPlan, array_plan
from convtune.conv.usual import usual_forward
from convtune.core.dtypes import dtype_name
from convtune.core.geometry import check_ranks, transposed_shapes
from convtune.core.problem import (
    BACKWARD_DATA,
    BACKWARD_FILTER,
    DEFAULT_SLOPE,
    FORWARD,
    NCHW,
    Shape,
    memory_axes,
)
from convtune.core.quantization import Quantization
from convtune.core.strides import check_layout, from_logical, read_order, to_logical
from convtune.descriptors import ConvolutionDescriptor, checked_shape, integers
from convtune.errors import ArgumentError
from convtune.interop.arrays import describe, spec_of
from convtune.interop.foreign import takes_foreign_arrays
from convtune.tuning.tuner import tuner

_UNSCALED = 1.0


def conv_forward(
    x: Array,
    w: Array,
    conv: ConvolutionDescriptor | None = None,
    *,
    bias: Array | None = None,
    activation: str | None = None,
    negative_slope: float = DEFAULT_SLOPE,
    z: Array | None = None,
    alpha: float | Array = _UNSCALED,
    beta: float | None = None,
    padding: Any = ZERO,
    stride: Any = ONE,
    dilation: Any = ONE,
    groups: int = ONE,
    mode: str = MODE,
    layout: str = LAYOUT,
    dtype: Any = None,
    x_zero_point: int = ZERO,
    y_zero_point: int = ZERO,
    out: Array | None = None,
) -> Array:
    """Return ``activation(alpha * conv(x, w) + beta * z + bias)``.

    The first call with a new shape times the candidate algorithms and stores the result. Later
    calls, in any process, use the stored choice.

    Parameters
    ----------
    x : array
        The input, ``(N, C, *spatial)`` with up to three spatial axes; N may be left out. It may be
        a NumPy, CuPy, PyTorch or other DLPack array. All arrays share one device, and one dtype
        unless x has 8 bits.
    w : array
        The filter, ``(K, C / groups, *kernel)``.
    conv : ConvolutionDescriptor, optional
        Replaces the keywords ``padding``, ``stride``, ``dilation``, ``groups`` and ``mode``.
    bias : array, optional
        One value for each output channel, ``(K,)``.
    activation : str, optional
        "relu", "sigmoid", "tanh", "elu", "gelu", "silu", "relu6", "hardswish" or "leaky_relu".
    negative_slope : float
        The slope of "leaky_relu" below zero.
    z : array, optional
        A residual, of the result's shape.
    alpha : float or array
        The scale of the convolution, or a scale for each output channel, shaped like ``bias``. Such
        an array may have any real float dtype, and is applied in at least float32.
    beta : float
        The scale of ``z``. It defaults to 1 if ``z`` is given, and otherwise to 0. With ``beta``
        and no ``z``, the old contents of ``out`` are scaled.
    padding : int, sequence or str
        Zeros around each spatial axis: one integer, an integer or a ``(before, after)`` pair for
        each axis, or "valid", "full", "same" or "same_lower".
    stride, dilation : int or sequence of int
        One value, or one for each spatial axis.
    groups : int
        The number of groups into which the channels and the filters are divided.
    mode : str
        "cross_correlation", as in PyTorch, or "convolution", which flips the filter.
    layout : str
        "NCHW", or "NHWC" for an x of ``(N, *spatial, C)`` and a w of ``(K, *kernel, C / groups)``.
    dtype : dtype, optional
        The dtype of the result and of ``z``, for 8-bit operands, whose ``bias`` is float32. An x of
        int8 or uint8 and a w of int8 give exact int32 sums by default. With an epilogue they give
        int8, uint8, float32, float16 or bfloat16. Operands of float8_e4m3fn give float32 by
        default, or else float8_e4m3fn, float16 or bfloat16. An 8-bit result saturates.
    x_zero_point, y_zero_point : int
        The integers that stand for zero in x and in an 8-bit result. The first is subtracted from
        x before the padding. The second is added to the result after rounding to the nearest even.
    out : array, optional
        Where to write the result. It may overlap the inputs.

    Returns
    -------
    array
        ``out``, or a new array of the same kind as ``x``.

    Examples
    --------
    >>> import numpy as np, convtune as ct
    >>> x, w = np.ones((2, 3, 8, 8), "float32"), np.ones((4, 3, 3, 3), "float32")
    >>> ct.conv_forward(x, w, padding=1, stride=2, activation="relu").shape
    (2, 4, 4, 4)
    """
    numbers = None
    if dtype is not None or x_zero_point is not ZERO or y_zero_point is not ZERO:
        numbers = quantization(dtype, x_zero_point, y_zero_point, alpha, beta)
    elif type(x) is type(w) is ndarray and conv is z is beta is out is None and alpha is _UNSCALED:
        options = (padding, stride, dilation, groups, mode, layout, activation)
        if (
            negative_slope is DEFAULT_SLOPE
            and (y := usual_forward(x, w, bias, options)) is not None
        ):
            return y
    conv = convolution(conv, padding, stride, dilation, groups, mode)
    given = (x, w, bias, z, out, scalar_or_scales(alpha), residual_scale(beta, z))
    function = checked_activation(activation, negative_slope)
    return _compute(FORWARD, conv, layout, given, None, function, None, numbers)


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
    """Return ``alpha * dx + beta * out``, where dx is the gradient of a convolution's input.

    Parameters
    ----------
    dy : array
        The gradient of the forward convolution's result.
    w : array
        The filter.
    x_shape : tuple of int
        The shape of the forward convolution's input, and so of the result.
    conv, padding, stride, dilation, groups, mode, layout
        The geometry of the forward convolution, as in ``conv_forward``.
    alpha, beta : float
        The scales of the gradient, and of the old contents of ``out``.
    out : array, optional
        Where to write the result. It is required if ``beta`` is not 0.

    Examples
    --------
    >>> import numpy as np, convtune as ct
    >>> x, w = np.ones((2, 3, 8, 8), "float32"), np.ones((4, 3, 3, 3), "float32")
    >>> dy = ct.conv_forward(x, w)
    >>> ct.conv_backward_data(dy, w, x.shape).shape
    (2, 3, 8, 8)
    """
    conv = convolution(conv, padding, stride, dilation, groups, mode)
    given = (dy, w, None, None, out, scalar(alpha, "alpha"), scalar(beta, "beta"))
    return _compute(BACKWARD_DATA, conv, layout, given, checked_shape(x_shape, "x_shape"))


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
    """Return ``alpha * dw + beta * out``, where dw is the gradient of a convolution's filter.

    Parameters
    ----------
    x : array
        The forward convolution's input.
    dy : array
        The gradient of the forward convolution's result.
    w_shape : tuple of int
        The shape of the forward convolution's filter, and so of the result.
    conv, padding, stride, dilation, groups, mode, layout
        The geometry of the forward convolution, as in ``conv_forward``.
    alpha, beta : float
        The scales of the gradient, and of the old contents of ``out``.
    out : array, optional
        Where to write the result. It is required if ``beta`` is not 0.

    Examples
    --------
    >>> import numpy as np, convtune as ct
    >>> x, w = np.ones((2, 3, 8, 8), "float32"), np.ones((4, 3, 3, 3), "float32")
    >>> dy = ct.conv_forward(x, w)
    >>> ct.conv_backward_filter(x, dy, w.shape).shape
    (4, 3, 3, 3)
    """
    conv = convolution(conv, padding, stride, dilation, groups, mode)
    given = (x, dy, None, None, out, scalar(alpha, "alpha"), scalar(beta, "beta"))
    return _compute(BACKWARD_FILTER, conv, layout, given, checked_shape(w_shape, "w_shape"))


@takes_foreign_arrays
def conv_backward_bias(dy: Array, *, layout: str = LAYOUT) -> Array:
    """Return the gradient of a convolution's bias: ``dy`` summed over all axes but the channels.

    Parameters
    ----------
    dy : array
        The gradient of the convolution's result, with its batch axis.
    layout : str
        "NCHW" or "NHWC", which says where the channel axis is.

    Examples
    --------
    >>> import numpy as np, convtune as ct
    >>> ct.conv_backward_bias(np.ones((2, 3, 5))).tolist()
    [10.0, 10.0, 10.0]
    """
    spec = spec_of(dy, "dy")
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
    """Return a transposed convolution, with PyTorch's meaning of ``w`` and of the paddings.

    Parameters
    ----------
    x : array
        The input, ``(N, C, *spatial)``.
    w : array
        The filter, ``(C, K / groups, *kernel)``. A complex filter is not conjugated.
    bias : array, optional
        One value for each output channel, ``(K,)``.
    output_padding : int or sequence of int
        Cells added at the end of each spatial axis: fewer than the stride or the dilation.
    conv, padding, stride, dilation, groups, mode, layout, out
        As in ``conv_forward``. ``padding="same"`` gives an output of ``input * stride``.

    Examples
    --------
    >>> import numpy as np, convtune as ct
    >>> x, w = np.ones((2, 4, 8, 8), "float32"), np.ones((4, 3, 2, 2), "float32")
    >>> ct.conv_transpose(x, w, stride=2).shape
    (2, 3, 16, 16)
    """
    conv = convolution(conv, padding, stride, dilation, groups, mode)
    dy, shape = as_backward_data(x, w, conv, output_padding, check_layout(layout))
    if w.dtype.kind == "c":
        # The backward-data pass conjugates its filter, and a transposed convolution does not.
        dtype_name(w.dtype, "the dtype of w", or_complex=True)
        w = conjugate(describe(w, "w")[3], w)
    given = (dy, w, bias, None, out, 1.0, 0.0)
    return _compute(BACKWARD_DATA, conv, layout, given, shape, names=NAMES[FORWARD])


def as_backward_data(
    x: Array, w: Array, conv: ConvolutionDescriptor, output_padding: Any, layout: str
) -> tuple[Array, Shape]:
    """Return the ``dy`` and ``x_shape`` whose backward-data pass is the transposed convolution."""
    x_shape, w_shape = describe(x, "x")[0], describe(w, "w")[0]
    extra = integers(output_padding, "output_padding", 0)
    output, needed = tuner.plans(backward_data_shapes, x_shape, w_shape, conv, extra, layout)
    return x if needed == x_shape else _zero_extended(x, needed, layout, len(w_shape)), output


def backward_data_shapes(
    x: Shape, w: Shape, conv: ConvolutionDescriptor, extra: int | Shape, layout: str
) -> tuple[Shape, ...]:
    """Return ``transposed_shapes`` for shapes in the caller's layout."""
    batched = check_ranks(x, w, "x", "w")
    shapes = transposed_shapes(to_logical(x, layout, batched), to_logical(w, layout), conv, extra)
    return tuple(from_logical(shape, layout, batched) for shape in shapes)


def _zero_extended(x: Array, shape: Shape, layout: str, rank: int) -> Array:
    """Return ``x`` in the corner of a larger array, which has the same order in memory."""
    spec, batched = spec_of(x, "x"), x.ndim == rank
    logical = to_logical(spec.shape, layout, batched), to_logical(spec.strides, layout, batched, 0)
    order = read_order([logical], spec.dtype.itemsize, layout)
    axes = memory_axes(rank, order)
    with spec.backend.active():
        dense = spec.backend.zeros(from_logical(to_logical(shape, layout, batched), order), x.dtype)
        extended = dense.transpose(from_logical(tuple(map(axes.index, range(rank))), layout))
        extended = extended if batched else extended[0]
        spec.backend.copy(extended[tuple(map(slice, spec.shape))], x)
    return extended


def _compute(
    pass_: str,
    conv: ConvolutionDescriptor,
    layout: str,
    given: Given,
    shape: Shape | None = None,
    activation: tuple[str | None, float] = (None, DEFAULT_SLOPE),
    names: tuple[str, str] | None = None,
    numbers: Quantization | None = None,
) -> Array:
    """Find the call's plan and run it. ``shape`` is the result's, for the backward passes."""
    _, _, _, z, out, alpha, beta = given
    names = names or NAMES[pass_]
    arrays = describe_all(names, given)
    if arrays is None:
        again = partial(_compute, pass_, conv, layout, shape=shape, activation=activation)
        return with_native_arrays(partial(again, names=names, numbers=numbers), names, given)
    settings, layout = config.current(), NCHW if layout is LAYOUT else check_layout(layout)
    backend = backends.for_call(arrays[0][3], settings.threads)
    scaled = is_scaling_number(alpha)
    request = (pass_, conv, layout, shape, scaled, beta != 0, *activation, names, numbers)
    plan: ArrayPlan = tuner.plans(array_plan, request, arrays, backend, settings)
    if beta or out is not None:
        check_destination(out, z, beta)
    return plan.run(given)
