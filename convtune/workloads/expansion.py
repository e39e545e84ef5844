"""The problems that a layer poses: exactly those that calling it from Python will."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from convtune.descriptors import ConvolutionDescriptor
from convtune.geometry import forward_problem, per_axis, transposed_shapes
from convtune.problem import BACKWARD_DATA, FORWARD, Epilogue, Problem
from convtune.workloads.layer import Layer

# A transposed layer runs forwards by the backward-data pass, and the other way round.
_TRANSPOSED = {FORWARD: BACKWARD_DATA, BACKWARD_DATA: FORWARD}


class Job(NamedTuple):
    name: str
    problem: Problem
    tf32: bool | None = None  # None where the workload does not say


def jobs_of(layer: Layer) -> Iterator[Job]:
    epilogue = Epilogue(beta=layer.residual, bias=layer.bias, activation=layer.activation)
    for batch, dtype, layout in itertools.product(layer.batch, layer.dtype, layer.layout):
        bare = _convolution(layer, batch, dtype)._replace(order=layout)
        for role in layer.passes:
            pass_ = _TRANSPOSED.get(role, role) if layer.transposed else role
            problem = bare._replace(pass_=pass_).canonical()
            if role == FORWARD and epilogue != Epilogue():
                yield Job(layer.name, problem._replace(epilogue=epilogue), layer.allow_tf32)
            yield Job(layer.name, problem, layer.allow_tf32)


def _convolution(layer: Layer, batch: int, dtype: str) -> Problem:
    conv = ConvolutionDescriptor(
        layer.padding, layer.stride, layer.dilation, layer.groups, layer.mode
    )
    x, channels = (batch, *layer.input), layer.input[0]
    kernel = per_axis(layer.kernel, "kernel", len(layer.input) - 1)
    if not layer.transposed:
        return forward_problem(x, (layer.filters, channels // layer.groups, *kernel), conv, dtype)
    w = (channels, layer.filters // layer.groups, *kernel)
    return forward_problem(transposed_shapes(x, w, conv, layer.output_padding)[0], w, conv, dtype)


def distinct(jobs: Iterable[Job]) -> list[Job]:
    """Keep the first of the jobs that pose one problem."""
    found: dict[tuple[Problem, bool | None], Job] = {}
    for job in jobs:
        found.setdefault((job.problem, job.tf32), job)
    return list(found.values())


def on_device(jobs: Iterable[Job], has_tf32: bool, allow_tf32: bool | None) -> list[Job]:
    """Settle TF32. Where nothing says whether it is allowed, both problems are wanted."""
    settled = []
    for job in jobs:
        said = allow_tf32 if job.tf32 is None else job.tf32
        for tf32 in (False, True) if said is None else (said,):
            settled.append(Job(job.name, job.problem._replace(tf32=tf32 and has_tf32).canonical()))
    return distinct(settled)
