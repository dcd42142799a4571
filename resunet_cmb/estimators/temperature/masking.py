"""Masking a temperature map so that its bright, long modes do not leak into its short ones.

ℓ⁴ C^TT is flat to a factor of a few from ℓ = 200 to 3000. So the map's Laplacian, which needs only
each pixel's neighbours, is nearly white, and can be cut at any edge. Its modes are then divided by
those of the stencil. Small holes are first filled with the values that make it least.
"""

from functools import lru_cache

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse.linalg import splu

from resunet_cmb.common import fourier
from resunet_cmb.common.geometry import Flat
from resunet_cmb.common.instrument import gaussian_beam
from resunet_cmb.estimators.guided.canvas import Canvas, edge_ramp
from resunet_cmb.estimators.interface import Patch
from resunet_cmb.estimators.quadratic.holes import small_holes

_SHALLOWEST = 0.1  # of the depth that the filters expect: noisier pixels are left out
_RAMP, _RAMP_PER_BEAM = 3.0, 2.5  # pixels, and FWHMs
_WIDEST_HOLE = 12  # pixels


class TemperatureMask:
    """Where T and polarization were both seen. Arrays lie on the canvas.

    Attributes:
        taper: 0 in wide gaps and next to them, and rising to 1.
        stencil: The Laplacian's factor on each mode of `rfft2`.
        variance: The share of the sky's variance that is left in each pixel.
        unevenness: That, times the variance of T's noise over the experiment's less 1.
    """

    def __init__(self, patch: Patch) -> None:
        own = patch.temperature
        assert own is not None
        self.canvas = canvas = Canvas.of(patch)
        self.grid = grid = Flat(canvas.shape, patch.grid.pixel)
        depth = np.pad(patch.seen * (1 if own.depth is None else own.depth), canvas.margins)
        seen = depth > _SHALLOWEST
        holes = [hole for hole, _ in small_holes(seen, _WIDEST_HOLE)]
        self._holes = np.concatenate([np.zeros(0, int), *holes])
        if holes:
            self._stencils = _stencils(self._holes, grid.shape)
            self._solver = splu((self._stencils @ self._stencils.T).tocsc())
        closed = seen.copy()
        closed.flat[self._holes] = True
        self.taper = edge_ramp(closed, _ramp(own), margin=1).astype(np.float32)
        self.variance = self.taper**2 * seen
        self.unevenness = (self.variance * (1 / np.where(seen, depth, 1) - 1)).astype(np.float32)
        self.stencil = (2 * np.cos(grid.wavevector[grid.half] * grid.step) - 2).sum(0)
        self._unwhiten = (1 / np.where(self.stencil, self.stencil, np.inf)).astype(np.float32)

    def modes(self, t: np.ndarray) -> np.ndarray:
        """The `rfft2` on the canvas of a map on the patch, as if the taper had not coloured it."""
        white = ndimage.laplace(self._filled(t), mode="wrap")
        return fourier.rfft2(white * self.taper) * self._unwhiten

    def e_and_b(self, polarization: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same of Q + iU, which is faint enough on long scales to be tapered as it is."""
        qu = np.array([self._filled(polarization.real), self._filled(polarization.imag)])
        qu -= np.tensordot(qu, self.taper / max(float(self.taper.sum()), 1))[:, None, None]
        q, u = fourier.rfft2(qu * self.taper)
        spin = self.grid.spin[self.grid.half].astype(np.complex64)
        return spin.real * q + spin.imag * u, spin.real * u - spin.imag * q

    def _filled(self, values: np.ndarray) -> np.ndarray:
        padded = np.pad(values.astype(np.float32), self.canvas.margins)
        if self._holes.size:
            padded.flat[self._holes] = 0
            rough = ndimage.laplace(padded, mode="wrap").ravel()
            padded.flat[self._holes] = -self._solver.solve(self._stencils @ rough)
        return padded


def _ramp(patch: Patch) -> float:
    """A wide beam makes the Laplacian red again, and then needs a gentler edge."""
    ell = np.array(patch.grid.nyquist / 3)
    kept = np.clip(patch.experiment.transfer(ell), 1e-3, 1)
    width = np.sqrt(np.log(kept) / np.log(gaussian_beam(ell, patch.grid.pixel)))
    return max(_RAMP, _RAMP_PER_BEAM * float(width))


def _stencils(pixels: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    """The Laplacian of a unit value in each of these pixels, none of which is on the rim."""
    around = pixels[:, None] + [0, -1, 1, -shape[1], shape[1]]
    values, rows = np.tile([-4.0, 1, 1, 1, 1], len(pixels)), np.repeat(np.arange(len(pixels)), 5)
    return sparse.csr_array((values, (rows, around.ravel())), (len(pixels), shape[0] * shape[1]))


temperature_mask = lru_cache(maxsize=4)(TemperatureMask)
