"""The short way to a forward call's plan must do all that the long way does."""

import numpy as np
import pytest

import convtune as ct
from tests.support import counting, random

X, W, BIAS = random((2, 4, 8, 8)), random((4, 4, 3, 3)), random((4,))


def long_way(*arrays, **options):
    return ct.conv_forward(*arrays, **options, beta=0.0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bias": BIAS, "activation": "relu"},
        {"bias": BIAS[::-1], "activation": "identity"},
        {"padding": ((1, 0), 2), "stride": (2, 1)},
        {"padding": [1, 2], "dilation": 2, "mode": "convolution"},
        {"activation": "leaky_relu", "negative_slope": 0.5},
        {"alpha": 2.0},
    ],
)
def test_each_option_and_layout_gets_its_own_plan(options):
    ct.configure(on_miss="heuristic")
    for x in (X, X[..., ::-1], np.asfortranarray(X), X[0], X):
        expected = long_way(x, W, **options)
        for _ in range(2):
            np.testing.assert_array_equal(ct.conv_forward(x, W, **options), expected, strict=True)


@pytest.mark.parametrize(
    "wrong",
    [
        {"stride": 1.0},
        {"stride": True},
        {"stride": (1, True)},
        {"layout": "nchw"},
        {"bias": BIAS[:3]},
    ],
)
def test_a_wrong_option_is_refused_also_after_an_equal_one_that_is_right(wrong):
    ct.configure(on_miss="heuristic")
    ct.conv_forward(X, W, stride=1), ct.conv_forward(X, W, stride=(1, 1))
    with pytest.raises((ct.ArgumentError, TypeError)) as expected:
        long_way(X, W, **wrong)
    with pytest.raises(expected.type) as found:
        ct.conv_forward(X, W, **wrong)
    assert str(found.value) == str(expected.value)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "complex64", "int8"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_repeated_calls_give_new_results_for_new_values(dtype, layout):
    ct.configure(on_miss="heuristic")
    w = (9 * random((4, 4, 4, 4))).astype(dtype)
    xs = [(9 * random((2, 4, 4, 4), seed=seed)).astype(dtype) for seed in range(4)]
    found = [ct.conv_forward(x, w, padding=1, layout=layout) for x in xs]
    for x, y in zip(xs, found, strict=True):
        np.testing.assert_array_equal(y, long_way(x, w, padding=1, layout=layout), strict=True)


def test_repeated_calls_are_counted_and_follow_a_new_entry():
    ct.configure(on_miss="heuristic", effort="quick")
    with counting() as before:
        for _ in range(3):
            ct.conv_forward(X, W)
    with ct.settings(on_miss="tune"):
        ct.conv_forward(X, W)
    with counting() as after:
        for _ in range(3):
            ct.conv_forward(X, W)
    assert (before.hits, before.misses, after.hits, after.misses) == (0, 3, 3, 0)
