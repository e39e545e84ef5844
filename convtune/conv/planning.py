"""The plans that users hold: a convolution with its algorithm chosen, to call many times."""

from functools import partial
from typing import Any

from convtune import backends, config
from convtune.backends.base import Backend
from convtune.backends.device import Array
from convtune.conv.arguments import (
    LAYOUT,
    MODE,
    ONE,
    ZERO,
    Descriptions,
    Given,
    check_destination,
    checked_activation,
    convolution,
    describe_all,
    is_scaling_number,
    quantization,
    residual_scale,
    scalar,
    scalar_or_scales,
    with_native_arrays,
)
from convtune.conv.calls import NAMES, bind
from convtune.conv.frozen_filter import kept_scales
from convtune.conv.plan import ArrayPlan, array_plan
from convtune.core.dtypes import numpy_dtype
from convtune.core.measurement import Measurement
from convtune.core.problem import (
    BACKWARD_DATA,
    BACKWARD_FILTER,
    DEFAULT_SLOPE,
    FORWARD,
    Shape,
    dense_strides,
)
from convtune.core.quantization import Quantization
from convtune.core.strides import check_layout, from_logical, to_logical
from convtune.descriptors import (
    ConvolutionDescriptor,
    FilterDescriptor,
    TensorDescriptor,
    checked_shape,
)
from convtune.errors import ArgumentError, ArgumentTypeError
from convtune.interop.arrays import Description, describe
from convtune.interop.foreign import takes_foreign_arrays
from convtune.tuning.select.selection import Query, Selection
from convtune.tuning.tuner import tuner

_Descriptor = TensorDescriptor | FilterDescriptor
_MOST_SIGNATURES = 32


class Plan:
    """A convolution with its algorithm chosen. Call it with arrays, from any thread.

    Make one with ``plan_forward``, ``plan_backward_data`` or ``plan_backward_filter``. A plan
    holds no operands.
    """

    def __init__(self, plan: ArrayPlan, algorithm: str | None, given: Given) -> None:
        self._call, self._settings = plan.call, config.current()
        backend = backends.for_call(plan.call.backend)
        self._selection = _choose(backend, plan, algorithm).pinned()
        automatic = algorithm is None and self._settings.threads is None
        # The count of CPU threads that the choice assumes; 0 on a GPU, or if the caller chose.
        self._threads: int = getattr(backend, "threads", 0) if automatic else 0
        self._follows_tuner = algorithm is None and self._settings.tunes_gradually
        self._backend = backend
        *_, self._alpha, self._beta = given
        if self._call.problem.epilogue.scales:
            self._alpha = kept_scales(self._call.backend, self._alpha, self._call.problem.dtype)
        # These are not in ``tuner.plans``, which would keep this plan alive after its last use.
        self._by_signature: dict[tuple[Descriptions, Backend | None], ArrayPlan] = {}

    @property
    def algorithm(self) -> str:
        return self._selection.candidate.name

    @property
    def workspace(self) -> int:
        """The bytes that each call allocates beside its result."""
        return self._selection.candidate.workspace

    @property
    def measurements(self) -> tuple[Measurement, ...]:
        """The search that the choice was made from; empty if nothing was timed."""
        return self._selection.measurements

    @property
    def source(self) -> str:
        """``"tuned"``, ``"cache"``, ``"nearest"``, ``"heuristic"`` or ``"forced"``."""
        return self._selection.source

    def __repr__(self) -> str:
        return f"<Plan {self._call.tuned} on {self._call.backend.name}: {self.algorithm}>"

    def _run(self, given: Given) -> Array:
        arrays = describe_all(self._call.names, given)
        if arrays is None:
            return with_native_arrays(self._run, self._call.names, given)
        fewer = self._threads > 1 and (host := backends.host()).threads < self._threads
        signature = arrays, host if fewer else None
        plan = self._by_signature.get(signature)
        if plan is None:
            if len(self._by_signature) >= _MOST_SIGNATURES:
                self._by_signature.clear()
            plan = self._by_signature[signature] = self._bound(*signature)
        _, _, _, z, out, _, beta = given
        if beta or out is not None:
            check_destination(out, z, beta)
        return plan.run(given)

    def _bound(self, arrays: Descriptions, fewer_threads: Backend | None) -> ArrayPlan:
        """Plan a call on such arrays. If the program now allows fewer threads, choose again."""
        binding = bind(self._call, arrays)
        if fewer_threads is None:
            return ArrayPlan(binding, self._current_selection)
        # A plan never waits for a search.
        settings = self._settings._replace(on_miss="gradual" if self._follows_tuner else "nearest")
        return ArrayPlan(binding, partial(tuner.select, fewer_threads, self._call.tuned, settings))

    def _current_selection(self) -> Selection:
        """A plan keeps its choice, except that gradual tuning may replace it."""
        if self._follows_tuner:
            self._selection = tuner.select(self._backend, self._call.tuned, self._settings)
        return self._selection


