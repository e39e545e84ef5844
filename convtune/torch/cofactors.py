"""The cofactors of stacks of matrices, and how they change: a determinant's first two derivatives.

Their usual formulas need the inverse. At or near a singular matrix, singular values serve instead.
"""

import torch
from torch import Tensor

import convtune as ct

_MOST_CANCELLED = 2**10  # the factor by which a difference may be smaller than its terms


def cofactors(a: Tensor) -> Tensor:
    result, _, doubtful = _by_inverse(a)
    if doubtful.any():
        u, values, vh = torch.linalg.svd(widened(a[doubtful]))
        result[doubtful] = _rotated(u, _products_of_others(values).diag_embed().to(u), vh).to(a)
    return result


def cofactors_change(a: Tensor, direction: Tensor) -> Tensor:
    """Return the derivative of the cofactors C as ``a`` moves in a direction E.

    It is ``tr(P) C - C P``, where ``P = E^T A^-T``. Under a small row, those two nearly cancel.
    """
    wide, direction = widened(a), widened(direction)
    c, inverse, doubtful = _by_inverse(wide)
    p = direction.mT @ inverse
    first = trace(p) * c
    result = first - c @ p
    doubtful |= first.abs().sum((-2, -1)) > _MOST_CANCELLED * result.abs().sum((-2, -1))
    if doubtful.any():
        result[doubtful] = _change_by_singular_values(wide[doubtful], direction[doubtful])
    return result.to(a.dtype)


def widened(a: Tensor) -> Tensor:
    return a.to(torch.promote_types(a.dtype, torch.float64))


def trace(a: Tensor) -> Tensor:
    return a.diagonal(0, -2, -1).sum(-1)[..., None, None]


def _by_inverse(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return ``det(A) A^-T``, ``A^-T``, and which finite matrices make them unreliable."""
    inverse, det = ct.linalg.inv(a, check=False).mT, ct.linalg.det(a)
    # Near a singular matrix that product is rounding error times its reciprocal. This measure of
    # nearness ignores how rows and columns are scaled.
    limits = torch.finfo(a.dtype)
    is_sound = ((a * inverse).abs() < limits.eps**-0.5).flatten(-2).all(-1)
    is_sound &= det.isfinite() & (det.abs() >= limits.tiny)
    doubtful = ~is_sound & a.isfinite().flatten(-2).all(-1)
    return (det[..., None, None] * inverse).contiguous(), inverse, doubtful


def _change_by_singular_values(a: Tensor, direction: Tensor) -> Tensor:
    u, values, vh = torch.linalg.svd(a)
    own = torch.eye(a.shape[-1], dtype=torch.bool, device=a.device)
    # At (i, j), the product of all singular values but those two.
    rest = _products_of_others(values[..., None, :].masked_fill(own, 1)).masked_fill(own, 0)
    moved = u.mH @ direction @ vh.mH
    diagonal = (rest * moved.diagonal(0, -2, -1)[..., None, :]).sum(-1, keepdim=True)
    return _rotated(u, own * diagonal - rest * moved.mT, vh)


def _rotated(u: Tensor, middle: Tensor, vh: Tensor) -> Tensor:
    """The cofactors of a product are the product of the cofactors. ``middle`` has its own."""
    phase: Tensor = torch.linalg.det(u) * torch.linalg.det(vh)
    return phase[..., None, None] * (u.conj() @ middle @ vh.conj())


def _products_of_others(values: Tensor) -> Tensor:
    """Along the last axis, without dividing: a value may be zero."""

    def before(row: Tensor) -> Tensor:
        return torch.nn.functional.pad(row[..., :-1], (1, 0), value=1).cumprod(-1)

    return before(values) * before(values.flip(-1)).flip(-1)
