"""A problem's candidates on a CPU: the compiled kernels', oneDNN's and NumPy's, by estimate."""

from collections.abc import Iterator
from functools import partial
from math import inf
from operator import attrgetter

from convtune.backends.base import Candidate
from convtune.backends.cpu import widened
from convtune.backends.cpu.compiled import candidates as compiled
from convtune.backends.cpu.cost import Offer
from convtune.backends.cpu.numpy import offers as numpy
from convtune.backends.cpu.onednn import offers as onednn
from convtune.backends.cpu.onednn.estimate import LEAST as _LEAST_OF_OTHERS
from convtune.backends.cpu.splits import work_of
from convtune.backends.cpu.task import Task
from convtune.core import address_space
from convtune.core.problem import FORWARD, Problem

_ESTIMATE = attrgetter("estimate")
# An offer may take this many seconds to set up, plus what it could save in this many calls.
_QUICK_SETUP, _CALLS_TO_REPAY = 0.02, 20


def build(problem: Problem, name: str, threads: int) -> Candidate:
    """Return a candidate by its name."""
    if problem.result and not (problem.is_integer and name.startswith(("native:", "onednn:"))):
        return widened.Widened(problem, build(widened.part_of(problem), name, threads), threads)
    if name.startswith("onednn:"):
        return onednn.build(problem, name, threads)
    if name.startswith("native:"):
        return compiled.build(problem, name, threads)
    return numpy.build(problem, name, threads)


def candidates(problem: Problem, effort: str, limit: int, threads: int) -> Iterator[Candidate]:
    """Yield candidates in the order of their estimates. Each is made only when it is reached."""
    # Use one thread for a tiny problem, and where address space is short: OpenMP ends the process
    # if it cannot start a thread.
    tiny = work_of(Task.of(problem)) < 2 * compiled.WAKE_COST
    if tiny or not address_space.has_room(address_space.THREAD, threads):
        threads = 1
    fits = False
    for candidate in _by_estimate(problem, effort, threads):
        fits = fits or candidate.workspace <= limit
        yield candidate
    if not fits and problem.result:
        lean = numpy.leanest(widened.part_of(problem), limit - widened.reserved(problem), threads)
        yield widened.Widened(problem, lean, threads)
    elif not fits:
        yield numpy.leanest(problem, limit, threads)


def _by_estimate(problem: Problem, effort: str, threads: int) -> Iterator[Candidate]:
    waiting: list[Offer | Candidate] = [*compiled.offers(problem, effort, threads)]
    best = min(map(_ESTIMATE, waiting), default=inf)
    # Estimating oneDNN and NumPy is slow, so it waits until their least possible time is reached.
    others = partial(_other_offers, problem, effort, threads, best)
    is_hopeless = best < inf and _is_plain_signal(problem)
    waiting.append(Offer(max(_LEAST_OF_OTHERS, best if is_hopeless else 0), others))
    while waiting:
        waiting.sort(key=_ESTIMATE)
        first = waiting.pop(0)
        if isinstance(first, Candidate):
            best = min(best, _ESTIMATE(first))
            yield first
        elif effort == "exhaustive" or _repays_setup(first, min(best, first.estimate)):
            waiting[:0] = first.make()


def _is_plain_signal(problem: Problem) -> bool:
    """Tell whether both "rows" and the compiled FFT apply to one channel. One of them then wins."""
    is_dense = max((1, *problem.stride, *problem.dilation)) == 1
    is_wide = problem.dtype in ("float32", "float64")
    return problem.w[:2] == (1, 1) and problem.pass_ == FORWARD and is_dense and is_wide


def _repays_setup(offer: Offer, best: float) -> bool:
    """Tell whether an offer is quick to make, or could win its setup back in some calls."""
    return offer.setup <= _QUICK_SETUP + _CALLS_TO_REPAY * max(0.0, 1.5 * best - offer.estimate)


def _other_offers(
    problem: Problem, effort: str, threads: int, rival: float
) -> Iterator[Offer | Candidate]:
    """Yield oneDNN's offers and NumPy's, or for 8-bit operands those that widen them."""
    if not problem.result:
        yield from onednn.offers(problem, effort, threads)
        yield from numpy.offers(problem, effort, threads, rival)
        return
    part = widened.part_of(problem)
    if problem.is_integer:  # there, "native:" names the kernels for integers
        found = list(numpy.offers(part, effort, threads, rival))
    else:
        found = compiled.offers(part, effort, threads)
        best = min(map(_ESTIMATE, found), default=inf)
        found.append(Offer(_LEAST_OF_OTHERS, partial(_other_offers, part, effort, threads, best)))
    yield from widened.offers(problem, found, threads)
