"""Expanding layers into problems: exactly those that calling the layers from Python will pose."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from convtune.cache.collection import Collection
from convtune.conv.complex import real_problem
from convtune.core.dtypes import EIGHT_BITS, PARTS
from convtune.core.geometry import forward_problem, per_axis, transposed_shapes
from convtune.core.problem import BACKWARD_DATA, FORWARD, Epilogue, Problem, typical_zero_point
from convtune.core.quantization import check_eight_bits, forward_only
from convtune.descriptors import ConvolutionDescriptor
from convtune.errors import ArgumentError, ArgumentTypeError
from convtune.workloads.layer import LayerSpec, make_layer
from convtune.workloads.spelling import LARGEST_SIZE
from convtune.workloads.text import Fields

MOST_PROBLEMS = 100_000
# A transposed layer's forward pass is a convolution's backward-data pass, and vice versa.
_TRANSPOSED = {FORWARD: BACKWARD_DATA, BACKWARD_DATA: FORWARD}


class Job(NamedTuple):
    """A problem, with the name of the layer that poses it."""

    name: str
    problem: Problem
    tf32: bool | None = None  # whether TF32 is allowed; None where the workload does not say


def jobs_of(layer: LayerSpec) -> Iterator[Job]:
    """Yield a job for each batch size, dtype, layout and pass, with and without the epilogue.

    A frozen layer poses only its forward pass, with the epilogue. 8 bits have no backward pass.
    """
    epilogue = Epilogue(beta=layer.residual, bias=layer.bias, activation=layer.activation)
    if layer.activation == "leaky_relu":  # the defaults may give a slope to every layer
        epilogue = epilogue._replace(slope=layer.negative_slope)
    for batch, dtype, layout in itertools.product(layer.batch, layer.dtype, layer.layout):
        bare = _convolution(layer, batch, PARTS.get(dtype, dtype))._replace(order=layout)
        alpha, passes = layer.alpha, layer.passes
        if dtype in EIGHT_BITS:
            if FORWARD not in passes:
                raise ArgumentError(forward_only(dtype))
            zero_point, passes = typical_zero_point(dtype, layer.x_zero_point), (FORWARD,)
            bare = bare._replace(result=layer.result or dtype, x_zero_point=zero_point)
            alpha = alpha or ("none" if layer.result == "int32" else "per_filter")
        scaled = epilogue._replace(alpha=alpha == "number", scales=alpha == "per_filter")
        for role in passes:
            pass_ = _TRANSPOSED.get(role, role) if layer.transposed else role
            problem = _as_tuned(bare._replace(pass_=pass_), dtype)
            fused = problem._replace(epilogue=scaled, frozen=layer.frozen)
            if role == FORWARD and fused != problem:
                yield Job(layer.name, addressable(fused), layer.allow_tf32)
            if not layer.frozen:
                yield Job(layer.name, problem, layer.allow_tf32)


def _as_tuned(problem: Problem, dtype: str) -> Problem:
    """Return the problem that the tuner sees in ``dtype``: a complex one runs as a real one."""
    problem = problem._replace(dtype=PARTS.get(dtype, dtype)).canonical()
    return addressable(real_problem(problem) if dtype in PARTS else problem)


def addressable(problem: Problem) -> Problem:
    """Refuse sizes that would wrap around in a library's 64-bit integers, or in int32 sums."""
    try:
        if problem.result:
            check_eight_bits(problem)
    except ArgumentTypeError as error:  # in a file, a dtype is a value like any other
        raise ArgumentError(str(error)) from None
    if max(problem.x + problem.w) >= LARGEST_SIZE or max(problem.sizes) >= 2**63:
        raise ArgumentError(f"{problem.brief} is too large for any device")
    return problem


