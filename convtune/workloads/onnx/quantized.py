"""Marking quantized convolutions with their dtypes, scales and zero point, for ``layer`` to read.

In the QDQ format, a Conv is quantized if both its input and its filter come from DequantizeLinear.
Its result has 8 bits too if it goes only to QuantizeLinear, perhaps through a Relu.
"""

from collections import defaultdict
from contextlib import suppress
from math import prod
from typing import Any

import onnx

from convtune.core.dtypes import EIGHT_BITS
from convtune.workloads.onnx.graph import Rewrite, constants, graphs, nodes, scopes, sizes_of
from convtune.workloads.onnx.layer import DTYPE_NAMES, KEY
from convtune.workloads.onnx.sandbox import inferred


def mark_quantized(model: Any) -> None:
    every = list(nodes(model.graph))
    if any(node.op_type in ("DequantizeLinear", "ConvInteger", "QLinearConv") for node in every):
        values = _Values(model, every)
        for node in (node for node in every if not node.domain and node.output):
            keys = {KEY + key: str(value) for key, value in values.keys_of(node).items() if value}
            if keys:
                Rewrite(node).set(**keys)


class _Values:
    """What is known of a model's values by their names, before any size is."""

    def __init__(self, model: Any, every: list[Any]) -> None:
        self._makers = {name: node for node in every for name in node.output}
        self._readers: dict[str, list[Any]] = defaultdict(list)
        for node in every:
            for name in node.input:
                self._readers[name].append(node)
        self._results = {value.name for graph in graphs(model.graph) for value in graph.output}
        self._constants = {n: t for g in graphs(model.graph) for n, t in constants(g).items()}
        with suppress(onnx.shape_inference.InferenceError):
            model = inferred(model)
        self._types = {n: kind for _, own in scopes(model.graph, {}) for n, kind in own.items()}

    def keys_of(self, node: Any) -> dict[str, Any]:
        """Return the keys of a layer that its being quantized gives it."""
        if node.op_type == "ConvInteger":
            return {"result": "int32", "x_zero_point": self._may_be_nonzero(_input(node, 2))}
        if node.op_type == "QLinearConv":
            scaling = self._scaling(_input(node, 2), _input(node, 4))
            return scaling | {"result": self._dtype(_input(node, 7))}
        x, w = (self._makers.get(_input(node, at)) for at in (0, 1))
        if node.op_type != "Conv" or not (x and w and x.op_type == w.op_type == "DequantizeLinear"):
            return {}
        dtype, of_filter = (self._dtype(_input(n, 2)) or self._dtype(_input(n, 0)) for n in (x, w))
        if dtype not in EIGHT_BITS or of_filter not in EIGHT_BITS:
            return {}
        scaling = self._scaling(_input(x, 2), _input(w, 1))
        return {"dtype": dtype, **scaling, **self._ending(node)}

    def _scaling(self, x_zero_point: str, w_scale: str) -> dict[str, Any]:
        sizes = sizes_of(self._types.get(w_scale))
        is_one = sizes is not None and prod(size or 0 for size in sizes) == 1
        alpha = "number" if is_one else "per_filter"
        return {"alpha": alpha, "x_zero_point": self._may_be_nonzero(x_zero_point)}

    def _ending(self, conv: Any) -> dict[str, Any]:
        reader, activation = self._only_reader(conv), None
        if reader and reader.op_type == "Relu":
            reader, activation = self._only_reader(reader), "relu"
        if reader and reader.op_type == "QuantizeLinear":
            result = self._dtype(_input(reader, 2)) or self._dtype(reader.output[0])
            if result in EIGHT_BITS:
                return {"result": result, "activation": activation}
        scale = _input(self._makers[conv.input[0]], 1)  # it has the type of the float values
        return {"result": self._dtype(scale) or "float32"}

    def _only_reader(self, node: Any) -> Any:
        readers = self._readers[node.output[0]]
        is_only = len(readers) == 1 and readers[0].output and node.output[0] not in self._results
        return readers[0] if is_only else None

    def _dtype(self, name: str) -> str | None:
        kind = self._types.get(name)
        return None if kind is None else DTYPE_NAMES.get(kind.tensor_type.elem_type)

    def _may_be_nonzero(self, name: str) -> bool:
        tensor = self._constants.get(name)
        if tensor is None or tensor.data_location == onnx.TensorProto.EXTERNAL:
            return bool(name)
        return any(tensor.raw_data) or any(tensor.int32_data)


def _input(node: Any, at: int) -> str:
    return node.input[at] if at < len(node.input) else ""
