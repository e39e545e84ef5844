"""PyTorch's streams, graphs and autograd threads, which only a real GPU has."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

import convtune as ct
from tests import dry_run

torch = pytest.importorskip("torch")

import convtune.torch as ctt  # noqa: E402
from convtune.torch.graph.run import Run  # noqa: E402
from tests.torch.networks import assert_close, block, expected_of  # noqa: E402

pytestmark = [
    pytest.mark.parametrize("place", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]

F = torch.nn.functional


@pytest.fixture
def operands(place):
    ct.configure(effort="quick")
    x, w = torch.randn(8, 64, 28, 28), torch.randn(64, 64, 3, 3) / 24
    return x.to(place, torch.float16), w.to(place, torch.float16)


@pytest.fixture
def model(place):
    """A stem, a block, a 1x1 layer that cuBLAS may take, and PyTorch's own operators."""
    ct.configure(effort="quick")
    nn, parts = torch.nn, (block(), torch.nn.Conv2d(8, 64, 1), torch.nn.MaxPool2d(2))
    return (
        nn.Sequential(*parts, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
        .eval()
        .to(place)
    )


def images(place, count):
    return torch.randn(count, 2, 3, 17, 16, device=place)


def test_work_is_ordered_on_pytorchs_current_stream(operands):
    x, w = operands
    ctt.conv2d(x, w)
    late, busy = (
        torch.zeros_like(x),
        torch.ones(*(64, 64) if dry_run.active else (4096, 4096), device=x.device),
    )
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(20):
            busy @ busy
        assert_close(ctt.conv2d(late.copy_(x), w), F.conv2d(x, w))


def test_a_graph_replays_and_gives_all_its_memory_back(operands):
    x, w = operands
    ctt.conv2d(x, w)
    before, graph = torch.cuda.memory_allocated(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ctt.conv2d(x, w)
    x.neg_()
    graph.replay()
    assert_close(y, F.conv2d(x, w))
    del y, graph
    assert torch.cuda.memory_allocated() - before < 2**12  # the state of PyTorch's generator


def test_the_backward_pass_is_within_the_settings_block(operands):
    x, w = operands
    ctt.conv2d(x, w)
    with ct.settings(on_miss="error"), pytest.raises(ct.CacheMissError, match="backward_filter"):
        ctt.conv2d(x, w.requires_grad_()).sum().backward()


def test_an_optimized_model_is_replayed_on_several_streams(place, model, caplog):
    fast = ctt.optimize(model, images(place, 1)[0], cuda_graphs=True)

    def serve(stream):
        with torch.cuda.stream(stream):
            inputs = images("cpu", 20)
            return inputs, [y.cpu() for y in [fast(x.to(place)) for x in inputs]]

    torch.cuda.synchronize()
    with caplog.at_level(logging.INFO, "convtune"), ThreadPoolExecutor(4) as pool:
        served = list(pool.map(serve, [torch.cuda.Stream(), torch.cuda.Stream()] * 2))
    assert dry_run.active or "no CUDA graph" not in caplog.text  # a dry run's results are garbage
    for inputs, results in served:
        for x, found in zip(inputs, results, strict=True):
            assert_close(found, expected_of(model, x.to(place)).cpu())


def test_an_optimized_model_in_the_users_own_graph(place, model):
    first, second = images(place, 2)
    fast, graph = ctt.optimize(model, first, cuda_graphs=True), torch.cuda.CUDAGraph()
    for _ in range(8):
        fast(first)
    with torch.cuda.graph(graph):
        y = fast(first)
    first.copy_(second)
    graph.replay()
    assert_close(y, expected_of(model, second))


def test_pytorch_works_on_after_a_ruined_capture(place, model, caplog, monkeypatch):
    dense = Run.dense  # it gets the run, and then a tensor
    monkeypatch.setattr(Run, "dense", lambda *given: (given[1].sum().item(), dense(*given))[1])
    fast = ctt.optimize(model, images(place, 1)[0], cuda_graphs=True)
    with caplog.at_level(logging.INFO, "convtune"):
        for _ in range(8):
            (x,) = images(place, 1)  # PyTorch's generator is the first to suffer
            assert_close(fast(x), expected_of(model, x))
    assert caplog.text.count("no CUDA graph") == 1
