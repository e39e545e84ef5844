"""The JAX primitive: one pass of a convolution, on arrays whose axes are in memory order.

Each pass is linear in both operands, and its transposes are the other two passes. So derivatives
of any order are again this primitive.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from convtune import backends
from convtune.core.problem import FORWARD, NCHW, ROLES, Padding, Problem, Shape
from convtune.core.strides import to_logical
from convtune.errors import TuningError
from convtune.jax import calls

_PASS_THAT_WRITES = {roles[2]: pass_ for pass_, roles in ROLES.items()}
_ALLOW_TF32 = {lax.Precision.DEFAULT, lax.Precision.HIGH}  # as in XLA's own convolutions


class Options(NamedTuple):
    """What the three passes of one convolution share."""

    order: str
    padding: Padding
    stride: Shape
    dilation: Shape
    groups: int
    precision: Any  # None, or a pair
    settings: int  # see ``calls.settings_number``

    @property
    def channel_axis(self) -> int:
        return 1 if self.order == NCHW else len(self.stride) + 1


primitive = Primitive("convtune_conv")


def compute(role: str, shape: Shape, options: Options, **operands: Array) -> Array:
    """Return "x", "w" or "y", given the other two by name. The first two are gradients."""
    pass_ = _PASS_THAT_WRITES[role]
    first, second = (operands[name] for name in ROLES[pass_][:2])
    return primitive.bind(first, second, pass_=pass_, shape=shape, options=options)


def merge_axis(array: Array, source: int, target: int, groups: int = 1) -> Array:
    """Merge an axis into ``target``, which counts without it, as the slowest within each group."""
    array = jnp.moveaxis(array, source, target)
    before, (count, size, *after) = array.shape[:target], array.shape[target:]
    apart = array.reshape(*before, count, groups, size // groups, *after)
    return apart.swapaxes(target, target + 1).reshape(*before, count * size, *after)


def _split_axis(array: Array, count: int, axis: int, groups: int) -> Array:
    """Undo ``merge_axis``. The axis of length ``count`` comes out at ``axis``."""
    before, size, after = array.shape[:axis], array.shape[axis] // count, array.shape[axis + 1 :]
    apart = array.reshape(*before, groups, count, size // groups, *after)
    return apart.swapaxes(axis, axis + 1).reshape(*before, count, size, *after)


def _batch(arrays: Any, axes: Any, **parameters: Any) -> tuple[Array, int]:
    """The mapped axis joins the samples, the filters, the channels, or else the groups."""
    shape, options = parameters["shape"], parameters["options"]
    *roles, written = ROLES[parameters["pass_"]]
    operands = dict(zip(roles, arrays, strict=True))
    mapped = {role: axis for role, axis in zip(roles, axes, strict=True) if axis is not None}
    count = next(operands[role].shape[axis] for role, axis in mapped.items())
    if count == 0:
        return jnp.zeros_like(arrays[0], shape=(0, *shape)), 0
    channels, groups = options.channel_axis, options.groups
    # By the operand that is not mapped: the axis of each other array, and the groups along it.
    joins = {
        "w": {"x": (0, 1), "y": (0, 1)},
        "x": {"w": (0, groups), "y": (channels, groups)},
        "y": {"x": (channels, groups), "w": (channels, 1)},
        None: {"x": (channels, 1), "w": (0, 1), "y": (channels, 1)},
    }[next((role for role in roles if role not in mapped), None)]
    for role, axis in mapped.items():
        operands[role] = merge_axis(operands[role], axis, *joins[role])
    if len(mapped) == 2:
        options = options._replace(groups=count * groups)
    axis = joins[written][0]
    merged = (*shape[:axis], count * shape[axis], *shape[axis + 1 :])
    return _split_axis(compute(written, merged, options, **operands), count, *joins[written]), axis


def _transpose(
    position: int, cotangent: Array, *arrays: Any, pass_: str, shape: Shape, options: Options
) -> Array:
    roles, other = ROLES[pass_], 1 - position
    operands = {roles[2]: cotangent, roles[other]: arrays[other]}
    return compute(roles[position], arrays[position].aval.shape, options, **operands)


def _result_type(first: Any, second: Any, *, shape: Shape, **_: Any) -> Any:
    return first.update(shape=shape, weak_type=first.weak_type and second.weak_type)


_jitted = jax.jit(primitive.bind, static_argnames=("pass_", "shape", "options"))


def _evaluate(*arrays: Array, **parameters: Any) -> Any:
    with jax.disable_jit(False):
        return _jitted(*arrays, **parameters)


def _with_lax(first: Array, second: Array, *, pass_: str, shape: Shape, options: Options) -> Array:
    """Compute a pass with XLA's own convolution."""
    axes = to_logical(tuple(range(len(shape))), options.order)
    numbers = lax.ConvDimensionNumbers(axes, axes, axes)
    geometry = options.stride, options.padding, None, options.dilation, numbers, options.groups

    def forward(x: Array, w: Array) -> Array:
        return lax.conv_general_dilated(x, w, *geometry, precision=options.precision)

    if pass_ == FORWARD:
        return forward(first, second)
    *roles, written = ROLES[pass_]
    known = dict(zip(roles, (first, second), strict=True))
    dy, like = known.pop("y"), jnp.zeros_like(first, shape=shape)
    return jax.linear_transpose(lambda array: forward(**known, **{written: array}), like)(dy)[0]


