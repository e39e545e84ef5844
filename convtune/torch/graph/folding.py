"""Reducing what scales or shifts each output channel to one scale and one bias.

A frozen filter is multiplied by the scale, once, if its dtype holds the products. Any other filter
is left as it is, and the scale is applied in the convolution's epilogue.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from convtune.torch.graph.layer import Layer
from convtune.torch.graph.nodes import arguments, operator_name

# ("batch_norm", weight, bias, mean, variance, eps), or ("mul" | "div" | "add" | "sub", operand).
Scaling = tuple[Any, ...]
_BATCH_NORM = re.compile("(native_|cudnn_)?batch_norm|_native_batch_norm_legit(_no_training)?")


def batch_norm_of(node: Node) -> Scaling | None:
    """Return the scaling of a batch norm that uses its running statistics, or else None."""
    given = arguments(node) if _BATCH_NORM.fullmatch(operator_name(node)) else {}
    if given.get("training") or not given.get("running_mean"):
        return None
    names = "weight", "bias", "running_mean", "running_var"
    return "batch_norm", *map(given.get, names), given.get("eps", given.get("epsilon"))


def scale_and_bias(
    layer: Layer, w: Tensor, bias: Tensor | None, scalings: Sequence[Scaling]
) -> tuple[Tensor, Tensor]:
    """Return each channel's scale, in at least float32, and its bias, in the filter's dtype."""
    channels = w.shape[1] * layer.groups if layer.transposed else w.shape[0]
    scale = w.new_ones(channels, dtype=torch.promote_types(w.dtype, torch.float32))
    shift = torch.zeros_like(scale) if bias is None else bias.to(scale.dtype)
    for kind, *operands in scalings:
        values = [v.reshape(-1).to(scale) if isinstance(v, Tensor) else v for v in operands]
        if kind == "batch_norm":
            gain, offset, mean, variance, eps = values
            factor = (variance + eps).rsqrt() * (1 if gain is None else gain)
            scale, shift = scale * factor, (shift - mean) * factor
            shift = shift if offset is None else shift + offset
        else:
            shift = getattr(shift, kind)(values[0])
            scale = getattr(scale, kind)(values[0]) if kind in ("mul", "div") else scale
    return scale, shift.to(w.dtype)


def are_finite(scale: Tensor, bias: Tensor) -> bool:
    """If they are not, ``scale * y + bias`` may be NaN where the scalings in turn give a number."""
    return bool(torch.dot(scale, bias.to(scale.dtype)).isfinite())


def fold(
    layer: Layer, w: Tensor, bias: Tensor | None, scalings: Sequence[Scaling]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Return the filter's factors, the bias and the epilogue's scales that do some scalings."""
    if not scalings:
        return None, bias, None
    scale, bias = scale_and_bias(layer, w, bias, scalings)
    factors = _per_weight(layer, w, scale)
    folded = (w * factors).to(w.dtype)
    error = torch.where(factors == 0, 0, folded / factors - w)
    return (factors, bias, None) if _is_harmless(layer, w, error) else (None, bias, scale)


def _is_harmless(layer: Layer, w: Tensor, error: Tensor) -> bool:
    """Tell whether an error in the weights costs no more than rounding a convolution's result."""
    epsilon, shape = torch.finfo(w.dtype).eps, (*w.shape[:2], -1)
    w, error = w.to(error.dtype).reshape(shape), error.reshape(shape)
    sizes, losses = w.abs().sum(2), error.abs().sum(2)
    # An underflow may spoil one filter, or one input channel whose values are large.
    if not all(bool((losses.sum(axis) <= 2 * epsilon * sizes.sum(axis)).all()) for axis in (0, 1)):
        return False
    # Weights that sum to zero ignore an offset in the input. Rounded to 16 bits, they would not.
    inputs = (0 if layer.transposed else 1, 2)
    is_wide = epsilon <= torch.finfo(torch.float32).eps
    return is_wide or bool(error.sum(inputs).norm() <= 4 * epsilon * w.sum(inputs).norm())


def _per_weight(layer: Layer, w: Tensor, scale: Tensor) -> Tensor:
    """Arrange a scale for each output channel so that it broadcasts against the filter."""
    if layer.transposed:  # the filter is (C, K / groups, *kernel)
        scale = scale.view(layer.groups, -1).repeat_interleave(w.shape[0] // layer.groups, 0)
    return scale.view(*scale.shape, *[1] * (w.dim() - scale.dim()))
