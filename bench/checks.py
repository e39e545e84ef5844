"""What the checks of Winograd and of the FFT cost: ``python -m bench.checks [--photos FILE...]``.

Each problem's fastest such candidate runs with its check and without, in turns. Hard data is set
against the fastest plain sum plus the unchecked method. With ``--photos``, it also takes the
activations of the pretrained microsoft/resnet-50, which needs transformers and Pillow.
``bench.signals`` has the cost of the FFT's check on noise.
"""

import argparse
import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from bench.harness import interleaved, timer
from convtune import backends, config, workloads
from convtune.backends.cpu.compiled import library
from convtune.backends.device import Operands
from convtune.core.problem import BACKWARD_FILTER, FORWARD, NCHW, NHWC, Problem, memory_axes
from convtune.tuning.select.selection import Query
from convtune.tuning.tuner import tuner

Array = np.ndarray[Any, Any]
Data = tuple[Array, Array]  # a pass's two operands, with axes N, C, spatial

_MOST_MULTIPLICATIONS = 5e9
_RNG = np.random.default_rng(0)


class Method(NamedTuple):
    problem: Problem
    name: str

    def call(self, data: Data, checked: bool = True) -> Callable[[], None]:
        library.CHECKED, problem = checked, self.problem
        candidate = backends.by_name("cpu").build(problem, self.name)
        library.CHECKED, axes = True, memory_axes(len(problem.x), problem.order)
        first, second, result = (
            np.ascontiguousarray(array.transpose(axes), problem.dtype)
            for array in (*data, np.zeros(problem.shapes[2]))
        )
        operands = Operands(first, candidate.pack(second) if problem.frozen else second, result)
        return partial(candidate.run, operands, np.empty(candidate.workspace, np.uint8))


def fastest(problem: Problem, prefix: str = "", exclude: tuple[str, ...] = ()) -> Method | None:
    """Return the fastest candidate of a search, if its name has the prefix."""
    settings = config.current()._replace(tolerance=0.0, exclude=exclude)
    name = tuner.tune(Query(backends.by_name("cpu"), problem, settings)).candidate.name
    return Method(problem, name) if name.startswith(prefix) else None


def seconds(calls: dict[str, Callable[[], None]], rounds: int) -> dict[str, float]:
    return interleaved({name: timer(call) for name, call in calls.items()}, rounds, on_cpu=False)


def noise(problem: Problem) -> Data:
    first, second, _ = problem.shapes
    return _RNG.standard_normal(first), _RNG.standard_normal(second)


