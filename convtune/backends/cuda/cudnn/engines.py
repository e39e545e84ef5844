"""The engines that cuDNN offers for a graph, and execution plans made from their names."""

import re
from collections.abc import Iterator, Sequence
from ctypes import byref, c_int64, c_void_p
from typing import Any, NamedTuple

from convtune.backends.cuda.cudnn.binding import (
    Attributes,
    CudnnError,
    Descriptor,
    Handle,
    check,
)
from convtune.backends.cuda.cudnn.constants import Attr, Behavior, Heuristic, Kind, Note, Type
from convtune.backends.cuda.cudnn.graph import Uid, has_pointwise_nodes, operations
from convtune.errors import UnsupportedError
from convtune.problem import Problem

# cuDNN's lists of knobs and notes grow with each version; no engine comes near these.
_MOST_KNOBS = 32
_MOST_NOTES = 64
# A knob with few values mostly picks among kernels, whose order says nothing.
_FEW_VALUES = 64
_NAME = re.compile(r"eng(\d{1,9})((?:_k\d{1,4}=-?\d{1,15})*)", re.ASCII)


class Config(NamedTuple):
    """An engine and its knobs: all that it takes to make the same plan again."""

    engine: int
    knobs: tuple[tuple[int, int], ...] = ()

    @property
    def name(self) -> str:
        return f"eng{self.engine}" + "".join(f"_k{knob}={value}" for knob, value in self.knobs)

    @classmethod
    def parse(cls, name: str) -> "Config":
        match = _NAME.fullmatch(name)
        if match is None:
            raise UnsupportedError(f"{name!r} does not name a cuDNN engine")
        knobs = re.findall(r"_k(\d+)=(-?\d+)", match[2])
        return cls(int(match[1]), tuple((int(knob), int(value)) for knob, value in knobs))

    def neighbours(self, ranges: dict[int, range]) -> Iterator["Config"]:
        """Yield the configurations with one knob changed, whether or not they build."""
        knobs = dict(self.knobs)
        for knob, values in ranges.items():
            for value in _worth_trying(values, knobs.get(knob)):
                yield Config(self.engine, tuple(sorted((knobs | {knob: value}).items())))


