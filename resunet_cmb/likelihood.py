"""A Cobaya likelihood for the band powers in one of this package's SACC files."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from cobaya.likelihood import Likelihood

from resunet_cmb.common.theory import Spectra
from resunet_cmb.spectra.amplitude import published_spectrum
from resunet_cmb.spectra.responses import likelihood_factor
from resunet_cmb.spectra.sacc_file import SaccBands


class BandLikelihood(Likelihood):
    """Gaussian, with the file's covariance, and a prediction through its windows and responses.

    Its own parameters are `calibration`, a factor on the sky's Q and U; `A_CB`, which is
    L(L + 1) C^αα / 2π in 10⁻⁴ rad²; and `A_tau`, a factor on the paper's spectrum of τ.
    """

    file: str = ""  # what `to_sacc` wrote
    fields: Sequence[str] = ("kappa",)
    l_min: float = 0  # only bands that lie between these two are used
    l_max: float = math.inf
    fitted_parameters: int = 1  # how many these bands constrain. It scales the covariance a little.
    params: ClassVar[dict[str, float]] = {"calibration": 1.0, "A_CB": 0.0, "A_tau": 1.0}

    def initialize(self) -> None:
        bands = SaccBands.read(self.file)
        fields = [self.fields] if isinstance(self.fields, str) else list(self.fields)
        used = (
            np.isin(bands.model.field, fields)
            & (self.l_min <= bands.l_min)
            & (bands.l_max <= self.l_max)
        )
        if missing := set(fields) - set(bands.model.field[used]):
            raise ValueError(
                f"{self.file} has no band of {min(missing)} between `l_min` and `l_max`."
            )
        covariance = bands.covariance[np.ix_(used, used)]
        self._model, self._cl, self._sigma = (
            bands.model.of_bands(used),
            bands.cl[used],
            np.sqrt(np.diag(covariance)),
        )
        factor = likelihood_factor(bands.simulations, len(self._cl), self.fitted_parameters)
        self._precision = factor * np.linalg.inv(covariance / np.outer(self._sigma, self._sigma))
        self._ell = np.arange(bands.model.windows.shape[1])

    def get_requirements(self) -> dict[str, Any]:
        lmax = int(self._ell[-1])
        return {"Cl": {"pp": lmax}, "unlensed_Cl": {"ee": lmax}}

    def logp(self, **values: Any) -> float:
        ell = self._ell
        potential = self.provider.get_Cl(ell_factor=False)["pp"][ell]
        predicted = self._model.predict(
            kappa=potential * (ell * (ell + 1) / 2) ** 2,
            ee=self.provider.get_unlensed_Cl(ell_factor=False, units="muK2")["ee"],
            alpha=values["A_CB"] * published_spectrum(ell),
            tau=values["A_tau"] * Spectra.of().tau,
            calibration=values["calibration"],
        )
        deviations = (self._cl - predicted) / self._sigma
        return float(-deviations @ self._precision @ deviations / 2)
