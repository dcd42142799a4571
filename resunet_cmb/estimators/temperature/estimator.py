"""A last stage that takes an estimate from polarization, and adds what temperature knows.

If that estimate θ has the error power e, and temperature's unbiased θ_T has the noise N, Newton's
step to the peak of their joint posterior is

    θ ← θ + s (θ_T - θ),      s = e / (e + N).

A least-error estimate stays one, and a normalised one stays normalised.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from resunet_cmb.common import fourier
from resunet_cmb.common.geometry import Flat, filter_maps
from resunet_cmb.common.instrument import Curve
from resunet_cmb.common.operators import rotate
from resunet_cmb.common.theory import Spectra
from resunet_cmb.estimators.interface import Estimate, Estimator, Gains, Patch
from resunet_cmb.estimators.pure_modes import as_complex
from resunet_cmb.estimators.temperature.gradients import temperature_gradients
from resunet_cmb.estimators.temperature.masking import temperature_mask
from resunet_cmb.estimators.temperature.theory import TemperatureTheory, temperature_theory

_IMPROVED = ("alpha", "kappa")
_LEAST_COMPARED = 1e-3  # the response below which polarization's κ is not raised any further


@dataclass(frozen=True)
class WithTemperature(Estimator):
    """It takes Q, U and T, [y, x, 3]. τ, E and B stay those of polarization."""

    inner: Estimator
    lmax: float  # of T

    @property
    def spectra(self) -> Spectra:  # type: ignore[override]
        return self.inner.spectra

    @property
    def digest(self) -> str:
        return f"{self.inner.digest} with T to {self.lmax:g}"

    def __call__(self, qu: np.ndarray, patch: Patch) -> Estimate:
        estimate = self.inner(qu[..., :2], patch.polarization)
        if patch.temperature is None:
            return estimate
        stage = _stage(self, patch)
        uniform = estimate.mean_alpha()
        found = stage.measure(as_complex(qu) * rotate(1, np.array([-uniform])), qu[..., 2])
        if self.inner.is_normalised:  # which it can be only where both maps were seen
            estimate = estimate._replace(
                window=estimate.window * stage.on_patch, edge=estimate.edge * stage.on_patch
            )
        return stage.update(estimate, found, uniform)

    def rough_gains(self, patch: Patch) -> Gains:
        gains = dict(self.inner.rough_gains(patch.polarization))
        if gains and patch.temperature:
            coverage = _stage(self, patch).coverage
            for name in _IMPROVED:
                ell = np.array(gains[name].ell)
                recovered, share = self.shares(patch, name, ell)
                recovered = recovered + coverage * share * (1 - recovered)
                gains[name] = Curve.of(ell, patch.kept(ell) / recovered.clip(1e-6))
        return gains

    def rotation_noise(self, patch: Patch) -> float:
        own = self.inner.rotation_noise(patch.polarization)
        return own * (1 - _stage(self, patch).uniform_share)

    def theory(self, patch: Patch) -> TemperatureTheory:
        assert patch.temperature is not None
        experiments = patch.experiment, patch.temperature.experiment
        return temperature_theory(*experiments, self.spectra, patch.grid.pixel, self.lmax)

    def shares(self, patch: Patch, name: str, ell: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The response of polarization's estimate, and s."""
        recovered, error = (c(ell) for c in self.inner.accuracy(patch.polarization)[name])
        return recovered, error / (error + self.theory(patch).inverse(name, ell))


