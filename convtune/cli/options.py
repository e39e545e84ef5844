"""The options that name a workload and a device."""

from typing import Annotated

import typer

from convtune import config, workloads
from convtune.errors import ArgumentError
from convtune.warming.scheduling import shard_of

_WORKLOAD_HELP = "TOML, YAML, JSON, CSV, TSV, ONNX or recorded files, or networks such as resnet50."

Workloads = Annotated[
    list[str], typer.Argument(metavar="WORKLOAD", help=_WORKLOAD_HELP, show_default=False)
]
OptionalWorkloads = Annotated[
    list[str] | None,
    typer.Argument(metavar="WORKLOAD", help=_WORKLOAD_HELP, show_default=False),
]
Device = Annotated[
    str, typer.Option(metavar="NAME", help="auto, cpu, cuda:N, or all: a process for each GPU.")
]
Batch = Annotated[str | None, typer.Option(metavar="SIZES", help="Such as 1,8 or 1-64.")]
Dtype = Annotated[
    str | None,
    typer.Option(
        metavar="NAMES", help="float16, bfloat16, float32, float64, complex64 or complex128."
    ),
]
Layout = Annotated[str | None, typer.Option(metavar="NAMES", help="NCHW, NHWC or NCHW,NHWC.")]
Passes = Annotated[
    str | None, typer.Option(metavar="NAMES", help="forward, backward_data or backward_filter.")
]
Dim = Annotated[
    list[str] | None, typer.Option(metavar="NAME=VALUES", help="A symbolic size of an ONNX model.")
]
Shard = Annotated[str | None, typer.Option(metavar="I/N", help="Only part I of N, counted from 0.")]


def load_workload(
    sources: list[str], dim: list[str] | None, shard: str | None = None, **overrides: str | None
) -> workloads.Workload:
    dims: dict[str, str] = {}
    for given in dim or []:
        name, _, values = given.rpartition("=")
        if not name or name in dims:
            raise ArgumentError(f"--dim is {given!r}; expected NAME=VALUES, once for each name")
        dims[name] = values
    tf32 = {"allow_tf32": config.current().allow_tf32}
    return shard_of(workloads.load(sources, {**overrides, **tf32}, dims), shard)
