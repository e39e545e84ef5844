"""Every private name of PyTorch that convtune uses. After a new release, check this file first."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import Context
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch._subclasses import fake_tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad, profiler
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode", "fake_tensor", "pytree"]

_C: Any = torch._C
_UPSAMPLINGS = [
    *(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
    *(
        f"{kind}{rank}d"
        for kind in ("upsample_nearest", "_upsample_nearest_exact")
        for rank in "123"
    ),
]
TRACING_TENSORS = (fake_tensor.FakeTensor, FunctionalTensor)
has_storage: Callable[[Tensor], bool] = _C._has_storage
is_zero_tensor = Tensor._is_zerotensor  # autograd's zeros, which have no memory
is_batched_gradient: Callable[[Tensor], bool] = _C._functorch.is_legacy_batchedtensor
any_requires_grad: Callable[..., bool] = _C._any_requires_grad
any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
fp32_precision: Callable[[str, str], str] = _C._get_fp32_precision_getter
# ``torch.empty_strided(shape, strides, dtype=dtype)`` in half the time. Inductor uses it.
empty_on_cpu: Callable[..., Tensor] = _C._dynamo.guards._empty_strided_cpu
_compiler_callback = _C._dynamo.eval_frame.get_eval_frame_callback


def current_stream(index: int) -> int:
    stream: int = _C._cuda_getCurrentRawStream(index)
    return stream


def empties_cache_after_search() -> bool:
    """PyTorch frees its cached blocks after a search, unless its compiler has turned that off."""
    return bool(torch.cuda.is_initialized() and _C._cuda_get_conv_benchmark_empty_cache())  # type: ignore[no-untyped-call]


def kernel_flags() -> tuple[Any, ...]:
    """Return the flags that decide which of PyTorch's own kernels a model runs on a GPU."""
    return (
        fp32_precision("cuda", "matmul"),
        _C._get_cudnn_enabled(),
        _C._get_cublas_allow_fp16_accumulation(),
        _C._get_cublas_allow_fp16_reduced_precision_reduction(),
        _C._get_cublas_allow_bf16_reduced_precision_reduction(),
        _C._get_flash_sdp_enabled(),
        _C._get_mem_efficient_sdp_enabled(),
        _C._get_cudnn_sdp_enabled(),
        _C._get_math_sdp_enabled(),
    )


def end_allocating_to_pool(index: int, pool: Any) -> None:
    _C._cuda_endAllocateToPool(index, pool)


def launch_nothing() -> None:
    """Enqueue a kernel that ends at once. PyTorch warns of a graph that has none."""
    torch.cuda._sleep(1)  # type: ignore[no-untyped-call]


def deterministic() -> bool:
    return bool(_C._get_cudnn_deterministic() or _C._get_deterministic_algorithms())


def backward_context() -> Context | None:
    """On a thread of autograd, return the context that called ``backward``; None before 2.13."""
    context = _C._get_obj_in_tls("context") if _C._is_key_in_tls("context") else None
    return context if isinstance(context, Context) else None


def transform_is_active() -> bool:
    """Tell whether ``torch.func``, forward-mode autograd or ``torch.jit.trace`` is at work."""
    return bool(
        _C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
    )


def in_forward_mode() -> bool:
    return bool(forward_ad._current_level >= 0)


def has_tangent(tensor: Tensor) -> bool:
    """Inside a ``Function`` tangents are off, and under a dispatch mode PyTorch fails to look."""
    if not (in_forward_mode() and _C._is_fwd_grad_enabled()):
        return False
    return forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def is_functionalizing() -> bool:
    """Tell whether ``torch.func.functionalize`` is at work, under which no ``Function`` runs."""
    kinds = [level.key() for level in _C._functorch.get_interpreter_stack() or ()]
    return _C._functorch.TransformType.Functionalize in kinds


