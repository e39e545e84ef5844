"""Train a small network in JAX to remove noise, with convtune's convolutions and with XLA's.

    python examples/jax_training.py

Only the first run waits for the layers to be tuned.
"""

import argparse
import time

import jax
import jax.numpy as jnp

import convtune.jax

LAYOUTS = ("NHWC", "HWIO", "NHWC")


def train(convolve, size, steps):
    """Return the first and the last loss, and the seconds of a step."""

    def loss(filters, noisy, clean):
        x = noisy
        for w in filters:
            y = convolve(x, w, (1, 1), "SAME", dimension_numbers=LAYOUTS)
            x = jax.nn.relu(y)
        return jnp.mean((noisy - y - clean) ** 2)

    @jax.jit
    def step(filters, noisy, clean):
        value, slopes = jax.value_and_grad(loss)(filters, noisy, clean)
        return [w - 0.005 * slope for w, slope in zip(filters, slopes, strict=True)], value

    key, initial = jax.random.key(0), jax.nn.initializers.lecun_normal()
    filters = [initial(key, (3, 3, *channels)) for channels in [(1, 32), (32, 32), (32, 1)]]
    clean = jax.image.resize(jax.random.normal(key, (8, 4, 4, 1)), (8, size, size, 1), "linear")
    noisy = clean + jax.random.normal(jax.random.key(1), clean.shape) / 2
    filters, first = jax.block_until_ready(step(filters, noisy, clean))  # this one compiles
    start = time.perf_counter()
    for _ in range(steps):
        filters, last = step(filters, noisy, clean)
    return float(first), float(last), (time.perf_counter() - start) / steps


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()
    for library in (convtune.jax, jax.lax):
        first, last, seconds = train(library.conv_general_dilated, options.size, options.steps)
        print(f"{library.__name__}: loss {first:.3f} to {last:.3f}, {seconds * 1e3:.1f} ms a step")
