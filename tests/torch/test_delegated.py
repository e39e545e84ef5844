"""PyTorch's operators wait in the queue among the steps, and give the model's results."""

import gc
import weakref

import pytest

import convtune as ct
from convtune.backends.cpu.compiled import launches

torch = pytest.importorskip("torch")

from torch.nn import functional as F  # noqa: E402

import convtune.torch as ctt  # noqa: E402
from convtune.torch.graph import run as runs  # noqa: E402
from convtune.torch.graph.between.step import KernelStep  # noqa: E402
from tests.torch.networks import compiled  # noqa: E402
from tests.torch.test_between import AUTO, model_of  # noqa: E402

needs_kernels = pytest.mark.skipif(not launches.has_layers("float32"), reason="no compiled kernels")


@pytest.fixture(autouse=True)
def no_searches():
    ct.configure(on_miss="heuristic")


def heads_of(m, y):
    rows = m.up(y.flatten(2).mT)[..., :60]
    return rows.unflatten(2, (3, 4, 5)).permute(2, 0, 3, 1, 4)


def spelled_out(m, y):
    q, k, v = heads_of(m, y)
    return (F.normalize(q, dim=-1) @ k.contiguous().mT / 3).softmax(-1) @ v


def fused(m, y):
    q, k, v = heads_of(m, y)
    return F.scaled_dot_product_attention(q.contiguous(), k, v).transpose(1, 2).to(y.dtype)


def over_channels(m, y):
    weights = m.other(y).softmax(1).flatten(2)
    return torch.bmm(weights, y.flatten(2).mT) @ m.norm.weight


def elementwise(m, y):
    wide = m.other(y)[:, :1].expand_as(y)
    return (m.other(y).sin() / (y * y + 1).sqrt()).exp() + wide.cos() / m.other(y).clamp_min(1)


def without_a_kernel(m, y):
    return F.pad(y.flatten(2).mT @ y.flatten(2), (1, 2)).relu()[:, None].mean((0, 3))


FUNCTIONS = spelled_out, fused, over_channels, elementwise, without_a_kernel


def ending_in_a_step(function):
    return model_of(lambda m, y: function(m, y) * 2)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_later_calls_and_other_sizes(function):
    model, free = ending_in_a_step(function), {"inputs": ({0: AUTO, 2: AUTO},)}
    fast = ctt.optimize(model, torch.randn(2, 3, 4, 5), dynamic_shapes=free)
    for batch, height in (2, 4), (1, 9), (3, 2), (2, 4):
        inputs = torch.randn(5, batch, 3, height, 5)
        inputs[3, 0, 0, 1, 1] = torch.nan
        found, expected = list(map(fast, inputs)), list(map(model, inputs))
        torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_under_torch_compile(function):
    torch.compiler.reset()
    fast = compiled(model := ending_in_a_step(function))
    for x in torch.randn(5, 2, 3, 4, 5):
        model.norm.weight.mul_(0.9)
        torch.testing.assert_close(fast(x), model(x))


@needs_kernels
@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_later_call_visits_only_the_last_step(function, monkeypatch):
    model, x = ending_in_a_step(function), torch.randn(2, 3, 4, 5)
    fast, visited, compute = ctt.optimize(model, x), [], KernelStep._compute
    for _ in range(5):
        fast(x)
    monkeypatch.setattr(KernelStep, "_compute", lambda *a: visited.append(a[0]) or compute(*a))
    torch.testing.assert_close(fast(-x), model(-x))
    assert [step.label for step in visited] == ["map"]


def kept_bytes(fast):
    (run,) = fast._graphs._variants[0].program._idle
    gc.collect()
    tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor and x.layout == torch.strided]
    return max(*map(len, run._buffers.values()), *(x.nbytes for x in tensors if x.is_contiguous()))


@needs_kernels
def test_large_scores_and_operands_are_not_kept():
    def forward(m, y):
        rows = y.flatten(2)
        scores = (rows.mT @ rows).softmax(-1)
        shared = y[0, :2].flatten(1)[:, None].expand(3, 2, 3000, -1)
        return (rows[:, :1] @ scores.mT).amax(), (shared @ rows[0, :1].mT[None, None]).amax()

    model = model_of(forward)
    fast = ctt.optimize(model, torch.randn(1, 3, 4, 5), dynamic_shapes={"inputs": ({2: AUTO},)})
    fast(torch.randn(1, 3, 4, 5))
    before = kept_bytes(fast)
    for x in torch.randn(4, 1, 3, 700, 5):
        torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
    assert kept_bytes(fast) <= max(before, 2**25)


@pytest.mark.filterwarnings("error:.*resized")
def test_sparse_operands_and_vectors():
    def forward(m, y):
        return (m.edges @ y.mean((0, 1))) * 2, (m.norm.weight @ y.mean((0, 3))) * 2

    model = model_of(forward)
    model.register_buffer("edges", torch.eye(4).to_sparse())
    fast = ctt.optimize(model, torch.randn(2, 3, 4, 5))
    for x in torch.randn(4, 2, 3, 4, 5):
        torch.testing.assert_close(fast(x), model(x))


def test_a_buffer_that_grows_outlasts_the_launches_that_wait():
    """A step's remembered launches have only the address of an operand's copy."""
    run = runs.Run([])
    run.result_of(None, -1, (4,), (1,), torch.float32)
    old, seen = weakref.ref(run._buffers[-1]), []
    run.enqueue((lambda _: seen.append(old() is not None), 0))
    run.result_of(None, -1, (400,), (1,), torch.float32)
    run.flush()
    assert seen == [True] and old() is None
