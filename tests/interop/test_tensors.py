"""Tensors given straight to convtune's own functions."""

import numpy as np
import pytest

import convtune as ct
from tests.places import PYTORCHS_STREAM
from tests.support import counting

torch = pytest.importorskip("torch")

from tests.torch.networks import assert_close  # noqa: E402

F = torch.nn.functional
FORMATS = (torch.contiguous_format, torch.channels_last)


def operands(place="cpu", dtype=torch.float32, form=torch.contiguous_format):
    torch.manual_seed(0)
    x, w = torch.randn(2, 8, 6, 5), torch.randn(8, 8, 3, 3) / 8
    return x.to(place, dtype, memory_format=form), w.to(place, dtype, memory_format=form)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", FORMATS)
def test_every_function_takes_and_returns_tensors(place, dtype, form):
    ct.configure(on_miss="heuristic")
    x, w = operands(place, dtype, form)
    exact = x.double().requires_grad_(), w.double().requires_grad_()
    y = ct.conv_forward(x, w, bias=w[:, 0, 0, 0], padding=1)
    expected = F.conv2d(*exact, w[:, 0, 0, 0].double(), padding=1)
    dx, dw = torch.autograd.grad(expected, exact, y.double())
    assert (y.dtype, y.device) == (dtype, x.device) and y.is_contiguous(memory_format=form)
    assert_close(y, expected.detach())
    assert_close(ct.conv_backward_data(y, w, x.shape, padding=1), dx)
    assert_close(ct.conv_transpose(y, w, padding=1), dx)
    assert_close(ct.conv_backward_filter(x, y, w.shape, padding=1), dw)
    assert_close(ct.conv_backward_bias(y), y.double().sum((0, 2, 3)))
    assert_close(ct.plan_backward_data(y, w, x.shape, padding=1)(y, w), dx)
    assert_close(ct.plan_backward_filter(x, y, w.shape, padding=1)(x, y), dw)
    assert_close(ct.plan_forward(x, w)(w=w, x=x), F.conv2d(x.double(), w.double()))


def test_views_out_and_empty_tensors(place):
    x, w = operands(place)
    view, out = x[:, :, ::2, 1:], torch.ones(2, 8, 1, 2, device=place)
    assert ct.conv_forward(view, w, z=out, out=out) is out
    assert_close(out, F.conv2d(view, w) + 1)
    assert ct.conv_forward(x[:0], w).shape == (0, 8, 4, 3)
    assert ct.conv_backward_filter(x[:0], x[:0], w.shape, padding=1).eq(0).all()
    assert_close(ct.conv_forward(torch._neg_view(x), w), -F.conv2d(x, w))
    x.resize_(1000)  # which Tensor.numpy would have forbidden


def test_the_first_array_decides_the_kind_and_the_problem_is_the_same():
    x, w = operands()
    assert type(ct.conv_forward(w=w, x=x.numpy())) is np.ndarray
    with counting() as grown:
        assert type(ct.conv_forward(w=w.numpy(), x=x)) is torch.Tensor
    assert grown.misses == 0


def test_a_gradient_is_never_dropped():
    x, w = operands()
    w.requires_grad_()
    with pytest.raises(ct.ArgumentError, match=r"w is a tensor that requires grad.*convtune.torch"):
        ct.conv_forward(x, w)
    assert ct.FilterDescriptor.of(w).shape == (8, 8, 3, 3)
    with torch.no_grad():
        assert_close(ct.conv_forward(x, w), F.conv2d(x, w))
    with pytest.raises(ct.ConvtuneError, match=r"convtune\.torch"):
        torch.func.vmap(lambda x: ct.conv_forward(x, w.detach()))(x)


