"""The real cuDNN, planning for GPUs that are not there."""

import json

import pytest

from convtune import workloads
from convtune.backends.cuda.cudnn import errata
from convtune.backends.cuda.cudnn.binding import load_library
from convtune.backends.cuda.cudnn.constants import Attr, Heuristic
from convtune.backends.cuda.cudnn.engines import Graph
from convtune.backends.cuda.cudnn.errata import Platform
from convtune.backends.cuda.cudnn.models import MODELS, describe, offline_planner
from convtune.backends.cuda.cudnn.planner import typical_scalars
from convtune.errors import DeviceError, UnsupportedError
from convtune.problem import PASSES, Epilogue
from tests.support import DTYPES, ROOT, problem
from tests.test_cli import run

pytestmark = pytest.mark.cudnn

X, W = (8, 64, 56, 56), (64, 64, 3, 3)


def rebuilt_candidates(planner, posed):
    """Return the candidates, having checked that each name rebuilds to the same workspace."""
    candidates = list(planner.candidates(posed))
    assert candidates, posed
    assert len({built.name for built in candidates}) == len(candidates)
    for built in candidates:
        again = planner.build(posed, built.name, *typical_scalars(posed))
        assert (again.name, again.workspace, again.notes) == (
            built.name,
            built.workspace,
            built.notes,
        )
    return candidates


@pytest.mark.parametrize("gpu_model", ["a100", "h100"])
@pytest.mark.parametrize(
    "config", sorted((ROOT / "configs").glob("*.toml")), ids=lambda path: path.stem
)
def test_every_problem_of_configs_plans_and_rebuilds(config, gpu_model):
    planner = offline_planner(gpu_model)
    for job in workloads.load([config]):
        rebuilt_candidates(planner, job.problem)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gpu_model", MODELS)
def test_every_model_dtype_order_and_pass(gpu_model, dtype):
    if gpu_model == "b200" and load_library().cudnnGetVersion() < 91900:
        with pytest.raises(DeviceError, match=r"sm_100.*upgrade.*>=9\.19"):
            offline_planner(gpu_model)
        return
    planner = offline_planner(gpu_model)
    for pass_ in PASSES:
        for order in ("NCHW", "NHWC"):
            posed = problem(pass_, X, W, dtype, order, 1, tf32=order == "NHWC")
            if (gpu_model, dtype) == ("t4", "bfloat16"):
                assert list(planner.candidates(posed)) == []
            else:
                assert any(
                    "nondeterministic" not in b.notes for b in rebuilt_candidates(planner, posed)
                )


@pytest.mark.parametrize("pass_", PASSES)
def test_past_2_to_the_31_elements(pass_):
    geometry = {"stride": (1, 2, 2), "padding": ((0, 0), (3, 3), (3, 3))}
    posed = problem(pass_, (42, 3, 64, 224, 224), (64, 3, 1, 7, 7))._replace(**geometry)
    assert max(posed.sizes) == 4 * 2_157_969_408
    plan = rebuilt_candidates(offline_planner("h100"), posed)[0].plan
    tensors = json.loads(plan.descriptor.text(Attr.EXECUTION_PLAN_JSON_REPRESENTATION))[
        "operationGraph"
    ]["tensors"]
    assert max(tensor["dim"][0] * tensor["stride"][0] for tensor in tensors) == 2_157_969_408


def notes_of(posed):
    return {note for built in offline_planner("h100").candidates(posed) for note in built.notes}


def test_tensor_cores_serve_float32_only_with_tf32():
    assert "tensor_core" not in notes_of(problem("forward", X, W))
    assert "tensor_core" in notes_of(problem("forward", X, W, tf32=True))
    assert "tensor_core" in notes_of(problem("forward", X, W, "float16"))


def test_an_engine_that_reduces_in_float16_is_offered_by_cudnn_and_never_by_us():
    planner, posed = (
        offline_planner("h100"),
        problem("backward_filter", X, W, "float16", "NHWC", aligned=False),
    )
    graph = Graph(planner.target, posed, 1.0, 0.0)
    offered = {c.name for mode in Heuristic for c in graph.suggested(mode)}
    dropped = offered - {built.name for built in planner.candidates(posed)}
    assert dropped
    for name in dropped:
        with pytest.raises(UnsupportedError, match="reduced_precision_reduction"):
            planner.build(posed, name, 1.0, 0.0)


