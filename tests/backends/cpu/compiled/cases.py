"""Random and fixed layers that reach each part of the compiled methods."""

import numpy as np

from convtune import backends
from convtune.core.lengths import fast_length
from convtune.core.problem import ACTIVATIONS, PASSES
from convtune.tuning.verify.trial import Trial
from tests.devices import Cpu
from tests.reference import Geometry
from tests.support import Case, assert_close

# Several blocks and chunks, and a last one of each that is not full.
WIDE = {
    "3x3": ((2, 275, 6, 9), (83, 275, 3, 3), Geometry.plain(2, 1)),
    "few channels": ((1, 35, 21, 19), (270, 35, 3, 3), Geometry.plain(2, 2, mode="convolution")),
    "3-D": ((2, 38, 6, 5, 7), (66, 19, 3, 3, 3), Geometry.plain(3, 1, groups=2)),
    "1x1": ((3, 530, 5, 7), (525, 530, 1, 1), Geometry.plain(2)),
    "strided": ((2, 70, 12, 35), (75, 70, 3, 2), Geometry.plain(2, 1, 2)),
    "many taps": ((2, 20, 90), (18, 20, 37), Geometry.plain(1, 5, 3)),
    "depthwise": ((2, 150, 9, 19), (150, 1, 5, 5), Geometry.plain(2, 2, groups=150)),
    "long depthwise": (
        (1, 21, 9, 30),
        (21, 1, 2, 16),
        Geometry(((1, 0), (4, 6)), (3, 1), (1, 1), 21, "convolution"),
    ),
    "stem": ((2, 3, 17, 21), (40, 3, 5, 5), Geometry.plain(2, 2, 2)),
    "thin groups": ((2, 12, 9, 11), (15, 4, 3, 3), Geometry.plain(2, 0, groups=3)),
    "whole vectors": ((2, 96, 9, 13), (40, 48, 3, 3), Geometry.plain(2, 1, groups=2)),
    "whole vectors in 3-D": ((2, 16, 5, 6, 7), (32, 16, 3, 3, 3), Geometry.plain(3, 1)),
    "flipped depthwise": (
        (2, 21, 4, 6, 17),
        (21, 1, 2, 3, 7),
        Geometry(((1, 0), (7, 1), (9, 2)), (1, 2, 1), (2, 2, 1), 21, "convolution"),
    ),
    "strided 5x5 depthwise": ((1, 19, 8, 33), (19, 1, 5, 5), Geometry.plain(2, 2, 2, groups=19)),
    "strided depthwise": ((2, 70, 20, 17), (70, 1, 3, 3), Geometry.plain(2, 1, 2, groups=70)),
}


