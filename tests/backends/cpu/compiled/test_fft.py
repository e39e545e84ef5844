"""The compiled FFT, in every build that this CPU can run."""

import numpy as np
import pytest

from convtune import backends
from convtune.backends.cpu.compiled import library
from convtune.core.lengths import fast_length
from convtune.errors import UnsupportedError
from convtune.tuning.verify.trial import Trial
from tests.backends.cpu.compiled.cases import fft_case, fft_name
from tests.backends.cpu.support import needs_kernels
from tests.devices import Cpu
from tests.support import problem

pytestmark = needs_kernels


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_random_problems(each_build, dtype):
    host = backends.host()
    for seed in range(45):
        case, name = fft_case(seed, dtype)
        expected, (_, found) = case.expected(), case.run(Cpu(), name)
        bound = 12 * np.finfo(dtype).eps * max(1, np.abs(expected).max())
        np.testing.assert_allclose(found, expected, rtol=0, atol=bound, err_msg=f"{name} on {case}")
        # Again on a poisoned workspace, between guards.
        posed = case.problem._replace(frozen=seed % 4 == 0)
        candidate = host.build(posed, name)
        assert Trial(host, posed, candidate.workspace).fault(candidate) is None, (name, case)


@pytest.mark.parametrize(
    ("x", "w"),
    [
        ((10**6,), (4001,)),
        ((512, 512), (63, 63)),
        ((64, 64, 64), (15, 15, 15)),
        ((9, 9000), (1, 999)),
    ],
)
def test_it_is_the_heuristic_for_a_large_kernel(x, w):
    posed, host = problem("forward", (1, 1, *x), (1, 1, *w)), backends.host()
    first = next(host.candidates(posed, "normal", 2**30))
    assert first.name.startswith("native:fft,") and first.notes == ("fft",)
    assert host.build(posed, first.name).workspace == first.workspace < 5 * 2**20 * host.threads


@pytest.mark.parametrize(
    ("lengths", "change"),
    [
        ((1, 8, 32), {}),  # shorter than the kernel
        ((1, 14, 32), {}),
        ((1, 16, 24), {}),
        ((1, 2**20, 2**20), {}),
        ((1, 16, 32), {"stride": (1, 2)}),
        ((1, 16, 32), {"dilation": (2, 1)}),
        ((1, 16, 32), {"pass_": "backward_data"}),
        ((1, 16, 32), {"dtype": "float16"}),
        ((1, 16, 32), {"x": (1, 17, 40, 40), "w": (1, 17, 9, 9)}),
    ],
)
def test_what_it_cannot_run_is_refused(lengths, change):
    posed = problem("forward", (1, 1, 40, 40), (1, 1, 9, 9))
    assert library.load("float32") and backends.host().build(posed, fft_name((1, 16, 32)))
    with pytest.raises(UnsupportedError):
        backends.host().build(posed._replace(**change), fft_name(lengths))


def test_fast_lengths():
    smooth = [n for n in range(1, 1100) if pow(30, 11, n) == 0]
    for least in range(1, 1000):
        assert fast_length(least) == min(n for n in smooth if n >= least)
