"""The targets for an H100, against ``cudnn.benchmark=True``: ``python -m bench.targets``.

It covers the shipped networks and any further workloads, in bfloat16 NHWC and float32 NCHW. The
problems come in a shuffled order, the same each time, so a run cut short is still a fair sample.
"""

import argparse
import random
import sys
import time
from pathlib import Path
from typing import Any

from bench.convolution import any_wrong, common_parser, compare, prepare, print_row, pytorch_takes
from bench.harness import Results, geometric_mean_ratio, pick_device
from convtune import workloads
from convtune.problem import FORWARD, PASSES, Epilogue, Problem
from convtune.units import format_size

_CONFIGS = sorted((Path(__file__).parent.parent / "configs").glob("*.toml"))
_FORMATS = (("bfloat16", "NHWC"), ("float32", "NCHW"))
_BIAS_RELU = Epilogue(bias=True, activation="relu")
_SMALL_SAVING = 2**20

Row = dict[str, Any]


def problems(sources: list[Path], tf32: bool) -> list[tuple[str, Problem]]:
    """Return each layer's three bare passes, and its forward pass with bias and ReLU."""
    names: dict[Problem, str] = {}
    for dtype, layout in _FORMATS:
        for job in workloads.load(
            sources, {"dtype": dtype, "layout": layout, "passes": list(PASSES)}
        ):
            bare = job.problem.bare._replace(tf32=tf32).canonical()
            if pytorch_takes(bare):
                names.setdefault(bare, job.name)
                if bare.pass_ == FORWARD:
                    names.setdefault(bare._replace(epilogue=_BIAS_RELU), job.name)
    listed = [(name, problem) for problem, name in names.items()]
    random.Random(0).shuffle(listed)
    return listed


def _speed(title: str, rows: list[Row], side: str, target: float) -> str:
    ratio = geometric_mean_ratio(rows, "pytorch", side)
    verdict = "met" if ratio >= target else "MISSED"
    return f"{title}: {ratio:.2f} times as fast over {len(rows)} (target {target}: {verdict})"


def _workspace(rows: list[Row], side: str) -> int:
    return sum(row["workspace"][side] for row in rows)


def _cost_of_the_rule(rows: list[Row]) -> list[str]:
    traded = [row for row in rows if row["algorithm"] != row["fastest_algorithm"]]
    savings = [row["workspace"]["fastest"] - row["workspace"]["convtune"] for row in traded]
    small = sum(saving < _SMALL_SAVING for saving in savings)
    cost = geometric_mean_ratio(rows, "convtune", "fastest") - 1
    return [
        f"the 10% rule: {cost:+.1%} in time, for {format_size(sum(savings))} less in all",
        f"it gives up time in {len(traded)} of {len(rows)}, and in {small} for under 1 MiB",
    ]


def summary(rows: list[Row]) -> list[str]:
    bare, fused = ([row for row in rows if row["fused"] == wanted] for wanted in (False, True))
    lines = []
    if bare:
        lines += [
            _speed("tolerance=0", bare, "fastest", 1.1),
            _speed("default", bare, "convtune", 1.0),
        ]
        if "pytorch" in bare[0]["workspace"]:
            ours, theirs = _workspace(bare, "convtune"), _workspace(bare, "pytorch")
            verdict = "met" if 2 * ours <= theirs else "MISSED"
            sizes = f"{format_size(ours)} against {format_size(theirs)}"
            lines.append(f"workspace by default: {sizes} in all (target half: {verdict})")
        lines += _cost_of_the_rule(bare)
    if fused:
        lines.append(_speed("conv + bias + ReLU", fused, "convtune", 1.3))
    return lines


def parse_arguments() -> argparse.Namespace:
    parser = common_parser(__doc__, rounds=5)
    parser.add_argument("workloads", nargs="*", type=Path, help="more, such as DeepBench's CSV")
    parser.add_argument("--only", action="store_true", help="leave the shipped networks out")
    parser.set_defaults(tolerance=None)
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    device, deadline = pick_device(options.device), time.monotonic() + options.seconds
    peers = prepare(options, device)
    peers = {"pytorch": peers["benchmark_on"]} if peers else {}
    results = Results(options.output, device, vars(options))
    sources = options.workloads + ([] if options.only else _CONFIGS)
    todo, rows = problems(sources, options.allow_tf32 and bool(peers)), results.rows
    for name, problem in todo:
        if time.monotonic() >= deadline:
            break
        about = {"layer": name, "dtype": problem.dtype, "fused": problem.epilogue == _BIAS_RELU}
        results.add(about | compare(problem, device, peers, options.rounds))
        print_row(name, problem, rows[-1])
    print(f"\n{len(rows)} of {len(todo)} problems on {results.about['environment']}")
    groups = {f"{d} {layout}": [row for row in rows if row["dtype"] == d] for d, layout in _FORMATS}
    for title, group in (groups | {"both": rows}).items():
        print(f"{title}:", *summary(group), sep="\n  ")
    return int(any_wrong(rows))


if __name__ == "__main__":
    sys.exit(main())
