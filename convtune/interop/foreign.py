"""Accepting foreign arrays (tensors and other DLPack arrays), and returning the caller's kind.

A function runs on NumPy or CuPy views, which share the foreign arrays' memory.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import FunctionType
from typing import Any, ParamSpec, TypeVar

import numpy as np

from convtune import backends
from convtune.backends.cuda import interop
from convtune.backends.device import Array
from convtune.core import installation
from convtune.core.dtypes import FP8
from convtune.core.strides import is_dense
from convtune.errors import ArgumentError, ArgumentTypeError, ConvtuneError
from convtune.interop.arrays import describe

_P = ParamSpec("_P")
_R = TypeVar("_R")

_DLPACK_HOST, _DLPACK_CUDA = (1, 3), (2, 13)  # with pinned, and with managed memory
_ordinary: set[type] = {tuple}  # the types of arguments that have proved not to be foreign


def takes_foreign_arrays(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Let a function of NumPy and CuPy arrays take foreign arrays too.

    The function may write only to ``out`` or ``output``, or to ``a`` if ``overwrite_a`` is given.
    It may return arrays, tuples and dicts of arrays, and pullbacks.
    """
    all_ordinary = _ordinary.issuperset

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        values = (*args, *kwargs.values())
        # A tuple holds arrays (a matrix's factors) only when it is the first argument.
        if all_ordinary(map(type, values)) and not (values and type(values[0]) is tuple):
            return function(*args, **kwargs)
        result: _R = call_on_views(function, *args, **kwargs)
        return result

    return wrapper


def as_native(array: Any, name: str) -> Array:
    """Return a NumPy or CuPy view of a foreign array, and anything else as it is."""
    if _is_tensor(array):
        from convtune.interop import tensors

        return tensors.as_array(array, name)
    return _from_dlpack(array, name) if is_foreign(array) else array


def detached(array: Any) -> Any:
    """Return a tensor without its gradient, and anything else as it is."""
    return array.detach() if _is_tensor(array) else array


def _is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_native(value: object) -> bool:
    return isinstance(value, np.ndarray) or backends.gpus_holding(value) is not None


def is_foreign(value: object) -> bool:
    if type(value) in _ordinary:
        return False
    if hasattr(type(value), "__dlpack__") and not _is_native(value):
        return True
    _ordinary.add(type(value))
    return False


def _positional_names(function: Callable[..., Any]) -> tuple[str, ...]:
    code = inspect.unwrap(function).__code__
    names: tuple[str, ...] = code.co_varnames[: code.co_argcount]
    return names


