"""``optimize``: a model for inference, with its convolutions frozen and fused."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import nn
from torch.export import ExportedProgram

from convtune import config
from convtune.backends.cpu.threads import openmp
from convtune.errors import ArgumentError, ArgumentTypeError
from convtune.interop import torch_internals
from convtune.torch import saving
from convtune.torch.capture import exported, nests, weights
from convtune.torch.capture.facade import attributes_of
from convtune.torch.capture.graphs import Graphs
from convtune.torch.capture.journal import is_dense
from convtune.torch.capture.rehearsal import Rehearsal
from convtune.torch.capture.signature import sizes_of
from convtune.torch.conversion import check_model

_exporting = threading.RLock()  # torch.export serves one thread at a time
_OWN = ("_graphs", "_lock", "_state", "_attributes")  # what an optimized module adds to nn.Module


def optimize(
    model: nn.Module | ExportedProgram,
    /,
    *example_inputs: Any,
    dynamic_shapes: Any = None,
    cuda_graphs: bool | None = None,
    **keyword_inputs: Any,
) -> nn.Module:
    """Return a new module for inference, with the model's convolutions frozen and fused.

    Batch norm, weight norm and zero padding are folded into each convolution. Its bias, residual
    and activation are fused, and its filter is packed once. All else runs through PyTorch.

    Parameters
    ----------
    model : torch.nn.Module or torch.export.ExportedProgram
        A model that ``torch.export`` can capture. It is not changed, and later changes to its
        weights do not reach the new module. An exported program brings its own example inputs and
        free axes, unless others are given.
    *example_inputs, **keyword_inputs
        The model's arguments. Later calls must have the same dtypes and devices, the same values
        for arguments that are not tensors, and the same shapes apart from ``dynamic_shapes``.
    dynamic_shapes : optional
        The axes whose size may vary, as ``torch.export.export`` takes them. For example,
        ``({0: torch.export.Dim.AUTO},)`` frees the batch of a single input.
    cuda_graphs : bool, optional
        On a GPU, replay the calls for input shapes that recur as CUDA graphs. By default they are
        recorded only while the program has no other thread. True promises that no other thread
        calls ``torch.cuda.synchronize`` or draws random numbers on that GPU meanwhile.

    Returns
    -------
    torch.nn.Module
        Each call gives what the model would give, or raises an error that names the cause. Any
        thread may call it. It computes no gradients. It has the model's ``state_dict``, ``config``,
        ``device`` and ``dtype``, and what ``torch.save`` writes loads without the model's code.

    Examples
    --------
    >>> import torch, convtune.torch
    >>> layers = torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU()
    >>> model, x = torch.nn.Sequential(*layers).eval(), torch.ones(1, 3, 8, 8)
    >>> torch.allclose(convtune.torch.optimize(model, x)(x), model(x), atol=1e-5)
    True
    """
    call = example_inputs, keyword_inputs
    if isinstance(program := model, ExportedProgram):
        model, call = exported.model_and_call(program, call)
        dynamic_shapes = dynamic_shapes or exported.free_axes(program, call)
    assert not isinstance(model, ExportedProgram)
    check_model(model)
    if not any(call):
        raise ArgumentError("optimize needs example inputs, as in optimize(model, x)")
    if not isinstance(cuda_graphs, bool | None):
        raise ArgumentTypeError(f"cuda_graphs is {cuda_graphs!r}; expected True, False or None")
    model = torch_internals.uncompiled(model) or model
    with _building():
        optimized = _rehearsed(
            Rehearsal(model, call, dynamic_shapes, cuda_graphs), call, cuda_graphs
        )
    optimized._graphs.free_leftovers()
    return optimized


def _rehearsed(rehearsal: Rehearsal, call: Any, cuda_graphs: bool | None) -> "Optimized":
    subject, leaves = rehearsal.subject, nests.flatten(call)[0]
    source = {
        "variants": [variant.source for variant in rehearsal.variants],
        "parameters": rehearsal.parameters._asdict(),
        "arrangement": rehearsal.arrangement._asdict(),
        "weights": weights.weights_of(subject),
        "example": sizes_of(leaves),
        "cuda_graphs": cuda_graphs,
    }
    graphs = Graphs(source, subject.outside_slots(), rehearsal.variants)
    # Between calls, the program itself holds the state that is outside the model.
    state = subject.first_state() | dict.fromkeys(graphs.outside)
    return Optimized(graphs, state, attributes_of(subject, leaves))


@contextmanager
def _building() -> Iterator[None]:
    with (
        _exporting,
        torch.inference_mode(False),
        torch.no_grad(),
        config.settings(on_miss="heuristic", record="off"),
    ):
        yield
    openmp.where_safe(int)  # folding has started PyTorch's threads, which must end before a fork


def restore(form: dict[str, Any]) -> "Optimized":
    """Rewrite a saved module's graphs for this machine. Pickles name this function."""
    with _building():
        contents = saving.opened(form)
        state, attributes = (nests.unflatten(*contents[part]) for part in ("state", "attributes"))
        graphs = Graphs(contents["source"], {})
        graphs.free_leftovers()
        # The state may lie in a mapped file, or in memory that another process shares.
        return Optimized(graphs, weights.copied(state), attributes)


