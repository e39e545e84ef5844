"""Whole models against PyTorch and inference engines: ``python -m bench.whole_models``.

Every side has the same weights, input, threads and precision, and its result is checked
against PyTorch's in float32. The sides take turns, with a pause between them so that no idle
thread of one side still spins in the next side's turn. The engines run only on the CPU, and need
onnx, onnxruntime and openvino. Uninstall openvino-telemetry, which OpenVINO does not need.
"""

import argparse
import copy
import importlib.util
import io
import os
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from math import nan
from statistics import geometric_mean, median
from typing import Any

import torch
from torch import Tensor, nn

import convtune as ct
import convtune.torch
from bench.harness import Results, Row, add_run_options, pick_device, timer
from bench.networks import TIMM_SAMPLE, for_inference

# Each case's network and batch. These are judged against the faster engine.
MODELS = {
    name: (name, 1)
    for name in (
        *("resnet50", "densenet121", "efficientnet_b0", "mobilenet_v3", "convnext_tiny"),
        *("segformer_b0", "wav2vec2", "vae_decoder", "diffusion_unet", "segresnet3d", "unet3d"),
    )
}
# These are judged against eager PyTorch.
TRAINING = {
    f"{name}_training": (name, 8) for name in ("resnet18", "resnet50", "unet", "mobilenet_v2")
}
CASES = MODELS | {"mobilenet_v2": ("mobilenet_v2", 1)} | TRAINING
# These run only when ``--cases`` names them.
OTHER_CASES = {
    "hifigan": ("hifigan", 1),
    "resnet50_batch8": ("resnet50", 8),
    "resnet50_bfloat16": ("resnet50", 1),
    "resnet50_batch32_bfloat16": ("resnet50", 32),
    "resnet50_batch32_training": ("resnet50", 32),
    "small": ("small", 4),
    "small_training": ("small", 4),
} | {name: (name, 1) for name in TIMM_SAMPLE}
# Some cases, a summary of their speed-ups, and its target.
TARGETS: list[tuple[str, Any, Callable[[list[float]], float], float]] = [
    ("the models", MODELS, median, 1.25),
    ("the models", MODELS, min, 0.95),
    ("mobilenet_v2", ["mobilenet_v2"], min, 1.15),
    ("the training steps", TRAINING, geometric_mean, 1.6),
    ("the training steps", TRAINING, min, 1.15),
]
# How many times as fast as another side ``optimize`` should be on an H100.
GPU_TARGETS = {
    "resnet50_bfloat16": {"pytorch": 3, "inductor": 1},
    "resnet50_batch32_bfloat16": {"pytorch": 1.5, "inductor": 1},
}
ENGINES = ("onnxruntime", "openvino")
_BOUND = 1e-3  # of the result's norm
_GPU_BOUND = 0.1  # by default PyTorch gives float32 there the digits of TF32
_BFLOAT16_MARGIN = 1.5  # over the error of PyTorch's own bfloat16
_PAUSE = 0.05
_TURN_SECONDS = 0.15
_GPU_WARM_UPS = 10  # ``optimize`` and inductor replay a CUDA graph only after several calls
_GPU_CALLS_IN_A_ROW = 20  # before each wait for the GPU, so that the wait itself hardly counts

Call = Callable[[], Any]


def exported(model: nn.Module, x: Tensor) -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), file, dynamo=False, input_names=["x"])
    return file.getvalue()


def in_engine(engine: str, file: bytes, x: Tensor, precision: str = "f32") -> Call:
    """Return a call of an ONNX file. ONNX Runtime heeds only the precision "exact", for int8."""
    threads, feed = torch.get_num_threads(), {"x": x.numpy()}
    if engine == "onnxruntime":
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read on import
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        if precision == "exact":
            options.add_session_config_entry("session.x64quantprecision", "1")
        session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        return lambda: session.run(None, feed)[0]
    if importlib.util.find_spec("openvino_telemetry"):
        raise SystemExit("run 'pip uninstall openvino-telemetry' first")
    import openvino

    core = openvino.Core()
    config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    request = core.compile_model(core.read_model(file), "CPU", config).create_infer_request()
    return lambda: request.infer([feed["x"]], share_inputs=True, share_outputs=True)[0]


