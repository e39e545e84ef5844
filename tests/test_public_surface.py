"""The names, signatures, settings, commands and JSON keys that were released.

Programs rely on every line here. A line may gain a name; none may change or go.
"""

import importlib
import inspect
import json

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

import convtune as ct
from convtune import config
from convtune.cli import app
from convtune.tuning.verify import selftest

GEOMETRY = "padding=0, stride=1, dilation=1, groups=1, mode='cross_correlation'"
SHARED = f"{GEOMETRY}, layout='NCHW', out=None"
FUSED = "bias=None, activation=None, negative_slope=0.01"
EIGHT_BITS = f"{GEOMETRY}, layout='NCHW', dtype=None, x_zero_point=0, y_zero_point=0"
FORWARD = f"{FUSED}, z=None, alpha=1.0, beta=None, {EIGHT_BITS}, out=None"
BACKWARD = f"alpha=1.0, beta=0.0, {SHARED}"
PLAN = "conv=None, *, algorithm=None, device=None"
SOLVER = "*, overwrite_a=False, out=None, check=True"
TORCH = "input, weight, bias=None, stride=1, padding=0"

# A signature for what users call, and the bases for what they catch.
NAMES = {
    "convtune": {
        "conv_forward": f"(x, w, conv=None, *, {FORWARD})",
        "conv_backward_data": f"(dy, w, x_shape, conv=None, *, {BACKWARD})",
        "conv_backward_filter": f"(x, dy, w_shape, conv=None, *, {BACKWARD})",
        "conv_backward_bias": "(dy, *, layout='NCHW')",
        "conv_transpose": f"(x, w, conv=None, *, bias=None, output_padding=0, {SHARED})",
        "plan_forward": f"(x, w, {PLAN}, {FORWARD})",
        "plan_backward_data": f"(dy, w, x_shape, {PLAN}, {BACKWARD})",
        "plan_backward_filter": f"(x, dy, w_shape, {PLAN}, {BACKWARD})",
        "FrozenConv": "(w, conv=None, *, bias=None, alpha=1.0, activation=None, "
        f"negative_slope=0.01, transposed=False, output_padding=0, {EIGHT_BITS}, beta=1.0)",
        "ConvolutionDescriptor": f"({GEOMETRY}, allow_tf32=None)",
        "TensorDescriptor": "(shape, dtype, layout='NCHW', order=None)",
        "FilterDescriptor": "(shape, dtype, layout='NCHW', order=None)",
        "vjp": "(function, /, *args, wrt=None, **kwargs)",
        "matmul": "(a, b, *, transpose_a=False, transpose_b=False, alpha=1.0, beta=0.0, out=None)",
        "choose": "(measurements, tolerance=0.1, workspace_limit=None)",
        "Measurement": "(algorithm, time, workspace, spread=0.0, samples=1, notes=())",
        "configure": "(**given)",
        "settings": "(**given)",
        "stats": "()",
        "devices": "()",
        "warm": "(workload, *, device='auto', batch=None, dtype=None, layout=None, passes=None, "
        "dim=None, shard=None, ray=None, time_limit=None, retune=False, output=None, threads=None, "
        "force=False)",
        "Plan": None,  # only the planning functions make one
        "cache": None,
        "linalg": None,
        "ConvtuneError": (Exception,),
        "ArgumentError": (ct.ConvtuneError, ValueError),
        "ArgumentTypeError": (ct.ConvtuneError, TypeError),
        "CacheError": (ct.ConvtuneError, OSError),
        "CacheMissError": (ct.ConvtuneError, LookupError),
        "DeviceError": (ct.ConvtuneError, RuntimeError),
        "OutOfMemoryError": (ct.ConvtuneError, MemoryError),
        "TuningError": (ct.ConvtuneError, RuntimeError),
        "CacheWarning": (UserWarning,),
        "TuningWarning": (UserWarning,),
    },
    "convtune.cache": {
        "entries": "()",
        "export": "(path, *, force=False)",
        "load": "(*sources)",
        "merge": "(sources, output, *, force=False)",
        "pull": "(url)",
        "push": "(url)",
    },
    "convtune.linalg": {
        "inv": f"(a, {SOLVER})",
        "solve": f"(a, b, {SOLVER})",
        "lstsq": f"(a, b, {SOLVER})",
        "lu_factor": "(a, *, overwrite_a=False, check=True)",
        "lu_solve": "(lu_and_piv, b, *, out=None, check=True)",
        "solve_triangular": "(a, b, lower=False, *, transpose=False, out=None, check=True)",
        "cholesky": "(a, *, check=True)",
        "cho_solve": "(l, b, *, out=None, check=True)",
        "det": "(a)",
        "slogdet": "(a)",
        "qr": "(a, *, overwrite_a=False)",
        "LinAlgError": (ct.ConvtuneError, np.linalg.LinAlgError),
    },
    "convtune.signal": {
        **dict.fromkeys(
            ("convolve", "correlate"), "(in1, in2, mode='full', method='auto', *, boundary='fill')"
        ),
        **dict.fromkeys(("fftconvolve", "oaconvolve"), "(in1, in2, mode='full', axes=None)"),
        **dict.fromkeys(
            ("convolve2d", "correlate2d"), "(in1, in2, mode='full', boundary='fill', fillvalue=0)"
        ),
    },
    "convtune.ndimage": {
        **dict.fromkeys(
            ("convolve", "correlate"),
            "(input, weights, output=None, mode='reflect', cval=0.0, origin=0, *, axes=None)",
        ),
        **dict.fromkeys(
            ("convolve1d", "correlate1d"),
            "(input, weights, axis=-1, output=None, mode='reflect', cval=0.0, origin=0)",
        ),
        "gaussian_filter": "(input, sigma, order=0, output=None, mode='reflect', cval=0.0, "
        "truncate=4.0, *, radius=None, axes=None)",
    },
    "convtune.torch": {
        **{f"conv{n}d": f"({TORCH}, dilation=1, groups=1)" for n in (1, 2, 3)},
        **{
            f"conv_transpose{n}d": f"({TORCH}, output_padding=0, groups=1, dilation=1)"
            for n in (1, 2, 3)
        },
        "matmul": "(input, other)",
        "inv": "(A)",
        "solve": "(A, B, *, left=True)",
        "qr": "(A, mode='reduced')",
        "cholesky": "(A, *, upper=False)",
        "det": "(A)",
        "slogdet": "(A)",
        "compare": "(model, /, *example_inputs, **keyword_inputs)",
        "optimize": "(model, /, *example_inputs, dynamic_shapes=None, cuda_graphs=None, "
        "**keyword_inputs)",
        "revert": "(model, layers=None)",
        "convert": "(model)",
        "workload": "(model, /, *example_inputs, **keyword_inputs)",
        "ConversionWarning": (UserWarning,),
    },
}

