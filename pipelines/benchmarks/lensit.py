"""LensIt's iterative κ (Carron and Lewis 2017) as a peer, with as many steps as match ours."""

import io
import os
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

import resunet_cmb
from pipelines.benchmarks.timing import Work
from resunet_cmb.common.geometry import Flat
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.theory import ELL, Spectra

SKIES = 4
_GRID, _EXPERIMENT = Flat((256, 256)), Experiment.of(1.0)
_LMAX, _MOST_STEPS, _TOLERANCE = 4600, 10, 1e-4  # a tolerance this loose favours LensIt
_BANDS = (50, 250, 500, 1000, 1500)


def _skies() -> Any:
    """Without α, which LensIt does not fit."""
    options = {"count": SKIES, "shape": _GRID.shape, "periodic": True, "alpha_amplitude": 0}
    return resunet_cmb.simulate(_EXPERIMENT.noise, seed=90, **options)  # type: ignore[arg-type]


def ours(scratch: Path) -> Work:
    sky = _skies()
    return lambda: resunet_cmb.reconstruct(sky.q, sky.u, _EXPERIMENT.noise, periodic=True).kappa


def theirs(scratch: Path) -> Work:
    sky, target = _skies(), ours(scratch)()
    with redirect_stdout(io.StringIO()):
        peer = _LensIt(scratch)

    def run(steps: int) -> np.ndarray:
        with redirect_stdout(io.StringIO()), np.errstate(all="ignore"):
            return np.array([list(islice(peer.steps(qu), steps + 1)) for qu in sky.qu])

    noises = [_noise(sky.kappa, found) for found in run(_MOST_STEPS).swapaxes(0, 1)]
    ratios = np.array(noises) / _noise(sky.kappa, np.asarray(target))
    steps = int(abs(np.log(ratios)).argmin())
    print(f"After {steps} steps, LensIt has {ratios[steps]:.3f} times our noise in κ.", flush=True)
    return lambda: run(steps)


def _noise(truth: np.ndarray, found: np.ndarray) -> float:
    """The geometric mean over the bands of N_L = C_L (1 / ρ² - 1), which no filter changes."""
    true, own = np.fft.fft2(truth), np.fft.fft2(found)
    pairs = (true, true), (own, own), (true, own)
    tt, oo, to = (_GRID.ring_mean(_GRID.cross_power(*pair).mean(0))[_GRID.ring] for pair in pairs)
    noise = tt * (tt * oo / (to**2 + 1e-300) - 1)
    return float(np.exp(np.log(_GRID.band_mean(noise, _BANDS)).mean()))


class _LensIt:
    """All that does not depend on the sky is made here, and is not timed."""

    def __init__(self, scratch: Path) -> None:
        os.environ["LENSIT"] = str(scratch)
        from lensit.ffs_covs import ell_mat, ffs_cov
        from lensit.misc.misc_utils import cl_inverse

        spectra, self.scratch = Spectra.of(), scratch
        self.per_potential = ELL * (ELL + 1) / 2
        self.prior = spectra.kappa / np.maximum(self.per_potential, 1) ** 2
        shared = {"tt": spectra.tt, "te": 0 * spectra.te}
        self.unlensed = shared | {"ee": spectra.ee, "bb": 0 * spectra.ee, "pp": self.prior}
        lensed = shared | {"ee": spectra.ee_lensed, "bb": spectra.bb_lensed}
        self.beam, white = _EXPERIMENT.transfer(ELL), _EXPERIMENT.noise_power(ELL)
        sides = tuple(n * _GRID.step for n in _GRID.shape)
        self.modes = ell_mat.ffs_alm_pyFFTW(
            ell_mat.ell_mat(str(scratch / "ell"), _GRID.shape, sides),
            filt_func=lambda ell: (ell > 0) & (ell <= _LMAX),
            num_threads=1,
        )
        noise = {"t": white / 2, "q": white, "u": white}
        self.covariance = ffs_cov.ffs_diagcov_alm(
            str(scratch / "covariance"), self.modes, self.unlensed, lensed, self.beam, noise,
            lib_skyalm=self.modes,
        )  # fmt: skip
        plain, self.curvature = (
            cl_inverse(self.covariance.get_N0cls("QU", self.modes, use_cls_len=use)[0])
            for use in (True, False)
        )
        self.wiener = cl_inverse(plain + cl_inverse(self.prior[: len(plain)])) / 2

    def steps(self, qu: np.ndarray) -> Iterator[np.ndarray]:
        """κ of the quadratic estimator, and then after each step."""
        from lensit.ffs_deflect.ffs_deflect import ffs_id_displacement
        from lensit.ffs_iterators.ffs_iterator_nufft import ffs_iterator_cstMF
        from lensit.qcinv import chain_samples, opfilt_cinv_noBB
        from lensit.qcinv.ffs_ninv_filt_ideal_nufft import ffs_ninv_filt_wl

        modes, covariance, level = self.modes, self.covariance, _EXPERIMENT.noise
        data = np.array([modes.map2alm(one) for one in np.moveaxis(qu.astype(float), -1, 0)])
        weighted = covariance.get_iblms("QU", data, use_cls_len=True)[0]
        gradient = covariance.get_qlms("QU", weighted, modes, use_cls_len=True)[0]
        start = modes.almxfl(gradient, self.wiener)
        still = ffs_id_displacement(modes.shape, modes.lsides)
        inverse = ffs_ninv_filt_wl(
            modes, modes, self.unlensed, self.beam, level, level * 2**0.5, f=still
        )
        opfilt_cinv_noBB._type = "QU"
        chain = chain_samples.get_isomgchain(_LMAX, modes.shape, tol=_TOLERANCE, iter_max=200)
        solver = ffs_iterator_cstMF(
            tempfile.mkdtemp(dir=self.scratch), "QU", inverse, data, modes, start, self.curvature,
            0 * start, self.prior,
            chain_descr=chain, opfilt=opfilt_cinv_noBB, verbose=False, nufft_epsilon=1e-5,
        )  # fmt: skip
        for step in count():
            solver.iterate(step, "p")
            yield modes.alm2map(modes.almxfl(solver.get_Plm(step, "p"), self.per_potential))