class _Stage:
    """The filters of one patch. Maps lie on the grid of the inner estimator's fields."""

    def __init__(self, estimator: WithTemperature, patch: Patch) -> None:
        assert patch.temperature is not None
        self._mask = mask = temperature_mask(patch)
        theory = estimator.theory(patch)
        experiments = patch.experiment, patch.temperature.experiment
        self._gradients = temperature_gradients(theory, *experiments, mask.grid)
        self._mean_field = self._gradients.mean_field(mask)
        self._is_normalised = estimator.inner.is_normalised
        self.on_patch = mask.taper[mask.canvas.inside]
        self.coverage = _coverage(self.on_patch, patch)
        grid = patch.grid if self._is_normalised else mask.grid
        own = estimator.inner.rotation_noise(patch.polarization)
        own *= 1 if self._is_normalised else self.coverage
        self.uniform_share = own / (own + float(theory.inverse("alpha", np.array(0))))
        self._kept = patch.kept(mask.grid.ell[mask.grid.half]).astype(np.float32)
        self._shares = {name: estimator.shares(patch, name, grid.ell) for name in _IMPROVED}
        self._checks = _Checks(estimator, patch, grid)

    def measure(self, polarization: np.ndarray, t: np.ndarray) -> dict[str, np.ndarray]:
        mask = self._mask
        found = self._gradients(mask.modes(t), *mask.e_and_b(polarization))
        found = found._replace(kappa=found.kappa - self._mean_field)
        modes = np.array([*(part * self._kept for part in found[:3]), found.white])
        maps = fourier.irfft2(modes, mask.grid.shape)
        maps = maps[:, *mask.canvas.inside] if self._is_normalised else maps
        return dict(zip(found._fields, maps, strict=True))

    def update(
        self, estimate: Estimate, found: dict[str, np.ndarray], uniform: np.float32
    ) -> Estimate:
        """`uniform` is the angle that was undone before temperature's estimates were made."""
        fields = dict(estimate.fields)
        # A normalised estimate is already tapered. The other is changed only where T was seen.
        taper = estimate.window / estimate.edge.clip(1e-6) if self._is_normalised else 1
        where = 1 if self._is_normalised else self._mask.taper
        weight = estimate.window * self.on_patch
        further = np.vdot(estimate.cropped(found["alpha"]), weight) / max(weight.sum(), 1e-6)
        theirs = {"alpha": (found["alpha"] - further) * taper, "kappa": found["kappa"] * taper}
        ours = {"alpha": fields["alpha"] - uniform * taper, "kappa": fields["kappa"]}
        for name, (_, share) in self._shares.items():
            fields[name] = fields[name] + where * filter_maps(theirs[name] - ours[name], share)
        # Over the whole grid, since A_ℓ would magnify any shape in it.
        fields["alpha"] += taper * np.float32(self.uniform_share * further)
        checks = self._checks(theirs["kappa"], ours["kappa"], found["curl"])
        checks["white_t"] = found["white"]
        checks = {name: estimate.cropped(maps) * weight for name, maps in checks.items()}
        return estimate._replace(fields=fields, checks=checks)


class _Checks:
    """Whitened maps that hold only noise if all is well."""

    def __init__(self, estimator: WithTemperature, patch: Patch, grid: Flat) -> None:
        recovered, error = (
            c(grid.ell) for c in estimator.inner.accuracy(patch.polarization)["kappa"]
        )
        noise = estimator.theory(patch).inverse("kappa", grid.ell)
        variance = recovered.clip(_LEAST_COMPARED) * (recovered * noise + error)
        self._of_p = patch.kept(grid.ell) * (grid.ell > 0) / np.sqrt(variance + 1e-30)
        self._of_t, self._of_curl = self._of_p * recovered, noise**-0.5

    def __call__(
        self, of_t: np.ndarray, of_p: np.ndarray, curl: np.ndarray
    ) -> dict[str, np.ndarray]:
        return {
            "t_versus_p": filter_maps(of_t, self._of_t) - filter_maps(of_p, self._of_p),
            "t_curl": filter_maps(curl, self._of_curl),
        }


_stage = lru_cache(maxsize=4)(_Stage)


def _coverage(taper: np.ndarray, patch: Patch) -> float:
    """The share of polarization's pixels where T counts."""
    return round(float(np.count_nonzero(taper) / max(patch.seen.sum(), 1)), 1)
