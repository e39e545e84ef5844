"""The cofactors of stacks of matrices, and how they change: a determinant's first two derivatives.

Their usual formulas need the inverse. At or near a singular matrix, singular values serve instead.
"""

import torch
from torch import Tensor

import convtune as ct


def cofactors(a: Tensor) -> Tensor:
    inverse, det = ct.linalg.inv(a, check=False).mT, ct.linalg.det(a)
    result: Tensor = (det[..., None, None] * inverse).contiguous()
    doubtful = _is_doubtful(a, inverse, det)
    if doubtful.any():
        u, values, vh = torch.linalg.svd(a[doubtful])
        result[doubtful] = _rotated(u, _products_of_others(values).diag_embed().to(u), vh)
    return result


def is_near_singular(a: Tensor) -> Tensor:
    a = a.detach()
    return _is_doubtful(a, ct.linalg.inv(a, check=False).mT, ct.linalg.det(a))


def _is_doubtful(a: Tensor, inverse: Tensor, det: Tensor) -> Tensor:
    """Tell where ``det * inverse`` may be rounding error times its reciprocal.

    This measure of nearness ignores how rows and columns are scaled.
    """
    limits = torch.finfo(a.dtype)
    is_sound = ((a * inverse).abs() < limits.eps**-0.5).flatten(-2).all(-1)
    is_sound &= det.isfinite() & (det.abs() >= limits.tiny)
    doubtful: Tensor = ~is_sound & a.isfinite().flatten(-2).all(-1)
    return doubtful


def change_at_any_rank(a: Tensor, direction: Tensor) -> Tensor:
    """Return the derivative of the cofactors as ``a`` moves in a direction."""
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
