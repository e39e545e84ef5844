"""Batched linear algebra as PyTorch operators.

Their gradients are computed with the same operators, so derivatives of any order work.

>>> import torch, convtune.torch
>>> convtune.torch.solve(2 * torch.eye(2), torch.tensor([2.0, 6.0]))
tensor([1., 3.])
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

import convtune as ct
from convtune import config
from convtune.errors import ArgumentError, suggestion
from convtune.interop import tensors, torch_internals
from convtune.linalg.formulas import Formulas
from convtune.linalg.status import positions, require_waiting
from convtune.torch import flags, forward_mode
from convtune.torch.cofactors import (
    cofactors,
    cofactors_change,
    is_well_conditioned,
    trace,
    widened,
)
from convtune.torch.operators import autocast, define, has_kernels, save_operands, serves

_Factors = tuple[Tensor, Tensor]


class _LinAlgError(ct.linalg.LinAlgError, torch.linalg.LinAlgError):  # type: ignore[misc,name-defined]
    """A singular matrix, as an error that code written for either library catches."""


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """Multiply vectors, matrices or stacks of matrices, as ``torch.matmul`` does."""
    if not serves(input, other):
        return torch.matmul(input, other)
    a, b = autocast(input, other)
    y = _matmul(a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b)
    y = y.squeeze(-2) if a.dim() == 1 else y
    return y.squeeze(-1) if b.dim() == 1 else y


def inv(A: Tensor) -> Tensor:
    """Invert each matrix, as ``torch.linalg.inv`` does."""
    y: Tensor = _inv(*autocast(A, dtype=torch.float32)) if serves(A) else torch.linalg.inv(A)
    return y


def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """Solve ``A @ X = B``, as ``torch.linalg.solve`` does."""
    if _takes_tangents(A, B):
        torch.linalg.solve(A.detach(), B.detach(), left=left)  # for its errors
        method: Callable[..., Tensor] = forward_mode.solve
    elif serves(A, B):
        method = _solve
    else:
        return cast(Tensor, torch.linalg.solve(A, B, left=left))
    a, b = autocast(A, B, dtype=torch.float32)
    vectors = b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1])
    if vectors and not left:
        raise ArgumentError(f"B has shape {tuple(b.shape)}; expected matrices with left=False")
    if vectors:
        return method(a, b.unsqueeze(-1)).squeeze(-1)
    return method(a, b) if left else method(a.mT, b.mT).mT


def qr(A: Tensor, mode: str = "reduced") -> _Factors:
    """Return the factors ``Q`` and ``R`` of each matrix, as ``torch.linalg.qr`` does.

    PyTorch itself computes the mode ``"complete"`` for tall matrices.
    """
    if mode not in (modes := ("reduced", "complete", "r")):
        raise ArgumentError(f"mode is {mode!r}; {suggestion(mode, modes)}")
    if not serves(A) or (mode == "complete" and A.dim() > 1 and A.shape[-2] > A.shape[-1]):
        return cast(_Factors, torch.linalg.qr(A, mode))
    q, r = _qr(*autocast(A, dtype=torch.float32))
    named = torch.return_types.linalg_qr  # type: ignore[attr-defined]
    return cast(_Factors, named((q.new_empty(0) if mode == "r" else q, r)))


def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    """Return the Cholesky factor of each matrix, as ``torch.linalg.cholesky`` does."""
    if not serves(A):
        return cast(Tensor, torch.linalg.cholesky(A, upper=upper))
    (a,) = autocast(A, dtype=torch.float32)
    return _cholesky(a.mT).mT if upper and a.dim() > 1 else _cholesky(a)


def det(A: Tensor) -> Tensor:
    """Return the determinant of each matrix, as ``torch.linalg.det`` does.

    Its first two derivatives hold at any rank. Further ones are NaN near a singular matrix.
    """
    if _takes_tangents(A):
        return torch_internals.traced_by_running(_forward_det)(*autocast(A, dtype=torch.float32))
    y: Tensor = _det(*autocast(A, dtype=torch.float32)) if serves(A) else torch.linalg.det(A)
    return y


def slogdet(A: Tensor) -> _Factors:
    """Return each determinant's ``sign`` and ``logabsdet``, as ``torch.linalg.slogdet`` does."""
    if not (serves(A) or _takes_tangents(A)):
        return cast(_Factors, torch.linalg.slogdet(A))
    method = _slogdet if serves(A) else forward_mode.slogdet
    named = torch.return_types.linalg_slogdet  # type: ignore[attr-defined]
    return cast(_Factors, named(method(*autocast(A, dtype=torch.float32))))


