"""The double of cuDNN's handle and launch. Every other call goes to the real library.

Where a descriptor is given a handle, the real library is given that device's properties instead.
"""

import ctypes
import itertools
import json
import threading
import zlib
from collections import deque
from ctypes import c_int, c_int64, c_void_p
from typing import NamedTuple

from convtune.backends.cuda.cudnn import binding
from convtune.backends.cuda.cudnn.constants import (
    Attr,
    Behavior,
    Kind,
    Nan,
    Note,
    Pointwise,
    Status,
    Type,
)
from convtune.backends.cuda.cudnn.engines import Target
from convtune.backends.cuda.cudnn.models import describe
from tests.emulation import graph as graphs
from tests.emulation.handle import Handle
from tests.emulation.memory import Region, meet
from tests.emulation.runtime import LAUNCH_SECONDS

_PROPERTIES = {
    Attr.ENGINEHEUR_OPERATION_GRAPH: Attr.ENGINEHEUR_DEVICEPROP,
    Attr.ENGINE_OPERATION_GRAPH: Attr.ENGINE_DEVICEPROP,
}
_INTERNAL_ERROR = 4000
_POINTERS = (Type.BACKEND_DESCRIPTOR, Type.HANDLE, Type.VOID_PTR)


class Launch(NamedTuple):
    engine: int
    plan: dict  # its JSON
    workspace: int
    device: int
    stream: int
    thread: int
    pointers: dict
    hot: bool  # its first operand is still in L2


def modelled_time(launch):
    """An arbitrary time for each configuration, the same in every run."""
    return 1e-3 * (1 + zlib.crc32(json.dumps(launch.plan["engine"]).encode()) % 1000 / 100)


