"""The runtime and the interop against the real CuPy. ``test_cupy`` runs these in a process."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from convtune.backends.cuda import kernels
from convtune.backends.cuda.backend import CudaBackend
from convtune.backends.cuda.cudnn.binding import load_library
from convtune.backends.cuda.interop import Block, Interop
from convtune.backends.cuda.runtime import Properties, Runtime
from convtune.core.dtypes import numpy_dtype
from tests.emulation import driver

cuda = driver.install()

import cupy  # noqa: E402

runtime, interop = Runtime(), Interop()
BFLOAT16, BYTE = numpy_dtype("bfloat16"), np.dtype(np.uint8)
VALUES = np.arange(24).reshape(2, 3, 4).astype(BFLOAT16)
THEIRS = 0x70C4
PROBE = 'extern "C" __global__ void probe(char* pointer, double real, long long count) {}'


@pytest.fixture(autouse=True)
def stream():
    """Every check runs on a stream of the second device."""
    with runtime.use_device(1), cupy.cuda.Stream(non_blocking=True) as stream:
        cuda.calls.clear()
        cuda.capturing.clear()
        yield stream.ptr
    assert cuda.device == 0


def queued():
    """Return and forget what has been put on streams."""
    calls = [call for call in cuda.calls if call.name not in ("set device", "is capturing")]
    cuda.calls.clear()
    assert {call.device for call in calls} <= {1}
    return calls


def steps():
    return [(call.name, call.stream) for call in queued()]


class Owner:
    def __init__(self, size):
        self.size, self.pointer = size, cuda.malloc(size)

    def block(self):
        return Block(self.pointer, self.size, 1, self)


def test_devices_and_streams(stream):
    assert runtime.device_count() == 2
    assert runtime.properties(1) == Properties("GPU 1", 86, 132, 2**36, 2**25)
    assert runtime.stream() == stream
    with runtime.use_device(1):
        runtime.bind_context(1)
    assert cuda.calls == [("set device", 1, None, ())]
    runtime.synchronize()
    assert steps() == [("synchronize", stream)]


def test_the_legacy_stream_is_never_asked_whether_it_captures(stream):
    with cupy.cuda.Stream.null:
        assert not runtime.capturing()
    assert not cuda.calls
    assert not runtime.capturing()
    cuda.capturing.add(stream)
    assert runtime.capturing()


def test_arrays_move_on_the_current_stream(stream):
    array, target = runtime.upload(VALUES), runtime.empty(VALUES.shape, BFLOAT16)
    assert runtime.locate(array[1]) == (1, array.data.ptr + 24)
    runtime.copy(target, array)
    runtime.fill_bytes(target[1], 0xFF)
    assert "synchronize" not in dict(steps())
    found = runtime.download(target)
    assert steps() == [("copy", stream), ("synchronize", stream)]
    assert (found[0] == VALUES[0]).all() and (found[1].view(BYTE) == 0xFF).all()


def test_cupys_own_kernels_take_bfloat16(stream):
    array = runtime.upload(VALUES)
    runtime.copy(runtime.empty((4, 3, 2), BFLOAT16), array.transpose(2, 1, 0))
    taken, sums = runtime.take(array.reshape(-1), np.arange(5)), runtime.sum(array, (0, 2), "f4")
    assert (taken.shape, taken.dtype, sums.shape, sums.dtype) == ((5,), BFLOAT16, (3,), BFLOAT16)
    names, streams = zip(*steps(), strict=True)
    assert set(streams) == {stream} and "synchronize" not in names
    assert names[-1] == "cupy_copy__float32_bfloat16"


def test_what_signals_ask_of_cupy(stream):
    array = runtime.converted(runtime.upload(np.ones((3, 4), "int8"))[::-1].T, np.dtype("float64"))
    patch, finite = runtime.empty((9, 3), np.dtype("float32")), runtime.elementwise("isinf", array)
    runtime.assign(patch[:4], array[::-1], finite)
    runtime.assign(patch[4:8], np.nan, runtime.elementwise("greater", array, 0))
    runtime.assign(patch[8:], 2, None)
    runtime.assign(patch, runtime.elementwise("add", array, 0.5)[:1], None)
    runtime.round(patch)
    assert array.strides == (24, 8) and array.flags.c_contiguous and finite.dtype == bool
    names, streams = zip(*steps(), strict=True)
    assert set(streams) == {stream} and "synchronize" not in names and "rint" in names[-1]


def test_a_kernel_gets_its_grid_and_the_bytes_of_its_arguments(stream):
    arguments = np.uint64(2**63 + 8), np.float64(0.1), np.int64(-(2**40))
    for count, blocks in ((1, 1), (257, 2), (2**40, 2**16)):
        runtime.launch(PROBE, "probe", count, arguments)
        details = ([blocks, 1, 1, 256, 1, 1], *(value.tobytes() for value in arguments))
        assert queued() == [("probe", 1, stream, details)]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_cupy_finds_the_headers_of_our_kernels(stream, dtype):
    arguments = np.uint64(0), np.uint64(0), np.int64(1)
    runtime.launch(kernels.source(dtype), "flag_not_finite", 1, arguments)
    assert steps() == [("flag_not_finite", stream)]


@pytest.mark.parametrize("late", [False, True])
def test_a_timing_covers_the_work_alone(stream, late):
    array, cuda.finished = runtime.empty((8,), BYTE), late
    interval = runtime.elapsed(
        lambda: runtime.fill_bytes(array, 0), lambda: runtime.copy(array[:4], array[4:])
    )
    assert interval[:2] == (0.25, late) and interval.host_seconds > 0
    assert steps() == [(n, stream) for n in ("fill", "record", "copy", "record", "synchronize")]


def test_freed_memory_goes_back_to_the_driver():
    pointer = runtime.locate(runtime.empty((2**20,), BYTE))[1]
    assert pointer in cuda.blocks
    runtime.release_memory()
    assert pointer not in cuda.blocks


def test_borrowed_memory_goes_back_to_the_driver(stream):
    release = mock.Mock()
    with interop.borrowing(stream, lambda size: Owner(size).block(), release):
        runtime.release_memory()
    runtime.release_memory()
    assert release.call_count == 1


def test_each_stream_has_a_workspace_of_its_own_and_idle_ones_are_bounded(stream):
    first = runtime.stream_workspace(2**14, stream).ptr
    assert runtime.stream_workspace(2**14, stream).ptr == first and first % 256 == 0
    blocks = len(cuda.blocks)
    assert runtime.stream_workspace(2**14, THEIRS).ptr != first
    for other in range(0x9000, 0x9064):
        runtime.stream_workspace(2**14, other)
    assert len(cuda.blocks) - blocks <= 33
    assert runtime.stream() == stream


def test_a_launcher_may_use_only_an_uncaptured_stream_of_the_current_device(stream):
    assert (runtime.usual_stream(1), runtime.usual_stream(0)) == (stream, None)
    assert runtime.stream_is_usable(1, THEIRS) and not runtime.stream_is_usable(0, THEIRS)
    cuda.capturing.update([stream, THEIRS, 0])
    assert runtime.usual_stream(1) is None and not runtime.stream_is_usable(1, THEIRS)
    with cupy.cuda.Stream.null:
        assert runtime.usual_stream(1) == 0 and runtime.stream_is_usable(1, 0)


def test_scratch_comes_from_the_current_allocator(stream):
    owner = Owner(8)
    with interop.borrowing(stream, lambda size: owner.block(), list):
        assert runtime.scratch(8).ptr == owner.pointer
    assert runtime.scratch(8).ptr != owner.pointer


@pytest.mark.parametrize(
    ("value", "real"), [(0.1, np.float64), (0.1, np.float32), (1e39, np.float32)]
)
def test_a_bound_kernel_runs_on_the_given_stream_from_any_thread(value, real):
    launch = runtime.bind(PROBE, "probe", 257, "P" + np.dtype(real).char, (257,))
    launch(THEIRS, 2**63 + 8, value)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(launch, 0, 16, value).result()
    with np.errstate(over="ignore"):
        rest = real(value).tobytes().ljust(8, b"\0"), np.int64(257).tobytes()
    assert queued() == [
        ("probe", 1, stream, ([2, 1, 1, 256, 1, 1], np.uint64(address).tobytes(), *rest))
        for stream, address in ((THEIRS, 2**63 + 8), (0, 16))
    ]


def test_only_a_lender_gives_a_block_that_a_graph_may_own(stream):
    owner = Owner(8)
    with interop.borrowing(stream, lambda size: owner.block(), list):
        assert runtime.borrowed(8).ptr == owner.pointer
    assert runtime.borrowed(8) is None


def test_lasting_zeros_are_written_apart_from_a_captured_stream(stream):
    cuda.capturing.add(stream)
    assert runtime.lasting_zeros(64) in cuda.blocks
    (_, other), *rest = steps()
    assert other != stream and rest == [("synchronize", other), ("destroy", other)]


def test_a_lenders_memory_error_comes_through_cupy(stream):
    lend = mock.Mock(side_effect=MemoryError("PyTorch has no room"))
    with (
        interop.borrowing(stream, lend, list),
        pytest.raises(MemoryError, match="PyTorch has no room"),
    ):
        runtime.empty((8,), BYTE)


def test_a_view_of_foreign_memory_keeps_its_owner():
    owner = Owner(48)
    view, alive = interop.view(owner.block(), (2, 3, 4), (24, 2, 6), BFLOAT16), weakref.ref(owner)
    assert (runtime.locate(view), view.strides) == ((1, owner.pointer), (24, 2, 6))
    del owner
    assert alive() is not None
    del view
    assert alive() is None


def test_a_dlpack_array_is_told_our_stream(stream):
    class Foreign:
        def __dlpack_device__(self):
            return 2, 1

        def __dlpack__(self, stream, **options):
            told.append(stream)
            return array.__dlpack__(stream=stream, **options)

    array, told = runtime.upload(VALUES), []
    assert runtime.locate(interop.from_dlpack(Foreign())) == runtime.locate(array)
    assert told == [stream]


@pytest.mark.parametrize("theirs", [0, THEIRS])
def test_borrowing_leaves_the_callers_stream_and_allocator_as_they_were(theirs):
    owner, own = Owner(8), cupy.cuda.Stream().use()
    with pytest.raises(KeyError), interop.borrowing(theirs, lambda size: owner.block(), list):
        array = runtime.empty((8,), BYTE)
        runtime.fill_bytes(array, 0)
        raise KeyError
    gc.collect()
    assert [step for step in steps() if step[1] == theirs] == [("fill", theirs)]
    assert runtime.locate(array)[1] == owner.pointer != runtime.locate(runtime.empty((8,), BYTE))[1]
    assert runtime.stream() == own.ptr


def test_two_streams_wait_for_each_other(stream):
    with interop.in_step_with(THEIRS):
        assert queued() == [("record", 1, THEIRS, ()), ("wait", 1, stream, (THEIRS,))]
    assert queued() == [("record", 1, stream, ()), ("wait", 1, THEIRS, (stream,))]


@pytest.mark.parametrize("theirs", [0, THEIRS])
def test_a_capture_waits_for_no_stream_outside_it(stream, theirs):
    cuda.capturing.add(stream)
    with interop.in_step_with(theirs):
        pass
    assert not queued()


def test_a_capture_keeps_cupys_temporaries_but_not_borrowed_ones(stream):
    backend, pool = CudaBackend(runtime, load_library(), 1), cupy.get_default_memory_pool()
    array, owners = runtime.upload(VALUES), weakref.WeakSet()

    def lend(size):
        owners.add(owner := Owner(size))
        return owner.block()

    def kept_blocks():
        before = pool.used_bytes()
        backend.temporary((8,), BYTE), backend.sum(array, (0, 2))
        return (pool.used_bytes() - before) // 512

    assert kept_blocks() == 0
    cuda.capturing.add(stream)
    assert kept_blocks() == 3
    # PyTorch's compiler raises an error if its graph's memory outlives a capture.
    with interop.borrowing(stream, lend, list):
        assert kept_blocks() == 0
    assert not owners
