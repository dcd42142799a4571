"""From spectra to correlation functions and back: ξ(θ) = Σ (2ℓ + 1)/4π C_ℓ d^ℓ_mn(θ)."""

import ducc0
import numpy as np

SCALAR, CROSS, PLUS, MINUS = (0, 0), (2, 0), (2, 2), (2, -2)
"""The indices (m, n) for TT, TE, EE + BB and EE - BB."""


def correlation(spectrum: np.ndarray, theta: np.ndarray, indices: tuple[int, int]) -> np.ndarray:
    options, weights, norm = _ducc_terms(len(spectrum) - 1, theta, indices)
    alm = np.zeros((len(weights), len(spectrum)), complex)
    alm[0] = spectrum * norm
    return (weights @ ducc0.sht.alm2leg(alm=alm, **options)[..., 0]).real


def spectrum_of(
    weighted: np.ndarray, theta: np.ndarray, indices: tuple[int, int], lmax: int
) -> np.ndarray:
    """Invert `correlation`, given ξ times the weights of a quadrature rule over the sphere."""
    options, weights, norm = _ducc_terms(lmax, theta, indices)
    alm = np.zeros((len(weights), lmax + 1), complex)
    ducc0.sht.leg2alm(leg=np.outer(weights.conj(), weighted)[..., None], alm=alm, **options)
    return alm[0].real / norm


def _ducc_terms(
    lmax: int, theta: np.ndarray, indices: tuple[int, int]
) -> tuple[dict, np.ndarray, np.ndarray]:
    """Wigner's d^ℓ_mn is, but for a factor, the harmonic of order m and spin n on a meridian."""
    order, spin = indices
    options = {
        "lmax": lmax,
        "theta": theta,
        "spin": abs(spin),
        "mval": np.array([order], np.uintp),
        "mstart": np.zeros(1, np.uintp),
    }
    weights = np.array([-1, 1j * np.sign(spin)] if spin else [1 + 0j])
    return options, weights, np.sqrt((2 * np.arange(lmax + 1) + 1) / (4 * np.pi))
