"""Time whole models, converted and plain: ``python -m bench.models``.

Inference and a training step run side by side on the same weights. The time to the first result
is taken in new processes, from the moment at which PyTorch, the model and its input are ready.
"""

import argparse
import copy
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

_FORMATS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}
# Of the size of the result. By default PyTorch gives float32 on a GPU the digits of TF32.
_BOUNDS = {"cpu": 1e-4, "cuda": 2e-2, "autocast": 1e-1}


def normalized(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.path = nn.Sequential(
            *normalized(inputs, width, 1),
            nn.ReLU(inplace=True),
            *normalized(width, width, 3, stride),
            nn.ReLU(inplace=True),
            *normalized(width, 4 * width, 1),
        )
        projection = [] if inputs == 4 * width else normalized(inputs, 4 * width, 1, stride)
        self.shortcut = nn.Sequential(*projection)

    def forward(self, x: Tensor) -> Tensor:
        return (self.path(x) + self.shortcut(x)).relu_()


def resnet50() -> tuple[nn.Module, int]:
    layers, channels = [*normalized(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(channels, width, 2 if block == 0 and width > 64 else 1))
            channels = 4 * width
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)
    return nn.Sequential(*layers, *head), 224


def small() -> tuple[nn.Module, int]:
    """Three convolutions that are over in microseconds, so that the cost of a call shows."""
    layers = [nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 10, 3)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()), 16


MODELS = {"resnet50": resnet50, "small": small}


def build(name: str, layout: str, options: argparse.Namespace) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    model, size = MODELS[name]()
    place = {"device": options.device, "memory_format": _FORMATS[layout]}
    return model.to(**place), torch.randn(options.batch, 3, size, size).to(**place)


def autocast(options: argparse.Namespace) -> torch.autocast:
    return torch.autocast(torch.device(options.device).type, torch.bfloat16, options.autocast)


def inference(model: nn.Module, x: Tensor, options: argparse.Namespace) -> Callable[[], Tensor]:
    model.eval()

    def run() -> Tensor:
        with torch.no_grad(), autocast(options):
            return model(x)

    return run


def training(model: nn.Module, x: Tensor, options: argparse.Namespace) -> Callable[[], Tensor]:
    # With a rate of zero both sides keep the same weights, however often each is timed.
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.0)
    labels = torch.arange(len(x), device=x.device) % 10

    def run() -> Tensor:
        optimizer.zero_grad()
        with autocast(options):
            loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return run


def waiter(device: str) -> Callable[[], None]:
    return (lambda: None) if device == "cpu" else partial(torch.cuda.synchronize, device)


def first_result(side: str, options: argparse.Namespace) -> float:
    """Return the seconds until the first inference has ended, convtune's import included."""
    model, x = build(options.models[0], options.layout[0], options)
    waiter(options.device)()
    start = time.perf_counter()
    if side == "convtune":
        import convtune.torch

        convtune.configure(cache_dir=options.cache_dir)
        convtune.torch.convert(model)
    torch.backends.cudnn.benchmark = side != "pytorch, benchmark off"
    inference(model, x, options)()
    waiter(options.device)()
    return time.perf_counter() - start


def first_results(name: str, layout: str, options: argparse.Namespace) -> dict[str, Any]:
    sides = {"convtune, cold": "convtune", "convtune, warm": "convtune", "pytorch": "pytorch"}
    if options.device != "cpu":
        sides["pytorch, benchmark off"] = "pytorch, benchmark off"
    command = [sys.executable, "-m", "bench.models", "--models", name, "--layout", layout]
    command += ["--device", options.device, "--batch", str(options.batch)]
    command += ["--autocast"] * options.autocast
    with tempfile.TemporaryDirectory() as cold:
        command += ["--cache-dir", cold, "--first-result"]
        seconds = {
            label: json.loads(subprocess.check_output([*command, side]))
            for label, side in sides.items()
        }
    return {"task": "first result", "seconds": seconds}


def steady(
    task: Callable[..., Any], name: str, layout: str, options: argparse.Namespace
) -> dict[str, Any]:
    import convtune.torch
    from bench.harness import interleaved, timer

    plain, x = build(name, layout, options)
    models = {"convtune": convtune.torch.convert(copy.deepcopy(plain)), "pytorch": plain}
    calls = {side: task(model, x, options) for side, model in models.items()}
    found, expected = (call().double() for call in calls.values())
    error = float((found - expected).norm() / expected.norm())
    timers = {side: timer(call, waiter(options.device)) for side, call in calls.items()}
    return {
        "task": task.__name__,
        "seconds": interleaved(timers, options.rounds, options.device == "cpu"),
        "error": error,
        "wrong": not error <= _BOUNDS["autocast" if options.autocast else x.device.type],
    }


def measurements(options: argparse.Namespace) -> Iterator[tuple[str, str, Callable[..., Any]]]:
    tasks = {
        "inference": partial(steady, inference),
        "training": partial(steady, training),
        "first": first_results,  # last, as its processes take longest
    }
    for task, name, layout in itertools.product(tasks, options.models, options.layout):
        if task in options.tasks:
            yield name, layout, tasks[task]


def run_all(options: argparse.Namespace) -> int:
    import convtune
    from bench.harness import Results, pick_device
    from convtune.units import format_time

    options.device, deadline = pick_device(options.device), time.monotonic() + options.seconds
    convtune.configure(cache_dir=options.cache_dir)
    torch.backends.cudnn.benchmark = True
    results = Results(options.output, options.device, vars(options))
    print(results.about["environment"], f"\nPyTorch has {torch.get_num_threads()} threads")
    for name, layout, measure in measurements(options):
        if time.monotonic() > deadline:
            break
        row = {"model": name, "layout": layout} | measure(name, layout, options)
        results.add(row)
        times = "; ".join(f"{side} {format_time(t)}" for side, t in row["seconds"].items())
        wrong = "  WRONG" if row.get("wrong") else ""
        print(f"{name:9} {layout} {row['task']:13} {times}{wrong}", flush=True)
    return int(any(row.get("wrong") for row in results.rows))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, choices in (
        ("models", list(MODELS)),
        ("layout", list(_FORMATS)),
        ("tasks", ["first", "inference", "training"]),
    ):
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--autocast", action="store_true", help="in bfloat16")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--seconds", type=float, default=float("inf"), help="begin nothing after this"
    )
    parser.add_argument("--cache-dir", default="off", help="for inference and training")
    parser.add_argument("--output", type=Path, help="a JSON file for every figure")
    parser.add_argument("--first-result", help=argparse.SUPPRESS)
    options = parser.parse_args()
    # convtune is imported only after this point, so that a first result pays for the import.
    if options.first_result:
        print(first_result(options.first_result, options))
        return 0
    return run_all(options)


if __name__ == "__main__":
    sys.exit(main())
