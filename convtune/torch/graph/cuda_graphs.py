"""Replaying a program as a CUDA graph, for the input shapes that recur.

A shape's first calls launch each kernel plainly. Then one call also records a graph, and the next
compares a replay with its own plain launches. Only after that does the graph serve calls.

While a stream is being captured, CUDA refuses a wait for the whole device in every thread, whatever
the capture's mode. So a graph is recorded beside other threads only if the user has allowed it.
"""

import operator
import threading
from collections import OrderedDict
from collections.abc import Hashable
from math import inf
from typing import Any

import torch
from torch.fx import Graph, Node

from convtune import backends
from convtune.core.interrupts import if_free
from convtune.core.notices import logger
from convtune.core.tables import Recent
from convtune.interop import tensors, torch_internals
from convtune.torch.graph.layout import in_order
from convtune.torch.graph.nodes import SIZES, draws_numbers, has_tag, operator_name
from convtune.torch.graph.program import Program, conditions, is_observed
from convtune.torch.graph.recording import RecordedGraph, agree
from convtune.torch.kernel import TensorPlan
from convtune.tuning.tuner import tuner

RECURS = 4  # calls before a shape is recorded
MOST_GRAPHS = 32  # of one module
DISPLACES = 256  # calls before a shape takes another's place, so that recording costs them little
MOST_STREAMS = 8  # of one process
MEMORY_SHARE = 0.1  # of the device, for one module's graphs
_MOST_COUNTED = 1024  # shapes
_LIVE_LAYERS = 3  # a call holds at least about so many times its largest layer's arrays
_PER_THREAD_STREAM = 2  # this one address means another stream in each thread

_capture = threading.Lock()  # PyTorch allows one capture at a time
# The stream that records the graphs for each device and stream of the program's. PyTorch gives each
# stream one cuBLAS workspace, so graphs that may run at the same time must be recorded apart.
_recorders: dict[tuple[int, int], int] = {}

# The stream, the inputs' signature, and all else that decides which kernels run.
_Key = tuple[int, Hashable, Hashable]


def replayable_on(graph: Graph) -> int | None:
    """Return the one GPU on which all of a graph runs, if a replay can stand in for a call."""
    values = torch_internals.pytree.tree_leaves([node.meta.get("val") for node in graph.nodes])
    devices = {tensors.gpu_index(value) for value in values if isinstance(value, torch.Tensor)}
    return devices.pop() if len(devices) == 1 and all(map(_can_replay, graph.nodes)) else None


def _can_replay(node: Node) -> bool:
    """A replay runs no Python, and cannot be checked if it draws numbers or changes a state."""
    if node.op != "call_function" or "step" in node.meta or node.target is in_order:
        return True
    if node.meta.get("unbacked_bindings"):  # a size or a number that depends on a tensor's values
        return False
    if not operator_name(node):  # indexing a tuple and arithmetic on sizes are all that is safe
        return node.target is operator.getitem or isinstance(node.meta.get("val"), SIZES)
    changes_state = torch_internals.writes_arguments(node.target) and not node.meta.get("owned")
    reads_values = has_tag(node, torch.Tag.data_dependent_output)
    return not (draws_numbers(node) or changes_state or reads_values)


def _is_alone(explain: bool) -> bool:
    """Tell whether the program has no other thread. Then none can start during a capture."""
    names = [t.name for t in threading.enumerate() if t is not threading.current_thread()]
    others = [name for name in names if not name.startswith("convtune")]
    if others and explain:
        logger().info("no CUDA graph is recorded beside %s without cuda_graphs=True", others)
    return not others


