"""How A_ℓ and N_ℓ move with the α amplitude and the cosmology, as a likelihood needs to know.

The paper retrains for this. We keep the weights and filters fixed, and change only the skies,
which share their random numbers.
"""

import math
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from resunet_cmb.common.theory import CAMB_COLUMNS, Cosmology, Spectra
from resunet_cmb.evaluation.scored_skies import Skies, band_rows
from resunet_cmb.evaluation.scoring import BANDS, Measured
from resunet_cmb.evaluation.study import Study

PARAMETERS = ("alpha_amplitude", *(field.name for field in fields(Cosmology)))
_LOG_STEPS = {"alpha_amplitude": 0.3, "tau": 0.1, "ns": 0.02}
_LOG_STEP = 0.04


def derivative_rows(study: Study, parameters: Sequence[str]) -> list[dict[str, Any]]:
    """d ln A / d ln p and d ln N / d ln p in each band, by central differences."""
    rows = []
    for parameter in parameters:
        step = _LOG_STEPS.get(parameter, _LOG_STEP)
        above, below = (
            study.score(_skies(study, parameter, math.exp(sign * step)), f"Varying {parameter}")
            for sign in (1, -1)
        )
        for name in study.distortions:
            pairs = {
                "dlnA_dlnp": [side.biased.bias(name, BANDS).resamples for side in (above, below)],
                "dlnN_dlnp": [side.noise(name, BANDS).resamples for side in (above, below)],
            }
            slopes = {k: Measured((a - b) / (a + b) / step) for k, (a, b) in pairs.items()}
            rows += [{"parameter": parameter} | row for row in band_rows(name, slopes)]
    return rows


def _skies(study: Study, parameter: str, factor: float) -> Skies:
    spectra = study.spectra
    if parameter == "alpha_amplitude":
        changed = {"alpha": spectra.alpha * factor}
    else:
        # As a ratio, so that it also serves a model that was trained on other spectra.
        paper = Spectra.of()
        moved = Spectra.of(Cosmology(**{parameter: getattr(Cosmology(), parameter) * factor}))
        changed = {
            name: getattr(spectra, name) * getattr(moved, name) / getattr(paper, name).clip(1e-300)
            for name in CAMB_COLUMNS
        }
    simulator = study.patch.simulator(replace(spectra, **changed))
    return Skies.unseen(simulator, study.seed, study.test_count)
