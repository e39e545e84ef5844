"""What each form, and a replayed model, cost the host on a GPU: ``python -m bench.host_forms``.

It needs no GPU: ``idle_gpu.py`` says what is real and what is replaced, and cuBLAS and cuFFT do
nothing beneath nvmath's real bindings. Each form's warm call is timed in turns with a plain fused
call, at addresses that recur. With ``--require-driver`` and NVIDIA's driver library, the forms of
the compiled engines are timed too.
"""

import time
from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

from bench import idle_gpu
from tests.dry_run import libraries

_RELU = {"bias": True, "activation": "relu"}


class Case(NamedTuple):
    """A layer, and the start of the name of the candidate that is to run it."""

    title: str
    prefix: str
    options: dict[str, Any]
    channels: int = 16
    kernel: int = 3
    filters: int = 16
    pass_: str = "forward"
    dtype: str = "float16"
    layout: str = "NHWC"


_PLAIN = Case("bias and ReLU", "fused:eng", _RELU)
_STEM = {"stride": 2, "padding": 3, **_RELU}
_CASES = (
    Case("ReLU without a bias", "fused:eng", {"activation": "relu"}),
    Case("a residual alone", "fused:eng", {"z": True}),
    Case("our own epilogue", "eng", _RELU),
    Case("scales in our own epilogue", "eng", {"alpha": True, **_RELU}),
    Case("unequal padding", "padded:", {"padding": ((0, 1), (0, 1)), **_RELU}),
    Case("3 channels and 5 filters", "channels4:", _RELU, 3, filters=5),
    Case("a stem", "s2d:", _STEM, 3, 7),
    Case("a stem's filter gradient", "s2d:", {"stride": 2}, 3, 7, pass_="backward_filter"),
    Case("a batch in 2 parts", "split2:", _RELU, layout="NCHW"),
    Case("a batch in 8 parts", "split8:", _RELU, layout="NCHW"),
    Case("a filter gradient in 2 parts", "split2:", {}, pass_="backward_filter", dtype="float32"),
    Case("padded, in 2 parts", "padded:split2:", {"padding": ((0, 1), (0, 1)), **_RELU}),
    Case("1x1", "gemm", _RELU, kernel=1),
    Case("strided 1x1", "gemm", {"stride": 2, **_RELU}, kernel=1),
    Case("strided 1x1, backward-data", "gemm", {"stride": 2}, kernel=1, pass_="backward_data"),
    Case("1x1, backward-filter", "gemm", {}, kernel=1, pass_="backward_filter", layout="NCHW"),
    Case("a large kernel", "cufft:whole", _RELU, 2, 11, 2, dtype="float32"),
)
_SILU = {"bias": True, "activation": "silu", "z": True}
_COMPILED_CASES = (
    Case("SiLU and a residual", "fused:eng", _SILU),
    Case("the same in NCHW", "fused:nhwc:", _SILU, layout="NCHW"),
)


def call_of(case: Case) -> tuple[Callable[[], Any], str]:
    """Return a warm call of a public function that runs the case's form, and the form's name."""
    import cupy

    import convtune as ct
    from convtune.core.strides import from_logical
    from convtune.tuning.select.selection import Query
    from convtune.tuning.tuner import tuner

    def array(*shape: int) -> Any:
        return cupy.empty(from_logical(shape, case.layout), case.dtype)

    def select(backend: Any, problem: Any, settings: Any) -> Any:
        names = (c.name for c in backend.offers(problem, "normal", 2**40))
        if "split" in case.prefix:
            chosen.append(case.prefix + next(name for name in names if name.startswith("eng")))
        else:
            chosen.append(next(name for name in names if name.startswith(case.prefix)))
        return Query(backend, problem, settings).forced(chosen[-1])

    x, w = array(8, case.channels, 16, 16), array(case.filters, case.channels, *[case.kernel] * 2)
    options, chosen = case.options | {"layout": case.layout}, list[str]()
    y = ct.conv_forward(x, w, **{k: options[k] for k in options.keys() - {"bias", "z", "alpha"}})
    arrays = {"bias": cupy.empty(case.filters, case.dtype), "alpha": cupy.empty(case.filters, "f")}
    options |= {name: value for name, value in (arrays | {"z": y}).items() if name in options}
    operands = {"forward": (x, w), "backward_data": (y, w, x.shape)}.get(
        case.pass_, (x, y, w.shape)
    )
    call = partial(getattr(ct, f"conv_{case.pass_}"), *operands, **options)
    # Each case has settings of its own, and so its own plan.
    settings = ct.settings(workspace_limit=2**40 + hash(case.title) % 2**30)
    with settings, mock.patch.object(tuner, "select", select):
        call()
        return partial(copy_context().run, call), chosen[-1]


