"""The options that say what a command works on: workloads, devices and stored entries."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from convtune import backends, config, workloads
from convtune.cache import exchange, tiers
from convtune.cache.entry import Entry
from convtune.cache.fit import resembles
from convtune.core.dtypes import DTYPES, EIGHT_BITS
from convtune.errors import ArgumentError
from convtune.warming.scheduling import shard_of
from convtune.workloads.layer import CHECKS

_WORKLOAD = "TOML, YAML, JSON, CSV, ONNX or recorded files, bundles, or networks such as resnet50."
_DEVICE = "auto (the first GPU, else the CPU), cpu, cuda:N, or all (one process for each GPU)."
_BATCH = "Batch sizes, such as 1,8 or 1-64, in place of the workload's."
_DTYPE = f"One or more of {', '.join([*DTYPES, *EIGHT_BITS])}."
_PASSES = "One or more of forward, backward_data, backward_filter."
_DIM = (
    "Values for a symbolic size of an ONNX model, such as height=224,256. "
    "A size that depends on data is named TENSOR.AXIS."
)
_SHARD = "Split the workload into N parts, and take part I, counted from 0."

Workloads = Annotated[list[str], typer.Argument(metavar="WORKLOAD", help=_WORKLOAD)]
OptionalWorkloads = Annotated[list[str] | None, typer.Argument(metavar="WORKLOAD", help=_WORKLOAD)]
DeviceName = Annotated[str, typer.Option(metavar="NAME", help=_DEVICE)]
Shard = Annotated[str | None, typer.Option(metavar="I/N", help=_SHARD)]

# A command with the parameter ``overrides`` gets these options, and receives their values there.
OVERRIDES = {
    "batch": Annotated[str | None, typer.Option(metavar="SIZES", help=_BATCH)],
    "dtype": Annotated[str | None, typer.Option(metavar="NAMES", help=_DTYPE)],
    "layout": Annotated[str | None, typer.Option(metavar="NAMES", help="NCHW, NHWC or NCHW,NHWC.")],
    "passes": Annotated[str | None, typer.Option(metavar="NAMES", help=_PASSES)],
    "dim": Annotated[list[str] | None, typer.Option(metavar="NAME=VALUES", help=_DIM)],
}
Overrides = Mapping[str, Any]
NO_OVERRIDES: Overrides = dict.fromkeys(OVERRIDES)
_PASS_FILTER = "Only these passes: forward, backward_data, backward_filter."
_DEVICE_FILTER = "Only this device: cpu, cuda, this machine's cuda:N, or a model such as H100."
_FROM = "Read only this bundle or folder, and not the local cache or the shared sources."

PassFilter = Annotated[
    str | None, typer.Option("--pass", "--passes", metavar="PASS", help=_PASS_FILTER)
]
DeviceFilter = Annotated[str | None, typer.Option(metavar="NAME", help=_DEVICE_FILTER)]
From = Annotated[str | None, typer.Option("--from", metavar="BUNDLE", help=_FROM)]


def load_workload(
    sources: list[str], overrides: Overrides, shard: str | None = None
) -> workloads.Workload:
    dims: dict[str, str] = {}
    for given in overrides["dim"] or []:
        name, _, values = given.rpartition("=")
        if not name or name in dims:
            raise ArgumentError(f"--dim is {given!r}; expected NAME=VALUES, once for each name")
        dims[name] = values
    fields = {name: value for name, value in overrides.items() if name != "dim"}
    fields["allow_tf32"] = config.current().allow_tf32
    return shard_of(workloads.load(sources, fields, dims), shard)


def optional_workload(sources: list[str] | None, overrides: Overrides) -> workloads.Workload | None:
    """Load the workload of a command that can also do without one."""
    if sources:
        return load_workload(sources, overrides)
    if given := [name for name, value in overrides.items() if value]:
        raise ArgumentError(f"--{given[0]} needs a workload to apply to")
    return None


def selected(bundle: str | None, passes: str | None, device: str | None) -> list[Entry]:
    """Return the entries of a bundle, or else of every layer, for these passes and this device."""
    wanted = None if passes is None else CHECKS["passes"](passes, "--pass")
    entries = tiers.entries(config.current()) if bundle is None else exchange.read(bundle)
    found = [entry for entry in entries if wanted is None or entry.pass_ in wanted]
    if device is not None and device.startswith("cuda:"):
        environment = backends.by_name(device).environment
        return [entry for entry in found if dict(entry.environment) == environment]
    return [entry for entry in found if device is None or resembles(entry.environment, device)]
