"""Arrays of libraries that convtune knows only through DLPack."""

from types import SimpleNamespace

import numpy as np
import pytest

import convtune as ct
from convtune.backends.cuda.interop import Block, Interop
from tests.interop.double import EmulatedInterop
from tests.support import assert_close, random

X, W = random((2, 4, 6, 5)), random((6, 4, 3, 3))


class Minimal:
    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self):
        return 1, 0


class OnGpu:
    device = "its own name for the GPU"

    def __init__(self, on_device, device=None):
        self.on_device = on_device

    def __dlpack__(self, **options):
        raise AssertionError("the host cannot read this")

    def __dlpack_device__(self):
        return 2, 0

    def __array_namespace__(self):
        return SimpleNamespace(from_dlpack=OnGpu)


def test_a_library_that_cannot_import_gets_a_numpy_array():
    np.testing.assert_array_equal(ct.conv_forward(Minimal(X), Minimal(W)), ct.conv_forward(X, W))


@pytest.mark.cudnn
def test_an_array_on_a_gpu_runs_there_and_is_finished_when_it_comes_back(lending):
    y = ct.conv_forward(OnGpu(lending.array(X)), OnGpu(lending.array(W)))
    assert lending.interop.synchronizations == 1
    assert_close(lending.host(y.on_device), ct.conv_forward(X, W))
    with pytest.raises(ct.ArgumentError, match="out is a OnGpu, which convtune never writes"):
        ct.conv_forward(lending.array(X), lending.array(W), out=y)


def test_the_double_has_the_methods_of_what_it_stands_for():
    assert {name for name in vars(Interop) if name[0] != "_"} <= set(vars(EmulatedInterop))


def test_cupy_views_foreign_memory_and_keeps_its_owner():
    pytest.importorskip("cupy")
    ml_dtypes = pytest.importorskip("ml_dtypes")
    view = Interop().view(
        Block(4096, 48, 0, X), (2, 3, 4), (24, 2, 6), np.dtype(ml_dtypes.bfloat16)
    )
    assert (view.data.ptr, view.data.device_id, view.strides) == (4096, 0, (24, 2, 6))
    assert view.dtype.name == "bfloat16" and view.transpose(0, 2, 1).flags.c_contiguous
