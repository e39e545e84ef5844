"""Using memory again: elementwise work in place, and a few buffers for all the steps' results.

On a CPU, fresh memory is paid for in page faults at every call. A GPU's caching allocator has no
such cost, and knows about streams and graph capture, so steps ignore their buffers there.
"""

from math import inf

from torch.fx import Graph, Node

from convtune.interop import torch_internals
from convtune.torch.graph import nodes
from convtune.torch.graph.chain import VIEWS
from convtune.torch.graph.nodes import example_size, is_alike, is_fresh, operator_name

_PLUMBING = ("getitem", "in_order")


def work_in_place(graph: Graph) -> None:
    """Let an elementwise operator overwrite its first argument if that is never read again."""
    for node in graph.nodes:
        source = node.args[0] if node.args else None
        if nodes.is_elementwise(node) and is_fresh(node) and is_alike(node, source):
            in_place = torch_internals.sibling(node.target, f"{operator_name(node)}_")
            if in_place is not None and nodes.is_last_reader(node, source):
                node.target, node.meta["owned"] = in_place, True


def assign_buffers(graph: Graph) -> list[int]:
    """Give a buffer to each step whose result stays inside the graph. Return the buffers' bytes.

    Each such view gets a spare one, in case it has to copy. Few do, so theirs are set apart, and
    start empty.
    """
    ends = last_reads(graph)
    sizes: list[int] = []
    steps: dict[int, float] = {}  # each buffer's last use so far
    views: dict[int, float] = {}
    for position, node in enumerate(graph.nodes):
        step = node.meta.get("step")
        if not (step or operator_name(node) in VIEWS) or (end := ends[node]) == inf:
            continue
        size, busy_until = (example_size(node), steps) if step else (0, views)
        free = [buffer for buffer, until in busy_until.items() if until < position]
        if (taken := _overwritten(node)) is not None:
            free = [taken]
        elif not free:
            free, sizes = [len(sizes)], [*sizes, 0]
        # Take the smallest buffer that is large enough, or else enlarge the largest.
        buffer = min(free, key=lambda each: (sizes[each] < size, abs(sizes[each] - size)))
        sizes[buffer], busy_until[buffer] = max(sizes[buffer], size), end
        if step:
            step.buffer = buffer
        else:
            node.meta["spare"] = buffer
    return sizes


def _overwritten(node: Node) -> int | None:
    """Return the buffer of an operand that a step can overwrite as it goes, and is last to read."""
    source = node.args[node.meta["overwrites"]] if "overwrites" in node.meta else None
    if isinstance(source, Node) and "step" in source.meta and nodes.is_last_reader(node, source):
        return source.meta["step"].buffer  # type: ignore[no-any-return]
    return None


def last_reads(graph: Graph) -> dict[Node, float]:
    """Return the last position that may read each node's memory, or infinity if it may escape."""
    positions = {node: position for position, node in enumerate(graph.nodes)}
    last: dict[Node, float] = {}
    for node in reversed(graph.nodes):
        ends = [positions[user] if is_fresh(user) else last[user] for user in node.users]
        # The caller keeps an output, and another library's operator could keep its arguments.
        # With set_, an input takes over the memory.
        is_ours = "step" in node.meta or getattr(node.target, "__name__", "") in _PLUMBING
        is_known = is_ours or operator_name(node) not in ("", "set_")
        last[node] = max([positions[node], *ends]) if is_known else inf
    return last
