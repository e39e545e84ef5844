"""The cases of ``bench.signals``. Each has a call of convtune's, and SciPy's ways to its result."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.fft
import scipy.ndimage
import scipy.signal

import convtune as ct
from convtune import backends, ndimage, signal

Shape = tuple[int, ...]
Call = Callable[[], Any]

PLAIN: list[tuple[Shape, Shape]] = [
    *(((48_000,), (taps,)) for taps in (15, 255, 4001)),
    *(((1_000_000,), (taps,)) for taps in (15, 63, 255, 1001, 4001)),
    *(((128, 128), (side,) * 2) for side in (3, 15, 63)),
    *(((512, 512), (side,) * 2) for side in (3, 7, 15, 31, 63)),
    *(((2048, 2048), (side,) * 2) for side in (3, 11, 63)),
    *(((64, 64, 64), (side,) * 3) for side in (3, 7, 15)),
    *(((40, 200, 200), (side,) * 3) for side in (5, 21)),
]
_MOST_PLAIN_TAPS = 300  # beyond this, SciPy's plain sums take many times as long as its FFTs


class Rivals(NamedTuple):
    ours: Call
    peers: dict[str, Call]  # the first gives the reference


def noise(shape: Shape, dtype: str) -> np.ndarray:
    rng = np.random.default_rng(shape)
    if np.dtype(dtype).kind == "u":
        return rng.integers(256, size=shape).astype(dtype)
    values = rng.standard_normal(shape)
    return (values + 1j * rng.standard_normal(shape) if "complex" in dtype else values).astype(
        dtype
    )


def name_of(x: Shape, w: Shape, dtype: str) -> str:
    return " with ".join("x".join(map(str, shape)) for shape in (x, w)) + f" {dtype}"


def spectral(x: np.ndarray, w: np.ndarray, *options: Any) -> dict[str, Call]:
    """SciPy's two FFTs, each with one worker and with convtune's threads."""

    def with_workers(function: Callable[..., Any], workers: int) -> Any:
        with scipy.fft.set_workers(workers):
            return function(x, w, *options)

    return {
        f"{function.__name__}/{workers}": partial(with_workers, function, workers)
        for function in (scipy.signal.fftconvolve, scipy.signal.oaconvolve)
        for workers in {1, backends.host().threads}
    }


def plain(x_shape: Shape, w_shape: Shape, dtype: str) -> Rivals:
    x, w = noise(x_shape, dtype), noise(w_shape, dtype)
    peers = spectral(x, w, "same")
    if w.size <= _MOST_PLAIN_TAPS:
        direct = scipy.ndimage.convolve1d if x.ndim == 1 else scipy.ndimage.convolve
        peers["ndimage"] = partial(direct, x, w, mode="constant")
    return Rivals(partial(signal.convolve, x, w, "same"), peers)


def along(x_shape: Shape, w_shape: Shape, dtype: str, axes: Any, w_dtype: str = "") -> Rivals:
    x, w = noise(x_shape, dtype), noise(w_shape, w_dtype or dtype)
    peers = spectral(x, w, "full", axes)
    return Rivals(partial(signal.fftconvolve, x, w, "full", axes), peers)


def same_call(name: str, shape: Shape, dtype: str, second: Any, **options: Any) -> Rivals:
    x = noise(shape, dtype)
    ours, theirs = (
        partial(getattr(m, name), x, second, **options) for m in (ndimage, scipy.ndimage)
    )
    return Rivals(ours, {"ndimage": theirs})


def bordered(shape: Shape, dtype: str, w: np.ndarray, mode: str, holes: float = 0) -> Rivals:
    """``ndimage.convolve``, beside SciPy's other ways where those give the same result."""
    x, pad = noise(shape, dtype), {"reflect": "symmetric", "nearest": "edge"}.get(mode, mode)
    peers, margins = {}, [(m // 2, m // 2) for m in w.shape]
    if holes:
        x[np.random.default_rng(0).random(shape) < holes] = np.nan
    elif x.dtype.kind == "f" and w.size > 25:
        peers["pad and FFT"] = lambda: scipy.signal.fftconvolve(
            np.pad(x, margins, pad), w.astype(dtype), "valid"
        )
    if w.size <= _MOST_PLAIN_TAPS:
        peers["ndimage"] = partial(scipy.ndimage.convolve, x, w, mode=mode)
    return Rivals(partial(ndimage.convolve, x, w, mode=mode), peers)


def box(shape: Shape, side: int, dtype: str) -> Rivals:
    """A separable kernel. SciPy's user can separate it by hand."""
    x, line = noise(shape, dtype), np.hanning(side + 2)[1:-1]
    convolve1d = scipy.ndimage.convolve1d
    peers = {"two convolve1d": lambda: convolve1d(convolve1d(x, line, 0), line, 1)}
    return Rivals(partial(ndimage.convolve, x, np.outer(line, line)), peers)


def periodic(boundary: str) -> Rivals:
    x, w = noise((1024, 1024), "float64"), noise((3, 3), "float64")
    mode = {"fill": "constant", "wrap": "wrap"}[boundary]
    peers = {"ndimage": partial(scipy.ndimage.convolve, x, w, mode=mode)}
    return Rivals(partial(signal.convolve2d, x, w, "same", boundary), peers)


def resampled(up: int, down: int) -> Rivals:
    """The recipe of docs/guides/signals.md."""
    x = noise((480_000,), "float32")
    h = scipy.signal.firwin(20 * down + 1, 1 / down).astype("float32")

    def ours() -> np.ndarray:
        back = (len(h) - 1) // up
        taps = down * np.arange(up)[:, None] - up * np.arange(-back, down)
        phases = np.where((taps >= 0) & (taps < len(h)), h.take(taps, mode="clip"), 0)
        options = {"stride": down, "padding": [(back, back + down)], "layout": "NHWC"}
        sums = ct.conv_forward(x[:, None], phases[..., None], **options)
        return sums.ravel()[: ((len(x) - 1) * up + len(h) - 1) // down + 1]

    return Rivals(ours, {"upfirdn": partial(scipy.signal.upfirdn, h, x, up, down)})


def cases() -> Iterator[tuple[str, Callable[[], Rivals]]]:
    """Yield each case's name, and a function that makes its arrays."""
    for dtype in ("float32", "float64"):
        for x, w in PLAIN:
            yield f"convolve {name_of(x, w, dtype)}", partial(plain, x, w, dtype)
    for x, w, dtype, *rest in [
        ((64, 20_000), (1, 101), "float64", 1),
        ((20_000, 64), (501, 1), "float32", 0),
        ((441_000, 2), (8001, 1), "float32", 0),
        ((64, 8000), (64, 1000), "float64", 1),
        ((1, 200_000), (16, 255), "float32", 1),
        ((1, 200_000), (17, 255), "float32", 1),
        ((1, 512, 512), (24, 31, 31), "complex64", (1, 2)),
        ((1_000_000,), (127,), "complex64", 0, "float32"),
        ((8, 256, 256, 3), (1, 7, 7, 1), "float32", (1, 2)),
        ((720, 1280, 3), (31, 31, 1), "float32", (0, 1)),
    ]:
        yield f"fftconvolve {name_of(x, w, dtype)}", partial(along, x, w, dtype, *rest)
    for boundary in ("fill", "wrap"):
        yield f"convolve2d 1024x1024 with 3x3 float64, {boundary}", partial(periodic, boundary)
    sobel, disk = np.outer([1, 2, 1], [-1, 0, 1]), np.hypot(*np.mgrid[-5:6, -5:6]) <= 5
    for x, dtype, w, mode, *holes in [
        ((128, 128), "float64", noise((3, 3), "float64"), "reflect"),
        ((512, 512), "float32", sobel, "nearest"),
        ((512, 512), "float64", noise((5, 5), "float64"), "wrap"),
        ((512, 512), "float64", noise((31, 31), "float64"), "reflect"),
        ((1024, 1024), "float64", disk, "reflect", 0.01),
        ((1024, 1024), "uint8", np.full((5, 5), 1 / 25), "reflect"),
        ((1024, 1024), "uint8", sobel, "reflect"),
        ((2048, 2048), "float32", noise((7, 7), "float64"), "reflect"),
        ((2048, 2048), "float32", noise((63, 63), "float64"), "reflect"),
        ((720, 1280, 3), "float32", noise((5, 5, 1), "float64"), "reflect"),
        ((100, 100, 100), "float32", noise((3, 3, 3), "float64"), "wrap"),
    ]:
        name = f"ndimage.convolve {name_of(x, w.shape, dtype)}, {mode}{', NaNs' * len(holes)}"
        yield name, partial(bordered, x, dtype, w, mode, *holes)
    for side, dtype in [(15, "float64"), (41, "float32")]:
        name = name_of((1024, 1024), (side, side), dtype)
        yield f"ndimage.convolve {name}, separable", partial(box, (1024, 1024), side, dtype)
    for x, axis in [((1024, 1024), 0), ((1024, 1024), 1), ((30_000, 40), 1)]:
        call = partial(same_call, "correlate1d", x, "float64", noise((9,), "float64"), axis=axis)
        yield f"correlate1d {name_of(x, (9,), 'float64')}, axis {axis}", call
    for x, dtype, sigma in [
        ((128, 128), "float64", 1),
        ((512, 512), "float64", 2),
        ((1024, 1024), "uint8", 2),
        ((2048, 2048), "float32", 1),
        ((2048, 2048), "float32", 20),
        ((720, 1280, 3), "float32", (3, 3, 0)),
        ((128, 128, 128), "float32", 2),
    ]:
        name = f"gaussian_filter {'x'.join(map(str, x))} {dtype}, sigma {sigma}"
        yield name, partial(same_call, "gaussian_filter", x, dtype, sigma)
    yield "resampling 480000 by 147/160 float32", partial(resampled, 147, 160)


def runs_of_shapes(seed: int) -> Iterator[tuple[str, str, list[tuple[Any, ...]]]]:
    """Yield a name, a function's name, and its arguments for 30 shapes that differ by seed."""
    rng, taps = np.random.default_rng(seed), noise((101,), "float64")
    clips = [(noise((n,), "float64"), taps) for n in rng.integers(20_000, 100_000, 30)]
    images = [noise(tuple(shape), "float32") for shape in rng.integers(200, 600, (30, 2))]
    kernel = noise((5, 5), "float32")
    yield "30 clips with 101 taps", "signal.convolve", clips
    yield "30 clips with 101 taps", "signal.oaconvolve", clips
    yield "30 images with 5x5", "ndimage.convolve", [(image, kernel) for image in images]
    yield "30 images with sigma 2", "ndimage.gaussian_filter", [(image, 2) for image in images]
