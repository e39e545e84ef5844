"""Answering XLA's calls, which come from any thread. csrc/python/xla.h is the other half.

A call names its work by a key: the number of its settings, and its problem. The key holds neither
an address nor an algorithm, so an executable from another process is safe to run.
"""

import atexit
import functools
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import Any

import jax
from jax.experimental.buffer_callback import buffer_callback

from convtune import backends, config
from convtune.backends.cpu import thread_count
from convtune.backends.cpu.compiled.library import extension
from convtune.backends.cpu.pointers import array_at
from convtune.backends.cuda import interop
from convtune.backends.device import Array, Operands
from convtune.config import Settings
from convtune.conv.calls import NAMES, Call
from convtune.conv.execution import run
from convtune.conv.plan import CallPlan
from convtune.core.dtypes import numpy_dtype
from convtune.core.problem import NCHW, Problem, Shape, dense_strides, parse_problem
from convtune.core.strides import ALIGNMENT
from convtune.tuning.tuner import tuner

TARGET = "convtune_convolution"
CPU = -1  # in place of a GPU's index
Addresses = tuple[int, int, int]  # of the two operands and of the result

_settings: dict[int, Settings] = {}
# OpenMP keeps a team for each thread that uses it, so only this one does, and none of XLA's.
_team_leader = ThreadPoolExecutor(1, "convtune-jax")


def settings_number() -> int:
    """Return a number that stands for the caller's settings and count of threads.

    The numbers count up from 0, so a program compiles the same code each time, and finds it in
    JAX's persistent cache.
    """
    return _number_of(config.current(), thread_count())


@functools.cache
def _number_of(settings: Settings, threads: int) -> int:
    settings = settings._replace(threads=threads)
    return next(n for n in itertools.count() if _settings.setdefault(n, settings) == settings)


def settings_of(number: int) -> Settings:
    """A number that is new here comes from a loaded executable, which gets today's settings."""
    if number not in _settings:
        _settings.setdefault(number, config.current()._replace(threads=thread_count()))
    return _settings[number]


def key_of(number: int, problem: Problem) -> str:
    return f"{number} {problem}"


class XlaPlan(CallPlan):
    """The plan of a key on one device. Its arrays are addresses, and XLA allocates the result."""

    def __init__(self, key: str, device: int, aligned: bool) -> None:
        number, pass_, text = key.split(" ", 2)
        problem, settings = parse_problem(pass_, text), settings_of(int(number))
        gpu = None if device == CPU else backends.by_name(f"cuda:{device}")
        backend = gpu or backends.host(settings.threads)
        problem = problem._replace(tf32=problem.tf32 and backend.has_tf32, aligned=aligned)
        call = Call(backend, problem, NCHW, True, numpy_dtype(problem.dtype), NAMES[pass_])
        choose = functools.partial(tuner.select, backend, problem, settings)
        super().__init__(call, choose, int, backend, int)
        self._key, self._device, self.threads = key, device, settings.threads

    def hand_over(self) -> bool:
        """Give the handler a copy of a compiled plan that is here to stay, and tell if it did."""
        selection = self.selection if self._chosen and self.selection.current else self.select()
        capsule = getattr(selection.candidate, "capsule", None)
        if capsule is None or not (selection.current and selection.is_final()):
            return False
        extension.xla_add_plan(self._key, capsule, selection.source in ("cache", "tuned"))
        if not selection.current:  # another thread has just retired it
            extension.xla_drop_plans()
        return True

    def run(self, addresses: Addresses) -> None:
        first, second, result = addresses
        if self.launch((first, second, None, None, result, 1.0, 0.0)) is None:
            shapes = map(self.call.problem.in_memory, self.call.problem.shapes)
            run(self.call, self.select(), Operands(*map(self._view, addresses, shapes)))

    def _view(self, address: int, shape: Shape) -> Array:
        dtype = self.call.dtype
        if self._device == CPU:
            return array_at(address, prod(shape), dtype).reshape(shape)
        block = interop.Block(address, prod(shape) * dtype.itemsize, self._device, self)
        strides = tuple(step * dtype.itemsize for step in dense_strides(shape, NCHW))
        return interop.load().view(block, shape, strides, dtype)


def plan_of(key: str, device: int, aligned: bool = True) -> XlaPlan:
    plan: XlaPlan = tuner.plans(XlaPlan, key, device, aligned)
    return plan


def answer(key: str, addresses: Addresses, device: int, stream: int) -> bool:
    """Write or enqueue a call's result. Return False if the handler now has a plan to run."""
    if device != CPU:
        plan = plan_of(key, device, not any(address % ALIGNMENT for address in addresses))
        with plan.call.backend.active(), interop.load().on_stream(stream):
            plan.run(addresses)
    elif (plan := plan_of(key, CPU)).hand_over():
        return False
    elif plan.threads == 1 or not threading.main_thread().is_alive():  # then no executor runs
        plan.run(addresses)
    else:
        _team_leader.submit(plan.run, addresses).result()
    return True


def _answer_callback(key: str, on_gpu: bool, context: Any, result: Any, *operands: Any) -> None:
    """Stands in for the handlers where the extension is missing."""
    buffers = (*operands, result)
    if on_gpu:
        addresses: Any = tuple(buffer.__cuda_array_interface__["data"][0] for buffer in buffers)
        answer(key, addresses, result.__dlpack_device__()[1], context.stream)
    else:
        addresses = tuple(buffer.__array__().ctypes.data for buffer in buffers)
        answer(key, addresses, CPU, 0)


def caller(key: str, result: Any, on_gpu: bool) -> Any:
    """Return a function of the two operands that makes XLA call convtune."""
    if extension is None:
        return buffer_callback(functools.partial(_answer_callback, key, on_gpu), result)
    return functools.partial(jax.ffi.ffi_call(TARGET, result), key=key)


if extension is not None:
    for _platform, _handler in extension.xla_open(answer).items():
        jax.ffi.register_ffi_target(TARGET, _handler, _platform)
    atexit.register(extension.xla_close)
    tuner.on_forget.append(extension.xla_drop_plans)
    tuner.counters.outside = extension.xla_hits_and_misses