class ForwardPlan(Plan):
    _takes_z = False

    def __call__(
        self,
        x: Array,
        w: Array,
        bias: Array | None = None,
        z: Array | None = None,
        out: Array | None = None,
    ) -> Array:
        if (bias is not None) != self._call.problem.epilogue.bias:
            made = "with a bias, and none was given" if bias is None else "without a bias"
            raise ArgumentError(f"this plan was made {made}")
        if z is not None and not self._takes_z:
            raise ArgumentError("this plan was made without z or beta, and would ignore z")
        return self._run((x, w, bias, z, out, self._alpha, self._beta))


class BackwardDataPlan(Plan):
    def __call__(self, dy: Array, w: Array, out: Array | None = None) -> Array:
        return self._run((dy, w, None, None, out, self._alpha, self._beta))


class BackwardFilterPlan(Plan):
    def __call__(self, x: Array, dy: Array, out: Array | None = None) -> Array:
        return self._run((x, dy, None, None, out, self._alpha, self._beta))


@takes_foreign_arrays
def plan_forward(
    x: Array | TensorDescriptor,
    w: Array | FilterDescriptor,
    conv: ConvolutionDescriptor | None = None,
    *,
    algorithm: str | None = None,
    device: str | None = None,
    bias: Array | TensorDescriptor | None = None,
    activation: str | None = None,
    negative_slope: float = DEFAULT_SLOPE,
    z: Array | TensorDescriptor | None = None,
    alpha: float | Array = 1.0,
    beta: float | None = None,
    padding: Any = ZERO,
    stride: Any = ONE,
    dilation: Any = ONE,
    groups: int = ONE,
    mode: str = MODE,
    layout: str = LAYOUT,
    dtype: Any = None,
    x_zero_point: int = ZERO,
    y_zero_point: int = ZERO,
    out: Array | TensorDescriptor | None = None,
) -> ForwardPlan:
    """Choose the algorithm for ``conv_forward`` now, and return a plan to call many times.

    Parameters
    ----------
    x, w, bias, z, out : array or descriptor
        As in ``conv_forward``. Only their shapes, dtypes, strides and device are used.
    algorithm : str, optional
        The name of a candidate to run, in place of the tuned choice.
    device : str, optional
        "cpu" or "cuda:N". The default is the arrays' device, or "cpu" for descriptors alone.
    conv, activation, negative_slope, alpha, beta, padding, stride, dilation, groups, mode, layout
        As in ``conv_forward``. They are fixed for all of the plan's calls. If ``alpha`` is an
        array, the plan keeps its own copy.
    dtype, x_zero_point, y_zero_point
        As in ``conv_forward``, for 8-bit operands. They are fixed too.

    Returns
    -------
    Plan
        Call it as ``plan(x, w, bias=None, z=None, out=None)``.

    Examples
    --------
    >>> import numpy as np, convtune as ct
    >>> x, w = np.ones((2, 3, 8, 8), "float32"), np.ones((4, 3, 3, 3), "float32")
    >>> plan = ct.plan_forward(x, w, padding=1)
    >>> plan(x, w).shape
    (2, 4, 8, 8)
    """
    conv = convolution(conv, padding, stride, dilation, groups, mode)
    given = (x, w, bias, z, out, scalar_or_scales(alpha), residual_scale(beta, z))
    function = checked_activation(activation, negative_slope)
    numbers = quantization(dtype, x_zero_point, y_zero_point, alpha, beta)
    prepared = _settle(FORWARD, conv, layout, device, given, None, function, numbers)
    plan = ForwardPlan(prepared, algorithm, given)
    plan._takes_z = z is not None or beta is not None
    return plan


@takes_foreign_arrays
def plan_backward_data(
    dy: Array | TensorDescriptor,
    w: Array | FilterDescriptor,
    x_shape: Shape,
    conv: ConvolutionDescriptor | None = None,
    *,
    algorithm: str | None = None,
    device: str | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    padding: Any = ZERO,
    stride: Any = ONE,
    dilation: Any = ONE,
    groups: int = ONE,
    mode: str = MODE,
    layout: str = LAYOUT,
    out: Array | TensorDescriptor | None = None,
) -> BackwardDataPlan:
    """Choose the algorithm for ``conv_backward_data`` now, and return a plan.

    Parameters
    ----------
    dy, w, out : array or descriptor
        As in ``conv_backward_data``, which also describes the other arguments.
    algorithm, device : str, optional
        As in ``plan_forward``.

    Returns
    -------
    Plan
        Call it as ``plan(dy, w, out=None)``.

    Examples
    --------
    >>> import numpy as np, convtune as ct
    >>> x, w = np.ones((2, 3, 8, 8), "float32"), np.ones((4, 3, 3, 3), "float32")
    >>> dy = ct.conv_forward(x, w)
    >>> ct.plan_backward_data(dy, w, x.shape)(dy, w).shape
    (2, 3, 8, 8)
    """
    conv = convolution(conv, padding, stride, dilation, groups, mode)
    given = (dy, w, None, None, out, scalar(alpha, "alpha"), scalar(beta, "beta"))
    prepared = _settle(
        BACKWARD_DATA, conv, layout, device, given, checked_shape(x_shape, "x_shape")
    )
    return BackwardDataPlan(prepared, algorithm, given)


