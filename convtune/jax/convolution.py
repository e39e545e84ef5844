"""``conv_general_dilated``: it restates JAX's convolution as one pass of convtune's."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core.primitives import conv_general_dilated_p
from jax.sharding import PartitionSpec

from convtune.core.dtypes import DTYPES
from convtune.core.problem import NCHW, NHWC, Shape, output_size, span
from convtune.core.strides import from_logical, to_logical
from convtune.jax.calls import settings_number
from convtune.jax.primitive import Options, compute, merge_axis

_MOST_SPATIAL_AXES = 3


def conv_general_dilated(
    lhs: Array,
    rhs: Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: Any = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
) -> Array:
    """Return what ``jax.lax.conv_general_dilated`` returns, computed by convtune where it can be.

    A new problem is tuned when its function is compiled, with the settings that were in force
    when that function was traced.

    Parameters
    ----------
    lhs, rhs : array
        The input and the filter.
    window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers
        The geometry, as in JAX.
    feature_group_count, batch_group_count, preferred_element_type, out_sharding
        As in JAX.
    precision : optional
        As in JAX. On a GPU, float32 may use TF32 unless this is the highest.
    """
    geometry = window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers
    rest = feature_group_count, batch_group_count, precision, preferred_element_type, out_sharding
    return _jitted(lhs, rhs, _hashable((*geometry, *rest)), settings_number())


def _hashable(value: Any) -> Any:
    if type(value) is tuple or isinstance(value, list | Iterator):
        return tuple(map(_hashable, value))
    return _hashable(value.tolist()) if isinstance(value, np.ndarray | Array) else value


def _convolve(lhs: Array, rhs: Array, arguments: tuple[Any, ...], settings: int) -> Array:
    def with_lax(lhs: Array, rhs: Array) -> Array:
        return lax.conv_general_dilated(lhs, rhs, *arguments)

    # JAX checks the arguments, spells them in one way, and gives the result's type.
    traced = jax.make_jaxpr(with_lax)(lhs, rhs)
    given = next(step.params for step in traced.eqns if step.primitive is conv_general_dilated_p)
    (x, w), (y,) = traced.in_avals, traced.out_avals
    if not (_has_dtype(x, y) and _has_geometry(x, w, y, given)):
        return with_lax(lhs, rhs)
    ours = functools.partial(_restated, given, y.dtype, settings)
    if not (mesh := y.sharding.mesh).explicit_axes:
        return ours(lhs, rhs)
    if _shards_only_samples(x, w, y, given):
        specs = {"in_specs": (x.sharding.spec, PartitionSpec()), "out_specs": y.sharding.spec}
        with suppress(ValueError):  # newer JAX refuses if a ``vmap`` has all of the mesh's axes
            return jax.shard_map(ours, mesh=mesh, **specs)(lhs, rhs)
    return with_lax(lhs, rhs)


_jitted = jax.jit(_convolve, static_argnums=(2, 3), inline=True)


def _has_dtype(operand: Any, result: Any) -> bool:
    """Tell whether convtune has both dtypes, and the result's holds every value of the operands."""
    known = operand.dtype.name in DTYPES and result.dtype.name in DTYPES
    return known and (
        operand.dtype == result.dtype or operand.dtype.itemsize < result.dtype.itemsize
    )


def _has_geometry(lhs: Any, rhs: Any, result: Any, given: dict[str, Any]) -> bool:
    """Tell whether all sizes are known and positive, and negative padding leaves some input."""
    steps = (*given["window_strides"], *given["lhs_dilation"], *given["rhs_dilation"])
    sizes = (*lhs.shape, *rhs.shape, *result.shape, *steps)
    if any(map(jax.export.is_symbolic_dim, (*sizes, *sum(given["padding"], ())))):
        return False
    if lhs.ndim > 2 + _MOST_SPATIAL_AXES or min(sizes) < 1 or len(steps) != 3 * (lhs.ndim - 2):
        return False
    cells = (lhs.shape[axis] for axis in given["dimension_numbers"].lhs_spec[2:])
    return all(
        span(size, step) + min(before, 0) + min(after, 0) > 0
        for size, step, (before, after) in zip(
            cells, given["lhs_dilation"], given["padding"], strict=True
        )
    )


def _shards_only_samples(lhs: Any, rhs: Any, result: Any, given: dict[str, Any]) -> bool:
    """Tell whether, with explicit sharding, each device can convolve its samples by itself."""
    _, *inner = (lhs.sharding.spec[axis] for axis in given["dimension_numbers"].lhs_spec)
    mesh, is_whole = result.sharding.mesh, not any((*inner, *rhs.sharding.spec))
    is_plain = given["batch_group_count"] == 1 and given["out_sharding"] is None
    return is_plain and is_whole and mesh.explicit_axes == mesh.axis_names


