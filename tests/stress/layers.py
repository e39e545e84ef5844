"""Random layers, and what PyTorch makes of them in double precision. Axes are N, C, spatial."""

from typing import NamedTuple

import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional

KINDS = ("any", "three", "one", "depthwise", "large", "any", "wide", "edge")


class Layer(NamedTuple):
    x: tuple
    w: tuple
    padding: object  # as a caller spells it
    stride: tuple
    dilation: tuple
    groups: int
    mode: str

    @property
    def options(self):
        return dict(list(self._asdict().items())[2:])

    @property
    def spans(self):
        return [d * (k - 1) + 1 for k, d in zip(self.w[2:], self.dilation, strict=True)]

    @property
    def pairs(self):
        if isinstance(self.padding, tuple):
            return self.padding
        axes = zip(self.x[2:], self.spans, self.stride, strict=True)
        return tuple(_pair(self.padding, *axis) for axis in axes)

    @property
    def y(self):
        axes = zip(self.x[2:], self.pairs, self.spans, self.stride, strict=True)
        return (self.x[0], self.w[0], *((n + sum(p) - k) // s + 1 for n, p, k, s in axes))

    def forward(self, x, w):
        padded = F.pad(x, [pad for pair in reversed(self.pairs) for pad in pair])
        return self._apply("conv", padded, w)

    def transpose(self, dy, w, output_padding):
        whole = self._apply("conv_transpose", dy, w)
        # Negative padding crops.
        axes = zip(reversed(self.pairs), reversed(output_padding), strict=True)
        whole = F.pad(whole, [pad for _, more in list(axes) for pad in (0, more)])
        return F.pad(whole, [-pad for pair in reversed(self.pairs) for pad in pair])

    def backward_data(self, dy, w):
        x = torch.zeros(self.x, dtype=dy.dtype, requires_grad=True)
        return torch.autograd.grad(self.forward(x, w), x, dy)[0]

    def backward_filter(self, x, dy):
        w = torch.zeros(self.w, dtype=dy.dtype, requires_grad=True)
        return torch.autograd.grad(self.forward(x, w), w, dy)[0]

    def _apply(self, name, x, w):
        rank = len(self.stride)
        if not rank:
            return getattr(F, f"{name}1d")(x[..., None], w[..., None], groups=self.groups)[..., 0]
        w = w.flip(tuple(range(2, 2 + rank))) if self.mode == "convolution" else w
        function = getattr(F, f"{name}{rank}d")
        return function(x, w, stride=self.stride, dilation=self.dilation, groups=self.groups)


def _pair(padding, size, span, stride):
    if isinstance(padding, int):
        return padding, padding
    if padding in ("valid", "full"):
        return (0, 0) if padding == "valid" else (span - 1, span - 1)
    total = max(0, span - (size % stride or stride))
    pair = total // 2, total - total // 2
    return pair if padding == "same" else pair[::-1]


def epilogue(values, alpha=1.0, beta=0.0, z=None, bias=None):
    values = alpha * values + (beta * z if beta else 0)
    return values if bias is None else values + bias.reshape(-1, *[1] * (values.ndim - 2))


def activate(values, activation):
    return values if activation in (None, "identity") else getattr(F, activation)(values)


def random_layer(dice, kind, batches=(1, 2, 3, 4), named_padding=True):
    """The kinds are those that special algorithms take; ``wide`` ones fill vectors and threads."""
    rank = dice.pick(1, 2, 2, 2, 3) if kind == "wide" else dice.pick(0, 1, 1, 2, 2, 2, 3)
    kernels = {"three": (3, 3, 3, 1), "one": (1,), "large": (4, 5, 7), "wide": (1, 3, 3, 3, 2)}
    kernel = [dice.pick(*kernels.get(kind, (1, 2, 3, 4))) for _ in range(rank)]
    simple = kind == "three" or (kind not in ("any", "edge") and not dice.one_in(3))
    stride = tuple(1 if simple else dice.pick(1, 1, 2, 2, 3, 5) for _ in kernel)
    dilation = tuple(1 if simple else dice.pick(1, 1, 2, 3) for _ in kernel)
    groups, channels, filters = _channels(dice, kind)
    padding = _padding(dice, kind, rank, named_padding)
    mode = dice.pick("cross_correlation", "cross_correlation", "convolution")
    w = (groups * filters, channels, *kernel)
    layer = Layer((0, 0, *[1] * rank), w, padding, stride, dilation, groups, mode)
    room = {"edge": (1, 2, 2, 2), "wide": (1, 300, 24, 8)}.get(kind, (1, 40, 12, 5))[rank]
    axes = zip(layer.spans, layer.pairs, strict=True)
    sizes = [max(1, span - sum(pair)) + dice.below(room) for span, pair in axes]
    return layer._replace(x=(dice.pick(*batches), groups * channels, *sizes))


def _channels(dice, kind):
    if kind == "depthwise":
        return dice.pick(2, 3, 8, 16, 19), 1, dice.pick(1, 1, 1, 2)
    if kind == "wide":
        return dice.pick(1, 1, 1, 2), dice.pick(3, 16, 17, 32, 40), dice.pick(16, 19, 32, 48)
    return dice.pick(1, 1, 2, 3), dice.pick(1, 2, 3, 8, 8), dice.pick(1, 4, 5, 8, 8)


def _padding(dice, kind, rank, named):
    if kind == "one" and not dice.one_in(4):
        return 0
    if named and dice.one_in(3):
        return dice.pick("same", "same", "same_lower", "full", "valid")
    if dice.one_in(3):
        return dice.pick(0, 1, 1, 2)
    return tuple((dice.pick(0, 1, 2, 5), dice.pick(0, 1, 2, 5)) for _ in range(rank))