def _takes_tangents(a: Tensor, *others: Tensor) -> bool:
    """Tell whether ``forward_mode`` takes a call. PyTorch refuses what is not a square matrix."""
    if not (torch_internals.in_forward_mode() and all(map(torch.is_tensor, (a, *others)))):
        return False
    return a.dim() > 1 and a.shape[-2] == a.shape[-1] and (a.is_floating_point() or a.is_complex())


@torch_internals.hidden_from_compiler  # which would read it after a graph break
def _forward_det(a: Tensor) -> Tensor:
    if not has_kernels(a):  # its device may lack double precision
        return forward_mode.det_by_factors(a.cpu()).to(a.device)
    if torch_internals.is_functionalizing() or torch_internals.compiles_without_tangents():
        return forward_mode.det_by_factors(a)
    return forward_mode.derivative((_det, _cofactors, _cofactors_change, _third_derivative), 0, a)


def _run(function: Callable[..., Any], *operands: Tensor) -> Any:
    """Call a function of convtune. The results are contiguous, as the fake kernels promise."""
    try:
        result = function(*(operand.detach() for operand in operands))
    except ct.linalg.LinAlgError as error:
        raise _LinAlgError(str(error), error.indices) from None
    if isinstance(result, tuple):
        return tuple(part.contiguous() for part in result)
    return result.contiguous()


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype in (torch.float32, torch.complex64) and tensors.gpu_index(a) is not None:
        tf32 = flags.tf32_for("matmul", flags.settings())
        if tf32 != bool(config.current().allow_tf32):
            with config.settings(allow_tf32=tf32):
                return _multiply(a, b)
    product: Tensor = _run(ct.matmul, a, b)
    return product


def _factor(a: Tensor) -> Tensor:
    """Unlike NumPy, PyTorch refuses a matrix with a NaN. One always reaches the diagonal."""
    require_waiting(tensors.backend_of(a), "take Cholesky factors outside the capture")
    factor: Tensor = ct.linalg.cholesky(a, check=False)
    failed = factor.diagonal(0, -2, -1).isnan()
    if failed.any():
        indices = failed.any(-1).flatten().nonzero()[:, 0].tolist()
        where = positions(indices, failed[..., 0].numel())
        raise ct.linalg.LinAlgError(f"a is not positive definite {where}", indices)
    return factor


def _fake_product(a: Tensor, b: Tensor) -> Tensor:
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])  # type: ignore[no-untyped-call]
    return a.new_empty((*batch, a.shape[-2], b.shape[-1]))


def _fake_qr(a: Tensor) -> tuple[Tensor, Tensor]:
    *batch, rows, columns = a.shape
    rank = torch.sym_min(rows, columns)  # type: ignore[no-untyped-call]
    return a.new_empty((*batch, rows, rank)), a.new_empty((*batch, rank, columns))


def _fake_slogdet(a: Tensor) -> tuple[Tensor, Tensor]:
    return a.new_empty(a.shape[:-2]), a.new_empty(a.shape[:-2], dtype=a.dtype.to_real())


class _Tensors(Formulas):
    """The formulas' operations as differentiable operators. None works in place."""

    adjoint, sum_to = staticmethod(torch.adjoint), staticmethod(Tensor.sum_to_size)

    def product(self, a: Tensor, b: Tensor, alpha: float = 1.0, onto: Any = None) -> Any:
        product = _matmul(a, b) if alpha == 1 else alpha * _matmul(a, b)
        return product if onto is None else onto + product

    def solve(self, a: Tensor, b: Tensor) -> Tensor:
        return _solve(a, b)

    def divide(self, b: Tensor, u: Tensor) -> Tensor:
        return _solve(u, b.mH).mH

    def hermitian(self, a: Tensor) -> Tensor:
        return a.tril(-1) + a.tril(-1).mH + torch.diag_embed(a.diagonal(0, -2, -1).real)


_FORMULAS = _Tensors()


def _save_factors(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    save_operands(ctx, *inputs)
    ctx.shapes = [factor.shape for factor in inputs]


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    a, b = ctx.saved_tensors
    da = None if b is None else _FORMULAS.of_left_factor(b, grad, ctx.shapes[0])
    return da, None if a is None else _FORMULAS.of_right_factor(a, grad, ctx.shapes[1])


def _save_system(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], output if ctx.needs_input_grad[0] else None)
    ctx.b_shape = inputs[1].shape if ctx.needs_input_grad[1] else None


