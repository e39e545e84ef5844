"""A 1x1 convolution as one product of matrices, by cuBLAS."""

from functools import cached_property, partial
from math import prod
from typing import Any

from convtune.backends.base import Launcher
from convtune.backends.cuda import copies, staging
from convtune.backends.cuda.candidate import GpuCandidate
from convtune.backends.cuda.copies import Copy, Dense
from convtune.backends.cuda.cublas.algebra import CudaAlgebra
from convtune.backends.cuda.cublas.binding import LARGEST_SIZE
from convtune.backends.cuda.cublas.gemm import Product, plan_product
from convtune.backends.cuda.cublas.stacks import Layout
from convtune.backends.cuda.cudnn.graph import has_pointwise_nodes
from convtune.core.dtypes import ITEMSIZE, numpy_dtype
from convtune.core.problem import (
    BACKWARD_DATA,
    BACKWARD_FILTER,
    NCHW,
    NHWC,
    Problem,
    Shape,
    dense_strides,
)
from convtune.errors import DeviceError, LaunchError, UnsupportedError

GEMM = "gemm"


class GemmCandidate(GpuCandidate):
    """Treats x and y as stacks of matrices with a row for each channel.

    A strided x is first gathered in the workspace. For backward-filter on a channels-first batch,
    both x and y are gathered so that one product covers all images: a product for each image would
    round the sum after each image.
    """

    name = family = GEMM

    def __init__(self, algebra: CudaAlgebra, problem: Problem) -> None:
        if reason := _objection(algebra, problem):
            raise UnsupportedError(reason)
        (batch, channels, *sizes), (_, filters, *outputs) = problem.x, problem.y
        self._channels_last = problem.order == NHWC or prod(sizes) == 1
        self._joined = problem.pass_ == BACKWARD_FILTER and batch > 1 and not self._channels_last
        self._staged: list[Shape | None] = [None, None]
        if self._joined:
            self._staged = [(count, batch, *outputs) for count in (channels, filters)]
        elif sizes != outputs:
            self._staged[0] = problem.in_memory((batch, channels, *outputs))
        self._scatters = problem.pass_ == BACKWARD_DATA and self._staged[0] is not None
        fused = problem.epilogue.beta and not (self._scatters or has_pointwise_nodes(problem))
        super().__init__(algebra.device, problem, fused)
        self._cublas = algebra.cublas
        _, self._y_at, self.workspace = staging.offsets(self._staged, problem.dtype)
        self.notes = ("tensor_core",) * (problem.tf32 or ITEMSIZE[problem.dtype] == 2)

    def _library_launcher(self, captured: bool) -> Launcher:
        multiply = partial(self._multiply, captured)
        if not self.workspace:
            return multiply
        return self._scattering(multiply) if self._scatters else self._gathering(multiply)

    def _gathering(self, multiply: Launcher) -> Launcher:
        problem, y_at = self.problem, self._y_at
        copy_x = self._gather(problem.x, problem.stride)
        copy_y = self._gather(problem.y, ()) if self._joined else None

        def launch(x: int, second: int, *rest: Any) -> None:
            workspace, stream = rest[-2:]
            copy_x(stream, workspace, x, 0)
            if copy_y:
                copy_y(stream, workspace + y_at, second, 0)
                second = workspace + y_at
            multiply(workspace, second, *rest)

        return launch

    def _scattering(self, multiply: Launcher) -> Launcher:
        problem = self.problem
        dx = Dense.of(problem.x, problem.order)
        axes = copies.spread(dx, self._gathered(problem.x), problem.stride)
        scatter = copies.bind(self.device, problem.dtype, axes, problem.aligned)

        def launch(dy: int, w: int, result: int, *rest: Any) -> None:
            workspace, stream = rest[-2:]
            multiply(dy, w, workspace, *rest)
            scatter(stream, result, workspace, 0)

        return launch

    def _gather(self, shape: Shape, stride: Shape) -> Copy:
        source = Dense.of(shape, self.problem.order)
        axes = copies.window(self._gathered(shape), source, stride=stride)
        return copies.bind(self.device, self.problem.dtype, axes)

    def _gathered(self, shape: Shape) -> Dense:
        """Return the workspace's copy of x or y, which has only the cells that are used."""
        batch, channels, outputs = *shape[:2], self.problem.y[2:]
        if not self._joined:
            return Dense.of((batch, channels, *outputs), self.problem.order)
        by_channel, by_image, *cells = dense_strides((channels, batch, *outputs), NCHW)
        return Dense((batch, channels, *outputs), (by_image, by_channel, *cells))

    def _multiply(self, captured: bool, *call: Any) -> None:
        """Enqueue the product. The arguments after ``captured`` are a launcher's."""
        first, second, result, _, _, alpha, beta, _, stream = call
        starts, stream = (second, first, result), None if captured else stream
        try:
            self._product.run(self.device, self._cublas, starts, alpha, beta, stream)
        except DeviceError as error:
            # cuBLAS cannot start on a thread during a capture, so let a cuDNN candidate run.
            failure = UnsupportedError if self.device.capturing() else LaunchError
            raise failure(f"{self.name}: {error}") from error

    @cached_property
    def _product(self) -> Product:
        """The product for cuBLAS. In every pass the second operand is the left factor."""
        problem, (filters, channels) = self.problem, self.problem.w[:2]
        x, y = self._stack(channels), self._stack(filters)
        w = Layout.dense((1, filters, channels), x.itemsize)
        factors = {BACKWARD_DATA: (w.transposed(), y, x), BACKWARD_FILTER: (y, x.transposed(), w)}
        a, b, c = factors.get(problem.pass_, (w, x, y))
        product = plan_product(a, b, c, numpy_dtype(problem.dtype), problem.tf32)
        assert product is not None  # dense stacks need no copy
        return product

    def _stack(self, channels: int) -> Layout:
        (batch, _, *outputs), itemsize = self.problem.y, ITEMSIZE[self.problem.dtype]
        if self._channels_last:
            return Layout.dense((1, batch * prod(outputs), channels), itemsize).transposed()
        count = 1 if self._joined else batch
        return Layout.dense((count, channels, batch * prod(outputs) // count), itemsize)


def _objection(algebra: CudaAlgebra, problem: Problem) -> str | None:
    if problem.result:
        return "it takes no 8-bit operands"
    if prod(problem.w[2:]) > 1 or problem.groups > 1 or any(map(any, problem.padding)):
        return "it takes only 1x1 filters, without padding or groups"
    if max(prod(problem.y) // problem.w[0], *problem.w[:2]) > LARGEST_SIZE:
        return "the matrices are too large for cuBLAS"
    if problem.dtype == "bfloat16" and algebra.device.properties.capability < 80:
        return "this GPU has no bfloat16"
    return None if algebra.has_cublas else "it needs nvmath-python"
