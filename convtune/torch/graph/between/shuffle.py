"""ShuffleNet's interleaving of groups of channels, which transposes each position's row."""

from typing import Any

from torch.fx import Node

from convtune.backends.cpu.compiled.launches import Kernel
from convtune.torch.graph.between.step import (
    KernelStep,
    Values,
    Work,
    are_float32,
    is_channels_last,
)
from convtune.torch.graph.chain import RESHAPING, Chain
from convtune.torch.graph.constants import Constants
from convtune.torch.graph.nodes import arguments, example, is_alike, operator_name
from convtune.torch.graph.run import Run, rows_of

_COPYING = ("contiguous", "clone")  # one of these may come before the last reshape
_LEAST_CHANNELS = 32  # fewer would leave the kernel's vectors mostly empty


def read(chain: Chain, weights: Constants) -> KernelStep | None:
    """Find ``x.view(n, groups, -1, *cells).transpose(1, 2).reshape(x.shape)``, from its end."""
    nodes: list[Any] = [chain[0]]
    for names in RESHAPING, _COPYING, ("transpose", "permute"), RESHAPING:
        if operator_name(nodes[-1]) in names:
            nodes.append(nodes[-1].args[0])
        elif names is not _COPYING:
            return None
    *_, swapped, split, x = nodes
    if not (are_float32(*nodes) and is_alike(x, chain[0]) and _swaps_groups(swapped)):
        return None
    whole, parts = (list(map(str, example(node).shape)) for node in (x, split))
    is_split = len(whole) > 2 and parts[:1] + parts[3:] == whole[:1] + whole[2:]
    is_wide = is_split and (whole[1] + parts[1]).isdigit() and int(whole[1]) >= _LEAST_CHANNELS
    return _Shuffle(nodes, int(parts[1])) if is_wide else None


def _swaps_groups(node: Node) -> bool:
    given, rank = arguments(node), example(node).dim()
    if "dims" in given:
        return list(given["dims"]) == [0, 2, 1, *range(3, rank)]
    return (given.get("dim0"), given.get("dim1")) in ((1, 2), (2, 1))


class _Shuffle(KernelStep):
    label, absorbs_activation = "shuffle", False

    def __init__(self, nodes: list[Node], groups: int) -> None:
        super().__init__()
        *self._earlier, self._x = nodes
        self._groups = groups

    def _work(self, run: Run, values: Values) -> Work | None:
        if not is_channels_last(x := values(self._x)):
            return None
        (samples, positions, channels), y = rows_of(x), self._result(run, x, x.shape)
        sizes = samples * positions, channels // self._groups, self._groups
        return Work(y, [Kernel("transpose", *sizes, y.data_ptr(), self._groups, x.data_ptr())])

    def _in_pytorch(self, known: dict[Node, Any]) -> Any:
        return super()._in_pytorch(known).clone()  # with one group, it would be a view of x
