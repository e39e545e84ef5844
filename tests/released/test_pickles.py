"""What users pickled with commit 89daa13 loads and works. ``make.py`` tells what the files hold."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

import convtune as ct
from tests.support import counting

HERE = Path(__file__).parent
# Each public error and warning, with the built-in class that programs may catch it by.
BASES = {
    "ArgumentError": ValueError,
    "ArgumentTypeError": TypeError,
    "CacheError": OSError,
    "CacheMissError": LookupError,
    "CacheWarning": UserWarning,
    "ConvtuneError": Exception,
    "DeviceError": RuntimeError,
    "OutOfMemoryError": MemoryError,
    "TuningError": RuntimeError,
    "TuningWarning": UserWarning,
}


def load(name):
    return pickle.loads((HERE / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("tensor", ct.TensorDescriptor((1, 5, 5, 2), "float32", "NHWC")),
        ("filter", ct.FilterDescriptor((3, 3, 3, 2), "float32", "NHWC")),
        ("half", ct.TensorDescriptor((1, 2, 7), "bfloat16")),
        ("convolution", ct.ConvolutionDescriptor(((1, 0), (0, 2)), (2, 1), 1, 1, "convolution")),
        ("same", ct.ConvolutionDescriptor(padding="same", dilation=2, groups=2)),
        ("measurement", ct.Measurement("lean", 1.05e-3, 0, 1e-5, 7, ("heuristic",))),
    ],
)
def test_a_value_is_the_same_as_a_new_one(name, expected):
    found = load("values")[name]
    assert (found, hash(found), repr(found)) == (expected, hash(expected), repr(expected))


def test_descriptors_make_a_plan():
    values = load("values")
    plan = ct.plan_forward(values["tensor"], values["filter"], values["convolution"], device="cpu")
    y = plan(np.ones((1, 5, 5, 2), "float32"), np.ones((3, 3, 3, 2), "float32"))
    taps_inside = np.outer([2, 3], [3, 3, 3, 2, 1])
    np.testing.assert_allclose(y, np.broadcast_to(2 * taps_inside[..., None], (1, 2, 5, 3)), 1e-5)


def test_measurements_can_be_chosen_from():
    values = load("values")
    assert ct.choose([ct.Measurement("fast", 1e-3, 2**20), values["measurement"]]).workspace == 0
    fastest = min(measurement.time for measurement in values["searched"])
    assert ct.choose(values["searched"], tolerance=0).time == fastest


def test_stats_are_read_by_attribute_and_by_key():
    stats = load("values")["stats"]
    assert type(stats) is type(ct.stats())
    assert (stats.hits, stats.misses, stats["tuned"]) == (0, 1, 1)
    assert dict(stats)["tuning_seconds"] == stats.tuning_seconds > 0


@pytest.mark.parametrize("name", BASES)
def test_an_error_keeps_its_class_and_message(name):
    error = load("errors")[name]
    assert (type(error), str(error)) == (getattr(ct, name), f"a {name}")
    assert isinstance(error, BASES[name])


def test_a_singular_matrix_error_keeps_its_indices():
    error = load("errors")["LinAlgError"]
    assert (type(error), error.indices) == (ct.linalg.LinAlgError, [1, 4])
    assert isinstance(error, np.linalg.LinAlgError)


def test_a_conversion_warning_keeps_its_layers():
    pytest.importorskip("torch")
    from convtune.torch import ConversionWarning

    warning = load("model")["warning"]
    assert (type(warning), warning.left_alone) == (ConversionWarning, {"head": "it is quantized"})


@pytest.mark.parametrize("saver", ["pickle", "torch.save"])
def test_a_converted_model_runs_through_convtune_and_trains(saver):
    torch = pytest.importorskip("torch")
    saved = (
        load("model") if saver == "pickle" else torch.load(HERE / "model.pt", weights_only=False)
    )
    model, x = saved["model"], saved["x"]
    with ct.settings(on_miss="heuristic"):
        with counting() as grown:
            y = model(x)
        assert grown.misses == 4
        torch.testing.assert_close(y, saved["y"])
        y.sum().backward()
        torch.testing.assert_close([p.grad for p in model.parameters()], saved["gradients"])
        for again in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert repr(again).count("convtune") == 4
            torch.testing.assert_close(again(x), saved["y"])


def test_an_optimized_module_of_format_1_runs_and_takes_other_weights():
    torch = pytest.importorskip("torch")
    saved = torch.load(HERE / "optimized1" / "model.pt", weights_only=False)
    fast, (first, second) = saved["module"], saved["inputs"]
    with ct.settings(on_miss="heuristic"):
        with counting() as grown:
            results = [fast(first), fast(x=second, scale=1.0)]
        fast.load_state_dict(saved["other"])
        results.append(fast(first))
    assert grown.misses == 4
    torch.testing.assert_close([(y.logits, y.more.rows) for y in results], saved["results"])
    assert (results[0].more.kind.name, fast.config.more) == ("NIGHT", {"labels": ["a", "b", "c"]})
    with pytest.raises(ct.ArgumentError, match=r"x.shape\[0\] is 5"):
        fast(torch.ones(5, 2, 4, 5))