def _convolution(layer: LayerSpec, batch: int, dtype: str) -> Problem:
    conv = ConvolutionDescriptor(
        layer.padding, layer.stride, layer.dilation, layer.groups, layer.mode
    )
    x, channels = (batch, *layer.input), layer.input[0]
    kernel = per_axis(layer.kernel, "kernel", len(layer.input) - 1)
    if not layer.transposed:
        return forward_problem(x, (layer.filters, channels // layer.groups, *kernel), conv, dtype)
    w = (channels, layer.filters // layer.groups, *kernel)
    return forward_problem(transposed_shapes(x, w, conv, layer.output_padding)[0], w, conv, dtype)


class Collector:
    """Gathers the jobs of all sources, applies the overrides, and limits the number of jobs."""

    def __init__(self, overrides: Mapping[str, Any], dims: dict[str, tuple[int, ...]]) -> None:
        self.overrides, self.dims = overrides, dims
        self.symbols: set[str] = set()  # the names that dims may have, as the models declare them
        self.unresolved: list[tuple[str, str]] = []
        self.entries = Collection()
        self.jobs: dict[tuple[Problem, bool | None], Job] = {}
        self._layers: set[LayerSpec] = set()
        self._seen = 0

    def add_layers(self, layers: Iterable[Fields]) -> None:
        for place, values in layers:
            try:
                layer = make_layer({**values, **self.overrides})
                if (unnamed := layer._replace(name="")) not in self._layers:
                    self._layers.add(unnamed)
                    self.add(jobs_of(layer))
            except ArgumentError as error:
                raise ArgumentError(f"{place}: {error}") from None

    def add_problems(self, jobs: Iterable[Job], source: str = "the workload") -> None:
        """Add recorded problems, changed only by the overrides."""
        for job in jobs:
            self.add(_overridden(job, self.overrides), source)

    def add(self, jobs: Iterable[Job], source: str = "this") -> None:
        for job in jobs:
            self.jobs.setdefault((job.problem, job.tf32), job)
            self._seen += 1
            # Repeats cost time too, so there is a limit on them as well.
            if len(self.jobs) > MOST_PROBLEMS or self._seen > 10 * MOST_PROBLEMS:
                raise ArgumentError(
                    f"{source} makes more than {MOST_PROBLEMS:,} problems in all; "
                    "split the workload, or give fewer batch sizes"
                )


def _overridden(job: Job, overrides: Mapping[str, Any]) -> Iterator[Job]:
    problem = job.problem
    if problem.pass_ not in overrides.get("passes", [problem.pass_]):
        return
    own = {"batch": problem.x[0], "dtype": problem.dtype, "layout": problem.order}
    for batch, dtype, order in itertools.product(*(overrides.get(k, [v]) for k, v in own.items())):
        changed = problem._replace(x=(batch, *problem.x[1:]), order=order)
        if dtype in EIGHT_BITS and problem.pass_ != FORWARD:
            continue
        if dtype != problem.dtype and (problem.result or dtype in EIGHT_BITS):
            changed = _requantized(changed, dtype)
        yield Job(job.name, _as_tuned(changed, dtype), overrides.get("allow_tf32", job.tf32))


def _requantized(problem: Problem, dtype: str) -> Problem:
    """Give a problem what a layer of ``dtype`` has by default: in 8 bits, per-filter scales."""
    is_narrow = dtype in EIGHT_BITS
    return problem._replace(
        result=dtype if is_narrow else None,
        x_zero_point=typical_zero_point(dtype, False),
        epilogue=problem.epilogue._replace(alpha=False, scales=is_narrow),
        aligned=problem.aligned or is_narrow,
    )


def distinct(jobs: Iterable[Job]) -> list[Job]:
    """Keep only the first job of each problem."""
    found: dict[tuple[Problem, bool | None], Job] = {}
    for job in jobs:
        found.setdefault((job.problem, job.tf32), job)
    return list(found.values())


def on_device(jobs: Iterable[Job], has_tf32: bool, allow_tf32: bool | None) -> list[Job]:
    """Decide each job's use of TF32. If nothing says whether it is allowed, keep both forms."""
    settled = []
    for job in jobs:
        said = allow_tf32 if job.tf32 is None else job.tf32
        for tf32 in (False, True) if said is None else (said,):
            settled.append(Job(job.name, job.problem._replace(tf32=tf32 and has_tf32).canonical()))
    return distinct(settled)
