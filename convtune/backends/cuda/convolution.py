"""A cuDNN plan, with the padding and the epilogue around it, as one candidate."""

from math import prod
from typing import TYPE_CHECKING

from convtune.backends.base import Array, Candidate, Operands
from convtune.backends.cuda.cudnn.binding import CudnnError
from convtune.backends.cuda.cudnn.graph import has_pointwise_nodes
from convtune.backends.cuda.cudnn.planner import Built
from convtune.dtypes import numpy_dtype
from convtune.errors import LaunchError, UnsupportedError
from convtune.problem import BACKWARD_DATA, Problem, memory_axes

if TYPE_CHECKING:
    from convtune.backends.cuda.backend import CudaBackend


class CudnnCandidate(Candidate):
    """It keeps the name, not the plan: plans belong to threads, and have alpha and beta in them."""

    def __init__(self, backend: "CudaBackend", problem: Problem, built: Built) -> None:
        self.backend, self.problem, self.form = backend, problem, built.form
        self.name, self.notes, self.workspace = built.name, built.notes, built.workspace
        self.family = f"{built.form.prefix}eng{built.config.engine}"
        self._dtype = numpy_dtype(problem.dtype)
        self._reserved = built.form.reserved(problem)
        epilogue = problem.epilogue
        self._nodes = built.form.fused and has_pointwise_nodes(problem)
        self._accumulates = built.form.fused and not self._nodes
        self._own_epilogue = not built.form.fused and (
            has_pointwise_nodes(problem) or epilogue.beta
        )

    def run(self, operands: Operands, workspace: Array | None) -> None:
        backend = self.backend
        if operands.z is not None:
            operands = self._place_z(operands)
        first, second, result = operands[:3]
        if self.form.padded:
            padded, interior = self._padded(workspace)
            if self.problem.pass_ == BACKWARD_DATA:
                self._launch([first, second, padded], operands, workspace)
                backend.copy(result.reshape(interior.shape), interior)
            else:
                backend.fill_bytes(padded, 0)
                backend.copy(interior, first.reshape(interior.shape))
                self._launch([padded, second, result], operands, workspace)
        else:
            self._launch([first, second, result], operands, workspace)
        if self._own_epilogue:
            backend.epilogue(self.problem, operands._replace(first=result, alpha=1.0))

    def _place_z(self, operands: Operands) -> Operands:
        """A convolution's beta reads the result. Everything else wants z apart from it."""
        z, result = operands.z, operands.result
        assert z is not None
        if self._accumulates and z is not result:
            self.backend.copy(result.reshape(-1), z.reshape(-1))
        elif not self._accumulates and z is result:
            operands = operands._replace(z=self.backend.temporary(z.shape, self._dtype))
            self.backend.copy(operands.z, z)
        return operands

    def _padded(self, workspace: Array) -> tuple[Array, Array]:
        """Return the padded x or dx, in the workspace, and the part of it that is not padding."""
        problem = self.problem
        shape = problem.in_memory(self.form.given(problem).x)
        padded = workspace[: prod(shape) * self._dtype.itemsize].view(self._dtype).reshape(shape)
        starts = (0, 0, *(before for before, _ in problem.padding))
        axes = memory_axes(len(shape), problem.order)
        return padded, padded[tuple(slice(starts[a], starts[a] + problem.x[a]) for a in axes)]

    def _launch(self, arrays: list[Array], operands: Operands, workspace: Array | None) -> None:
        backend = self.backend
        if self._nodes:
            arrays.append(self._zero_bias() if operands.bias is None else operands.bias)
            arrays += [] if operands.z is None else [operands.z]
        built = backend.thread_plan(self.problem, self.name, operands.alpha, operands.beta)
        if built.workspace > self.workspace:
            raise UnsupportedError(f"{self.name} needs more workspace with this alpha and beta")
        backend.keep_if_capturing(built)
        scratch = 0 if workspace is None else backend.pointer(workspace) + self._reserved
        try:
            built.plan.launch(backend.runtime.stream(), list(map(backend.pointer, arrays)), scratch)
        except CudnnError as error:
            failure = UnsupportedError if error.unsupported else LaunchError
            raise failure(f"{self.name}: {error}") from error

    def _zero_bias(self) -> Array:
        # Made for each call: one kept from another stream might not be written yet.
        bias = self.backend.temporary(self.problem.w[:1], self._dtype)
        self.backend.fill_bytes(bias, 0)
        return bias
