"""Bad arguments get a clear error before anything is tuned or written."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest

import convtune as ct
from tests.devices import Cpu
from tests.support import counting, python, random

X, W = random((2, 4, 6, 5)), random((6, 4, 3, 3))
Y = (2, 6, 4, 3)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"x": X[0, 0]}, ValueError, r"x has shape \(6, 5\).*4 axes"),
        ({"w": W[0, 0, 0]}, ValueError, "w has shape .* 2 to 5 axes"),
        ({"x": X[:, :3]}, ValueError, "x has 3 channels.* takes 4"),
        ({"groups": 2}, ValueError, "x has 4 channels.* takes 8"),
        ({"groups": 4, "w": W[:, :1]}, ValueError, "groups is 4.* 6 filters"),
        ({"groups": 0}, ValueError, "groups has 0"),
        ({"groups": True}, TypeError, "groups has True"),
        ({"w": W[:, :, :0]}, ValueError, "kernel of"),
        ({"dilation": 3}, ValueError, "spans 7 cells of spatial axis 0.* 6 of the padded input"),
        ({"stride": 0}, ValueError, "stride has 0"),
        ({"stride": 1.0}, TypeError, "stride has 1.0"),
        ({"stride": (1, 1, 1)}, ValueError, "stride has 3 values.* 2 spatial axes"),
        ({"padding": -1}, ValueError, "padding has -1"),
        ({"padding": None}, TypeError, "padding has None"),
        ({"padding": "Same"}, ValueError, "did you mean 'same'"),
        ({"padding": [(1, 2, 3), 0]}, ValueError, r"\(before, after\)"),
        ({"mode": "conv"}, ValueError, "mode is 'conv'"),
        ({"layout": "nhwc"}, ValueError, "did you mean 'NHWC'"),
        ({"layout": ["NCHW"]}, ValueError, "layout is"),
        ({"activation": "swish"}, ValueError, "activation is 'swish'.*silu"),
        ({"activation": np.tanh}, ValueError, "activation is"),
        ({"alpha": "1"}, TypeError, "alpha is a str"),
        ({"alpha": np.nan}, ValueError, "alpha is nan"),
        ({"beta": 1j}, TypeError, "beta is a complex"),
        ({"beta": 1, "out": None}, ValueError, "beta is 1.0, but there is no out"),
        ({"x": X.astype(int), "w": W.astype(int)}, TypeError, "dtype of x is int64.*float32"),
        ({"x": X.astype(">f4")}, TypeError, "byte order"),
        ({"w": W.astype("float64")}, TypeError, "w has the dtype float64.* float32"),
        ({"bias": np.ones(6)}, TypeError, "bias has the dtype float64"),
        ({"bias": random((4,))}, ValueError, r"bias has shape \(4,\); expected \(6,\)"),
        ({"bias": random((1, 1, 1, 6))}, ValueError, "bias has shape"),
        ({"z": X}, ValueError, r"z has shape .* expected \(2, 6, 4, 3\)"),
        ({"x": X.tolist()}, TypeError, "x is a list.*numpy.asarray"),
        ({"w": None}, TypeError, "w is a NoneType"),
        ({"x": np.ma.masked_array(X)}, TypeError, "MaskedArray"),
        ({"out": np.zeros((2, 6, 4, 4), "float32")}, ValueError, "out has shape"),
        ({"out": np.zeros(Y)}, TypeError, "out has the dtype float64"),
        ({"out": np.frombuffer(bytes(576), "float32").reshape(Y)}, ValueError, "read-only"),
        (
            {"out": np.lib.stride_tricks.as_strided(X.copy(), Y, (4,) * 4)},
            ValueError,
            "share memory",
        ),
        ({"conv": ct.ConvolutionDescriptor(), "padding": 0}, ValueError, "together with padding"),
        (
            {"conv": ct.ConvolutionDescriptor(), "stride": 2, "groups": 1},
            ValueError,
            "stride, groups",
        ),
        ({"conv": random((6,))}, TypeError, "conv is a ndarray"),
    ],
)
def test_forward(options, kind, message):
    out = np.full(Y, 7, "float32")
    with counting() as grown, pytest.raises(kind, match=message) as caught:
        ct.conv_forward(**{"x": X, "w": W, "out": out} | options)
    assert isinstance(caught.value, ct.ConvtuneError)
    assert (out == 7).all()
    assert grown.misses == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: ct.conv_backward_data(random(Y), W, (2, 4, 7, 5)),
            r"dy has shape .* expected \(2, 6, 5, 3\)",
        ),
        (lambda: ct.conv_backward_data(random(Y), W, X), "x_shape is ndarray.* pass its shape"),
        (lambda: ct.conv_backward_data(random(Y), W, 4), "x_shape is int"),
        (lambda: ct.conv_backward_data(random(Y), W, X.shape, beta=1), "no out"),
        (lambda: ct.conv_backward_filter(X, random(Y), (6, 4, 3)), "w_shape of shape"),
        (lambda: ct.conv_backward_filter(X, random(Y), (6, 4, -3, 3)), "w_shape has -3"),
        (
            lambda: ct.conv_backward_filter(X, random(Y, "float16"), W.shape),
            "dy has the dtype float16",
        ),
        (lambda: ct.conv_backward_bias(np.ones(3)), "dy has shape"),
        (lambda: ct.conv_backward_bias(np.ones((3, 3), int)), "dtype of dy"),
        (lambda: ct.conv_transpose(X, W), "x has 4 channels, but w takes 6"),
        (lambda: ct.conv_transpose(random(Y), W, output_padding=1), "output_padding is 1"),
        (lambda: ct.conv_transpose(random(Y), W, padding=3), "leaves an output"),
        (lambda: ct.conv_transpose(random(Y), W, bias=random((6,))), r"bias has shape .* \(4,\)"),
        (lambda: ct.vjp(np.add, X, X), "no rule for add;"),
        (lambda: ct.vjp(ct.conv_forward, X), "missing"),
        (lambda: ct.vjp(ct.conv_forward, X, W, wrt=["bias"]), "wrt has 'bias'.* x, w"),
        (lambda: ct.vjp(ct.conv_forward, X, W, out=random(Y)), "no out"),
        (lambda: ct.vjp(ct.conv_forward, X, W)[1](X), "dy has shape"),
        (
            lambda: ct.plan_forward(X, W, algorithm="fastest"),
            "'fastest' cannot run.* These can: .*im2col",
        ),
        (lambda: ct.plan_forward(X, W, stride=2, algorithm="banded"), "does not apply"),
        (lambda: ct.plan_forward(X, W, device="gpu"), "expected 'cpu' or 'cuda:N'"),
        (
            lambda: ct.plan_forward(ct.TensorDescriptor.of(X, "NHWC"), ct.FilterDescriptor.of(W)),
            "one layout",
        ),
        (lambda: ct.TensorDescriptor((2, -1), "float32"), "shape has -1"),
        (lambda: ct.TensorDescriptor((2, 1), "int16"), "dtype is int16"),
        (lambda: ct.TensorDescriptor((2, 1), None), "dtype is None"),
        (lambda: ct.FilterDescriptor((2,), "float32"), "2 to 5 axes"),
        (lambda: ct.ConvolutionDescriptor(allow_tf32="no"), "allow_tf32 is 'no'"),
        (lambda: ct.ConvolutionDescriptor().output_shape(X, W), "expected a TensorDescriptor"),
    ],
)
def test_the_other_entry_points(call, message):
    with pytest.raises(ct.ConvtuneError, match=message) as caught:
        call()
    assert isinstance(caught.value, ValueError | TypeError)


@pytest.mark.parametrize(
    ("planned", "given", "message"),
    [
        ({}, {"x": X[:1]}, r"x has shape \(1, 4, 6, 5\); expected \(2, 4, 6, 5\)"),
        ({}, {"x": X.astype(float), "w": W.astype(float)}, "x has the dtype float64"),
        ({}, {"bias": random((6,))}, "without a bias"),
        ({}, {"z": random(Y)}, "without z"),
        ({"bias": random((6,))}, {}, "with a bias"),
        ({"z": random(Y)}, {}, "no out"),
    ],
)
def test_a_plan_refuses_what_does_not_fit(planned, given, message):
    with pytest.raises(ct.ConvtuneError, match=message):
        ct.plan_forward(X, W, **planned)(**{"x": X, "w": W} | given)


def test_a_plan_keeps_no_operand():
    x = X.copy()
    plan, alive = ct.plan_forward(x, W), weakref.ref(x)
    plan(x, W)
    del x
    gc.collect()
    assert alive() is None


def test_a_result_too_large_for_memory():
    x, w = np.ones((1, 1, 1), "float32"), np.ones((1, 1, 1), "float32")
    with pytest.warns(ct.TuningWarning, match="does not fit"), pytest.raises(ct.OutOfMemoryError):
        ct.conv_forward(x, w, padding=2**45)


def test_descriptors_are_values():
    conv = ct.ConvolutionDescriptor(padding=[1, (2, 3)], stride=np.array([2, 2]))
    xd = ct.TensorDescriptor([2, 4, 6, 5], np.float32)
    assert {conv, xd} == {
        ct.ConvolutionDescriptor(((1, 1), (2, 3)), (2, 2)),
        ct.TensorDescriptor.of(X),
    }
    assert xd != ct.FilterDescriptor.of(X)
    assert ct.TensorDescriptor.of(Cpu().in_order(X, "NHWC")).order == "NHWC"
    assert conv.output_shape(xd, ct.FilterDescriptor.of(W)) == (2, 6, 3, 4)
    for descriptor, field in ((conv, "stride"), (xd, "shape")):
        assert pickle.loads(pickle.dumps(descriptor)) == copy.deepcopy(descriptor) == descriptor
        with pytest.raises(AttributeError):
            setattr(descriptor, field, 1)


def test_a_tuple_among_the_arguments_is_not_searched_for_tensors_at_each_call():
    code = """
        ct.configure(on_miss="heuristic")
        x = np.ones((1, 1, 1), "float32")
        ct.plan_backward_data(x, x, x.shape)
        ct.interop.foreign.call_on_views = None
        print(ct.plan_backward_data(x, x, x.shape)(x, x))
    """
    assert python(code) == "[[[1.]]]\n"


def test_descriptors_take_no_new_attributes():
    for descriptor in (ct.TensorDescriptor.of(X), ct.FilterDescriptor.of(W)):
        with pytest.raises(AttributeError):
            descriptor.strides = (1, 1, 1, 1)


def test_import_brings_no_heavy_package():
    code = "import sys, numpy; had = {*sys.modules}; import convtune; print(*{*sys.modules} - had)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = "cupy cuda scipy torch ml_dtypes typer rich sqlite3 importlib.metadata"
    heavy += " hashlib gzip difflib"
    assert "convtune.conv" in loaded
    assert not set(heavy.split()) & set(loaded)


@pytest.mark.parametrize(
    ("name", "right", "equal"),
    [
        ("stride", (2, 2), (2.0, 2.0)),
        ("stride", (1, 1), (True, 1)),
        ("dilation", (1, 1), (1, np.float32(1))),
        ("padding", ((1, 0), (0, 1)), ((1, False), (0, 1))),
        ("padding", 1, np.True_),
        ("groups", 1, 1.0),
    ],
)
def test_a_value_that_equals_an_integer_is_refused_whatever_came_before(name, right, equal):
    ct.configure(on_miss="heuristic")
    ct.conv_forward(X, W, **{name: right})
    with pytest.raises(ct.ArgumentTypeError, match=name):
        ct.conv_forward(X, W, **{name: equal})


def test_numpy_integers_are_integers():
    ct.configure(on_miss="heuristic")
    y = ct.conv_forward(X, W, stride=(np.int64(2), np.uint8(2)), groups=np.int32(1))
    assert np.array_equal(y, ct.conv_forward(X, W, stride=(2, 2)))


@pytest.mark.parametrize("options", [{"padding": "same"}, {"stride": 2}, {"dilation": 2}])
def test_spatial_options_without_spatial_axes_warn(options):
    ct.configure(on_miss="heuristic")
    image, psf = random((64, 64)), random((64, 64))
    product = ct.conv_forward(image, psf)
    with pytest.warns(UserWarning, match="no spatial axes.*add two axes") as caught:
        y = ct.conv_forward(image, psf, **options)
    assert np.array_equal(y, product) and caught[0].filename == __file__
    np.testing.assert_allclose(y, image @ psf.T, atol=1e-4)


@pytest.mark.parametrize("function", [ct.conv_forward, ct.conv_transpose])
@pytest.mark.parametrize(
    ("x", "w"), [((64, 64), (5, 5)), ((64,), (5,)), ((9, 9, 3), (5, 5)), ((9, 9, 9), (5, 5, 5))]
)
def test_a_bare_image_and_kernel_are_told_to_add_two_axes(function, x, w):
    with pytest.raises(ct.ArgumentError, match="add two axes"):
        function(random(x), random(w), padding="same")
