"""Convolves for a long time, and prints what the process holds after each fifth of it.

Run as ``python -m tests.stress.soak WORK COUNT SHRINK``. The caches in memory are made SHRINK times
smaller, so that a short run fills them too.
"""

import ctypes
import functools
import gc
import json
import operator
import sys
from contextlib import suppress

import numpy as np
import psutil

import convtune as ct
from convtune import config
from convtune.backends.cpu.onednn import library
from convtune.cache import store, tiers
from convtune.core.problem import Problem
from convtune.tuning.tuner import MOST_PLANS, tuner

STAGES = 5


def warm_calls():
    """Return a function that repeats a few calls of every kind, on new arrays each time."""
    w, bias = np.ones((16, 16, 3, 3), "float32"), np.ones(16, "float32")
    shape = (2, 16, 6, 6)
    with ct.settings(on_miss="heuristic"):  # oneDNN, where there is one
        plan = ct.plan_forward(np.ones(shape, "float16"), w.astype("float16"))

    def in_a_block(x, n):
        with ct.settings(tolerance=0.2):
            ct.conv_forward(x, w)

    kinds = (
        lambda x, n: plan(x.astype("float16"), w.astype("float16")),
        lambda x, n: ct.conv_forward(x, w, padding=1, bias=bias, z=x, activation="relu", out=x),
        lambda x, n: ct.conv_forward(x[:, :, ::-1], w, alpha=2.0 + n),
        lambda x, n: ct.conv_backward_data(x, w, shape, padding=[1, 1]),
        lambda x, n: ct.conv_backward_filter(x, x, w.shape, padding=1),
        lambda x, n: ct.conv_transpose(x, w, stride=2),
        lambda x, n: ct.conv_forward(x.astype("complex64"), w.astype("complex64")),
        lambda x, n: ct.vjp(ct.conv_forward, x, w, padding=1)[1](x),
        in_a_block,
    )
    return lambda n: kinds[n % len(kinds)](np.ones(shape, "float32"), n)


def new_shape(n):
    """Each number has its own problem, and later ones are no larger than earlier ones."""
    rest, digits = n * 7919 % 12**4, []
    for _ in range(4):
        rest, digit = divmod(rest, 12)
        digits.append(digit + 1)
    channels, filters, height, width = digits
    # By the heuristic, float32 goes to the compiled kernels and float16 to oneDNN.
    ones = functools.partial(np.ones, dtype="float16" if n % 2 else "float32")
    x, w = ones((1, channels, height + 2, width + 2)), ones((filters, channels, 3, 3))
    dy = ones((1, filters, height, width))
    if n % 3 == 0:
        assert np.allclose(ct.conv_forward(x, w, padding=[0, 0]), 9 * channels, 1e-3)
    elif n % 3 == 1:
        assert np.allclose(ct.conv_backward_data(dy, w, x.shape)[0, :, 0, 0], filters, 1e-3)
    else:
        assert np.allclose(ct.conv_backward_filter(x, dy, w.shape), height * width, 1e-3)


def cached_primitives():
    """Return how many primitives oneDNN keeps for itself. Only its C++ name is exported."""
    onednn, size = library.load(), ctypes.c_int()
    with suppress(AttributeError):
        onednn.native._ZN4dnnl4impl24get_primitive_cache_sizeEPi(ctypes.byref(size))
    return size.value


def malloc_bytes():
    """Return what glibc has handed out: unlike the resident size, it counts no free gaps."""
    with suppress(AttributeError):
        mallinfo = ctypes.CDLL(None).mallinfo2
        mallinfo.restype = type(
            "Info", (ctypes.Structure,), {"_fields_": [("all", ctypes.c_size_t * 10)]}
        )
        mapped, used = mallinfo().all[4::3]
        return mapped + used
    return 0


def holdings():
    gc.collect()
    objects, process = gc.get_objects(), psutil.Process()
    cached = [o for o in objects if isinstance(o, type(tuner.plans))]
    own = tiers.open_store(config.current().cache_dir)
    found = {
        "resident bytes": process.memory_info().rss,
        "malloc bytes": malloc_bytes(),
        "heap blocks": sys.getallocatedblocks(),
        "open files": process.num_fds(),
        "threads": process.num_threads(),
        "oneDNN objects": sum(isinstance(o, library.Owned) for o in objects),
        "oneDNN's cached primitives": cached_primitives(),
        "choices": len(tuner.choices),
        "plans": tuner.plans.cache_info().currsize,
        "entries": len(own._recent) + len(own._unsaved),
        "tuned": ct.stats()["tuned"],
    }
    for function in cached:
        if function.__module__.startswith("convtune"):
            name = f"results of {function.__module__}.{function.__name__}"
            found[name] = found.get(name, 0) + function.cache_info().currsize
    return found


def shrink(factor):
    def is_bounded(value):
        return isinstance(value, type(tuner.plans)) and value.cache_info().maxsize

    def smaller(cached):
        size = max(1, cached.cache_info().maxsize // factor)
        return functools.lru_cache(size, True)(cached.__wrapped__)

    tuner.plans = functools.lru_cache(MOST_PLANS // factor)(operator.call)
    store._MOST_REMEMBERED //= factor
    modules = [module for name, module in sys.modules.items() if name.startswith("convtune")]
    for owner in (*modules, Problem, tuner._sizes):
        for name, value in list(vars(owner).items()):
            if is_bounded(value):
                setattr(owner, name, smaller(value))
            elif isinstance(value, property) and is_bounded(value.fget):
                setattr(owner, name, property(smaller(value.fget)))


def main(work, count, factor):
    if factor > 1:
        shrink(factor)
    step, stages = warm_calls() if work == "calls" else new_shape, []
    for numbers in np.array_split(np.arange(count), STAGES):
        for number in numbers.tolist():
            step(number)
        stages.append(holdings())
    print(json.dumps(stages))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
