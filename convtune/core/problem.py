"""One pass of one convolution, without arrays, and its canonical key."""

import functools
from itertools import starmap
from math import prod
from operator import attrgetter
from typing import NamedTuple

from convtune.core.dtypes import EIGHT_BITS, ITEMSIZE, compute_dtype
from convtune.errors import ArgumentError

FORWARD = "forward"
BACKWARD_DATA = "backward_data"
BACKWARD_FILTER = "backward_filter"
PASSES = (FORWARD, BACKWARD_DATA, BACKWARD_FILTER)
ACTIVATIONS = ("relu", "sigmoid", "tanh", "elu", "gelu", "silu", "relu6", "hardswish", "leaky_relu")
DEFAULT_SLOPE = 0.01
NCHW = "NCHW"
NHWC = "NHWC"

# Which tensors of the convolution each pass reads, and which it writes.
ROLES = {FORWARD: ("x", "w", "y"), BACKWARD_DATA: ("y", "w", "x"), BACKWARD_FILTER: ("x", "y", "w")}

Shape = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]

_SHAPES_OF = {pass_: attrgetter(*roles) for pass_, roles in ROLES.items()}
# A new problem is asked for its shapes and its key dozens of times on its way to an algorithm.
_recent = functools.lru_cache(64)


class Epilogue(NamedTuple):
    """What happens to the sum: ``activation(alpha * sum + beta * z + bias)``."""

    alpha: bool = False  # alpha is a number other than 1
    beta: bool = False  # beta is not 0
    bias: bool = False
    activation: str | None = None
    slope: float = DEFAULT_SLOPE  # leaky ReLU's. The key omits it: one search serves every slope
    scales: bool = False  # alpha is an array, with a value for each channel of the result
    zero_point: int = 0  # is added to an 8-bit integer result once rounded. The key omits it

    @property
    def slope_needs_input(self) -> bool:
        """Tell whether the activation's output is too little to find its slope."""
        loses_sign = self.activation == "leaky_relu" and self.slope < 0
        return loses_sign or self.activation in ("gelu", "silu", "hardswish")

    @property
    def key(self) -> str:
        steps = [name for name in ("alpha", "scales", "beta", "bias") if getattr(self, name)]
        return "+".join([*steps, self.activation] if self.activation else steps) or "none"


_PLAIN = Epilogue()


class Problem(NamedTuple):
    """Shapes are always in the axis order N, C, spatial; ``order`` is the order in memory."""

    pass_: str
    x: Shape
    w: Shape
    dtype: str  # of x, and unless that has 8 bits, of every other array too
    order: str
    padding: Padding
    stride: Shape
    dilation: Shape
    groups: int = 1
    flip: bool = False
    epilogue: Epilogue = Epilogue()
    tf32: bool = False
    aligned: bool = True  # every pointer is a multiple of 16 bytes
    # The filter is packed once, outside the timed run and the workspace, and beta is 0 or 1
    # (any number, with 8 bits). Backward-filter is never frozen.
    frozen: bool = False
    result: str | None = None  # with 8-bit operands, and only then: the dtype of the result and z
    # The key omits its value, and says only of an int8 x that it has one.
    x_zero_point: int = 0

    @property
    def dtypes(self) -> tuple[str, str, str]:
        """The dtypes of the pass's two operands and of its result."""
        dtype = self.dtype
        return dtype, "int8" if dtype == "uint8" else dtype, self.result or dtype

    @property
    def bias_dtype(self) -> str:
        return "float32" if self.result else self.dtype

    @property
    def is_integer(self) -> bool:
        return compute_dtype(self.dtype) == "int32"

    @property
    @_recent
    def y(self) -> Shape:
        axes = zip(self.x[2:], self.w[2:], self.padding, self.stride, self.dilation, strict=True)
        return (self.x[0], self.w[0], *starmap(output_size, axes))

    @property
    @_recent
    def shapes(self) -> tuple[Shape, Shape, Shape]:
        """The shapes of the pass's two operands and of its result."""
        return _SHAPES_OF[self.pass_](self)

    @property
    @_recent
    def sizes(self) -> tuple[int, ...]:
        """The bytes of the two operands and of the result."""
        pairs = zip(self.shapes, self.dtypes, strict=True)
        return tuple(prod(shape) * ITEMSIZE[dtype] for shape, dtype in pairs)

    @property
    def multiplications(self) -> int:
        return prod(self.y) * prod(self.w[1:])

    @property
    def empty(self) -> bool:
        return 0 in self.sizes

    @property
    def bare(self) -> "Problem":
        return self if self.epilogue == _PLAIN else self._replace(epilogue=_PLAIN)

    def with_simpler_forms(self) -> "list[Problem]":
        """Return this problem, and then those whose searches may stand in for its own."""
        thawed = self._replace(frozen=False) if self.frozen else self
        unscaled = self._replace(epilogue=self.epilogue._replace(scales=False))
        return list(dict.fromkeys([self, unscaled, self.bare, thawed, thawed.bare]))

    @_recent
    def resized(self, x: Shape) -> "Problem | None":
        """Return the canonical problem for another size of x, or None if that has no results."""
        problem = self._replace(x=x).canonical()
        return None if problem.empty else problem

    def in_memory(self, shape: Shape) -> Shape:
        """Return ``shape`` with its axes as they lie in memory."""
        return tuple(shape[axis] for axis in memory_axes(len(shape), self.order))

    @property
    def fields(self) -> dict[str, str]:
        return {
            "x": _joined(self.x),
            "w": _joined(self.w),
            "dtype": self.dtype,
            "order": self.order,
            "padding": ",".join(f"{before}:{after}" for before, after in self.padding),
            "stride": _joined(self.stride),
            "dilation": _joined(self.dilation),
            "groups": str(self.groups),
            "mode": "convolution" if self.flip else "cross_correlation",
            "epilogue": self.epilogue.key,
            "tf32": "yes" if self.tf32 else "no",
            "aligned": "yes" if self.aligned else "no",
            **({"frozen": "yes"} if self.frozen else {}),
            **({"result": self.result} if self.result else {}),
            **({"x_zero_point": "yes"} if self.x_zero_point and self.dtype == "int8" else {}),
        }

    @property
    @_recent
    def key(self) -> str:
        """Everything but the pass, as readable text. Caches store it, so it must not change."""
        return " ".join(f"{name}={value}" for name, value in self.fields.items())

    @property
    def brief(self) -> str:
        """The key without the fields that have their usual value."""
        ones, zeros = (1,) * len(self.stride), ((0, 0),) * len(self.stride)
        usual = Problem("", (), (), "float32", NCHW, zeros, ones, ones).fields
        return " ".join(f"{name}={v}" for name, v in self.fields.items() if v != usual.get(name))

    def __str__(self) -> str:
        return f"{self.pass_} {self.key}"

    def canonical(self) -> "Problem":
        """Return the one spelling of this problem: what cannot matter gets a fixed value."""
        kernel = self.w[2:]
        axes = self.x[2:], kernel, self.padding, self.stride, self.dilation
        order_matters = not all(map(same_in_both_orders, self.shapes))
        return self._replace(
            order=self.order if order_matters else NCHW,
            padding=tuple(map(_canonical_padding, *axes)),
            dilation=tuple(d if k > 1 else 1 for d, k in zip(self.dilation, kernel, strict=True)),
            flip=self.flip and prod(kernel) > 1,
            tf32=self.tf32 and self.dtype == "float32",
        )


