"""Translates a problem into the operations of a cuDNN graph."""

import itertools
from enum import IntEnum
from typing import Any, NamedTuple

from convtune.backends.cuda.cudnn.binding import Attributes, Descriptor
from convtune.backends.cuda.cudnn.constants import Attr, Kind, Mode, Nan, Pointwise, Type
from convtune.core.dtypes import ALL_DTYPES, ITEMSIZE, compute_dtype, epilogue_dtype
from convtune.core.problem import FORWARD, NHWC, Problem, Shape, dense_strides
from convtune.core.strides import ALIGNMENT

# Increase this number when a recipe's graph changes, so that older stored plans are not loaded.
GRAPH_VERSION = 1


class Uid(IntEnum):
    """The ids of a graph's tensors. A launch pairs each id with an address."""

    FIRST = 1
    SECOND = 2
    RESULT = 3
    BIAS = 4
    Z = 5
    ALPHA = 6  # alpha and beta are on the host, and are read at the launch
    BETA = 7
    THREE = 8  # hardswish's constants, which are on the host too
    SIXTH = 9
    SCALES = 10  # an alpha for each channel
    ROUNDER = 11  # two numbers on the host that round an 8-bit result, and add its zero point
    ZERO_POINT = 12
    CORRECTIONS = 13  # of integer sums, for the zero point of x
    VIRTUAL = 14  # the first id for intermediate values


ON_HOST = (Uid.ALPHA, Uid.BETA, Uid.THREE, Uid.SIXTH, Uid.ROUNDER, Uid.ZERO_POINT)
_BY_CHANNEL = (Uid.BIAS, Uid.SCALES, Uid.CORRECTIONS)
# A pointwise node: its mode, its second operand if it has one, and the parameters of its function.
_Step = tuple[Pointwise, Attributes, Attributes]
_CLIP_AT_SIX: Attributes = {Attr.POINTWISE_RELU_UPPER_CLIP: (Type.DOUBLE, 6.0)}


_SMOOTH = {
    "sigmoid": Pointwise.SIGMOID_FWD,
    "tanh": Pointwise.TANH_FWD,
    "elu": Pointwise.ELU_FWD,
    "gelu": Pointwise.GELU_FWD,
    "silu": Pointwise.SWISH_FWD,
}
# For each pass: its operation, the word for the pass in its attributes' names, and cuDNN's names
# for the first operand, the second operand and the result.
_CONVOLUTIONS = {
    "forward": (Kind.OPERATION_CONVOLUTION_FORWARD, "FORWARD", "X W Y"),
    "backward_data": (Kind.OPERATION_CONVOLUTION_BACKWARD_DATA, "BWD_DATA", "DY W DX"),
    "backward_filter": (Kind.OPERATION_CONVOLUTION_BACKWARD_FILTER, "BWD_FILTER", "X DY DW"),
}


def has_pointwise_nodes(problem: Problem) -> bool:
    """Tell whether the epilogue needs more than the convolution's own alpha and beta."""
    epilogue = problem.epilogue
    return epilogue.bias or epilogue.scales or epilogue.activation is not None


def needs_runtime_fusion(problem: Problem) -> bool:
    """Tell whether only engines that are compiled at run time can fuse the epilogue."""
    if problem.result:
        return True
    if problem.pass_ != FORWARD:
        return has_pointwise_nodes(problem)
    return problem.epilogue.scales or problem.epilogue.activation not in (None, "relu")


class Recipe(NamedTuple):
    """Everything that determines a graph. Equal recipes share their plans and compiled kernels.

    Normally ``alpha`` and ``beta`` are built into the plan. With ``runtime_fusion`` the graph is
    for the engines that cuDNN compiles at run time, which read alpha and beta at each launch.
    """

    problem: Problem
    alpha: float = 1.0
    beta: float = 0.0
    runtime_fusion: bool = False
    filter_last: bool = False  # the filter is channels-last, whatever the problem's order

    @property
    def uids(self) -> list[Uid]:
        """The tensors whose addresses a launch must give."""
        epilogue, nodes = self.problem.epilogue, has_pointwise_nodes(self.problem)
        optional = {
            Uid.BIAS: epilogue.bias if self.runtime_fusion else nodes,
            Uid.SCALES: epilogue.scales,
            Uid.Z: (nodes or self.runtime_fusion) and epilogue.beta,
            Uid.ALPHA: self.runtime_fusion and epilogue.alpha,
            Uid.BETA: self.runtime_fusion and epilogue.beta,
            **dict.fromkeys((Uid.THREE, Uid.SIXTH), epilogue.activation == "hardswish"),
            **dict.fromkeys((Uid.ROUNDER, Uid.ZERO_POINT), _rounds(self.problem)),
            Uid.CORRECTIONS: self.problem.x_zero_point != 0,
        }
        return [Uid.FIRST, Uid.SECOND, Uid.RESULT, *(uid for uid in optional if optional[uid])]


