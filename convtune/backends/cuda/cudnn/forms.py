"""The equivalent forms in which cuDNN can be given a problem, and their names."""

import re
from math import prod
from typing import NamedTuple

from convtune.arrays import ALIGNMENT
from convtune.backends.cuda import staging
from convtune.backends.cuda.cudnn.graph import has_pointwise_nodes
from convtune.dtypes import ITEMSIZE
from convtune.problem import BACKWARD_FILTER, FORWARD, Epilogue, Problem, Shape

_PREFIX = re.compile(r"(fused:)?(padded:)?(?:channels([48]):)?(?:split([1-9]\d{0,8}):)?", re.ASCII)


class Form(NamedTuple):
    fused: bool = False  # the whole epilogue; else only alpha, and a kernel of ours does the rest
    padded: bool = False  # the spatial axes are padded by hand
    channels: int = 1  # zeros bring both channel counts to a multiple of this
    parts: int = 1  # the batch runs in this many equal parts

    @property
    def prefix(self) -> str:
        channels = f"channels{self.channels}:" * (self.channels > 1)
        split = f"split{self.parts}:" * (self.parts > 1)
        return "fused:" * self.fused + "padded:" * self.padded + channels + split

    @classmethod
    def parse(cls, name: str) -> tuple["Form", str]:
        """Return the form that a name begins with, and the rest of the name."""
        match = _PREFIX.match(name)
        assert match is not None
        form = cls(bool(match[1]), bool(match[2]), int(match[3] or 1), int(match[4] or 1))
        return form, name[match.end() :]

    def part(self, problem: Problem) -> Problem:
        """Return one part of the batch, as it lies in the caller's arrays."""
        if self.parts == 1:
            return problem
        part = problem._replace(x=(problem.x[0] // self.parts, *problem.x[1:]))
        steps = (prod(shape) * ITEMSIZE[part.dtype] for shape in (part.x, part.y))
        return part._replace(aligned=part.aligned and not any(s % ALIGNMENT for s in steps))

    def given(self, problem: Problem) -> Problem:
        """Return the problem that cuDNN sees."""
        problem = self.part(problem)
        if not self.fused:
            problem = problem._replace(epilogue=Epilogue(alpha=problem.epilogue.alpha))
        if self.padded:
            axes = zip(problem.x[2:], problem.padding, strict=True)
            x = (*problem.x[:2], *(size + sum(pair) for size, pair in axes))
            problem = problem._replace(x=x, padding=((0, 0),) * len(problem.padding))
        if self.channels > 1:
            k, c = (count + -count % self.channels for count in problem.w[:2])
            x, w = (problem.x[0], c, *problem.x[2:]), (k, c, *problem.w[2:])
            problem = problem._replace(x=x, w=w)
        return problem

    def sums_parts(self, problem: Problem) -> bool:
        return self.parts > 1 and problem.pass_ == BACKWARD_FILTER

    def staged(self, problem: Problem) -> list[Shape | None]:
        """Return the shapes in memory of those of the pass's tensors that lie in the workspace."""
        pairs = zip(self.given(problem).shapes, self.part(problem).shapes, strict=True)
        shapes = [None if given == own else problem.in_memory(given) for given, own in pairs]
        if self.sums_parts(problem):
            shapes[2] = problem.in_memory(problem.w)
        return shapes

    def reserved(self, problem: Problem) -> int:
        """Return the bytes at the workspace's start that are ours, not cuDNN's."""
        return staging.room(self.staged(problem), problem.dtype)

    def objection(self, problem: Problem) -> str | None:
        """Return why the problem has no such form, if it has none."""
        if self.channels > 1 and self.channels not in channel_multiples(problem):
            return "padding the channels gains this problem nothing"
        if self.parts > 1 and (self.channels > 1 or problem.x[0] % self.parts):
            return f"this batch cannot be split into {self.parts} equal parts"
        if self.sums_parts(problem) and ITEMSIZE[problem.dtype] == 2:
            return "the parts of the batch would be summed in reduced precision"
        if self.fused:
            nodes = has_pointwise_nodes(problem)
            fusible = problem.pass_ == FORWARD if nodes else problem.epilogue.beta
            # The epilogue would be applied to a copy of the result.
            if not fusible or self.staged(problem)[2] is not None:
                return "cuDNN has nothing to fuse in this problem"
        return None


def channel_multiples(problem: Problem) -> list[int]:
    """Return the multiples that tensor cores want, and that the channel counts miss."""
    half = ITEMSIZE[problem.dtype] == 2
    if problem.groups > 1 or not (half or problem.tf32):
        return []
    # Some 16-bit engines are made for a network's first layer, with four channels.
    wanted = [8] * half + [4] * (not half or problem.w[1] < 4)
    return [multiple for multiple in wanted if any(count % multiple for count in problem.w[:2])]
