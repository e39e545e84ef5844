"""A converted model's batch norms and max pools give what PyTorch's give, on our kernels."""

import copy
import pickle
import pydoc
import random
from contextlib import nullcontext
from math import inf, nan

import pytest

import convtune as ct
from convtune.backends.cpu.compiled import launches

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from convtune.torch import ConversionWarning, convert, revert, training  # noqa: E402

pytestmark = pytest.mark.skipif(not launches.has_layers("float32"), reason="no compiled kernels")
SHAPE = 3, 4, 9, 11


@pytest.fixture(autouse=True)
def ran(untuned, monkeypatch):
    """Give small tensors to the kernels, and return the list of the routines that run."""
    routines, run = [], training._run

    def noted(routine, *args, **fields):
        routines.append(routine)
        run(routine, *args, **fields)

    ct.configure(threads=2)
    monkeypatch.setattr(training, "LEAST_ELEMENTS", 1)
    monkeypatch.setattr(training, "LEAST_WIDTH", 1)
    monkeypatch.setattr(training, "_run", noted)
    return routines


def converted(layer):
    return convert(nn.Sequential(nn.Conv1d(1, 1, 1), copy.deepcopy(layer)))[1]


def norm(channels=4, kind=nn.BatchNorm2d, **options):
    layer = kind(channels, **options)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer


def block():
    return nn.Sequential(norm(), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))


def step(layer, x):
    """Return a layer's result, all gradients, and its buffers."""
    x = x.detach().requires_grad_()
    y = layer(x)
    grad = torch.arange(y.numel()).sin().view(y.shape).to(y.dtype)
    return [y, *torch.autograd.grad(y, [x, *layer.parameters()], grad), *layer.buffers()]


@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"momentum": 1, "eps": 0.5}])
@pytest.mark.parametrize("has", [{}, {"affine": False}, {"track_running_stats": False}])
@pytest.mark.parametrize("shape", [(1, 2, 2), (5, 3, 37), (4, 7, 24, 31), (2, 2, 3, 4, 16)])
def test_batch_norm_over_several_steps(ran, shape, has, options):
    plain = norm(shape[1], getattr(nn, f"BatchNorm{len(shape) - 2}d"), **has, **options)
    ours = converted(plain)
    for _ in range(3):
        x = torch.randn(shape) * 3 + 1
        assert_close(step(ours, x), step(plain, x), rtol=1e-4, atol=1e-4)
    assert ran == ["batch_norm"] * 3


HARD = {
    "offset": lambda x: x + 1e5,
    "constant": lambda x: torch.full_like(x, 1234.567),
    "outlier": lambda x: x.index_put_((torch.tensor(0),) * 4, torch.tensor(1e7)),
    "tiny": lambda x: x * 1e-20,
    "huge": lambda x: x * 1e15,
}


@pytest.mark.parametrize("kind", HARD)
def test_batch_norm_is_as_accurate_as_pytorchs(ran, kind):
    x, plain = HARD[kind](torch.randn(4, 4, 45, 47)), norm()
    exact = step(copy.deepcopy(plain).double(), x.double())
    for ours, theirs, true in zip(step(converted(plain), x), step(plain, x), exact, strict=True):
        rounding = 4 * torch.finfo().eps * true.abs().max()
        assert (ours - true).abs().max() <= 2 * (theirs - true).abs().max() + rounding
    assert ran == ["batch_norm"]


@pytest.mark.parametrize("value", [nan, inf, -inf])
@pytest.mark.parametrize("place", [0, 20, 98])
def test_a_value_that_is_not_finite_spoils_its_channel_alone(ran, value, place):
    x, plain = torch.randn(SHAPE), norm()
    x[0, 1].view(-1)[place] = value
    found = step(converted(plain), x)
    assert_close(found, step(plain, x), equal_nan=True, rtol=1e-4, atol=1e-4)
    assert ran and found[0][:, 1].isnan().all() and found[0][:, 2].isfinite().all()


