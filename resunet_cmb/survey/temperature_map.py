"""Reading the temperature that goes with an observation's Q and U."""

from dataclasses import replace
from typing import Any

import numpy as np

from resunet_cmb.common.instrument import Curve
from resunet_cmb.common.io.curves import CurveSource, read_beams
from resunet_cmb.common.io.maps import Columns, read_intensity, require_same_frame
from resunet_cmb.common.io.weights import ordering_beside, read_ivar, read_mask
from resunet_cmb.common.notices import note
from resunet_cmb.common.units import is_number, microkelvin_per, number_in
from resunet_cmb.estimators.temperature.theory import DEFAULT_LMAX
from resunet_cmb.survey.observation import LEAST_OCTAVE, Observation, TemperatureMap

_LOWEST_LMAX = 400


def with_temperature(
    observation: Observation,
    t: Any,
    *,
    beam: float | CurveSource | None,
    mask: Any,
    mask_column: Columns,
    lmax_t: float | None,
    noise_t: float | None,
    mask_t: Any,
    ivar_t: Any,
) -> Observation:
    """`reconstruct` explains the arguments. T counts only where Q and U were seen."""
    if t is None:
        if any(option is not None for option in (lmax_t, noise_t, mask_t, ivar_t)):
            raise ValueError("`lmax_t`, `noise_t`, `mask_t` and `ivar_t` need a temperature map.")
        return observation
    polarization, reading, experiment = observation.sky, observation.reading, observation.experiment
    lmax = DEFAULT_LMAX if lmax_t is None else lmax_t
    lowest = max(_LOWEST_LMAX, LEAST_OCTAVE * experiment.lmin)
    if not (is_number(lmax) and lmax >= lowest):
        raise ValueError(f"`lmax_t` must be a multipole of {lowest:.0f} or more, not {lmax!r}.")
    nest = ordering_beside(t, "T", polarization.form) if reading.nest is None else reading.nest
    sky = read_intensity(t, observation.count, unit=reading.unit, nest=nest)
    require_same_frame(polarization.form, sky.form, "T")
    polarization.geometry.gather(sky.seen[0], sky.geometry, "T")  # its refusal then has the name
    factor = np.float32(microkelvin_per(sky.unit or reading.own_unit))
    sky = replace(sky.on(polarization.geometry), form=polarization.form, unit="uK")
    if mask_t is not None:
        sky = sky.masked(read_mask(mask_t, sky.geometry, "I", sky.form, option="mask_t"))
    elif mask is not None and mask_column is None:  # which may hold one for T beside Q and U's
        sky = sky.masked(read_mask(mask, sky.geometry, "IQU", sky.form)[:1])
    if ivar_t is not None:
        sky = sky.weighted(read_ivar(ivar_t, sky, columns=None, option="ivar", absolute=False))
    is_observed = (sky.values != 0).all(axis=(0, 1))
    if padding := np.count_nonzero(sky.seen[0] & observation.seen & ~is_observed):
        note(f"Took the {padding:,} pixels where T is exactly 0 as gaps in it.")
    sky = sky.masked(observation.seen & is_observed)
    if not sky.seen.any():
        raise ValueError("T is seen nowhere that Q and U are. Check `mask_t`.")
    sky.values[...] *= factor
    experiment = replace(experiment, is_scalar=True, noise_curve=None)
    if noise_t is not None:
        experiment = replace(experiment, noise=number_in("uK arcmin", noise_t, "noise_t"))
    if beam is not None and not is_number(beam):
        experiment = replace(experiment, transfer_curve=_own_transfer(observation, beam))
    own = TemperatureMap(sky, experiment, float(lmax), noise_is_stated=noise_t is not None)
    return replace(observation, temperature=own)


def _own_transfer(observation: Observation, beam: Any) -> Curve:
    """Polarization's, with temperature's beam in place of its own if the table has both."""
    shared = observation.experiment.transfer_curve
    assert shared is not None
    ell = np.array(shared.ell)
    of_t, of_p = (curve(ell) for curve in read_beams(beam, ("tt", "ee")))
    return Curve.of(ell, shared(ell) * np.divide(of_t, of_p, out=np.ones_like(ell), where=of_p > 0))
