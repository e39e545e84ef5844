"""What 8-bit convolutions refuse, and their keys."""

import numpy as np
import pytest

import convtune as ct
from convtune.core.dtypes import FP8, numpy_dtype
from convtune.core.problem import parse_problem
from tests.eight_bits import random_layer

X, W = np.ones((1, 2, 4, 4), "int8"), np.ones((3, 2, 3, 3), "int8")
Y, BIAS = np.ones((1, 3, 2, 2), "int8"), np.ones(3, "float32")
FLOATS, FLOAT8 = ((X.astype(kind), W.astype(kind)) for kind in ("float32", numpy_dtype(FP8)))


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ((X, W.astype("uint8")), {}, "w has the dtype uint8; expected int8"),
        ((FLOAT8[0], W), {}, "w has the dtype int8; expected float8_e4m3fn"),
        ((FLOATS[0], W), {}, "w has the dtype int8, but the convolution is float32"),
        ((X.astype("int32"), W), {}, "the dtype of x is int32; expected .* int8, uint8, float8"),
        ((X, W), {"dtype": "float64"}, "dtype is float64; for an x of int8, expected one of int32"),
        ((X, W), {"dtype": "int16"}, "dtype is int16"),
        (FLOAT8, {"dtype": "int8"}, "dtype is int8; for an x of float8_e4m3fn"),
        (FLOATS, {"dtype": "int8"}, "only 8-bit operands give another dtype"),
        (FLOATS, {"x_zero_point": 1}, "x_zero_point is 1, but x is float32"),
        (FLOAT8, {"y_zero_point": 1}, "y_zero_point is 1, but the result is float32"),
        ((X, W), {"y_zero_point": 1}, "y_zero_point is 1, but the result is int32"),
        ((X, W), {"x_zero_point": 128}, "x_zero_point is 128; expected -128 to 127"),
        ((X, W), {"dtype": "uint8", "y_zero_point": -1}, "expected 0 to 255"),
        ((X, W), {"x_zero_point": 1.0}, "x_zero_point is 1.0; expected one integer"),
        ((X, W), {"x_zero_point": True}, "expected one integer"),
        ((X, W), {"x_zero_point": np.ones(2, "int8")}, "expected one integer"),
        ((X, W), {"bias": BIAS}, "an int32 result is the exact sums.* give a dtype"),
        ((X, W), {"alpha": BIAS}, "an int32 result is the exact sums"),
        ((X, W), {"dtype": "int8", "bias": BIAS.astype("int32")}, "expected float32, in the units"),
        ((X, W), {"dtype": "uint8", "z": Y}, "z has the dtype int8; expected uint8"),
        ((X, W), {"out": Y}, "out has the dtype int8; expected int32"),
    ],
)
@pytest.mark.parametrize("function", [ct.conv_forward, ct.plan_forward])
def test_bad_combinations(function, arrays, options, message):
    with pytest.raises((ct.ArgumentError, ct.ArgumentTypeError), match=message):
        function(*arrays, **options)


@pytest.mark.parametrize(
    "call",
    [
        lambda: ct.conv_backward_data(Y, W, X.shape),
        lambda: ct.plan_backward_filter(X, Y, W.shape),
        lambda: ct.conv_transpose(Y, W),
        lambda: ct.FrozenConv(FLOAT8[1], transposed=True),
        lambda: ct.vjp(ct.conv_forward, X, W),
        lambda: ct.vjp(ct.conv_forward, *FLOAT8, activation="gelu"),
    ],
)
def test_only_the_forward_pass(call):
    with pytest.raises(ct.ArgumentTypeError, match="only for the forward convolution"):
        call()


def test_a_frozen_layer_is_checked_when_it_is_made():
    with pytest.raises(ct.ArgumentError, match="an int32 result is the exact sums"):
        ct.FrozenConv(W, bias=BIAS)
    with pytest.raises(ct.ArgumentError, match="a layer of float32 adds z unscaled"):
        ct.FrozenConv(FLOATS[1], beta=0.5)
    with pytest.raises(ct.ArgumentError, match="x_zero_point is 200; expected -128 to 127"):
        ct.FrozenConv(W, x_zero_point=200)(X)


def test_descriptors_and_numpys_zero_points(quick_searches):
    x, w = ct.TensorDescriptor(X.shape, "uint8"), ct.FilterDescriptor.of(W)
    plan = ct.plan_forward(x, w, x_zero_point=np.array([3], "uint8"))
    assert plan(X.astype("uint8"), W).tolist() == (Y.astype(int) * -36).tolist()
    assert ct.conv_forward(*FLOATS, dtype=np.float32, x_zero_point=0).dtype == "float32"


def test_keys():
    for problem in (random_layer(seed).problem for seed in range(40)):
        assert parse_problem("forward", problem.key).key == problem.key
    assert problem.key.split()[2] == f"dtype={problem.dtype}"  # which earlier releases refuse
    for damaged in (problem.key.replace("result=", "other="), problem.key + " result=int16"):
        with pytest.raises(ct.ArgumentError):
            parse_problem("forward", damaged)
