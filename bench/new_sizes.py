"""Input sizes that keep changing, and forked workers: ``python -m bench.new_sizes``.

The model is transformers' ResNet-50 with a free height and width, against ONNX Runtime at default
settings. No size is met twice. The two take turns on each size, and every result is compared.
Memory is the growth of a process of its own, from before the model is loaded. It needs Linux,
transformers, onnx and onnxruntime.
"""

import argparse
import importlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

import convtune.torch

SPEED_TARGET, MEMORY_TARGET = 1.0, 1.5
SIDES = ("convtune", "onnxruntime")
_EXAMPLE = 1, 3, 224, 224
_LENGTHS = range(128, 321)
_PAUSE = 0.05  # so that no idle thread of one side still spins in the other's turn
_BOUND = 1e-3  # of the result's norm

Model = Callable[[Tensor], Tensor]


def prepare(folder: Path) -> None:
    """Save the model for both sides, and tune it at the example's size."""
    import transformers

    torch.manual_seed(0)
    config = transformers.ResNetConfig(num_labels=1000)
    model, x = transformers.ResNetForImageClassification(config).eval(), torch.randn(_EXAMPLE)
    free = dict.fromkeys((2, 3), torch.export.Dim.AUTO)
    fast = convtune.torch.optimize(model, x, dynamic_shapes=(free,))
    fast(x)
    torch.save(fast, folder / "model.pt")
    options: Any = {"input_names": ["x"], "dynamic_axes": {"x": {2: "height", 3: "width"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), folder / "model.onnx", dynamo=False, **options)


def load(side: str, folder: Path) -> Model:
    if side == "convtune":
        fast = torch.load(folder / "model.pt", weights_only=False)
        return lambda x: fast(x).logits
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def shapes(count: int) -> list[tuple[int, ...]]:
    every = [(1, 3, height, width) for height in _LENGTHS for width in _LENGTHS]
    every.remove(_EXAMPLE)
    return random.Random(0).sample(every, count)


def speed(folder: Path, count: int) -> None:
    models = {side: load(side, folder) for side in SIDES}
    seconds = dict.fromkeys(SIDES, 0.0)
    for model in models.values():
        model(torch.randn(_EXAMPLE))
    for x in map(torch.randn, shapes(count)):
        results = []
        for side, model in models.items():
            time.sleep(_PAUSE)
            start = time.perf_counter()
            results.append(model(x))
            seconds[side] += time.perf_counter() - start
        if not (results[0] - results[1]).norm() <= _BOUND * results[1].norm():
            raise SystemExit(f"the results differ at {tuple(x.shape)}")
    times = ", ".join(f"{side} {1e3 * seconds[side] / count:.1f} ms" for side in SIDES)
    ratio = seconds["onnxruntime"] / seconds["convtune"]
    print(f"sizes never met: {times}: {ratio:.2f} times as fast (target {SPEED_TARGET})")


def weigh(side: str, folder: Path, count: int) -> list[float]:
    """Return the MiB added after the first call, half the sizes, all of them, and deletion."""
    for library in ("onnxruntime", "torch._dynamo"):  # their code is no part of a model
        importlib.import_module(library)
    sys.modules["transformers"] = None  # type: ignore[assignment]  # neither side needs it
    resident = [psutil.Process().memory_info().rss]
    model, every = load(side, folder), shapes(count)
    for part in ([_EXAMPLE], every[: count // 2], every[count // 2 :], []):
        for x in map(torch.randn, part):
            model(x)
        if not part:
            del model
        resident.append(psutil.Process().memory_info().rss)
    return [(size - resident[0]) / 2**20 for size in resident[1:]]


def memory(folder: Path, count: int) -> None:
    added = {}
    for side in SIDES:
        command = [sys.executable, "-m", "bench.new_sizes", "--folder", str(folder)]
        command += ["--sizes", str(count), "--weigh", side]
        added[side] = first, half, end, left = json.loads(subprocess.check_output(command))
        print(
            f"{side}: {first:.0f} MiB at one size, {half:.0f} after {count // 2} sizes, "
            f"{end:.0f} after {count}, {left:.0f} once deleted"
        )
    ratio = added["convtune"][2] / added["onnxruntime"][2]
    print(f"memory added: {ratio:.2f} times ONNX Runtime's (target {MEMORY_TARGET}, and level)")


def workers(folder: Path, count: int) -> None:
    """Fork after one call, as a server that preloads does. Print what a worker does not share."""
    model = load("convtune", folder)
    model(torch.randn(_EXAMPLE))
    for title, part in (("one size", [_EXAMPLE] * 3), ("20 sizes", shapes(20))):
        sys.stdout.flush()
        if child := os.fork():
            os.waitpid(child, 0)
            continue
        try:
            for x in map(torch.randn, part):
                model(x)
            own = psutil.Process().memory_full_info().uss / 2**20
            print(f"a forked worker has {own:.0f} MiB of its own, after {title}", flush=True)
        finally:
            os._exit(0)


PARTS = {"speed": speed, "memory": memory, "workers": workers}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--sizes", type=int, default=200)
    parser.add_argument("--folder", type=Path, help="keeps the saved models and the cache")
    parser.add_argument("--weigh", choices=SIDES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        convtune.configure(cache_dir=folder / "cache")
        if options.weigh:
            return print(json.dumps(weigh(options.weigh, folder, options.sizes)))
        if not (folder / "model.onnx").exists():
            folder.mkdir(parents=True, exist_ok=True)
            prepare(folder)
        for part in options.parts:
            PARTS[part](folder, options.sizes)


if __name__ == "__main__":
    main()