def _solve_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    a, y = ctx.saved_tensors
    return _FORMULAS.of_solve(a, y, grad, ctx.b_shape)


def _cholesky_backward(lower: Tensor, grad: Tensor) -> Tensor:
    """Return ``L^-H M L^-1 / 2``, where M is Hermitian with the lower triangle of ``L^H dL``."""
    middle = _FORMULAS.hermitian(_matmul(lower.mH, grad))
    return _FORMULAS.divide(_solve(lower.mH, middle), lower.mH) / 2


def _cofactors_backward(a: Tensor, grad: Tensor) -> Tensor:
    """A determinant's second derivative is symmetric, so it is its own transpose."""
    return _cofactors_change(a, grad.conj()).conj()


def _save_both(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _cofactors_change_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    a, direction = ctx.saved_tensors
    return _third_derivative(a, direction, grad.conj()).conj(), _cofactors_backward(a, grad)


def _third_derivative(a: Tensor, e: Tensor, f: Tensor) -> Tensor:
    """Return how ``cofactors_change(a, e)`` changes along f, or NaN where rounding would show."""
    if a.shape[-1] < 3:
        return torch.zeros_like(a)
    dtype, (a, e, f) = a.dtype, map(widened, (a, e, f))
    inverse = _inv_or_nan(a).mT
    inverse = inverse * torch.where(is_well_conditioned(a, inverse), 1, torch.nan)[..., None, None]
    c, p, q = _cofactors(a), _matmul(e.mT, inverse), _matmul(f.mT, inverse)
    pq = _matmul(p, q)
    mixed = pq + _matmul(q, p) - trace(p) * q - trace(q) * p
    third: Tensor = (trace(p) * trace(q) - trace(pq)) * c + _matmul(c, mixed)
    return third.to(dtype)


def _det_backward(a: Tensor, grad: Tensor) -> Any:
    return grad[..., None, None] * _cofactors(a).conj()


def _slogdet_backward(a: Tensor, sign: Tensor, dsign: Tensor, dlog: Tensor) -> Any:
    # The angle of a complex sign is the imaginary part of the determinant's logarithm.
    scale = torch.complex(dlog, (dsign * sign.conj()).imag) if a.is_complex() else dlog
    return scale[..., None, None] * _inv_or_nan(a).mH


def _binary(name: str, function: Any, save: Any, backward: Any) -> Callable[..., Tensor]:
    return define(f"{name}(Tensor a, Tensor b) -> Tensor", function, _fake_product, save, backward)


def _unary(name: str, function: Any, backward: Any, saved: slice, fake: Any = None) -> Any:
    """``backward`` takes the part ``saved`` of (a, *results), and then the results' gradients."""

    def save(ctx: Any, inputs: tuple[Tensor], output: Any) -> None:
        ctx.save_for_backward(*(inputs + (output if type(output) is tuple else (output,)))[saved])

    return define(
        f"{name}(Tensor a) -> {'(Tensor, Tensor)' if name in ('qr', 'slogdet') else 'Tensor'}",
        partial(_run, function),
        fake or (lambda a: a.new_empty(a.shape)),
        save,
        lambda ctx, *gradients: backward(*ctx.saved_tensors, *gradients),
    )


_INPUT, _RESULTS, _INPUT_AND_RESULT = slice(1), slice(1, None), slice(2)
_matmul = _binary("matmul", _multiply, _save_factors, _matmul_backward)
_solve = _binary("solve", partial(_run, ct.linalg.solve), _save_system, _solve_backward)
_inv = _unary("inv", ct.linalg.inv, _FORMULAS.of_inv, _RESULTS)
_inv_or_nan = _unary("inv_or_nan", partial(ct.linalg.inv, check=False), _FORMULAS.of_inv, _RESULTS)
_qr = _unary("qr", ct.linalg.qr, lambda *t: torch.cat(_FORMULAS.of_qr(*t), -1), _RESULTS, _fake_qr)
_cholesky: Callable[..., Tensor] = _unary("cholesky", _factor, _cholesky_backward, _RESULTS)
_det = _unary("det", ct.linalg.det, _det_backward, _INPUT, lambda a: a.new_empty(a.shape[:-2]))
_cofactors = _unary("cofactors", cofactors, _cofactors_backward, _INPUT)
_cofactors_change = _binary(
    "cofactors_change", partial(_run, cofactors_change), _save_both, _cofactors_change_backward
)
_slogdet = _unary("slogdet", ct.linalg.slogdet, _slogdet_backward, _INPUT_AND_RESULT, _fake_slogdet)
