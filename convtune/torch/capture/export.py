"""Tracing one call of a model with ``torch.export``."""

import functools
import warnings
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from convtune.core import installation
from convtune.errors import ArgumentError, ConvtuneError
from convtune.interop import torch_internals
from convtune.torch.capture import functional, nests
from convtune.torch.capture.nests import Branch, Layout
from convtune.torch.capture.subject import OTHER_WAYS, MoreState, Subject
from convtune.torch.graph.layout import order_of
from convtune.torch.graph.nodes import example

_SYMBOLIC = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


class OutputMap(NamedTuple):
    """How a graph's outputs become the result of a call, and its changes to containers."""

    layout: Layout  # of the result
    result_leaves: int
    refills: list[tuple[int, Branch]]  # a container's number among the call's, and its contents
    constants: list[Any]
    picks: list[int]  # each leaf's place in: the call's leaves, the constants, the graph's outputs


class Traced(NamedTuple):
    module: GraphModule
    places: list[int]  # of the graph's inputs among the call's leaves
    outcome: OutputMap


def trace(subject: Subject, leaves: list[Any], layout: Layout, free: list[Any]) -> Traced:
    """Trace the call (args, kwargs, state). ``free`` has each leaf's ``dynamic_shapes``."""
    tracer = _Tracer(subject, leaves, layout, free)
    try:
        try:
            module = tracer.export(sizes_may_be_one=tracer.is_free)
        except (RuntimeError, AssertionError) as error:
            if not tracer.is_free or isinstance(error, ConvtuneError):
                raise
            # Some operators can be traced only on the assumption that no free size is 1.
            module = tracer.export(sizes_may_be_one=False)
    except (MoreState, ConvtuneError):
        raise
    except Exception as error:  # PyTorch has dozens of errors for this, and the model its own
        raise ArgumentError(_advice(subject.model, error)) from error
    written: list[Any] = [node.args[0] for node in functional.writes(module.graph)]
    subject.note_written([attrgetter(n.target)(module) for n in written if n.op == "get_attr"])
    functional.copy_shared_values(module.graph)
    return Traced(module, tracer.places, tracer.outcome)


def correct_orders(traced: Traced, leaves: list[Any], result: Any) -> None:
    """Note in the graph where the model's real ``result`` has another order in memory than export
    predicts, as it may after a convolution of one channel."""
    output, first = traced.module.graph.output_node(), len(leaves) + len(traced.outcome.constants)
    for pick, real in zip(traced.outcome.picks, nests.flatten(result)[0], strict=False):
        source: Any = output.args[0][pick - first] if pick >= first else None  # type: ignore[index]
        if _differ_in_order(value := example(source), real):
            order = order_of(real)
            with output.graph.inserting_before(output):  # a rewrite may drop the source itself
                alias = output.graph.call_function(torch.ops.aten.alias.default, (source,))
            dense = value.new_empty([value.shape[axis] for axis in order])
            alias.meta["val"] = dense.movedim(tuple(range(len(order))), order)
            output.replace_input_with(source, alias)


def _differ_in_order(value: Any, real: Any) -> bool:
    if not all(isinstance(t, Tensor) and t.layout == torch.strided for t in (value, real)):
        return False
    if real.is_nested or real.dim() != value.dim():
        return False
    a, b = ([axis for axis in order_of(t) if real.shape[axis] > 1] for t in (value, real))
    return a != b


class _Tracer:
    """Presents a call to export as a function from tensors to tensors."""

    outcome: OutputMap

    def __init__(self, subject: Subject, leaves: list[Any], layout: Layout, free: list[Any]):
        self._subject, self._leaves, self._layout = subject, leaves, layout
        self.places = [at for at, x in enumerate(leaves) if torch.is_tensor(x) or free[at]]
        self._free = tuple(free[at] for at in self.places)
        self.is_free = any(self._free)
        self._integers = [(s, t.item(), t.dtype) for s, t in subject.constant_integers()]

    def export(self, sizes_may_be_one: bool) -> GraphModule:
        # Export would take tensors that share memory for one input.
        inputs = nests.cloned(tuple(self._leaves[at] for at in self.places))
        free = self._free if sizes_may_be_one else tuple(map(_without_ones, inputs, self._free))
        model, shapes = self._subject.model, (free,) if self.is_free else None
        # Most of PyTorch's warnings here are about its own internals.
        with (
            warnings.catch_warnings(action="ignore"),
            self._subject.running(traced=True),
            torch_internals.sizes_may_be_one(sizes_may_be_one),
        ):
            _imitate_nested_tensors(model)
            root = _Root(model, self._call)
            exported = torch.export.export(root, inputs, dynamic_shapes=shapes, strict=False)
            if model.training and any(map(functional.is_for_training, exported.graph.nodes)):
                raise ArgumentError(
                    "the model is in training mode, with dropout or batch norm; call model.eval() "
                    "first, or train with convtune.torch.convert"
                )
            return functional.functional_module(exported)

    def _call(self, inputs: tuple[Any, ...]) -> list[Any]:
        leaves = list(self._leaves)
        for at, value in zip(self.places, inputs, strict=True):
            leaves[at] = value
        builder = nests.Builder(leaves)
        args, kwargs, state = builder.build(self._layout)
        before = list(map(nests.read, builder.containers))
        # Export knows the value of a tensor that is made while it traces, and of no buffer.
        known = [(slot, torch.tensor(n, dtype=dtype)) for slot, n, dtype in self._integers]
        with self._subject.holding(state, known), _Traceable():
            # The result may be one of the model's containers, which are about to be restored.
            result = nests.mapped(list, self._subject.model(*args, **kwargs), builder.containers)
        self.outcome, outputs = _outcome(result, builder.containers, before, leaves)
        return outputs


