"""Loading the extension, and the signatures of its functions.

The extension is a top-level module, so it also serves a checkout that hides the installed package.
"""

import hashlib
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

# Tests and benchmarks turn this off, to show what the fast methods' checks prevent and cost.
CHECKED = True
_SOURCES = Path(__file__).parents[4] / "csrc"  # only a checkout has them


class Context(NamedTuple):
    """What a method needs to know of a problem beside its ``Task``."""

    frozen: bool
    scaled: bool  # each channel has its own alpha
    activation: str | None
    slope: float
    pool: int  # the threads that calls may use
    checked: bool


class Build(NamedTuple):
    """The kernels for one instruction set and one dtype."""

    instructions: str
    dtype: str
    runs: bool  # this processor has the instructions
    methods: list[str]
    # (task, context, divisions among threads, exhaustive) -> the estimate and the fields of each
    # schedule that is worth timing
    offers: Callable[..., list[tuple[float, dict[str, Any]]]]
    # (task, context, method, schedule) -> the plan's fields, or the reason why there is none
    plan: Callable[..., dict[str, Any] | str]
    matrices: Callable[..., Callable[..., int]] | None  # see linalg/matrices.py
    layer: Callable[..., tuple[object, int]] | None  # see launches.py


def _load() -> tuple[Any, str | None]:
    """Return the extension, or else None and the reason."""
    try:
        found = importlib.import_module("_convtune")
    except ModuleNotFoundError:
        needs = "GCC or Clang and Python's headers"
        return None, f"they were not built, which needs {needs}; `pip install -v` shows what failed"
    except ImportError as error:
        return None, f"they do not load ({error}); reinstall convtune on this system"
    if (_SOURCES / "build.cpp").exists() and _digest() != found.DIGEST:
        return None, f"{found.__file__} was built from other sources; reinstall convtune"
    return found, None


def _digest() -> str:
    """Return what csrc/CMakeLists.txt computes from the sources."""
    paths = [*_SOURCES.rglob("[a-z]*.h"), *_SOURCES.rglob("[a-z]*.cpp")]
    each = sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in paths)
    return hashlib.sha256(";".join(each).encode()).hexdigest()


extension, failure = _load()
BUILDS = [Build(**fields) for fields in extension.BUILDS] if extension else []  # the best first
METHODS = tuple(sorted({method for build in BUILDS for method in build.methods}))


def load(dtype: str) -> Build | None:
    """Return the best build for a dtype that this processor can run."""
    return next((build for build in BUILDS if build.runs and build.dtype == dtype), None)


def instructions() -> str | None:
    build = load("float32")
    return build.instructions if build else None


def has_dot() -> bool:
    """Tell whether the kernels use the processor's dot product of bfloat16s."""
    build = load("bfloat16")
    return build is not None and "dot" in build.methods
