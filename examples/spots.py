"""Find faint spots in a stack of noisy images: ``python examples/spots.py``.

Only the import differs from a program for SciPy.
"""

import numpy as np

from convtune import ndimage

rng = np.random.default_rng(0)
frames = rng.normal(100, 1, (8, 512, 512)).astype("float32")
places = rng.integers(20, 492, (2, len(frames)))
spot = 3 * np.exp(-(np.mgrid[-8:9, -8:9] ** 2).sum(axis=0) / 18)
for frame, (row, column) in zip(frames, places.T, strict=True):
    frame[row - 8 : row + 9, column - 8 : column + 9] += spot

# A difference of Gaussians removes both the noise and the background, in all frames at once.
narrow, wide = (ndimage.gaussian_filter(frames, sigma, axes=(1, 2)) for sigma in (3, 12))
peaks = np.unravel_index((narrow - wide).reshape(len(frames), -1).argmax(axis=1), (512, 512))
found = (np.abs(peaks - places).max(axis=0) <= 2).sum()
print(f"found {found} of {len(frames)} spots")