def call_on_views(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function on NumPy or CuPy views of its foreign arguments, and convert the result."""
    names = _positional_names(function)
    names += tuple(f"argument {at + 1}" for at in range(len(names), len(args)))
    given = dict(zip(names, args, strict=False)) | kwargs
    # The result has the kind of the first array in the signature, whatever the keywords' order.
    order = sorted(given, key=lambda name: names.index(name) if name in names else len(names))
    parts = [(name, part) for name in order for part in _parts(given[name])]
    if not [part for _, part in parts if is_foreign(part)]:
        return function(*args, **kwargs)
    arrays = [(name, part) for name, part in parts if is_foreign(part) or _is_native(part)]
    if kwargs.get("overwrite_a") and not _writable(arrays[0][1]):
        kwargs["overwrite_a"] = False
    _check(arrays, {"out", "output", *([arrays[0][0]] if kwargs.get("overwrite_a") else [])})
    with ExitStack() as stack:
        exchange = _Exchange(arrays, stack)
        args = tuple(exchange.take(value, name) for name, value in zip(names, args, strict=False))
        kwargs = {name: exchange.take(value, name) for name, value in kwargs.items()}
        with exchange.in_order():
            result = function(*args, **kwargs)
        return exchange.give(result)


def _parts(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _writable(array: Any) -> bool:
    """Treat other DLPack arrays as read-only: JAX's are immutable, and DLPack may not say so."""
    return _is_tensor(array) or _is_native(array)


def _check(arrays: list[tuple[str, Any]], written: set[str]) -> None:
    for name, array in arrays:
        if name in written and not _writable(array):
            raise ArgumentError(
                f"{name} is a {type(array).__name__}, which convtune never writes; expected a "
                "NumPy or CuPy array or a tensor"
            )
        if _is_tensor(array):
            from convtune.interop import tensors

            tensors.refuse_gradient(array, name)
            if name in written:
                tensors.mark_written(array, name)


class _Exchange:
    """Converts one call's arrays and results. It selects the device and stream on ``stack``."""

    def __init__(self, named: list[tuple[str, Any]], stack: ExitStack) -> None:
        self._pairs: list[tuple[Any, Array]] = []
        self._convert: Callable[[Array], Any] = lambda result: result
        self._other_stream: int | None = None
        arrays = [array for _, array in named]
        # DLPack hides these arrays' streams, so the call must finish before it returns.
        on_gpus = {
            name: index
            for name, array in named
            if not _writable(array) and (index := _gpu_index(array, name)) is not None
        }
        self._waits = bool(on_gpus)
        if on_gpus:
            name, index = next(iter(on_gpus.items()))
            stack.enter_context(backends.by_name(f"cuda:{index}").active())
        if not _writable(arrays[0]):
            self._convert = functools.partial(_to_dlpack, arrays[0])
        if any(map(_is_tensor, arrays)):
            self._share_with_pytorch(arrays, stack)
        if on_gpus and backends.gpus().runtime.capturing():
            raise ArgumentError(
                f"{name} is a DLPack array, whose stream cannot join a CUDA graph's capture; "
                "import it with cupy.from_dlpack before the capture"
            )

    def _share_with_pytorch(self, arrays: list[Any], stack: ExitStack) -> None:
        from convtune.interop import tensors

        tensor = next(filter(_is_tensor, arrays))
        index = tensors.gpu_index(tensor)
        if index is not None and not all(map(_is_tensor, arrays)):
            # The work runs on the stream of the first array's library, in step with the other.
            stack.enter_context(tensors.backend_of(tensor).active())
            cupys, pytorchs = backends.gpus().runtime.stream(), tensors.current_stream(index)
            self._other_stream = cupys if tensor is arrays[0] else pytorchs
        if tensor is arrays[0]:
            loan = tensors.Loan(tensor)
            stack.enter_context(loan.active())
            self._convert = loan.as_tensor

    @contextmanager
    def in_order(self) -> Iterator[None]:
        """Order the work among the streams. Enter this after ``take``, which may queue a copy."""
        other = self._other_stream
        try:
            with nullcontext() if other is None else interop.load().in_step_with(other):
                yield
        finally:
            if self._waits:  # or an operand's library might reuse its memory too early
                backends.gpus().runtime.synchronize()

    def take(self, value: Any, name: str) -> Any:
        if isinstance(value, tuple) and any(map(is_foreign, value)):
            return tuple(self.take(part, name) for part in value)
        if not (is_foreign(value) or _is_native(value)):
            return value
        # An array that is given twice gets one view, so that ``z is out`` still holds.
        native = next((view for given, view in self._pairs if given is value), None)
        if native is None:
            native = as_native(value, name)
            self._pairs.append((value, native))
        return native

    def give(self, result: Any) -> Any:
        if isinstance(result, tuple):
            return getattr(type(result), "_make", tuple)(map(self.give, result))
        if isinstance(result, dict):
            return {name: self.give(part) for name, part in result.items()}
        if isinstance(result, FunctionType):
            return functools.partial(call_on_views, result)
        if isinstance(result, np.generic):
            result = np.asarray(result)
        if not _is_native(result):
            return result
        own = next((given for given, view in self._pairs if view is result), None)
        return self._convert(result) if own is None else own


def _gpu_index(array: Any, name: str) -> int | None:
    try:
        kind, index = array.__dlpack_device__()
    except Exception as error:  # each library has errors of its own
        raise _not_shared(array, name, error) from error
    if kind not in _DLPACK_HOST + _DLPACK_CUDA:
        raise ArgumentError(f"{name} is on a DLPack device of type {kind}; expected CPU or CUDA")
    return int(index) if kind in _DLPACK_CUDA else None


def _from_dlpack(array: Any, name: str) -> Array:
    index = _gpu_index(array, name)
    try:
        if index is not None:
            with backends.by_name(f"cuda:{index}").active():
                return interop.load().from_dlpack(array)
        # NumPy's DLPack lacks bfloat16 and float8, which its own protocol can carry.
        return np.asarray(array) if _needs_ml_dtypes(array) else np.from_dlpack(array)
    except ConvtuneError:
        raise
    except Exception as error:
        raise _not_shared(array, name, error) from error


def _needs_ml_dtypes(array: Any) -> bool:
    return str(getattr(array, "dtype", "")) in ("bfloat16", FP8)


def _not_shared(array: Any, name: str, error: Exception) -> ArgumentTypeError:
    reason = installation.first_line(error)
    return ArgumentTypeError(
        f"{name} is a {type(array).__name__} that cannot share its memory ({reason}); expected a "
        "concrete array on one device, outside transformations such as jax.jit and jax.grad "
        "(inside them, use convtune.jax)"
    )


def _to_dlpack(like: Any, result: Array) -> Any:
    """Convert a result to ``like``'s library, if that library can import arrays."""
    if not hasattr(like, "__array_namespace__"):
        package = sys.modules.get(type(like).__module__.partition(".")[0])
        convert = getattr(package, "from_dlpack", None)
        return result if convert is None else convert(result)
    library = like.__array_namespace__()
    dense = is_dense(result.shape, result.strides, result.dtype.itemsize)
    if isinstance(result, np.ndarray) and (_needs_ml_dtypes(result) or not dense):
        return library.asarray(result, device=like.device)
    if not dense:  # JAX's arrays have one order in memory
        result = describe(result, "the result")[3].dense_copy(result)
    return library.from_dlpack(result, device=like.device)
