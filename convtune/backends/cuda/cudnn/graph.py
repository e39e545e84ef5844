"""A problem as the operations of a cuDNN graph."""

from enum import IntEnum
from typing import Any

from convtune.arrays import ALIGNMENT
from convtune.backends.cuda.cudnn.binding import Attributes, Descriptor
from convtune.backends.cuda.cudnn.constants import Attr, Data, Kind, Mode, Nan, Pointwise, Type
from convtune.dtypes import ITEMSIZE, compute_dtype
from convtune.problem import (
    BACKWARD_DATA,
    BACKWARD_FILTER,
    FORWARD,
    ROLES,
    Problem,
    Shape,
    dense_strides,
)


class Uid(IntEnum):
    """The ids by which a launch gives each tensor its pointer."""

    FIRST = 1
    SECOND = 2
    RESULT = 3
    BIAS = 4
    Z = 5
    VIRTUAL = 6  # and upwards


_DATA = {
    "float16": Data.HALF,
    "bfloat16": Data.BFLOAT16,
    "float32": Data.FLOAT,
    "float64": Data.DOUBLE,
}
_ACTIVATIONS = {
    "relu": Pointwise.RELU_FWD,
    "sigmoid": Pointwise.SIGMOID_FWD,
    "tanh": Pointwise.TANH_FWD,
    "elu": Pointwise.ELU_FWD,
    "gelu": Pointwise.GELU_FWD,
    "silu": Pointwise.SWISH_FWD,
}
# For each pass: its operation, the stem of its attributes' names, and their ends for x, w and y.
_CONVOLUTIONS = {
    FORWARD: (Kind.OPERATION_CONVOLUTION_FORWARD, "FORWARD", ("X", "W", "Y")),
    BACKWARD_DATA: (Kind.OPERATION_CONVOLUTION_BACKWARD_DATA, "BWD_DATA", ("DX", "W", "DY")),
    BACKWARD_FILTER: (Kind.OPERATION_CONVOLUTION_BACKWARD_FILTER, "BWD_FILTER", ("X", "DW", "DY")),
}


def has_pointwise_nodes(problem: Problem) -> bool:
    """Tell whether the epilogue needs more than the convolution's own alpha and beta."""
    return problem.epilogue.bias or problem.epilogue.activation is not None


def operations(library: Any, problem: Problem, alpha: float, beta: float) -> list[Descriptor]:
    """Return the operations that compute ``problem`` with its whole epilogue.

    Without pointwise nodes, beta scales what the result holds. With them it scales z, and the
    graph always reads a bias, since cuDNN's fused engines exist only with one.
    """
    builder = _Builder(library, _lifted(problem))
    if not has_pointwise_nodes(problem):
        return [builder.convolution(builder.tensor(Uid.RESULT), alpha, beta)]
    return builder.fused(alpha, beta)


def _lifted(problem: Problem) -> Problem:
    """cuDNN's engines want at least two spatial axes."""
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
    def __init__(self, library: Any, problem: Problem) -> None:
        self.library = library
        self.problem = problem
        self.compute = _DATA[compute_dtype(problem.dtype)]
        # cuDNN accepts scalars of the other type without a word.
        self.scalar = Type.DOUBLE if problem.dtype == "float64" else Type.FLOAT

    def tensor(self, uid: int, shape: Shape | None = None) -> Descriptor:
        """Describe a dense tensor, by default of the result's shape."""
        problem = self.problem
        shape = shape or problem.shapes[2]
        virtual = uid >= Uid.VIRTUAL
        aligned = problem.aligned or virtual or uid == Uid.BIAS
        alignment = ALIGNMENT if aligned else ITEMSIZE[problem.dtype]
        data = self.compute if virtual else _DATA[problem.dtype]
        attributes: Attributes = {
            Attr.TENSOR_UNIQUE_ID: (Type.INT64, uid),
            Attr.TENSOR_DATA_TYPE: (Type.DATA_TYPE, data),
            Attr.TENSOR_DIMENSIONS: (Type.INT64, shape),
            Attr.TENSOR_STRIDES: (Type.INT64, dense_strides(shape, problem.order)),
            Attr.TENSOR_BYTE_ALIGNMENT: (Type.INT64, alignment),
            Attr.TENSOR_IS_VIRTUAL: (Type.BOOLEAN, virtual),
        }
        return Descriptor(self.library, Kind.TENSOR, attributes)

    def geometry(self) -> Descriptor:
        problem = self.problem
        mode = Mode.CONVOLUTION if problem.flip else Mode.CROSS_CORRELATION
        attributes: Attributes = {
            Attr.CONVOLUTION_COMP_TYPE: (Type.DATA_TYPE, self.compute),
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
        by_role = dict(zip(ROLES[self.problem.pass_], tensors, strict=True))
        values = {
            "CONV_DESC": (Type.BACKEND_DESCRIPTOR, self.geometry()),
            "ALPHA": (self.scalar, alpha),
            "BETA": (self.scalar, beta),
        }
        for role, end in zip("xwy", ends, strict=True):
            values[end] = (Type.BACKEND_DESCRIPTOR, by_role[role])
        attributes: Attributes = {
            Attr[f"OPERATION_CONVOLUTION_{stem}_{end}"]: value for end, value in values.items()
        }
        return Descriptor(self.library, kind, attributes)

    def pointwise(self, mode: Pointwise, x: Descriptor, y: Descriptor, b: Attributes) -> Descriptor:
        function: Attributes = {
            Attr.POINTWISE_MODE: (Type.POINTWISE_MODE, mode),
            Attr.POINTWISE_MATH_PREC: (Type.DATA_TYPE, self.compute),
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

    def addend(self, b: Descriptor, x_scale: float = 1.0, b_scale: float = 1.0) -> Attributes:
        return {
            Attr.OPERATION_POINTWISE_BDESC: (Type.BACKEND_DESCRIPTOR, b),
            Attr.OPERATION_POINTWISE_ALPHA1: (self.scalar, x_scale),
            Attr.OPERATION_POINTWISE_ALPHA2: (self.scalar, b_scale),
        }

    def fused(self, alpha: float, beta: float) -> list[Descriptor]:
        """Return convolution, add z, add bias, activation: the order that cuDNN recognizes."""
        epilogue, shape = self.problem.epilogue, self.problem.shapes[2]
        bias = self.tensor(Uid.BIAS, (1, shape[1]) + (1,) * (len(shape) - 2))
        steps = [(Pointwise.ADD, self.addend(bias))]
        if epilogue.beta:
            # The fused engines take alpha here, and refuse it on the convolution.
            steps.insert(0, (Pointwise.ADD, self.addend(self.tensor(Uid.Z), alpha, beta)))
        if epilogue.activation:
            steps.append((_ACTIVATIONS[epilogue.activation], {}))
        values = [self.tensor(Uid.VIRTUAL + index) for index in range(len(steps))]
        values.append(self.tensor(Uid.RESULT))
        nodes = [self.convolution(values[0], 1.0 if epilogue.beta else alpha, 0.0)]
        for index, (mode, addend) in enumerate(steps):
            nodes.append(self.pointwise(mode, values[index], values[index + 1], addend))
        return nodes
