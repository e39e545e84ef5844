"""An optimized module rearranges attention's operands, and gives the model's results."""

import pytest

import convtune as ct

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

import convtune.torch as ctt  # noqa: E402
from tests.torch.networks import Net  # noqa: E402

HEADS = 4
OPTIONS = {
    "plain": lambda bias: {},
    "scaled": lambda bias: {"scale": 0.9},
    "causal": lambda bias: {"is_causal": True},
    "a bias for each head": lambda bias: {"attn_mask": bias},
    "rows that are masked out": lambda bias: {"attn_mask": bias[:1] > bias[:1, :, :1] + 3},
    "shared heads": lambda bias: {"enable_gqa": True},
}


@pytest.fixture(autouse=True)
def on_amd(monkeypatch):
    ct.configure(on_miss="heuristic")
    monkeypatch.setattr("convtune.torch.graph.attention.machine.processor", lambda: "AMD")


def model_of(width, options, is_transposed=False):
    def forward(m, x, bias):
        y = m.first(x).tanh().mT
        y = y.mT.contiguous().mT if is_transposed else y.contiguous()
        q, k, v = y.unflatten(2, (3, HEADS, width)).permute(2, 0, 3, 1, 4)
        heads = HEADS // 2 if "enable_gqa" in options(bias) else HEADS
        y = F.scaled_dot_product_attention(q, k[:, :heads], v[:, :heads], **options(bias))
        return y, m.last(y.transpose(1, 2).flatten(2))

    torch.manual_seed(0)
    first, last = nn.Conv1d(3, 3 * HEADS * width, 1), nn.Linear(HEADS * width, 5)
    return Net(forward, first=first, last=last).requires_grad_(False)


def inputs(length):
    return torch.randn(2, 3, length), torch.randn(HEADS, length, length)


def operators_of(fast, *given):
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
        fast(*given)
    return {event.name: event.input_shapes for event in profile.events()}


@pytest.mark.parametrize("width", [5, 16])
@pytest.mark.parametrize("name", OPTIONS)
def test_any_length_and_a_nan(name, width):
    model, free = model_of(width, OPTIONS[name]), torch.export.Dim.AUTO
    shapes = {"inputs": ({2: free}, {1: free, 2: free})}
    fast = ctt.optimize(model, *inputs(9), dynamic_shapes=shapes)
    for length, first in (9, 0), (300, 0), (300, torch.nan), (17, 0):
        x, bias = inputs(length)
        x[1, 0, 0] = first
        torch.testing.assert_close(fast(x, bias), model(x, bias), equal_nan=True, check_stride=True)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_fused_kernel_runs(is_transposed):
    model, given = model_of(5, OPTIONS["a bias for each head"], is_transposed), inputs(300)
    fast = ctt.optimize(model, *given)
    torch.testing.assert_close(fast(*given), model(*given), check_stride=True)
    query, *_ = operators_of(fast, *given)["aten::_scaled_dot_product_flash_attention_for_cpu"]
    assert query[-1] == (16 if torch.backends.mkl.is_available() else 5)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("keys", [4, 15, 16, 40])
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_nan_goes_as_far_as_in_the_model(is_transposed, keys, is_causal):
    """The step's channels-last result makes dense what the model had transposed."""

    def forward(m, x, memory):
        query = m.first(x).mT[:, None] if is_transposed else m.first(x)[:, None]
        return F.scaled_dot_product_attention(query, memory, memory, is_causal=is_causal)

    model = Net(forward, first=nn.Conv1d(3, 16, 1)).requires_grad_(False)
    x, memory = torch.randn(2, 3, 16), torch.randn(2, 1, keys, 16)
    fast = ctt.optimize(model, x, memory)
    x[0, 0, 0] = memory[1, 0, 3, 0] = torch.nan
    torch.testing.assert_close(fast(x, memory), model(x, memory), equal_nan=True)


@pytest.mark.parametrize("is_causal", [False, True])
def test_an_input_with_other_strides_than_the_example(is_causal):
    def forward(m, x, memory):
        query = m.first(x)[:, None]
        return F.scaled_dot_product_attention(query, memory, memory, is_causal=is_causal)

    model = Net(forward, first=nn.Conv1d(3, 16, 1)).requires_grad_(False)
    x, wide = torch.randn(2, 3, 16), torch.randn(2, 1, 9, 32)
    fast = ctt.optimize(model, x, wide[..., :16])
    x[0, 0, 0] = wide[1, 0, 3, 0] = torch.nan
    for memory in wide[..., ::2], wide[..., :16]:
        torch.testing.assert_close(fast(x, memory), model(x, memory), equal_nan=True)


def test_a_later_as_strided_does_not_change_the_kernel():
    def forward(m, query, memory):
        y = F.scaled_dot_product_attention(query, memory, memory)
        return y.as_strided((y.numel(),), (1,)) + 1

    model, query, wide = Net(forward), torch.randn(2, 1, 5, 8), torch.randn(2, 1, 9, 16)
    fast = ctt.optimize(model, query, memory := wide[..., ::2])
    query[0, 0, 0, 0] = torch.nan
    torch.testing.assert_close(fast(query, memory), model(query, memory), equal_nan=True)
