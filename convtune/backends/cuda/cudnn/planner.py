"""Lists cuDNN's offers for a problem, and makes the plan of an offer.

Listing makes no plan and compiles nothing, so a search can shortlist the offers before it builds
them. Nothing here needs a device, so ``convtune plan`` and the back end share this code.
"""

import functools
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from itertools import takewhile

from convtune.backends import watch
from convtune.backends.cuda.cudnn import breadth, errata, zero_points
from convtune.backends.cuda.cudnn.constants import Heuristic, Status
from convtune.backends.cuda.cudnn.engines import Config, Graph, Target
from convtune.backends.cuda.cudnn.execution import ExecutionPlan
from convtune.backends.cuda.cudnn.forms import Form, channel_multiples
from convtune.backends.cuda.cudnn.graph import has_pointwise_nodes, needs_runtime_fusion
from convtune.backends.cuda.cudnn.offer import Offer
from convtune.core.problem import NCHW, Problem
from convtune.errors import UnsupportedError

# A workspace below this size is split only if it exceeds the limit, as splitting adds launches.
_WORTH_SPLITTING = 2**20
# The host's time for a split that no limit asks for, and for one copy, in launches of cuDNN.
_MOST_LAUNCHES, _LAUNCHES_A_COPY = 8, 1.5
_MOST_PARTS = 256
_GRAPHS_KEPT = 16  # enough for the forms that are listed together