def compare(
    call: Callable[[], Any], peer: Callable[[], Any], rounds: int, repeats: int
) -> dict[str, float]:
    def seconds(function: Callable[[], Any]) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            function()
        return (time.perf_counter() - start) / repeats

    pairs = [(seconds(call), seconds(peer)) for _ in range(rounds)]
    ratios = [own / theirs for own, theirs in pairs]
    own, theirs = (median(times) * 1e6 for times in zip(*pairs, strict=True))
    return {"us": own, "plain_us": theirs, "ratio": median(ratios), "worst": max(ratios)}


def model_row(gpu: idle_gpu.IdleGpu, rounds: int, repeats: int) -> dict[str, Any]:
    """Time ResNet-50 with and without graphs.

    PyTorch's own operators run on the CPU here, so the image is tiny and the last layer is left
    out: the plain launches must not be charged for arithmetic.
    """
    import torch

    import convtune.torch
    from bench.networks import resnet50_features
    from convtune.torch.graph import cuda_graphs
    from tests.emulation import torch_cuda

    torch.set_num_threads(1)
    torch_cuda.TorchCuda(torch_cuda.OnDriver(gpu.driver)).install(setattr)
    torch_cuda.Graph.replay = lambda graph: None
    vars(cuda_graphs)["agree"] = lambda found, expected: True  # nothing computes either
    model = resnet50_features().eval().bfloat16()
    x = torch.zeros(1, 3, 8, 8, dtype=torch.bfloat16).to(memory_format=torch.channels_last)
    calls, launches = [], {}
    for name, graphs in (("replayed", True), ("plain", False)):
        calls.append(call := partial(convtune.torch.optimize(model, x, cuda_graphs=graphs), x))
        for _ in range(2 * cuda_graphs.RECURS):
            gpu.launches.value = 0
            call()
        launches[f"{name}_launches"] = gpu.launches.value
    about = {"case": "ResNet-50, replayed", "algorithm": ""}
    return about | launches | compare(*calls, rounds, max(1, repeats // 10))


def main() -> None:
    parser = idle_gpu.parser(__doc__)
    parser.add_argument("--require-driver", action="store_true", help="time compiled engines too")
    options = parser.parse_args()
    libraries.install(options.require_driver)
    gpu, counts = idle_gpu.install(), (options.rounds, options.repeats)
    import convtune as ct

    ct.configure(cache_dir="off", on_miss="heuristic")
    (plain, _), rows = call_of(_PLAIN), []
    for case in _CASES + _COMPILED_CASES * options.require_driver:
        call, name = call_of(case)
        about = {"case": case.title, "algorithm": name.partition("_k")[0]}
        rows.append(about | compare(call, plain, *counts))
    rows.append(model_row(gpu, *counts))
    print(f"{'medians of the rounds':52}     us   plain  ratio  worst")
    line = "{case:31}{algorithm:21}{us:7.1f}{plain_us:8.1f}{ratio:7.2f}{worst:7.2f}"
    idle_gpu.report(rows, line, options.output)


if __name__ == "__main__":
    main()
    idle_gpu.leave(0)
