"""From a problem to cuDNN's candidates for it, and from a candidate's name to its plan.

Nothing here needs a device, so ``convtune plan`` and the back end share all of it.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from convtune.backends import watch
from convtune.backends.cuda.cudnn import errata
from convtune.backends.cuda.cudnn.constants import Heuristic
from convtune.backends.cuda.cudnn.engines import (
    Config,
    ExecutionPlan,
    Graph,
    Target,
    engine_notes,
    is_compiled,
    knob_ranges,
)
from convtune.backends.cuda.cudnn.forms import Form, channel_multiples
from convtune.errors import UnsupportedError
from convtune.problem import Problem

# Within the limit, a smaller workspace than this is not worth more launches.
_WORTH_SPLITTING = 2**20
_USUAL_PARTS = (2, 8)
_MOST_PARTS = 256
# Of one family. Only an exhaustive search would time more, and each runs a compiler.
_MOST_COMPILED = 3


class Built(NamedTuple):
    form: Form
    config: Config
    plan: ExecutionPlan
    notes: tuple[str, ...]
    workspace: int
    compiled: bool  # building it ran a compiler

    @property
    def name(self) -> str:
        return self.form.prefix + self.config.name

    @property
    def family(self) -> str:
        return _family(self.form, self.config)


def _family(form: Form, config: Config) -> str:
    split = "split:" * (form.parts > 1)
    return f"{form._replace(parts=1).prefix}{split}eng{config.engine}"


def typical_scalars(problem: Problem) -> tuple[float, float]:
    """Return an alpha and a beta to plan with before a call has given its own."""
    return 0.5 if problem.epilogue.alpha else 1.0, 0.5 if problem.epilogue.beta else 0.0


class Planner:
    def __init__(self, target: Target, platform: errata.Platform) -> None:
        self.target = target
        self.platform = platform

    def candidates(
        self, problem: Problem, every_engine: bool = False, limit: int | None = None
    ) -> Iterator[Built]:
        """Yield all that builds and passes the filters, also what is beyond ``limit``.

        First come the heuristic's and the fallbacks, then padded channels, then split batches.
        """
        unequal = any(before != after for before, after in problem.padding)
        forms = [Form(), Form(padded=True)][: 1 + unequal]
        firsts: dict[str, Built] = {}
        for built in self._in_order(problem, forms, every_engine):
            firsts.setdefault(built.family, built)
            yield built
        if not firsts and not unequal and any(map(any, problem.padding)):
            forms = [Form(padded=True)]
            for built in self._in_order(problem, forms, every_engine):
                firsts.setdefault(built.family, built)
                yield built
        wider = [f._replace(channels=n) for n in channel_multiples(problem) for f in forms]
        yield from (
            built
            for built in self._in_order(problem, wider, every_engine)
            if "tensor_core" in built.notes
        )
        for built in firsts.values():
            yield from self._splits(problem, built, built.workspace if limit is None else limit)

    def neighbours(self, problem: Problem, name: str) -> Iterator[Built]:
        """Yield what builds and passes the filters with one knob of a candidate changed."""
        form, rest = Form.parse(name)
        config, graph = Config.parse(rest), self._graph(problem, form, *typical_scalars(problem))
        for other in config.neighbours(knob_ranges(graph.engine(config.engine))):
            with suppress(UnsupportedError):
                yield self._plan(problem, form, graph, other)

    def _splits(self, problem: Problem, whole: Built, limit: int) -> Iterator[Built]:
        """Yield a plan on a few parts of the batch, and on the fewest that fit in the limit."""
        if whole.workspace < _WORTH_SPLITTING and whole.workspace <= limit:
            return
        divisors = [n for n in range(2, _MOST_PARTS + 1) if problem.x[0] % n == 0]
        usual = {next((n for n in divisors if n >= least), 0) for least in _USUAL_PARTS}
        least = whole.workspace
        for parts in divisors:
            if parts in usual or least > limit:
                with suppress(UnsupportedError):
                    form = whole.form._replace(parts=parts)
                    graph = self._graph(problem, form, *typical_scalars(problem))
                    built = self._plan(problem, form, graph, whole.config)
                    shrinks = parts in usual and built.workspace <= 0.75 * least
                    if shrinks or built.workspace <= limit < least:
                        least = built.workspace
                        yield built

    def _in_order(self, problem: Problem, plain: list[Form], every_engine: bool) -> Iterator[Built]:
        graphs: dict[Form, Graph] = {}
        for form in plain:
            for variant in (form._replace(fused=True), form):
                with suppress(UnsupportedError):
                    graphs[variant] = self._graph(problem, variant, *typical_scalars(problem))
        # Fused forms lead only with ReLU or no activation: the others run on a generic engine.
        if problem.epilogue.activation not in (None, "relu"):
            graphs = dict(sorted(graphs.items(), key=lambda item: item[0].fused))
        seen, compiled = set(), Counter[str]()
        modes = [Heuristic.A, Heuristic.FALLBACK] + [None] * every_engine
        for mode, (form, graph) in itertools.product(modes, graphs.items()):
            for config in graph.every_engine() if mode is None else graph.suggested(mode):
                enough = compiled[_family(form, config)] >= _MOST_COMPILED and not every_engine
                if (form, config) not in seen and not enough:
                    seen.add((form, config))
                    with suppress(UnsupportedError):
                        built = self._plan(problem, form, graph, config)
                        compiled[built.family] += built.compiled
                        yield built

    def build(self, problem: Problem, name: str, alpha: float, beta: float) -> Built:
        form, rest = Form.parse(name)
        config = Config.parse(rest)
        return self._plan(problem, form, self._graph(problem, form, alpha, beta), config)

    def _graph(self, problem: Problem, form: Form, alpha: float, beta: float) -> Graph:
        if reason := form.objection(problem):
            raise UnsupportedError(reason)
        return Graph(self.target, form.given(problem), alpha, beta if form.fused else 0.0)

    def _plan(self, problem: Problem, form: Form, graph: Graph, config: Config) -> Built:
        given = form.given(problem)
        if reason := errata.known_fault(self.platform, given, config.engine):
            raise UnsupportedError(reason)
        step = watch.Step(form.prefix + config.name, _family(form, config), runs=False)
        with watch.attempting(step):
            engine = graph.engine(config.engine)
            notes = engine_notes(engine) + errata.missing_notes(self.platform, given, config.engine)
            if reason := errata.forbidden_note(problem, notes):
                raise UnsupportedError(reason)
            plan = ExecutionPlan(graph, engine, config)
        workspace = form.reserved(problem) + plan.workspace
        return Built(form, config, plan, notes, workspace, is_compiled(engine))
