"""The same estimators through symlens, which the paper used. It works from their formulas."""

from typing import Any

import numpy as np
import symlens
from pixell import enmap
from scipy import fft
from symlens import Ldl1, Ldl2, cos2t12, sin2t12
from symlens import e as symbol

from resunet_cmb.common.couplings import Weights

_SIGNAL, _OTHER_SIGNAL = symbol("signal_l1"), symbol("signal_l2")
_EB_WEIGHT, _EE_WEIGHT = (symbol("e_l1") * symbol(other) for other in ("b_l2", "e_l2"))
# The responses to α, φ and τ. symlens has no estimator of τ of its own.
_EB = (2 * _SIGNAL * cos2t12, Ldl1 * _SIGNAL * sin2t12, -_SIGNAL * sin2t12)
_HALF_EE = Ldl1 * _SIGNAL * cos2t12
_EE = _HALF_EE + Ldl2 * _OTHER_SIGNAL * cos2t12


class SymlensGradients:
    def __init__(self, weights: Weights, with_ee: bool) -> None:
        self.weights, self.with_ee, self.grid = weights, with_ee, weights.grid
        _, self.wcs = enmap.geometry((0, 0), self.grid.step, self.grid.shape, proj="plain")
        self.wcs.wcs.cdelt = np.abs(self.wcs.wcs.cdelt)
        self.feed = {"signal": weights.signal, "e": weights.e, "b": weights.b}
        self.masks = dict.fromkeys(("xmask", "ymask"), weights.e > 0)
        self.per_kappa = self.grid.potential_per_kappa

    def responses(self) -> tuple[np.ndarray, np.ndarray | float]:
        def integral(expression: Any) -> np.ndarray:
            # symlens.A_l would divide by L², and so lose the uniform α.
            total = symlens.integrate(
                self.grid.shape, self.wcs, self.feed, expression, **self.masks
            )
            return np.asarray(total.real) / np.sqrt(self.grid.area)

        eb = np.array([integral(f * f * _EB_WEIGHT) for f in _EB])
        eb[1] *= self.per_kappa**2
        from_ee = integral(_EE * _HALF_EE * _EE_WEIGHT) * self.per_kappa**2 if self.with_ee else 0.0
        return eb, from_ee

    def __call__(self, e: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        shape, unit = self.grid.shape, self.grid.step**2 / np.sqrt(self.grid.area)
        half = np.s_[..., : shape[1] // 2 + 1]
        e, b = fft.fft2(fft.irfft2([e, b], shape)) * self.weights.deconvolve * unit

        def gradient(other: np.ndarray, weight: Any) -> np.ndarray:
            feed = self.feed | {"X": e, "Y": other}
            modes = symlens.unnormalized_quadratic_estimator_custom(
                shape, self.wcs, feed, 2 * weight, **self.masks
            )
            return np.asarray(modes[half] / unit, np.complex64)

        eb = np.array([gradient(b, f * _EB_WEIGHT) for f in _EB])
        eb[1] *= self.per_kappa[half]
        if not self.with_ee:
            return eb, 0.0
        return eb, gradient(e, _HALF_EE * _EE_WEIGHT) * self.per_kappa[half]
