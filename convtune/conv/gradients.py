"""The pullbacks of ``conv_forward`` and ``conv_transpose``."""

from collections.abc import Callable
from typing import Any

from convtune.backends.device import Array, Operands
from convtune.conv.arguments import (
    check_destination,
    checked_activation,
    convolution,
    describe_all,
    quantization,
    residual_scale,
    scalar_or_scales,
)
from convtune.conv.calls import NAMES, Binding, Call, Request, check_array, resolve, view
from convtune.conv.execution import operand, scales_operand
from convtune.conv.functions import (
    as_backward_data,
    conv_backward_bias,
    conv_backward_data,
    conv_backward_filter,
    conv_forward,
    conv_transpose,
)
from convtune.core.dtypes import EIGHT_BITS
from convtune.core.problem import BACKWARD_DATA, FORWARD, Epilogue
from convtune.core.quantization import forward_only
from convtune.core.strides import check_layout
from convtune.descriptors import ConvolutionDescriptor
from convtune.errors import ArgumentTypeError
from convtune.interop.arrays import describe, spec_of
from convtune.tuning.tuner import tuner

Pullback = Callable[[Array], dict[str, Array]]
_NO_ACTIVATION = Epilogue()


def forward_rule(given: dict[str, Any], wanted: tuple[str, ...]) -> tuple[Array, Pullback]:
    x, w, bias, z = (given[name] for name in ("x", "w", "bias", "z"))
    _check_dtype(x)
    conv, layout = _geometry(given)
    alpha, beta = scalar_or_scales(given["alpha"]), residual_scale(given["beta"], z)
    name, slope = checked_activation(given["activation"], given["negative_slope"])
    activation = Epilogue(activation=name, slope=slope)
    arrays = describe_all(NAMES[FORWARD], (x, w, bias, z, None, alpha, beta))
    numbers = quantization(given["dtype"], given["x_zero_point"], given["y_zero_point"])
    binding = tuner.plans(resolve, Request(FORWARD, conv, layout, quantization=numbers), arrays)
    check_destination(None, z, beta)
    call = binding.call
    if activation.slope_needs_input:
        # Run the bare convolution, which ``warm`` also tunes, and apply the epilogue separately.
        saved = conv_forward(x, w, conv, layout=layout)
        _epilogue(binding, Operands(saved, None, saved, bias, z if beta else None, alpha, beta))
        y = _epilogue(binding, Operands(saved, None, None), activation)
    else:
        y = saved = conv_forward(**given)

    def pullback(dy: Array) -> dict[str, Array]:
        dy = _through_activation(binding, activation, saved, dy)
        options: dict[str, Any] = {"conv": conv, "layout": layout}
        if binding.scales is None:
            of_sums, options["alpha"] = dy, alpha
        else:  # the backward passes take only one alpha
            of_sums = _epilogue(binding, Operands(dy, None, None, alpha=alpha))
        rules: dict[str, Callable[[], Array]] = {
            "x": lambda: conv_backward_data(of_sums, w, x.shape, **options),
            "w": lambda: conv_backward_filter(x, of_sums, w.shape, **options),
            "bias": lambda: _bias_gradient(call, dy, bias),
            "z": lambda: _epilogue(binding, Operands(dy, None, None, alpha=beta)),
        }
        return {name: rules[name]() for name in wanted}

    return y, pullback


def transpose_rule(given: dict[str, Any], wanted: tuple[str, ...]) -> tuple[Array, Pullback]:
    _check_dtype(given["x"])
    y = conv_transpose(**given)
    x, w, bias = given["x"], given["w"], given["bias"]
    conv, layout = _geometry(given)
    extended, shape = as_backward_data(x, w, conv, given["output_padding"], layout)
    arrays = describe(extended, "x"), describe(w, "w"), None, None, None
    binding = tuner.plans(resolve, Request(BACKWARD_DATA, conv, layout, shape), arrays)

    def pullback(dy: Array) -> dict[str, Array]:
        dy = _through_activation(binding, _NO_ACTIVATION, None, dy)
        rules: dict[str, Callable[[], Array]] = {
            "x": lambda: conv_forward(dy, w, conv, layout=layout)[tuple(map(slice, x.shape))],
            "w": lambda: conv_backward_filter(dy, extended, w.shape, conv, layout=layout),
            "bias": lambda: _bias_gradient(binding.call, dy, bias),
        }
        return {name: rules[name]() for name in wanted}

    return y, pullback


def _check_dtype(x: Array) -> None:
    dtype = describe(x, "x")[2]
    if dtype.itemsize == 1 and dtype.name in EIGHT_BITS:
        raise ArgumentTypeError(forward_only(dtype))
    if dtype.kind == "c":
        raise ArgumentTypeError(
            f"x has the dtype {dtype}; vjp expects a real one. The complex adjoints are "
            "conv_backward_data and conv_backward_filter"
        )


def _geometry(given: dict[str, Any]) -> tuple[ConvolutionDescriptor, str]:
    names = ("conv", "padding", "stride", "dilation", "groups", "mode")
    return convolution(*(given[name] for name in names)), check_layout(given["layout"])


def _in_memory_order(call: Call, array: Array) -> Array:
    return operand(call.backend, array, view(call, spec_of(array, "dy"), 2))


def _as_result(binding: Binding, dense: Array) -> Array:
    return dense if binding.result_axes is None else dense.transpose(binding.result_axes)


def _through_activation(binding: Binding, activation: Epilogue, saved: Array, dy: Array) -> Array:
    """Return the gradient before the activation, in the result's memory order.

    With that order, the backward passes are the problems that were warmed, whatever ``dy``'s is.
    """
    call = binding.call
    check_array(call, "dy", spec_of(dy, "dy"), 2)
    with call.backend.active():
        dense = _in_memory_order(call, dy)
        if activation == _NO_ACTIVATION or not dense.size:
            return _as_result(binding, dense)
        result = call.backend.temporary(binding.result_shape, call.dtype)
        call.backend.activation_gradient(activation, _in_memory_order(call, saved), dense, result)
    return _as_result(binding, result)


def _epilogue(binding: Binding, given: Operands, activation: Epilogue = _NO_ACTIVATION) -> Array:
    """Apply an epilogue alone, to arrays of the result's shape. A result of None is allocated."""
    call, backend = binding.call, binding.call.backend
    with backend.active():
        first, result, z = (
            None if array is None else _in_memory_order(call, array)
            for array in (given.first, given.result, given.z)
        )
        if result is None:
            result = backend.empty(binding.result_shape, call.dtype)
        bias = (
            given.bias
            if binding.bias is None or given.bias is None
            else operand(backend, given.bias, binding.bias)
        )
        if given.scales is not None:
            given = given._replace(alpha=scales_operand(binding, given.scales))
        if result.size:
            problem = call.problem._replace(epilogue=activation)
            backend.epilogue(problem, given._replace(first=first, result=result, bias=bias, z=z))
    return _as_result(binding, result)


def _bias_gradient(call: Call, dy: Array, bias: Array) -> Array:
    whole = dy if call.batched else dy[None]
    return conv_backward_bias(whole, layout=call.layout).reshape(bias.shape)
