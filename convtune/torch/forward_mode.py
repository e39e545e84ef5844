"""``det``, ``slogdet`` and ``solve`` for forward-mode autograd, alone or inside other transforms.

PyTorch's forward rules for these three treat the LU factors as constants, so a derivative of their
tangents is wrong. Its rules for the factors themselves are right. That leaves ``det`` at a
singular matrix, which needs formulas of its own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from convtune.interop import torch_internals
from convtune.torch.cofactors import is_well_conditioned, widened

# The determinant, its gradient, that gradient's change along one direction, along two, and so on.
Formulas = tuple[Callable[..., Tensor], ...]


def solve(a: Tensor, b: Tensor) -> Tensor:
    # PyTorch cannot trace the tangents of LU factors at free sizes.
    a, b = torch_internals.with_fixed_sizes(a), torch_internals.with_fixed_sizes(b)
    factors, pivots, _ = torch.linalg.lu_factor_ex(a)
    x: Tensor = torch.linalg.lu_solve(factors, pivots, b)
    return x


def slogdet(a: Tensor) -> tuple[Tensor, Tensor]:
    factors = _factors_of_det(a)
    return factors.sgn().prod(-1), factors.abs().log().sum(-1)


def det_by_factors(a: Tensor) -> Tensor:
    """For where ``derivative`` cannot run. What the factors cannot give is NaN."""
    wide = widened(a)
    fixed = wide.detach()
    is_sound = is_well_conditioned(fixed, torch.linalg.inv_ex(fixed).inverse.mT)
    # At 0, the power 1.5 has a first derivative and no second. At 1 it has all of them.
    guard = 0 * (is_sound + (wide - fixed).real.sum((-2, -1))) ** 1.5
    return (_factors_of_det(wide).prod(-1) * (1 + guard)).to(a.dtype)


def _factors_of_det(a: Tensor) -> Tensor:
    """Return numbers whose product is the determinant: the diagonal of U, and the sign of P."""
    permutation, _, upper = torch.linalg.lu(torch_internals.with_fixed_sizes(a))
    sign = torch.linalg.det(permutation.detach())
    return torch.cat([upper.diagonal(0, -2, -1), sign[..., None]], -1)


def derivative(formulas: Formulas, order: int, *operands: Tensor) -> Tensor:
    """The operands are the matrix and the directions. Order 0 is the determinant itself."""
    y: Tensor = _Derivative.apply(formulas, order, *operands)  # type: ignore[no-untyped-call]
    return y


class _Derivative(Function):
    """The derivative of some order, as a function of a matrix and of one direction fewer.

    It is linear in each direction, and symmetric in all of them together with its result.
    """

    @staticmethod
    def forward(formulas: Formulas, order: int, *operands: Tensor) -> Any:
        if order >= len(formulas):
            return operands[0] * torch.nan
        return formulas[order](*operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.formulas, ctx.order, *operands = inputs
        ctx.save_for_backward(*operands)
        ctx.save_for_forward(*operands)
        ctx.set_materialize_grads(False)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        with torch_internals.nesting_tangents(ctx.saved_tensors) as operands:
            if ctx.order == 0:
                return (derivative(ctx.formulas, 1, *operands) * tangents[2]).sum((-2, -1))
            moves = ((at, each) for at, each in enumerate(tangents[2:]) if each is not None)
            return sum(_change(ctx, operands, at, tangent) for at, tangent in moves)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        operands, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if grad is None:
            return None, None, *[None] * len(operands)
        if ctx.order == 0:
            return (
                None,
                None,
                grad[..., None, None] * derivative(ctx.formulas, 1, *operands).conj(),
            )
        found = (
            _change(ctx, operands, at, grad.conj()).conj() if is_wanted else None
            for at, is_wanted in enumerate(wanted)
        )
        return None, None, *found

    @staticmethod
    def vmap(info: Any, axes: Any, formulas: Formulas, order: int, *operands: Tensor) -> Any:
        stacks = (
            x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
            for x, axis in zip(operands, axes[2:], strict=True)
        )
        return derivative(formulas, order, *stacks), 0


def _change(ctx: Any, operands: Any, at: int, direction: Tensor) -> Tensor:
    """Return how a derivative changes as one operand moves. The first is the matrix."""
    if at == 0:
        return derivative(ctx.formulas, ctx.order + 1, *operands, direction)
    return derivative(ctx.formulas, ctx.order, *operands[:at], direction, *operands[at + 1 :])
