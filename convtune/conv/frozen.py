"""``FrozenConv``: a layer for inference, whose filter is packed once."""

from typing import Any

import numpy as np

from convtune import backends, config
from convtune.backends.device import Array
from convtune.conv.arguments import (
    LAYOUT,
    MODE,
    ONE,
    ZERO,
    check_destination,
    checked_activation,
    convolution,
    is_scaling_number,
    quantization,
    scalar,
    scalar_or_scales,
)
from convtune.conv.calls import Request, resolve
from convtune.conv.frozen_filter import FrozenFilter
from convtune.conv.functions import as_backward_data, backward_data_shapes
from convtune.conv.plan import ArrayPlan, array_plan
from convtune.core.dtypes import FLOATS, FP8, checked_dtype
from convtune.core.geometry import check_ranks
from convtune.core.problem import BACKWARD_DATA, DEFAULT_SLOPE, FORWARD
from convtune.core.strides import check_layout, from_logical, logical_axes, to_logical
from convtune.descriptors import ConvolutionDescriptor, integers
from convtune.errors import ArgumentError, ArgumentTypeError
from convtune.interop.arrays import Description, check_alike, describe, spec_of
from convtune.interop.foreign import call_on_views, detached, is_foreign
from convtune.tuning.tuner import tuner

_INT8, _UINT8 = np.dtype(np.int8), np.dtype(np.uint8)


