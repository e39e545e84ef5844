"""Run SciPy's installed tests on convtune's functions: ``python -m tests.scipy_suite``.

The functions replace SciPy's own before its tests are imported. Only the tests that call one of
them count. Failures are grouped by their error, with the numbers left out. Further arguments
go to pytest, such as ``-k fftconvolve``. It takes about a minute.

Where a test expects an error, any of convtune's will do, and no warning is expected. Otherwise such
a test would stop before its remaining values. ``--strictly`` keeps SciPy's classes and wording.
"""

import functools
import re
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import nullcontext
from pathlib import Path

import pytest
import scipy.ndimage
import scipy.signal

import convtune as ct
from convtune import ndimage, signal

FILES = {
    (scipy.signal, signal): "tests/test_signaltools.py",
    (scipy.ndimage, ndimage): "tests/test_filters.py",
}
NAMES = "convol or correl or gauss or multiple_modes or valid_origins or orders or filter_"


class Adapter:
    def __init__(self):
        self.called, self.outcomes, self.kinds = None, Counter(), defaultdict(list)
        for theirs, ours in FILES:
            for name in ours.__all__:
                setattr(theirs, name, self.noting(getattr(ours, name), getattr(theirs, name)))

    def noting(self, function, original):
        @functools.wraps(original)  # SciPy's tests read its own decorations
        def call(*args, **kwargs):
            self.called = function.__module__
            return function(*args, **kwargs)

        # Its table of the functions' array libraries is by identity.
        from scipy._lib._array_api import xp_capabilities_table as table

        if original in table:
            table[call] = table[original]
        return call

    def pytest_runtest_setup(self):
        self.called = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        if report.when == "call" and self.called:
            self.outcomes[self.called, report.outcome] += 1
            if report.failed:
                self.kinds[_kind(call.excinfo.value)].append(item.name)
        return report


def _kind(error):
    lines = [line for line in str(error).splitlines() if line.strip()] or [""]
    line = re.sub(r"\bu?int(8|16|32)\b|uint64", "intN", lines[0])
    return f"{type(error).__name__}: " + re.sub(r"\(.*?[\d,]\)|\b\d[\d.e-]*", "N", line)[:110]


def _raises(expected, *arguments, match=None, raises=pytest.raises, **options):
    kinds = expected if isinstance(expected, tuple) else (expected,)
    return raises((*kinds, ct.ArgumentError, ct.ArgumentTypeError), *arguments, **options)


def main():
    adapter, more = Adapter(), [word for word in sys.argv[1:] if word != "--strictly"]
    if more == sys.argv[1:]:
        pytest.raises, pytest.warns = _raises, lambda *_, **__: nullcontext()
    paths = [str(Path(theirs.__file__).parent / name) for (theirs, _), name in FILES.items()]
    options = ["-qq", "--tb=no", "-rN", "-p", "no:cacheprovider", "-W", "ignore", "-k", NAMES]
    with tempfile.TemporaryDirectory() as folder, ct.settings(cache_dir=folder):
        pytest.main([*paths, *options, "--rootdir", folder, *more], [adapter])
    print(f"\nSciPy {scipy.__version__}")
    for (module, outcome), count in sorted(adapter.outcomes.items()):
        print(f"{count:5} {outcome} for {module}")
    for kind, tests in sorted(adapter.kinds.items(), key=lambda item: -len(item[1])):
        names = ", ".join(dict.fromkeys(test.partition("[")[0] for test in tests))
        print(f"{len(tests):5} {kind}\n      in {names}")


if __name__ == "__main__":
    main()
