"""Known faults of cuDNN: engines that must not run, and numerical notes that cuDNN omits.

An illegal access destroys the CUDA context, so a faulty engine must be excluded before verification
runs it. The list comes from the workarounds of other frameworks, and is not complete.
"""

from typing import NamedTuple

from convtune.backends.base import NONDETERMINISTIC
from convtune.core.dtypes import FP8
from convtune.core.problem import BACKWARD_DATA, BACKWARD_FILTER, FORWARD, Problem


class Platform(NamedTuple):
    cudnn: int  # 91002 for 9.10.2
    cublas: tuple[int, ...]
    capability: int  # 90 for sm_90


def known_fault(platform: Platform, problem: Problem, engine: int) -> str | None:
    """Return why an engine must not run, or None. ``problem`` is the problem that cuDNN sees."""
    kind = (problem.pass_, len(problem.stride), engine)
    if kind == (FORWARD, 3, 23) and 90800 <= platform.cudnn < 91500:
        return "engine 23 gives wrong 3-D results in cuDNN 9.8 to 9.14"
    if kind == (BACKWARD_DATA, 3, 23):
        return "engine 23 is unsafe for 3-D backward-data"
    if engine in (58, 63) and platform.capability == 120 and platform.cublas < (13, 6, 1):
        return f"engine {engine} makes illegal accesses on sm_120 with cuBLAS before 13.6.1"
    # A 1-D problem may also be posed as an image with one row or one column.
    long_axes = sum(size > 1 for size in problem.y[2:])
    unequal = any(before != after for before, after in problem.padding)
    if problem.pass_ == BACKWARD_FILTER and long_axes <= 1 and unequal:
        return "1-D backward-filter ignores the padding after"
    return None


def limitation(platform: Platform, problem: Problem) -> str | None:
    """Return why cuDNN has no engine for a problem in float8, where that is known."""
    if problem.dtype != FP8:
        return None
    if platform.capability < 89:
        return f"float8 needs sm_89 or later, and this is sm_{platform.capability}"
    if problem.groups > 1 and any(n % 4 for n in (problem.w[1], problem.w[0] // problem.groups)):
        return "cuDNN has no float8 engine for depthwise layers or other narrow groups; use float16"
    return None


def misaligned(problem: Problem, compiled: bool) -> str | None:
    """Return why a compiled engine must not run on misaligned pointers, or None.

    cuDNN offers its compiled engines at any alignment, although they load whole vectors.
    """
    unsafe = compiled and not problem.aligned
    return "an engine that is compiled at run time needs aligned pointers" if unsafe else None


def missing_notes(platform: Platform, problem: Problem, engine: int) -> tuple[str, ...]:
    """Return the numerical notes that an engine should have, but cuDNN does not report."""
    unmarked = problem.pass_ == FORWARD and engine == 5 and platform.capability == 86
    return (NONDETERMINISTIC,) if unmarked and platform.cudnn < 92400 else ()


def forbidden_note(problem: Problem, notes: tuple[str, ...]) -> str | None:
    """Return why an engine is less precise than the problem allows, or None."""
    for note in ("down_convert_inputs", "reduced_precision_reduction"):
        if note in notes:
            return f"the engine has the note {note}"
    # Their errors depend on values outside a result's own terms, and they do not check themselves.
    for note in ("fft", "winograd"):
        if any(own.startswith(note) for own in notes):
            return f"the engine has the note {note}, and is less exact than a plain sum"
    # cuDNN has no switch for TF32. Every engine that runs float32 on tensor cores uses TF32.
    if problem.dtype == "float32" and not problem.tf32 and "tensor_core" in notes:
        return "the engine uses TF32, and allow_tf32 is off"
    return None