def _restated(given: dict[str, Any], dtype: Any, settings: int, lhs: Array, rhs: Array) -> Array:
    """Convolve with the axes in the order N, C, spatial, except for the pass itself."""
    lhs_axes, rhs_axes, result_axes = given["dimension_numbers"]
    x, w = _as_operands(lhs.transpose(lhs_axes), rhs.transpose(rhs_axes), dtype)
    if (parts := given["batch_group_count"]) > 1:
        x = merge_axis(x.reshape(parts, -1, *x.shape[1:]), 0, 1)
    if is_complex := dtype.kind == "c":
        x, w = _as_real(x, w)
    options = Options(
        NHWC if is_complex or lhs_axes[1] > 1 else NCHW,
        tuple((int(before), int(after)) for before, after in given["padding"]),
        tuple(map(int, given["window_strides"])),
        tuple(map(int, given["rhs_dilation"])),
        int(given["feature_group_count"] * parts),
        given["precision"] if isinstance(given["precision"], tuple) else None,
        settings,
    )
    spread = tuple(map(int, given["lhs_dilation"]))
    y = _transposed(x, w, options, spread) if max((1, *spread)) > 1 else _forward(x, w, options)
    if is_complex:
        pairs = y.reshape(y.shape[0], -1, 2, *y.shape[2:])
        y = lax.complex(*jnp.unstack(pairs, axis=2))
    return y.transpose(np.argsort(result_axes))


def _as_operands(x: Array, w: Array, dtype: Any) -> list[Array]:
    """Give both the result's dtype. Under ``shard_map``, both must vary along the same axes."""
    arrays = [array if array.dtype == dtype else array.astype(dtype) for array in (x, w)]
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    return [
        lax.pcast(array, tuple(sorted(others - own, key=str)), to="varying")
        for array, own, others in zip(arrays, varying, varying[::-1], strict=True)
    ]


def _as_real(x: Array, w: Array) -> tuple[Array, Array]:
    """Return the operands of the real problem that ``conv/complex.py`` describes."""

    def in_turn(even: Array, odd: Array, axis: int) -> Array:
        return merge_axis(jnp.stack([even, odd]), 0, axis, even.shape[axis])

    rows = in_turn(w.real, -w.imag, 1), in_turn(w.imag, w.real, 1)
    return in_turn(x.real, x.imag, 1), in_turn(*rows, 0)


def _forward(x: Array, w: Array, options: Options) -> Array:
    axes = zip(
        x.shape[2:], w.shape[2:], options.padding, options.stride, options.dilation, strict=True
    )
    shape = (x.shape[0], w.shape[0], *(output_size(*axis) for axis in axes))
    x = _padded(x, [(min(before, 0), min(after, 0)) for before, after in options.padding])
    padding = tuple((max(before, 0), max(after, 0)) for before, after in options.padding)
    return _in_memory_order("y", shape, options._replace(padding=padding), x=x, w=w)


def _transposed(x: Array, w: Array, options: Options, spread: Shape) -> Array:
    """Convolve a dilated input, as the backward-data pass whose stride is that dilation."""
    sizes, padding, zeros = [], [], []
    for size, step, taps, dilation, (low, high) in zip(
        x.shape[2:], spread, w.shape[2:], options.dilation, options.padding, strict=True
    ):
        reach = span(taps, dilation) - 1
        # Results that read only padding are added afterwards, unless they are under a stride.
        zeros.append((max(low - reach, 0), max(high - reach - (step - 1), 0)))
        padding.append((max(reach - low, 0), max(reach - high, 0)))
        sizes.append(span(size, step) + low + high - reach - sum(zeros[-1]))
    shape = (x.shape[0], w.shape[0], *sizes)
    grouped = w.reshape(options.groups, -1, *w.shape[1:]).swapaxes(1, 2)
    w = lax.rev(grouped.reshape(x.shape[1], -1, *w.shape[2:]), range(2, w.ndim))
    backward = options._replace(padding=tuple(padding), stride=spread)
    y = _padded(_in_memory_order("x", shape, backward, y=x, w=w), zeros)
    return lax.slice(y, (0,) * y.ndim, y.shape, (1, 1, *options.stride))


def _padded(array: Array, padding: list[tuple[int, int]]) -> Array:
    """Add zeros around the spatial axes. Negative padding cuts cells off."""
    if not any(map(any, padding)):
        return array
    pairs = ((0, 0), (0, 0), *padding)
    return lax.pad(array, jnp.zeros_like(array, shape=()), [(*pair, 0) for pair in pairs])


def _in_memory_order(role: str, shape: Shape, options: Options, **operands: Array) -> Array:
    axes, order = tuple(range(len(shape))), options.order
    moved = {name: array.transpose(from_logical(axes, order)) for name, array in operands.items()}
    result = compute(role, from_logical(shape, order), options, **moved)
    return result.transpose(to_logical(axes, order))
