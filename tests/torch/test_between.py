"""What lies between convolutions runs in convtune's kernels, and gives PyTorch's results."""

import functools
import gc
import itertools
import random

import pytest

import convtune as ct
from convtune.backends.cpu.compiled import launches

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

import convtune.torch as ctt  # noqa: E402
from tests.torch.networks import Net, compiled, expected_of  # noqa: E402

AUTO = torch.export.Dim.AUTO
CHANNELS = 43  # some wide columns, a whole vector and a partial one
# PyTorch's operators that only describe memory, or that restore the order of an output.
PLUMBING = ("empty", "view", "as_strided", "permute", "transpose", "reshape", "flatten", "lift")
PLUMBING += ("copy", "contiguous", "clone", "squeeze", "expand", "alias", "to", "detach")
PLUMBING += ("slice", "narrow", "select", "split", "chunk", "movedim", "sym_size")


@pytest.fixture(autouse=True)
def no_searches():
    ct.configure(on_miss="heuristic")


def pooled(m, y):
    return [
        F.max_pool2d(y, 3, 2, 1),
        F.max_pool2d(y, (2, 3), (3, 1), (1, 0), (2, 1)),
        F.avg_pool2d(y, 2),
        F.avg_pool2d(y, 3, 2, 1),
        F.avg_pool2d(y, 3, 2, 1, count_include_pad=False),
        F.adaptive_avg_pool2d(y, 1),
        y.mean((2, 3)),
    ]


def upsampled(m, y):
    return [
        F.interpolate(y, scale_factor=2),
        F.interpolate(y, scale_factor=(3, 1), mode="nearest-exact"),
        F.interpolate(y, (11, 30)),
        F.interpolate(y, scale_factor=2, mode="bilinear"),
        F.interpolate(y, (9, 23), mode="bilinear", align_corners=True),
    ]


def concatenated(m, y):
    small = F.avg_pool2d(y, 1)
    dense = F.relu(m.batch(torch.cat([y, m.other(y)], 1)))
    return [dense, torch.cat([F.max_pool2d(y, 3, 1, 1), y, small, *[y] * 33], 1)]


def pyramid(m, y):
    both = torch.cat([y, m.other(y)], 1)
    pools = [F.max_pool2d(both, 5, 1, 2), F.avg_pool2d(both, 3, 1, 1), F.pad(both, (0, 0))]
    return [torch.cat([both, *pools], 1), torch.cat([F.avg_pool2d(both, 1), both], 1).relu()]


def gated(m, y):
    gate = m.other(F.adaptive_avg_pool2d(y, 1))
    return [y * F.hardsigmoid(gate), F.gelu(y + gate), F.silu(y + y.tanh()), m.prelu(y)]


def linear(m, y):
    rows = m.norm(y.permute(0, 2, 3, 1))
    return [rows + m.down(F.gelu(m.up(rows))), m.up(y.flatten(2).transpose(1, 2)).relu()]


def sliced(m, y):
    both = torch.cat([y, m.other(y)], 1)
    a, b = both.chunk(2, 1)
    few, rest = y.split([5, CHANNELS - 5], 1)
    swapped = F.relu(m.batch(torch.cat([rest, m.other(b).relu(), few], 1)))
    return [swapped, a * b, a - b, F.max_pool2d(rest, 3, 1, 1), m.other(y[:, :, 1:-2])]


def broadcast(m, y):
    rows, mask = y.permute(0, 2, 3, 1), m.other(y)[:, :1]
    size = torch.linalg.vector_norm(rows, dim=(1, 2), keepdim=True)
    scaled = torch.addcmul(m.norm.bias, m.norm.weight, rows * size)
    return [scaled, rows - rows.mean((1, 2), keepdim=True), y * mask, mask - y, y * 0.3 + 2]


def summed(m, y):
    paths = torch.cat([y, m.other(y), y.relu()], 1).unflatten(1, (3, CHANNELS))
    return [paths.sum(1), paths[:, 1:].sum(-4, keepdim=True), m.batch(paths[:, 1:].flatten(1, 2))]


def padded(m, y):
    modes = "reflect", "replicate", "circular", "constant"
    return [F.pad(y, sides, mode) for mode in modes for sides in ((3, 1, 0, 2), (0, 6, 5, 4))]


