"""An optimized module repeats its launches between buffers, for as long as nothing has changed."""

import pytest

import convtune as ct
from tests.support import counting

torch = pytest.importorskip("torch")

import convtune.torch as ctt  # noqa: E402
from convtune.torch.kernel import TensorPlan  # noqa: E402
from tests.torch.networks import assert_close  # noqa: E402


def test_replays_follow_the_input_its_shape_and_the_settings(monkeypatch):
    ct.configure(on_miss="heuristic", exclude="im2col* tap* band* fft winograd gemm*")
    layers = (torch.nn.Conv1d(a, b, 3) for a, b in [(4, 8), (8, 40), (40, 8), (8, 8), (8, 2)])
    model = torch.nn.Sequential(*layers).requires_grad_(False)
    fast = ctt.optimize(model, torch.ones(1, 4, 20), dynamic_shapes=({2: torch.export.Dim.AUTO},))
    launches, bind = [], TensorPlan.bind
    monkeypatch.setattr(TensorPlan, "bind", lambda *given: launches.append(1) or bind(*given))
    for length in (20, 300, 15):
        for x in torch.randn(5, 1, 4, length):
            launches.clear()
            with counting() as grown:
                assert_close(fast(x), model(x))
        # Only the first layer, which reads the caller's tensor, and the last are planned anew.
        assert (len(launches), grown.misses) == (2, 5)
    with ct.settings(on_miss="error"), pytest.raises(ct.CacheMissError):
        fast(x)
