"""The grain that averaging into pixels leaves of finer structure, as `ud_grade` does.

Averaging moves structure across the pixels' edges, and so aliases little of it to long
wavelengths. Unlike white noise, it therefore leaves the faint B at low ℓ alone. We give it the
covariance σ² K², where K is the Laplacian over each pixel's four edges, scaled to about 1 for the
finest modes. Its power rises as ℓ⁴.
"""

import numpy as np
from scipy.special import j0

from resunet_cmb.common.geometry import Healpix

_FINEST_EIGENVALUE = 6.5  # of the unscaled Laplacian, typical of modes beyond ℓ = 3 Nside
_EDGE_STEP = 1.06  # the distance of two pixels that share an edge, over the root of their area


class Grain:
    """K, for maps [fields, size]."""

    def __init__(self, sphere: Healpix) -> None:
        self.sphere, own = sphere, np.arange(sphere.size)[:, None]
        across = sphere.neighbours(own[:, 0])[:, ::2]
        self.stencil = np.hstack([own, np.where(across < 0, own, across)]).astype(np.int32)
        self.weights = np.array([4, -1, -1, -1, -1]) / _FINEST_EIGENVALUE

    def __call__(self, maps: np.ndarray) -> np.ndarray:
        return maps[:, self.stencil] @ self.weights

    def between(self, pixels: np.ndarray) -> np.ndarray:
        """Return K² for Q and U among each row of pixels [n, k], as [n, 2k, 2k]."""
        count, size = pixels.shape
        matrices = np.zeros((count, size, 2, size, 2))
        for matrix, stencils in zip(matrices, self.stencil[pixels], strict=True):
            touched, columns = np.unique(stencils, return_inverse=True)
            rows = np.zeros((size, len(touched)))
            np.add.at(rows, (np.arange(size)[:, None], columns), self.weights)
            matrix[:, 0, :, 0] = matrix[:, 1, :, 1] = rows @ rows.T
        return matrices.reshape(count, 2 * size, 2 * size)

    def spectrum(self) -> np.ndarray:
        """The EE and BB of K² for σ = 1: Ω (4 - 4 J₀(ℓ d))² over the scale, with d the step."""
        area = self.sphere.pixel_area
        phase = np.arange(self.sphere.lmax + 1) * _EDGE_STEP * np.sqrt(area)
        return area * (4 * (1 - j0(phase)) / _FINEST_EIGENVALUE) ** 2
