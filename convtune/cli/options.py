"""The options that name a workload and a device."""

import re
from pathlib import Path
from typing import Annotated

import typer

from convtune import backends, config, installation, workloads
from convtune.backends.base import Backend
from convtune.cli.output import complain
from convtune.errors import ArgumentError, DeviceError

_MOST_BATCHES = 4096

Workloads = Annotated[
    list[Path], typer.Argument(metavar="WORKLOAD...", help="Workload files.", show_default=False)
]
Device = Annotated[str, typer.Option(help="auto, cpu or cuda:N.")]
Batch = Annotated[str | None, typer.Option(help="Batch sizes, such as 1,8 or 1-64.")]
Dtype = Annotated[str | None, typer.Option(help="float16, bfloat16, float32, float64, or several.")]
Layout = Annotated[str | None, typer.Option(help="NCHW, NHWC, or both.")]
Passes = Annotated[
    str | None, typer.Option(help="forward, backward_data, backward_filter, or several.")
]


def load_jobs(
    paths: list[Path], batch: str | None, dtype: str | None, layout: str | None, passes: str | None
) -> list[workloads.Job]:
    overrides = {
        "batch": None if batch is None else _batches(batch),
        "dtype": _words(dtype),
        "layout": _words(layout and layout.upper()),
        "passes": _words(passes and passes.replace("-", "_")),
        "allow_tf32": config.current().allow_tf32,
    }
    return workloads.load(paths, overrides)


def _words(text: str | None) -> list[str] | None:
    return None if text is None else [word.strip() for word in text.split(",")]


def _batches(text: str) -> list[int]:
    sizes: list[int] = []
    for word in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,18})\s*(?:-\s*(\d{1,18})\s*)?", word, re.ASCII)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span or len(sizes) + len(span) > _MOST_BATCHES:
            raise ArgumentError(
                f"--batch is {text!r}; expected sizes such as 1,8 or 1-64, {_MOST_BATCHES} at most"
            )
        sizes += span
    return sizes


def pick_device(device: str) -> Backend:
    """``auto`` is the first GPU, or else the CPU, with a warning if a GPU was to be expected."""
    if device != "auto":
        return backends.by_name(device)
    try:
        return backends.by_name("cuda:0")
    except DeviceError as error:
        if installation.cuda_packages():
            complain("warning", f"using the CPU, although CUDA packages are installed: {error}")
        return backends.host()