def operations(library: Any, recipe: Recipe) -> list[Descriptor]:
    """Return the operations that compute a problem with its whole epilogue.

    In a graph with pointwise nodes, beta scales z. In a graph without, beta scales the previous
    contents of the result.
    """
    builder = _Builder(library, _lifted(recipe.problem), recipe.filter_last)
    if recipe.runtime_fusion:
        return builder.for_runtime_fusion()
    if has_pointwise_nodes(recipe.problem):
        return builder.for_precompiled_fusion(recipe.alpha, recipe.beta)
    return [builder.convolution(builder.tensor(Uid.RESULT), recipe.alpha, recipe.beta)]


def _rounds(problem: Problem) -> bool:
    return problem.result in ("int8", "uint8")


def _lifted(problem: Problem) -> Problem:
    """Add spatial axes of size 1, because cuDNN's engines need at least two spatial axes."""
    missing = max(0, 4 - len(problem.x))
    ones = (1,) * missing
    return problem._replace(
        x=problem.x[:2] + ones + problem.x[2:],
        w=problem.w[:2] + ones + problem.w[2:],
        padding=((0, 0),) * missing + problem.padding,
        stride=ones + problem.stride,
        dilation=ones + problem.dilation,
    )


class _Builder:
    def __init__(self, library: Any, problem: Problem, filter_last: bool) -> None:
        self.library = library
        self.problem = problem
        self.filter_last = filter_last
        # The dtypes of the sums, and of the values after them. An int32 result never meets a float.
        self.summed = compute_dtype(problem.dtype)
        self.real = "int32" if problem.result == "int32" else epilogue_dtype(problem.dtype)
        # The type must be right: cuDNN silently accepts scalars of the wrong type.
        self.scalar = Type.DOUBLE if problem.dtype == "float64" else Type.FLOAT
        self._virtual_uids = itertools.count(Uid.VIRTUAL)

    def tensor(self, uid: int, shape: Shape | None = None, dtype: str = "") -> Descriptor:
        """Describe a dense tensor, by default of the result's shape and of its uid's dtype."""
        problem = self.problem
        shape = shape or problem.shapes[2]
        virtual, by_value = uid >= Uid.VIRTUAL, uid in ON_HOST
        stored = (*problem.dtypes, problem.bias_dtype, problem.dtypes[2])
        dtype = dtype or (stored[uid - Uid.FIRST] if uid <= Uid.Z else self.real)
        aligned = not by_value and (problem.aligned or virtual or uid in _BY_CHANNEL)
        order = NHWC if self.filter_last and uid == Uid.SECOND else problem.order
        attributes: Attributes = {
            Attr.TENSOR_UNIQUE_ID: (Type.INT64, uid),
            Attr.TENSOR_DATA_TYPE: (Type.DATA_TYPE, ALL_DTYPES[dtype].cudnn),
            Attr.TENSOR_DIMENSIONS: (Type.INT64, shape),
            Attr.TENSOR_STRIDES: (Type.INT64, dense_strides(shape, order)),
            Attr.TENSOR_BYTE_ALIGNMENT: (Type.INT64, ALIGNMENT if aligned else ITEMSIZE[dtype]),
            Attr.TENSOR_IS_VIRTUAL: (Type.BOOLEAN, virtual),
            Attr.TENSOR_IS_BY_VALUE: (Type.BOOLEAN, by_value),
        }
        return Descriptor(self.library, Kind.TENSOR, attributes)

    def virtual(self, dtype: str = "") -> Descriptor:
        """Describe an intermediate value, which is never stored in memory."""
        return self.tensor(next(self._virtual_uids), None, dtype)

    def broadcast(self, uid: Uid, dtype: str = "") -> Descriptor:
        """Describe a tensor with a value for each channel, or a single scalar."""
        shape = self.problem.shapes[2]
        return self.tensor(
            uid, (1, shape[1] if uid in _BY_CHANNEL else 1) + (1,) * (len(shape) - 2), dtype
        )

    def geometry(self) -> Descriptor:
        problem = self.problem
        mode = Mode.CONVOLUTION if problem.flip else Mode.CROSS_CORRELATION
        attributes: Attributes = {
            Attr.CONVOLUTION_COMP_TYPE: (Type.DATA_TYPE, ALL_DTYPES[self.summed].cudnn),
            Attr.CONVOLUTION_CONV_MODE: (Type.CONVOLUTION_MODE, mode),
            Attr.CONVOLUTION_SPATIAL_DIMS: (Type.INT64, len(problem.stride)),
            Attr.CONVOLUTION_PRE_PADDINGS: (Type.INT64, [pair[0] for pair in problem.padding]),
            Attr.CONVOLUTION_POST_PADDINGS: (Type.INT64, [pair[1] for pair in problem.padding]),
            Attr.CONVOLUTION_DILATIONS: (Type.INT64, problem.dilation),
            Attr.CONVOLUTION_FILTER_STRIDES: (Type.INT64, problem.stride),
        }
        return Descriptor(self.library, Kind.CONVOLUTION, attributes)

    def convolution(self, result: Descriptor, alpha: float, beta: float) -> Descriptor:
        kind, stem, ends = _CONVOLUTIONS[self.problem.pass_]
        first, second, _ = self.problem.shapes
        tensors = self.tensor(Uid.FIRST, first), self.tensor(Uid.SECOND, second), result
        values = {
            "CONV_DESC": (Type.BACKEND_DESCRIPTOR, self.geometry()),
            "ALPHA": (self.scalar, alpha),
            "BETA": (self.scalar, beta),
        }
        for end, tensor in zip(ends.split(), tensors, strict=True):
            values[end] = (Type.BACKEND_DESCRIPTOR, tensor)
        attributes: Attributes = {
            Attr[f"OPERATION_CONVOLUTION_{stem}_{end}"]: value for end, value in values.items()
        }
        return Descriptor(self.library, kind, attributes)

    def pointwise(self, step: _Step, x: Descriptor, y: Descriptor, dtype: str = "") -> Descriptor:
        mode, b, parameters = step
        function: Attributes = {
            Attr.POINTWISE_MODE: (Type.POINTWISE_MODE, mode),
            Attr.POINTWISE_MATH_PREC: (Type.DATA_TYPE, ALL_DTYPES[dtype or self.real].cudnn),
            **parameters,
        }
        if mode == Pointwise.RELU_FWD:
            function[Attr.POINTWISE_NAN_PROPAGATION] = (Type.NAN_PROPOGATION, Nan.PROPAGATE_NAN)
        described = Descriptor(self.library, Kind.POINTWISE, function)
        attributes: Attributes = {
            Attr.OPERATION_POINTWISE_PW_DESCRIPTOR: (Type.BACKEND_DESCRIPTOR, described),
            Attr.OPERATION_POINTWISE_XDESC: (Type.BACKEND_DESCRIPTOR, x),
            Attr.OPERATION_POINTWISE_YDESC: (Type.BACKEND_DESCRIPTOR, y),
            **b,
        }
        return Descriptor(self.library, Kind.OPERATION_POINTWISE, attributes)

    def binary(
        self, mode: Pointwise, b: Descriptor, x_scale: float = 1.0, b_scale: float = 1.0
    ) -> _Step:
        operand: Attributes = {
            Attr.OPERATION_POINTWISE_BDESC: (Type.BACKEND_DESCRIPTOR, b),
            Attr.OPERATION_POINTWISE_ALPHA1: (self.scalar, x_scale),
            Attr.OPERATION_POINTWISE_ALPHA2: (self.scalar, b_scale),
        }
        return mode, operand, {}

    def for_precompiled_fusion(self, alpha: float, beta: float) -> list[Descriptor]:
        """Return the nodes: convolve, add z, add a bias, activate. The bias is always needed."""
        epilogue = self.problem.epilogue
        steps = [self.binary(Pointwise.ADD, self.broadcast(Uid.BIAS))]
        if epilogue.beta:
            # With z, the precompiled engines accept alpha only on this node.
            steps.insert(0, self.binary(Pointwise.ADD, self.tensor(Uid.Z), alpha, beta))
        if epilogue.activation:
            steps.append((Pointwise.RELU_FWD, {}, {}))
        return self._convolved(1.0 if epilogue.beta else alpha, steps, self.tensor(Uid.RESULT))

    def for_runtime_fusion(self) -> list[Descriptor]:
        """Return the nodes for compiled engines, which need separate nodes for alpha and beta."""
        epilogue, steps, side = self.problem.epilogue, [], []
        if epilogue.alpha or epilogue.scales:
            alpha = self.broadcast(Uid.SCALES if epilogue.scales else Uid.ALPHA)
            steps.append(self.binary(Pointwise.MUL, alpha))
        if epilogue.beta:
            scaled, beta = self.virtual(), self.binary(Pointwise.MUL, self.broadcast(Uid.BETA))
            side.append(self.pointwise(beta, self.tensor(Uid.Z), scaled))
            steps.append(self.binary(Pointwise.ADD, scaled))
        if epilogue.bias:
            steps.append(self.binary(Pointwise.ADD, self.broadcast(Uid.BIAS)))
        result, rounding = self.tensor(Uid.RESULT), self._rounding()
        if epilogue.activation != "hardswish":
            return side + self._convolved(1.0, steps + self._activation() + rounding, result)
        value = self.virtual("" if steps else self.summed)
        hardswish = self._chain(value, self._hardswish(value) + rounding, result)
        return side + self._convolved(1.0, steps, value) + hardswish

    def _rounding(self) -> list[_Step]:
        """Round to even and then add the zero point, as ONNX does. cuDNN has no mode that rounds.

        Adding 1.5 * 2**23 in float32 leaves no fraction. The second addend takes that away again.
        """
        addends = (Uid.ROUNDER, Uid.ZERO_POINT) * _rounds(self.problem)
        return [self.binary(Pointwise.ADD, self.broadcast(uid)) for uid in addends]

    def _activation(self) -> list[_Step]:
        epilogue = self.problem.epilogue
        if epilogue.activation in _SMOOTH:
            return [(_SMOOTH[epilogue.activation], {}, {})]
        rectifiers: dict[str, Attributes] = {
            "relu": {},
            "relu6": _CLIP_AT_SIX,
            "leaky_relu": {Attr.POINTWISE_RELU_LOWER_CLIP_SLOPE: (Type.DOUBLE, epilogue.slope)},
        }
        # Without this last node, cuDNN would give the graph to its precompiled engines.
        steps: list[_Step] = [(Pointwise.IDENTITY, {}, {})]
        if epilogue.activation is not None:
            steps.insert(0, (Pointwise.RELU_FWD, {}, rectifiers[epilogue.activation]))
        return steps

    def _hardswish(self, value: Descriptor) -> list[_Step]:
        """Return the steps of ``relu6(value + 3) / 6 * value``. cuDNN has no such mode."""
        return [
            self.binary(Pointwise.ADD, self.broadcast(Uid.THREE)),
            (Pointwise.RELU_FWD, {}, _CLIP_AT_SIX),
            self.binary(Pointwise.MUL, self.broadcast(Uid.SIXTH)),
            self.binary(Pointwise.MUL, value),
        ]

    def _convolved(self, alpha: float, steps: list[_Step], last: Descriptor) -> list[Descriptor]:
        """Return the convolution, any correction, and then the steps, which end in ``last``."""
        sums = self.virtual(self.summed) if steps else last
        chain = self._chain(sums, steps, last)
        if not self.problem.x_zero_point:
            return [self.convolution(sums, alpha, 0.0), *chain]
        raw = self.virtual("int32")
        step = self.binary(Pointwise.ADD, self.broadcast(Uid.CORRECTIONS, "int32"))
        return [self.convolution(raw, alpha, 0.0), self.pointwise(step, raw, sums, "int32"), *chain]

    def _chain(self, first: Descriptor, steps: list[_Step], last: Descriptor) -> list[Descriptor]:
        """Return a node for each step. Each step reads the previous step's result."""
        values = [first, *(self.virtual() for _ in steps[1:]), last]
        return list(map(self.pointwise, steps, values, values[1:]))