def test_fused_and_unfused_forms_are_both_candidates():
    for epilogue in (
        Epilogue(bias=True, activation="relu"),
        Epilogue(activation="relu"),
        Epilogue(True, True, True),
    ):
        built = rebuilt_candidates(
            offline_planner("h100"), problem("forward", X, W, "float16", "NHWC", epilogue=epilogue)
        )
        assert built[0].form.fused
        assert not all(candidate.form.fused for candidate in built)


def test_exhaustive_effort_adds_engines():
    planner, posed = offline_planner("h100"), problem("forward", X, W, "float16", "NHWC", 1)
    engines = [
        {b.config.engine for b in planner.candidates(posed, every)} for every in (False, True)
    ]
    assert engines[0] < engines[1]


def test_an_erratum_holds_for_the_heuristics_and_for_a_stored_name():
    planner = offline_planner("a100")
    posed = problem("backward_data", (2, 32, 8, 16, 16), (32, 32, 3, 3, 3), "bfloat16", "NHWC", 1)
    assert 23 not in {built.config.engine for built in planner.candidates(posed, every_engine=True)}
    with pytest.raises(UnsupportedError, match="engine 23 is unsafe"):
        planner.build(posed, "eng23", 1.0, 0.0)


def test_1d_backward_filter_with_unequal_padding_is_padded_by_hand():
    posed = problem("backward_filter", (2, 8, 20), (8, 8, 4))._replace(padding=((1, 2),))
    built = rebuilt_candidates(offline_planner("h100"), posed)
    assert all(
        candidate.form.padded and candidate.workspace >= 2 * 8 * 23 * 4 for candidate in built
    )


def test_errata_hold_for_their_versions_only():
    flat, volume = problem("forward", X, W), problem("forward", (1, 8, 5, 7, 13), (8, 8, 3, 1, 1))

    def barred(cudnn, cublas, capability, posed, engine):
        return errata.known_fault(Platform(cudnn, cublas, capability), posed, engine) is not None

    assert [barred(v, (13,), 90, volume, 23) for v in (91002, 91400, 91500)] == [True, True, False]
    assert not barred(91002, (13,), 90, flat, 23)
    assert [barred(92900, v, 120, flat, 58) for v in ((13, 6, 0), (13, 6, 1))] == [True, False]
    assert not barred(92900, (12, 9, 0), 90, flat, 63)
    notes = [errata.missing_notes(Platform(v, (13,), 86), flat, 5) for v in (92300, 92400)]
    assert notes == [("nondeterministic",), ()]


@pytest.mark.parametrize(
    "name", ["", "eng", "eng999", "eng0_k999=1", "eng1_k2=-99999", "fused:eng0", "im2col", "eng0 "]
)
def test_a_name_that_is_no_candidate(name):
    with pytest.raises(UnsupportedError):
        offline_planner("h100").build(problem("forward", X, W), name, 1.0, 0.0)


@pytest.fixture
def layer(tmp_path):
    path = tmp_path / "layer.toml"
    path.write_text(
        "[[conv]]\ninput = [64, 56, 56]\nfilters = 64\nkernel = 3\ndtype = 'bfloat16'\n"
    )
    return path


def test_the_plan_command(layer, tmp_path, cache_dir):
    results = json.loads(run("plan", layer, "--gpu", "H100", "--json").stdout)
    assert [result["pass"] for result in results] == list(PASSES)
    first = results[0]["candidates"][0]
    assert first["algorithm"].startswith(f"eng{first['engine']}")
    assert first["algorithm"] in run("plan", layer, "--gpu", "h100").stdout
    (tmp_path / "card.json").write_text(json.dumps(describe(MODELS["h100"])), "utf-8-sig")
    assert (
        json.loads(run("plan", layer, "--gpu", tmp_path / "card.json", "--json").stdout) == results
    )
    limited = json.loads(
        run("plan", layer, "--gpu", "h100", "--json", "--workspace-limit", "0").stdout
    )
    assert {c["workspace"] for result in limited for c in result["candidates"]} == {0}
    assert "no candidate" in run("plan", layer, "--gpu", "t4", code=1).stderr
    assert not cache_dir.exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "did you mean 'h100'"),
        ("{", "as JSON"),
        ("[]", "one object"),
        ("{}", "deviceVer is None"),
        (
            json.dumps(describe(MODELS["h100"]) | {"maxGridSize": "large"}),
            "not a device description",
        ),
    ],
)
def test_the_plan_command_with_a_bad_gpu(layer, tmp_path, text, message):
    card = "h101"
    if text is not None:
        (card := tmp_path / "card.json").write_text(text)
    assert message in run("plan", layer, "--gpu", card, code=2).stderr