def reduced(m, y):
    rows = y.permute(0, 2, 3, 1)
    norm = torch.linalg.vector_norm(y, dim=(-1, -2)) + y.mean(1).sum((1, 2))[:, None]
    return [
        y.mean(2),
        y.sum((0, 2, 3), keepdim=True),
        rows.mean(2),
        rows.sum((2, 1)),
        norm,
        y * y**2,
        (y + 1e4).var(1, keepdim=True),
        y.var((-1, 2), unbiased=False),
        y[:, 1:].unflatten(1, (6, 7)).var((2, 3, 4), correction=0.5, keepdim=True),
        y.var((0, 1, 2, 3)),
    ]


def shuffled(m, y):
    def shuffle(x, groups):
        parts = x.view(x.shape[0], groups, -1, *x.shape[2:])
        return parts.transpose(1, 2).contiguous().view(x.shape)

    return [shuffle(torch.cat([y, m.other(y), *[y] * more], 1), 2 + more) for more in range(4)]


def tokens(m, y):
    rows = m.norm(y.flatten(2).transpose(1, 2))
    joined = torch.cat([m.norm.bias.expand(y.shape[0], 1, -1), rows, rows * 2], 1)
    return [m.up(m.norm(joined)), m.norm(m.norm(y.transpose(1, 3)).transpose(1, 2))]


def spelled_out(m, y):
    gain, shift = m.norm.weight[:, None, None], m.norm.bias.view(1, -1, 1, 1)
    centred, rows = y - y.mean(1, keepdim=True), y.flatten(2).transpose(1, 2)
    variance = (y - y.mean(1, keepdim=True)).pow(2).mean(1, keepdim=True)
    deviation = (rows.var(-1, keepdim=True, unbiased=False) + 0.1).sqrt()
    return [
        gain * (centred / torch.sqrt(variance + 1e-6)) + shift,
        F.gelu(torch.rsqrt((centred * centred).mean(-3, True) + 1e-5) * centred * gain),
        (rows - rows.mean(2, True)) / deviation + m.norm.bias,
        F.mish(y * 30) * gain + y,
    ]


FUNCTIONS = pooled, upsampled, concatenated, gated, linear, sliced, broadcast, summed, padded
FUNCTIONS += reduced, shuffled, tokens, pyramid, spelled_out


def model_of(function):
    torch.manual_seed(0)
    parts = dict(
        first=nn.Conv2d(3, CHANNELS, 1),
        other=nn.Conv2d(CHANNELS, CHANNELS, 1),
        batch=nn.BatchNorm2d(2 * CHANNELS),
        norm=nn.LayerNorm(CHANNELS),
        up=nn.Linear(CHANNELS, 70),
        down=nn.Linear(70, CHANNELS),
        prelu=nn.PReLU(),
    )
    for values in parts["norm"].parameters():
        values.data.uniform_(-2, 2)
    return Net(lambda m, x: function(m, m.first(x)), **parts).requires_grad_(False)


def assert_like_eager(fast, model, x):
    for found, eager, exact in zip(fast(x), model(x), expected_of(model, x), strict=True):
        assert found.shape == eager.shape and torch.equal(found.isnan(), eager.isnan())
        errors = [(y - exact).nan_to_num().abs().max() for y in (found, eager)]
        assert errors[0] <= 2 * errors[1] + 1e-6 * exact.nan_to_num().abs().max()


def computed_by_pytorch(fast, x):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        fast(x)
    names = {event.name[6:] for event in profile.events() if event.name.startswith("aten::")}
    return {name for name in names if not any(word in name for word in PLUMBING)}


@pytest.mark.parametrize("function", FUNCTIONS)
def test_any_size_and_a_nan(function):
    model = model_of(function)
    free = {"inputs": ({0: AUTO, 2: AUTO, 3: AUTO},)}
    fast = ctt.optimize(model, torch.randn(2, 3, 8, 9), dynamic_shapes=free)
    # PyTorch 2.11 traces a strided pooling only for sizes that leave the example's remainder.
    for batch, *cells in ((2, 8, 9), (1, 32, 17), (3, 14, 41), (2, 8, 9)):
        for x in torch.randn(3, batch, 3, *cells):  # the later calls repeat the first's launches
            assert_like_eager(fast, model, x)
        x[-1, 0, 3, 4] = torch.nan
        assert_like_eager(fast, model, x)
    if launches.has_layers("float32"):
        assert computed_by_pytorch(fast, x) == set()