class FrozenConv:
    """A convolution whose filter and bias never change, for inference.

    ``layer(x, z=None, out=None)`` returns ``activation(alpha * conv(x, w) + z + bias)``. The layer
    takes any input size, and tunes each size at its first call. It packs or transforms the filter
    once for the chosen algorithm, and that packed filter does not count as workspace.

    Any thread may call a layer, on any stream. Keep the layer for as long as a CUDA graph that
    captured it. A layer can be pickled, and then loads onto the same device.

    Parameters
    ----------
    w : array
        The filter, as in ``conv_forward``, or as in ``conv_transpose`` if ``transposed``. Its dtype
        must be real. The layer keeps its own copy, on the filter's device.
    bias : array, optional
        One value for each output channel, ``(K,)``. The layer keeps its own copy.
    alpha : float or array
        One scale, or a scale for each output channel. The layer keeps its own copy.
    transposed : bool
        Compute a transposed convolution.
    output_padding : int or sequence of int
        As in ``conv_transpose``. Only a transposed layer has it.
    conv, activation, negative_slope, padding, stride, dilation, groups, mode, layout
        As in ``conv_forward``.
    dtype, x_zero_point, y_zero_point
        As in ``conv_forward``, for an 8-bit filter. An int8 filter takes an x of int8 or uint8.
    beta : float
        The scale of ``z``. Only an 8-bit layer may have one other than 1.

    Examples
    --------
    >>> import numpy as np, convtune as ct
    >>> layer = ct.FrozenConv(np.ones((4, 3, 3, 3), "float32"), padding=1, activation="relu6")
    >>> y = layer(np.ones((2, 3, 8, 8), "float32"))
    >>> y.shape, float(y.max())
    ((2, 4, 8, 8), 6.0)
    """

    def __init__(
        self,
        w: Array,
        conv: ConvolutionDescriptor | None = None,
        *,
        bias: Array | None = None,
        alpha: float | Array = 1.0,
        activation: str | None = None,
        negative_slope: float = DEFAULT_SLOPE,
        transposed: bool = False,
        output_padding: Any = 0,
        padding: Any = ZERO,
        stride: Any = ONE,
        dilation: Any = ONE,
        groups: int = ONE,
        mode: str = MODE,
        layout: str = LAYOUT,
        dtype: Any = None,
        x_zero_point: int = ZERO,
        y_zero_point: int = ZERO,
        beta: float = 1.0,
    ) -> None:
        if not isinstance(transposed, bool):
            raise ArgumentTypeError(f"transposed is {transposed!r}; expected True or False")
        extra = self._output_padding = integers(output_padding, "output_padding", 0)
        if not transposed and (any(extra) if isinstance(extra, tuple) else extra):
            raise ArgumentError(f"output_padding is {extra}, but only transposed=True has any")
        conv = convolution(conv, padding, stride, dilation, groups, mode)
        pass_ = BACKWARD_DATA if transposed else FORWARD
        name, slope = checked_activation(activation, negative_slope)
        layout = check_layout(layout)
        alpha = scalar_or_scales(alpha)
        self._request = Request(
            pass_,
            conv,
            layout,
            alpha=is_scaling_number(alpha),
            activation=name,
            slope=slope,
            quantization=quantization(dtype, x_zero_point, y_zero_point, alpha, beta),
            frozen=True,
        )
        self._beta = scalar(beta, "beta")
        call_on_views(self._freeze, w=detached(w), bias=detached(bias), alpha=detached(alpha))

    def _freeze(self, w: Array, bias: Array | None, alpha: float | Array) -> None:
        number, scales = (alpha, None) if type(alpha) is float else (1.0, alpha)
        self._check(w, bias, scales)
        w = w.transpose(logical_axes(w.ndim, self._request.layout))
        self._hold(FrozenFilter(w, bias, scales), number)
        if (given := self._request.quantization) and given.dtype in ("int8", "uint8"):
            self._check_finite(given.dtype)

    def _check_finite(self, dtype: str) -> None:
        """Integers cannot show a NaN, such as a quantizer's 0 / 0, so it would go unnoticed."""
        frozen = self._filter
        with frozen.backend.active():
            for name, values in (("alpha", frozen.scales), ("bias", frozen.bias)):
                if values is not None and not frozen.backend.all_finite(values):
                    raise ArgumentError(
                        f"{name} has a NaN or an infinity in float32, which {dtype} cannot show"
                    )

    def _check(self, w: Array, bias: Array | None, scales: Array | None) -> None:
        """Find now what would fail at every call, by checking a call on an input without cells."""
        request, spec = self._request, spec_of(w, "w")
        conv, layout = request.conv, request.layout
        if spec.dtype.kind == "c":
            raise ArgumentTypeError(
                f"w has the dtype {spec.dtype}; FrozenConv expects a real one. conv_forward and "
                "conv_transpose take complex arrays"
            )
        checked_dtype(spec.dtype, "the dtype of w", (*FLOATS, "int8", FP8))
        if self._beta != 1 and spec.dtype.itemsize > 1:
            raise ArgumentError(
                f"beta is {self._beta}, but a layer of {spec.dtype} adds z unscaled"
            )
        check_ranks(spec.shape, spec.shape, "x", "w")
        filters, channels, *kernel = to_logical(spec.shape, layout)
        inputs = channels * conv.groups if request.pass_ == FORWARD else filters
        x = from_logical((1, inputs, *[0] * len(kernel)), layout)
        if request.pass_ == BACKWARD_DATA:
            shape, x = backward_data_shapes(x, spec.shape, conv, self._output_padding, layout)
            request = request._replace(shape=shape)
        empty = spec._replace(shape=x, strides=(0,) * len(x))
        if spec.dtype == _INT8 and request.quantization and request.quantization.x_zero_point > 63:
            empty = empty._replace(dtype=_UINT8)  # the likelier x, which allows the longer sums
        biases = None if bias is None else spec_of(bias, "bias")
        arrays: Any = empty, spec, biases, None, None, *_described_scales(scales)
        resolve(request, arrays)

    def _hold(self, frozen: FrozenFilter, alpha: float) -> None:
        self._filter, self._number = frozen, alpha
        self._alpha = alpha if frozen.scales is None else frozen.scales
        self._w = frozen.w.transpose(
            from_logical(tuple(range(frozen.w.ndim)), self._request.layout)
        )
        bias = None if frozen.bias is None else describe(frozen.bias, "bias")
        self._described = describe(self._w, "w"), bias, _described_scales(frozen.scales)
        with_z = self._request._replace(beta=self._beta != 0)
        self._requests = self._request, with_z

    def __call__(self, x: Array, z: Array | None = None, out: Array | None = None) -> Array:
        """Return ``activation(alpha * conv(x, w) + beta * z + bias)``.

        Parameters
        ----------
        x : array
            The input, of the filter's dtype and on its device. The batch axis may be left out.
        z : array, optional
            A residual, of the result's shape.
        out : array, optional
            Where to write the result. It may overlap ``x`` and ``z``.

        Returns
        -------
        array
            ``out``, or a new array of the same kind as ``x``.
        """
        try:
            first = describe(x, "x")
            residual = None if z is None else describe(z, "z")
            target = None if out is None else describe(out, "out")
        except ArgumentTypeError:
            if not any(map(is_foreign, (x, z, out))):
                raise
            first = None
        if first is None:
            return call_on_views(self._on_views, x=x, z=z, out=out)
        request, frozen = self._requests[z is not None], self._filter
        w, bias, scales = self._described
        if first[2:4] != w[2:4] and (first[2], w[2], first[3]) != (_UINT8, _INT8, w[3]):
            check_alike("x", first[3].name, first[2], w[3].name, w[2], "the layer")
        if request.pass_ == BACKWARD_DATA:
            x, shape = as_backward_data(
                x, self._w, request.conv, self._output_padding, request.layout
            )
            first, request = describe(x, "x"), request._replace(shape=shape)
        settings = config.current()
        backend = backends.for_call(first[3], settings.threads)
        # The key has only descriptions, so equal layers share a plan, which holds no filter.
        arrays = first, w, bias, residual, target, *scales
        plan: ArrayPlan = tuner.plans(array_plan, request, arrays, backend, settings)
        if out is not None:
            check_destination(out, z, 0.0)
        beta = 0.0 if z is None else self._beta
        return plan.run((x, frozen, frozen.bias, z, out, self._alpha, beta))

    def _on_views(self, **views: Array) -> Array:
        return self(**views)

    def __getstate__(self) -> dict[str, Any]:
        request = self._request._asdict()
        return {
            "filter": self._filter,
            "output_padding": self._output_padding,
            "request": request,
            "alpha": self._number,
            "beta": self._beta,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._request, self._output_padding = Request(**state["request"]), state["output_padding"]
        self._beta = state.get("beta", 1.0)
        self._hold(state["filter"], state.get("alpha", 1.0))

    def __repr__(self) -> str:
        kind = "transposed " * (self._request.pass_ == BACKWARD_DATA)
        return (
            f"<FrozenConv {kind}w={self._w.shape} {self._w.dtype} on {self._filter.backend.name}>"
        )


def _described_scales(scales: Array | None) -> tuple[Description, ...]:
    return () if scales is None else (describe(scales, "alpha"),)