# The default, and another value as text and as parsed. None is "automatic" or "not given".
SETTINGS = {
    "tolerance": (0.1, "0.25", 0.25),
    "workspace_limit": (None, "2KiB", 2048),
    "deterministic": (False, "1", True),
    "allow_tf32": (None, "true", True),
    "on_miss": ("tune", "nearest", "nearest"),
    "effort": (None, "exhaustive", "exhaustive"),
    "cache_dir": (None, "off", "off"),
    "shared": ((), "s3://a,gs://b", ("s3://a", "gs://b")),
    "record": (None, "off", "off"),
    "exclude": (None, "winograd fft", ("fft", "winograd")),
    "threads": (None, "3", 3),
}
SETTING_FLAGS = (
    "--tolerance --workspace-limit --deterministic/--no-deterministic "
    "--allow-tf32/--no-allow-tf32 --on-miss --effort --exclude --threads "
    "--cache-dir --shared --record"
)
LINE = "environment pass problem generation rejections effort workspace_limit measurements skipped"
OVERRIDES = "--batch --dtype --layout --passes --dim"
FILTERS = "--pass/--passes --device --from"
# Each also takes --json and the settings. A "!" marks a required option.
COMMANDS = {
    "warm": f"WORKLOAD... --device=auto {OVERRIDES} --shard --ray --time-limit --retune "
    "--output/-o --force --table",
    "check": f"WORKLOAD... --device=auto {OVERRIDES} --shard --like",
    "verify": f"[WORKLOAD...] --device=all {OVERRIDES} --fix",
    "plan": f"WORKLOAD... --gpu! {OVERRIDES}",
    "show": f"[TEXT...] {FILTERS}",
    "explain": f"TEXT... {FILTERS}",
    "report": f"--output/-o! [WORKLOAD...] {FILTERS} --batch --dtype --layout --dim --force",
    "export": "FILE --force",
    "import": "FILE...",
    "merge": "FILE... --output/-o! --force",
    "diff": "A B --exit-code",
    "push": "URL",
    "pull": "URL",
    "prune": "--foreign --dry-run",
    "clear": "--yes/-y",
    "doctor": "--device-json",
}


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return str(inspect.Signature(bare))


