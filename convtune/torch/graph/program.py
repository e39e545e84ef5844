"""The whole pass, and running the graph that it makes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from convtune.interop import torch_internals
from convtune.torch import flags
from convtune.torch.graph import attention, between, buffers, layout, live, queueing
from convtune.torch.graph.between import rewrites
from convtune.torch.graph.constants import Constants, Filters
from convtune.torch.graph.fusion import fuse
from convtune.torch.graph.nodes import function_of
from convtune.torch.graph.quantized import between as quantized_between
from convtune.torch.graph.quantized import convolution as quantized_layers
from convtune.torch.graph.run import Run
from convtune.torch.kernel import TensorPlan
from convtune.torch.operators import PLAIN


class Program:
    """A graph with its convolutions fused. Call it with the graph's inputs, from any thread."""

    def __init__(self, module: GraphModule, filters: Filters | None = None) -> None:
        """With ``filters``, the weights are frozen, and inputs may come with any strides."""
        graph, weights = module.graph, Constants(module, filters)
        inputs = graph.find_nodes(op="placeholder")
        with graph.inserting_before():
            run = graph.placeholder("convtune_run")
        layout.remove_views(graph)
        rewrites.simplify_prelu(graph, weights)
        quantized_layers.fuse(graph, weights, run)
        fuse(graph, weights, run)
        live.choose_orders(graph)
        self.steps = [node.meta["step"] for node in graph.nodes if "step" in node.meta]
        _prune(graph)
        quantized_between.fuse(graph, weights, run)
        weights.keep_small_values()
        _prune(graph)
        between.fuse(graph, weights, run)
        _prune(graph)
        queueing.skip_copies(graph)
        between.copy_slices(graph, weights, run)
        attentions = attention.find(graph)
        reordered = {node for node in graph.nodes if node.meta.keys() & {"step", "reordered"}}
        layout.protect(graph, run, reordered.union(attentions, () if filters is None else inputs))
        buffers.work_in_place(graph)
        self._sizes = buffers.assign_buffers(graph)
        queueing.arrange(graph, run)
        attention.replace(attentions)
        attributes = {n.target: weights.attribute(n) for n in graph.find_nodes(op="get_attr")}
        self._forward = function_of(graph, attributes)
        self._idle: list[Run] = []  # one for each call that has run at the same time as another

    def __call__(self, *inputs: Any, plans: list[TensorPlan] | None = None) -> Any:
        """Return the graph's outputs. Add the plans that its steps used to ``plans``."""
        try:
            run = self._idle.pop()
        except IndexError:
            run = Run(self._sizes)
        try:
            run.begin(conditions(), is_observed(inputs))
            outputs = self._forward(run, *inputs)
            if plans is not None:
                plans += [prepared.plan for prepared in run.prepared.values()]
            return outputs
        finally:
            run.end()
            self._idle.append(run)

    def rehearse(self, *inputs: Any) -> Any:
        """Make a call in which PyTorch computes each step, so that nothing is tuned or packed."""
        run = Run(self._sizes)
        run.begin(conditions(), observed=True)
        return self._forward(run, *inputs)


def _prune(graph: Graph) -> None:
    """Fusion leaves weights and padding without a reader."""
    graph.eliminate_dead_code(lambda node: "step" in node.meta or node.is_impure())


def conditions() -> tuple[Any, ...]:
    """Return the settings and flags on which a step's plan depends."""
    settings = flags.settings()
    return settings, torch.get_num_threads(), flags.tf32_for("conv", settings)


def is_observed(inputs: Sequence[Any]) -> bool:
    """Tell whether a mode, a tracer or a subclass must see PyTorch's own operators."""
    unusual = any(isinstance(value, Tensor) and type(value) not in PLAIN for value in inputs)
    return unusual or torch_internals.sees_operators()