def with_onnxruntime(model: nn.Module, x: Tensor) -> Call:
    return in_engine("onnxruntime", exported(model, x), x)


def with_openvino(model: nn.Module, x: Tensor) -> Call:
    precision = "bf16" if x.dtype == torch.bfloat16 else "f32"
    model, x = copy.deepcopy(model).float(), x.float()  # OpenVINO lowers a float32 model itself
    return in_engine("openvino", exported(model, x), x, precision)


def with_pytorch(model: nn.Module, x: Tensor) -> Call:
    """PyTorch is at its best in channels-last, where it has that format."""
    form = torch.channels_last if x.dim() == 4 else torch.contiguous_format
    model, x = copy.deepcopy(model).to(memory_format=form), x.contiguous(memory_format=form)
    return lambda: model(x)


def with_inductor(model: nn.Module, x: Tensor) -> Call:
    with torch._inductor.config.patch(freezing=True):
        compiled = torch.compile(
            copy.deepcopy(model), mode="reduce-overhead" if x.is_cuda else None
        )
        compiled(x)
    return lambda: compiled(x)


def calling(model: nn.Module, x: Tensor) -> Call:
    return lambda: model(x)


SIDES: dict[str, Callable[[nn.Module, Tensor], Call]] = {
    "optimize": lambda model, x: calling(convtune.torch.optimize(model, x, cuda_graphs=True), x),
    "compile": lambda model, x: calling(torch.compile(model, backend="convtune"), x),
    "convert": lambda model, x: with_pytorch(convtune.torch.convert(copy.deepcopy(model)), x),
    "pytorch": with_pytorch,
    "inductor": with_inductor,
    "onnxruntime": with_onnxruntime,
    "openvino": with_openvino,
}


def training(model: nn.Module, x: Tensor) -> Call:
    """Return a step that gives the loss. On a GPU it runs under autocast, in bfloat16."""
    # With a rate of zero every side keeps the same weights, however often it is timed.
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.0)

    def step() -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.is_cuda):
            scores = model(x)
            loss = nn.functional.cross_entropy(scores, torch.zeros_like(scores[:, 0], dtype=int))
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


TRAINING_SIDES: dict[str, Callable[[nn.Module, Tensor], Call]] = {
    "convert": lambda model, x: training(convtune.torch.convert(copy.deepcopy(model)), x),
    "pytorch": lambda model, x: training(copy.deepcopy(model), x),
}


def turn(call: Call, device: str) -> float:
    """Return the median seconds of a side's calls in one turn, after a call that wakes it."""
    run, calls = timer(call), 1
    if device != "cpu":
        run, calls = timer(call, partial(torch.cuda.synchronize, device)), _GPU_CALLS_IN_A_ROW
    time.sleep(_PAUSE)
    call()
    times: list[float] = []
    while sum(times) < _TURN_SECONDS:
        times.append(run(calls))
    return median(times) / calls


def error_of(found: Any, expected: Tensor) -> float:
    return float((torch.as_tensor(found) - expected).norm() / expected.norm())