def test_max_pooling_picks_the_cells_that_pytorch_picks(ran):
    draw, values = random.Random(0), torch.tensor([-inf] * 8 + [0.0] * 8 + [1.0] * 8 + [inf, nan])
    for _ in range(200):
        rank = draw.choice([2, 3])
        kernel, stride = ([draw.randint(1, 4) for _ in range(rank)] for _ in range(2))
        padding = [draw.randint(0, size // 2) for size in kernel]
        cells = [draw.randint(4, 7) for _ in range(rank - 1)] + [draw.randint(4, 70)]
        kind = getattr(nn, f"MaxPool{rank}d")
        plain = kind(kernel, draw.choice([stride, None]), padding, ceil_mode=draw.random() < 0.5)
        x = values[torch.randint(draw.choice([9, 24, 26]), (draw.randint(1, 3), 3, *cells))]
        assert_close(step(converted(plain), x), step(plain, x), rtol=0, atol=0, equal_nan=True)
    assert ran == ["indexed_maximum"] * 200


OTHER_CALLS = {
    "evaluation": lambda layer, x: step(layer.eval(), x),
    "channels-last": lambda layer, x: step(layer, x.to(memory_format=torch.channels_last)),
    "strided": lambda layer, x: step(layer[0], x[..., ::2]),
    "float64": lambda layer, x: step(layer.double(), x.double()),
    "bfloat16": lambda layer, x: step(layer, x.bfloat16()),
    "empty": lambda layer, x: step(layer, x[:0]),
    "meta": lambda layer, x: torch.tensor(layer.to("meta")(x.to("meta")).shape),
    "negated": lambda layer, x: step(layer[0], torch._neg_view(x)),
    "keyword": lambda layer, x: layer[0](input=x),
    "traced": lambda layer, x: torch.jit.trace(layer, x, check_trace=False)(x + 1),
    "scripted": lambda layer, x: torch.jit.script(layer)(x),
    "exported": lambda layer, x: torch.export.export(layer, (x,)).module()(x + 1),
    "compiled": lambda layer, x: step(torch.compile(layer, backend="eager", fullgraph=True), x),
    "vmap": lambda layer, x: torch.func.vmap(layer[2])(torch.stack([x, -x])),
    "grad": lambda layer, x: torch.func.grad(lambda x: layer[2](x).sum())(x),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.*", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("kind", OTHER_CALLS)
def test_other_calls_are_pytorchs(ran, kind):
    if kind in ("traced", "scripted") and not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    x, plain = torch.randn(SHAPE), block()
    found, expected = (OTHER_CALLS[kind](layer, x) for layer in (converted(plain), plain))
    assert_close(found, expected, rtol=0, atol=0, check_stride=True)
    assert not ran


class ByKeyword(nn.Sequential):
    def forward(self, x):
        return self[2](input=self[0](input=x))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_a_scripted_layer_takes_its_input_by_keyword(ran):
    x, plain = torch.randn(SHAPE), ByKeyword(*block())
    ours = converted(plain)
    for model in (ours, pickle.loads(pickle.dumps(ours))):
        assert_close(torch.jit.script(model)(x), plain(x))
        assert_close(torch.jit.script(model[0])(input=x), plain[0](x))
    assert not ran
    ours[0](x)
    assert ran == ["batch_norm"] and b"convtune" not in pickle.dumps(revert(ours))


def test_a_saved_layer_loads_from_a_list_of_allowed_names(ran, tmp_path):
    torch.save(converted(norm()), path := tmp_path / "norm.pt")
    allowed = map(pydoc.locate, torch.serialization.get_unsafe_globals_in_checkpoint(path))
    with torch.serialization.safe_globals(list(allowed)):
        torch.load(path, weights_only=True)(torch.randn(SHAPE))
    assert ran == ["batch_norm"]


@pytest.mark.parametrize("is_early", [True, False])
def test_a_programs_handle_still_removes_its_hook(is_early):
    model = nn.Sequential(nn.Conv1d(1, 1, 1), norm())
    handle = (model if is_early else convert(model))[1].register_forward_pre_hook(print)
    convert(model)
    handle.remove()
    assert hooks(model) == [0, 1]


def test_other_pools_are_pytorchs(ran):
    x = torch.randn(SHAPE)
    for plain in (nn.MaxPool2d(2, dilation=2), nn.MaxPool2d(2, return_indices=True)):
        assert_close(converted(plain)(x), plain(x))
    for plain in (nn.MaxPool2d((2,)), nn.MaxPool2d(10, padding=1), nn.MaxPool3d(2)):
        assert_close(converted(plain)(x), plain(x))
    assert not ran


@pytest.mark.parametrize(
    "make",
    [
        lambda: norm(5),
        lambda: norm().double(),
        lambda: norm(kind=nn.BatchNorm3d),
        lambda: nn.MaxPool2d(2, padding=2),
        lambda: nn.MaxPool2d(2, 0),
        lambda: nn.MaxPool2d(20),
        lambda: nn.MaxPool2d(2.0),
    ],
)
def test_errors_are_pytorchs(make):
    with pytest.raises((RuntimeError, TypeError, ValueError)) as expected:
        make()(torch.ones(SHAPE))
    with pytest.raises(expected.type) as found:
        converted(make())(torch.ones(SHAPE))
    assert str(found.value) == str(expected.value)


def second_order(layer, x):
    (slope,) = torch.autograd.grad(layer(x).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), [x, *layer.parameters()])


def batched_gradients(layer, x):
    y = layer(x)
    return torch.autograd.grad(y, x, torch.stack([y, y.cos()]), is_grads_batched=True)


def tangent(layer, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x.cos()))).tangent


