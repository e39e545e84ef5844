"""The form in which an optimized module is saved, which every later release must open.

It is a dict of the format's number, a pickle, and the tensors that the pickle refers to. The pickle
has the model's graphs from before convtune's rewrites, and nothing that suits only one machine. It
names no class of convtune's, and a class that is missing where it is loaded gets a substitute.
"""

import enum
import functools
import io
import pickle
import pkgutil
from collections import OrderedDict, namedtuple
from contextlib import suppress
from typing import Any, cast

import torch
from torch import Tensor

from convtune.core import installation
from convtune.errors import ArgumentError, ArgumentTypeError
from convtune.interop import torch_internals
from convtune.torch.capture import nests
from convtune.torch.capture.journal import is_dense
from convtune.torch.capture.state import Mark

FORMAT = 1
# These go by name, so they may move. Their fields and values are part of the format.
_OURS = {"branch": nests.Branch, "container": nests.Container, "mark": Mark}
_NAMES = {kind: name for name, kind in _OURS.items()}
_BUILT_IN = ("builtins", "collections", "types", "enum")
_PROBE = list(b"convtune")


def saved(contents: Any) -> dict[str, Any]:
    writer = _Writer(file := io.BytesIO())
    try:
        writer.dump(contents)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ArgumentTypeError(
            f"the optimized module cannot be saved ({installation.first_line(error)}); save the "
            "model, and optimize it after loading"
        ) from error
    return {"format": FORMAT, "pickle": file.getvalue(), "tensors": writer.tensors}


def opened(form: dict[str, Any]) -> Any:
    if form["format"] > FORMAT:
        raise ArgumentError(
            f"the optimized module has format {form['format']}, from a newer convtune than this "
            "one; upgrade convtune"
        )
    if not (probe := form["tensors"][0]).is_meta and probe.tolist() != _PROBE:
        raise ArgumentError(
            "an optimized module needs its weights as it loads, and torch.save's old format gives "
            "them only afterwards; save it without _use_new_zipfile_serialization=False"
        )
    return _Reader(io.BytesIO(form["pickle"]), form["tensors"]).load()


class _Writer(pickle.Pickler):
    """Leaves tensors to the caller's pickler, so that ``map_location`` and ``mmap`` work."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.tensors = [torch.tensor(_PROBE, dtype=torch.uint8, device="cpu")]
        self._numbers: dict[Any, int] = {}

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if is_dense(value) and value.numel() and not (value.is_conj() or value.is_neg()):
            storage = value.untyped_storage()
            # Sending a tensor to another process moves its memory, and steps hold its address. So
            # give out another owner of the same bytes.
            memory = torch.from_dlpack(value.new_empty(0, dtype=torch.uint8).set_(storage))  # type: ignore[attr-defined]
            place = value.storage_offset(), tuple(value.shape), value.stride()
            return "view", self._number(storage, memory), value.dtype, *place
        if isinstance(value, Tensor):
            return "tensor", self._number(id(value), value)
        if isinstance(value, torch.device):  # it follows a tensor that is on it
            return "device", self._number(value, torch.empty(1, device=value).zero_())
        if path := torch_internals.operator_path(value):
            return "operator", path
        if isinstance(value, type) and value.__module__ not in _BUILT_IN:
            return ("ours", _NAMES[value]) if value in _NAMES else ("class", *_outline(value))
        return None

    def _number(self, key: Any, tensor: Tensor) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.tensors)
            self.tensors.append(tensor)
        return self._numbers[key]


def _outline(kind: type) -> tuple[Any, ...]:
    """Return a class's name, and what its substitute needs: its base, and fields or members."""
    bases = [base for base in kind.__mro__ if base.__module__ in _BUILT_IN]
    members = getattr(kind, "_fields", ()) if issubclass(kind, tuple) else ()
    if issubclass(kind, enum.Enum):
        members = tuple((member.name, member.value) for member in kind)
        bases = [base for base in bases if issubclass(base, enum.Enum)]
    return kind.__module__, kind.__qualname__, bases[0], members


class _Reader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: list[Tensor]) -> None:
        super().__init__(file)
        self._tensors = tensors

    def persistent_load(self, reference: tuple[Any, ...]) -> Any:
        match reference:
            case "view", number, dtype, *place:
                memory = self._tensors[number]
                return memory.new_empty(0, dtype=dtype).set_(memory.untyped_storage(), *place)
            case "tensor", number:
                return self._tensors[number]
            case "device", number:
                return self._tensors[number].device
            case "operator", path:
                return _operator(path)
            case "ours", name:
                return _OURS[name]
        _, module, name, base, members = reference
        with suppress(ImportError, AttributeError, ValueError):
            if isinstance(found := pkgutil.resolve_name(f"{module}:{name}"), type):
                return found
        return _substitute(module, name, base, members)


def _operator(path: str) -> Any:
    if path.startswith("quantized_decomposed."):
        torch_internals.define_quantizing_operators()
    try:
        return functools.reduce(getattr, path.split("."), torch.ops)
    except AttributeError:
        raise ArgumentError(
            f"the optimized module calls the operator {path}, which this program lacks; import the "
            "library that defines it before loading, or use the PyTorch that saved the module"
        ) from None


_substitutes: dict[str, type] = {}


def _substitute(module: str, name: str, base: Any, members: Any) -> type:
    """Return a class that holds the same data as a missing one, and has none of its methods."""
    short = name.rpartition(".")[2]
    if issubclass(base, enum.Enum):
        kind: Any = base(short, members)
    elif members:
        kind = cast(Any, namedtuple)(short, members, rename=True)
    else:
        kind = type(
            short, (base,), {"__getitem__": _by_key_or_place} if base is OrderedDict else {}
        )
    kind.__module__, kind.__qualname__ = module, name
    # One module's result may be another's argument, so all get the same class.
    return _substitutes.setdefault(repr((module, name, base, members)), kind)


def _by_key_or_place(self: OrderedDict[Any, Any], key: Any) -> Any:
    """The results of transformers' and diffusers' models can also be read as tuples."""
    by_place = isinstance(key, slice) or (type(key) is int and key not in self)
    return tuple(self.values())[key] if by_place else OrderedDict.__getitem__(self, key)
