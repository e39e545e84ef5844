"""A stretch: consecutive steps that work only on buffers. Its launches are the same at each call.

After a kernel has run, Python's own code and data are cold, and a step costs microseconds. So a
stretch records what its steps queue, and later calls queue that again without visiting them.
"""

import operator
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from convtune.torch.graph.nodes import SIZES, example, function_of
from convtune.torch.graph.run import Run
from convtune.tuning.select.selection import Selection

_is_ready = operator.attrgetter("ready")


class _Tape(NamedTuple):
    key: list[Any]
    calls: list[object]
    selections: list[Selection]
    outputs: Any
    owners: Any  # of all memory that the calls use, and of the inputs, whose ids are in the key


class _Stretch:
    def __init__(self, graph: Graph) -> None:
        self._forward = function_of(graph, {})

    def run(self, run: Run, *inputs: Any) -> Any:
        key, tapes = [x if isinstance(x, SIZES) else id(x) for x in inputs], run.tapes
        tape: _Tape | None = tapes.get(self)
        if tape is not None and tape.key == key and all(map(_is_ready, tape.selections)):
            run.queue.calls.extend(tape.calls)
            run.queue.selections.extend(tape.selections)
            run.queue.owners.append(tape)
            return tape.outputs
        queue = run.queue
        starts = len(queue.calls), len(queue.selections), len(queue.owners)
        outputs = self._forward(run, *inputs)
        if run.queue is queue:  # after a flush, PyTorch has done some of the work
            calls, selections = queue.calls[starts[0] :], queue.selections[starts[1] :]
            owners = queue.owners[starts[2] :]
            tapes[self] = _Tape(key, calls, selections, outputs, (inputs, owners))
        return outputs


def gather(nodes: list[Node], run: Node) -> list[Node]:
    """Replace consecutive nodes by one that calls their stretch. Return its results' nodes."""
    # Views alone make a stretch too, so that later ones get the same tensor objects at each call.
    if all(example(node) is None for node in nodes):  # they only compute sizes
        return []
    graph, own, members = run.graph, Graph(), set(nodes)
    sources = (s for node in nodes for s in node.all_input_nodes if s not in members)
    inputs = list(dict.fromkeys([run, *sources]))
    copies = {node: own.placeholder(f"input_{at}") for at, node in enumerate(inputs)}
    for node in nodes:
        copies[node] = own.node_copy(node, copies.__getitem__)
    outputs = [node for node in nodes if not members.issuperset(node.users)]
    own.output([copies[node] for node in outputs])
    with graph.inserting_before(nodes[0]):
        whole = graph.call_function(_Stretch(own).run, tuple(inputs))
        results = [graph.call_function(operator.getitem, (whole, at)) for at in range(len(outputs))]
    for node, result in zip(outputs, results, strict=True):
        result.meta["val"] = node.meta.get("val")
        node.replace_all_uses_with(result)
    for node in reversed(nodes):
        graph.erase_node(node)
    return results