def under_autocast(layer, x):
    with torch.autocast("cpu"):
        return step(layer, x)


def without_gradients(layer, x):
    with torch.inference_mode():
        return layer(x), *layer.buffers()


def used_twice(layer, x):
    return torch.autograd.grad((layer(x) * layer(x.sin())).sum(), x)


def frozen_input(layer, x):
    layer[0].bias.requires_grad_(False)
    return torch.autograd.grad(layer(x.detach()).square().sum(), layer[0].weight)


DERIVATIVES = second_order, batched_gradients, tangent, used_twice, frozen_input


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("use", [*DERIVATIVES, under_autocast, without_gradients])
def test_autograd_works_as_before(ran, use):
    x, plain = torch.randn(SHAPE, requires_grad=True), block()
    assert_close(use(converted(plain), x), use(plain, x), rtol=1e-4, atol=1e-4)
    assert set(ran) == (set() if use is tangent else {"batch_norm", "indexed_maximum"})


@pytest.mark.parametrize("watched", [None, 0, 1])
def test_a_checkpoint_may_run_once_here_and_once_in_pytorch(ran, watched):
    x, plain = torch.randn(SHAPE, requires_grad=True), block()
    blocks = [torch.device("cpu") if run == watched else nullcontext() for run in range(2)]
    y = checkpoint(converted(plain), x, use_reentrant=False, context_fn=lambda: blocks)
    found, expected = (torch.autograd.grad(y.square().sum(), x) for y in (y, plain(x)))
    assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert len(ran) == (4 if watched is None else 2)


FUSED = ["batch_norm", "masked_relu6", "masked_norm_gradient"]


def clipped(channels=4, kind=nn.BatchNorm2d, **options):
    """Return a norm and a ReLU6, whose values reach both of its ends."""
    layer = norm(channels, kind, **options)
    if layer.affine:
        layer.weight.data += 4 * layer.weight.data.sign()
    return nn.Sequential(layer, nn.ReLU6(inplace=True))


@pytest.mark.parametrize("has", [{}, {"affine": False}, {"track_running_stats": False}])
@pytest.mark.parametrize(
    "shape", [(2, 2, 2), (5, 3, 41), (2, 3, 16, 32), (3, 7, 35, 31), (2, 2, 3, 4, 16)]
)
def test_a_relu6_shares_its_norms_gradient(ran, shape, has):
    x, plain = (
        torch.randn(shape),
        clipped(shape[1], getattr(nn, f"BatchNorm{len(shape) - 2}d"), **has),
    )
    assert_close(step(converted(plain), x), step(plain, x), rtol=1e-4, atol=1e-4)
    assert ran == FUSED


@pytest.mark.parametrize("kind", HARD)
def test_the_shared_gradient_is_as_accurate_as_pytorchs(ran, kind):
    """The shift keeps the values from the ends, where a rounding would change the mask."""
    x, plain = HARD[kind](torch.randn(4, 4, 45, 47)), clipped()
    plain[0].weight.data[:], plain[0].bias.data[:] = 0.02, 3
    exact = step(copy.deepcopy(plain).double(), x.double())
    for ours, theirs, true in zip(step(converted(plain), x), step(plain, x), exact, strict=True):
        rounding = 4 * torch.finfo().eps * true.abs().max()
        assert (ours - true).abs().max() <= 2 * (theirs - true).abs().max() + rounding
    assert ran == FUSED


