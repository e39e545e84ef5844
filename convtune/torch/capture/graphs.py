"""A model's variants, the choice among them, and when their convolutions are tuned."""

import functools
import gc
from typing import Any

import torch

from convtune import config
from convtune.core import heap
from convtune.errors import ArgumentError
from convtune.interop import torch_internals
from convtune.torch import flags
from convtune.torch.capture.facade import Parameters
from convtune.torch.capture.journal import is_dense
from convtune.torch.capture.signature import Arrangement, FlatCall, autocast_of, sizes_of, summary
from convtune.torch.capture.state import Slot
from convtune.torch.capture.variant import Variant, choose
from convtune.tuning.search.gradual import RECURS
from convtune.tuning.tuner import tuner

_WORTH_COLLECTING = 2**24  # bytes of weights. A collection takes about a tenth of a second


class Graphs:
    """Any thread may call it."""

    def __init__(
        self, source: dict[str, Any], outside: dict[str, Slot], variants: Any = None
    ) -> None:
        """``source`` is plain data, from which the variants are made unless they are given."""
        filters: Any = []
        self._variants: list[Variant] = variants or [
            Variant.restored(each, filters, source["cuda_graphs"]) for each in source["variants"]
        ]
        self.source, self.outside = source, outside
        self._parameters = Parameters(**source["parameters"])
        self._arrangement = Arrangement(**source["arrangement"])
        self._devices = self._variants[0].signature.devices
        self._chosen: Any = functools.lru_cache(1024)(lambda key: [])
        self.steps = self._variants[0].program.steps
        self._trimmer = heap.trimmer()  # the last attribute is the last to be freed

    def free_leftovers(self) -> None:
        """Tracing and rewriting leave cycles of garbage, which refer to the weights."""
        constants = self.source["variants"][0]["graph"]["constants"].values()
        if sum(tensor.nbytes for tensor in filter(is_dense, constants)) > _WORTH_COLLECTING:
            gc.collect()
            heap.trim()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], state: dict[str, Any]) -> Any:
        parameters = self._parameters
        if kwargs or parameters.keywords or len(args) != len(parameters.positional):
            args, kwargs = parameters.as_example(args, kwargs)
        call = FlatCall.of((args, kwargs), state)
        if torch.is_grad_enabled() and torch_internals.any_requires_grad(*call.leaves):
            raise ArgumentError(
                "an input requires grad, and an optimized module computes no gradients; call it "
                'under torch.no_grad(), or use torch.compile(model, backend="convtune")'
            )
        key = tuple(map(summary, call.leaves))
        autocast = torch_internals.any_autocast() and autocast_of(self._devices)
        try:
            chosen = self._chosen((call.layout, key, autocast))
        except TypeError:  # a tracer's free sizes have no hash. It notes what the choice asks
            chosen = [choose(self._variants, call)]
        if not chosen:
            chosen.append(self._runner(call))
        self._arrangement.check(call.leaves)
        return chosen[0].run(call, key, bool(state))

    def _runner(self, call: FlatCall) -> "Variant | _OtherSize":
        variant, example = choose(self._variants, call), self.source["example"]
        is_example = sizes_of(call.leaves[: len(example)]) == example
        return variant if is_example or self._devices != ["cpu"] else _OtherSize(variant)


class _OtherSize:
    """Calls a variant at sizes that are not the example's, and that may never come again.

    Unless ``on_miss`` is given, they borrow the nearest choices, and are tuned gradually once they
    recur. Layers' own sizes recur much sooner, and tuning those would slow a stream of new sizes.
    """

    def __init__(self, variant: Variant) -> None:
        self._variant, self._calls, self._is_tuned = variant, 0, False

    def run(self, *call: Any) -> Any:
        settings = flags.settings()
        if settings.gives_on_miss or settings.deterministic:
            return self._variant.run(*call)
        self._calls += 1
        if self._calls < RECURS or self._is_tuned:
            return config.with_on_miss("nearest", self._variant.run, *call)
        before = tuner.counters.snapshot()
        result = config.with_on_miss("gradual", self._variant.run, *call)
        after = tuner.counters.snapshot()
        self._is_tuned = after.misses == before.misses and after.hits > before.hits
        return result
