"""Ctrl-C at each place where Python can raise it, in a call that tunes.

Python runs a signal's handler on entering a function and after a built-in one returns. A profiler
is called at those places too, so one that raises ``KeyboardInterrupt`` is a repeatable Ctrl-C.

``python -m tests.stress.interrupts`` tries every place in the package, in a few minutes.
"""

import dis
import gc
import sqlite3
import sys
import tempfile
import threading
import traceback
import warnings
from contextlib import closing
from pathlib import Path

import numpy as np
import portalocker

import convtune as ct
from convtune import backends
from convtune.cache import tiers
from convtune.core.interrupts import if_free
from convtune.tuning.search import gradual
from convtune.tuning.tuner import tuner

X, W = np.ones((1, 2, 6), "float32"), np.ones((2, 2, 3), "float32")
PACKAGE = str(Path(ct.__file__).parent)


def tune():
    before = ct.stats()
    for _ in range(2000):  # a gradual search takes many calls
        assert (ct.conv_forward(X, W) == 6).all()
        if ct.stats().tuned > before.tuned or ct.stats().hits > before.hits:
            return
    raise AssertionError("the problem is never tuned")


def faults(folder, on_miss, files=("",), **settings):
    """Interrupt one search at each place in ``files``. Return what went wrong, and the places."""
    found, places = [], set()
    share, hook, gradual.SHARE = gradual.SHARE, sys.unraisablehook, 1e6
    settings |= {"cache_dir": folder, "record": Path(folder, "met.jsonl"), "on_miss": on_miss}
    callbacks, gc.callbacks[:] = gc.callbacks[:], []  # Hypothesis's would swallow an interrupt
    try:
        with ct.settings(effort="quick", threads=1, **settings), warnings.catch_warnings():
            # As in any ``with open(...)``, a file that is dropped before the block closes itself.
            warnings.simplefilter("ignore", ResourceWarning)
            tune()  # the first search imports modules
            sys.unraisablehook = lambda _: None  # a lost interrupt is reported below
            while (fault := _interrupt_once(folder, files, places)) is not None:
                found += [fault] if fault else []
    finally:
        gradual.SHARE, sys.unraisablehook, gc.callbacks[:] = share, hook, callbacks
    return found, len(places)


def _interrupt_once(folder, files, places):
    """Return the fault at the next new place: "" for none, and None if no place is left."""
    prefixes, where = tuple(f"{PACKAGE}/{file}" for file in files), []

    def profile(frame, event, _):
        if event in ("call", "c_return") and (place := _new_place(frame, event, prefixes, places)):
            where.append(place)
            raise KeyboardInterrupt

    for path in Path(folder).glob("*.*"):
        path.unlink()
    tiers.opened.reset()
    tuner.reset()
    try:
        sys.setprofile(profile)
        try:
            tune()
        finally:
            sys.setprofile(None)
    except KeyboardInterrupt:  # look while the traceback lives, as a notebook keeps it
        # A gradual search that is between two steps rightly keeps its claim.
        fault = _held(folder, "locks/[ds]*") or _stuck() or _held(folder, "locks/*")
    except Exception:
        fault = f"it became {traceback.format_exc(limit=-1)}"
    else:
        fault = "it was lost"
    if not where:
        assert fault == "it was lost", fault
        return None
    return fault and f"Ctrl-C at {where[0]}: {fault}"


def _stuck():
    try:
        tune()
    except Exception as error:
        return f"the next call raised {error!r}"
    return ""


def _new_place(frame, event, prefixes, places):
    """Name a new place in the files, or in a library's function that they have called."""
    own = frame if frame.f_code.co_filename.startswith(PACKAGE) else frame.f_back
    if not own.f_code.co_filename.startswith(prefixes):
        return None
    if event == "call" and dis.opname[frame.f_code.co_code[frame.f_lasti]] != "RESUME":
        return None  # a generator is being closed, which by itself runs no handler
    place = (frame.f_code, frame.f_lasti, own.f_code, own.f_lasti)
    if place in places:
        return None
    places.add(place)
    return f"{own.f_code.co_filename}:{own.f_lineno}, in {frame.f_code.co_qualname}"


def _held(folder, pattern):
    """Say which lock another thread or process cannot take, if any."""
    turn, taken = tuner.turn(backends.host()), []
    other = threading.Thread(target=if_free, args=(turn, lambda: taken.append(True)))
    other.start()
    other.join()
    if not taken:
        turn.release()
        return "the device's turn is held"
    try:
        for path in [*Path(folder).glob(pattern), *Path(folder).glob("*.jsonl")]:
            with path.open("ab") as file:
                portalocker.lock(file, portalocker.LOCK_EX | portalocker.LOCK_NB)
        with closing(sqlite3.connect(Path(folder, "cache.sqlite"), timeout=0)) as connection:
            connection.execute("BEGIN EXCLUSIVE")
    except (portalocker.LockException, sqlite3.OperationalError) as error:
        return f"a file is locked: {error!r}"
    return ""


def main():
    failed = False
    for on_miss in ("tune", "gradual"):
        with tempfile.TemporaryDirectory() as folder:
            found, places = faults(folder, on_miss)
        print(*found, f"{on_miss}: {len(found)} faults at {places} places", sep="\n", flush=True)
        failed |= bool(found)
    return failed


if __name__ == "__main__":
    sys.exit(main())
