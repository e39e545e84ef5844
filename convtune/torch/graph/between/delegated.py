"""Operators that stay PyTorch's, but that wait in the queue and write into a buffer.

A stretch can then go on across them, so a call skips the views and steps around them, and needs no
fresh memory.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from convtune.core.problem import NCHW, dense_strides
from convtune.torch.graph import attention
from convtune.torch.graph.between.step import KernelStep, Values, are_float32
from convtune.torch.graph.chain import Chain
from convtune.torch.graph.constants import Constants
from convtune.torch.graph.nodes import example, example_size, is_alike, is_on_cpu, operator_name
from convtune.torch.graph.run import MOST_KEPT, Run, has_strides

_PRODUCTS = "matmul", "bmm"
# These may write their result over their first operand.
_OVERWRITING = "softmax", "div", "sqrt", "rsqrt", "exp", "sin", "cos", "clamp_min"


def read(chain: Chain, weights: Constants) -> KernelStep | None:
    name = operator_name(node := chain[0])
    is_dense = all(is_on_cpu(x) for x in node.all_input_nodes if example(x) is not None)
    if not (is_dense and are_float32(node)) or example_size(node) > MOST_KEPT:
        return None
    if name in _OVERWRITING:
        return _Delegated(name, node.args[0] if is_alike(node.args[0], node) else None)
    if None not in (density := node.meta.get("density", [None])):
        attention.replace({node: density})
        return _Delegated("attention")
    return _Delegated(name) if name in _PRODUCTS else None


class _Delegated(KernelStep):
    absorbs_activation, reads_slices, _most_delegated = False, True, MOST_KEPT

    def __init__(self, label: str, overwrites: Any = None) -> None:
        super().__init__()
        self.label, self.overwrites = label, overwrites

    def _work(self, run: Run, values: Values) -> None:
        """There is no kernel."""

    def _writer(self, run: Run, known: dict[Node, Any], y: Tensor) -> Callable[[], object]:
        given: Any = self._calls[0][2:]
        args, kwargs = map_arg(given, known.get)
        # Attention takes no ``out``, and a vector's product resizes it.
        if self.label == "attention" or (self.label == "matmul" and 1 in map(Tensor.dim, args)):
            return super()._writer(run, known, y)
        args = [self._suitable(run, x, at) for at, x in enumerate(args)]
        if self.overwrites and args[0].data_ptr() == y.data_ptr():
            if not has_strides(args[0], y.stride()):
                return super()._writer(run, known, y)
            args[0] = y
        return partial(getattr(torch, self.label), *args, **kwargs, out=y)

    def _suitable(self, run: Run, x: Any, at: int) -> Any:
        """Make the copy of an operand that PyTorch would make more slowly."""
        is_copied = (self.label, at) == ("softmax", 0)
        is_copied |= self.label in _PRODUCTS and not _is_stack_of_matrices(x)
        is_copied = is_copied and x.nbytes <= MOST_KEPT
        return run.dense(x, dense_strides(x.shape, NCHW), at) if is_copied else x


def _is_stack_of_matrices(x: Tensor) -> bool:
    """Tell whether BLAS can read an operand where it lies."""
    batch = [(size, step) for size, step in zip(x.shape[:-2], x.stride(), strict=False) if size > 1]
    is_one_axis = all(outer == size * step for (_, outer), (size, step) in pairwise(batch))
    return is_one_axis and 1 in x.stride()[-2:]
