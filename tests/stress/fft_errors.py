"""Measure the FFTs' errors against their estimates.

    python -m tests.stress.fft_errors [[FIRST_SEED] END]

Each case is one unchecked tile, or pair of tiles, under a filter. Both have patterns that are hard
for an FFT. The largest error is given as a share of the estimate, and should stay under one half.
"""

import itertools
import sys
from unittest import mock

import numpy as np
import scipy.fft

import convtune as ct
from convtune.backends.cpu.compiled import library
from convtune.backends.cpu.numpy import fft
from convtune.core.lengths import fast_length

PATTERNS = ("noise", "positive", "offset", "constant", "one-hot", "stars", "dipole", "comb")
PATTERNS += ("tone", "tuned tone", "chirp", "signs", "bell", "step", "checks", "wide", "zero-sum")


def pattern(rng, name, shape):
    cells, noise = np.indices(shape), rng.standard_normal(shape)
    flat, size = np.arange(noise.size).reshape(shape), rng.uniform(1, 2)
    spot = flat == rng.integers(noise.size)
    turns = [rng.integers(n) / n if name == "tuned tone" else rng.random() ** 3 for n in shape]
    wave = np.cos(2 * np.pi * (np.tensordot(turns, cells, 1) + rng.random()))
    radius = sum(((c - n // 2) / n) ** 2 for c, n in zip(cells, shape, strict=True))
    values = {
        "noise": noise,
        "positive": rng.random(shape),
        "offset": noise + 1000,
        "constant": np.ones(shape),
        "one-hot": spot,
        "stars": noise + 1e6 * (spot | (rng.random(shape) < 0.002)),
        "dipole": 1.0 * spot - np.roll(spot, 1),
        "comb": flat % rng.choice([2, 3, 4, 5, 8, 16, 25, 64]) == 0,
        "tone": wave,
        "tuned tone": wave,
        "chirp": np.cos(np.pi * rng.random() * flat**2.0 / noise.size),
        "signs": np.sign(noise),
        "bell": np.exp(-radius * rng.uniform(10, 100)),
        "step": flat >= rng.integers(noise.size),
        "checks": (-1.0) ** cells.sum(0),
        "wide": noise * 10 ** rng.uniform(-4, 4, shape),
        "zero-sum": noise - noise.mean() + spot / 1000,
    }
    return size * values[name]


def draw(seed, dtype):
    """Return two tiles, a filter, and the names of their patterns."""
    rng = np.random.default_rng(seed)
    rank = 1 + seed % 3
    unit, most = [(256, 100), (16, 12), (16, 3)][rank - 1]
    lengths = [fast_length(int(rng.integers(2, (200, 36)[rank - 2]))) for _ in range(rank - 1)]
    lengths.append(unit * fast_length(int(rng.integers(1, most + 1))))
    kernel = [max(1, round(n * rng.random() ** 2)) for n in lengths]
    names = [*rng.choice(PATTERNS, 1), rng.choice([*PATTERNS, *["matched"] * 3])]
    first = pattern(rng, names[0], lengths)
    second = [first, 0 * first, pattern(rng, names[0], lengths)][rng.integers(3)]
    matched = first[tuple(map(slice, kernel))]
    w = matched if names[1] == "matched" else pattern(rng, names[1], kernel)
    return np.stack([first, second]).astype(dtype), w.astype(dtype), " under ".join(names)


def cyclic_results(tiles, w):
    """Return each tile's cyclic correlation, and the filter's spectrum, in a wider dtype."""
    wide = np.float64 if w.dtype == np.float32 else np.longdouble
    lengths, axes = tiles.shape[1:], range(1, tiles.ndim)
    spectrum = scipy.fft.rfftn(w.astype(wide), lengths)
    products = scipy.fft.rfftn(tiles.astype(wide), axes=axes) * spectrum.conj()
    return scipy.fft.irfftn(products, lengths, axes), spectrum


def errors_of(name, x, w, cyclic):
    operands = x[None, None], w[None, None]
    found = ct.plan_forward(*operands, algorithm=name)(*operands)[0, 0]
    kept = (slice(n - k + 1) for n, k in zip(cyclic.shape[1:], w.shape, strict=True))
    return found - np.concatenate(cyclic[(slice(None), *kept)], -1)


def compiled(tiles, w):
    """Return the errors, and the estimate of ``error_of`` in fft/check.h, in roundoffs."""
    lengths, cells = tiles.shape[1:], tiles[0].size
    # The tiles lie side by side along the width, so the second starts with the end of the first.
    x = np.concatenate([tiles[0], tiles[1][..., w.shape[-1] - 1 :]], -1)
    pair = np.stack([tiles[0], x[..., -lengths[-1] :]])
    name = f"native:fft,lengths={'x'.join(map(str, (1, 1, *lengths)[-3:]))},threads=1x1"
    cyclic, spectrum = cyclic_results(pair, w)
    peak, gain = abs(pair).max(), max(abs(spectrum.real).max(), abs(spectrum.imag).max())
    estimate = 10 * abs(cyclic).max() + 14 * abs(cyclic).sum() / cells
    estimate += 10 * peak * np.linalg.norm(w) + 13.5 * np.linalg.norm(pair) / cells**0.5 * gain
    return errors_of(name, x, w, cyclic), estimate


def numpys(tiles, w):
    """The same for the FFT of fft.py, with one tile."""
    cyclic, spectrum = cyclic_results(tiles[:1], w)
    estimate = fft.SAFETY * (abs(cyclic).max() + abs(tiles[0]).max() * abs(spectrum).max())
    with mock.patch.object(fft, "SAFETY", 0):
        return errors_of(f"fft:tile={2**30},threads=1x1", tiles[0], w, cyclic), estimate


METHODS = {"compiled": compiled, "NumPy": numpys}


def share(seed, dtype, method):
    tiles, w, names = draw(seed, dtype)
    errors, estimate = METHODS[method](tiles, w)
    return float(abs(errors).max() / (estimate * np.finfo(dtype).eps / 2 or 1)), names, seed


def main(seeds):
    library.CHECKED = False
    ct.configure(cache_dir="off")
    for method, dtype in itertools.product(METHODS, ("float32", "float64")):
        rows = sorted((share(seed, dtype, method) for seed in seeds), reverse=True)
        print(f"{method}, {dtype}: median {rows[len(rows) // 2][0]:.2f}, and the worst:")
        for row in rows[:3]:
            print("  {:.2f}  {}, seed {}".format(*row))


if __name__ == "__main__":
    main(range(*map(int, sys.argv[1:] or [2000])))
