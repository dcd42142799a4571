"""The quadratic estimators of `theory`, as products of filtered maps.

With t̄ = t / V, and Ē and B̄ weighted likewise, lensing shows in the flow

    t̄ ∇(c_T t̄ + C^TE Ē) + Re[(r + δr)* ∇δS + δr* ∇S],

where, as Q + iU, S has the modes C^EE Ē, r has Ē + iB̄, δS has c_E t̄, and δr has -a t̄. Its
divergence is κ's estimator, and 2 Im of the same products without ∇ is α's. Point sources show in
t̄², a multiple of which is subtracted to harden κ against them.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from resunet_cmb.common import fourier
from resunet_cmb.common.geometry import Flat, cosine_ramp
from resunet_cmb.common.instrument import LEAST_TRANSFER, Experiment
from resunet_cmb.estimators.temperature.masking import TemperatureMask
from resunet_cmb.estimators.temperature.theory import Legs, TemperatureTheory

# Shear tells of κ far from where it is seen. So a tile takes its longest modes from dilation alone.
_LOCAL_BELOW = (15.0, 35.0)


class Found(NamedTuple):
    """Modes of `rfft2` on the canvas. The first three are normalised estimates."""

    alpha: np.ndarray
    kappa: np.ndarray
    curl: np.ndarray  # as κ, of the flow turned by 90°
    white: np.ndarray  # t / √V


class TemperatureGradients:
    def __init__(
        self, theory: TemperatureTheory, of_p: Experiment, of_t: Experiment, grid: Flat
    ) -> None:
        self._grid, self._theory, half = grid, theory, grid.half
        ell, resolved, responses = grid.ell[half], grid.resolved[half], theory.responses

        def single(array: np.ndarray) -> np.ndarray:
            return array.astype(np.complex64 if np.iscomplexobj(array) else np.float32)

        self._legs = Legs(*(single(grid.on_modes(c)[half].clip(max=1e30)) for c in theory.legs))
        self._deconvolve = [
            single(resolved / np.maximum(one.transfer(ell), LEAST_TRANSFER)) for one in (of_t, of_p)
        ]
        self._spin = single(np.array([grid.spin.real, grid.spin.imag])[half])
        self._slope = single(1j * grid.wavevector[half])
        norm = theory.inverse("response", ell) * resolved
        low, high = _LOCAL_BELOW
        self._local = local = single(cosine_ramp((high - ell) / (high - low)))
        self._per_flow = single(-self._slope * grid.potential_per_kappa[half] * norm * (1 - local))
        self._per_source, self._per_mask, self._per_noise = (
            single(responses.at(name, ell) * norm * (1 - local))
            for name in ("hardening", "to_mask", "to_noise")
        )
        self._per_mask += local * theory.dilation.to_mask
        self._per_noise += local * theory.dilation.to_noise
        self._dilation = single(grid.on_modes(theory.dilation.filter)[half])
        self._alpha_noise = single(theory.inverse("alpha", ell) * resolved)

    def mean_field(self, mask: TemperatureMask) -> np.ndarray:
        """The κ that gaps and uneven noise imitate, to first order in the taper's slope."""
        squared, uneven = fourier.rfft2(np.array([mask.variance, mask.unevenness]))
        return squared * self._per_mask + uneven * self._per_noise

    def __call__(self, t: np.ndarray, e: np.ndarray, b: np.ndarray) -> Found:
        """From the modes of the observed T, E and B."""
        legs, shape, (cosine, sine) = self._legs, self._grid.shape, self._spin
        e, b = e * self._deconvolve[1], b * self._deconvolve[1]
        t = t * self._deconvolve[0] - legs.a * e
        white = t * np.sqrt(legs.t_weight)
        t, e, b = t * legs.t_weight, e * legs.e_weight, b * legs.b_weight

        def with_slopes(modes: np.ndarray) -> np.ndarray:
            return fourier.irfft2(np.array([modes, *(modes * k for k in self._slope)]), shape)

        weighted, dilated = fourier.irfft2(np.array([t, t * self._dilation]), shape)
        flow = weighted * fourier.irfft2(self._slope * (legs.c_t * t + legs.te * e), shape)
        turning, whole_e = 0, e - legs.a * t
        for signal, (q, u) in (
            (legs.c_e * t, (cosine * whole_e - sine * b, sine * whole_e + cosine * b)),
            (legs.ee * e, self._spin * -legs.a * t),
        ):
            sky, residual = (
                with_slopes(self._spin * signal),
                fourier.irfft2(np.array([q, u]), shape),
            )
            flow += (sky[1:] * residual).sum(1)
            turning += 2 * (sky[0, 0] * residual[1] - sky[0, 1] * residual[0])
        along_y, along_x, alpha, sources, dilation = fourier.rfft2(
            np.array([*flow, turning, weighted**2 / 2, weighted * dilated])
        )
        per_y, per_x = self._per_flow
        kappa = per_y * along_y + per_x * along_x - self._per_source * sources
        curl = per_y * along_x - per_x * along_y
        return Found(alpha * self._alpha_noise, kappa + self._local * dilation, curl, white)


temperature_gradients = lru_cache(maxsize=4)(TemperatureGradients)