def same(x: tuple[int, ...], w: tuple[int, ...], order: str, stride: int = 1) -> Problem:
    padding, ones = tuple((taps // 2, taps // 2) for taps in w[2:]), (1,) * len(w[2:])
    return Problem(FORWARD, x, w, "float32", order, padding, (stride,) * len(ones), ones)


def dense_layers(count: int) -> Iterator[tuple[Problem, Data]]:
    sources = ["resnet50", Path(__file__).with_name("dense_layers.toml")]
    jobs = workloads.load(sources, {"dtype": "float32", "layout": [NCHW, NHWC]})
    problems = [job.problem.bare.canonical() for job in jobs if max(job.problem.w[2:]) > 1]
    problems = [p for p in dict.fromkeys(problems) if p.multiplications <= _MOST_MULTIPLICATIONS]
    return ((problem, noise(problem)) for problem in random.Random(0).sample(problems, count))


def pretrained(photos: list[Path]) -> list[tuple[Problem, Data]]:
    """Return each 3x3 layer of ResNet-50, with its input for these photos, and its filter."""
    import torch
    from PIL import Image
    from transformers import ResNetModel

    def note(layer: Any, inputs: tuple[Any, ...]) -> None:
        x, w = inputs[0].numpy().copy(), layer.weight.detach().numpy()
        found.append((same(x.shape, w.shape, NHWC, layer.stride[0]).canonical(), (x, w)))

    found: list[tuple[Problem, Data]] = []
    model = ResNetModel.from_pretrained("microsoft/resnet-50").eval()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d) and layer.kernel_size == (3, 3):
            layer.register_forward_pre_hook(note)
    images = np.stack([Image.open(photo).convert("RGB").resize((224, 224)) for photo in photos])
    standard = (images / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    with torch.no_grad():
        model(torch.tensor(standard, dtype=torch.float32).permute(0, 3, 1, 2))
    return found


def show_cost(title: str, cases: Iterable[tuple[Problem, Data]], rounds: int) -> None:
    costs = []
    for problem, data in cases:
        if method := fastest(problem, "native:winograd"):
            times = seconds({"on": method.call(data), "off": method.call(data, False)}, rounds)
            costs.append(times["on"] / times["off"] - 1)
    figures = f"{median(costs):.0%} | {max(costs):.0%}" if costs else " | "
    print(f"| {title} | {len(costs)} | {figures} |", flush=True)


def hard_data(problem: Problem) -> Iterator[tuple[str, Data]]:
    x, w = noise(problem)
    size = x.shape[-1]
    inside = (np.arange(size) >= size // 3) & (np.arange(size) < size // 3 + size // 4)
    spots = np.zeros(x.shape, bool)
    spots.flat[_RNG.integers(x.size, size=5)] = True
    yield "noise", (x, w)
    yield "a hole of zeros, a 16th of the image", (np.where(np.outer(inside, inside), 0, x), w)
    yield "five NaNs", (np.where(spots, np.nan, x), w)
    yield "five stars of 1e8", (np.where(spots, 1e8, x), w)
    yield "small whole numbers", (np.rint(2 * x), np.rint(w))
    yield "whole numbers to 4,000", (np.rint(1000 * x), np.rint(w))
    yield "pixels over 12 decades", (x * 10 ** _RNG.uniform(-6, 6, x.shape[2:]), w)
    yield "NaN throughout", (x * np.nan, w)


def show_hard_data(problem: Problem, prefix: str, rounds: int) -> None:
    fast, plain = fastest(problem, prefix), fastest(problem, exclude=("fft", "winograd"))
    if fast is None or plain is None:
        return print(f"{prefix} is not the fastest for {problem}")
    print(f"\n| {fast.name}, {problem.brief} | to the unchecked | to that plus a plain sum |")
    for title, data in hard_data(problem):
        calls = {"on": fast.call(data), "off": fast.call(data, False), "plain": plain.call(data)}
        on, off, summed = seconds(calls, rounds).values()
        print(f"| {title} | {on / off:.2f} | {on / (off + summed):.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", nargs="+", type=Path)
    parser.add_argument("--layers", type=int, default=60, help="how many to draw")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    winograd = partial(show_cost, rounds=options.rounds)
    print("| the check's cost | problems | median | worst |")
    winograd("Winograd, noise", dense_layers(options.layers))
    if layers := options.photos and pretrained(options.photos):
        winograd("ResNet-50, forward", layers)
        winograd("the same, frozen", [(p._replace(frozen=True), data) for p, data in layers])
        # A search offers Winograd's backward-filter only for long sums.
        batches = [(p, x.repeat(8, axis=0)) for p, (x, _) in layers if x.shape[-1] >= 28]
        sums = [(p._replace(pass_=BACKWARD_FILTER, x=x.shape), x) for p, x in batches]
        winograd("backward-filter, with noise as dy", [(p, (x, noise(p)[1])) for p, x in sums])
    layer, image = same((2, 64, 56, 56), (64, 64, 3, 3), NHWC), (1, 1, 512, 512)
    show_hard_data(layer.canonical(), "native:winograd", options.rounds)
    show_hard_data(same(image, (1, 1, 63, 63), NCHW).canonical(), "native:fft", options.rounds)


if __name__ == "__main__":
    main()
