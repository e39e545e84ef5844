"""A handle, and the plans that were last used with it."""

from collections import OrderedDict
from typing import Any

from convtune.backends.cuda.cudnn.binding import CudnnError, Handle
from convtune.backends.cuda.cudnn.engines import Target
from convtune.backends.cuda.cudnn.errata import Platform
from convtune.backends.cuda.cudnn.planner import Built, Planner, typical_scalars
from convtune.backends.cuda.handles import NO_START_IN_CAPTURE
from convtune.backends.cuda.runtime import Runtime
from convtune.errors import DeviceError
from convtune.problem import Problem

# Enough for every pass of a large network, and for the candidates of one search beside them.
MOST_PLANS = 2048

_Key = tuple[Problem, str, float, float]


class Plans:
    """It serves one thread at a time: neither a handle nor a plan may be shared."""

    def __init__(self, runtime: Runtime, library: Any, platform: Platform) -> None:
        capturing = runtime.capturing()
        try:
            self._handle = Handle(library)
        except CudnnError as error:
            if capturing:  # only the relaxed mode of capture lets it allocate
                raise DeviceError(f"cuDNN {NO_START_IN_CAPTURE} ({error})") from error
            raise
        self._runtime, self._planner = runtime, Planner(Target(self._handle), platform)
        self._recent: OrderedDict[_Key, Built] = OrderedDict()

    def planner(self) -> Planner:
        # The stream of the handle's last launch may have been destroyed since.
        self._handle.use_stream(self._runtime.stream())
        return self._planner

    def get(self, problem: Problem, name: str, alpha: float, beta: float) -> Built:
        key = (problem, name, alpha, beta)
        built = self._recent.get(key)
        if built is None:
            return self._add(key, self.planner().build(*key))
        self._recent.move_to_end(key)
        return built

    def offer(self, problem: Problem, built: Built) -> None:
        """Keep a candidate's plan, if running it would otherwise compile it again."""
        if built.compiled:
            self._add((problem, built.name, *typical_scalars(problem)), built)

    def _add(self, key: _Key, built: Built) -> Built:
        self._recent[key] = built
        if len(self._recent) > MOST_PLANS:
            self._recent.popitem(last=False)
        return built
