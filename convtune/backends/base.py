"""The interface between the tuner and a back end: candidates, and how to list and build them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from typing import Protocol

from convtune.backends.algebra import Algebra
from convtune.backends.device import Array, Device, Operands
from convtune.core.problem import Problem

NONDETERMINISTIC = "nondeterministic"


# Runs a candidate on addresses: (first, second, result, bias, z, alpha, beta, workspace, stream).
# 0 stands for an absent array, and for the CPU's stream. If the epilogue has scales, alpha is their
# address.
Launcher = Callable[[int, int, int, int, int, float, float, int, int], None]
# A call whose addresses are fixed, and the bytes of its workspace. The call is a compiled one, or a
# function of the workspace's address.
Launch = tuple[object, int]


class PlanShelf(Protocol):
    """Storage that keeps compiled kernels from one process to the next. No method raises."""

    def load(self, key: str) -> bytes | None: ...

    def save(self, key: str, plan: bytes) -> None: ...

    def discard(self, key: str) -> None: ...


class Candidate(ABC):
    """One way to run one problem. A candidate holds no arrays, and any thread may run it."""

    name: str
    family: str  # shared by the candidates that differ only in their parameters
    workspace: int
    allocates = False  # its launcher is quicker if it is given no workspace, and allocates one
    # Takes a launcher's arguments and runs nothing. Only the CPU's compiled kernels have one.
    binder: Callable[..., Launch] | None = None
    notes: tuple[str, ...] = ()
    # A normal search skips this candidate once it has this many of the same family. 0 marks a
    # candidate that is unlikely to win, or slow to build.
    quota: int = 3
    fused = False  # on a GPU: the library applies the epilogue, with no further kernel
    # Its fused activation may turn a NaN into a number, so it is chosen only after a search has
    # seen a NaN pass through it.
    may_lose_nan = False
    # Names the form that ``pack`` gives the filter. Candidates with equal packings share one packed
    # filter, also across input sizes. None stands for the filter itself.
    packing: Hashable | None = None
    estimate: float | None = None  # seconds a run should take; only the CPU has a cost model
    setup: float = 0.0  # seconds that the first run should spend generating code

    @property
    def deterministic(self) -> bool:
        return NONDETERMINISTIC not in self.notes

    def adopt(self, shelf: PlanShelf | None, wait: bool = True) -> None:  # noqa: B027
        """Prepare the chosen candidate for calls, and save any compiled kernel on ``shelf``.

        Raises ``UnsupportedError`` if the candidate turns out not to build. Without ``wait``, this
        method and later calls also raise that rather than compile a kernel.
        """

    def pack(self, w: Array) -> Array:
        """Return the second operand of a frozen problem, for ``run`` and for the launcher.

        ``w`` is the filter, dense and in the problem's memory order.
        """
        return w

    def launcher(self) -> Launcher | None:
        """Return a quick form of ``run`` that takes addresses, or None if ``run`` needs arrays.

        Any thread may call the launcher, which raises the same errors as ``run``. The caller
        ensures that the result overlaps nothing, that the candidate's device is current, and that
        no CUDA graph is being captured.
        """
        return None

    @abstractmethod
    def run(self, operands: Operands, workspace: Array | None) -> None:
        """Write the result. ``workspace`` has at least ``self.workspace`` bytes."""


class Backend(Device):
    """A device together with its algorithms: the candidates of a convolution, and linear algebra.

    ``environment`` names the hardware and the library versions for which a search is valid.
    """

    environment: dict[str, str]
    algebra: Algebra

    @abstractmethod
    def candidates(self, problem: Problem, effort: str, limit: int) -> Iterator[Candidate]:
        """Yield the candidates, the most promising first.

        Candidates whose workspace exceeds ``limit`` are included. The limit only lets the back end
        add candidates that fit.
        """

    def offers(self, problem: Problem, effort: str, limit: int) -> Iterator[Candidate]:
        """Like ``candidates``, but leave the slow part of building to ``built`` or ``adopt``."""
        return self.candidates(problem, effort, limit)

    def built(
        self, offers: list[Candidate], shelf: PlanShelf | None, wait: bool = True
    ) -> list[Candidate]:
        """Finish building offers for a search, and return the offers that built."""
        return offers

    def compilation(
        self, offers: list[Candidate], shelf: PlanShelf | None, chosen: bool = False
    ) -> Callable[[], None] | None:
        """Return a job for any thread that compiles what ``built`` needs, if it needs anything.

        With ``chosen``, the job compiles what ``adopt`` needs.
        """
        return None

    def follow_ups(self, offers: list[Candidate], leading: list[Candidate]) -> list[Candidate]:
        """Return the offers that have become worth timing, given those near the fastest."""
        return []

    @abstractmethod
    def build(self, problem: Problem, name: str) -> Candidate:
        """Return the offer with this name, or raise ``UnsupportedError``."""

    def limitation(self, problem: Problem) -> str | None:
        """Return the likely cause, if one is known, of a problem's having no candidate."""
        return None

    def neighbours(self, problem: Problem, candidate: Candidate) -> Iterator[Candidate]:
        """Yield the candidates that differ from ``candidate`` in a single parameter."""
        return iter(())
