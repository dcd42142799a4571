"""Skies and covariances made by healpy and NumPy alone, to check ours against."""

import healpy as hp
import numpy as np


def toy_spectra(nside):
    """TT, EE, BB and TE: red, band-limited at 3 Nside - 1, with E ≫ B."""
    ell = np.arange(3 * nside)
    shape = (ell > 1) * np.exp(-1.5 * (ell / ell[-1]) ** 2) / (ell + 1) ** 2
    return np.outer([6000, 60, 3, 300], shape)


def healpy_sky(nside, cl, rng):
    """T from one spectrum, or I, Q, U from four."""
    ell, m = hp.Alm.getlm(3 * nside - 1)
    unit = rng.normal(size=(3, len(ell))) + 1j * rng.normal(size=(3, len(ell))) * (m > 0)
    unit /= np.where(m > 0, np.sqrt(2), 1)
    if cl.ndim == 1:
        return hp.alm2map(unit[0] * np.sqrt(cl[ell]), nside)
    tt, ee, bb, te = cl[:, ell]
    shared = te / np.sqrt(np.where(tt > 0, tt, 1))
    e_modes = shared * unit[0] + np.sqrt(ee - shared**2) * unit[1]
    return hp.alm2map([np.sqrt(tt) * unit[0], e_modes, np.sqrt(bb) * unit[2]], nside)


def band_and_holes(nside, rng, half_width=0.15):
    z = hp.pix2vec(nside, np.arange(12 * nside**2))[2]
    return (np.abs(z) > half_width) & (rng.random(len(z)) > 0.05)


def dense_covariance(nside, cl):
    """The covariance of I, Q, U, [3 npix, 3 npix], summed over every real mode."""
    ell, m = hp.Alm.getlm(3 * nside - 1)
    modes = [(i, phase) for i in np.flatnonzero(ell > 1) for phase in (1, 1j)[: 1 + (m[i] > 0)]]
    synthesis = np.zeros((3, len(modes), 36 * nside**2))
    for row, (index, phase) in enumerate(modes):
        for field in range(3):
            alm = np.zeros((3, len(ell)), complex)
            alm[field, index] = phase / np.sqrt(1 + (m[index] > 0))
            synthesis[field, row] = hp.alm2map(alm, nside).ravel()
    t, e, b = synthesis
    tt, ee, bb, te = cl[:, ell[[index for index, _ in modes]], None]
    return t.T @ (tt * t + te * e) + e.T @ (ee * e + te * t) + b.T @ (bb * b)


def dense_fill(maps, seen, covariance, nside):
    """The conditional mean and deviation, with a free monopole and dipole in T (kriging)."""
    data, seen = maps.ravel(), seen.ravel()
    npix = 12 * nside**2
    trends = np.zeros((len(data), 4))
    trends[:npix] = np.column_stack([np.ones(npix), *hp.pix2vec(nside, np.arange(npix))])
    system = np.block(
        [[covariance[np.ix_(seen, seen)], trends[seen]], [trends[seen].T, np.zeros((4, 4))]]
    )
    links = np.hstack([covariance[np.ix_(~seen, seen)], trends[~seen]])
    weights = np.linalg.solve(system, links.T).T
    mean, deviation = data.copy(), np.zeros(len(data))
    mean[~seen] = weights[:, :-4] @ data[seen]
    deviation[~seen] = np.sqrt(np.diag(covariance)[~seen] - np.sum(weights * links, axis=1))
    return mean.reshape(maps.shape), deviation.reshape(maps.shape)
