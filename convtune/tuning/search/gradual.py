"""``on_miss="gradual"``: tuning in small steps between calls, paid for out of the calls' time."""

import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from math import inf

from convtune.core.notices import logger
from convtune.core.tables import Recent
from convtune.errors import ConvtuneError, DeviceLostError
from convtune.tuning.select.selection import Query
from convtune.tuning.steps import Stepwise

SHARE = 0.18  # of the calls' time goes to tuning. The docs promise 20%, and a step may overrun
RECURS = 8  # calls before a problem is tuned. One pass of a model may call it several times
LEAST_STEP = 1e-3  # seconds that are assumed of a step whose cost is unknown or tiny
_MOST_SAVED = 0.05  # seconds of credit beyond the next step's cost, so that tuning never bursts
_MOST_PROBLEMS = 1024
# Seconds for which a problem is left to another process. That one may be idle, and never finish.
PATIENCE = 60.0
# These end a search and fail no call. Others may be the program's own, from a signal handler.
_SEARCH_FAILURES = (ConvtuneError, MemoryError, RuntimeError, ArithmeticError)
# No GPU is faster than this, so a call's time is at least its work at these rates.
_MULTIPLICATIONS_PER_SECOND, _BYTES_PER_SECOND = 1.5e15, 1e13

# ``tune(query, may_skip)``. With ``may_skip``, returns False if another process is already tuning.
Tune = Callable[[Query, bool], Stepwise[bool]]
# Stands for a public call that runs a problem many times, as on tiles. That is not recurring.
outer_call: ContextVar[object] = ContextVar("outer_call", default=None)


@dataclass
class Demand:
    """How often one problem has been called, and for how long in all."""

    calls: int = 0
    seconds: float = 0.0
    outer_call: object = None  # the last one
    settled: bool = False  # its search has begun, or has ended
    stored: bool = False  # its search has ended with an entry in the cache
    skip_until: float = inf  # until this time, leave it to a process that has claimed it


class Gradual:
    """Schedules one back end's searches. Only one runs at a time, which bounds their memory."""

    def __init__(self, search: Tune) -> None:
        self._search = search
        self._demands: Recent[Query, Demand] = Recent(_MOST_PROBLEMS)
        self._waiting: Recent[Query, Demand] = Recent(_MOST_PROBLEMS)  # recurring, not settled
        self._credit, self._next_cost = 0.0, LEAST_STEP
        self._books = threading.RLock()  # guards the two tables and the credit
        self._running: tuple[Query, Demand, Stepwise[bool]] | None = None
        self._in_step = False

    def meter(self, query: Query, measured: float | None) -> Callable[[float], bool]:
        """Return a function that books a call's seconds, and tells whether a step is now due.

        ``measured`` is the problem's tuned time, if it has one.
        """
        least = _least_seconds(query, measured)
        with self._books:
            demand = self._demands.use(query)
            if demand is None or (demand.stored and measured is None):  # its entry was removed
                demand = self._demands[query] = Demand()

        def book(seconds: float) -> bool:
            seconds, outer = max(seconds, least), outer_call.get()
            with self._books:
                demand.calls += outer is None or outer is not demand.outer_call
                demand.outer_call = outer
                demand.seconds += seconds
                if demand.calls >= RECURS and not demand.settled:
                    self._waiting[query] = demand
                self._credit = min(self._credit + SHARE * seconds, self._next_cost + _MOST_SAVED)
            return self.is_due()

        return book

    def has_finished(self, query: Query) -> bool:
        """Tell whether a problem needs no further step. The caller holds the device's turn."""
        with self._books:
            demand = self._demands.get(query)
        return demand is not None and demand.settled and (self._running or (None,))[0] != query

    def is_due(self) -> bool:
        """No step is due during a step, when a logging or signal handler may make a call."""
        has_work = bool(self._running or self._waiting)
        return has_work and self._credit >= self._next_cost and not self._in_step

    def step(self) -> None:
        """Do one piece of a search. The caller holds the device's turn, and is not capturing."""
        start = time.perf_counter()
        if not self.is_due():  # another thread has just taken the step
            return
        try:
            self._in_step = True
            self._advance()
        finally:
            self._in_step = False
            with self._books:
                self._credit -= max(time.perf_counter() - start, LEAST_STEP)

    def _advance(self) -> None:
        query, demand, steps = running = self._running or self._neediest()
        try:
            with self._books:
                demand.settled = True
                self._waiting.pop(query, None)
            self._running, self._next_cost = None, LEAST_STEP  # unless the search goes on
            self._running, self._next_cost = running, max(next(steps), LEAST_STEP)
        except StopIteration as end:
            demand.settled = demand.stored = end.value
            if not end.value:  # another process is tuning it: look again after the other problems
                demand.seconds = 0.0
                demand.skip_until = min(demand.skip_until, time.perf_counter() + PATIENCE)
        except DeviceLostError:
            raise
        except _SEARCH_FAILURES as error:
            logger().info(f"could not tune {query.problem}, which keeps its first answer: {error}")
        except BaseException:
            # The search was interrupted, as by Ctrl-C. Begin again when the problem has recurred.
            self._running, demand.settled, demand.calls = None, False, 0
            steps.close()  # gives up its claim now, even if the traceback is kept
            raise

    def _neediest(self) -> tuple[Query, Demand, Stepwise[bool]]:
        """Return a search for the problem that has taken the most time, and so has most to gain."""
        with self._books:
            query, demand = max(self._waiting.items(), key=lambda item: item[1].seconds)
        return query, demand, self._search(query, time.perf_counter() < demand.skip_until)


def _least_seconds(query: Query, measured: float | None) -> float:
    """Return a lower bound of a call's time on a GPU, where the host's clock sees only a launch."""
    if query.backend.name == "cpu":
        return 0.0
    work = query.problem.multiplications / _MULTIPLICATIONS_PER_SECOND
    return measured or max(work, sum(query.problem.sizes) / _BYTES_PER_SECOND)