def parse_problem(pass_: str, key: str) -> Problem:
    """Return the problem whose ``key`` this is."""
    try:
        fields = dict(item.split("=") for item in key.split(" "))
        steps = fields["epilogue"].split("+")
        pairs = [pair.split(":") for pair in fields["padding"].split(",") if pair]
        dtype = fields["dtype"]
        problem = Problem(
            pass_,
            _split(fields["x"]),
            _split(fields["w"]),
            dtype,
            fields["order"],
            tuple((int(before), int(after)) for before, after in pairs),
            _split(fields["stride"]),
            _split(fields["dilation"]),
            int(fields["groups"]),
            fields["mode"] == "convolution",
            Epilogue(
                "alpha" in steps,
                "beta" in steps,
                "bias" in steps,
                steps[-1] if steps[-1] in ACTIVATIONS else None,
                scales="scales" in steps,
            ),
            fields["tf32"] == "yes",
            fields["aligned"] == "yes",
            "frozen" in fields and pass_ != BACKWARD_FILTER,
            fields["result"] if dtype in EIGHT_BITS else None,
            typical_zero_point(dtype, "x_zero_point" in fields),
        )
        is_known = dtype != "int32" and problem.order in (NCHW, NHWC)
        if problem.key == key and is_known and min(problem.sizes) > 0:
            return problem
    except (KeyError, ValueError, IndexError, ZeroDivisionError):
        pass
    raise ArgumentError(f"{pass_!r} and {key!r} do not describe a convolution")


def typical_zero_point(dtype: str, has_one: bool) -> int:
    """Return a zero point of x to tune with. It is central, so it allows the longest sums."""
    return 127 if dtype == "uint8" else -int(has_one and dtype == "int8")


def span(kernel: int, dilation: int) -> int:
    """Return how many input cells lie between a filter's first and last tap, both included."""
    return dilation * (kernel - 1) + 1


def output_size(
    size: int, kernel: int, padding: tuple[int, int], stride: int, dilation: int
) -> int:
    return max(0, (size + sum(padding) - span(kernel, dilation)) // stride + 1)


def memory_axes(rank: int, order: str) -> Shape:
    """Return the axes N, C, spatial, as numbers, from the slowest in memory to the fastest."""
    return tuple(range(rank)) if order == NCHW else (0, *range(2, rank), 1)


@_recent
def dense_strides(shape: Shape, order: str) -> Shape:
    """Return the strides, in elements, of a dense tensor with axes N, C, spatial."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(memory_axes(len(shape), order)):
        strides[axis] = step
        step *= max(1, shape[axis])
    return tuple(strides)


def same_in_both_orders(shape: Shape) -> bool:
    return shape[1] == 1 or prod(shape[2:]) == 1


def _canonical_padding(
    size: int, kernel: int, padding: tuple[int, int], stride: int, dilation: int
) -> tuple[int, int]:
    """The padding after only sets the output's size. Equal padding has the most engines."""
    before, after = padding
    if before == after:
        return before, before
    outputs = output_size(size, kernel, padding, stride, dilation)
    if output_size(size, kernel, (before, before), stride, dilation) == outputs:
        return before, before
    return before, max(0, (outputs - 1) * stride + span(kernel, dilation) - size - before)


def _joined(values: Shape) -> str:
    return "x".join(map(str, values))


def _split(text: str) -> Shape:
    return tuple(int(value) for value in text.split("x") if value)
