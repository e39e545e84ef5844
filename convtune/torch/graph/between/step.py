"""What the steps between convolutions share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from convtune.backends.base import Launch
from convtune.backends.cpu.compiled.launches import Kernel, has_layers
from convtune.core.problem import NHWC, Shape, dense_strides
from convtune.torch.graph import unfused
from convtune.torch.graph.chain import Chain
from convtune.torch.graph.constants import Constants
from convtune.torch.graph.nodes import example, is_on_cpu
from convtune.torch.graph.run import MOST_KEPT, Run, has_strides

# Replaces the nodes in a nest by their values in the current call.
Values = Callable[[Any], Any]
_MOST_PLACES = 16  # for which a step keeps its launches


class Work(NamedTuple):
    result: Tensor
    kernels: list[Kernel]
    copies: Any = None  # of operands, outside the run's buffers. Kernels have only addresses


class _Bound(NamedTuple):
    """A step's launches, for inputs at certain places."""

    launches: list[Launch]
    work: Work


class KernelStep(ABC):
    """Stands for some nodes and an activation. Any thread may use a step."""

    label: str  # its row in PyTorch's profiler
    absorbs_activation = True
    reads_slices = False  # it needs no dense copy of a slice
    overwrites: Node | None = None  # an operand whose memory the result may take
    dtype: torch.dtype | None = None  # of the result, if it is not the operands'
    name = "model"
    buffer: int | None = None
    _most_delegated = 2**20  # bytes. Copying a larger result takes longer than a stretch saves

    def __init__(self) -> None:
        self._earlier: list[Node] = []  # nodes before the chain whose work the step does too
        self._activation: dict[str, Any] = {"activation": None, "slope": 0.0}
        self._delegated: Any = None, None  # the forms of PyTorch's last operands, and of its result

    @abstractmethod
    def _work(self, run: Run, values: Values) -> Work | None:
        """Return None to leave a call to PyTorch."""

    def replace(self, chain: Chain, weights: Constants, run: Node) -> None:
        nodes, graph = sorted({*self._earlier, *chain}), run.graph
        sources = list(dict.fromkeys(s for n in nodes for s in n.all_input_nodes if s not in nodes))
        held = [node for node in sources if node.op == "get_attr" and weights.is_constant(node)]
        inputs = self._inputs = [node for node in sources if node not in held]
        self._constants = [(node, weights.attribute(node)) for node in held]
        self._calls = [(node, node.target, node.args, node.kwargs) for node in nodes]
        earlier = [node for node in nodes if node not in chain]
        chain.absorb_identities()
        if self.absorbs_activation:
            self._activation = dict(zip(self._activation, chain.absorb_activation(), strict=True))
        with graph.inserting_after(chain[0]):
            fused = graph.call_function(self.compute, (run, *inputs))
        if self.overwrites in inputs:
            fused.meta["overwrites"] = 1 + inputs.index(self.overwrites)
        self._leave_graph([*sources, *nodes])
        chain.replace_by(fused, self)
        for node in reversed(earlier):
            if not node.users:
                graph.erase_node(node)

    def _leave_graph(self, nodes: list[Node]) -> None:
        """Hold stand-ins for the nodes. Through the real ones, every step would be in a cycle of
        references, and its memory would outlast the program."""
        own = Graph()
        stand_ins = {node: own.placeholder(node.name) for node in nodes}
        vars(self).update(map_arg(vars(self), stand_ins.__getitem__))

    def compute(self, run: Run, *inputs: Any) -> Tensor:
        if not run.is_profiled:
            return self._compute(run, inputs)
        with run.profiled(self.label):
            return self._compute(run, inputs)

    def _compute(self, run: Run, inputs: tuple[Any, ...]) -> Tensor:
        # PyTorch's results mostly come at the same few addresses, so earlier launches serve.
        places = None if run.observed else tuple(map(_place, inputs))
        bound: _Bound | None = run.tapes.get(self, {}).get(places)
        if bound is None:
            known = dict([*self._constants, *zip(self._inputs, inputs, strict=True)])
            if (bound := self._bind(run, known, places)) is None:
                return self._delegate(run, known)
        for launch in bound.launches:
            run.enqueue(launch, inputs, bound.work)
        return bound.work.result

    def _bind(self, run: Run, known: dict[Node, Any], places: Any) -> _Bound | None:
        tensors = (value for value in known.values() if isinstance(value, Tensor))
        if run.observed or not all(t.numel() and not t.is_neg() for t in tensors):
            return None
        queue, waiting = run.queue, len(run.queue.calls)
        if (work := self._work(run, lambda nest: map_arg(nest, known.get))) is None:
            return None
        dtype = str(work.result.dtype).removeprefix("torch.")
        bound = _Bound([kernel.bound(dtype, run.threads) for kernel in work.kernels], work)
        # Later calls must copy the operands again. PyTorch's copy would keep this call's tensor.
        copies = queue.calls[waiting:]
        if self.buffer is not None and run.queue is queue and not any(map(callable, copies)):
            launches = [*((call, 0) for call in copies), *bound.launches]
            earlier = run.tapes.setdefault(self, {})
            if len(earlier) >= _MOST_PLACES:
                earlier.clear()
            earlier[places] = _Bound(launches, work._replace(copies=None))
        return bound

    def _delegate(self, run: Run, known: dict[Node, Any]) -> Tensor:
        """Leave a call to PyTorch. If the call before has shown the result's form, it waits in the
        queue like a kernel, so that the stretch around it can be repeated."""
        forms = None if run.observed else list(map(_form, known.values()))
        before, result = self._delegated
        if forms and forms == before and self.buffer is not None:
            y = run.result_of(self, self.buffer, *result)
            write = self._writer(run, known, y)
            run.enqueue((lambda _: write(), 0))
            return y
        run.flush()
        y = unfused.activate(self._in_pytorch(known), **self._activation)
        run.is_outsized |= bool(forms) and y.nbytes > MOST_KEPT
        if forms and 0 < y.nbytes <= self._most_delegated:
            dense = torch.empty_like(y, device="meta")
            self._delegated = forms, (y.shape, dense.stride(), y.dtype)
        return y

    def _writer(self, run: Run, known: dict[Node, Any], y: Tensor) -> Callable[[], object]:
        """Return a function that has PyTorch compute the result into ``y``."""
        return lambda: y.copy_(unfused.activate(self._in_pytorch(dict(known)), **self._activation))

    def _in_pytorch(self, known: dict[Node, Any]) -> Any:
        for node, target, *given in self._calls:
            args, kwargs = map_arg(given, known.get)
            known[node] = target(*args, **kwargs)  # type: ignore[operator,arg-type]
        return known[node]

    def _result(
        self, run: Run, like: Tensor, shape: Sequence[int], strides: Shape | None = None
    ) -> Tensor:
        """Return memory for the result. It is channels-last unless it has other strides."""
        shape, dtype = tuple(shape), self.dtype or like.dtype
        strides = dense_strides(shape, NHWC) if strides is None else strides
        if self.buffer is None:
            return like.new_empty_strided(shape, strides, dtype=dtype)
        return run.result_of(self, self.buffer, shape, strides, dtype)


def _place(value: Any) -> Any:
    """Return where a tensor's values lie. A size stands for itself."""
    if not isinstance(value, Tensor):
        return value
    return value.data_ptr(), value.shape, value.stride(), value.is_neg()


def _form(value: Any) -> Any:
    return (value.shape, value.stride()) if isinstance(value, Tensor) else value


def is_channels_last(x: Tensor) -> bool:
    return x.dim() > 1 and has_strides(x, dense_strides(tuple(x.shape), NHWC))


def are_float32(*nodes: Any) -> bool:
    return all(is_on_cpu(node) and example(node).dtype == torch.float32 for node in nodes)


def has_kernels(node: Node) -> bool:
    return is_on_cpu(node) and has_layers(str(example(node).dtype).removeprefix("torch."))