class Optimized(nn.Module):
    """What ``optimize`` returns. Its weights are packed, so it has no parameters."""

    def __init__(self, graphs: Graphs, state: dict[str, Any], attributes: dict[str, Any]):
        super().__init__()
        self.training = False
        self._graphs, self._state, self._attributes = graphs, state, attributes
        self._lock = threading.Lock()

    def __getattr__(self, name: str) -> Any:
        if name in (attributes := vars(self).get("_attributes", ())):
            return attributes[name]
        try:
            return super().__getattr__(name)
        except AttributeError:
            raise AttributeError(
                f"an optimized module has no {name}: it keeps the model's forward and plain "
                "attributes, but no other method or submodule. Optimize the submodules that those "
                "call, and keep the model"
            ) from None

    @torch_internals.hidden_from_compiler
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self._state:
            return self._graphs.call(args, kwargs, self._state)
        with self._lock:
            graphs, state = self._graphs, self._state
            before = {name: slot.get() for name, slot in graphs.outside.items()}
            state.update(before)
            result = graphs.call(args, kwargs, state)
            for name, slot in graphs.outside.items():
                if state[name] is not before[name]:
                    slot.put(state[name])
                state[name] = None
            return result

    def extra_repr(self) -> str:
        return f"convtune, {len(self._graphs.steps)} fused convolutions"

    def train(self, mode: bool = True) -> Self:
        """Do nothing: the module is for inference, also inside a model that trains."""
        return self

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        """``to``, ``half`` and ``cuda`` come here. They may not change the packed weights."""
        source = self._graphs.source
        held = weights.current(source["weights"], self._state)
        held = held or source["variants"][0]["graph"]["constants"]
        for dtype, device in {(w.dtype, w.device) for w in held.values() if is_dense(w)}:
            probe = fn(torch.empty(0, dtype=dtype, device=device))
            if (probe.dtype, probe.device) != (dtype, device):
                raise ArgumentError(
                    "an optimized module cannot move to another device or dtype; move the "
                    "model, and optimize it again"
                )
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Give copies: a write to a weight would reach only what has not been folded or packed."""
        if not torch.compiler.is_exporting():
            with self._lock:
                held = weights.copied(weights.current(self._graphs.source["weights"], self._state))
            destination.update({prefix + key: value for key, value in held.items()})

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        _: Any,
        strict: bool,
        missing: Any,
        unexpected: Any,
        *__: Any,
    ) -> None:
        """Rewrite the graphs again, with the new weights. A copy keeps the old ones."""
        given = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        with _building(), self._lock:
            source, state = self._graphs.source, self._state
            held = weights.current(source["weights"], state)
            missing += [prefix + key for key in held if key not in given]
            unexpected += [prefix + key for key in given if key not in held]
            known = {key: value for key, value in given.items() if key in held}
            changed = weights.changes(source["weights"], held, known)
            source, state = weights.copied((source, state), [held[key] for key in changed])
            held = weights.current(source["weights"], state)
            for key, value in changed.items():
                held[key].copy_(value)
            if changed.keys() - source["weights"]["slots"].keys():
                self._graphs = Graphs(source, self._graphs.outside)
                self._graphs.free_leftovers()
            self._state = state

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy has its own state, and shares the weights, which never change."""
        twin = memo[id(self)] = object.__new__(type(self))
        with self._lock:
            own = {k: v for k, v in vars(self).items() if k not in ("_graphs", "_lock")}
            vars(twin).update(copy.deepcopy(own, memo))
        twin._graphs, twin._lock = self._graphs, threading.Lock()
        return twin

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        for name in self._graphs.outside:
            raise ArgumentTypeError(
                f"the optimized module cannot be saved, because it writes to {name}, which belongs "
                "to this program; let the model return that value, and optimize it again"
            )
        with self._lock:
            contents = {
                "source": self._graphs.source,
                "state": nests.flatten(weights.copied(self._state)),
                "attributes": nests.flatten(self._attributes),
            }
        rest = {name: value for name, value in vars(self).items() if name not in _OWN}
        return restore, (saving.saved(contents),), rest
