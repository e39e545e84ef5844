"""A kernel, with all that decides its results for an image."""

from typing import Any, NamedTuple

from convtune.backends.device import Array
from convtune.core.problem import Shape

# For each axis along which a kernel slides, the cells that it reads before and after the image.
# The other axes have None. Along those, the image and the kernel broadcast.
Reach = tuple[tuple[int, int] | None, ...]
MOST_AXES = 3  # along which a kernel may slide


class Stencil(NamedTuple):
    """A cross-correlation. The kernel has as many axes as the image, and the dtype of the sums."""

    kernel: Array
    reach: Reach
    border: str = "constant"  # what lies beyond the image, by the name of its mode in ``ndimage``
    fill: Any = 0  # the value of a constant border
    plain: bool = False  # no FFT or Winograd may run
    # The weights' signs, if NaN and infinity must not pass through a weight whose sign is 0.
    signs: Array | None = None

    @property
    def pads_with_zeros(self) -> bool:
        return (self.border == "constant" and self.fill == 0) or not any(map(_pads, self.reach))


def _pads(pair: tuple[int, int] | None) -> bool:
    return pair is not None and pair != (0, 0)


def result_shape(image: Shape, kernel: Shape, reach: Reach) -> Shape:
    axes = zip(image, kernel, reach, strict=True)
    return tuple([max(n, m) if pair is None else n + sum(pair) - m + 1 for n, m, pair in axes])
