"""Forms: the equivalent ways in which a problem can be given to cuDNN.

Each form makes other engines available, or needs less workspace. A candidate's name is its form's
prefix, such as ``fused:split2:``, followed by the engine and its knobs.
"""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from convtune.backends.cuda import staging
from convtune.backends.cuda.cudnn import space_to_depth, zero_points
from convtune.backends.cuda.cudnn.graph import (
    Recipe,
    Uid,
    has_pointwise_nodes,
    needs_runtime_fusion,
)
from convtune.core.dtypes import ITEMSIZE, compute_dtype
from convtune.core.problem import (
    BACKWARD_FILTER,
    NHWC,
    ROLES,
    Epilogue,
    Problem,
    Shape,
    same_in_both_orders,
)
from convtune.core.strides import ALIGNMENT

_PREFIX = re.compile(
    r"(?:(fused:)(runtime:)?(nhwc:)?)?(wlast:)?(padded:)?(s2d:)?"
    r"(?:channels(4|8|16):)?(?:split([1-9]\d{0,8}):)?",
    re.ASCII,
)
# Plans are made with these values until a call gives its own. The tuner's trials use them too.
_TYPICAL_ALPHA, _TYPICAL_BETA = 0.75, 0.5
_FLAG = (2,)  # elements that have room for four bytes
# cuDNN's precompiled fusion always adds a bias. A problem without one gets zeros that are kept.
MOST_ZEROS = 2**15


