"""``optimize`` and the ``torch.compile`` back end, which share one graph pass."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

import convtune as ct
from tests.support import counting

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.export import Dim  # noqa: E402

import convtune.torch as ctt  # noqa: E402
from tests.torch.networks import (  # noqa: E402
    Net,
    assert_close,
    block,
    compiled,
    conv,
    expected_of,
    pytorchs_operators,
)

F = nn.functional
pytestmark = [
    pytest.mark.usefixtures("untuned"),
    pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore::FutureWarning"),
]


both_ways = pytest.mark.parametrize("make", [ctt.optimize, compiled])


@both_ways
def test_a_block_is_folded_and_fused_whole(place, make):
    model, x = block().to(place), torch.randn(2, 3, 21, 19, device=place)
    state, fast = copy.deepcopy(model.state_dict()), make(model, x)
    for _ in range(2):
        with counting() as grown:
            y = fast(x)
        assert_close(y, expected_of(model, x))
        assert grown.misses == 3
    assert y.is_contiguous() and not y.requires_grad
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    left = pytorchs_operators(fast, x)
    # Compiled, the weights are live, and folding them is arithmetic on small vectors.
    assert left <= (set() if make is ctt.optimize else {"add", "mul", "sub"})


ACTIVATIONS = [F.relu, F.relu6, F.hardswish, F.silu, F.gelu, F.elu, torch.tanh, torch.sigmoid]
ACTIVATIONS += [nn.LeakyReLU(0.2), nn.ReLU6(), lambda y: y * y.sigmoid(), lambda y: y.clamp(0, 6)]


def test_every_activation_is_fused_and_its_lookalikes_are_not():
    x = 8 * torch.randn(1, 8, 5, 5)
    lookalikes = [nn.GELU("tanh"), nn.ELU(0.5), nn.Hardtanh(), lambda y: y.clamp(0, 5)]
    lookalikes += [lambda y: y + y, lambda y: 1 - y, lambda y: torch.add(y, x, alpha=2)]
    for group in (ACTIVATIONS, lookalikes):
        model = Net(
            lambda m, x, group=group: torch.stack([f(m.layer(x)) for f in group]), layer=conv()
        )
        fast = ctt.optimize(model, x)
        assert_close(fast(x), expected_of(model, x))
        assert bool(pytorchs_operators(fast, x)) == (group is lookalikes)


@both_ways
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_transposed_functional_and_weight_normed_layers(rank, make):
    def forward(m, x):
        y = F.leaky_relu(m.norm(m.up(x)), 0.1)
        return (
            getattr(F, f"conv{rank}d")(y, m.w, padding="same", dilation=2, groups=2) * m.scale + 1
        )

    up = getattr(nn, f"ConvTranspose{rank}d")(4, 6, 3, 2, 1, output_padding=1, groups=2)
    model = Net(
        forward,
        up=nn.utils.parametrizations.weight_norm(up),
        norm=getattr(nn, f"BatchNorm{rank}d")(6),
        w=nn.Parameter(torch.randn(4, 3, *[2] * rank)),
        scale=torch.randn(4, *[1] * rank),
    )
    x = torch.randn(2, 4, *[5] * rank)
    fast = make(model, x)
    assert_close(fast(x), expected_of(model, x))
    left = pytorchs_operators(fast, x)
    assert not left if make is ctt.optimize else not any("conv" in name for name in left)


def writes_through_a_view(m, x):
    y = m.layer(x)
    y.view(len(y), -1)[:, :7] = 1
    return y


def adds_into_an_alias(m, x):
    z = x * 2
    seen = z.flatten(2)
    z += m.layer(x)
    return z.flatten(2) + seen


def returns_an_intermediate(m, x):
    y = m.layer(x)
    return m.layer(m.layer(F.dropout(y, 0.5, False)).relu()) + y[:, :1], y.type_as(x)[0]


ODD = {
    "view": lambda m, x: m.layer(x).view(2, -1).softmax(1),
    "strides": lambda m, x: m.layer(x).as_strided((3, 5), (7, 2)),
    "complex": lambda m, x: torch.view_as_complex(m.layer(x).view(2, -1, 2)).abs(),
    "attention": lambda m, x: F.scaled_dot_product_attention(*[m.layer(x)] * 3),
    "group_norm": lambda m, x: F.silu(F.group_norm(m.layer(x).flatten(2), 4)),
    "no batch": lambda m, x: m.layer(x[0]).relu(),
    "filter from the input": lambda m, x: F.conv2d(x, x[:, :, :3, :3]).relu(),
    "gate from the input": lambda m, x: m.layer(x[:1]) * x[:1].mean((2, 3), keepdim=True),
    "broadcast residual": lambda m, x: m.layer(x) + x[:1],
    "other paddings": lambda m, x: m.layer(F.pad(F.pad(x, (1, -1)), (1, 1), value=2.0)),
    "returns a weight": lambda m, x: (m.layer(x), m.layer.weight[0], m.layer.bias),
    "filter from a convolution": lambda m, x: F.conv2d(x, m.layer(m.layer.weight).relu()),
    **{f.__name__: f for f in (writes_through_a_view, adds_into_an_alias, returns_an_intermediate)},
}


@pytest.mark.parametrize("name", ODD)
def test_all_else_gives_pytorchs_results_and_no_call_disturbs_another(name):
    model, inputs = Net(ODD[name], layer=conv()), torch.randn(2, 2, 8, 6, 6)
    kept, fast = inputs.clone(), ctt.optimize(model, inputs[0])
    flat = torch.utils._pytree.tree_leaves
    for result in flat(fast(inputs[0])):
        result.zero_()
    results = [fast(x) for x in inputs]
    assert torch.equal(inputs, kept)
    for found, expected in zip(
        flat(results), flat([expected_of(model, x) for x in inputs]), strict=True
    ):
        assert_close(found, expected)


def test_compiled_operators_that_assume_an_order_get_it():
    names = "view", "attention", "group_norm", "no batch", "filter from the input", "complex"
    model = Net(lambda m, x: [ODD[name](m, x) for name in names], layer=conv())
    x = torch.randn(2, 8, 6, 6)
    for found, expected in zip(compiled(model)(x), expected_of(model, x), strict=True):
        assert_close(found, expected)


@both_ways
def test_a_tensor_that_the_code_spells_out(make):
    model = Net(lambda m, x: m.layer(x) * torch.tensor([1.0, 2, 3]), layer=conv())
    x = torch.randn(2, 8, 3, 3)
    assert_close(make(model, x)(x), expected_of(model, x))


def test_random_numbers_and_state_are_pytorchs():
    def forward(m, x):
        m.count += 1
        return torch.randn_like(y := m.layer(x)) + y * m.count

    model, x = Net(forward, layer=conv(), count=torch.zeros(1)), torch.randn(1, 8, 6, 6)
    fast = ctt.optimize(model, x)
    for seed in range(2):
        results = [(torch.manual_seed(seed), each(x))[1] for each in (fast, model)]
        assert_close(results[0], results[1].detach())


def test_a_streaming_model_keeps_its_buffers():
    def forward(m, x):
        old, y = m.old, m.layer(x + m.old)
        m.old = y
        return old, old[0], m.old, m.total.add_(y)

    state = {name: torch.randn(1, 8, 4, 4) for name in ("old", "total")}
    model, inputs = Net(forward, layer=conv(), **state), torch.randn(3, 1, 8, 4, 4)
    fast = ctt.optimize(model, inputs[0])
    for x, results in zip(inputs, [fast(x) for x in inputs], strict=True):
        with torch.no_grad():
            torch.testing.assert_close(results, model(x))
    twin = copy.deepcopy(fast)
    torch.testing.assert_close(twin(inputs[0]), fast(inputs[0]))


@pytest.mark.filterwarnings("error::convtune.torch.ConversionWarning")
def test_the_older_norms_are_folded_and_are_not_taken_for_state():
    def forward(m, x):
        return m.rnn(m.second(m.first(x)).flatten(2))[0]

    first, second = nn.utils.weight_norm(conv()), nn.utils.spectral_norm(conv())
    model, x = Net(forward, first=first, second=second, rnn=nn.GRU(4, 3)), torch.randn(1, 8, 2, 2)
    fast = ctt.optimize(model, x)
    assert_close(fast(x), model(x).detach())
    assert [step.weight is not None for step in fast._graphs.steps] == [True, True]


def test_views_still_share_memory_after_a_break_in_the_graph():
    def forward(m, x):
        y = m.layer(x)
        half = y.chunk(2, 1)[0]
        torch._dynamo.graph_break()
        half.zero_()
        return y

    model, x = Net(forward, layer=conv()), torch.randn(2, 8, 6, 6)
    with torch.no_grad():
        assert_close(torch.compile(model, backend="convtune")(x), expected_of(model, x))


@both_ways
def test_casts_permutations_and_reads_of_sizes_hide_no_fusion(make):
    def forward(m, x):
        y = m.layer(x)
        height = y.shape[2]
        y = F.dropout(y.to(x.dtype) * m.scale.rsqrt(), training=False) + x
        y = F.gelu(y.type_as(x).flatten(2).transpose(1, 2))
        return y.reshape(2, height, -1), m.layer(x).clamp(min=0)

    model, x = Net(forward, layer=conv(), scale=1 + torch.rand(8, 1, 1)), torch.randn(2, 8, 9, 7)
    free = {"dynamic_shapes": {"inputs": ({2: Dim.AUTO},)}}
    fast = make(model, x, **free if make is ctt.optimize else {"dynamic": True})
    for each in (x, torch.randn(2, 8, 11, 7)):
        for found, expected in zip(fast(each), expected_of(model, each), strict=True):
            assert_close(found, expected)
    assert pytorchs_operators(fast, x) <= (set() if make is ctt.optimize else {"mul"})


def test_keyword_inputs_and_an_example_that_is_given_twice():
    class Masked(nn.Conv2d):
        def forward(self, x, mask=None, shift=None):
            return super().forward(x * mask) + shift

    model, (x, mask, shift) = Masked(8, 8, 1), torch.randn(3, 1, 8, 4, 4)
    fast = ctt.optimize(model, x, shift=x, mask=x)
    assert_close(fast(mask=mask, shift=shift, x=x), model(x, mask, shift).detach())
    with pytest.raises(ct.ArgumentError, match=r"had \(_, shift=_, mask=_\)"):
        fast(x, mask=mask)


def test_sizes_are_checked_whatever_the_callers_file_is_called():
    names = {
        "ctt": ctt,
        "model": conv(),
        "x": torch.randn(2, 8, 4, 4),
        "free": {0: Dim("n", max=3)},
    }
    call = compile("ctt.optimize(model, x, dynamic_shapes=(free,))", "try_torchao.py", "eval")
    with pytest.raises(ct.ArgumentError, match="widen dynamic_shapes"):
        eval(call, names)(torch.randn(4, 8, 4, 4))


def test_structured_inputs_and_outputs_and_a_converted_model():
    def forward(m, images, scale):
        return {"sum": m.up(m.layer(images["a"]) + images["b"]) * scale, "nothing": None}

    model = ctt.convert(Net(forward, layer=conv(), up=nn.ConvTranspose2d(8, 2, 3, 2, 1, 1)))
    images = {name: torch.randn(1, 8, 5, 5) for name in "ab"}
    fast = ctt.optimize(model, images, 3)
    assert_close(fast(images, 3)["sum"], model(images, 3)["sum"].detach())
    assert fast(images, 3)["nothing"] is None and not pytorchs_operators(fast, images, 3)
    with pytest.raises(ct.ArgumentError, match="the example was 3"):
        fast(images, 4)


@both_ways
def test_dynamic_shapes_from_several_threads(make):
    model, example = block(), torch.randn(2, 3, 21, 19)
    free = {"dynamic_shapes": {"inputs": ({0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO},)}}
    fast = make(model, example, **free if make is ctt.optimize else {"dynamic": True})
    fast(example)
    inputs = [torch.randn(n, 3, size, size + 3) for n in (2, 5) for size in (12, 30, 17)] * 3
    with ThreadPoolExecutor(3) as pool:
        for x, y in zip(inputs, list(pool.map(fast, inputs)), strict=True):
            assert_close(y, expected_of(model, x))


@both_ways
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16(make, autocast):
    model, x = block(), torch.randn(2, 3, 21, 19)
    if not autocast:
        model, x = model.bfloat16(), x.bfloat16()
    with torch.autocast("cpu", torch.bfloat16, autocast):
        fast = make(model, x)
        y, left = fast(x), pytorchs_operators(fast, x)
    assert y.dtype == torch.bfloat16 and not any("conv" in name for name in left)
    assert_close(y, expected_of(model, x))


def test_a_compiled_model_follows_its_weights_and_trains():
    model, x = block(), torch.randn(2, 3, 21, 19)
    plain, fast = copy.deepcopy(model), torch.compile(model, backend="convtune")
    for each, run in ((model, fast), (plain, plain)):
        with torch.no_grad():
            run(x)
        with counting() as grown:
            run.train()(x).square().mean().backward()
        torch.optim.SGD(each.eval().parameters(), 0.1).step()
        each.second.weight.data.neg_()
        assert grown.misses == (8 if run is fast else 0)
    with torch.no_grad():
        assert_close(fast(x), expected_of(plain, x))


def test_warming_its_workload_leaves_nothing_to_tune(place):
    x = torch.randn(1, 3, 11, 11, device=place)
    fast = ctt.optimize(block().to(place), x)
    found = ctt.workload(fast, x)
    assert [job.problem.frozen for job in found.jobs if job.problem.epilogue.bias] == [True] * 3
    device = ct.interop.tensors.backend_of(x).name
    with ct.settings(effort="quick"):
        ct.warm(found, device=device)
    with ct.settings(on_miss="error"), counting() as grown:
        fast(x)
    assert (grown.hits, grown.tuned) == (3, 0)


@torch.no_grad()
def test_warming_the_workload_of_a_compiled_model_leaves_nothing_to_tune():
    fast, x = torch.compile(block(), backend="convtune"), torch.randn(1, 3, 21, 19)
    with ct.settings(effort="quick"):
        ct.warm(ctt.workload(fast, x), device="cpu")
    with ct.settings(on_miss="error"), counting() as grown:
        fast(x)
    assert (grown.hits, grown.tuned) == (3, 0)
    assert ctt.workload(fast, x).jobs[0].problem.epilogue.activation == "relu6"


@pytest.mark.cudnn
def test_a_cuda_graph_captures_it(torch_gpu):
    model, x = block(), torch.randn(2, 3, 21, 19)
    fast = ctt.optimize(model, x)
    fast(x)
    before = len(torch_gpu.cudnn.launches), torch_gpu.runtime.synchronizations
    with torch_gpu.runtime.capture(strict=True) as graph:
        fast(x)
    assert len(graph) >= 3 and len(torch_gpu.cudnn.launches) == before[0] + 3
    assert torch_gpu.runtime.synchronizations == before[1]


def test_buffers_are_reused_and_tools_see_through():
    from torch.utils.flop_counter import FlopCounterMode

    model, x = nn.Sequential(*[conv() for _ in range(6)]), torch.randn(1, 8, 9, 9)
    fast = ctt.optimize(model, x)
    assert [step.buffer for step in fast._graphs.steps] == [0, 1, 0, 1, 0, None]
    counts = []
    for each in (fast, model):
        with FlopCounterMode(display=False) as counter:
            assert_close(each(x).detach(), expected_of(model, x))
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0
    with torch.inference_mode():
        fast(torch.randn(1, 8, 9, 9))
    assert_close(fast.eval().to("cpu")(input=x), expected_of(model, x))


def test_errors_say_what_to_do():
    x = torch.randn(2, 3, 11, 11)
    fast = ctt.optimize(block(), x)
    bounded = ctt.optimize(conv(3), x, dynamic_shapes=({0: Dim("batch", max=4)},))
    branching = Net(lambda m, x: m.layer(x) if x.sum() > 0 else x, layer=conv(3))
    for call, advice in [
        (lambda: ctt.optimize(branching, x), 'use torch.compile.model, backend="convtune"'),
        (lambda: ctt.optimize(block().train(), x), r"call model.eval\(\) first"),
        (lambda: ctt.optimize(block()), "needs example inputs"),
        (lambda: fast(x[:1]), "give optimize dynamic_shapes"),
        (lambda: bounded(torch.randn(5, 3, 11, 11)), "widen dynamic_shapes"),
        (lambda: fast(x.double()), "the example was torch.float32"),
        (lambda: fast(x, x), "not arranged as"),
        (lambda: fast(x.clone().requires_grad_()), "under torch.no_grad"),
        (fast.half, "optimize it again"),
    ]:
        with pytest.raises(ct.ConvtuneError, match=advice):
            call()
    with pytest.raises(RuntimeError, match="takes no mode; leave it out"):
        compiled(conv(3), mode="max-autotune")(x)
