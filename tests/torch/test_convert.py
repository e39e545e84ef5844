"""Converted models behave as they did, and say what was left alone."""

import copy
import io
import json
import subprocess

import pytest

import convtune as ct
from tests.support import NEVER, counting, python, python_command

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn.utils import parametrizations, parametrize, prune  # noqa: E402

from convtune.torch import ConversionWarning, convert  # noqa: E402
from tests.torch.networks import assert_close, batch, loss_curve, small_network  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
X = torch.randn(2, 3, 6, 5, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def untuned(cache_dir):
    ct.configure(on_miss="heuristic")
    torch.manual_seed(0)


def through_convtune(model, *inputs, calls=1):
    with counting() as grown:
        y = model(*inputs)
    assert grown.hits + grown.misses == calls
    return y


def check_conversion(model, *inputs, calls=1):
    expected = model(*inputs)
    assert convert(model) is model
    assert_close(through_convtune(model, *inputs, calls=calls), expected)


class Preset(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 2, 3)


class Causal(nn.Conv2d):
    def forward(self, x):
        return super().forward(nn.functional.pad(x, (2, 0, 2, 0)))


class Masked(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight.tril(), self.bias)


class Doubled(nn.ConvTranspose2d):
    def forward(self, x):
        return 2 * super().forward(x)


class Standardized(nn.Conv2d):
    def forward(self, x):
        return nn.functional.conv2d(x, self.weight - self.weight.mean())


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", [1, "same", "valid"])
def test_every_padding(rank, mode, padding):
    layer = getattr(nn, f"Conv{rank}d")(2, 4, 2, padding=padding, padding_mode=mode, groups=2)
    check_conversion(layer, torch.randn(2, 2, *(5, 4, 3)[:rank]))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_transposed_layers_take_an_output_size(rank):
    layer = getattr(nn, f"ConvTranspose{rank}d")(2, 3, 3, stride=2, padding=1)
    check_conversion(layer, torch.randn(2, *(3,) * rank), (6, 5, 6)[:rank])


@pytest.mark.parametrize(
    "make", [Preset, lambda: Causal(3, 2, 3), lambda: Masked(3, 2, 3), lambda: Doubled(3, 2, 3)]
)
def test_subclasses_keep_their_own_methods_and_can_be_saved(make):
    layer, file = make(), io.BytesIO()
    kind = type(layer)
    check_conversion(layer, X)
    torch.save(layer, file)
    file.seek(0)
    for other in (torch.load(file, weights_only=False), copy.deepcopy(layer), convert(layer)):
        assert isinstance(other, kind)
        assert_close(through_convtune(other, X), layer(X))


def test_what_is_left_alone_is_reported_and_still_works():
    patched = nn.Conv2d(3, 3, 1)
    patched.forward = lambda x: x
    model = nn.Sequential(Standardized(3, 3, 1), patched, nn.Conv2d(3, 3, 1))
    with pytest.warns(ConversionWarning, match="0: Standardized.forward does not call") as caught:
        check_conversion(model, X)
    reasons = caught[0].message.left_alone
    assert list(reasons) == ["0", "1"] and "replaced" in reasons["1"]
    with pytest.raises(ct.ArgumentTypeError, match="model is a dict"):
        convert({})


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no torch.jit.script")
@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_a_scripted_layer_is_left_alone():
    model = nn.Sequential(torch.jit.script(nn.Conv2d(3, 3, 1)), nn.Conv2d(3, 3, 1))
    with pytest.warns(ConversionWarning, match="0: .*TorchScript"):
        check_conversion(model, X)


def test_parameters_keys_hooks_and_sharing_stay():
    first, second, calls = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1), []
    second.weight = first.weight
    first.register_forward_hook(lambda module, inputs, y: 2 * y)
    second.register_full_backward_hook(lambda *given: calls.append("backward"))
    prune.l1_unstructured(second, "bias", 1)
    model = nn.Sequential(first, second, first)
    before = model.state_dict(keep_vars=True)
    (expected,) = torch.autograd.grad(model(X).sum(), first.weight)
    check_conversion(model, X, calls=3)
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[key] is before[key] for key in before)
    assert_close(torch.autograd.grad(model(X).sum(), first.weight)[0], expected)
    assert calls == ["backward"] * 2 and "convtune" in repr(model)