def _without_ones(x: Any, axes: Any) -> Any:
    return {n: dim for n, dim in axes.items() if x.shape[n] != 1} if type(axes) is dict else axes


def _imitate_nested_tensors(model: nn.Module) -> None:
    """``nn.TransformerEncoder`` leaves zeros where sequences end in padding, but not in export."""

    def zero_padding(layer: Any, args: Any, given: dict[str, Any], y: Tensor) -> Tensor:
        mask = given["src_key_padding_mask"]
        if mask is None or given["src_mask"] is not None or y.dim() != 3:
            return y
        padded = mask != 0
        is_at_end = (padded.cummax(1).values == padded).all()
        return y.masked_fill(padded[..., None] & is_at_end, 0)

    if torch.backends.mha.get_fastpath_enabled() and not torch.is_autocast_enabled():
        for part in model.modules():
            if type(part) is nn.TransformerEncoder and part.use_nested_tensor and not part.training:
                part.layers[-1].register_forward_hook(zero_padding, with_kwargs=True)


class _Root(nn.Module):
    def __init__(self, model: nn.Module, call: Callable[[tuple[Any, ...]], list[Any]]) -> None:
        super().__init__()
        self.model, self._call = model, call

    def forward(self, *inputs: Any) -> list[Any]:
        return self._call(inputs)


def _outcome(
    result: Any, containers: list[Any], before: list[Any], leaves: list[Any]
) -> tuple[OutputMap, list[Any]]:
    """Return a call's outcome, and the outputs that its graph needs for that."""
    flattener = nests.Flattener(containers)
    layout, count = flattener.layout(result), len(flattener.leaves)
    nests.check_leaves(flattener.leaves, nests.leaf_names(layout, "the result"), _SYMBOLIC)
    refills = []
    for number, (container, (form, contents)) in enumerate(zip(containers, before, strict=True)):
        now = nests.read(container)
        if now[0] != form or not nests.are_same(now[1], contents):
            refills.append((number, flattener.branch(container)))
    places = {id(leaf): at for at, leaf in enumerate(leaves) if isinstance(leaf, _SYMBOLIC)}
    new = [leaf for leaf in flattener.leaves if id(leaf) not in places]
    constants = {id(leaf): leaf for leaf in new if not isinstance(leaf, _SYMBOLIC)}
    outputs = {id(leaf): leaf for leaf in new if isinstance(leaf, _SYMBOLIC)}
    places |= {key: at for at, key in enumerate([*constants, *outputs], len(leaves))}
    picks = [places[id(leaf)] for leaf in flattener.leaves]
    return OutputMap(layout, count, refills, [*constants.values()], picks), [*outputs.values()]


class _Traceable(TorchFunctionMode):
    """Shows export what it would otherwise miss: a write through ``.data``, a size of 1, and that
    a CPU's batch norm gives only PyTorch's two usual orders in memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            old, new = args
            if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
                raise ArgumentError(
                    "the model gives a tensor's .data another shape, dtype or device; assign the "
                    "attribute itself, or use convtune.torch.convert(model)"
                )
            old.detach().copy_(new)
            return None
        if func in (torch.squeeze, Tensor.squeeze, Tensor.squeeze_):
            x, ones = _axes_of_one(*args, **(kwargs or {}))
            if func is not Tensor.squeeze_ and any(type(x.shape[n]) is not int for n in ones):
                return functools.reduce(lambda y, axis: y.select(axis, 0), ones, x)
        y = func(*args, **(kwargs or {}))
        if func in (nn.functional.batch_norm, torch.batch_norm) and y.is_cpu:
            is_usual = order_of(y) in (tuple(range(y.dim())), (0, *range(2, y.dim()), 1))
            return y if is_usual else y.contiguous()
        return y


def _axes_of_one(input: Tensor, *axes: Any, dim: Any = None) -> tuple[Tensor, list[int]]:
    """Return squeeze's input and the axes that it removes, the last first.

    Comparing a free size makes the answer one of the graph's conditions.
    """
    given = [axis for axis in nests.flatten((axes, dim))[0] if axis is not None]
    sizes = {n: size for n, size in enumerate(input.shape) if torch_internals.size_hint(size)}
    named = [n for n in sizes if not given or n in given or n - input.dim() in given]
    return input, [n for n in reversed(named) if sizes[n] == 1]


def _advice(model: nn.Module, error: Exception) -> str:
    layers = model.named_modules()
    if name := next((n for n, layer in layers if ".quantized" in type(layer).__module__), None):
        return (
            f"the model has quantized layers, such as {name}, which optimize cannot capture; "
            "quantize it with torchao's PT2E flow, or optimize its other submodules one by one"
        )
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in model.modules()):
        return (
            "the model has TorchScript parts, and optimize cannot capture it "
            f"({installation.first_line(error)}); optimize the modules that they were made from"
        )
    return (
        "optimize cannot capture this model with torch.export "
        f"({type(error).__name__}: {installation.first_line(error)}). Check that the model runs on "
        "the example inputs, and try Dim.AUTO for each free axis. If its control flow depends on "
        f"the values in tensors, {OTHER_WAYS}, or optimize its submodules one by one"
    )
