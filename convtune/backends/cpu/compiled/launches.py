"""Launches: calls of compiled kernels whose addresses are fixed, and running a list of them.

A convolution's launch comes from its candidate's ``binder``. The others are made here.
"""

from itertools import groupby
from typing import Any, NamedTuple

from convtune.backends.base import Launch
from convtune.backends.cpu.compiled import library
from convtune.backends.cpu.threads import openmp

MOST_PIECES = 32  # of a layer
COPY_AXES = 8  # at most


class Operand(NamedTuple):
    data: int = 0
    sample_step: int = 0
    row_step: int = 0
    channel_step: int = 0


class Piece(NamedTuple):
    x: Operand
    first: int
    channels: int


class Sampling(NamedTuple):
    input: int = 1
    output: int = 1
    kernel: int = 0
    stride: int = 1
    dilation: int = 1
    padding: int = 0
    counts_padding: bool = False
    scale: float = 1.0
    offset: float = 0.0
    border: str = "constant"


class Coding(NamedTuple):
    """An element of an 8-bit kernel's array stands for ``(element - zero_point) * scale``."""

    dtype: str = "float32"
    scale: float = 1.0
    zero_point: int = 0
    low: int = 0  # a result saturates at these
    high: int = 0


class Kernel(NamedTuple):
    """A call of a kernel between convolutions. csrc/layers/layer.h explains the fields."""

    routine: str
    samples: int
    positions: int
    channels: int
    y: int
    pitch: int
    x: int = 0
    z: int = 0
    gain: int = 0
    shift: int = 0
    activation: str | None = None
    slope: float = 0.0
    epsilon: float = 0.0
    correction: float = 0.0
    groups: int = 1
    pieces: tuple[Piece, ...] = ()
    terms: tuple[Operand, ...] = ()
    rounds_product: bool = False
    axes: tuple[Sampling, ...] = ()
    codings: tuple[Coding, ...] = ()
    sizes: tuple[int, ...] = ()
    steps: tuple[int, ...] = ()
    statistics: tuple[int, ...] = ()
    momentum: float = 0.0
    indices: int = 0
    mask: int = 0

    def bound(self, dtype: str, threads: int) -> Launch:
        build = library.load("int8" if self.codings else dtype)
        assert build and build.layer
        return build.layer(self, threads)


def has_layers(dtype: str) -> bool:
    """Tell whether there are kernels between convolutions. In 16 bits, only group norm has one."""
    build = library.load(dtype)
    return build is not None and build.layer is not None


def run(calls: list[Any], workspace: int) -> None:
    """Run the calls of some launches in turn. Consecutive compiled ones share a team of threads."""
    for is_python, some in groupby(calls, callable):
        if not is_python:
            openmp.where_safe(library.extension.run, list(some), workspace)
        else:
            for call in some:
                call(workspace)