def test_the_ends_of_a_relu6_pass_no_gradient_and_a_nan_stays(ran):
    x, plain = torch.randn(SHAPE), clipped()
    plain[0].weight.data[:2], plain[0].bias.data[:2], x[0, 2, 0, 0] = 0, torch.tensor([0, 6]), nan
    found, expected = step(converted(plain), x), step(plain, x)
    assert_close(found[:3], expected[:3], equal_nan=True, rtol=1e-4, atol=1e-4)
    assert ran == FUSED and not found[3][:2].any()


def checkpointed(layer, x):
    blocks = nullcontext(), torch.device("cpu")  # the second run is PyTorch's
    y = checkpoint(layer, x, use_reentrant=False, context_fn=lambda: blocks)
    return torch.autograd.grad(y.square().sum(), x)


def meanwhile(action):
    """Return a use in which something happens to the norm's result before the ReLU6."""

    def use(layer, x):
        y, seen = layer[0](x), []
        other = action(y, seen)
        z = layer[1](y)
        z += 1
        loss = z.square().mean() + (other.sum() if torch.is_tensor(other) else 0)
        return torch.autograd.grad(loss, [x, *layer.parameters()]), seen, z is y

    return use


def after_a_checkpoint(layer, x):
    y = layer[1](checkpoint(layer[0], x, use_reentrant=False))
    return torch.autograd.grad(y.square().sum(), x), list(layer.buffers())


def with_a_bias_that_changes(layer, x):
    bias = layer[0].bias * 1
    y = torch.func.functional_call(layer[0], {"bias": bias}, x)
    bias *= 3
    return torch.autograd.grad(layer[1](y).sum(), layer[0].bias)


def frozen_meanwhile(layer, x):
    y = layer[0](x)
    z = layer.requires_grad_(False)[1](y)
    return torch.autograd.grad(z.sum(), list(layer.requires_grad_().parameters()))


