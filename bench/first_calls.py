"""What a program waits for on a cold cache: ``python -m bench.first_calls``.

* ``shapes``: what a new shape costs a tiny layer beyond its run, by the size of the cache.
* ``gradual``: a converted ResNet-50's first result, and its speed after 500 calls.
* ``lengths``: speech models over 50 random lengths, against PyTorch.
"""

import argparse
import copy
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
import torch

import convtune as ct
import convtune.torch
from bench.harness import Results
from bench.networks import for_inference
from convtune import config
from convtune.cache import codec, tiers

Row = dict[str, Any]


def seconds(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    with suppress(ct.CacheMissError):
        function(*arguments)
    return time.perf_counter() - start


def fill(entries: int, w: np.ndarray) -> None:
    """Store one real search for four lengths of the layer, and for many other layers."""
    with ct.settings(on_miss="tune"):
        ct.conv_forward(np.ones((1, 4, 100), "float32"), w)
    store = tiers.open_store(config.current().cache_dir)
    (entry,) = store.entries()
    shapes = [f"x=1x4x{length} w=4x4x3" for length in (50, 200, 400)]
    shapes += [f"x=1x4x{50 + n % 50} w={5 + n // 50}x4x3" for n in range(entries - 4)]
    keys = (entry.problem.replace("x=1x4x100 w=4x4x3", shape) for shape in shapes)
    store.absorb({e.key: codec.encode(e) for e in (entry._replace(problem=key) for key in keys)})


def shapes(options: argparse.Namespace) -> Iterator[Row]:
    w = np.ones((4, 4, 3), "float32")
    for entries in (100, options.entries):
        with tempfile.TemporaryDirectory() as folder, ct.settings(cache_dir=folder):
            fill(entries, w)
            for on_miss in ("nearest", "gradual", "error"):
                inputs = [np.ones((1, 4, length), "float32") for length in range(101, 200)]
                with ct.settings(on_miss=on_miss):
                    times = [[seconds(ct.conv_forward, x, w) for _ in "12"] for x in inputs]
                extra = [(first - again * (on_miss != "error")) * 1e3 for first, again in times]
                figures = {
                    "median ms": median(extra),
                    "mean ms": mean(extra),
                    "worst ms": max(extra),
                }
                yield {"what": f"a new shape under {on_miss}, {entries} entries", **figures}


def gradual(options: argparse.Namespace) -> Iterator[Row]:
    model, x = for_inference("resnet50", 1)
    convtune.torch.convert(model)
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        with ct.settings(cache_dir=first, on_miss="gradual"):
            before, times = ct.stats(), [seconds(model, x) for _ in range(options.calls)]
            searches = ct.stats().tuned - before.tuned
            share = (ct.stats().tuning_seconds - before.tuning_seconds) / sum(times)
        sides = {
            "gradual": dict(cache_dir=first, on_miss="gradual"),
            "tune": dict(cache_dir=second),
        }
        later: dict[str, list[float]] = {side: [] for side in sides}
        for _ in range(41):
            for side, settings in sides.items():
                with ct.settings(**settings):
                    later[side].append(seconds(model, x))
    steady, tuned = (median(each[1:]) for each in later.values())
    yield {"what": "first result", "s": times[0]}
    yield {"what": "first result under tune", "s": later["tune"][0]}
    yield {"what": "while tuning", "searches": searches, "share": share, "worst s": max(times[1:])}
    yield {"what": f"after {options.calls} calls", "s": steady, "of tuned": steady / tuned}


def lengths(options: argparse.Namespace) -> Iterator[Row]:
    for name, least, most in (("wav2vec2_encoder", 16_000, 80_000), ("hifigan", 40, 240)):
        plain, example = for_inference(name, 1)
        ours = convtune.torch.convert(copy.deepcopy(plain))
        times = []
        with (
            tempfile.TemporaryDirectory() as folder,
            ct.settings(cache_dir=folder, on_miss="gradual"),
        ):
            for length in random.Random(0).sample(range(least, most), options.lengths):
                x = torch.randn(1, length, *example.shape[2:])
                times.append([seconds(model, x) for model in (ours, plain)])
            torch.testing.assert_close(ours(x), plain(x), rtol=1e-3, atol=1e-4)
        total, theirs = map(sum, zip(*times, strict=True))
        ratios = [own / other for own, other in times]
        figures = {"s": total, "of PyTorch": total / theirs, "median": median(ratios)}
        yield {
            "what": f"{name}, {len(times)} lengths",
            **figures,
            "worst": max(ratios),
            "target": 1,
        }


def main() -> None:
    parts = {part.__name__: part for part in (shapes, gradual, lengths)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--entries", type=int, default=100_000, help="in the large cache")
    parser.add_argument("--calls", type=int, default=500)
    parser.add_argument("--lengths", type=int, default=50)
    parser.add_argument("--output", type=Path, help="a JSON file for every figure")
    options = parser.parse_args()
    ct.configure(cache_dir="off")
    results = Results(options.output, "cpu", vars(options))
    with torch.no_grad():
        for row in (row for name in options.only for row in parts[name](options)):
            results.add(row)
            what, *figures = row.items()
            print(f"{what[1]:44}", ", ".join(f"{k} {v:.3g}" for k, v in figures), flush=True)


if __name__ == "__main__":
    main()
