from dataclasses import replace

import numpy as np
import pytest
from pixell import utils

import resunet_cmb
from resunet_cmb.common.flat_skies import Simulator, Stream
from resunet_cmb.common.geometry import ARCMIN, qu_to_eb
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.operators import remap
from resunet_cmb.common.theory import CAMB_COLUMNS, ELL, Cosmology, Spectra, run_camb
from tests.helpers import GRID, band_means, mean_power, relative_difference

NOISELESS = Simulator(Experiment.of(0), periodic=True)
EDGES = (200, 600, 1200, 2000)


def b_power(skies):
    return mean_power(qu_to_eb(skies.q, skies.u, GRID)[1], EDGES)


def test_camb_reproduces_the_shipped_table():
    computed = run_camb(Cosmology(), 7000, 2)
    for name in CAMB_COLUMNS:
        np.testing.assert_allclose(
            computed[name][2:5000], getattr(Spectra.of(), name)[2:5000], 5e-3
        )


def test_lensed_b_power_is_cambs():
    skies = NOISELESS.skies(1, range(150), scale={"alpha": 0, "tau": 0})
    np.testing.assert_allclose(b_power(skies), band_means(Spectra.of().bb_lensed, EDGES), 0.04)


def test_b_power_from_rotation_is_its_integral():
    """C^BB(ℓ) = 4 ∫ d²ℓ′ / (2π)² C^αα(|ℓ - ℓ′|) C^EE(ℓ′) cos² 2φ′, in polar coordinates about ℓ."""
    spectra = Spectra.of()
    lowest = 0.663 * GRID.fundamental  # where ∫ d²L / L² starts, if it is to equal the grid's sum
    length, angle = np.meshgrid(np.geomspace(lowest, 5000, 500), np.linspace(0, np.pi, 200))
    weight = length * np.gradient(length, axis=1) * np.gradient(angle, axis=0) / (2 * np.pi**2)
    ells, expected = np.arange(150, 2100, 50), []
    for ell in ells:
        other = ell + length * np.exp(1j * angle)
        powers = np.interp(length, ELL, spectra.alpha) * np.interp(abs(other), ELL, spectra.ee)
        expected.append(4 * np.sum(weight * powers * np.cos(2 * np.angle(other)) ** 2))
    skies = NOISELESS.skies(2, range(300), scale={"kappa": 0, "tau": 0})
    np.testing.assert_allclose(
        b_power(skies), band_means(np.interp(ELL, ells, expected), EDGES), 0.07
    )


def test_remapping_is_pixells_spline():
    sky = NOISELESS.sky(3, scale={"kappa": 0})
    where = np.indices(GRID.shape) + np.random.default_rng(0).normal(0, 1.5, (2, *GRID.shape))
    expected = utils.interpol(
        sky.q.astype(float), where, mode="spline", order=5, border="grid-wrap"
    )
    assert relative_difference(remap(sky.q + 1j * sky.u, where).real, expected) < 0.01


def test_deviations_are_those_of_the_authors_dataset():
    skies = replace(NOISELESS, null_fraction=0.2, null_fields=("kappa", "tau")).skies(4, range(500))
    theirs = {"q": 2.797, "u": 2.790, "e": 3.906, "tau": 0.002519, "kappa": 0.04413}
    for name, deviation in theirs.items():
        assert (getattr(skies, name) * GRID.paper_taper()).std() == pytest.approx(deviation, 0.035)


def test_noise_has_the_stated_level():
    sky = Simulator(Experiment.of(2)).sky(0, scale={"e": 0})
    assert sky.qu.std() * GRID.step / ARCMIN == pytest.approx(2 * np.sqrt(2), 0.02)


def test_a_sky_depends_only_on_its_seed_stream_and_number():
    few, many = (resunet_cmb.simulate(1.0, seed=5, count=n, shape=(32, 48)) for n in (2, 4))
    np.testing.assert_array_equal(few.qu, many.qu[:2])
    np.testing.assert_array_equal(resunet_cmb.simulate(1.0, seed=5, shape=(32, 48)).q, few.q[0])
    assert len({NOISELESS.sky(5, stream=stream).e[0, 0] for stream in Stream}) == len(Stream)


@pytest.mark.parametrize("periodic", [True, False])
def test_only_a_periodic_patch_wraps(periodic):
    q = resunet_cmb.simulate(0, count=6, periodic=periodic).q
    across, within = np.std(q[:, 0] - q[:, -1]), np.std(q[:, 0] - q[:, 1])
    assert (across < 1.3 * within) == periodic


def test_fixed_fields_lie_under_fresh_cmb():
    skies = resunet_cmb.simulate(1.0, count=2, shape=32, fixed_fields=3)
    np.testing.assert_array_equal(skies.kappa[0], skies.kappa[1])
    assert not np.allclose(skies.e[0], skies.e[1])


def test_the_orphics_engine_agrees():
    pytest.importorskip("orphics")
    ours, theirs = (resunet_cmb.simulate(1.0, seed=1, engine=e) for e in ("fft", "orphics"))
    assert relative_difference(ours.qu, theirs.qu) < 0.01


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"noise": 3.0}, "also give `beam`"),
        ({"noise": -1.0}, "0 or more"),
        ({"noise": 1.0, "count": 0}, "count"),
        ({"noise": 1.0, "count": 10**7}, "limit"),
        ({"noise": 1.0, "seed": -1}, "seed"),
        ({"noise": 1.0, "engine": "other"}, "engine"),
        ({"noise": 1.0, "cosmology": {"h": 0.7}}, "no h"),
    ],
)
def test_bad_options_name_their_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        resunet_cmb.simulate(**options)