@pytest.mark.parametrize("function", FUNCTIONS)
def test_under_torch_compile(function):
    model, x = model_of(function), torch.randn(2, 3, 10, 7)
    torch.compiler.reset()
    assert_like_eager(compiled(model), model, x)


def random_window(pick, rank):
    kernel = [pick.randint(1, 4) for _ in range(rank)]
    stride, padding = (
        [pick.randint(1, 3) for _ in kernel],
        [pick.randint(0, k // 2) for k in kernel],
    )
    sizes, ceil = [pick.randint(1, 13) for _ in kernel], pick.random() < 0.5
    mode, other = ["linear", "bilinear", "trilinear"][rank - 1], pick.random() < 0.5
    name, options = pick.choice(
        [
            (f"max_pool{rank}d", (kernel, stride, padding, 1 + other, ceil)),
            (f"avg_pool{rank}d", (kernel, stride, padding, ceil, other)),
            (f"adaptive_avg_pool{rank}d", (sizes,)),
            (f"adaptive_max_pool{rank}d", (sizes,)),
            ("interpolate", (sizes, None, "nearest-exact" if other else "nearest")),
            ("interpolate", (sizes, None, mode, other)),
            ("interpolate", (None, pick.choice([0.5, 1.0, 1.1, 1.7, 3.0]), mode, other)),
        ]
    )
    return lambda y: getattr(F, name)(y, *options)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_random_windows(rank):
    pick = random.Random(rank)
    windows = [random_window(pick, rank) for _ in range(40)]
    first = getattr(nn, f"Conv{rank}d")(2, 11, 1)
    model = Net(lambda m, x: [window(m.first(x)) for window in windows], first=first)
    x = torch.randn(2, 2, *(7, 10, 9)[-rank:])
    fast = ctt.optimize(model.requires_grad_(False), x)
    torch.testing.assert_close(fast(x), model(x), rtol=1e-5, atol=1e-5)


# Each takes a model, and two values with as many cells. Their channels may differ.
JOINS = [
    *[lambda m, a, b: torch.cat([a, b], 1)] * 3,
    lambda m, a, b: torch.cat([a, F.max_pool2d(a, 3, 1, 1), b], 1),
    lambda m, a, b: F.avg_pool2d(a, 3, 1, 1),
    lambda m, a, b: F.interpolate(F.max_pool2d(a, 2), scale_factor=2.0),
    lambda m, a, b: F.pad(a[:, :, 1:], (0, 0, 0, 1), "reflect"),
    lambda m, a, b: F.batch_norm(a, m.table[0, : a.shape[1]], m.table[1, : a.shape[1]]),
    lambda m, a, b: F.group_norm(a, 1, eps=0.1),
    lambda m, a, b: m.other(a[:, -CHANNELS:]),
    lambda m, a, b: a.relu(),
    lambda m, a, b: a - b.mean(1, keepdim=True),
    lambda m, a, b: a[:, :CHANNELS] + b[:, -CHANNELS:],
    lambda m, a, b: a.unflatten(1, (CHANNELS, -1)).transpose(1, 2).flatten(1, 2),
]


@pytest.mark.parametrize("seed", range(6))
def test_random_joins_whose_values_have_several_readers(seed):
    def forward(m, y):
        pick, results = random.Random(seed), []
        for _ in range(12):
            values = [y, m.other(y)]
            for _ in range(5):
                values.append(pick.choice(JOINS)(m, *pick.choices(values[-3:], k=2)))
            results += [values[-1], pick.choice(values) * 2]
        return results

    model = model_of(forward)
    model.register_buffer("table", torch.rand(2, 3**5 * CHANNELS) + 0.5)
    fast = ctt.optimize(model, torch.randn(2, 3, 4, 6))
    for x in torch.randn(3, 2, 3, 4, 6):
        torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("free", [None, {"inputs": ({0: AUTO},)}])
def test_outputs_whose_order_export_mispredicts(free):
    def forward(m, y):
        shared, statistics = m.batch(y.transpose(1, 2)), (m.batch.running_mean, m.batch.running_var)
        other = torch.native_batch_norm(y.transpose(1, 2), None, None, *statistics, False, 0, 1e-5)
        return shared, shared[0], other[0].relu()

    model, x = model_of(forward), torch.randn(2, 3, 2 * CHANNELS, 5)
    fast = ctt.optimize(model, x, dynamic_shapes=free)
    torch.testing.assert_close(fast(x), model(x), check_stride=True)


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_a_trace_may_not_fix_free_sizes():
    model, x = model_of(lambda m, y: y.reshape(y.shape[0], -1)), torch.randn(2, 3, 5, 5)
    torch.testing.assert_close(torch.jit.trace(ctt.optimize(model, x), x)(-x), model(-x))
    with pytest.raises(ct.ArgumentError, match="would fix the free sizes"):
        torch.jit.trace(ctt.optimize(model, x, dynamic_shapes={"inputs": ({0: AUTO},)}), x)


def test_an_export_keeps_free_sizes_and_their_bounds():
    model, x = model_of(gated), torch.randn(2, 3, 5, 5)
    fast = ctt.optimize(model, x, dynamic_shapes={"inputs": ({0: torch.export.Dim("n", max=4)},)})
    exported = torch.export.export(fast, (x,), dynamic_shapes={"args": ({0: AUTO},)}).module()
    torch.testing.assert_close(exported(other := torch.randn(4, 3, 5, 5)), model(other))
    with pytest.raises((AssertionError, RuntimeError), match="<= 4"):
        exported(torch.randn(5, 3, 5, 5))


def spelled_norm(m, y, axes=(1, 1), power=2, keeps=True, other=None, term=None, correction=None):
    centred = y - (other(y) if other else y).mean(axes[0], keepdim=True)
    variance = centred.pow(power).mean(axes[1], keeps)
    if correction is not None:
        variance = y.var(axes[1], correction=correction, keepdim=True)
    normed = centred / (variance + 1e-3).sqrt()
    return [term(m, normed) if term else normed]


NEARLY_NORMS = [
    dict(axes=(1, 2)),
    dict(axes=(3, 3)),
    dict(axes=((1, 2), (1, 2))),
    dict(axes=(2, 1), correction=0),
    dict(correction=1),
    dict(power=4),
    dict(keeps=False),
    dict(other=torch.relu),
    dict(term=lambda m, y: y * m.norm.weight + m.norm.bias),
    dict(term=lambda m, y: y * y + y),
    dict(term=lambda m, y: torch.add(y, m.norm.bias[:, None, None], alpha=2)),
    dict(term=lambda m, y: y * m.norm.weight.view(1, 1, -1, 1, 1)),
    dict(term=lambda m, y: torch.add(y * m.norm.weight, y, alpha=3)),
]


@pytest.mark.parametrize("options", NEARLY_NORMS)
def test_what_only_looks_like_a_norm_over_the_channels(options):
    model, x = model_of(functools.partial(spelled_norm, **options)), torch.randn(1, 3, 43, 43)
    assert_like_eager(ctt.optimize(model, x), model, x)


def test_a_norm_that_is_scaled_by_its_own_deviations():
    def forward(m, y):
        row = y.mean((2, 3))
        centred = row - row.mean(1, True)
        return [centred / (centred.square().mean(1, True) + 1).sqrt() * centred]

    model, x = model_of(forward), torch.randn(1, 3, 5, 5)
    assert_like_eager(ctt.optimize(model, x), model, x)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_a_variance_of_one_value():
    model = model_of(lambda m, y: [y.var(0), y.var(0, correction=0)])
    x = torch.randn(1, 3, 4, 4)
    torch.testing.assert_close(ctt.optimize(model, x)(x), model(x), equal_nan=True)


EXACT = {
    "a product that cancels": lambda m, y: (y * y + -(y * y)).sqrt(),
    "a sum's order": lambda m, y: (y.abs() * 3 + y.floor().mT).as_strided((99,), (1,)) + 1,
    "a short sum's order": lambda m, y: y.mT.abs().sum(0).as_strided((99,), (3,)) * 2,
}


@pytest.mark.parametrize("name", EXACT)
def test_a_rewrite_keeps_the_rounding_and_the_order(name):
    model, x = model_of(EXACT[name]), torch.randn(2, 3, 8, 8)
    torch.compiler.reset()
    for fast in ctt.optimize(model, x), compiled(model):
        torch.testing.assert_close(fast(x), model(x))


def test_mish_of_any_value():
    model = Net(lambda m, x: F.mish(m.first(x)), first=nn.Conv1d(1, 1, 1, bias=False))
    model.requires_grad_(False).first.weight.fill_(1)
    extremes = torch.tensor([1e-30, 1e30, torch.inf, torch.nan])
    x = torch.cat([torch.linspace(-80, 80, 9999), extremes, -extremes])[None, None]
    found, exact = ctt.optimize(model, x)(x), F.mish(x.double()).float()
    torch.testing.assert_close(found, exact, rtol=5e-7, atol=0, equal_nan=True)


def test_a_layer_norm_of_nearly_equal_values():
    model = model_of(lambda m, y: [m.norm((y * 1e-3 + 100).permute(0, 2, 3, 1))])
    x = torch.randn(2, 3, 9, 9)
    assert_like_eager(ctt.optimize(model, x), model, x)


def test_copies_of_operands_last_until_their_kernel_has_run():
    def forward(m, x):
        return [m.last(torch.cat([m.first(x), x, x.transpose(2, 3), x.flip(2)], 1))]

    model = Net(forward, first=nn.Conv2d(8, 8, 1), last=nn.Conv2d(32, 8, 1)).requires_grad_(False)
    fast = ctt.optimize(model, torch.randn(1, 8, 90, 90))
    for x in torch.randn(3, 1, 8, 90, 90):
        assert_like_eager(fast, model, x)


def unusual_windows(m, y):
    return [
        F.interpolate(y, scale_factor=1.05, mode="bilinear"),  # it leaves the height as it is
        F.interpolate(y, scale_factor=(1.005, 2.005)),
        torch.ops.aten.upsample_nearest2d(y, [2 * y.shape[2], y.shape[3]], 3.0, 3.0),
        F.max_pool3d(y, 2),  # without a batch axis
    ]


@pytest.mark.parametrize("way", [ctt.optimize, compiled])
def test_windows_on_which_pytorchs_kernels_disagree(way):
    model, x = model_of(unusual_windows), torch.randn(2, 3, 8, 100)
    torch.compiler.reset()
    torch.testing.assert_close(way(model, x)(x), model(x), rtol=1e-4, atol=1e-4)


def test_torch_compile_keeps_an_upsampling_whole():
    model = model_of(upsampled)
    torch.compiler.reset()
    fast = compiled(model, dynamic=True)
    for x in torch.randn(0, 3, 10, 7), torch.randn(2, 3, 10, 7):
        torch.testing.assert_close(fast(x), model(x))
    if launches.has_layers("float32"):
        assert computed_by_pytorch(fast, x) == set()


def test_derivatives_inside_a_compiled_graph():
    def loss(y):
        return F.adaptive_avg_pool2d(F.interpolate(y, scale_factor=2).sin(), 3).square().sum()

    model, x = model_of(lambda m, y: torch.func.grad(loss)(y)), torch.randn(2, 3, 5, 7)
    torch.compiler.reset()
    torch.testing.assert_close(compiled(model)(x), model(x))


def test_a_copy_that_is_viewed_as_another_dtype():
    def forward(m, x):
        return m.last(x.transpose(2, 3).contiguous().view(torch.float32))

    model = Net(forward, last=nn.Conv2d(3, 8, 1)).requires_grad_(False)
    x = torch.randn(1, 3, 5, 4).view(torch.int16).transpose(2, 3).contiguous()
    torch.testing.assert_close(ctt.optimize(model, x)(x), model(x))


def test_the_exact_nearest_cell_where_pytorchs_two_orders_disagree():
    model = model_of(lambda m, y: [F.interpolate(y, (2, 141), mode="nearest-exact")])
    x = torch.randn(1, 3, 2, 2)
    torch.testing.assert_close(ctt.optimize(model, x)(x), model(x))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular", "constant"])
def test_the_longest_padding_and_a_crop(mode, rank):
    longest = 3 if mode == "reflect" else 4

    def forward(m, x):
        return [F.pad(m.first(x), sides * rank, mode) for sides in ((longest,) * 2, (-1, 2))]

    model = Net(forward, first=getattr(nn, f"Conv{rank}d")(2, 11, 1)).requires_grad_(False)
    x = torch.randn(2, 2, *[4] * rank)
    torch.testing.assert_close(ctt.optimize(model, x)(x), model(x))


def random_view(pick):
    """Return a function that may turn or thin a tensor, and cuts some axes down to one cell."""
    index = tuple(pick.choice([slice(None), slice(None), slice(-1, None)]) for _ in range(4))
    thinned = lambda y: torch.cat([y, y], 1)[:, ::2]  # noqa: E731
    change = pick.choice([thinned, lambda y: y.mT, *[lambda y: y] * 3])
    return lambda y: change(y)[index]


@pytest.mark.parametrize("batch", [1, 3])
def test_arithmetic_on_random_views_gives_the_same_bits(batch):
    pick = random.Random(batch)
    cases = [
        (pick.choice([torch.add, torch.sub, torch.mul]), random_view(pick), random_view(pick))
        for _ in range(60)
    ]

    def forward(m, y):
        z = m.other(y)
        return [y, z, *(function(a(y), b(z)) for function, a, b in cases)]

    model = model_of(forward)
    fast = ctt.optimize(model, torch.randn(batch, 3, 7, 7))
    for x in torch.randn(2, batch, 3, 7, 7):
        x[0, 0, 0, 0] = torch.inf
        y, z, *results = fast(x)
        for found, (function, a, b) in zip(results, cases, strict=True):
            torch.testing.assert_close(found, function(a(y), b(z)), rtol=0, atol=0, equal_nan=True)


def test_what_pytorch_computes_between_steps_is_read_anew():
    def forward(m, y):
        flipped = y.flip(1).contiguous()  # channels-first, so a step must copy it
        return [m.other(torch.cat([y.sin(), flipped], 1)[:, 1:-42]), m.other(y.cos() * y)]

    model = model_of(forward)
    fast = ctt.optimize(model, torch.randn(1, 3, 5, 5))
    for x in torch.randn(6, 1, 3, 5, 5):
        assert_like_eager(fast, model, x)


@pytest.mark.parametrize("width", [1, 6, 40])
def test_a_sum_of_two_orders_in_memory(width):
    def forward(m, y):
        other = m.other(y).flip(1).contiguous()
        return [m.other(y + other), m.other(other * y), m.other(y - y.transpose(2, 3))]

    model, xs = model_of(forward), torch.randn(4, 2, 3, width, width)
    fast = ctt.optimize(model, xs[0])
    for x in xs:
        assert_like_eager(fast, model, x)
    if launches.has_layers("float32"):
        assert computed_by_pytorch(fast, x) == {"flip"}


def test_a_repeated_stretch_copies_its_windows_anew_in_any_mode(monkeypatch):
    def forward(m, y):
        windows = y.reshape(1, CHANNELS, 2, 3, 2, 3).permute(0, 2, 4, 1, 3, 5)
        return [m.other(m.other(windows.reshape(4, CHANNELS, 3, 3)))]

    model, xs = model_of(forward), torch.randn(8, 1, 3, 6, 6)
    fast, flushes, run = ctt.optimize(model, xs[0]), [], launches.run
    monkeypatch.setattr(launches, "run", lambda *given: flushes.append(run(*given)))
    for number, x in enumerate(xs):
        flushes.clear()
        with torch.inference_mode(number < 5):
            assert_like_eager(fast, model, x)
    assert len(flushes) == 1


def test_a_step_copies_pytorchs_result_anew_wherever_that_lies():
    def forward(m, x):
        return [m.last(torch.cat([m.first(x) * x.transpose(2, 3), x], 1))]

    model = Net(forward, first=nn.Conv2d(8, 8, 1), last=nn.Conv2d(16, 8, 1)).requires_grad_(False)
    xs = torch.randn(20, 2, 8, 5, 5)
    fast = ctt.optimize(model, xs[0])
    for at in [0, 1, 0, 1, *range(20), 19, 0]:
        assert_like_eager(fast, model, xs[at].normal_())


def test_a_deep_model_holds_no_more_copies_than_a_shallow_one():
    def block(m, y):
        windows = y.reshape(1, CHANNELS, 8, 8, 8, 8).transpose(3, 4).reshape(y.shape)
        return m.other(windows) + m.other(y.transpose(2, 3))

    def held(depth):
        model = model_of(lambda m, y: [functools.reduce(lambda y, _: block(m, y), range(depth), y)])
        fast, before = ctt.optimize(model, x), large_blocks()
        for _ in range(4):
            assert_like_eager(fast, model, x.normal_())
        return len(large_blocks() - before)

    def large_blocks():
        gc.collect()
        found = (t for t in gc.get_objects() if type(t) is torch.Tensor and t.layout == x.layout)
        return {t.data_ptr() for t in found if t.numel() == CHANNELS * 64 * 64}

    x = torch.randn(1, 3, 64, 64)
    assert 0 < held(12) <= held(4) + 1


def test_copies_of_one_shape_keep_their_own_dtypes():
    def forward(m, x):
        return [m.narrow(x), m.wide(x.double())]

    model = Net(forward, narrow=nn.Conv2d(5, 4, 1), wide=nn.Conv2d(5, 4, 1).double())
    model, x = model.requires_grad_(False), torch.randn(2, 5, 6, 7)
    fast = ctt.optimize(model, x)
    for _ in range(3):
        torch.testing.assert_close(fast(x.normal_()), model(x))


def test_small_constants_are_computed_once_and_never_shared_with_the_caller():
    def forward(m, y):
        table = m.up.weight[torch.arange(6) * 2].softmax(1)
        return [y.mean((2, 3))[:, None] + table, table * 2, torch.ones(3)[1:]]

    model, x = model_of(forward), torch.randn(2, 3, 4, 4)
    fast = ctt.optimize(model, x)
    for result in fast(x):
        result.zero_()
    assert_like_eager(fast, model, x)
    assert not {"index", "arange", "softmax"} & computed_by_pytorch(fast, x)


def test_a_large_constant_is_not_kept():
    model = model_of(lambda m, y: [y.sum() * torch.full((2000, 2000), 2.0).cumsum(0)])
    x = torch.randn(1, 3, 4, 4)
    assert "cumsum" in computed_by_pytorch(ctt.optimize(model, x), x)


@pytest.mark.parametrize("shape", [(2, 3, 20, 21), (1, 3, 1, 400), (3, 3, 200, 1)])
def test_reductions_over_any_axes(shape):
    every = [axes for count in (1, 2, 3) for axes in itertools.combinations(range(4), count)]
    functions = torch.mean, torch.sum, torch.linalg.vector_norm

    def forward(m, y):
        sources = y, y.transpose(0, 2), y[:, 1:]
        cases = itertools.product(sources, functions, every)
        return [f(x, dim=axes, keepdim=len(axes) == 2) for x, f, axes in cases]

    model, x = model_of(forward), torch.randn(shape) + 1
    for found, exact in zip(ctt.optimize(model, x)(x), expected_of(model, x), strict=True):
        torch.testing.assert_close(found.double(), exact, rtol=0, atol=2e-6 * exact.abs().max())


def test_large_copies_to_channels_first_order():
    def forward(m, y):
        flat = m.other(y).flatten(1)
        return [y, y.softmax(1), y.mT.contiguous().sin(), m.norm(flat.view(-1, CHANNELS))]

    model = model_of(forward)
    fast = ctt.optimize(model, torch.randn(2, 3, 19, 23))
    xs = torch.randn(4, 2, 3, 19, 23)
    for x, results in zip(xs, [fast(x) for x in xs], strict=True):
        torch.testing.assert_close(results, model(x), rtol=1e-4, atol=1e-5, check_stride=True)


def after_pytorch(m, y):
    return [y.sin(), y.flatten(1).cos(), y.amax(1), m.up(y.flatten(1)[:, :CHANNELS])]


def expanded(m, y):
    mask = m.other(y)[:, :1]
    windows = y.unfold(3, 3, 1)
    means = y.mean((2, 3), keepdim=True)
    return [means.expand(y.shape) * y.sum(1, True), means.expand(y.shape) * mask, windows * windows]


def shuffled_in_vain(m, y):
    z = y.mT.sin()
    return [z.unflatten(1, (1, CHANNELS)).transpose(1, 2).reshape(z.shape).cos(), z]


def huge_norm(m, y):
    return [torch.linalg.vector_norm(y.sum(1, keepdim=True) * 1e25, dim=1) * 1e-25]


@pytest.mark.parametrize("function", [after_pytorch, expanded, shuffled_in_vain, huge_norm])
@pytest.mark.parametrize("way", [ctt.optimize, compiled])
def test_views_in_unusual_places(way, function):
    model, xs = model_of(function), torch.randn(3, 2, 3, 6, 7)
    torch.compiler.reset()
    fast = way(model, xs[0])
    for x in xs:
        torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
