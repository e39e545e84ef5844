"""Time ``convtune.jax`` beside XLA's own convolution on the CPU: ``python -m bench.jax_steps``.

A training step is one jitted function: a block with Flax's layouts, batch normalization and
activations, the gradients of its weights and of its input, and an update of the weights.
Each run tunes anew, in an empty cache.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import convtune as ct
from bench.harness import Results, Row, add_run_options, interleaved, timer
from convtune.core.units import format_time
from convtune.jax import conv_general_dilated

Shape = tuple[int, ...]
RIVALS = {"convtune": conv_general_dilated, "xla": jax.lax.conv_general_dilated}
_STEP_TARGET, _TINY_TARGET = 3.0, 0.5  # times XLA's speed


class Block(NamedTuple):
    x: Shape
    filters: list[Shape]  # a filter with one input channel is depthwise
    normalized: bool = True


BLOCKS = {
    "ResNet block, 8x56x56x64": Block((8, 56, 56, 64), [(3, 3, 64, 64)] * 2),
    "ResNet block, 8x14x14x256": Block((8, 14, 14, 256), [(3, 3, 256, 256)] * 2),
    "inverted residual, 8x28x28x32": Block(
        (8, 28, 28, 32), [(1, 1, 32, 192), (3, 3, 1, 192), (1, 1, 192, 32)]
    ),
    "3-D block, 2x16x16x16x32": Block((2, 16, 16, 16, 32), [(3, 3, 3, 32, 32)] * 2),
}
BLOCKS |= {
    f"{name}, no norm": block._replace(normalized=False)
    for name, block in BLOCKS.items()
    if name.startswith("ResNet")
}
TINY = Block((1, 8, 8, 4), [(3, 3, 4, 4)])


def layer(convolve: Callable[..., Any], x: Any, w: Any) -> Any:
    cells = "DHW"[5 - x.ndim :]
    numbers = (f"N{cells}C", f"{cells}IO", f"N{cells}C")
    groups = x.shape[-1] // w.shape[-2]
    return convolve(x, w, (1,) * len(cells), "SAME", None, None, numbers, groups)


def loss(convolve: Callable[..., Any], block: Block, x: Any, filters: list[Any]) -> Any:
    y = x
    for at, w in enumerate(filters):
        y = layer(convolve, jax.nn.relu(y) if at else y, w)
        y = jax.nn.standardize(y, tuple(range(y.ndim - 1))) if block.normalized else y
    return jnp.mean(jax.nn.relu(x + y) ** 2)


def step(convolve: Callable[..., Any], block: Block, x: Any, filters: list[Any]) -> Any:
    value, (dx, slopes) = jax.value_and_grad(partial(loss, convolve, block), (0, 1))(x, filters)
    return value, dx, [w - 0.1 * slope for w, slope in zip(filters, slopes, strict=True)]


def tiny(convolve: Callable[..., Any], block: Block, x: Any, filters: list[Any]) -> Any:
    return layer(convolve, x, *filters)


def measure(
    name: str, block: Block, work: Callable[..., Any], target: float, rounds: int, jit: bool = True
) -> Row:
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    x = jnp.asarray(normal(block.x))
    filters = [jnp.asarray(normal(shape) / prod(shape[:-1]) ** 0.5) for shape in block.filters]

    def finished(function: Callable[..., Any]) -> Callable[[], Any]:
        function = jax.jit(function) if jit else function
        return lambda: jax.block_until_ready(function(x, filters))

    calls = {side: finished(partial(work, convolve, block)) for side, convolve in RIVALS.items()}
    # In the norm, because rounding may flip a ReLU here and there.
    error = max(
        float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
        for ours, theirs in zip(*(jax.tree.leaves(call()) for call in calls.values()), strict=True)
    )
    seconds = interleaved({side: timer(call) for side, call in calls.items()}, rounds, True)
    ratio = seconds["xla"] / seconds["convtune"]
    return dict(case=name, seconds=seconds, ratio=ratio, target=target, wrong=not error < 1e-2)


def show(row: Row) -> None:
    times = " against ".join(format_time(row["seconds"][side]) for side in RIVALS)
    verdict = "met" if row["ratio"] >= row["target"] else "MISSED"
    print(
        f"{row['case']:36} {row['ratio']:6.2f}x  {times:28} (target {row['target']}: {verdict})"
        + " WRONG" * row["wrong"]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="", help="measure the cases whose names have this text")
    add_run_options(parser)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    every = {name: (block, step, _STEP_TARGET, options.rounds) for name, block in BLOCKS.items()}
    for name, jit in (("tiny call, jitted", True), ("tiny call, eager", False)):
        every[name] = (TINY, tiny, _TINY_TARGET, 3 * options.rounds, jit)
    cases = [(name, partial(measure, name, *case)) for name, case in every.items()]
    results = Results(options.output, "cpu", vars(options))
    with tempfile.TemporaryDirectory() as folder, ct.settings(cache_dir=folder):
        results.gather([case for case in cases if options.only in case[0]], show)
    return results.status(any(row["wrong"] for row in results.rows))


if __name__ == "__main__":
    sys.exit(main())
