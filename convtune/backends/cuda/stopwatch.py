"""A GPU's own time for one call, as it is inside a network: with the host ahead and L2 cold."""

from collections.abc import Callable
from statistics import median

import numpy as np

from convtune.backends.base import Array
from convtune.backends.cuda import kernels
from convtune.backends.cuda.runtime import Runtime

# In cycles of the GPU: about 150 µs, which covers a launch or two from Python, and up to 10 ms.
_DELAYS = tuple(300_000 * 4**step for step in range(4))
# Events need no long sample to be exact, and each run pays for a flush and a delay.
_MOST_RUNS = 3


def seconds(runtime: Runtime, run: Callable[[], None], repeats: int, flush: Array | None) -> float:
    """Return the median time of a call. Before each, ``flush`` is overwritten to empty L2.

    A kernel then keeps the GPU busy while the host enqueues the call. If the GPU got to the call
    before all of it was enqueued, the time may include waiting, and a longer delay is tried.
    """
    delays, times = list(_DELAYS), list[float]()

    def prepare() -> None:
        if flush is not None:
            runtime.fill_bytes(flush, 0)
        runtime.launch(kernels.DELAY, "delay", 1, (np.int64(delays[0]),))

    while len(times) < min(repeats, _MOST_RUNS):
        interval = runtime.elapsed(prepare, run)
        if interval.host_was_late and len(delays) > 1:
            del delays[0]
        else:
            times.append(interval.seconds)
    return median(times)
