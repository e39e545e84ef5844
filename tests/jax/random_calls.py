"""Seeded calls against ``jax.lax``: ``python -m tests.jax.random_calls FIRST LAST [PLATFORM]``.

The operands are small whole numbers, so both sides must give the very same values.
"""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import convtune as ct
from convtune.jax import conv_general_dilated

DTYPES = ("float32", "bfloat16", "complex64", "float64", "float16", "float32", "complex128")
WIDER = {"bfloat16": "float32", "float16": "float32", "float32": "float64"}
KINDS = ("gradients", "vmap", "second order", "gradients of each sample", "vmap of gradients")


def whole(shape, dtype="float32", seed=0):
    parts = np.random.default_rng([seed, *shape]).integers(-1, 2, (2, *shape))
    is_complex = jnp.dtype(dtype).kind == "c"
    return (parts[0] + 1j * parts[1] if is_complex else parts[0]).astype(jnp.dtype(dtype))


def random_call(seed):
    """Return the operands' shapes, their dtype, and the other arguments."""
    rng = np.random.default_rng(seed)

    def pick(*values):
        return values[rng.integers(len(values))]

    rank, groups, dtype = pick(0, 1, 1, 2, 2, 2, 3), pick(1, 1, 2, 3), DTYPES[seed % len(DTYPES)]
    by_batch, channels = pick(False, False, True), pick(1, 2, 3)

    def each(*values):
        return [pick(*values) for _ in range(rank)]

    kernel, dilation = each(1, 2, 3, 3), each(1, 1, 2)
    spread = pick(None, each(1, 2, 2, 3))
    sizes = [2 * taps + pick(1, 2, 3) for taps in kernel]
    pairs = list(zip(each(-1, 0, 1, 1, 2, 6), each(-2, 0, 1, 1, 2, 8), strict=True))
    samples = pick(1, 2, 3) * (groups if by_batch else 1)
    lhs = (samples, channels * (1 if by_batch else groups), *sizes)
    rhs = (groups * pick(1, 2, 4), channels, *kernel)
    last = (0, rank + 1, *range(1, rank + 1))
    flax = (last, (rank + 1, rank, *range(rank)), last)
    shuffled = [tuple(rng.permutation(rank + 2).tolist()) for _ in range(3)]
    numbers = lax.ConvDimensionNumbers(*pick(flax, shuffled, [tuple(range(rank + 2))] * 3))
    arguments = {
        "window_strides": each(1, 1, 2, 3),
        "padding": pairs if spread else pick(pairs, pairs, "SAME", "SAME_LOWER", "VALID"),
        "lhs_dilation": spread,
        "rhs_dilation": dilation,
        "dimension_numbers": numbers,
        "batch_group_count" if by_batch else "feature_group_count": groups,
        "precision": pick(None, "highest"),
        "preferred_element_type": pick(None, None, WIDER.get(dtype)),
    }
    shapes = [
        tuple(shape[at] for at in np.argsort(axes))
        for shape, axes in zip((lhs, rhs), numbers, strict=False)
    ]
    return shapes, dtype, arguments


def with_gradients(function):
    """Return a function that also gives the gradients, for a cotangent of whole numbers."""

    def both(*operands):
        result, pullback = jax.vjp(function, *operands)
        cotangent = jax.tree.map(lambda part: whole(part.shape, part.dtype, 3), result)
        return result, pullback(cotangent)

    return both


def transformed(seed, convolve, shapes, dtype):
    """Return a transformation of ``convolve``, and its operands."""
    kind, rng = KINDS[seed % len(KINDS)], np.random.default_rng([seed, 1])
    axes = [int(rng.integers(len(shape) + 1)) for shape in shapes]
    if kind in ("gradients", "second order"):
        axes = [None, None]
    elif (unmapped := rng.integers(3)) < 2:
        axes[unmapped] = None
    operands = [
        whole(shape if axis is None else (*shape[:axis], 2, *shape[axis:]), dtype, at)
        for at, (shape, axis) in enumerate(zip(shapes, axes, strict=True))
    ]

    def pullbacks(x, w):
        """Map the two backward passes over the cotangent alone."""
        result, pullback = jax.vjp(convolve, x, w)
        return jax.vmap(pullback)(whole((2, *result.shape), result.dtype))

    if kind == "gradients":
        return lambda x, w: (with_gradients(convolve)(x, w), pullbacks(x, w)), operands
    if kind == "second order":
        # Sums of several passes are exact only with more bits than 16.
        once = with_gradients(convolve)
        return once if jnp.dtype(dtype).itemsize == 2 else with_gradients(once), operands
    if kind == "vmap":
        return with_gradients(jax.vmap(convolve, axes)), operands
    inner = with_gradients(convolve) if kind == "gradients of each sample" else pullbacks
    return jax.vmap(inner, axes), operands


def assert_same(found, expected, note=""):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(ours, theirs, note, strict=True)


def check(seed, platform="cpu"):
    """Compare one call with JAX's on the CPU. Return whether convtune computed it."""
    shapes, dtype, arguments = random_call(seed)
    results = []
    for function, place in ((lax.conv_general_dilated, "cpu"), (conv_general_dilated, platform)):
        with jax.enable_x64(True), jax.default_device(jax.devices(place)[0]):
            run, operands = transformed(seed, partial(function, **arguments), shapes, dtype)
            lowered = jax.jit(run).lower(*operands)
            results.append(jax.device_get(lowered.compile()(*operands)))
    assert_same(*results[::-1], f"seed {seed}: {shapes} {dtype} {arguments}")
    return "stablehlo.convolution" not in (text := lowered.as_text()) and "custom_call" in text


if __name__ == "__main__":
    ct.configure(on_miss="heuristic", cache_dir="off")
    seeds = range(int(sys.argv[1]), int(sys.argv[2]))
    ours = sum(check(seed, *sys.argv[3:]) for seed in seeds)
    print(f"{len(seeds)} calls agree, and convtune computed {ours} of them")