class Planner:
    """Plans for one target. Like a handle, a planner serves one thread at a time."""

    def __init__(self, target: Target, platform: errata.Platform) -> None:
        self.target, self.platform = target, platform
        self._graph = functools.lru_cache(_GRAPHS_KEPT)(self._new_graph)

    def offers(
        self, problem: Problem, every_engine: bool = False, limit: int | None = None
    ) -> Iterator[Offer]:
        """Yield every offer that the errata allow, the most promising first.

        The order is: the heuristic's and the fallback offers, offers with more channels, and
        offers with a split batch. Offers whose workspace exceeds ``limit`` are included.
        """
        unequal = any(before != after for before, after in problem.padding)
        forms = [Form(), Form(padded=True)][: 1 + unequal]
        plain = self._in_order(problem, forms, every_engine)
        if not plain and not unequal and any(map(any, problem.padding)):
            forms = [Form(padded=True)]
            plain = self._in_order(problem, forms, every_engine)
        plain = self._with_filter_last(problem, forms, plain, every_engine)
        yield from plain
        wider = [f._replace(channels=n) for n in channel_multiples(problem) for f in forms]
        for group in (wider, [Form(s2d=True)]):
            yield from (o for o in self._in_order(problem, group, every_engine) if o.tensor_cores)
        firsts: dict[str, Offer] = {}
        for offer in plain:
            if firsts.setdefault(offer.family, offer) is offer:
                splits = self._splits(problem, offer, offer.workspace if limit is None else limit)
                is_hopeless = plain[0].tensor_cores and not offer.tensor_cores
                yield from (o._replace(quota=min(o.quota, 1)) if is_hopeless else o for o in splits)

    def named(self, problem: Problem, name: str) -> Offer:
        """Return the offer with this name, or raise ``UnsupportedError``."""
        form, rest = Form.parse(name)
        return self._offer(problem, form, Config.parse(rest))

    def neighbours(self, problem: Problem, offer: Offer) -> Iterator[Offer]:
        """Yield the valid offers that differ from ``offer`` in one knob."""
        ranges = self._graph(problem, offer.form).knob_ranges(offer.config.engine)
        return self._accepted(problem, offer.form, offer.config.neighbours(ranges))

    def plan(self, problem: Problem, offer: Offer, *scalars: float) -> ExecutionPlan:
        """Make an offer's plan for an alpha and a beta, by default typical values."""
        graph, recipe = self._graph(problem, offer.form), offer.form.recipe(problem, *scalars)
        with _building(offer.form, offer.config):
            graph = graph if recipe == graph.recipe else Graph(self.target, recipe)
            return ExecutionPlan.made(graph, offer.config)

    def builds(self, problem: Problem, offer: Offer) -> bool:
        with suppress(UnsupportedError):
            return self.plan(problem, offer) is not None
        return False

    def withheld(self, problem: Problem) -> list[str]:
        """Return the families that cuDNN omits because NVIDIA's driver library is absent."""
        fused = Form(fused=True, runtime=not needs_runtime_fusion(problem))
        forms = dict.fromkeys([Form(), Form(fused=True), fused, fused._replace(nhwc=True)])
        padded = zero_points.has_corrections(problem) and any(map(any, problem.padding))
        return [
            form.family(engine)
            for form, graph in self._graphs(problem, (f._replace(padded=padded) for f in forms))
            for engine, _ in graph.every_engine()
            if _needs_driver(graph, engine) and not self._objection(problem, form, engine)
        ]

    def _in_order(self, problem: Problem, forms: list[Form], every_engine: bool) -> list[Offer]:
        """Rank the offers: fast fused engines, bare engines, other fused engines, fallbacks."""
        bare = self._suggested(problem, forms, Heuristic.A)
        fused_forms = self._fused_forms(problem, forms)
        fused = self._suggested(problem, fused_forms, Heuristic.A)
        fallbacks = self._suggested(problem, forms + fused_forms, Heuristic.FALLBACK)
        fast = _fast_fused(problem, fused, bare, fallbacks, self.platform.capability)
        offers = self._with_quotas(problem, [*bare, *fused])
        offers.sort(key=lambda offer: offer.name not in fast)
        offers += self._own_fusions(problem, fused_forms, fallbacks)
        # Fallbacks are rarely fast, so compile them only if the heuristic has suggested nothing.
        offers += [o._replace(quota=0) if o.compiled and (bare or fused) else o for o in fallbacks]
        if every_engine:
            for form, graph in self._graphs(problem, forms + fused_forms):
                offers += self._accepted(problem, form, graph.every_engine())
        distinct: dict[str, Offer] = {}
        for offer in offers:
            standby = offer.form.runtime and any("runtime:" not in name for name in fast)
            distinct.setdefault(offer.name, offer._replace(standby=standby))
        if problem.result:  # unfused, an engine writes wide sums, and most lack tensor cores
            return sorted(distinct.values(), key=lambda offer: not offer.form.fused)
        # An engine that stands by is never the heuristic's choice.
        return sorted(distinct.values(), key=lambda offer: offer.standby)

    def _with_quotas(self, problem: Problem, suggested: list[Offer]) -> list[Offer]:
        offers: list[Offer] = []
        for form in dict.fromkeys(offer.form for offer in suggested):
            listed = [offer for offer in suggested if offer.form == form]
            if self._graph(problem, form).recipe.runtime_fusion:
                offers += breadth.of_runtime_fusion(listed)
            else:
                offers += breadth.of_precompiled_graph(listed, suggested[0].tensor_cores)
        return offers

    def _own_fusions(
        self, problem: Problem, forms: list[Form], fallbacks: list[Offer]
    ) -> Iterator[Offer]:
        """Yield the fusion engines for this card's own architecture, suggested or not."""
        for form, graph in self._graphs(problem, forms):
            if graph.recipe.runtime_fusion:
                listed = [offer for offer in fallbacks if offer.form == form]
                known = {offer.config.engine for offer in listed}
                known.update(config.engine for config, _ in graph.suggested(Heuristic.A))
                others = (config for config in graph.every_engine() if config.engine not in known)
                for offer in [*listed, *self._accepted(problem, form, others)]:
                    is_old = breadth.is_for_older_cards(
                        offer.config.engine, self.platform.capability
                    )
                    if offer.tensor_cores and not is_old:
                        yield offer

    def _with_filter_last(
        self, problem: Problem, forms: list[Form], plain: list[Offer], every_engine: bool
    ) -> list[Offer]:
        """Put first the tensor-core offers that need not reorder a frozen filter at each call."""
        held = self._in_order(problem, [form._replace(wlast=True) for form in forms], every_engine)
        held = [offer for offer in held if offer.tensor_cores]
        if not held:
            return plain
        return held + [o._replace(quota=min(o.quota, 1)) if o.tensor_cores else o for o in plain]

    def _fused_forms(self, problem: Problem, forms: list[Form]) -> list[Form]:
        """Return the forms in which cuDNN might apply the whole epilogue."""
        listed = runtime = [form._replace(fused=True) for form in forms]
        if not needs_runtime_fusion(problem):
            runtime = [form._replace(runtime=True) for form in listed]
            listed = listed + runtime
        if problem.order == NCHW and not self._suggested(problem, runtime, Heuristic.A):
            return listed + [form._replace(nhwc=True) for form in runtime]
        return listed

    def _suggested(self, problem: Problem, forms: list[Form], mode: Heuristic) -> list[Offer]:
        offers = []
        for form, graph in self._graphs(problem, forms):
            reserved = form.reserved(problem)
            objection = functools.cache(functools.partial(self._objection, problem, form))
            for config, workspace in graph.suggested(mode):
                with suppress(UnsupportedError), _building(form, config):
                    if not objection(config.engine):
                        notes, compiled = self._engine(graph, config.engine)
                        offers.append(Offer(form, config, notes, reserved + workspace, compiled))
        return offers

    def _splits(self, problem: Problem, whole: Offer, limit: int) -> Iterator[Offer]:
        """Yield offers like ``whole`` that run the batch in parts, and so need less workspace.

        They have the fewest parts, the most that take few launches, and the fewest that fit
        within ``limit``.
        """
        if whole.workspace < _WORTH_SPLITTING and whole.workspace <= limit:
            return
        divisors = [n for n in range(2, _MOST_PARTS + 1) if problem.x[0] % n == 0]
        copies = sum(map(bool, whole.form._replace(parts=2).staged(problem)))  # of each part
        cheap = [n for n in divisors if n * (1 + _LAUNCHES_A_COPY * copies) <= _MOST_LAUNCHES]
        usual = cheap[:1] + cheap[-1:]
        least = whole.workspace
        # A split is at best as fast as the whole, and a compiled one needs its own kernel.
        promising = whole.quota == breadth.WHOLE and not whole.compiled
        quota = whole.quota if promising or whole.workspace > limit else 0
        for parts in divisors:
            if parts in usual or least > limit:
                form = whole.form._replace(parts=parts)
                for split in self._accepted(problem, form, [whole.config]):
                    shrinks = parts in usual and split.workspace <= 0.75 * least
                    if shrinks or split.workspace <= limit < least:
                        least = split.workspace
                        yield split._replace(quota=quota, standby=whole.standby)

    def _accepted(self, problem: Problem, form: Form, configs: Iterable[Config]) -> Iterator[Offer]:
        for config in configs:
            try:
                yield self._offer(problem, form, config)
            except UnsupportedError:
                continue

    def _offer(self, problem: Problem, form: Form, config: Config) -> Offer:
        graph = self._graph(problem, form)
        with _building(form, config):
            if reason := self._objection(problem, form, config.engine):
                raise UnsupportedError(reason)
            workspace = form.reserved(problem) + graph.workspace(config)
        notes, compiled = self._engine(graph, config.engine)
        return Offer(form, config, notes, workspace, compiled)

    def _objection(self, problem: Problem, form: Form, engine: int) -> str | None:
        """Return why an engine must not run the problem in this form, or None."""
        graph = self._graph(problem, form)
        given = graph.recipe.problem
        if reason := errata.known_fault(self.platform, given, engine):
            return reason
        try:
            notes, compiled = self._engine(graph, engine)
        except UnsupportedError as error:
            return str(error)
        return errata.misaligned(given, compiled) or errata.forbidden_note(problem, notes)

    def _engine(self, graph: Graph, index: int) -> tuple[tuple[str, ...], bool]:
        notes, compiled = graph.engine(index)
        return notes + errata.missing_notes(self.platform, graph.recipe.problem, index), compiled

    def _graphs(self, problem: Problem, forms: Iterable[Form]) -> Iterator[tuple[Form, Graph]]:
        for form in forms:
            try:
                yield form, self._graph(problem, form)
            except UnsupportedError:
                continue

    def _new_graph(self, problem: Problem, form: Form) -> Graph:
        if reason := form.objection(problem):
            raise UnsupportedError(reason)
        return Graph(self.target, form.recipe(problem))


