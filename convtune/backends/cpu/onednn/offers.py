"""Which of oneDNN's implementations, orders and parts of the batch compete for a problem."""

import re
from collections.abc import Iterator
from contextlib import suppress

from convtune.backends.cpu import openmp
from convtune.backends.cpu.onednn.candidate import OnednnCandidate, Parameters, applies, describe
from convtune.backends.cpu.onednn.library import Library, load
from convtune.backends.cpu.onednn.primitives import ANY
from convtune.errors import UnsupportedError
from convtune.problem import BACKWARD_FILTER, NHWC, ROLES, Problem

# Below this many multiplications, starting threads costs more than they give.
_WORK_FOR_THREADS = 200_000
_BYTES_A_THREAD = 2**20  # of reordered activations, which should stay in its cache


def build(problem: Problem, name: str, threads: int) -> OnednnCandidate:
    library, parameters = load(), Parameters.parse(name)
    if library is None or not applies(problem):
        raise UnsupportedError("oneDNN is not installed, or does not take this problem")
    if parameters.threads > threads:
        raise UnsupportedError(f"{name!r} needs more than the {threads} threads in use")
    return OnednnCandidate(library, problem, parameters)


def offers(problem: Problem, effort: str, threads: int) -> Iterator[OnednnCandidate]:
    library = load()
    if library is None or not applies(problem):
        return
    if problem.multiplications < _WORK_FOR_THREADS:
        threads = 1
    # Asked for "any", oneDNN does not offer its channels-last kernels, often the fastest.
    for order in dict.fromkeys(
        [NHWC, ANY, problem.order] if effort == "exhaustive" else [NHWC, ANY]
    ):
        for batch in _batches(problem, order, threads):
            for name in _implementations(
                library, problem, Parameters("", order, batch, threads), effort
            ):
                with suppress(UnsupportedError):
                    yield OnednnCandidate(library, problem, Parameters(name, order, batch, threads))


def _implementations(
    library: Library, problem: Problem, wanted: Parameters, effort: str
) -> list[str]:
    names: list[str] = []
    most = 8 if effort == "exhaustive" else 2 if wanted.order == NHWC else 1
    with suppress(UnsupportedError), openmp.limited(wanted.threads):
        operation = describe(library, problem, wanted.order, wanted.batch)
        while True:
            # The reference loops never win, NumPy's GEMM serves as well as oneDNN's, and later
            # kernels of one kind are for older CPUs.
            name = operation.implementation
            kind = name.partition(":")[0]
            if not re.search(r"ref|\bgemm", name) and not any(
                n.startswith(f"{kind}:") for n in names
            ):
                names.append(name)
            if len(names) == most or not operation.advance():
                break
    return names


def _batches(problem: Problem, order: str, threads: int) -> list[int]:
    """Return how many samples to take at a time: what fits the caches, and the whole batch."""
    batch = problem.x[0]
    if order == problem.order and problem.dtype == "float32" and not problem.epilogue.beta:
        return [batch]
    sizes = dict(zip(ROLES[problem.pass_], problem.sizes, strict=True))
    room = threads * _BYTES_A_THREAD * batch // (sizes["x"] + sizes["y"])
    part = max(n for n in range(1, max(1, min(room, batch, 4096)) + 1) if batch % n == 0)
    # Each part reads the whole filter, or for backward-filter adds to it.
    weight = 4 if problem.pass_ == BACKWARD_FILTER else 1
    if weight * sizes["w"] * batch > (sizes["x"] + sizes["y"]) * part:
        return [batch]
    return list(dict.fromkeys([part, batch]))