class EmulatedCudnn:
    def __init__(self, runtime, compiled=False):
        """Without ``compiled`` it withholds those engines, as cuDNN does without a driver."""
        self.runtime, self.real, self.compiled = runtime, binding.load_library(), compiled
        self.compilations = []  # the thread of each
        self.loads = 0  # of serialized plans
        self.launches = []
        self._recent = deque(maxlen=4)
        self.time_of = modelled_time
        self.host_time_of = lambda launch: LAUNCH_SECONDS
        self.status_of = lambda launch: Status.SUCCESS
        self.tamper = lambda launch, result, workspace: None
        self.descriptors = {}  # each live one's kind and attributes
        self.handles = {}
        self._numbers = itertools.count(0x1000)
        self._targets = [
            Target.described(self.real, json.dumps(describe(m))) for m in runtime.models
        ]
        for name in binding.SIGNATURES:
            own = getattr(
                self, "_" + name.removeprefix("cudnn").removeprefix("Backend").lower(), None
            )
            setattr(self, name, getattr(self.real, name) if own is None else _through_c(name, own))

    def _create(self, result):
        thread = self.runtime.thread
        if thread.graph is not None and thread.strict_capture:
            return _INTERNAL_ERROR
        result[0] = number = next(self._numbers)
        self.handles[number] = Handle(self.runtime)
        return 0

    def _setstream(self, handle, stream):
        self.handles[handle].claim().stream = stream or 0
        return 0

    def _createdescriptor(self, kind, result):
        status = self.real.cudnnBackendCreateDescriptor(kind, result)
        self.descriptors[result[0]] = {"kind": kind}
        return status

    def _destroydescriptor(self, descriptor):
        del self.descriptors[descriptor]
        return self.real.cudnnBackendDestroyDescriptor(descriptor)

    def _setattribute(self, descriptor, attribute, type_, count, array):
        record = self.descriptors[descriptor]
        if type_ in _POINTERS or attribute == Attr.VARIANT_PACK_UNIQUE_IDS:
            element = c_void_p if type_ in _POINTERS else c_int64
            record[attribute] = list((element * count).from_address(array))
        if type_ in (Type.FLOAT, Type.DOUBLE):
            record.setdefault("scalars", set()).add(type_)
        if type_ in (Type.POINTWISE_MODE, Type.NAN_PROPOGATION):
            record[attribute] = c_int.from_address(array).value
        if attribute == Attr.OPERATION_POINTWISE_PW_DESCRIPTOR:
            function = self.descriptors[record[attribute][0]]
            passes_nan = function.get(Attr.POINTWISE_NAN_PROPAGATION) == Nan.PROPAGATE_NAN
            assert passes_nan or function[Attr.POINTWISE_MODE] != Pointwise.RELU_FWD
        if attribute in _PROPERTIES and "handle" in self.descriptors[record[attribute][0]]:
            record["handle"] = self.descriptors[record[attribute][0]]["handle"]
            self._describe_device(descriptor, _PROPERTIES[attribute])
        if attribute == Attr.EXECUTION_PLAN_JSON_REPRESENTATION:
            record["serialized"] = ctypes.string_at(array, count)
        if type_ != Type.HANDLE:
            return self.real.cudnnBackendSetAttribute(descriptor, attribute, type_, count, array)
        record["handle"] = record[attribute][0]
        if attribute == Attr.EXECUTION_PLAN_HANDLE:
            self._describe_device(descriptor, Attr.EXECUTION_PLAN_DEVICEPROP)
        elif attribute == Attr.DEVICEPROP_HANDLE:
            text = self._targets[self.handles[record["handle"]].device].as_json().encode()
            json_attribute = Attr.DEVICEPROP_JSON_REPRESENTATION
            return self.real.cudnnBackendSetAttribute(
                descriptor, json_attribute, Type.CHAR, len(text), text
            )
        return 0

    def _finalize(self, descriptor):
        record = self.descriptors[descriptor]
        self.loads += "serialized" in record
        if Attr.EXECUTION_PLAN_ENGINE_CONFIG in record:
            behavior = self._read(
                self._engine(record), Attr.ENGINE_BEHAVIOR_NOTE, Type.BEHAVIOR_NOTE, c_int, 64
            )
            if Behavior.RUNTIME_COMPILATION in behavior:
                if not self.compiled:
                    return Status.NOT_SUPPORTED_RUNTIME_PREREQUISITE_MISSING
                self.compilations.append(threading.get_ident())
        return self.real.cudnnBackendFinalize(descriptor)

    def _engine(self, plan):
        config = self.descriptors[plan[Attr.EXECUTION_PLAN_ENGINE_CONFIG][0]]
        return config[Attr.ENGINECFG_ENGINE][0]

    def _describe_device(self, descriptor, attribute):
        handle = self.handles[self.descriptors[descriptor]["handle"]].use()
        value = ctypes.byref(self._targets[handle.device].device.pointer)
        assert not self.real.cudnnBackendSetAttribute(
            descriptor, attribute, Type.BACKEND_DESCRIPTOR, 1, value
        )

    def _read(self, descriptor, attribute, type_, element, room):
        array, count = (element * room)(), c_int64()
        status = self.real.cudnnBackendGetAttribute(
            descriptor, attribute, type_, room, count, array
        )
        assert status == 0
        return array[: count.value]

    def _facts(self, plan):
        record = self.descriptors[plan]
        if "json" not in record:
            text = self._read(
                plan, Attr.EXECUTION_PLAN_JSON_REPRESENTATION, Type.CHAR, ctypes.c_char, 2**21
            )
            record["json"] = json.loads(text.rstrip(b"\0"))
            (record["workspace"],) = self._read(
                plan, Attr.EXECUTION_PLAN_WORKSPACE_SIZE, Type.INT64, c_int64, 1
            )
            if "serialized" in record:  # it has no engine or graph to ask
                record["scalars"], record["notes"] = None, ()
                return record
            engine = self._engine(record)
            graph = self.descriptors[self.descriptors[engine][Attr.ENGINE_OPERATION_GRAPH][0]]
            nodes = (self.descriptors[node] for node in graph[Attr.OPERATIONGRAPH_OPS])
            record["scalars"] = set().union(*(node.get("scalars", ()) for node in nodes))
            record["notes"] = self._read(
                engine, Attr.ENGINE_NUMERICAL_NOTE, Type.NUMERICAL_NOTE, c_int, 64
            )
        return record

    def _execute(self, number, plan, pack):
        with self.runtime.launching_on(self.handles[number].stream):
            return self._launch(number, plan, pack)

    def _launch(self, number, plan, pack):
        handle, facts, pack = self.handles[number].use(), self._facts(plan), self.descriptors[pack]
        assert pack["kind"] == Kind.VARIANT_PACK
        assert facts["handle"] == number, "the plan was made for another handle"
        uids = map(str, pack[Attr.VARIANT_PACK_UNIQUE_IDS])
        pointers = dict(zip(uids, pack[Attr.VARIANT_PACK_DATA_POINTERS], strict=True))
        launch = Launch(
            facts["json"]["engine"]["engineId"],
            facts["json"],
            facts["workspace"],
            handle.device,
            handle.stream,
            threading.get_ident(),
            pointers,
            self.runtime.read_from_l2(pointers["1"]),
        )
        self.launches.append(launch)
        if status := self.status_of(launch):
            return status
        self._enqueue(launch, plan, pack[Attr.VARIANT_PACK_WORKSPACE][0] or 0)
        return 0

    def _enqueue(self, launch, plan, workspace):
        graph, facts = launch.plan["operationGraph"], self.descriptors[plan]
        tensors, by_value = graphs.stored_tensors(graph), graphs.by_value(graph, launch.pointers)
        assert tensors.keys() | by_value.keys() == launch.pointers.keys()
        regions = [graphs.region(tensor, launch.pointers[name]) for name, tensor in tensors.items()]
        if launch.workspace:
            block = self.runtime.memory.allocation(workspace, launch.workspace)
            assert workspace % 128 == 0 or not block.size  # PyTorch aligns host memory to only 64
            assert block.stream == launch.stream, "the workspace is from another stream's pool"
        dtype = dict(zip(tensors, regions, strict=True))["1"].dtype
        scalar = Type.DOUBLE if dtype == "float64" else Type.FLOAT
        assert facts["scalars"] in (None, {scalar}), "alpha and beta are not of the compute type"
        tf32 = Note.TENSOR_CORE in facts["notes"] and dtype == "float32"

        def work(scratch, *opened):
            assert self.descriptors.get(plan) is facts, "the plan has been destroyed"
            arrays = dict(zip(tensors, opened, strict=True))
            result = arrays[graphs.result_name(graph)]
            assert not any(
                meet(result, other) for other in (scratch, *opened) if other is not result
            )
            assert not any(meet(scratch, other) for other in opened)
            scratch.fill(0xEE)
            result[...] = self._evaluate(graph, arrays | by_value, tf32)
            self.tamper(launch, result, workspace)

        scratch = Region.of_bytes(workspace, launch.workspace)
        seconds = self.time_of(launch), self.host_time_of(launch)
        self.runtime.enqueue(work, [scratch, *regions], *seconds)

    def _evaluate(self, graph, arrays, tf32):
        """A search runs one graph on the same few inputs many times, so recent results are kept."""
        values = [zlib.crc32(array.ravel("K").view("uint8")) for array in arrays.values()]
        key = values, tf32, graph
        result = next((kept for own, kept in list(self._recent) if own == key), None)
        if result is None:
            dtype = arrays[graphs.result_name(graph)].dtype
            result = graphs.stored(graphs.evaluate(graph, arrays, tf32), dtype)
            self._recent.append((key, result))
        return result


def _through_c(name, function):
    """Convert arguments as the real function would, and let a failed assertion through."""
    result, arguments = binding.SIGNATURES[name]
    raised = threading.local()

    def guarded(*values):
        try:
            return function(*values)
        except BaseException as error:
            raised.error = error
            return -1

    pointer = ctypes.CFUNCTYPE(result, *arguments)(guarded)

    def call(*values):
        status = pointer(*values)
        if status == -1:
            raise raised.error
        return status

    return call
