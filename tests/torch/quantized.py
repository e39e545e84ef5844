"""Quantizing a model with torchao, and comparing each of its layers with ``optimize``'s."""

import importlib

import torch
from torch.fx import Graph, GraphModule

import convtune.torch

_PT2E = "torchao.quantization.pt2e"


def quantized(model, inputs, family="x86"):
    """The quantizer for x86 gives uint8 activations, and that for Arm int8 ones."""
    flow = importlib.import_module(f"{_PT2E}.quantize_pt2e")
    recipes = importlib.import_module(f"{_PT2E}.quantizer.{family}_inductor_quantizer")
    config = getattr(recipes, f"get_default_{family}_inductor_quantization_config")()
    quantizer = getattr(recipes, f"{family.capitalize()}InductorQuantizer")().set_global(config)
    observed = flow.prepare_pt2e(torch.export.export(model, (inputs[0],)).module(), quantizer)
    with torch.no_grad():
        for x in inputs:
            observed(x)
    return flow.convert_pt2e(observed)


def tapped(module, cut):
    """Return a graph whose results are all its quantized activations, and then its own.

    If ``cut``, each of those is also an input, which the later layers read in its place.
    """
    graph, copies, results = Graph(), {}, []
    taps = [n for n in module.graph.nodes if n.name.startswith("quantize_per_tensor")]
    copies[module.graph.find_nodes(op="placeholder")[0]] = graph.placeholder("x")
    given = {node: graph.placeholder(f"given_{at}") for at, node in enumerate(taps) if cut}
    for node in module.graph.nodes:
        if node.op in ("get_attr", "call_function"):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        if node in taps:
            results.append(copies[node])
            copies[node] = given.get(node, copies[node])
    graph.output((results, [copies[node] for node in module.graph.output_node().all_input_nodes]))
    return GraphModule(module, graph)


def layer_differences(module, x):
    """Return how many steps each quantized activation is off, given the graph's own operands."""
    with torch.no_grad():
        expected, last = tapped(module, cut=False)(x)
        optimized = convtune.torch.optimize(tapped(module, cut=True), x, *expected)
        optimized(x, *expected)  # a first call takes a slower branch
        found, ours = optimized(x, *expected)
    for a, b in zip(ours, last, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=1e-5 * float(b.abs().max()))
    return [(a.short() - b.short()).abs() for a, b in zip(found, expected, strict=True)]
