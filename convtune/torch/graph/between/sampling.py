"""The windows of PyTorch's pooling, upsampling and padding, as csrc/layers/resample.h has them."""

import re
from math import inf
from typing import Any, NamedTuple

import numpy as np
from torch.fx import Node

from convtune.backends.cpu.compiled.launches import Sampling
from convtune.core.problem import Shape, span
from convtune.torch.graph.nodes import arguments, example, nodes_in, operator_name

_ROUTINES = {
    "maximum": re.compile(r"(adaptive_)?max_pool(?P<rank>\d)d(_with_indices)?"),
    "average": re.compile(r"(_?adaptive_)?avg_pool(?P<rank>\d)d"),
    "nearest": re.compile(r"_?upsample_nearest(_exact)?(?P<rank>\d)d"),
    "linear": re.compile(r"upsample_(bi|tri)?linear(?P<rank>\d)d"),
}
_PADDING = re.compile(r"pad|constant_pad_nd|(reflection|replication)_pad\dd")


class Resampling(NamedTuple):
    """One node's pooling, upsampling or padding."""

    routine: str
    name: str  # of its operator
    given: dict[str, Any]

    @property
    def x(self) -> Any:
        return self.given.get("self", self.given.get("input"))

    def axes(self, cells: Shape, given: dict[str, Any]) -> list[Sampling] | None:
        """``given`` has the values of the arguments. Return None to leave the call to PyTorch."""
        if self.routine == "pad":
            return _padded(cells, _sides(given), self._border)
        axis = self._upsampled if "upsample" in self.name else _pooled
        found = [axis(size, _along(given, at)) for at, size in enumerate(cells)]
        factors = _factors(given) if self.routine == "nearest" else ()
        disagree = any(f and a.output != a.input * f for a, f in zip(found, factors, strict=False))
        return found if all(each.output > 0 for each in found) and not disagree else None

    @property
    def _border(self) -> str:
        named = {"reflection": "reflect", "replication": "replicate", "constant": "constant"}
        return str(self.given.get("mode") or named[self.name.partition("_")[0]])

    def _upsampled(self, size: int, given: dict[str, Any]) -> Sampling:
        factor = given["factor"]
        output = int(size * factor) if given["output_size"] is None else given["output_size"]
        if given.get("align_corners"):
            return Sampling(size, output, scale=_ratio(size - 1, output - 1) * (output > 1))
        scale = 1 / factor if factor else _ratio(size, output)
        is_centred = self.routine == "linear" or "exact" in self.name
        return Sampling(size, output, scale=scale, offset=0.5 * is_centred)


def read(node: Node) -> Resampling | None:
    if _PADDING.fullmatch(operator_name(node)):
        given = arguments(node)
        is_spatial = len(_sides(given)) <= 2 * (example(node).dim() - 2) <= 6
        is_usual = is_spatial and given.get("value") in (0, None)
        return Resampling("pad", operator_name(node), given) if is_usual else None
    for routine, names in _ROUTINES.items():
        if match := names.fullmatch(operator_name(node)):
            found = Resampling(routine, operator_name(node), arguments(node))
            has_batch = example(found.x).dim() == int(match["rank"]) + 2
            is_usual = not (found.given.get("divisor_override") or is_ambiguous(node))
            return found if has_batch and is_usual else None
    return None


def is_ambiguous(node: Node) -> bool:
    """PyTorch's kernels disagree on the nearest cell where a factor is not whole. The exact kind
    also disagrees where it is given sizes."""
    if not _ROUTINES["nearest"].fullmatch(name := operator_name(node)):
        return False
    factors = _factors(arguments(node))
    is_whole = not nodes_in(factors) and all((factor or 0) % 1 == 0 for factor in factors)
    return not is_whole or ("exact" in name and not any(factors))


def _factors(given: dict[str, Any]) -> list[Any]:
    """An upsampling has a list of factors, or one argument for each, or none."""
    return given.get("scale_factors") or [given[key] for key in given if key.startswith("scales")]


def _along(given: dict[str, Any], axis: int) -> dict[str, Any]:
    """Return the arguments for one axis. A list may have one value for all axes."""
    every = given | {"factor": _factors(given)}
    lists = {key: value for key, value in every.items() if isinstance(value, list | tuple)}
    return every | {key: v[axis % len(v)] if v else None for key, v in lists.items()}


def _pooled(size: int, given: dict[str, Any]) -> Sampling:
    if "kernel_size" not in given:
        return Sampling(size, given["output_size"])
    kernel, padding = given["kernel_size"], given["padding"]
    stride, dilation = given["stride"] or kernel, given.get("dilation", 1)
    room = size + 2 * padding - span(kernel, dilation) + (stride - 1) * given["ceil_mode"]
    output = room // stride + 1
    output -= given["ceil_mode"] and (output - 1) * stride >= size + padding
    counts_padding = given.get("count_include_pad", False)
    return Sampling(size, output, kernel, stride, dilation, padding, counts_padding)


def _sides(given: dict[str, Any]) -> Any:
    return given["pad" if "pad" in given else "padding"]


def _padded(cells: Shape, sides: Any, border: str) -> list[Sampling] | None:
    """``sides`` starts at the last axis. PyTorch gets what it crops, or refuses as too long."""
    every, found = [*sides, *[0] * 2 * len(cells)], list[Sampling]()
    for size, before, after in zip(reversed(cells), every[::2], every[1::2], strict=False):
        longest = {"reflect": size - 1, "circular": size}.get(border, inf)
        if not (0 <= before <= longest and 0 <= after <= longest):
            return None
        found.insert(0, Sampling(size, before + size + after, padding=before, border=border))
    return found


def _ratio(a: int, b: int) -> float:
    return float(np.float32(a) / np.float32(max(b, 1)))
