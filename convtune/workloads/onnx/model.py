"""Loading an ONNX file without its weights, and adding its convolutions to a workload."""

import itertools
import re
from collections.abc import Iterator
from contextlib import closing
from math import prod
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from convtune.errors import ArgumentError
from convtune.workloads.expansion import Collector, jobs_of
from convtune.workloads.layer import checked, make_layer
from convtune.workloads.onnx.folding import LARGEST_CONSTANT
from convtune.workloads.onnx.graph import graphs, nodes
from convtune.workloads.onnx.inputs import Inputs
from convtune.workloads.onnx.layer import Found, UnknownShapeError, UnresolvedError
from convtune.workloads.onnx.opsets import in_one_opset
from convtune.workloads.onnx.optimized import as_standard_operators
from convtune.workloads.onnx.quantized import mark_quantized
from convtune.workloads.onnx.resolver import Resolver
from convtune.workloads.onnx.runtimes import as_runtimes_compute
from convtune.workloads.onnx.sandbox import ExhaustedError, Sandbox
from convtune.workloads.spelling import MOST_VALUES
from convtune.workloads.text import read_bytes

LARGEST_MODEL = 2**31 - 1  # protobuf's own limit
_MOST_NODES = 10**6  # with functions written out


def add_model(collector: Collector, path: Path) -> None:
    try:
        with closing(Sandbox()) as sandbox:
            _add_layers(collector, path, sandbox)
    except ExhaustedError as error:
        raise ArgumentError(f"{path} cannot be read: {error}") from None


def _add_layers(collector: Collector, path: Path, sandbox: Sandbox) -> None:
    model = _read_model(path, sandbox)
    resolver = Resolver(model, sandbox)
    if not resolver.names:
        raise ArgumentError(f"{path} has no Conv or ConvTranspose node")
    inputs = Inputs(model, collector.overrides.get("batch"), collector.dims)
    _check_combinations(inputs.count, path)
    for sizes in inputs:
        for name, layer in resolver.layers(sizes, _stated_sizes(collector, inputs, path)):
            if isinstance(layer, UnknownShapeError):
                _require_sizes(sizes, f"{path}: the layer {name!r} cannot be resolved: {layer}")
                collector.symbols.update(layer.options)
            _add_layer(collector, name, layer, inputs, path)
    collector.symbols |= inputs.symbols.keys() | resolver.used


def _stated_sizes(collector: Collector, inputs: Inputs, path: Path) -> Iterator[dict[str, int]]:
    """Yield each combination of the sizes in ``dims`` that may be meant for inner tensors."""
    others = (name for name in collector.dims if name not in inputs.symbols)
    choices = {name: collector.dims[name] for name in others if re.search(r"\.\d+$", str(name))}
    _check_combinations(inputs.count * prod(map(len, choices.values())), path)
    for sizes in itertools.product(*choices.values()):
        yield dict(zip(choices, sizes, strict=True))


def _check_combinations(count: int, path: Path) -> None:
    if count > MOST_VALUES:
        raise ArgumentError(f"{path}: batch and dim make more than {MOST_VALUES} combinations")


def _require_sizes(sizes: dict[str, int], fault: str) -> None:
    if options := [f"--dim {symbol}=SIZE" for symbol, size in sizes.items() if not size]:
        raise ArgumentError(f"{fault}; give {' '.join(options)}")


def _add_layer(collector: Collector, name: str, layer: Found, inputs: Inputs, path: Path) -> None:
    if isinstance(layer, UnresolvedError):
        return collector.unresolved.append((name, str(layer)))
    own = {"name": name, "batch": inputs.layer_batches(layer["batch"])}
    try:
        jobs = list(jobs_of(make_layer(checked({**layer, **collector.overrides, **own}))))
    except ArgumentError as error:
        return collector.unresolved.append((name, str(error)))
    collector.add(jobs, str(path))


def _read_model(path: Path, sandbox: Sandbox) -> Any:
    data = read_bytes(path, LARGEST_MODEL)
    try:
        model = onnx.load_model_from_string(data)
        for graph in graphs(model.graph):
            _drop_weights(graph)
        _check_size(model)
        _check_names(model)
        model = sandbox.run(_made_plain, model)
        _check_names(model)
    except (DecodeError, RecursionError, ValueError) as error:
        raise ArgumentError(f"{path} is not an ONNX model that can be read: {error}") from None
    return model


def _made_plain(model: Any) -> Any:
    """Return a model for which ONNX's inference gives the shapes that a runtime computes."""
    model = in_one_opset(model)
    as_standard_operators(model)
    mark_quantized(model)
    as_runtimes_compute(model)
    return model


def _drop_weights(graph: Any) -> None:
    """Inference reads the values of small tensors, which may be shapes, but never of weights."""
    constants = (a.t for node in graph.node for a in node.attribute if a.HasField("t"))
    for tensor in (*graph.initializer, *constants):
        if prod(tensor.dims[:64]) > LARGEST_CONSTANT:
            for field in ("raw_data", "float_data", "double_data", "int32_data", "int64_data"):
                tensor.ClearField(field)


def _check_size(model: Any) -> None:
    """Refuse a small model that would become huge with its functions written out."""
    functions = {(function.domain, function.name): function for function in model.functions}
    sizes: dict[tuple[str, str], int] = {}

    def size(body: Any) -> int:
        calls = [(node.domain, node.op_type) for node in nodes(body)]
        for call in set(calls) & functions.keys():
            if call not in sizes:
                sizes[call] = _MOST_NODES + 1  # what a function that calls itself finds
                sizes[call] = size(functions[call])
        return sum(sizes.get(call, 1) for call in calls)

    if size(model.graph) > _MOST_NODES:
        raise ValueError(f"with its functions written out it has over {_MOST_NODES:,} nodes")


def _check_names(model: Any) -> None:
    """Refuse names that are not UTF-8, for which protobuf returns bytes."""
    names = [name for n in nodes(model.graph) for name in (n.op_type, n.name, *n.output)]
    names += [d.dim_param for value in model.graph.input for d in value.type.tensor_type.shape.dim]
    if not all(isinstance(name, str) for name in names):
        raise ValueError("a name in it is not UTF-8")