USES = {
    **{u.__name__: (u, False) for u in (after_a_checkpoint, with_a_bias_that_changes)},
    "frozen meanwhile": (frozen_meanwhile, False),
    **{use.__name__: (use, use is not tangent) for use in DERIVATIVES},
    "checkpointed": (checkpointed, False),
    "inference": (without_gradients, False),
    "also read": (meanwhile(lambda y, _: y * 0.01), True),
    "hooked": (meanwhile(lambda y, seen: y.register_hook(seen.append)), False),
    "changed": (meanwhile(lambda y, _: y.mul_(2).detach()), False),
    "changed unseen": (meanwhile(lambda y, _: y.data.mul_(2)), True),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("kind", USES)
def test_autograd_works_as_before_with_a_relu6(ran, kind):
    x, plain, (use, is_ours) = torch.randn(3, 4, 23, 25, requires_grad=True), clipped(), USES[kind]
    assert_close(
        use(converted(plain), x),
        use(plain, x),
        rtol=1e-3,
        atol=1e-2 if use is second_order else 1e-4,
    )
    assert ("masked_relu6" in ran) == is_ours


def test_other_activations_are_pytorchs(ran):
    x, narrow = torch.randn(SHAPE), nn.ReLU6(inplace=True)
    narrow.max_val = 1.0
    for last in (narrow, nn.ReLU6(), nn.Sequential(nn.Softplus(), nn.ReLU6(inplace=True))):
        plain = nn.Sequential(norm(), last)
        assert_close(step(converted(plain), x), step(plain, x), rtol=1e-4, atol=1e-4)
    assert ran == ["batch_norm"] * 3


def hooks(model):
    return [len(layer._forward_pre_hooks) for layer in model]


def test_the_layers_keep_their_classes_and_revert_leaves_no_trace(ran):
    plain = block()
    ours = convert(nn.Sequential(nn.Conv1d(1, 1, 1), copy.deepcopy(plain)))
    ours = convert(pickle.loads(pickle.dumps(ours)))[1]
    assert list(map(type, ours)) == list(map(type, plain)) and hooks(ours) == [1, 0, 1]
    assert_close(ours.state_dict(), plain.state_dict())
    assert hooks(revert(ours, ["2"])) == [1, 0, 0] and hooks(revert(ours)) == [0, 0, 0]
    ours(torch.randn(SHAPE))
    assert not ran


def replica(layer):
    """Return what ``DataParallel`` makes for each device."""
    twin = layer._replicate_for_data_parallel()
    twin.weight, twin.bias = nn.Parameter(layer.weight.data), nn.Parameter(layer.bias.data)
    return twin


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, replica, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_runs_with_its_own_attributes(ran, duplicate):
    x, plain = torch.randn(SHAPE), norm()
    twin = duplicate(converted(plain))
    twin.eps = plain.eps = 0.5
    assert_close(step(twin, x), step(plain, x), rtol=1e-4, atol=1e-4)
    assert ran == ["batch_norm"]


EVERY = nn.modules.module
WATCHERS = {
    "before": lambda layer, note: layer.register_forward_pre_hook(note),
    "after": lambda layer, note: layer.register_forward_hook(note),
    "backward": lambda layer, note: layer.register_backward_hook(note),
    "before backward": lambda layer, note: layer.register_full_backward_pre_hook(note),
    "before all": lambda _, note: EVERY.register_module_forward_pre_hook(note),
    "after all": lambda _, note: EVERY.register_module_forward_hook(note),
    "before every backward": lambda _, note: EVERY.register_module_full_backward_pre_hook(note),
}


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("kind", WATCHERS)
def test_other_hooks_see_what_they_saw(ran, kind):
    x, plain, seen = torch.randn(SHAPE), norm(), []
    ours = converted(plain)
    for layer in (ours, plain):
        with WATCHERS[kind](layer, lambda _, *given: seen.append(given)):
            step(layer, x)
    assert_close(*seen, rtol=0, atol=0, allow_subclasses=False)
    assert not ran
    step(ours, x)
    assert ran == ["batch_norm"]


class Passing(nn.BatchNorm2d):
    def forward(self, x):
        return x


def test_a_programs_own_forward_gets_the_input_itself():
    x, replaced, recast = torch.randn(SHAPE), converted(norm()), converted(norm())
    replaced.forward, recast.__class__ = lambda x: x, Passing
    assert all(layer(x) is x for layer in (converted(Passing(4)), replaced, recast))


def test_timms_norm_is_known_by_its_name(ran):
    x, kind = torch.randn(SHAPE), type("BatchNormAct2d", (nn.BatchNorm2d,), {})
    for kind.__module__, routines in (("other", []), ("timm.layers.norm_act", ["batch_norm"])):
        converted(kind(4))(x)
        assert ran == routines


def test_a_patched_method_gets_a_tensor_that_works(monkeypatch):
    monkeypatch.setattr(nn.BatchNorm2d, "forward", lambda _, x: torch.cat([x, 2 * x]))
    x, plain = torch.randn(SHAPE), norm()
    assert_close(converted(plain)(x), plain(x), allow_subclasses=False)


def test_a_wrapped_function_runs_once(monkeypatch):
    x, plain, inner = torch.randn(SHAPE), norm(), nn.functional.batch_norm
    monkeypatch.setattr(nn.functional, "batch_norm", lambda *args: inner(*args) + 1)
    assert_close(converted(plain)(x), plain(x))


def test_an_interrupt_leaves_nothing_switched_on(ran, monkeypatch):
    def interrupt(_self, _x):
        raise KeyboardInterrupt

    x, ours = torch.randn(SHAPE), converted(norm())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(nn.BatchNorm2d, "_check_input_dim", interrupt)
        ours(x)
    norm()(x)
    assert not ran and not torch.overrides.has_torch_function((x,))
    ours(x)
    assert ran == ["batch_norm"]


def test_fx_keeps_the_layers_whole():
    nodes = torch.fx.symbolic_trace(converted(block())).graph.nodes
    assert [node.op for node in nodes][1:-1] == ["call_module"] * 3


def test_a_model_without_convolutions_is_left_alone():
    with pytest.warns(ConversionWarning, match="nothing was converted"):
        assert type(convert(block())[0]) is nn.BatchNorm2d


def test_without_compiled_kernels_the_layers_are_pytorchs(ran, monkeypatch):
    monkeypatch.setattr(launches.library, "BUILDS", [])
    x, plain = torch.randn(SHAPE), block()
    assert_close(step(converted(plain), x), step(plain, x), rtol=0, atol=0)
    assert not ran
