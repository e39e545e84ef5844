"""No rewrite of the graph makes a model less accurate than it is in PyTorch."""

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import convtune.torch as ctt  # noqa: E402
from convtune.backends.cpu.compiled import launches  # noqa: E402
from tests.torch.networks import Net, compiled, conv, expected_of, pytorchs_operators  # noqa: E402

F = nn.functional
pytestmark = pytest.mark.usefixtures("untuned", "without_gradients")
both_ways = pytest.mark.parametrize("make", [ctt.optimize, compiled])


def as_accurate_as_eager(fast, model, x, rounding=4):
    """Each result must be as near to the exact one as eager's farthest, give or take a rounding."""
    found, eager, exact = fast(x), model(x), expected_of(model, x)
    finite = eager.isfinite()
    torch.testing.assert_close(found[~finite], eager[~finite], equal_nan=True)
    ours, theirs = ((y.double() - exact)[finite].abs().max() for y in (found, eager))
    assert ours <= 2 * theirs + rounding * torch.finfo(x.dtype).eps * exact[finite].abs().max()


def page(size=256):
    x = torch.ones(1, 3, size, size)
    x[..., 100:104, 20:200] = 0
    return x


NORMS = {
    "group": lambda y: F.group_norm(y, 32),
    "group of a sequence": lambda y: F.group_norm(y.flatten(2), 32),
    "instance": F.instance_norm,
    "batch": lambda y: F.batch_norm(y, None, None, training=True),
    "by hand": lambda y: (y - y.mean((2, 3), keepdim=True)) / y.std((2, 3), keepdim=True),
    "length": lambda y: y / y.norm(dim=(2, 3), keepdim=True),
    "pooled": lambda y: F.adaptive_avg_pool2d(y, 2),
}


@both_ways
@pytest.mark.parametrize("name", NORMS)
def test_statistics_of_a_nearly_uniform_page(make, name):
    model = Net(lambda m, x: NORMS[name](m.layer(x)), layer=nn.Conv2d(3, 64, 3))
    as_accurate_as_eager(make(model, page()), model, page(), rounding=16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_group_norm_of_any_shape(dtype):
    def forward(m, x):
        y = m.layer(x)
        gated = (z := F.group_norm(y, 1, m.norm.weight)) * z.sigmoid()
        norms = F.silu(m.norm(y)), F.instance_norm(y, bias=m.norm.bias).relu(), gated
        return torch.stack([*norms, F.leaky_relu(F.group_norm(y, 7), 0.3)])

    model = Net(forward, layer=nn.Conv1d(4, 21, 1), norm=nn.GroupNorm(3, 21)).to(dtype)
    for values in model.norm.parameters():
        values.uniform_(-2, 2)
    free = {"inputs": ({0: torch.export.Dim.AUTO, 2: torch.export.Dim.AUTO},)}
    fast = ctt.optimize(model, torch.randn(2, 4, 9, dtype=dtype), dynamic_shapes=free)
    for batch, length in ((1, 5000), (3, 701), (4, 512), (2, 7)):
        x = torch.randn(batch, 4, length, dtype=dtype)
        x[1:2, 0, 3] = torch.nan
        as_accurate_as_eager(fast, model, x)
    if launches.has_layers(str(dtype).removeprefix("torch.")):
        assert not pytorchs_operators(fast, x)


def scaled_by_norm(scale):
    model = Net(lambda m, x: m.norm(m.layer(x)), layer=nn.Conv2d(64, 8, 3), norm=nn.BatchNorm2d(8))
    model.norm.running_var.fill_(1e4)
    model.norm.weight.fill_(scale)
    model.norm.bias.zero_()
    return model


@both_ways
@pytest.mark.parametrize("scale", [0.01, 1e-4])
def test_a_scale_that_would_underflow_the_filter(make, scale):
    model, x = scaled_by_norm(scale).half(), (3000 * torch.randn(1, 64, 9, 9)).half()
    as_accurate_as_eager(make(model, x), model, x, rounding=1)


@both_ways
def test_a_filter_that_ignores_an_offset_goes_on_ignoring_it(make):
    model = scaled_by_norm(77.0)
    model.layer.weight.zero_()[:, :, 0] = torch.tensor([1.0, 6, -7])
    model, x = model.bfloat16(), (200 + torch.randn(1, 64, 9, 9)).bfloat16()
    as_accurate_as_eager(make(model, x), model, x, rounding=1)


EXTREME = {
    "tiny divisor": lambda m, x: m.layer(x / 1000) / 1e-6,
    "zero divisor": lambda m, x: m.layer(x) / m.zero,
    "infinite factor": lambda m, x: (m.layer(x) * (1 / m.zero)).relu(),
    "infinite term": lambda m, x: (m.layer(x) - 1 / m.zero) * m.zero,
}


@both_ways
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("name", EXTREME)
def test_scales_beyond_the_dtypes_range(make, name, bias):
    zero = torch.arange(8.0).view(8, 1, 1)
    model, x = Net(EXTREME[name], layer=conv(bias=bias), zero=zero).half(), torch.randn(2, 8, 6, 6)
    as_accurate_as_eager(make(model, x.half()), model, x.half())


def test_ordinary_scales_are_folded_in_every_dtype():
    for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        fast = ctt.optimize(scaled_by_norm(50).to(dtype), x := torch.ones(1, 64, 5, 5, dtype=dtype))
        assert not any(job.problem.epilogue.scales for job in ctt.workload(fast, x).jobs)
