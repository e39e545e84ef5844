"""The model's ``state_dict``, as an optimized module keeps it."""

from typing import Any

import torch
from torch import Tensor, nn

from convtune.errors import ArgumentError
from convtune.interop import torch_internals
from convtune.torch.capture import nests
from convtune.torch.capture.journal import is_dense
from convtune.torch.capture.subject import Subject

# "values" has each entry, on the memory that the graphs read. The entries that calls change are in
# the module's state instead, and "slots" has their names there. "fixed" says why an entry must
# keep its value.
Weights = dict[str, dict[str, Any]]


def weights_of(subject: Subject) -> Weights:
    model = subject.model
    entries = model.state_dict(keep_vars=True)
    state = {id(slot.get()): name for name, slot in subject.slots.items()}
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    integers = {id(tensor) for _, tensor in subject.constant_integers()}
    parts = model.named_modules(remove_duplicate=False)
    custom = tuple(f"{name}." * bool(name) for name, part in parts if _has_own_loading(part))
    weights: Weights = {"values": {}, "slots": {}, "fixed": {}}
    for key, value in entries.items():
        if id(value) in own and id(value) in state:
            weights["slots"][key] = state[id(value)]
        weights["values"][key] = None if key in weights["slots"] else _kept(value)
        if key.startswith(custom) or id(value) not in own:
            weights["fixed"][key] = "the model's own code saves or loads it"
        elif id(value) in integers:
            weights["fixed"][key] = "its value was built into the captured graph"
        elif not is_dense(value):
            weights["fixed"][key] = "it is not a plain dense tensor"
    return weights


def _kept(value: Any) -> Any:
    return nests.with_tensors(Tensor.detach, value)


def _has_own_loading(module: nn.Module) -> bool:
    """PyTorch's own code only reads older files. Other code may compute from what it loads."""
    places = (getattr(code, "__module__", "") for code in torch_internals.loading_code(module))
    return not all(place.startswith("torch.") for place in places)


def current(weights: Weights, state: dict[str, Any]) -> dict[str, Any]:
    """Return the entries, without copying them."""
    values = weights["values"] | {key: state[name] for key, name in weights["slots"].items()}
    return {k: v for k, v in values.items() if k not in weights["slots"] or torch.is_tensor(v)}


def changes(weights: Weights, held: dict[str, Any], given: dict[str, Any]) -> dict[str, Tensor]:
    """Return the given entries that differ from those held. Refuse any that cannot be loaded."""
    changed = {key: value for key, value in given.items() if not _is_same(value, held[key])}
    for key, value in changed.items():
        if cause := weights["fixed"].get(key):
            raise ArgumentError(
                f"an optimized module cannot load another value of {key}, because {cause}; load "
                "the model, and optimize it again"
            )
        if not (torch.is_tensor(value) and value.shape == held[key].shape) or value.is_meta:
            found = f"a {type(value).__name__}"
            if torch.is_tensor(value):
                found = f"of shape {tuple(value.shape)}, on {value.device}"
            expected = f"expected values of shape {tuple(held[key].shape)}"
            raise ArgumentError(f"{key} is {found}; {expected}")
    return changed


def _is_same(given: Any, held: Any) -> bool:
    (leaves, layout), (others, expected) = nests.flatten(given), nests.flatten(held)
    return layout == expected and all(map(_is_same_leaf, leaves, others))


def _is_same_leaf(given: Any, held: Any) -> bool:
    if not (torch.is_tensor(given) and torch.is_tensor(held)):
        return type(given) is type(held) and repr(given) == repr(held)
    return not given.is_meta and torch.equal(given.to(held).to_dense(), held.to_dense())


def copied(value: Any, like: list[Tensor] | None = None) -> Any:
    """Copy a nest's tensors, or those that share memory with ``like``. Views stay views."""
    storages = {tensor.untyped_storage() for tensor in like or ()}
    copies: dict[Any, Any] = {}

    def copy(tensor: Tensor) -> Tensor:
        if not is_dense(tensor):
            return tensor.clone() if like is None else tensor
        if (storage := tensor.untyped_storage()) not in storages and like is not None:
            return tensor
        if storage not in copies:
            copies[storage] = storage.clone()  # type: ignore[no-untyped-call]
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        view = tensor.new_empty(0).set_(copies[storage], *place)
        return view.conj() if tensor.is_conj() else view

    return nests.with_tensors(copy, value)
