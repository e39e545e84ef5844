"""Pretrained models in int8 against inference engines: ``python -m bench.quantized``.

``optimize`` runs the graph of torchao's PT2E flow. The engines run that graph, exported to ONNX,
and also the one that ONNX Runtime's quantizer makes from the same model and pictures. Each counts
with its fastest way. All have uint8 activations, and int8 weights with a scale for each
filter. Every result is checked against the float32 model's.

It needs timm, torchao, scikit-learn's sample pictures, onnx, onnxruntime and openvino, and
downloads the weights. ``bench.whole_models`` says how the sides take turns.
"""

import argparse
import importlib
import os
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import torch
from torch import Tensor, nn

import convtune as ct
import convtune.torch
from bench.harness import Results, Row, add_run_options
from bench.whole_models import ENGINES, Call, error_of, exported, in_engine, turn
from tests.torch.quantized import layer_differences, quantized

MODELS = {"resnet50": "resnet50.a1_in1k", "mobilenet_v2": "mobilenetv2_100.ra_in1k"}
TARGET = 1.0  # against the faster engine
_MARGIN = 2  # over the error of the quantized graph in PyTorch
_ENGINES_BOUND = 0.9  # their sums may saturate. Unrelated results would be off by 1.4


def pictures() -> list[Tensor]:
    """Return squares from two photographs, as the models take them."""
    photos = importlib.import_module("sklearn.datasets").load_sample_images().images
    squares = [torch.tensor(photo[:, at : at + 427]) for at in (100, 0, 213) for photo in photos]
    batch = torch.stack(squares).permute(0, 3, 1, 2) / 255
    batch = nn.functional.interpolate(batch, 224, mode="bilinear", antialias=True)
    return list(((batch - 0.45) / 0.226).contiguous().split(1))


def as_onnx(graph: nn.Module, x: Tensor) -> bytes:
    program = torch.onnx.export(graph, (x,), input_names=["x"], verbose=False, optimize=False)
    assert program is not None
    return bytes(program.model_proto.SerializeToString())


def quantized_by_onnxruntime(model: nn.Module, inputs: list[Tensor]) -> bytes:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it is read on import
    tools = importlib.import_module("onnxruntime.quantization")
    feeds = iter([{"x": x.numpy()} for x in inputs])
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    with tempfile.TemporaryDirectory() as folder:
        plain, result = Path(folder, "plain.onnx"), Path(folder, "int8.onnx")
        plain.write_bytes(exported(model, inputs[0]))
        options = {"per_channel": True, "activation_type": tools.QuantType.QUInt8}
        tools.quantize_static(plain, result, reader, **options)
        return result.read_bytes()


def saturation() -> dict[str, float]:
    """Return each side's result for the largest inputs and weights, as a share of the right one."""
    model, x = nn.Sequential(nn.Conv2d(64, 64, 1, bias=False), nn.ReLU()), torch.ones(1, 64, 8, 8)
    nn.init.ones_(model[0].weight)
    graph, file = quantized(model.eval(), [x]), quantized_by_onnxruntime(model, [x])
    calls = {engine: in_engine(engine, file, x) for engine in ENGINES}
    calls["optimize"] = partial(convtune.torch.optimize(graph, x), x)
    return {side: float(call().mean()) / 64 for side, call in calls.items()}


def measure(case: str, rounds: int) -> Row:
    model = importlib.import_module("timm").create_model(MODELS[case], pretrained=True).eval()
    inputs = pictures()
    graph, x = quantized(model, inputs), inputs[0]
    torchaos, own = as_onnx(graph, x), quantized_by_onnxruntime(model, inputs)
    calls: dict[str, Call] = {"optimize": partial(convtune.torch.optimize(graph, x), x)}
    for engine in ENGINES:
        calls[f"{engine}, torchao's graph"] = in_engine(engine, torchaos, x)
        calls[f"{engine}, ONNX Runtime's graph"] = in_engine(engine, own, x)
    calls["onnxruntime, with exact sums"] = in_engine("onnxruntime", own, x, "exact")
    expected = model(x)
    expected, eager = (
        y - y.mean() for y in (expected, graph(x))
    )  # only differences of logits count
    found = {side: torch.as_tensor(call()) for side, call in calls.items()}
    errors = {side: error_of(y - y.mean(), expected) for side, y in found.items()}
    errors["pytorch"], layers = error_of(eager, expected), layer_differences(graph, x)
    for side, error in errors.items():
        if not error < (_MARGIN * errors["pytorch"] if side == "optimize" else _ENGINES_BOUND):
            raise AssertionError(f"{side} is wrong on {case}: its error is {error:.2f}")
    if (steps := max(int(each.max()) for each in layers)) > 1:
        raise AssertionError(
            f"a layer of {case} is {steps} steps from the quantized graph's result"
        )
    turns = [{side: turn(call, "cpu") for side, call in calls.items()} for _ in range(rounds)]
    seconds = {side: median(each[side] for each in turns) for side in calls}
    best = min(list(calls)[1:], key=seconds.__getitem__)
    return {
        "case": case,
        "seconds": seconds,
        "errors": errors,
        "ratio": seconds[best] / seconds["optimize"],
        "worst": min(each[best] / each["optimize"] for each in turns),
        "layers": len(layers),
        "differing": float(torch.cat([each.flatten() for each in layers]).float().mean()),
    }


def print_row(row: Row) -> None:
    outcome = "met" if row["ratio"] >= TARGET else "MISSED"
    print(f"{row['case']}: {row['ratio']:.2f} times as fast as the faster engine,", end=" ")
    print(f"{row['worst']:.2f} in the worst turn (target {TARGET}: {outcome})")
    for side, error in row["errors"].items():
        took = f"{row['seconds'][side] * 1e3:7.2f} ms" if side in row["seconds"] else ""
        print(f"  {side:35} {took:10}  off by {error:.3f} of float32's result")
    print(f"  all {row['layers']} quantized tensors are within one step of PyTorch's,", end=" ")
    print(f"and {row['differing']:.1e} of their elements differ")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--cases", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--cache-dir", default="off", help="a cache to keep the searches in")
    add_run_options(parser)
    options = parser.parse_args()
    ct.configure(cache_dir=options.cache_dir)
    results = Results(options.output, "cpu", vars(options))
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for side, share in saturation().items():
            print(f"The largest operands give {side} {share:.2f} of the right sum")
        cases = [(case, partial(measure, case, options.rounds)) for case in options.cases]
        results.gather(cases, print_row)
    return results.status(wrong=False)


if __name__ == "__main__":
    sys.exit(main())