class CudaGraphs:
    """Calls a program, through a CUDA graph where it has one. Any thread may call it."""

    def __init__(self, program: Program, index: int, beside_threads: bool) -> None:
        self._program, self._index, self._beside_threads = program, index, beside_threads
        self._backend = backends.gpus().backends[index]
        self._lock = threading.Lock()  # guards the tables, and keeps each replay's steps together
        self._calls: Recent[_Key, float] = Recent(_MOST_COUNTED)  # -inf: never record it
        self._graphs = OrderedDict[_Key, RecordedGraph]()  # the least recently replayed comes first
        self._pool_bytes: dict[Any, int] = {}

    def __call__(self, inputs: list[Any], signature: Hashable) -> Any:
        with self._backend.active():
            stream = tensors.current_stream(self._index)
            is_captured = not self._backend.runtime.stream_is_usable(self._index, stream)
            is_watched = is_observed(inputs) or torch_internals.is_profiling()
            if is_captured or stream == _PER_THREAD_STREAM or is_watched:
                return self._program(*inputs)
            key = stream, signature, (conditions(), torch_internals.kernel_flags())
            with self._lock:
                graph = self._graphs.get(key)
                if graph is not None and graph.is_checked and graph.is_current():
                    self._graphs.move_to_end(key)
                    graph.count_calls()
                    return graph.replay(inputs)
                calls = self._calls[key] = self._calls.get(key, 0) + 1
            plans: list[TensorPlan] = []
            outputs = self._program(*inputs, plans=plans)
            try:
                if graph is not None and graph.is_current():
                    self._check(key, graph, inputs, outputs)
                elif calls >= RECURS and (self._beside_threads or _is_alone(calls == RECURS)):
                    self._consider(key, calls, inputs, plans)
            except (RuntimeError, MemoryError) as error:
                self._give_up(key, str(error))
            return outputs

    def _check(self, key: _Key, graph: RecordedGraph, inputs: list[Any], expected: Any) -> None:
        with self._lock:
            found = graph.replay(inputs)
        graph.is_checked = all(map(agree, found, expected))
        if not graph.is_checked:
            self._give_up(key, "its results differ from those of the plain launches")

    def _give_up(self, key: _Key, reason: str) -> None:
        with self._lock:
            self._calls[key] = -inf
            self._graphs.pop(key, None)
        logger().info("no CUDA graph is used for inputs %s: %s", key[1], reason)

    def _consider(self, key: _Key, calls: float, inputs: Any, plans: list[TensorPlan]) -> None:
        """Record a graph, if that is worth its memory and nothing is in the way."""
        limit = MEMORY_SHARE * self._backend.total_memory
        if _LIVE_LAYERS * max(sum(plan.call.problem.sizes) for plan in plans) > limit:
            return self._give_up(key, "it would hold too much memory")

        def record() -> None:
            is_settled = all(plan.selection.current and plan.selection.is_final() for plan in plans)
            if is_settled and self._has_room(key, calls, limit) and (stream := self._recorder(key)):
                self._record(key, inputs, stream, limit)

        # A search must not free memory during a capture. A later call can try again.
        if_free(_capture, lambda: if_free(tuner.turn(self._backend), record))

    def _has_room(self, key: _Key, calls: float, limit: float) -> bool:
        with self._lock:
            if (old := self._graphs.get(key)) is not None:  # a new graph would reuse its memory
                return not old.is_current()
            graphs = list(self._graphs.values())
        pools = {graph.pool for graph in graphs}
        self._pool_bytes = {pool: self._pool_bytes[pool] for pool in pools}
        held = sum(self._pool_bytes.values()) + sum(graph.input_bytes for graph in graphs)
        return held < limit and (len(graphs) < MOST_GRAPHS or calls >= DISPLACES)

    def _recorder(self, key: _Key) -> int | None:
        place = self._index, key[0]
        if place not in _recorders and len(_recorders) < MOST_STREAMS:
            _recorders[place] = self._backend.runtime.lasting_stream()
        return _recorders.get(place)

    def _record(self, key: _Key, inputs: list[Any], stream: int, limit: float) -> None:
        with self._lock:
            sibling = next((g for k, g in self._graphs.items() if k[0] == key[0]), None)
        before = torch.cuda.memory_reserved(self._index)
        graph = RecordedGraph(self._program, inputs, self._index, stream, sibling and sibling.pool)
        grown = max(0, torch.cuda.memory_reserved(self._index) - before)
        self._pool_bytes[graph.pool] = self._pool_bytes.get(graph.pool, 0) + grown
        if grown > limit:
            del graph
            torch.cuda.empty_cache()  # nothing else can use a graph's pool
            return self._give_up(key, "it would hold too much memory")
        if graph.shares_memory():
            return self._give_up(key, "an output is a view of an input or of another output")
        with self._lock:
            self._graphs[key], self._calls[key] = graph, 0
            if len(self._graphs) > MOST_GRAPHS:
                self._graphs.popitem(last=False)