class Form(NamedTuple):
    """How a problem is changed before cuDNN sees it. ``Form()`` only leaves out the epilogue."""

    fused: bool = False  # cuDNN applies the whole epilogue, and not only alpha
    runtime: bool = False  # use a compiled engine, although precompiled engines could fuse
    nhwc: bool = False  # channels-first tensors are copied into channels-last order
    wlast: bool = False  # a frozen filter is channels-last, and the other tensors are not
    padded: bool = False  # x is copied with its padding, and cuDNN pads nothing
    s2d: bool = False  # space-to-depth: x and w are rearranged for a stride of 1
    channels: int = 1  # C and K are padded with zeros to a multiple of this; in 8 bits, only C
    parts: int = 1  # the batch runs in this many equal parts

    @property
    @functools.lru_cache(256)  # noqa: B019  (a form is a small value, and there are few)
    def prefix(self) -> str:
        flags = "".join(f"{name}:" for name in self._fields[:6] if getattr(self, name))
        channels = f"channels{self.channels}:" * (self.channels > 1)
        return flags + channels + f"split{self.parts}:" * (self.parts > 1)

    @functools.lru_cache(1024)  # noqa: B019
    def family(self, engine: int) -> str:
        return f"{self._replace(parts=1).prefix}{'split:' * (self.parts > 1)}eng{engine}"

    @classmethod
    def parse(cls, name: str) -> tuple["Form", str]:
        """Return the form that a name begins with, and the rest of the name."""
        match = _PREFIX.match(name)
        assert match is not None
        *flags, channels, parts = match.groups()
        return cls._make([*map(bool, flags), int(channels or 1), int(parts or 1)]), name[
            match.end() :
        ]

    def recipe(
        self, problem: Problem, alpha: float = _TYPICAL_ALPHA, beta: float = _TYPICAL_BETA
    ) -> Recipe:
        """Return the recipe of cuDNN's graph, for a call with this alpha and beta."""
        given = self.given(problem)
        if self.runtime or (self.fused and needs_runtime_fusion(given)):
            return Recipe(given, runtime_fusion=True)
        beta = 1.0 if problem.frozen else beta
        scalars = alpha if given.epilogue.alpha else 1.0, beta if given.epilogue.beta else 0.0
        return Recipe(given, *scalars, filter_last=self.wlast)

    def part(self, problem: Problem) -> Problem:
        """Return the problem for one part of the batch, in the caller's layout."""
        if self.parts == 1:
            return problem
        part = problem._replace(x=(problem.x[0] // self.parts, *problem.x[1:]))
        steps = (
            size for role, size in zip(ROLES[part.pass_], part.sizes, strict=True) if role != "w"
        )
        return part._replace(aligned=part.aligned and not any(s % ALIGNMENT for s in steps))

    def starts(self, problem: Problem) -> list[Shape]:
        """Return each part's bytes from the start of both operands and the result."""
        sizes = zip(ROLES[problem.pass_], self.part(problem).sizes, strict=True)
        steps = [0 if role == "w" else size for role, size in sizes]
        return [tuple(part * step for step in steps) for part in range(self.parts)]

    def given(self, problem: Problem) -> Problem:
        """Return the problem that cuDNN sees."""
        problem = self.part(problem)._replace(frozen=False)
        if problem.result:
            problem = _for_eight_bits(problem, self.fused)
        elif not self.fused:
            problem = problem._replace(epilogue=Epilogue(alpha=problem.epilogue.alpha))
        if self.padded:
            axes = zip(problem.x[2:], problem.padding, strict=True)
            x = (*problem.x[:2], *(size + sum(pair) for size, pair in axes))
            problem = problem._replace(x=x, padding=((0, 0),) * len(problem.padding))
        if self.s2d:
            problem = space_to_depth.rearranged(problem)
        if self.channels > 1:
            k, c = (count + -count % self.channels for count in problem.w[:2])
            k = problem.w[0] if problem.result else k
            x, w = (problem.x[0], c, *problem.x[2:]), (k, c, *problem.w[2:])
            problem = problem._replace(x=x, w=w)
        return problem._replace(order=NHWC) if self.nhwc else problem

    def order(self, problem: Problem, role: str) -> str:
        """Return the order in which cuDNN gets ``"x"``, ``"w"`` or ``"y"``."""
        return NHWC if self.nhwc or (self.wlast and role == "w") else problem.order

    def repairs(self, problem: Problem) -> bool:
        return self.s2d and space_to_depth.needs_repair(problem)

    def sums_parts(self, problem: Problem) -> bool:
        """Tell whether the parts' results must be added, as for the gradient of a filter."""
        return self.parts > 1 and problem.pass_ == BACKWARD_FILTER

    def staged(self, problem: Problem) -> list[Shape | None]:
        """Return the shapes of the staged copies of both operands, the result, z and an extra.

        The shapes are in memory order. A tensor that cuDNN uses in place has None, and so has a
        frozen filter, which is packed as cuDNN wants it. The extra is a flag, or the corrections.
        """
        given, part = self.given(problem), self.part(problem)
        changes = given.dtype != part.dtype, _flips(problem), self.requantizes(problem)
        shapes = [
            given.in_memory(shape)
            if shape != own or changed or (self.nhwc and not same_in_both_orders(own))
            else None
            for shape, own, changed in zip(given.shapes, part.shapes, changes, strict=True)
        ]
        extra: Shape | None = _FLAG if self.repairs(problem) else None
        if problem.frozen:
            shapes[1] = None
        elif zero_points.has_corrections(problem):
            extra = problem.w[:1]
        if self.sums_parts(problem):
            shapes[2] = problem.in_memory(problem.w)
        return [*shapes, shapes[2] if self.nhwc and problem.epilogue.beta else None, extra]

    def requantizes(self, problem: Problem) -> bool:
        """Tell whether cuDNN writes the sums of 8-bit operands, for our own kernel to finish."""
        if self.fused or not problem.result:
            return False
        is_bare = problem.result == compute_dtype(problem.dtype) and problem.epilogue.key == "none"
        return not is_bare or zero_points.has_corrections(problem)

    def corrections(self, problem: Problem) -> Callable[[Any, int], int]:
        """Return a function that finds the corrections, given the filter and cuDNN's workspace."""
        if not zero_points.has_corrections(problem):
            return lambda w, workspace: 0
        after_filter = zero_points.in_packed_filter(self.given(problem))
        *_, start, end = self.offsets(problem)
        return lambda w, workspace: w + after_filter if problem.frozen else workspace - end + start

    def packing(self, problem: Problem) -> tuple[Any, ...] | None:
        """Return the order and the padded shape of a packed filter, or None for the plain one.

        If corrections follow the filter, their zero point comes third.
        """
        given = self.given(problem)
        order = self.order(problem, "w")
        if zero_points.has_corrections(problem):
            return order, given.w, zero_points.signed(problem)
        reordered = order != problem.order and not same_in_both_orders(problem.w)
        return (order, given.w) if reordered or given.w != problem.w or _flips(problem) else None

    def offsets(self, problem: Problem) -> list[int]:
        dtypes = self.given(problem).dtypes
        extra = "int32" if problem.result else problem.dtype
        return staging.offsets(self.staged(problem), *dtypes, dtypes[2], extra)

    def reserved(self, problem: Problem) -> int:
        """Return the bytes that the staged copies take at the start of the workspace."""
        return self.offsets(problem)[-1]

    def objection(self, problem: Problem) -> str | None:
        """Return why this form does not apply to the problem, or None if it applies."""
        if self.channels > 1 and self.channels not in channel_multiples(problem):
            return "padding the channels gains this problem nothing"
        if zero_points.has_corrections(problem) and any(map(any, self.given(problem).padding)):
            return "cuDNN pads with zeros, and x has a zero point"
        if self.parts > 1 and problem.result and not self.part(problem).aligned:
            return "the parts of the batch would be misaligned"
        if self.s2d and not space_to_depth.applies(problem):
            return "space-to-depth is for strided layers with few channels, on tensor cores"
        if self.s2d and (self.padded or self.channels > 1 or self.parts > 1):
            return "space-to-depth does its own padding, and takes the whole batch"
        if self.wlast and (not reorders_filter(problem) or self.recipe(problem).runtime_fusion):
            return "a channels-last filter gains this problem nothing"
        if self.parts > 1 and (self.channels > 1 or problem.x[0] % self.parts):
            return f"this batch cannot be split into {self.parts} equal parts"
        if self.sums_parts(problem) and ITEMSIZE[problem.dtype] == 2:
            return "the parts of the batch would be summed in reduced precision"
        return self._objection_to_fusing(problem) if self.fused else None

    def _objection_to_fusing(self, problem: Problem) -> str | None:
        nodes = has_pointwise_nodes(problem)
        # Adding to the result would overwrite z, which a repair needs.
        fusible = nodes or problem.result or (problem.epilogue.beta and not self.repairs(problem))
        # The bias and z would have to be padded as the result is.
        resized = self.given(problem).shapes[2] != self.part(problem).shapes[2]
        if not fusible or resized or self.sums_parts(problem):
            return "cuDNN has nothing to fuse in this problem"
        if self.runtime and (not nodes or needs_runtime_fusion(problem)):
            return "runtime: is only for a bias or a ReLU"
        if self.nhwc and (problem.order == NHWC or not self.recipe(problem).runtime_fusion):
            return "channels-last copies open no engine for this problem"
        needs_zeros = Uid.BIAS in self.recipe(problem).uids and not problem.epilogue.bias
        if needs_zeros and problem.w[0] > MOST_ZEROS:
            return f"cuDNN fuses this only with a bias, or for up to {MOST_ZEROS} filters"
        return None


def _flips(problem: Problem) -> bool:
    """Tell whether a copy must flip the filter. The fast engines for 8 bits cannot."""
    return problem.flip and bool(problem.result)


def _for_eight_bits(problem: Problem, fused: bool) -> Problem:
    """Return what cuDNN sees. Zero points are given at the launch, so a plan serves all of them."""
    return problem._replace(
        dtype=problem.dtypes[1],
        flip=False,
        result=problem.result if fused else compute_dtype(problem.dtype),
        epilogue=problem.epilogue._replace(zero_point=0) if fused else Epilogue(),
        x_zero_point=int(fused and zero_points.has_corrections(problem)),
    )


def reorders_filter(problem: Problem) -> bool:
    """Tell whether tensor-core engines would copy a frozen filter to channels-last at each call."""
    on_tensor_cores = ITEMSIZE[problem.dtype] == 2 or problem.tf32
    channels_first = problem.order != NHWC and not same_in_both_orders(problem.w)
    return problem.frozen and on_tensor_cores and channels_first


def channel_multiples(problem: Problem) -> list[int]:
    """Return the multiples to which padding the channel counts would enable tensor cores."""
    if problem.result:
        wanted = [16] + [4] * (problem.w[1] < 4)
        return [multiple for multiple in wanted if problem.w[1] % multiple and problem.groups == 1]
    half = ITEMSIZE[problem.dtype] == 2
    if problem.groups > 1 or not (half or problem.tf32):
        return []
    # Some 16-bit engines are made for a network's first layer, with four channels.
    wanted = [8] * half + [4] * (not half or problem.w[1] < 4)
    return [multiple for multiple in wanted if any(count % multiple for count in problem.w[:2])]