def compiles_without_tangents() -> bool:
    """Tell whether a graph is being compiled inside a ``dual_level`` that its caller entered.

    Tracing then sees no tangent, though the graph's operators will get dual tensors.
    """
    is_lowering = _C._get_dispatch_mode(_C._TorchDispatchModeKey.FUNCTIONAL) is not None
    return is_lowering and in_forward_mode()


def with_fixed_sizes(tensor: Tensor) -> Tensor:
    """Let ``torch.compile`` make a graph for just this tensor's sizes."""
    if not torch.compiler.is_dynamo_compiling():
        return tensor
    torch._dynamo.mark_static(tensor)
    return tensor.clone()  # the tensor itself keeps its symbols


def traced_by_running(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Let ``torch.compile`` record the operators that a function calls, and not read its code."""
    return torch._dynamo.nonstrict_trace(function) if torch.compiler.is_compiling() else function


@contextmanager
def nesting_tangents(saved: Any) -> Iterator[list[Tensor]]:
    """Let outer forward modes see a ``Function.jvp``. Give its tensors without its own tangents."""
    with forward_ad._set_fwd_grad_enabled(True):
        unpack: Any = forward_ad.unpack_dual
        # There is only one level. A compiled graph enters it without telling ``forward_ad``.
        yield [unpack(tensor, level=0).primal for tensor in saved]


def is_observed() -> bool:
    """Tell whether a mode, a transform, the compiler or the profiler is active."""
    return bool(
        _C._len_torch_dispatch_stack()
        or _C._is_torch_function_mode_enabled()
        or _C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _C._is_tracing()
        or _compiler_callback()
        or profiler._is_profiler_enabled
    )


def is_intercepted() -> bool:
    """Like ``is_observed``, but the profiler does not count."""
    return bool(sees_operators() or _C._is_torch_function_mode_enabled() or _compiler_callback())


def packs_saved_tensors() -> bool:
    """Tell whether a checkpoint, or other hooks, take what autograd saves."""
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_as_made(tensor: Tensor) -> bool:
    """Tell whether a result has not been written to, and no hook waits for its gradient."""
    return tensor._version == 0 and not tensor._backward_hooks and not tensor.retains_grad


def is_profiling() -> bool:
    return bool(profiler._is_profiler_enabled)


def hidden_from_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that ``torch.compile`` does not trace into."""
    hidden = _disable_dynamo(function)
    # Calling ``hidden`` imports the compiler, which takes seconds, so do that only if it is there.

    def call(*args: Any, **kwargs: Any) -> Any:
        return (hidden if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return call


def direct_apply(function: Any) -> Callable[..., Any]:
    """Return an autograd function's ``apply``, without its Python checks for ``torch.func``."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply


def uncompiled(module: nn.Module) -> nn.Module | None:
    """Return the module that a result of ``torch.compile`` wraps, or None for any other module."""
    return dict(module.named_children()).get("_orig_mod")


def compiler_name(module: nn.Module) -> str | None:
    """Return the name of the back end of a result of ``torch.compile``, or else None."""
    backend = getattr(vars(module).get("dynamo_ctx"), "callback", None)
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend  # type: ignore[union-attr]
    return getattr(backend, "compiler_name", None)


def drop_compiled_call(module: nn.Module) -> None:
    """Undo ``module.compile()`` on a copy, where the compiled call still runs the original."""
    vars(module).pop("_compiled_call_impl", None)


def is_convolution_layer(module: nn.Module) -> bool:
    """Tell whether a module is any of PyTorch's convolutions, quantized ones included."""
    return any(
        base.__name__ == "_ConvNd" and base.__module__.startswith("torch.")
        for base in type(module).__mro__
    )


def padded_input(layer: Any, x: Tensor) -> Tensor:
    """Pad the input of a layer whose ``padding_mode`` is not ``"zeros"``."""
    return nn.functional.pad(x, layer._reversed_padding_repeated_twice, mode=layer.padding_mode)


def output_padding(layer: Any, x: Tensor, output_size: list[int], rank: int) -> list[int]:
    """Return the ``output_padding`` that gives a transposed layer the wanted output size."""
    geometry = layer.stride, layer.padding, layer.kernel_size, rank, layer.dilation
    extra: list[int] = layer._output_padding(x, output_size, *geometry)
    return extra


# Graphs of ATen operators.


def operator_name(target: Any) -> str:
    """Return a node's operator as in ``"aten::relu"``, or an empty string for other targets."""
    return str(target._schema.name) if isinstance(target, torch._ops.OpOverload) else ""


def operator_path(target: Any) -> str:
    """Return an operator's place under ``torch.ops``, or an empty string for any other value."""
    if has_subgraphs(target):
        return f"higher_order.{target.name()}"
    return str(target) if isinstance(target, torch._ops.OpOverload) else ""


def define_quantizing_operators() -> None:
    """PyTorch has the operators of torchao's quantized graphs, but defines them only on demand."""
    import torch.ao.quantization.fx._decomposed  # noqa: F401


def parameters(operator: Any) -> dict[str, Any]:
    """Return an operator's parameters in order, each with its default."""
    return {argument.name: argument.default_value for argument in operator._schema.arguments}


def may_alias(operator: Any) -> bool:
    return any(argument.alias_info for argument in operator._schema.arguments)


def writes_arguments(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and bool(target._schema.is_mutable)


def written_arguments(target: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments that a call may write to. Batch norm's schema omits its statistics."""
    declared = target._schema.arguments if operator_name(target) else []
    return [
        args[at] if at < len(args) else kwargs.get(argument.name)
        for at, argument in enumerate(declared)
        if argument.is_write or argument.name.startswith("running_")
    ]


def has_subgraphs(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def sibling(operator: Any, name: str) -> Any:
    """Return the ATen operator of another name that has the same parameters, or None."""
    other = getattr(getattr(torch.ops.aten, name, None), operator._overloadname, None)
    return other if other is not None and parameters(other) == parameters(operator) else None


def size_hint(size: Any) -> int:
    """Return a size as it was for the example inputs, or 0 if it depends on their values."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else int(size)


def aliases(a: Tensor, b: Tensor) -> bool:
    """Tell whether two tensors have the same storage."""
    return has_storage(a) and has_storage(b) and bool(_C._is_alias_of(a, b))


def version(tensor: Tensor) -> int:
    """Return a count that each write in place raises."""
    return 0 if tensor.is_inference() else int(tensor._version)


def derived_attributes(module: nn.Module) -> set[str]:
    """Return the attributes that PyTorch itself computes from a layer's weights at every call."""
    names = {"_flat_weights", "_flat_weight_refs"} if isinstance(module, nn.RNNBase) else set()
    for hook in vars(module).get("_forward_pre_hooks", {}).values():
        if isinstance(hook, (WeightNorm, SpectralNorm)):
            names.add(hook.name)
        elif isinstance(hook, BasePruningMethod):
            names.add(hook._tensor_name)
    return names


def is_hook_table(attribute: str) -> bool:
    return attribute.startswith("_") and attribute.endswith("_hooks")


def loading_code(module: nn.Module) -> list[Any]:
    """Return the functions that take part in loading a module's own part of a ``state_dict``."""
    before = [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]
    after = module._load_state_dict_post_hooks.values()
    return [module._load_from_state_dict, module.load_state_dict, *before, *after]


def global_hooks() -> list[Any]:
    """Return the hooks that run for every module."""
    hooks = nn.modules.module
    return [*hooks._global_forward_pre_hooks.values(), *hooks._global_forward_hooks.values()]


def pre_hooks(module: nn.Module, kind: type | None = None) -> dict[int, Any]:
    """If there are none, they become a dict of ``kind``. Otherwise handles refer to the old one."""
    if kind is not None and not module._forward_pre_hooks:
        module._forward_pre_hooks = kind()
    return module._forward_pre_hooks


def count_hooks(module: nn.Module) -> int:
    """Count the hooks that a call of a module runs, forward and backward."""
    own = module._forward_pre_hooks, module._forward_hooks
    backward = module._backward_pre_hooks, module._backward_hooks
    hooks = nn.modules.module
    shared = global_hooks(), hooks._global_backward_pre_hooks, hooks._global_backward_hooks
    return sum(map(len, (*own, *backward, *shared)))


def keeping_signature(exported: Any) -> AbstractContextManager[Any]:
    """In this block, an exported program follows the replacement of its graph's outputs."""
    hook = exported.graph_signature.get_replace_hook()
    block: AbstractContextManager[Any] = exported.graph_module._set_replace_hook(hook)
    return block


def sizes_may_be_one(allowed: bool) -> AbstractContextManager[Any]:
    """In this block, export notes a model's branch on a free size of 1, and assumes no other."""
    from torch.fx.experimental import _config

    block: AbstractContextManager[Any] = _config.patch(backed_size_oblivious=allowed)  # type: ignore[attr-defined]
    return block


def with_dynamic_shapes(
    model: nn.Module, call: Any, stand_in: Any, dynamic_shapes: Any
) -> list[tuple[Any, Any]]:
    """Check ``dynamic_shapes`` for (args, kwargs), and pair it with a stand-in's leaves."""
    from torch.export.dynamic_shapes import (
        _check_dynamic_shapes,
        _combine_args,
        _IntWrapper,
        _tree_map_with_path,
    )

    if hasattr(dynamic_shapes, "dynamic_shapes"):  # a ShapesCollection or AdditionalInputs
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, *call)
    wrapped = pytree.tree_map_only(lambda leaf: type(leaf) is int, _IntWrapper, call)
    _check_dynamic_shapes(_combine_args(model, *wrapped), dynamic_shapes)
    named: Any = _combine_args(model, *stand_in)
    if not isinstance(dynamic_shapes, dict):
        named = type(dynamic_shapes)(named.values())
    pairs: list[tuple[Any, Any]] = []
    _tree_map_with_path(lambda _, *pair: pairs.append(pair), named, dynamic_shapes)
    return pairs


def size_conditions(sizes: list[Any]) -> list[str]:
    """Return what tracing assumed about symbolic sizes, as Python. ``L['3']`` is the fourth."""
    from torch._dynamo.source import LocalSource

    if not sizes:
        return []
    shapes, formulas = sizes[0].node.shape_env, list(map(formula, sizes))
    # A size such as 2 * Dim("h") has a symbol that is no size itself, so solve for that.
    roots = {}
    for at, size in enumerate(formulas):
        for root in size.free_symbols.difference(formulas):
            roots[root] = f"((L['{at}'] - {size.subs(root, 0)}) // {size.coeff(root)})"
    extra = [shapes.create_symintnode(root, hint=None) for root in roots]
    sources = [LocalSource(str(at)) for at in range(len(sizes) + len(extra))]
    conditions: list[str] = shapes.produce_guards(sizes + extra, sources)
    for at, solved in enumerate(roots.values(), len(sizes)):
        conditions = [text.replace(f"L['{at}']", solved) for text in conditions]
    return conditions


def condition_functions() -> dict[str, Any]:
    """Return the names that ``size_conditions`` may use."""
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    return dict(SYMPY_INTERP)


def example_values(size: Any) -> dict[Any, Any]:
    """Return the example's value for each symbol of the trace that a symbolic size belongs to."""
    shapes = size.node.shape_env
    return {symbol: int(value) for symbol, value in shapes.backed_var_to_val.items()}


def formula(size: Any) -> Any:
    """Return a symbolic size as an expression of SymPy."""
    return size.node.expr


class Examples:
    """Makes the values without data that the nodes of one graph have in ``meta["val"]``."""

    def __init__(self) -> None:
        self._mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
        self._sizes: dict[int, Any] = {}

    @property
    def _shapes(self) -> Any:
        """This imports the compiler, which takes seconds, so a graph of fixed sizes has none."""
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        if self._mode.shape_env is None:
            self._mode.shape_env = ShapeEnv(specialize_zero_one=False, duck_shape=False)
        return self._mode.shape_env

    def size(self, number: int, hint: int) -> Any:
        """Return the same free size for the same number. ``hint`` is as ``size_hint`` gives it."""
        from torch._dynamo.source import ConstantSource

        if number not in self._sizes and hint:
            symbol = self._shapes.create_unspecified_symbol(hint, ConstantSource(f"size{number}"))
            self._sizes[number] = self._shapes.create_symintnode(symbol, hint=hint)
        elif number not in self._sizes:
            self._sizes[number] = self._shapes.create_unbacked_symint()
            torch._check(self._sizes[number] >= 0)  # type: ignore[no-untyped-call]
        return self._sizes[number]

    def number(self, is_bool: bool) -> Any:
        shapes = self._shapes
        return shapes.create_unbacked_symbool() if is_bool else shapes.create_unbacked_symfloat()

    def tensor(self, shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        # A guard could fix a free size at the example's.
        with self._shapes.suppress_guards() if self._sizes else nullcontext():
            blank = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            return fake_tensor.FakeTensor(self._mode, blank, device)


def through_aten(module: Any, inputs: list[Any], compile_: Callable[..., Any]) -> Any:
    """Lower a graph of ``torch.compile`` to ATen operators, and compile that.

    Only the new graph's last nodes change tensors in place, and those are its inputs.
    """
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch._aot_autograd.utils import make_boxed_func

    def unchanged(lowered: Any, _: Any) -> Any:
        return make_boxed_func(lowered.forward)

    def for_inference(lowered: Any, _: Any) -> Any:
        return make_boxed_func(compile_(lowered))

    compilers = {"fw_compiler": unchanged, "inference_compiler": for_inference}
    with _whole_upsampling():
        return aot_autograd(**compilers, keep_inference_input_mutations=True)(module, inputs)


@contextmanager
def _whole_upsampling() -> Iterator[None]:
    """Trace each upsampling as one operator.

    PyTorch takes it apart for Inductor, into dozens of operators. Run one by one they are several
    times as slow, and where a factor leaves a size as it is, they give other values than eager.
    """
    keys = _C.DispatchKey.Autograd, _C.DispatchKey.CompositeImplicitAutograd
    packets = [getattr(torch.ops.aten, name) for name in _UPSAMPLINGS]
    kernels = {op: op.py_kernels for packet in packets for op in (packet.default, packet.vec)}
    try:
        for packet in packets:
            whole, by_lists = packet.default, packet.vec
            whole.py_kernels = {k: v for k, v in kernels[whole].items() if k not in keys}
            upsample = partial(_upsample, whole, kernels[by_lists][keys[0]])
            by_lists.py_kernels = kernels[by_lists] | dict.fromkeys(keys, upsample)
        for op in kernels:
            op._dispatch_cache.clear()
        yield
    finally:
        for op, own in kernels.items():
            op.py_kernels = own
            op._dispatch_cache.clear()


def _upsample(whole: Any, in_parts: Any, x: Tensor, sizes: Any, *options: Any) -> Any:
    """Call the operator that takes sizes, given the arguments of the one that may take factors."""
    from torch._decomp.decompositions import upsample_compute_output_size
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    if not guard_or_false(x.numel() > 0):  # PyTorch cannot trace the whole operator then
        return in_parts(x, sizes, *options)
    *corners, factors = options
    sizes = upsample_compute_output_size(x.shape, sizes, factors)  # type: ignore[no-untyped-call]
    return whole(x, sizes, *corners, *(factors or ()))


def without_autocast() -> AbstractContextManager[Any]:
    guard: AbstractContextManager[Any] = _C._DisableAutocast()
    return guard


def sees_operators() -> bool:
    """Tell whether a dispatch mode, a transform or a tracer must see each operator of a graph."""
    for level in range(_C._len_torch_dispatch_stack()):
        # This mode surrounds the first call of every compiled graph, and checks only for aliases.
        if type(_C._get_dispatch_stack_at(level)).__name__ != "_AnalyzeCustomOpInputOutputMode":
            return True
    return transform_is_active()
