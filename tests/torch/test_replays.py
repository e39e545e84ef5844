"""An optimized module repeats its launches between buffers, for as long as nothing has changed."""

import pytest

import convtune as ct
from convtune.backends.cpu.compiled import launches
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
    bound, bind = [], TensorPlan.bind
    monkeypatch.setattr(TensorPlan, "bind", lambda *given: bound.append(1) or bind(*given))
    for length in (20, 300, 15):
        for x in torch.randn(5, 1, 4, length):
            bound.clear()
            with counting() as grown:
                assert_close(fast(x), model(x))
        # Only the first layer, which reads the caller's tensor, and the last are planned anew.
        assert (len(bound), grown.misses) == (2, 5)
    with ct.settings(on_miss="error"), pytest.raises(ct.CacheMissError):
        fast(x)


@pytest.mark.skipif(not launches.has_layers("float32"), reason="it needs the compiled kernels")
def test_a_new_size_is_planned_before_any_of_it_runs(monkeypatch):
    ct.configure(on_miss="heuristic", exclude="onednn* im2col* tap* band* fft winograd gemm*")
    model = torch.nn.Sequential(*(torch.nn.Conv1d(16, 16, 3) for _ in range(5)))
    free = ({2: torch.export.Dim.AUTO},)
    fast = ctt.optimize(model.requires_grad_(False), torch.ones(1, 16, 60), dynamic_shapes=free)
    for x in torch.ones(2, 1, 16, 60):
        fast(x)
    runs, run = [], launches.run
    monkeypatch.setattr(launches, "run", lambda *given: runs.append(1) or run(*given))
    monkeypatch.setattr(TensorPlan, "run_on_views", None)
    for x in torch.randn(3, 1, 16, 59):
        with counting() as grown:
            assert_close(fast(x), model(x))
        assert grown.misses == 5
    assert len(runs) == 3
