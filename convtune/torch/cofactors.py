"""The cofactors of stacks of matrices, and how they change: a determinant's first two derivatives.

Their usual formulas need the inverse. At or near a singular matrix, singular values serve instead.
"""

import torch
from torch import Tensor

import convtune as ct

_MOST_CANCELLED = 2**10  # the factor by which a difference may be smaller than its terms
_MOST_UNEVEN = 10  # bits between the sizes of rows and of columns, which singular values would lose
_WORST_CONDITION = 1e5  # for a third derivative of det, whose error grows with the square


def cofactors(a: Tensor) -> Tensor:
    result, _, doubtful = _by_inverse(a)
    if doubtful.any():
        result[doubtful] = _by_singular_values(widened(a[doubtful])).to(a)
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
        result[doubtful] = _change_without_inverse(wide[doubtful], direction[doubtful])
    return result.to(a.dtype)


def is_well_conditioned(a: Tensor, inverse: Tensor) -> Tensor:
    """Tell for which matrices, in double precision, the inverse gives higher derivatives."""
    condition: Tensor = torch.linalg.matrix_norm(a, 1) * torch.linalg.matrix_norm(inverse, 1)
    return condition < _WORST_CONDITION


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


def _exponents(a: Tensor) -> tuple[Tensor, Tensor]:
    """Return the powers of two by which to divide rows and columns, to bring each to about 1.

    Either may go first. The smaller sum of exponents leaves the larger determinant.
    """

    def beginning_with(axis: int, other: int) -> tuple[Tensor, Tensor]:
        first = a.abs().amax(axis, keepdim=True).frexp().exponent
        return first, _scaled(a, -first).abs().amax(other, keepdim=True).frexp().exponent

    (r1, c1), (c2, r2) = beginning_with(-1, -2), beginning_with(-2, -1)
    is_better = _total(r1, c1) <= _total(r2, c2)
    return r1.where(is_better, r2), c1.where(is_better, c2)


def _total(rows: Tensor, columns: Tensor) -> Tensor:
    return rows.sum(-2, keepdim=True) + columns.sum(-1, keepdim=True)


def _scaled(a: Tensor, exponents: Tensor) -> Tensor:
    """In two halves, since the whole power of two may be out of range."""
    whole = exponents.clamp(-2046, 2046)
    return a * (whole // 2).double().exp2() * (whole - whole // 2).double().exp2()


def _by_singular_values(a: Tensor) -> Tensor:
    """Singular values ignore what is small beside the largest, so the matrix is balanced first."""
    rows, columns = _exponents(a)
    u, values, vh = torch.linalg.svd(_scaled(a, -rows - columns))
    balanced = _rotated(u, _products_of_others(values).diag_embed().to(u), vh)
    return _scaled(balanced, _total(rows, columns) - rows - columns)


def _change_without_inverse(a: Tensor, direction: Tensor) -> Tensor:
    rows, columns = (e.amax((-2, -1)) - e.amin((-2, -1)) for e in _exponents(a))
    result = _change_by_singular_values(a, direction)
    if (is_uneven := rows + columns > _MOST_UNEVEN).any():
        result[is_uneven] = _change_by_rows(a[is_uneven], direction[is_uneven])
    return result


def _change_by_rows(a: Tensor, direction: Tensor) -> Tensor:
    """The cofactors are linear in each row but their own. This is slow, but balances each term."""
    total = 0 * a * direction.sum((-2, -1), keepdim=True)  # keeps a NaN, which the SVD refuses
    for row in range(a.shape[-1]):
        moved = a.clone()
        moved[..., row, :] = direction[..., row, :].nan_to_num(0, 0, 0)
        others = _by_singular_values(moved)
        others[..., row, :] = 0
        total += others
    return total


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