@takes_foreign_arrays
def plan_backward_filter(
    x: Array | TensorDescriptor,
    dy: Array | TensorDescriptor,
    w_shape: Shape,
    conv: ConvolutionDescriptor | None = None,
    *,
    algorithm: str | None = None,
    device: str | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    padding: Any = ZERO,
    stride: Any = ONE,
    dilation: Any = ONE,
    groups: int = ONE,
    mode: str = MODE,
    layout: str = LAYOUT,
    out: Array | FilterDescriptor | None = None,
) -> BackwardFilterPlan:
    """Choose the algorithm for ``conv_backward_filter`` now, and return a plan.

    Parameters
    ----------
    x, dy, out : array or descriptor
        As in ``conv_backward_filter``, which also describes the other arguments.
    algorithm, device : str, optional
        As in ``plan_forward``.

    Returns
    -------
    Plan
        Call it as ``plan(x, dy, out=None)``.

    Examples
    --------
    >>> import numpy as np, convtune as ct
    >>> x, w = np.ones((2, 3, 8, 8), "float32"), np.ones((4, 3, 3, 3), "float32")
    >>> dy = ct.conv_forward(x, w)
    >>> ct.plan_backward_filter(x, dy, w.shape)(x, dy).shape
    (4, 3, 3, 3)
    """
    conv = convolution(conv, padding, stride, dilation, groups, mode)
    given = (x, dy, None, None, out, scalar(alpha, "alpha"), scalar(beta, "beta"))
    prepared = _settle(
        BACKWARD_FILTER, conv, layout, device, given, checked_shape(w_shape, "w_shape")
    )
    return BackwardFilterPlan(prepared, algorithm, given)


def _choose(backend: Backend, plan: ArrayPlan, algorithm: str | None) -> Selection:
    if not isinstance(algorithm, str | None):
        raise ArgumentTypeError(f"algorithm is a {type(algorithm).__name__}; expected its name")
    with backend.active():
        if algorithm is None or plan.call.problem.empty:
            return plan.select()
        return Query(backend, plan.call.tuned, config.current()).forced(algorithm)


def _settle(
    pass_: str,
    conv: ConvolutionDescriptor,
    layout: str,
    device: str | None,
    given: Given,
    shape: Shape | None,
    activation: tuple[str | None, float] = (None, DEFAULT_SLOPE),
    numbers: Quantization | None = None,
) -> ArrayPlan:
    *values, alpha, beta = given
    names = NAMES[pass_]
    parts = dict(zip((*names, "bias", "z", "out"), values, strict=True))
    if type(alpha) is not float:
        parts["alpha"] = alpha
    layout, backend = _layout(parts, layout), _backend(parts, device)
    w_shape = shape if pass_ == BACKWARD_FILTER else getattr(parts["w"], "shape", ())

    def described(name: str, part: Any) -> Description | None:
        if isinstance(part, _Descriptor):
            return _describe_descriptor(part, backend, len(w_shape or ()))
        return None if part is None and name not in names else describe(part, name)

    scaled = is_scaling_number(alpha)
    request = (pass_, conv, layout, shape, scaled, beta != 0, *activation, names, numbers)
    arrays, backend = tuple(map(described, parts, parts.values())), backends.for_call(backend)
    plan: ArrayPlan = tuner.plans(array_plan, request, arrays, backend, config.current())
    return plan


def _layout(parts: dict[str, Any], layout: str) -> str:
    """Return the call's layout. Descriptors state their own, so the keyword is optional."""
    stated = {} if layout is LAYOUT else {"layout": check_layout(layout)}
    stated |= {
        k: part.layout for k, part in parts.items() if isinstance(part, _Descriptor) and k != "bias"
    }
    if len(set(stated.values())) > 1:
        listing = ", ".join(f"{name} says {value}" for name, value in stated.items())
        raise ArgumentError(f"a convolution has one layout, but {listing}")
    return next(iter(stated.values()), check_layout(layout))


def _backend(parts: dict[str, Any], device: str | None) -> Backend:
    arrays = {
        k: part
        for k, part in parts.items()
        if part is not None and not isinstance(part, _Descriptor)
    }
    found = {name: describe(array, name)[3] for name, array in arrays.items()}
    if device is None:
        return next(iter(found.values()), backends.host(1))
    backend = backends.for_call(backends.by_name(device), 1)
    for name, other in found.items():
        if other is not backend:
            raise ArgumentError(f"device is {device!r}, but {name} is on {other.name}")
    return backend


def _describe_descriptor(part: _Descriptor, backend: Backend, rank: int) -> Description:
    """Describe the dense, aligned array that a descriptor stands for, given the filter's rank."""
    dtype, batched = numpy_dtype(part.dtype), len(part.shape) == rank and rank > 1
    steps = dense_strides(to_logical(part.shape, part.layout, batched), part.order)
    strides = tuple(step * dtype.itemsize for step in from_logical(steps, part.layout, batched))
    return part.shape, strides, dtype, backend, True