def _problem(context: Any, pass_: str, options: Options, on_gpu: bool) -> Problem:
    types = dict(zip(ROLES[pass_], (*context.avals_in, *context.avals_out), strict=True))
    x, w = (to_logical(types[role].shape, options.order) for role in "xw")
    allowed = calls.settings_of(options.settings).allow_tf32 is not False
    tf32 = on_gpu and allowed and _ALLOW_TF32.issuperset(options.precision or ())
    return Problem(pass_, x, w, types["x"].dtype.name, *options[:5], tf32=tf32).canonical()


def _is_partitioned(axes: Any) -> bool:
    """Tell whether XLA divides the computation among devices by itself, outside ``shard_map``."""
    if isinstance(axes, mlir.SPMDAxisContext):
        return any(n > 1 for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    return bool(axes.num_devices > 1)


def _choose(key: str, on_gpu: bool) -> bool:
    """Choose an algorithm on the CPU or on this process's first GPU, and tell if there is one."""
    if not on_gpu:
        calls.plan_of(key, calls.CPU).select()
        return True
    try:
        index = jax.local_devices(backend="cuda")[0].local_hardware_id
    except RuntimeError:  # the code is lowered for another machine
        return False
    if f"cuda:{index}" not in backends.devices():
        return False
    plan = calls.plan_of(key, index)
    try:
        with plan.call.backend.active():
            plan.select()
    except TuningError:
        return False
    return True


def lower(platform: str | None, context: Any, *arrays: Any, **parameters: Any) -> Any:
    """Lower a pass to a call of convtune, or else to XLA's convolution.

    Any search happens here, on the caller's thread, where it has the device to itself.
    """
    module, on_gpu = context.module_context, platform == "cuda"
    function: Callable[..., Any] = functools.partial(_with_lax, **parameters)
    # Exported code must run without convtune, and XLA cannot divide a foreign call.
    is_exported = module.lowering_parameters.for_export
    if platform and not is_exported and not _is_partitioned(module.axis_context):
        problem = _problem(context, parameters["pass_"], parameters["options"], on_gpu)
        key = calls.key_of(parameters["options"].settings, problem)
        if _choose(key, on_gpu):
            function = calls.caller(key, context.avals_out[0], on_gpu)
    return mlir.lower_fun(function, multiple_results=False)(context, *arrays)


primitive.def_impl(_evaluate)
primitive.def_abstract_eval(_result_type)
ad.defbilinear(primitive, functools.partial(_transpose, 0), functools.partial(_transpose, 1))
batching.primitive_batchers[primitive] = _batch
for _platform in (None, "cpu", "cuda"):
    mlir.register_lowering(primitive, functools.partial(lower, _platform), _platform)