def attributes(value):
    return {name for name in dir(value) if not name.startswith("_")}


def words(text):
    return set(text.split())


@pytest.mark.parametrize("name", NAMES)
def test_names_and_signatures(name):
    if name == "convtune.torch":
        pytest.importorskip("torch")
    module, pinned = importlib.import_module(name), NAMES[name]
    assert sorted(module.__all__) == sorted(pinned)
    for attribute, expected in pinned.items():
        value = getattr(module, attribute)
        if expected is not None:
            found = value.__bases__ if isinstance(expected, tuple) else signature(value)
            assert found == expected, attribute


def test_completion_offers_only_the_public_names():
    assert attributes(ct) == set(ct.__all__)


def test_the_attributes_of_descriptors_measurements_and_stats():
    for kind in (ct.TensorDescriptor, ct.FilterDescriptor):
        assert attributes(kind((1, 1), "float32")) == words("shape dtype layout order of")
        assert signature(kind.of) == "(array, layout='NCHW')"
    conv = ct.ConvolutionDescriptor()
    assert attributes(conv) == words("padding stride dilation groups mode allow_tf32 output_shape")
    assert signature(conv.output_shape) == "(x, w)"
    figures = words("algorithm time workspace spread samples notes")
    assert attributes(ct.Measurement("a", 1.0, 0)) == figures
    assert set(ct.stats()) == words("hits misses tuned tuning_seconds")
    assert attributes(ct.stats()) == {*ct.stats(), *words("get items keys values")}
    assert attributes(ct.linalg.LinAlgError("")) - attributes(ValueError()) == {"indices"}


def test_the_attributes_and_calls_of_plans():
    x = np.ones((1, 1, 1), "float32")
    with ct.settings(on_miss="heuristic"):
        plans = {
            "(x, w, bias=None, z=None, out=None)": ct.plan_forward(x, x),
            "(dy, w, out=None)": ct.plan_backward_data(x, x, x.shape),
            "(x, dy, out=None)": ct.plan_backward_filter(x, x, x.shape),
        }
    for call, plan in plans.items():
        assert isinstance(plan, ct.Plan)
        assert attributes(plan) == words("algorithm workspace measurements source")
        assert signature(plan) == call


def test_what_loading_a_bundle_returns(tmp_path):
    assert ct.cache.export(tmp_path / "empty.jsonl") == 0
    for read in (ct.cache.load, ct.cache.pull):
        assert attributes(read(tmp_path / "empty.jsonl")) == words("entries added updated refused")


