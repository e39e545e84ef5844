"""Taking an ``ExportedProgram`` in place of a model."""

from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram, ShapesCollection

from convtune.interop import torch_internals


def model_and_call(program: ExportedProgram, call: Any) -> tuple[nn.Module, Any]:
    """Return a module that also checks the program's conditions, and the example to use."""
    model = program.module()
    return model, call if any(call) else program.example_inputs or call


def free_axes(program: ExportedProgram, call: Any) -> ShapesCollection | None:
    """Return ``dynamic_shapes`` that free, in (args, kwargs), the axes that the program frees."""
    names = program.graph_signature.user_inputs
    free = ShapesCollection()  # type: ignore[no-untyped-call]
    inputs = {
        node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")
    }
    try:
        leaves = program.call_spec.in_spec.flatten_up_to(call)
    except ValueError:  # the model will refuse such inputs
        return None
    for leaf, traced in zip(leaves, map(inputs.get, names), strict=False):
        if torch.is_tensor(leaf) and torch.is_tensor(traced) and leaf.dim() == traced.dim():
            symbolic = {n: size for n, size in enumerate(traced.shape) if type(size) is not int}
            sizes = {n: torch_internals.formula(size) for n, size in symbolic.items()}
            if axes := {n: _dim(program, size) for n, size in sizes.items() if size.free_symbols}:
                free[leaf] = axes
    return free if len(free) else None


def _dim(program: ExportedProgram, size: Any) -> Any:
    bounds = program.range_constraints.get(size)
    most = int(bounds.upper) if bounds is not None and bounds.upper < 2**62 else None
    return Dim.AUTO(max=most)
