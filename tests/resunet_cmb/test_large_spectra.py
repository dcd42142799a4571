"""A large map's calibration, in which only a few skies have a partner."""

import numpy as np

import resunet_cmb
from resunet_cmb.spectra import calibration, measurement


def test_few_pairs_give_the_spectra_that_all_do(monkeypatch):
    sky = resunet_cmb.simulate(1.0, shape=192, seed=50)
    maps = resunet_cmb.quadratic_estimate(sky.q, sky.u, 1.0)
    full = maps.spectra(simulations=40)
    monkeypatch.setattr(calibration, "_PAIRED_PIXELS", 1)
    measurement._remembered.cache_clear()
    lean = maps.spectra(simulations=40)
    measurement._remembered.cache_clear()
    assert 0 < np.std((lean.cl - full.cl) / full.sigma) < 0.25
    assert abs(np.median(lean.sigma / full.sigma) - 1) < 0.05
    assert abs(lean.amplitude.value - full.amplitude.value) < 0.25 * full.amplitude.sigma
    assert abs(lean.amplitude.sigma / full.amplitude.sigma - 1) < 0.25
