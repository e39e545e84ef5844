"""A cuDNN plan, with the copies that its form needs around it, as one candidate."""

from typing import TYPE_CHECKING

from convtune.backends.base import Array, Operands
from convtune.backends.cuda import staging
from convtune.backends.cuda.candidate import GpuCandidate
from convtune.backends.cuda.cudnn.binding import CudnnError
from convtune.backends.cuda.cudnn.graph import has_pointwise_nodes
from convtune.backends.cuda.cudnn.planner import Built
from convtune.dtypes import numpy_dtype
from convtune.errors import LaunchError, UnsupportedError
from convtune.problem import ROLES, Problem

if TYPE_CHECKING:
    from convtune.backends.cuda.backend import CudaBackend


class CudnnCandidate(GpuCandidate):
    """It keeps the name, not the plan: plans belong to threads, and have alpha and beta in them."""

    def __init__(self, backend: "CudaBackend", problem: Problem, built: Built) -> None:
        super().__init__(backend, problem, built.form.fused)
        self.form, self.family = built.form, built.family
        self.name, self.notes, self.workspace = built.name, built.notes, built.workspace
        self._dtype = numpy_dtype(problem.dtype)
        self._staged, self._reserved = built.form.staged(problem), built.form.reserved(problem)
        self._nodes = built.form.fused and has_pointwise_nodes(problem)
        self._part = built.form.part(problem)

    def _convolve(self, operands: Operands, workspace: Array | None) -> None:
        if self.form.parts == 1 and not self._reserved:
            return self._launch(list(operands[:3]), operands, workspace)
        copies = staging.carve(workspace, self._staged, self.problem.dtype)
        for copy in copies[:2]:
            if copy is not None:
                self.backend.fill_bytes(copy, 0)
        for index in range(self.form.parts):
            self._run_part(index, self._share(operands, index), copies, workspace)

    def _share(self, operands: Operands, index: int) -> Operands:
        """Return one part of the batch. The filter belongs to every part."""
        roles, parts = ROLES[self.problem.pass_], self.form.parts
        first, second, result, z = (
            array if array is None or role == "w" else array.reshape(parts, -1)[index]
            for array, role in zip((*operands[:3], operands.z), (*roles, roles[2]), strict=True)
        )
        return operands._replace(first=first, second=second, result=result, z=z)

    def _run_part(
        self, index: int, part: Operands, copies: list[Array | None], workspace: Array | None
    ) -> None:
        backend, arrays = self.backend, list(part[:3])
        for position, copy in enumerate(copies[:2]):
            if copy is not None:
                interior = self._interior(copy, position)
                backend.copy(interior, arrays[position].reshape(interior.shape))
                arrays[position] = copy
        result, summed = copies[2], self.form.sums_parts(self.problem)
        if result is None or (summed and index == 0):
            return self._launch(arrays, part, workspace)
        self._launch([*arrays[:2], result], part, workspace)
        if summed:
            addition = Operands(result, None, part.result, z=part.result, beta=1.0)
            backend.epilogue(self.problem.bare, addition)
        else:
            interior = self._interior(result, 2)
            backend.copy(part.result.reshape(interior.shape), interior)

    def _interior(self, copy: Array, position: int) -> Array:
        """Return what is not padding in the copy of one of the pass's three tensors."""
        part = self._part
        shape = part.shapes[position]
        starts = (0,) * len(shape)
        if self.form.padded and ROLES[part.pass_][position] == "x":
            starts = (0, 0, *(before for before, _ in part.padding))
        axes = zip(part.in_memory(starts), part.in_memory(shape), strict=True)
        return copy[tuple(slice(start, start + size) for start, size in axes)]

    def _launch(self, arrays: list[Array], operands: Operands, workspace: Array | None) -> None:
        backend = self.backend
        if self._nodes:
            arrays.append(self._zero_bias() if operands.bias is None else operands.bias)
            arrays += [] if operands.z is None else [operands.z]
        built = backend.plans().get(self.problem, self.name, operands.alpha, operands.beta)
        if built.workspace > self.workspace:
            raise UnsupportedError(f"{self.name} needs more workspace with this alpha and beta")
        if backend.capturing():
            backend.keep(built)
        scratch = 0 if workspace is None else backend.pointer(workspace) + self._reserved
        try:
            built.plan.launch(backend.runtime.stream(), list(map(backend.pointer, arrays)), scratch)
        except CudnnError as error:
            failure = UnsupportedError if error.unsupported else LaunchError
            raise failure(f"{self.name}: {error}") from error

    def _zero_bias(self) -> Array:
        # Made for each call: one kept from another stream might not be written yet.
        return self.backend.zeros(self.problem.w[:1], self._dtype)
