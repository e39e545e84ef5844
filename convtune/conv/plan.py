"""The plan of a call: all that can be prepared from its signature, and its launch.

A signature is a call's shapes, strides, dtype, device, options and settings. The functions and
``convtune.torch`` find a plan with one look-up in ``tuner.plans``; a user's ``Plan`` has its own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from convtune.backends.base import Backend, Launch, Launcher
from convtune.backends.device import Array
from convtune.config import Settings
from convtune.conv.arguments import Descriptions, Given
from convtune.conv.calls import Binding, Call, Request, resolve
from convtune.conv.execution import execute
from convtune.core.problem import Shape
from convtune.errors import UnsupportedError
from convtune.tuning.select.selection import Selection
from convtune.tuning.tuner import tuner

# A choice, its launcher, which takes NumPy's arrays too, and the result's shape and dtype.
BareLaunch = tuple[Selection, Any, Shape, Any]


class Memory(Protocol):
    """A library's stream and allocator. ``Device`` gives NumPy's or CuPy's, and has the docs."""

    def usual_stream(self) -> int | None: ...

    def scratch(self, size: int, /) -> tuple[Any, int]: ...


class CallPlan:
    """Launches a call's chosen candidate on raw addresses. Any thread may use a plan.

    A subclass adds the slower branch for its kind of arrays, which handles every other case: the
    first call, copies, aliasing, complex numbers, graph capture and a lack of memory. The second
    operand of a frozen problem is a ``FrozenFilter``, in both branches.
    """

    def __init__(
        self,
        call: Call,
        choose: Callable[[], Selection],
        pointer: Callable[[Array], int],
        memory: Memory,
        new_result: Callable[[], Array],
    ) -> None:
        self.call, self._choose, self.new_result = call, choose, new_result
        self._pointer, self._stream, self._scratch = pointer, memory.usual_stream, memory.scratch
        self._has_scales = call.problem.epilogue.scales
        # The choice, its launcher, the workspace to give it, and the key of a packed filter.
        self._chosen: tuple[Selection, Launcher | None, int, Any] | None = None

    def select(self) -> Selection:
        """Return the choice for a call on the slower branch, and prepare ``launch`` for it."""
        selection = self._choose()
        candidate, problem = selection.candidate, self.call.problem
        launcher = None if self.call.dtype.kind == "c" else candidate.launcher()
        launcher = launcher and selection.metered(launcher)
        form = (problem.order, candidate.packing) if problem.frozen else None
        self._chosen = selection, launcher, 0 if candidate.allocates else candidate.workspace, form
        return selection

    @property
    def selection(self) -> Selection:
        """The choice that the last call ran."""
        assert self._chosen is not None
        return self._chosen[0]

    def launch(self, given: Given) -> Array | None:
        """Run on dense, separate arrays. Return None if the slower branch must take the call."""
        if self._chosen is None:
            return None
        selection, launcher, size, form = self._chosen
        if launcher is None or not selection.ready or (stream := self._stream()) is None:
            return None
        first, second, bias, z, out, alpha, beta = given
        pointer = self._pointer
        # This name keeps a packed filter alive, even if another thread makes its holder drop it.
        packed = form and second.forms.get(form)
        if form and not packed:
            return None
        try:
            result = self.new_result() if out is None else out
            _owner, workspace = self._scratch(size) if size else (None, 0)
            bias, z = 0 if bias is None else pointer(bias), pointer(z) if beta else 0
            second = packed[1] if packed else pointer(second)
            if self._has_scales:
                alpha = pointer(alpha)
            launcher(
                pointer(first), second, pointer(result), bias, z, alpha, beta, workspace, stream
            )
        except (MemoryError, UnsupportedError):  # the slower branch finds a substitute
            return None
        selection.count_call()
        return result

    def bind(self, given: Given) -> tuple[Launch, object] | None:
        """Like ``launch`` with ``out``, on the CPU. But the caller runs the call, and counts it.

        The caller keeps the arrays alive, and also the packed filter that is returned beside it.
        """
        selection, launcher, size, form = self._chosen or (None, None, 0, None)
        first, second, bias, z, out, alpha, beta = given
        packed = form and second.forms.get(form)
        if selection is None or launcher is None or not selection.ready or (form and not packed):
            return None
        first, bias, z, out = [0 if a is None else self._pointer(a) for a in (first, bias, z, out)]
        second = packed[1] if packed else self._pointer(second)
        alpha = self._pointer(alpha) if self._has_scales else alpha
        arguments = first, second, out, bias, z, alpha, beta
        if (binder := selection.candidate.binder) and not selection.book:
            return binder(*arguments, 0, 0), packed
        return (lambda workspace: launcher(*arguments, workspace * bool(size), 0), size), packed


class ArrayPlan(CallPlan):
    """The plan of a call on NumPy or CuPy arrays."""

    def __init__(self, binding: Binding, choose: Callable[[], Selection]) -> None:
        call, self._binding = binding.call, binding
        new_result = partial(call.backend.empty, binding.result_shape, call.dtype_at(2))
        super().__init__(call, choose, call.backend.pointer, call.backend, new_result)
        views = binding.first, binding.second, binding.bias, binding.z, binding.out, binding.scales
        scales_out = call.problem.epilogue.beta and binding.z is None
        self._direct = all(view.usable for view in views if view) and not scales_out

    def run(self, given: Given) -> Array:
        _, _, _, _, out, _, _ = given
        axes = self._binding.result_axes
        if self._direct and (out is None or self._writes_apart(given)):
            result = self.launch(given)
            if result is not None:
                return result if axes is None or result is out else result.transpose(axes)
        with self.call.backend.active():
            return execute(self._binding, self.select(), given)

    def bare_launch(self) -> BareLaunch | None:
        """Return the present choice, if a call is no more than a new result and one launch."""
        if self._chosen is None or not self._direct or self._binding.result_axes is not None:
            return None
        selection, launcher, workspace, _ = self._chosen
        if launcher is None or workspace or not selection.candidate.binder:
            return None
        return selection, launcher, self._binding.result_shape, self.call.dtype_at(2)

    def _writes_apart(self, given: Given) -> bool:
        """Tell whether ``out`` shares no memory with the other arrays, which are all dense."""
        first, second, bias, z, out, alpha, _ = given
        start = self._pointer(out)
        end = start + out.nbytes
        read = (first, z) if self.call.problem.frozen else (first, second, bias, z)
        for array in (*read, alpha) if self._has_scales else read:
            if array is not None and start - array.nbytes < self._pointer(array) < end:
                return False
        return True


def array_plan(
    request: tuple[Any, ...], arrays: Descriptions, backend: Backend, settings: Settings
) -> ArrayPlan:
    """Make a plan that follows the tuner's choice. ``request`` has the fields of ``Request``."""
    binding = resolve(Request(*request), arrays, settings.allow_tf32)
    return ArrayPlan(binding, partial(tuner.select, backend, binding.call.tuned, settings))