def test_settings_with_their_defaults_and_variables(monkeypatch):
    monkeypatch.delenv("CONVTUNE_CACHE_DIR")
    defaults = {name: row[0] for name, row in SETTINGS.items()}
    assert config.current()._asdict() == defaults | {"plan_dir": None}  # for workers, not users
    for name, (_, text, _) in SETTINGS.items():
        monkeypatch.setenv(f"CONVTUNE_{name.upper()}", text)
    ct.configure()
    parsed = {name: row[2] for name, row in SETTINGS.items()}
    assert config.current()._asdict() == parsed | {"plan_dir": None}
    assert config.ON_MISS == ("tune", "heuristic", "nearest", "gradual", "error")
    assert config.EFFORTS == ("quick", "normal", "exhaustive")


def usage(command):
    def spelled(p):
        if p.opts[0].startswith("-"):
            default = f"={p.default}" if isinstance(p.default, str) else ""
            return "/".join(p.opts + p.secondary_opts) + default + "!" * p.required
        name = p.metavar + "..." * (p.nargs < 0)
        return name if p.required else f"[{name}]"

    return " ".join(map(spelled, command.params))


def test_commands_and_their_flags():
    root = typer.main.get_command(app)
    assert usage(root) == f"--version {SETTING_FLAGS}"
    assert {name: usage(command) for name, command in root.commands.items()} == {
        name: f"{own} --json {SETTING_FLAGS}" for name, own in COMMANDS.items()
    }


@pytest.fixture
def printed(tmp_path, monkeypatch):
    """A function that runs a command beside a workload of one problem, and returns its JSON."""
    monkeypatch.chdir(tmp_path)
    layer = {"input": [2, 4], "filters": 2, "kernel": 1, "passes": ["forward"]}
    (tmp_path / "one.json").write_text(json.dumps({"conv": [layer]}))

    def run(command):
        result = CliRunner().invoke(app, [*command.split(), "--json"], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    return run


def test_the_keys_of_what_warms_and_inspects(printed):
    counts = words("problems tuned cached missing failed")
    assert set(printed("warm one.json --device cpu --effort quick")) == counts
    assert set(printed("check one.json --device cpu")) == {*counts, "misses"}
    assert set(ct.warm("one.json", device="cpu")) == counts
    (line,), (shown,), (explained,) = ct.cache.entries(), printed("show"), printed("explain x=1")
    assert set(line) == words(LINE)
    assert set(line["measurements"][0]) == words("algorithm time workspace spread samples notes")
    assert set(shown) == {*line, "algorithm"}
    assert set(explained) == {*shown, "name", "why"}
    assert set(printed("report -o page.html")) == words("file problems")


def test_the_keys_of_what_shares(printed):
    printed("export empty.jsonl")
    printed("warm one.json --device cpu --effort quick")
    for command in ("export a.jsonl", "merge a.jsonl -o b.jsonl", "push fleet"):
        assert printed(command) == {"entries": 1}
    for command in ("import a.jsonl", "pull fleet"):
        assert set(printed(command)) == words("entries added updated fit")
    compared = printed("diff a.jsonl empty.jsonl")
    assert set(compared) == words("only_a only_b choice measurements same differences")
    (difference,) = compared["differences"]
    assert set(difference) == words("change pass problem a b")
    assert set(difference["a"]) == words("environment algorithm time workspace")
    assert set(printed("prune")) == words("removed kept damaged other_versions other_hardware")
    assert printed("clear --yes") == {"removed": 1}


def test_the_keys_of_doctor(printed, monkeypatch):
    monkeypatch.setattr(selftest, "PROBLEMS", ())
    report = printed("doctor")
    assert set(report) == words(
        "convtune python packages cudnn settings cache shared devices missing conflicts"
    )
    assert set(report["cache"]) == words("place entries writable")
    assert set(report["devices"][0]) == words("name environment faults")


@pytest.mark.cudnn
def test_the_keys_of_plan(printed):
    planned = printed("plan one.json --gpu h100")[0]
    assert set(planned) == words("problem pass candidates unlisted")
    assert set(planned["candidates"][0]) == words("algorithm engine workspace notes compiled")
