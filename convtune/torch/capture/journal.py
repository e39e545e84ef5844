"""Undoing what a call does to tensors, and to the rest of a model."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from convtune.interop import torch_internals
from convtune.torch.capture import nests
from convtune.torch.capture.state import Snapshot


@contextmanager
def undone(snapshot: Snapshot, watching: bool = False) -> Iterator["Journal"]:
    """Take a model back to a snapshot after the block.

    Parameters are too large to copy ahead, so only ``watching`` each operator covers them too.
    """
    journal = Journal(tensor for _, tensor in snapshot.tensors)
    if not watching:
        journal.save(t for _, t in snapshot.tensors if not isinstance(t, nn.Parameter))
    try:
        with journal if watching else nullcontext():
            yield journal
    finally:
        snapshot.restore()
        journal.undo()


class Journal(torch_internals.TorchDispatchMode):
    """In its block, saves each of the given tensors just before the first write to it."""

    supports_higher_order_operators = True

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.has_drawn = False  # random numbers
        self._views = [(t, t.data) for t in tensors if is_dense(t)]
        self._unsaved = {t.untyped_storage() for t, _ in self._views}
        self._saved: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            self.has_drawn |= "attention" not in func.__name__  # tagged even without dropout
        self.save(nests.flatten(torch_internals.written_arguments(func, args, kwargs))[0])
        return func(*args, **kwargs)

    def undo(self) -> None:
        for memory, before in self._saved:
            if not memory.equal(before):  # what is unchanged may be read-only
                memory.copy_(before)
        for tensor, view in self._views:
            if not tensor.is_set_to(view):
                tensor.data = view

    def save(self, values: Iterable[Any]) -> None:
        for tensor in filter(is_dense, values):
            if (storage := tensor.untyped_storage()) in self._unsaved:
                self._unsaved.remove(storage)
                with torch.inference_mode(False):
                    memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
                    self._saved.append((memory, memory.clone()))


def is_dense(value: Any) -> bool:
    if type(value) not in (Tensor, nn.Parameter) or value.layout != torch.strided:
        return False
    return not (value.is_meta or value.is_quantized or value.is_nested)
