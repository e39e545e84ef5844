"""The candidates that cuDNN runs: an execution plan, in one of the forms."""

from functools import cached_property, partial
from typing import Any

import numpy as np

from convtune.backends import watch
from convtune.backends.base import Launcher, PlanShelf
from convtune.backends.cuda.candidate import GpuCandidate
from convtune.backends.cuda.cudnn import wrapping, zero_points
from convtune.backends.cuda.cudnn.binding import CudnnError, check
from convtune.backends.cuda.cudnn.compiled import Kernel, compile_meanwhile
from convtune.backends.cuda.cudnn.execution import ExecutionPlan
from convtune.backends.cuda.cudnn.graph import Recipe
from convtune.backends.cuda.cudnn.offer import Offer
from convtune.backends.cuda.cudnn.packs import PackMaker
from convtune.backends.cuda.cudnn.planner import Planner
from convtune.backends.cuda.cudnn.plans import Plans
from convtune.backends.cuda.device import CudaDevice
from convtune.backends.cuda.handles import PerThread
from convtune.backends.device import Array
from convtune.core.dtypes import FP8
from convtune.core.problem import Problem
from convtune.errors import LaunchError, NotCompiledError, UnsupportedError

# A GPU's max and min return the other operand for a NaN.
_RECTIFIERS = ("relu", "relu6", "leaky_relu")


class CudnnCandidate(GpuCandidate):
    """One configuration of a cuDNN engine, in one form.

    The candidate holds no plan, because a plan belongs to one thread and has alpha and beta built
    in. Each launch looks its plan up among the calling thread's ``Plans``.
    """

    packing: tuple[Any, ...] | None

    def __init__(
        self, device: CudaDevice, plans: PerThread[Plans], problem: Problem, offer: Offer
    ) -> None:
        super().__init__(device, problem, offer.form.fused)
        self._plans, self.offer, self.form, self.family = plans, offer, offer.form, offer.family
        self.name, self.notes, self.workspace = offer.name, offer.notes, offer.workspace
        self.quota = 0 if offer.standby else offer.quota
        self.packing = offer.form.packing(problem) if problem.frozen else None
        rectifies = self.fused and problem.epilogue.activation in _RECTIFIERS
        self.may_lose_nan = rectifies and not problem.is_integer
        self._shelf: PlanShelf | None = None
        self._chosen, self._serves, self._waits = False, False, True

    @cached_property
    def _reserved(self) -> int:
        return self.form.reserved(self.problem)

    @cached_property
    def _recipe(self) -> Recipe:
        return self.form.recipe(self.problem)

    def pack(self, w: Array) -> Array:
        if self.packing is None:
            return w
        device, given = self.device, self._recipe.problem._replace(order=self.packing[0])
        stream = device.runtime.stream()
        if zero_points.has_corrections(self.problem):
            at = zero_points.in_packed_filter(given)
            packed = device.temporary((at + 4 * given.w[0],), np.dtype(np.uint8))
            correct = zero_points.bind_correct(device, self.problem)
            correct(stream, device.pointer(packed) + at, device.pointer(w))
        else:
            packed = device.temporary(given.in_memory(given.w), w.dtype)
        copy = wrapping.copy_in(device, self.problem, self.form, 1)
        copy(stream, device.pointer(packed), device.pointer(w), 0)
        return packed

    def kernel(self, *scalars: float) -> Kernel:
        """Return a compiled engine's kernel for an alpha and a beta, by default typical values."""
        return self._plans.value.kernel(self.form.recipe(self.problem, *scalars), self.offer.config)

    @property
    def usual_scalars(self) -> tuple[float, float]:
        """The alpha and beta for which a choice is prepared: a residual is added unscaled."""
        return self._recipe.alpha, 1.0

    def build(self, shelf: PlanShelf | None, wait: bool = True) -> None:
        """Make this thread's plan for a search, or raise ``UnsupportedError``."""
        self._shelf, self._waits, recipe = shelf, wait, self._recipe
        self.workspace = self._reserved + self._plan(recipe.alpha, recipe.beta).workspace

    def adopt(self, shelf: PlanShelf | None, wait: bool = True) -> None:
        if not self.offer.compiled:
            return self.build(shelf)
        wait = wait or self.problem.dtype == FP8  # which has no precompiled engine to stand in
        self._shelf, self._waits, self._chosen = shelf, wait, True
        plan = self._plan(*self.usual_scalars)
        self.workspace = self._reserved + plan.workspace
        self.kernel(*self.usual_scalars).keep(plan, shelf)  # the search may have made the plan
        self._serves = True

    def _plan(self, alpha: float, beta: float) -> ExecutionPlan:
        scalars = () if self._recipe.runtime_fusion else (alpha, beta)
        plan: ExecutionPlan = self._plans.value.recent(self._find_plan, *scalars)
        return plan

    def _find_plan(self, *scalars: float) -> ExecutionPlan:
        recipe = self.form.recipe(self.problem, *scalars)
        return self._plans.value.shared(recipe, self.offer.config, partial(self._make, scalars))

    def _make(self, scalars: tuple[float, ...], planner: Planner) -> ExecutionPlan:
        if not self.offer.compiled:
            return planner.plan(self.problem, self.offer, *scalars)
        kernel = self.kernel(*scalars)
        try:
            with watch.attempting(watch.Activity(self.name, self.family, runs=False)):
                plan = kernel.plan(planner.target, self._shelf, self._waits)
        except NotCompiledError:
            if self._serves:  # but this call has an alpha or a beta of its own
                compile_meanwhile(kernel, planner.target, self._shelf)
            raise
        if self._chosen:
            kernel.keep(plan, self._shelf)
        return plan

    def _library_launcher(self, captured: bool) -> Launcher:
        execute = self._executor()

        def execute_and_keep(*call: Any) -> None:
            self.device.keep(self._plan(*call[5:7]))
            execute(*call)

        launch = execute_and_keep if captured else execute
        return wrapping.wrapped(self.device, self.problem, self.form, launch)

    def _executor(self) -> Launcher:
        """Return the function that enqueues the plan: the only place where cuDNN is launched."""
        per_thread, find, reserved = self._plans, self._find_plan, self._reserved
        library, one_plan = per_thread.value.handle.library, self._recipe.runtime_fusion
        packs = PackMaker(
            library, self._recipe.uids, self.problem, self.form.corrections(self.problem)
        )
        enqueue = library.cudnnBackendExecute
        # Parts of the batch that need no copies share all that comes before the launch itself.
        starts = [(0, 0, 0)] if reserved else self.form.starts(self.problem)

        def execute(
            first: int, second: int, result: int, bias: int, z: int,
            alpha: float, beta: float, workspace: int, stream: int,
        ) -> None:  # fmt: skip
            plans = per_thread.value
            plan = plans.recent(find) if one_plan else plans.recent(find, alpha, beta)
            if reserved + plan.workspace > self.workspace:
                raise UnsupportedError(f"{self.name} needs more workspace with this alpha and beta")
            handle, bias, own = plans.handle, bias or plans.zeros, workspace + reserved
            try:
                if stream != handle.stream:
                    handle.use_stream(stream)
                for first_at, _, at in starts:
                    x, y = first + first_at, result + at
                    pack = plans.pack(packs, own, alpha, beta, x, second, y, bias, z and z + at)
                    if status := enqueue(handle.pointer, plan.pointer, pack):
                        check(library, status, "launch a convolution")
            except CudnnError as error:
                failure = UnsupportedError if error.unsupported else LaunchError
                raise failure(f"{self.name}: {error}") from error

        return execute
