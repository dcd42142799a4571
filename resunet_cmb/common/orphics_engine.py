"""The simulator's forward model on those parts of orphics that work with today's pixell."""

import numpy as np

from resunet_cmb.common.geometry import Flat
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.operators import rotate, screen, without_shift

SPLINE_ORDER = 5


class OrphicsEngine:
    """Takes the same random fields as `FourierEngine`, because orphics reseeds NumPy to draw."""

    def __init__(self, box: Flat, patch: Flat, experiment: Experiment) -> None:
        from pixell import enmap

        try:
            with np.errstate():  # importing orphics changes NumPy's error handling
                from orphics import lensing, maps
        except ImportError as error:
            raise ValueError(
                "engine='orphics' needs orphics, which is not on PyPI. Use the default engine, or "
                "run: pip install git+https://github.com/msyriac/orphics"
            ) from error
        self.lensing, self.maps, self.box, self.patch = lensing, maps, box, patch
        _, self.wcs = enmap.geometry(pos=(0, 0), shape=box.shape, res=box.step, proj="plain")
        self.wcs.wcs.cdelt = np.abs(self.wcs.wcs.cdelt)
        ell = enmap.modlmap(box.shape, self.wcs)
        self.transfer = maps.gauss_beam(ell, experiment.beam)
        if experiment.transfer_curve is not None:
            self.transfer = self.transfer * experiment.transfer_curve(ell)

    def observe(
        self, modes: np.ndarray, truth: np.ndarray, primordial_b: np.ndarray | None
    ) -> np.ndarray:
        from pixell import enmap, utils

        alpha, kappa, tau, e = enmap.enmap(truth.astype(float), self.wcs)
        eb = enmap.enmap([e, 0 * e if primordial_b is None else primordial_b], self.wcs)
        # pixell measures angles from the y axis, and a bare array from the x axis.
        q, u = -enmap.harm2map(enmap.fft(eb), spin=2, iau=False)
        polarization = screen(rotate(q + 1j * u, alpha), tau)
        with np.errstate(divide="ignore", invalid="ignore"):
            deflection = np.asarray(self.lensing.alpha_from_kappa(kappa)) / self.box.step
        positions = np.indices(self.box.shape) + without_shift(deflection, self.patch.shape)
        qu = np.array([polarization.real, polarization.imag])
        lensed = utils.interpol(
            qu, positions, mode="spline", order=SPLINE_ORDER, border="grid-wrap"
        )
        observed = self.maps.filter_map(enmap.enmap(lensed, self.wcs), self.transfer)
        return np.asarray(observed, dtype=np.float32)