def checked_calls(case: str, model: nn.Module, x: Tensor, sides: list[str]) -> dict[str, Call]:
    """Return a warm call for each side that can run the case. Raise if one's result is wrong."""
    makers = TRAINING_SIDES if case.endswith("training") else SIDES
    expected = makers["pytorch"](model, x)() if makers is TRAINING_SIDES else model(x)
    bound, calls = _GPU_BOUND if x.is_cuda else _BOUND, {}
    if case.endswith("bfloat16"):
        model, x = model.bfloat16(), x.bfloat16()
        bound = _BFLOAT16_MARGIN * error_of(model(x), expected)
        sides = [side for side in sides if side != "onnxruntime"]  # it has no such convolution
    sides = [side for side in sides if side in makers and not (x.is_cuda and side in ENGINES)]
    # Inductor is first, because it frees cuBLAS's workspaces, which a graph of ours may be using.
    for side in sorted(sides, key=lambda side: side != "inductor"):
        call = calls[side] = makers[side](model, x)
        for _ in range(_GPU_WARM_UPS * x.is_cuda):
            call()
        if not (error := error_of(call(), expected)) < bound:
            raise AssertionError(f"{side} is wrong on {case}: its error is {error:.1e}")
    return {side: calls[side] for side in sides}


def measure(case: str, sides: list[str], rounds: int, device: str = "cpu") -> Row:
    network, batch = (CASES | OTHER_CASES)[case]
    model, x = for_inference(network, batch)
    if device != "cpu":
        form = torch.channels_last if x.dim() == 4 else torch.contiguous_format
        model, x = (each.to(device, memory_format=form) for each in (model, x))
    torch.compiler.reset()
    with torch.set_grad_enabled(case.endswith("training")):
        calls = checked_calls(case, model, x, sides)
        turns = [{side: turn(call, device) for side, call in calls.items()} for _ in range(rounds)]
    seconds = {side: median(each[side] for each in turns) for side in calls}
    row = {"case": case, "seconds": seconds}
    ours, peers = ("convert", ["pytorch"]) if case.endswith("training") else ("optimize", ENGINES)
    if ours in calls and (peers := [side for side in calls if side in peers]):
        best = min(peers, key=seconds.__getitem__)
        row["ratio"] = seconds[best] / seconds[ours]
        row["worst"] = min(each[best] / each[ours] for each in turns)
    return row


def print_row(row: Row, sides: list[str], device: str) -> None:
    seconds = row["seconds"]
    times = (f"{seconds.get(side, nan) * 1e3:11.2f}" for side in sides)
    verdict = [f"{row[key]:6.2f}" for key in ("ratio", "worst") if row.get(key)]
    print(f"{row['case']:25}", *times, *verdict)
    for side, target in GPU_TARGETS.get(row["case"], {}).items():
        if device != "cpu" and {side, "optimize"} <= seconds.keys():
            speedup = seconds[side] / seconds["optimize"]
            outcome = "met" if speedup >= target else "MISSED"
            print(f"  {speedup:.2f} times as fast as {side} (target {target}: {outcome})")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--cases", nargs="+", choices=CASES | OTHER_CASES, default=list(CASES))
    sample: Any = {"action": "store_const", "dest": "cases", "const": list(TIMM_SAMPLE)}
    parser.add_argument("--sample", **sample, help="run 34 of timm's models, drawn at random")
    usual = ["optimize", "convert", "pytorch", *ENGINES]
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=usual)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--cache-dir", default="off", help="a cache to keep the searches in")
    add_run_options(parser)
    parser.set_defaults(device="cpu")
    options = parser.parse_args()
    device, sides = pick_device(options.device), options.sides
    ct.configure(cache_dir=options.cache_dir)
    results = Results(options.output, device, vars(options))
    print(f"{'median ms':25}", *(f"{side:>11}" for side in sides), " ratio  worst")
    work = [(c, partial(measure, c, sides, options.rounds, device)) for c in options.cases]
    torch.backends.cudnn.benchmark = device != "cpu"
    results.gather(work, partial(print_row, sides=sides, device=device))
    ratios = {row["case"]: row["ratio"] for row in results.rows if "ratio" in row}
    for title, cases, summary, target in TARGETS:
        if device == "cpu" and ratios.keys() >= set(cases):
            found = summary([ratios[case] for case in cases])
            print(f"{summary.__name__} of {title}: {found:.2f} (target {target})")
    return results.status(wrong=False)


if __name__ == "__main__":
    sys.exit(main())
