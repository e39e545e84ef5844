"""One GPU as a back end: the device, with the candidates that cuDNN and cuBLAS offer."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from math import prod
from typing import Any

from convtune.backends.base import Backend, Candidate, PlanShelf
from convtune.backends.cuda.convolution import CudnnCandidate
from convtune.backends.cuda.cublas.algebra import CudaAlgebra
from convtune.backends.cuda.cudnn import errata
from convtune.backends.cuda.cudnn.binding import cublas_version, version_text
from convtune.backends.cuda.cudnn.compiled import Kernel, compilation, compile_together
from convtune.backends.cuda.cudnn.planner import Planner
from convtune.backends.cuda.cudnn.plans import Plans
from convtune.backends.cuda.cufft import Cufft
from convtune.backends.cuda.device import CudaDevice
from convtune.backends.cuda.handles import PerThread
from convtune.backends.cuda.pointwise import GEMM, GemmCandidate
from convtune.backends.cuda.runtime import Runtime
from convtune.backends.cuda.spectral import CUFFT, FEWEST_TAPS, CufftCandidate
from convtune.core.problem import Problem
from convtune.errors import UnsupportedError

_MOST_KERNELS = 256  # compiled kernels kept in memory, of 50 to 270 KiB each
_FAVOURED_TAPS = 1000  # here an FFT needs under a tenth of a plain sum's multiplications


class CudaBackend(CudaDevice, Backend):
    """The candidates are cuDNN's engines, cuBLAS for a 1x1 filter, and cuFFT for a large one."""

    algebra: CudaAlgebra

    def __init__(
        self, runtime: Runtime, cudnn: Any, index: int, cublas: Any = None, cufft: Any = None
    ) -> None:
        super().__init__(runtime, index)
        platform = errata.Platform(
            cudnn.cudnnGetVersion(), cublas_version(), self.properties.capability
        )
        self.environment = {
            "device": self.properties.name,
            "multiprocessors": str(self.properties.multiprocessors),
            "cudnn": version_text(platform.cudnn),
            "cublas": ".".join(map(str, platform.cublas)),
        }
        self.platform, self.algebra = platform, CudaAlgebra(self, cublas)
        self.cufft = Cufft(self, cufft)
        kernels = lru_cache(_MOST_KERNELS)(partial(Kernel, " ".join(self.environment.values())))
        self.plans = PerThread(self, partial(Plans, runtime, cudnn, platform, kernels), idle=[])

    @property
    def planner(self) -> Planner:
        return self.plans.value.planner()

    def candidates(self, problem: Problem, effort: str, limit: int) -> Iterator[Candidate]:
        for candidate in self.offers(problem, effort, limit):
            yield from self.built([candidate], None)

    def offers(self, problem: Problem, effort: str, limit: int) -> Iterator[Candidate]:
        offers = self.planner.offers(problem, effort == "exhaustive", limit)
        engines = (CudnnCandidate(self, self.plans, problem, offer) for offer in offers)
        # The heuristic takes cuDNN's favourite, unless a signal has a very large kernel. cuFFT is
        # first or second, so that every search times it.
        is_signal = problem.w[1] <= 2 and prod(problem.w[2:]) >= _FAVOURED_TAPS
        yield from islice(engines, 0 if is_signal else 1)
        if prod(problem.w[2:]) >= FEWEST_TAPS:
            yield from _if_supported(lambda: CufftCandidate(self.cufft, problem))
        yield from engines
        yield from _if_supported(lambda: GemmCandidate(self.algebra, problem))

    def built(
        self, offers: list[Candidate], shelf: PlanShelf | None, wait: bool = True
    ) -> list[Candidate]:
        planned = [c for c in offers if isinstance(c, CudnnCandidate | CufftCandidate)]
        if wait:
            compile_together(_kernels(offers, chosen=False), self.planner.target, shelf)
        refused = []
        for candidate in planned:
            try:
                candidate.build(shelf, wait)
            except UnsupportedError:
                refused.append(candidate)
        return [candidate for candidate in offers if candidate not in refused]

    def compilation(
        self, offers: list[Candidate], shelf: PlanShelf | None, chosen: bool = False
    ) -> Callable[[], None] | None:
        return compilation(_kernels(offers, chosen), self.planner.target, shelf)

    def follow_ups(self, offers: list[Candidate], leading: list[Candidate]) -> list[Candidate]:
        families = {candidate.family for candidate in leading}
        wanted = [offer for offer in offers if offer.family in families]
        if any(candidate.fused for candidate in leading):
            return wanted
        planned = (c for c in reversed(offers) if isinstance(c, CudnnCandidate))
        return [
            *wanted,
            *{c.family: c for c in planned if c.offer.standby and c.offer.quota}.values(),
        ]

    def limitation(self, problem: Problem) -> str | None:
        return errata.limitation(self.platform, problem)

    def neighbours(self, problem: Problem, candidate: Candidate) -> Iterator[Candidate]:
        if isinstance(candidate, CudnnCandidate):
            for offer in self.planner.neighbours(problem, candidate.offer):
                yield CudnnCandidate(self, self.plans, problem, offer)

    def build(self, problem: Problem, name: str) -> Candidate:
        if name == CUFFT:
            return CufftCandidate(self.cufft, problem)
        if name == GEMM:
            return GemmCandidate(self.algebra, problem)
        return CudnnCandidate(self, self.plans, problem, self.planner.named(problem, name))


def _kernels(offers: list[Candidate], chosen: bool) -> list[Kernel]:
    """Return the kernels of these offers that are still to be compiled."""
    compiled = (c for c in offers if isinstance(c, CudnnCandidate) and c.offer.compiled)
    kernels = (c.kernel(*c.usual_scalars) if chosen else c.kernel() for c in compiled)
    return [kernel for kernel in dict.fromkeys(kernels) if kernel.serialized is None]


def _if_supported(make: Callable[[], Candidate]) -> list[Candidate]:
    with suppress(UnsupportedError):
        return [make()]
    return []
