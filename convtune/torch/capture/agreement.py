"""Deciding whether two sets of results differ by more than rounding."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convtune.interop.torch_internals import TorchDispatchMode, operator_name
from convtune.torch.capture import nests

# Of a result's largest value, in units of its dtype's epsilon.
_ROUNDING = {2: 4, 4: 256, 8: 4096}  # by the bytes of a real number
_SUMS = "convolution", "mm", "addmm", "bmm"
_QUANTIZE = "quantized_decomposed::quantize_per_tensor"
_OF_A_STEP = 0.05  # how much a value is disturbed before it is quantized

Results = dict[str, Any]  # a call's result, and its arguments afterwards, by name


def difference(found: Results, expected: Results, disturbed: Sequence[Results] = ()) -> str | None:
    """Describe the first difference between the results of two calls.

    ``disturbed`` are the model's results under ``Rounding``. A result may move as far as they do.
    """
    for name in expected:
        flat = [nests.flatten(results[name]) for results in (found, expected, *disturbed)]
        if flat[0][1] != (layout := flat[1][1]):
            return f"{name} has another structure"
        alike = [leaves for leaves, other in flat if other == layout]
        for label, *leaves in zip(nests.leaf_names(layout, name), *alike, strict=True):
            if text := _leaf_difference(leaves[0], leaves[1], leaves[2:]):
                return f"{label} {text}"
    return None


def _leaf_difference(found: Any, expected: Any, disturbed: list[Any]) -> str | None:
    if type(found) is type(expected) in (int, float, bool):
        found, expected, *disturbed = (torch.tensor(x) for x in (found, expected, *disturbed))
    if not (isinstance(found, Tensor) and isinstance(expected, Tensor)):
        is_same = type(found) is type(expected) and (not nests.is_plain(found) or found == expected)
        return None if is_same else f"is {found!r:.60}, where the model gives {expected!r:.60}"
    if any(other.shape != expected.shape for other in disturbed):
        return None  # the values decide its size, and rounding changes it
    forms = [f"{tuple(t.shape)} {t.dtype} on {t.device}" for t in (found, expected)]
    if forms[0] != forms[1]:
        return f"is {forms[0]}, where the model gives {forms[1]}"
    allowed = 4 * max((_distance(other, expected) for other in disturbed), default=0)
    largest = _distance(torch.zeros_like(expected), expected)
    if expected.is_floating_point() or expected.is_complex():
        real = expected.dtype.to_real()
        allowed += _ROUNDING.get(real.itemsize, 1) * torch.finfo(real).eps * largest
    error = _distance(found, expected)
    return None if error <= allowed else f"is off by {error:.3g}, in values up to {largest:.3g}"


def _distance(found: Tensor, expected: Tensor) -> float:
    """Return the largest difference where the expected value is finite."""
    wide = torch.complex128 if expected.is_complex() else torch.float64
    found, expected = (t.to_dense().to("cpu").to(wide) for t in (found, expected))
    errors = (found - expected).abs().nan_to_num(nan=torch.inf, posinf=torch.inf)
    return float(errors.where(expected.isfinite(), 0).max()) if expected.numel() else 0


class Rounding(TorchDispatchMode):
    """Disturbs each sum of products by more than another order of summing would.

    Try both signs: where a result lies on a tie, as in an argmax, one of them will cross it.
    """

    supports_higher_order_operators = True

    def __init__(self, sign: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sign, self._generator = sign, torch.Generator().manual_seed(0)
        self._has_summed = False  # until then, there is no rounding for a quantizer to magnify

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._has_summed and operator_name(func) == _QUANTIZE:
            # Rounding moves few values to the next step, so in a small model it may move none.
            x, step, *others = args
            args = x + (self._noise(x) * _OF_A_STEP * step).to(x.dtype), step, *others
        y = func(*args, **(kwargs or {}))
        if func.__name__.partition(".")[0] not in _SUMS or not y.is_floating_point():
            return y
        self._has_summed = True
        # A GPU may round float32 operands to TF32.
        epsilon = torch.finfo(torch.half if y.is_cuda and y.itemsize == 4 else y.dtype).eps
        size = y.abs() + y.abs().nan_to_num(0, 0, 0).mean()
        return y.add_(size * self._noise(y), alpha=epsilon * (1 if epsilon > 1e-4 else 32))

    def _noise(self, like: Tensor) -> Tensor:
        noise = torch.randn(like.shape, generator=self._generator, device="cpu")
        return self._sign * noise.to(like.device)