def _needs_driver(graph: Graph, engine: int) -> bool:
    try:
        graph.configured(Config(engine))
    except UnsupportedError as error:
        status = getattr(error.__cause__, "status", None)
        return status == Status.NOT_SUPPORTED_RUNTIME_PREREQUISITE_MISSING
    return False


def _building(form: Form, config: Config) -> AbstractContextManager[None]:
    activity = watch.Activity(form.prefix + config.name, form.family(config.engine), runs=False)
    return watch.attempting(activity)


def _fast_fused(
    problem: Problem, fused: list[Offer], bare: list[Offer], fallbacks: list[Offer], capability: int
) -> set[str]:
    """Name the fused offers that are likely to beat a bare engine with a separate epilogue."""
    if not (has_pointwise_nodes(problem) or problem.result):  # bare engines take beta as well
        return {offer.name for offer in fused}
    if problem.groups > 1 and problem.w[1] == 1:  # no fused engine is made for depthwise layers
        return set()
    generic = {o.family for o in fallbacks if not o.compiled}
    on_tensor_cores = bool(bare) and bare[0].tensor_cores

    def is_fast(offer: Offer) -> bool:
        lacks_cores = (offer.compiled or on_tensor_cores) and not offer.tensor_cores
        is_old = offer.compiled and breadth.is_for_older_cards(offer.config.engine, capability)
        return not (offer.family in generic or lacks_cores or is_old or offer.form.nhwc)

    # Stop at the first slow engine: the heuristic expects the later engines to be slower still.
    lists = ([o for o in fused if o.form == form] for form in {offer.form for offer in fused})
    return {offer.name for offers in lists for offer in takewhile(is_fast, offers)}