def _worth_trying(values: range, now: int | None) -> list[int]:
    """Return all of a short range. Of a long one: its start, steps, doubling and halving."""
    near: Sequence[int] = values
    if len(values) > _FEW_VALUES:
        at = values.start if now is None else now
        near = [*values[:4], at - values.step, at + values.step, at // 2, at * 2]
    return [value for value in dict.fromkeys(near) if value != now and value in values]


class Target:
    """What cuDNN plans for: the device of a handle, or one described by its properties."""

    def __init__(self, device: Handle | Descriptor) -> None:
        self.device = device
        self.library = device.library

    @classmethod
    def described(cls, library: Any, device_json: str) -> "Target":
        text: Attributes = {Attr.DEVICEPROP_JSON_REPRESENTATION: (Type.CHAR, device_json.encode())}
        return cls(Descriptor(library, Kind.DEVICEPROP, text))

    def as_json(self) -> str:
        """Return cuDNN's own description of the device."""
        properties = self.device
        if isinstance(properties, Handle):
            attributes = self.attribute(handle=Attr.DEVICEPROP_HANDLE)
            properties = Descriptor(self.library, Kind.DEVICEPROP, attributes)
        return properties.text(Attr.DEVICEPROP_JSON_REPRESENTATION)

    def attribute(self, handle: Attr | None = None, properties: Attr | None = None) -> Attributes:
        """Return whichever of two attributes names this target, if the descriptor has it."""
        if isinstance(self.device, Handle):
            return {} if handle is None else {handle: (Type.HANDLE, self.device)}
        return {} if properties is None else {properties: (Type.BACKEND_DESCRIPTOR, self.device)}


class Graph:
    """A finalized operation graph. Alpha and beta are part of it."""

    def __init__(self, target: Target, problem: Problem, alpha: float, beta: float) -> None:
        self.target = target
        self.library = target.library
        self.uids = [Uid.FIRST, Uid.SECOND, Uid.RESULT]
        if has_pointwise_nodes(problem):
            self.uids += [Uid.BIAS, Uid.Z] if problem.epilogue.beta else [Uid.BIAS]
        try:
            nodes = operations(self.library, problem, alpha, beta)
            attributes = target.attribute(handle=Attr.OPERATIONGRAPH_HANDLE)
            attributes[Attr.OPERATIONGRAPH_OPS] = (Type.BACKEND_DESCRIPTOR, nodes)
            self.descriptor = Descriptor(self.library, Kind.OPERATIONGRAPH, attributes)
        except CudnnError as error:
            raise UnsupportedError(str(error)) from error

    def suggested(self, mode: Heuristic) -> Iterator[Config]:
        """Yield the configurations of one heuristic, the most promising first."""
        attributes: Attributes = {
            Attr.ENGINEHEUR_OPERATION_GRAPH: (Type.BACKEND_DESCRIPTOR, self.descriptor),
            Attr.ENGINEHEUR_MODE: (Type.HEUR_MODE, mode),
            **self.target.attribute(properties=Attr.ENGINEHEUR_DEVICEPROP),
        }
        try:
            heuristic = Descriptor(self.library, Kind.ENGINEHEUR, attributes)
            count = heuristic.count(Attr.ENGINEHEUR_RESULTS, Type.BACKEND_DESCRIPTOR)
            results = heuristic.descriptors(Attr.ENGINEHEUR_RESULTS, Kind.ENGINECFG, count)
        except CudnnError:
            return
        for result in results:
            yield _read_config(result)

    def every_engine(self) -> Iterator[Config]:
        """Yield each engine with its default knobs, whether or not it takes this graph."""
        count = self.descriptor.number(Attr.OPERATIONGRAPH_ENGINE_GLOBAL_COUNT)
        return map(Config, range(count))

    def engine(self, index: int) -> Descriptor:
        attributes: Attributes = {
            Attr.ENGINE_OPERATION_GRAPH: (Type.BACKEND_DESCRIPTOR, self.descriptor),
            Attr.ENGINE_GLOBAL_INDEX: (Type.INT64, index),
            **self.target.attribute(properties=Attr.ENGINE_DEVICEPROP),
        }
        try:
            return Descriptor(self.library, Kind.ENGINE, attributes)
        except CudnnError as error:
            raise UnsupportedError(str(error)) from error


def engine_notes(engine: Descriptor) -> tuple[str, ...]:
    known = {note.value: note.name.lower() for note in Note}
    notes = engine.numbers(Attr.ENGINE_NUMERICAL_NOTE, Type.NUMERICAL_NOTE, _MOST_NOTES)
    return tuple(known.get(note, f"note_{note}") for note in sorted(notes))


def is_compiled(engine: Descriptor) -> bool:
    """Tell whether each plan of an engine is compiled as it is made."""
    notes = engine.numbers(Attr.ENGINE_BEHAVIOR_NOTE, Type.BEHAVIOR_NOTE, _MOST_NOTES)
    return Behavior.RUNTIME_COMPILATION in notes


def knob_ranges(engine: Descriptor) -> dict[int, range]:
    try:
        return {
            knob.number(Attr.KNOB_INFO_TYPE, Type.KNOB_TYPE): range(
                knob.number(Attr.KNOB_INFO_MINIMUM_VALUE),
                knob.number(Attr.KNOB_INFO_MAXIMUM_VALUE) + 1,
                max(1, knob.number(Attr.KNOB_INFO_STRIDE)),
            )
            for knob in engine.descriptors(Attr.ENGINE_KNOB_INFO, Kind.KNOB_INFO, _MOST_KNOBS)
        }
    except CudnnError:
        return {}


def _read_config(result: Descriptor) -> Config:
    (engine,) = result.descriptors(Attr.ENGINECFG_ENGINE, Kind.ENGINE, 1)
    choices = result.descriptors(Attr.ENGINECFG_KNOB_CHOICES, Kind.KNOB_CHOICE, _MOST_KNOBS)
    knobs = [
        (
            choice.number(Attr.KNOB_CHOICE_KNOB_TYPE, Type.KNOB_TYPE),
            choice.number(Attr.KNOB_CHOICE_KNOB_VALUE),
        )
        for choice in choices
    ]
    return Config(engine.number(Attr.ENGINE_GLOBAL_INDEX), tuple(sorted(knobs)))


class ExecutionPlan:
    """One configuration, ready to launch. Like its handle, it serves one thread at a time."""

    def __init__(self, graph: Graph, engine: Descriptor, config: Config) -> None:
        self.library = graph.library
        self.target = graph.target
        self._uids = (c_int64 * len(graph.uids))(*graph.uids)
        self._pointers: Any = (c_void_p * len(graph.uids))()
        self._workspace = (c_void_p * 1)()
        try:
            self.descriptor = self._finalize(engine, config)
            self.workspace = self.descriptor.number(Attr.EXECUTION_PLAN_WORKSPACE_SIZE)
        except CudnnError as error:
            raise UnsupportedError(str(error)) from error

    def _finalize(self, engine: Descriptor, config: Config) -> Descriptor:
        choices: list[Attributes] = [
            {
                Attr.KNOB_CHOICE_KNOB_TYPE: (Type.KNOB_TYPE, knob),
                Attr.KNOB_CHOICE_KNOB_VALUE: (Type.INT64, value),
            }
            for knob, value in config.knobs
        ]
        attributes: Attributes = {Attr.ENGINECFG_ENGINE: (Type.BACKEND_DESCRIPTOR, engine)}
        if choices:
            knobs = [Descriptor(self.library, Kind.KNOB_CHOICE, choice) for choice in choices]
            attributes[Attr.ENGINECFG_KNOB_CHOICES] = (Type.BACKEND_DESCRIPTOR, knobs)
        configured = Descriptor(self.library, Kind.ENGINECFG, attributes)
        plan = self.target.attribute(Attr.EXECUTION_PLAN_HANDLE, Attr.EXECUTION_PLAN_DEVICEPROP)
        plan[Attr.EXECUTION_PLAN_ENGINE_CONFIG] = (Type.BACKEND_DESCRIPTOR, configured)
        return Descriptor(self.library, Kind.EXECUTION_PLAN, plan)

    def launch(self, stream: int, pointers: list[int], workspace: int) -> None:
        """Enqueue the plan. ``pointers`` are in the order of the graph's ``uids``."""
        library, handle = self.library, self.target.device.pointer
        self._pointers[:] = pointers
        self._workspace[0] = workspace
        count, put = len(pointers), library.cudnnBackendSetAttribute
        # A variant pack cannot be changed, so each launch makes one, without Descriptor's cost.
        pack = c_void_p()
        status = library.cudnnBackendCreateDescriptor(Kind.VARIANT_PACK, byref(pack))
        check(library, status, "create a variant pack")
        try:
            status = (
                put(pack, Attr.VARIANT_PACK_UNIQUE_IDS, Type.INT64, count, self._uids)
                or put(pack, Attr.VARIANT_PACK_DATA_POINTERS, Type.VOID_PTR, count, self._pointers)
                or put(pack, Attr.VARIANT_PACK_WORKSPACE, Type.VOID_PTR, 1, self._workspace)
                or library.cudnnBackendFinalize(pack)
                or library.cudnnSetStream(handle, stream)
                or library.cudnnBackendExecute(handle, self.descriptor.pointer, pack)
            )
            check(library, status, "launch a convolution")
        finally:
            library.cudnnBackendDestroyDescriptor(pack)
