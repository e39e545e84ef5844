"""What all candidates on a GPU share: launching from addresses, and finishing the epilogue."""

from abc import abstractmethod
from functools import cached_property

from convtune.backends.base import Candidate, Launcher
from convtune.backends.cuda.cudnn.graph import has_pointwise_nodes
from convtune.backends.cuda.device import CudaDevice
from convtune.backends.device import Array, Operands
from convtune.core.problem import Problem


class GpuCandidate(Candidate):
    """A call of cuDNN, cuBLAS or cuFFT, followed if necessary by convtune's epilogue kernel.

    If ``fused``, the library applies the whole epilogue. Otherwise the library applies only an
    alpha that is one number. With 8-bit operands, the library's launcher does everything.
    """

    def __init__(self, device: CudaDevice, problem: Problem, fused: bool) -> None:
        self.device, self.problem, self.fused = device, problem, fused
        nodes = has_pointwise_nodes(problem)
        self._accumulates = fused and not (nodes or problem.result) and problem.epilogue.beta
        self._own_epilogue = not (fused or problem.result) and (nodes or problem.epilogue.beta)

    @abstractmethod
    def _library_launcher(self, captured: bool) -> Launcher:
        """Return the library's part of the work. ``captured`` asks for one that a graph records."""

    def launcher(self) -> Launcher:
        return self._launcher

    @cached_property
    def _launcher(self) -> Launcher:
        with self.device.active():
            return self._whole_launcher(captured=False)

    def run(self, operands: Operands, workspace: Array | None) -> None:
        device, (*arrays, alpha, beta) = self.device, operands
        if operands.z is operands.result and not self._accumulates:
            arrays[4] = device.dense_copy(operands.z)
        launch = self._whole_launcher(captured=True) if device.capturing() else self._launcher
        first, second, result, bias, z, scratch = map(device.pointer, (*arrays, workspace))
        alpha = alpha if operands.scales is None else device.pointer(alpha)
        launch(first, second, result, bias, z, alpha, beta, scratch, device.runtime.stream())

    def _whole_launcher(self, captured: bool) -> Launcher:
        convolve = self._library_launcher(captured)
        if self._accumulates:
            return self._after_copying_z(convolve)
        return self._with_epilogue(convolve) if self._own_epilogue else convolve

    def _after_copying_z(self, convolve: Launcher) -> Launcher:
        """cuDNN and cuBLAS add to what the result holds, so z must be there first."""
        copy = self.device.epilogue_kernel(self.problem.bare)

        def launch(
            first: int, second: int, result: int, bias: int, z: int,
            alpha: float, beta: float, workspace: int, stream: int,
        ) -> None:  # fmt: skip
            if z != result:
                copy(stream, result, z, 0, 0, 0, 1.0, 0.0)
            convolve(first, second, result, bias, z, alpha, beta, workspace, stream)

        return launch

    def _with_epilogue(self, convolve: Launcher) -> Launcher:
        finish, has_scales = self.device.epilogue_kernel(self.problem), self.problem.epilogue.scales

        def launch(
            first: int, second: int, result: int, bias: int, z: int,
            alpha: float, beta: float, workspace: int, stream: int,
        ) -> None:  # fmt: skip
            scales, alpha = (alpha, 1.0) if has_scales else (0, alpha)
            convolve(first, second, result, 0, 0, alpha, 0.0, workspace, stream)
            finish(stream, result, result, z, bias, scales, 1.0, beta)

        return launch
