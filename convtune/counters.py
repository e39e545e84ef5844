"""What the tuner and the cache have done in this process."""

import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping


@dataclasses.dataclass(frozen=True)
class Stats(Mapping[str, float]):
    """A snapshot, read by attribute or by key."""

    hits: int
    misses: int
    tuned: int
    tuning_seconds: float

    def __getitem__(self, name: str) -> float:
        value: float = vars(self)[name]
        return value

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


class Counters:
    """The running totals behind ``Stats``. Any thread may add to them."""

    def __init__(self) -> None:
        # Every convolution counts itself, and ``next`` of a counter is atomic without a lock.
        self.hit, self.miss = itertools.count().__next__, itertools.count().__next__
        self._snapshots, self._searches, self._seconds = 0, 0, 0.0
        self.lock = threading.Lock()
        # Returns the hits and misses of the calls that never come to Python: those of XLA.
        self.outside: Callable[[], tuple[int, int]] = lambda: (0, 0)

    def add_search(self, seconds: float) -> None:
        with self.lock:
            self._searches += 1
            self._seconds += seconds

    def snapshot(self) -> Stats:
        with self.lock:
            # Reading a counter advances it, so subtract the earlier readings.
            hits, misses = self.hit() - self._snapshots, self.miss() - self._snapshots
            self._snapshots += 1
            more_hits, more_misses = self.outside()
            return Stats(hits + more_hits, misses + more_misses, self._searches, self._seconds)