@pytest.mark.parametrize("first", [convert, parametrizations.weight_norm])
def test_parametrizations_before_and_after(first):
    layer = nn.Conv2d(3, 2, 3)
    expected, untouched = layer(X), copy.deepcopy(first(layer))
    parametrizations.weight_norm(layer) if first is convert else convert(layer)
    assert_close(through_convtune(copy.deepcopy(layer), X), expected)
    through_convtune(untouched, X, calls=first is convert)
    parametrize.remove_parametrizations(layer, "weight")
    assert_close(through_convtune(layer, X), expected)


def test_a_lazy_layer_stays_converted_once_it_has_its_size():
    layer = convert(nn.LazyConv2d(2, 3))
    assert_close(through_convtune(layer, X), through_convtune(layer, X))
    assert type(layer) is type(convert(nn.Conv2d(1, 1, 1)))


def test_training_follows_the_same_loss_curve(place):
    expected = loss_curve(small_network().to(place), place)
    assert expected[-1] < expected[0] / 2
    found = loss_curve(convert(small_network().to(place)), place)
    assert found == pytest.approx(expected, rel=1e-3)


def test_a_gradient_penalty():
    def gradients(model):
        x = batch()[0].requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [model[at].weight for at in (0, 3, 5)])

    for pair in zip(gradients(convert(small_network())), gradients(small_network()), strict=True):
        assert_close(*pair)


def test_a_second_process_loads_the_model_and_tunes_nothing(tmp_path):
    torch.save(convert(small_network()), tmp_path / "model.pt")
    ct.configure(on_miss="tune", effort="quick")
    with counting() as grown:
        losses = loss_curve(convert(small_network()))
    code = """
        import torch
        from tests.torch.networks import loss_curve
        print([loss_curve(torch.load(sys.argv[1], weights_only=False)), ct.stats().misses])
    """
    assert grown.tuned == 8
    assert json.loads(python(code, tmp_path / "model.pt")) == [pytest.approx(losses), 0]


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_converted_model_compiles_whole(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    # Only convolutions, so that Inductor has no C++ to compile.
    plain = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.ConvTranspose2d(4, 2, 2, bias=False))
    plain = plain if backend == "inductor" else small_network()
    model, x = convert(copy.deepcopy(plain)), batch()[0].to(memory_format=torch.channels_last)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    y, expected = through_convtune(compiled, x, calls=2 if backend == "inductor" else 3), plain(x)
    assert_close(y, expected)
    for output in (y, expected):
        output.backward(expected.detach())
    assert_close(model[0].weight.grad, plain[0].weight.grad)


def test_distributed_data_parallel(tmp_path, monkeypatch):
    code = """
        import torch, convtune.torch
        from tests.torch.networks import batch, small_network
        rank = int(sys.argv[1])
        store = torch.distributed.FileStore(sys.argv[2], 2)
        torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
        ct.configure(on_miss="heuristic")
        model = torch.nn.parallel.DistributedDataParallel(convtune.torch.convert(small_network()))
        for _ in range(2):
            model.zero_grad()
            model(batch(2 + rank)[0]).square().sum().backward()
        print([ct.stats().misses, model.module[0].weight.grad.tolist()])
        torch.distributed.destroy_process_group()
    """
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    commands = [python_command(code, rank, tmp_path / "store") for rank in range(2)]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    try:
        printed = [json.loads(rank.communicate(timeout=NEVER)[0]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    plain = small_network()
    (sum(plain(batch(size)[0]).square().sum() for size in (2, 3)) / 2).backward()
    for lookups, gradient in printed:
        assert lookups == 16
        assert_close(torch.tensor(gradient), plain[0].weight.grad)