def test_autograd_notices_that_out_was_written():
    x, w = operands()
    out, scale = torch.ones(2, 8, 4, 3), torch.ones((), requires_grad=True)
    loss = (out * scale).sum()
    ct.conv_forward(x, w, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.to("meta"), "x is on the device meta"),
        (lambda x: x.to_sparse(), "x is a sparse"),
        (lambda x: x.long(), "dtype of x is int64"),
        (lambda x: x.to(torch.float8_e5m2), "float8_e5m2"),
        (lambda x: x.double(), "w has the dtype float32"),
    ],
)
def test_tensors_that_do_not_fit(change, message):
    x, w = operands()
    with pytest.raises(ct.ConvtuneError, match=message):
        ct.conv_forward(change(x), w)


@pytest.mark.cudnn
@pytest.mark.parametrize("form", FORMATS)
def test_a_gpu_works_in_place_on_pytorchs_stream_and_memory(torch_gpu, form):
    x, w = operands(dtype=torch.bfloat16, form=form)
    ct.conv_forward(x, w)
    copies, y = torch_gpu.runtime.copies, ct.conv_forward(x, w)
    pointers = set(torch_gpu.cudnn.launches[-1].pointers.values())
    assert pointers == {x.data_ptr(), w.data_ptr(), y.data_ptr()}
    assert torch_gpu.runtime.copies == copies
    assert {launch.stream for launch in torch_gpu.cudnn.launches} == {PYTORCHS_STREAM}
    assert torch_gpu.memory.peak == 0  # not even tuning took memory from CuPy
    assert not torch_gpu.interop.in_step


@pytest.mark.cudnn
def test_tensors_beside_cupy_arrays_keep_both_streams_in_step(torch_gpu):
    x, w = operands()
    with torch_gpu.runtime.use_stream(5):
        as_tensor = ct.conv_forward(x, torch_gpu.array(w.numpy()))
        as_array = ct.conv_forward(torch_gpu.array(x.numpy()), w)
    assert torch_gpu.interop.in_step == [(PYTORCHS_STREAM, 5), (5, PYTORCHS_STREAM)]
    assert_close(as_tensor, F.conv2d(x, w))
    assert_close(torch.from_numpy(torch_gpu.host(as_array)), F.conv2d(x, w))
    with pytest.raises(ct.ArgumentError, match="w is on the device cpu"):
        ct.conv_forward(x, w.numpy())


@pytest.mark.cudnn
def test_cupys_stream_also_waits_for_the_copy_of_a_negated_tensor(torch_gpu, monkeypatch):
    x, w = operands()
    waits_before_copy, clone = [], torch.Tensor.clone

    def noted(tensor):
        waits_before_copy.append(len(torch_gpu.interop.in_step))
        return clone(tensor)

    monkeypatch.setattr(torch.Tensor, "clone", noted)
    y = ct.conv_forward(torch_gpu.array(x.numpy()), torch._neg_view(w))
    assert (waits_before_copy, len(torch_gpu.interop.in_step)) == ([0], 1)
    assert_close(torch.from_numpy(torch_gpu.host(y)), -F.conv2d(x, w))


@pytest.mark.parametrize("name", ["uint8", "float8_e4m3fn"])
def test_eight_bits(place, request, quick_searches, name):
    on_gpu = request.node.callspec.params["place"] != "cpu"
    if (
        on_gpu
        and name != "uint8"
        and (place == "cpu" or torch.cuda.get_device_capability() < (8, 9))
    ):
        pytest.skip("float8 needs compiled engines, for sm_89 or later")
    dtype, zero_point = getattr(torch, name), torch.tensor(2 * (name == "uint8"))
    x = torch.arange(64.0).remainder(5).reshape(1, 16, 2, 2)
    w = torch.eye(16)[..., None, None].to(torch.int8 if name == "uint8" else dtype).to(place)
    options = {"dtype": dtype, "x_zero_point": zero_point, "y_zero_point": 2 * zero_point}
    options["alpha"] = torch.full((16,), 2.0, device=place)
    given = x.to(dtype).to(place)
    for y in (ct.conv_forward(given, w, **options), ct.FrozenConv(w, **options)(given)):
        assert y.dtype == dtype
        torch.testing.assert_close(y.cpu().float(), 2 * x)