def _sliding(pick, rank, channels, filters, groups, kernels, strides):
    kernel = [pick(1, 2, 3, 3, 9) if axis < rank - 1 else pick(*kernels) for axis in range(rank)]
    stride = [pick(*strides) for _ in kernel]
    dilation = [pick(1, 1, 1, 2, 3) for _ in kernel]
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation, strict=True)]
    padding = [(pick(0, span // 2, span - 1, span + 1), pick(0, span // 2)) for span in spans]
    sizes = [(2, 5), (1, 7, 15, 23), (1, 7, 16, 20, 37)][-rank:] if rank > 1 else [(9, 64, 333)]
    x = [
        max(pick(*own), span - sum(pad))
        for own, span, pad in zip(sizes, spans, padding, strict=True)
    ]
    mode = pick("cross_correlation", "convolution")
    geometry = Geometry(tuple(padding), tuple(stride), tuple(dilation), groups, mode)
    return (pick(1, 2), groups * channels, *x), (groups * filters, channels, *kernel), geometry


def _signal(pick):
    rank = pick(1, 2, 2, 3)
    return _sliding(pick, rank, 1, 1, 1, (15, 33, 130) if rank == 1 else (3, 8), (1, 1, 1, 2))


def _few_channels(pick):
    channels, filters = pick(1, 2, 3, 19), pick(1, 2, 3, 4, 7)
    return _sliding(pick, pick(1, 2, 2), channels, filters, pick(1, 1, 3), (1, 3, 5), (1, 1, 2, 4))


def _small_groups(pick):
    size = pick(1, 1, 2, 4, 8)
    groups = pick(3, 9) if size > 1 else pick(9, 37, 64)
    return _sliding(pick, pick(1, 2, 2), size, size, groups, (3, 3, *range(1, 8)), (1, 2))


def _strided_depthwise(pick):
    return _sliding(pick, pick(1, 2), 1, 1, pick(9, 37), (2, 4, 4, 8, 9, 15), (2, 2, 3, 4, 8))


def _mobile(pick):
    return _sliding(pick, pick(1, 2, 2, 3), 1, 1, pick(16, 21, 37, 64), (3, 5, 7), (1, 1, 1, 2))


def _covering(pick):
    kernel, groups, channels = pick((1, 1), (7, 7), (3, 4), (45,)), pick(1, 1, 3), pick(1, 5, 48)
    x, w = (
        (pick(1, 4, 13, 31), groups * channels, *kernel),
        (groups * pick(1, 6, 21), channels, *kernel),
    )
    return x, w, Geometry.plain(len(kernel), groups=groups)


def _mostly_padding(pick):
    kernel, stride, gap = pick((5, 5), (7, 4), (3, 3, 3)), pick(1, 1, 2), pick(1, 1, 2)
    sizes, channels = [pick(2, 3, 6) for _ in kernel], pick(3, 17, 32)
    padding = tuple((gap * taps // 2, gap * taps // 2 + pick(0, 3)) for taps in kernel)
    geometry = Geometry.plain(len(kernel), 0, stride, mode=pick("cross_correlation", "convolution"))
    geometry = geometry._replace(padding=padding, dilation=(gap,) * len(kernel))
    return (pick(1, 9), channels, *sizes), (pick(16, 32, 40), channels, *kernel), geometry


# Each kind of layer, and the method that is made for it.
KINDS = {
    "signal": (_signal, "rows"),
    "few channels": (_few_channels, "rows"),
    "groups": (_small_groups, "depthwise"),
    "strided depthwise": (_strided_depthwise, "depthwise"),
    "mobile": (_mobile, "sliding"),
    "covering": (_covering, "matrix"),
    "mostly padding": (_mostly_padding, "direct"),
}


def thin_case(kind, seed, pass_, dtype="float32"):
    rng = np.random.default_rng([seed, PASSES.index(pass_), len(dtype)])

    def pick(*values):
        return values[rng.integers(len(values))]

    order = "NHWC" if KINDS[kind][1] in ("depthwise", "sliding") else pick("NCHW", "NHWC")
    case = Case(pass_, *KINDS[kind][0](pick), dtype, order, pick(1.0, 0.5), pick(0.0, 2.0))
    if pass_ == "forward":
        return case._replace(bias=pick(False, True), activation=pick(None, "relu", "tanh"))
    return case


def pointwise_case(seed, pass_, dtype="float32"):
    """Sizes fall on both sides of a vector, a strip, a block of rows, a slice and a panel."""
    rng = np.random.default_rng([seed, PASSES.index(pass_), len(dtype)])

    def pick(*values):
        return values[rng.integers(len(values))]

    cells = pick((2,), (15,), (4, 16), (7, 7), (5, 13), (2, 9, 11))
    channels, filters = pick(2, 5, 16, 67, 200, 515), pick(1, 5, 16, 67, 200, 515)
    x, w = (pick(1, 2, 7), channels, *cells), (filters, channels, *[1] * len(cells))
    order = pick("NCHW", "NHWC") if pass_ == "backward_filter" else "NCHW"
    case = Case(pass_, x, w, Geometry.plain(len(cells)), dtype, order, pick(1, 0.5), pick(0, 2))
    if pass_ == "forward":
        return case._replace(bias=pick(False, True), activation=pick(None, "relu", "tanh"))
    return case


def fft_name(lengths, threads=1):
    return f"native:fft,lengths={'x'.join(map(str, lengths))},threads={threads}x1"


def fft_case(seed, dtype):
    """Return a case, and lengths that cut it into one tile or many, with every radix."""
    rng = np.random.default_rng(seed)

    def pick(*values):
        return values[rng.integers(len(values))]

    rank = 1 + seed % 3
    kernel = [int(rng.integers(1, (300, 14, 6)[rank - 1])) for _ in range(rank)]
    padding = tuple((int(rng.integers(k + 2)), int(rng.integers(k + 2))) for k in kernel)
    sizes = [k + int(rng.integers((5000, 70, 20)[rank - 1])) for k in kernel]
    lengths = [1] * (3 - rank) + [fast_length(k + pick(0, 1, 4, 9, 30)) for k in kernel]
    unit = 256 if lengths[:2] == [1, 1] else 16
    lengths[2] = unit * fast_length(-(-kernel[-1] // unit) * pick(1, 2, 3, 4, 5, 12))
    channels, filters = pick((1, 1), (1, 1), (2, 2), (3, 1), (1, 3), (2, 5))
    # Some cases have several banks of filters, in one group or in three.
    groups, filters = {3: (3, filters), 7: (1, 16 // channels + 1)}.get(seed % 8, (1, filters))
    geometry = Geometry(
        padding, (1,) * rank, (1,) * rank, groups, pick("convolution", "cross_correlation")
    )
    x, w = (pick(1, 2), groups * channels, *sizes), (groups * filters, channels, *kernel)
    case = Case("forward", x, w, geometry)
    case = case._replace(dtype=dtype, order=pick("NCHW", "NHWC"))
    if seed % 2:
        case = case._replace(alpha=-0.3, beta=0.7, bias=True, activation=pick(*ACTIVATIONS))
    return case, fft_name(lengths, pick(1, 2, 5))


def faults(posed, names):
    """Run on a poisoned workspace between guards."""
    candidates = [backends.host().build(posed, name) for name in names]
    trial = Trial(backends.host(), posed, max(candidate.workspace for candidate in candidates))
    return {c.name: fault for c in candidates if (fault := trial.fault(c))}


def check_candidates(case, names):
    """Compare with float64, then run on a poisoned workspace between guards."""
    expected = case.expected()
    for name in names:
        assert_close(case.run(Cpu(), name)[1], expected, f"{name} on {case}")
    for frozen in {False, case.pass_ != "backward_filter"}:
        assert faults(case.problem._replace(frozen=frozen), names) == {}, case
