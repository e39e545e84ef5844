"""From a problem to cuDNN's candidates for it, and from a candidate's name to its plan.

Nothing here needs a device, so ``convtune plan`` and the back end share all of it.
"""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from math import prod
from typing import NamedTuple

from convtune.backends.cuda.cudnn import errata
from convtune.backends.cuda.cudnn.constants import Heuristic
from convtune.backends.cuda.cudnn.engines import Config, ExecutionPlan, Graph, Target, engine_notes
from convtune.backends.cuda.cudnn.graph import has_pointwise_nodes
from convtune.dtypes import ITEMSIZE
from convtune.errors import UnsupportedError
from convtune.problem import BACKWARD_DATA, FORWARD, Epilogue, Problem

# What follows the padded tensor in a workspace is aligned as a fresh allocation would be.
_ALLOCATION_ALIGNMENT = 512


class Form(NamedTuple):
    """How much of the problem cuDNN is given."""

    fused: bool = False  # the whole epilogue; else only alpha, and a kernel of ours does the rest
    padded: bool = False  # a tensor padded by hand, which lies in the workspace

    @property
    def prefix(self) -> str:
        return "fused:" * self.fused + "padded:" * self.padded

    def given(self, problem: Problem) -> Problem:
        """Return the problem that cuDNN sees."""
        if not self.fused:
            problem = problem._replace(epilogue=Epilogue(alpha=problem.epilogue.alpha))
        if not self.padded:
            return problem
        axes = zip(problem.x[2:], problem.padding, strict=True)
        x = (*problem.x[:2], *(size + sum(pair) for size, pair in axes))
        return problem._replace(x=x, padding=((0, 0),) * len(problem.padding))

    def reserved(self, problem: Problem) -> int:
        """Return the bytes at the workspace's start that are ours, not cuDNN's."""
        if not self.padded:
            return 0
        size = prod(self.given(problem).x) * ITEMSIZE[problem.dtype]
        return -(-size // _ALLOCATION_ALIGNMENT) * _ALLOCATION_ALIGNMENT

    def exists_for(self, problem: Problem) -> bool:
        if not self.fused:
            return True
        if problem.pass_ == BACKWARD_DATA and self.padded:
            return False  # beta would scale the padded copy
        if has_pointwise_nodes(problem):
            return problem.pass_ == FORWARD
        return problem.epilogue.beta


class Built(NamedTuple):
    form: Form
    config: Config
    plan: ExecutionPlan
    notes: tuple[str, ...]
    workspace: int

    @property
    def name(self) -> str:
        return self.form.prefix + self.config.name


def typical_scalars(problem: Problem) -> tuple[float, float]:
    """Return an alpha and a beta to plan with before a call has given its own."""
    return 0.5 if problem.epilogue.alpha else 1.0, 0.5 if problem.epilogue.beta else 0.0


class Planner:
    def __init__(self, target: Target, platform: errata.Platform) -> None:
        self.target = target
        self.platform = platform

    def candidates(self, problem: Problem, every_engine: bool = False) -> Iterator[Built]:
        """Yield all that builds and passes the filters: the heuristic's, then the fallbacks."""
        unequal = any(before != after for before, after in problem.padding)
        found = False
        for built in self._in_order(
            problem, [Form(), Form(padded=True)][: 1 + unequal], every_engine
        ):
            found = True
            yield built
        if not found and not unequal and any(map(any, problem.padding)):
            yield from self._in_order(problem, [Form(padded=True)], every_engine)

    def _in_order(self, problem: Problem, plain: list[Form], every_engine: bool) -> Iterator[Built]:
        graphs: dict[Form, Graph] = {}
        for form in plain:
            for variant in (form._replace(fused=True), form):
                with suppress(UnsupportedError):
                    graphs[variant] = self._graph(problem, variant, *typical_scalars(problem))
        # Fused forms lead only with ReLU or no activation: the others run on a generic engine.
        if problem.epilogue.activation not in (None, "relu"):
            graphs = dict(sorted(graphs.items(), key=lambda item: item[0].fused))
        seen = set()
        modes = [Heuristic.A, Heuristic.FALLBACK] + [None] * every_engine
        for mode, (form, graph) in itertools.product(modes, graphs.items()):
            for config in graph.every_engine() if mode is None else graph.suggested(mode):
                if (form, config) not in seen:
                    seen.add((form, config))
                    with suppress(UnsupportedError):
                        yield self._plan(problem, form, graph, config)

    def build(self, problem: Problem, name: str, alpha: float, beta: float) -> Built:
        rest = name.removeprefix("fused:")
        form = Form(fused=rest != name, padded=rest.startswith("padded:"))
        config = Config.parse(rest.removeprefix("padded:"))
        return self._plan(problem, form, self._graph(problem, form, alpha, beta), config)

    def _graph(self, problem: Problem, form: Form, alpha: float, beta: float) -> Graph:
        if not form.exists_for(problem):
            raise UnsupportedError("cuDNN has nothing to fuse in this problem")
        return Graph(self.target, form.given(problem), alpha, beta if form.fused else 0.0)

    def _plan(self, problem: Problem, form: Form, graph: Graph, config: Config) -> Built:
        given = form.given(problem)
        if reason := errata.known_fault(self.platform, given, config.engine):
            raise UnsupportedError(reason)
        engine = graph.engine(config.engine)
        notes = engine_notes(engine) + errata.missing_notes(self.platform, given, config.engine)
        if reason := errata.forbidden_note(problem, notes):
            raise UnsupportedError(reason)
        plan = ExecutionPlan(graph, engine, config)
        return Built(form, config, plan, notes, form.reserved(problem) + plan.workspace)
