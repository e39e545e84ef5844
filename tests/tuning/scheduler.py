"""A scheduler and a clock that replay given figures, for the tests of busy machines."""

import threading
from time import monotonic
from types import SimpleNamespace

from convtune.tuning import run_queue
from convtune.tuning.search import contest
from convtune.tuning.verify.trial import Trial


def verify_in_no_time(monkeypatch):
    """Otherwise one stall uses up a search's allowance, and it ends after its first candidate."""
    monkeypatch.setattr(contest, "time", SimpleNamespace(perf_counter=float, monotonic=monotonic))


def replace_clock(monkeypatch, time):
    """Let ``time(trial, candidate, repeats)`` give every time, that of a verified run too."""

    def fault(trial, candidate, real=Trial.fault):
        found = real(trial, candidate)
        trial.seconds = time(trial, candidate, 1)
        return found

    monkeypatch.setattr(Trial, "time", time)
    monkeypatch.setattr(Trial, "fault", fault)
    verify_in_no_time(monkeypatch)


def let_native_win(monkeypatch):
    """The compiled kernels take as long as estimated, and all other candidates ten times that."""

    def time(trial, candidate, repeats):
        return repeats * candidate.estimate * (1 if candidate.name.startswith("native:") else 10)

    replace_clock(monkeypatch, time)


class Scheduler:
    """Every run takes a millisecond, and while ``busy`` its thread waits for nine more."""

    def __init__(self, monkeypatch):
        self.busy, self.figures = False, {threading.get_native_id(): run_queue.Figures()}
        monkeypatch.setattr(run_queue, "_all_threads", lambda: list(self.figures))
        monkeypatch.setattr(run_queue, "read", self._read)
        replace_clock(monkeypatch, lambda *_: self.run())

    def run(self):
        return self.sample(1e-3, 9e-3 * self.busy)

    def sample(self, ran, waited, thread=None):
        """Let a thread, by default this one, run and wait. Return the time that has passed."""
        thread = thread or threading.get_native_id()
        old = self.figures.get(thread, run_queue.Figures())
        self.figures[thread] = run_queue.Figures(old.ran + ran, old.waited + waited)
        return ran + waited

    def _read(self, threads):
        return {thread: self.figures[thread] for thread in threads if thread in self.figures}
