"""What happens to polarization between last scattering and a map, one effect at a time.

    P_observed = smooth(lens(screen(rotate(P, α), τ), ∇φ), b_ℓ) + noise,      P = Q + iU

This is the model of Guzman and Meyers. P is complex, in µK, on a periodic grid [y, x].
"""

import ducc0
import numpy as np

from resunet_cmb.common import fourier

_REMAP_ACCURACY = 3e-5


def rotate(polarization: np.ndarray | int, alpha: np.ndarray) -> np.ndarray:
    """P → exp(2iα) P, for an angle α in radians."""
    turn = np.empty(alpha.shape, np.result_type(alpha, np.complex64))
    turn.real, turn.imag = np.cos(2 * alpha), np.sin(2 * alpha)  # far faster than a complex exp
    return polarization * turn


def screen(polarization: np.ndarray, tau: np.ndarray) -> np.ndarray:
    """P → exp(-τ) P, where τ is the optical depth to reionization less its mean."""
    return polarization * np.exp(-tau)


def rotate_and_screen(
    q: np.ndarray, u: np.ndarray, alpha: np.ndarray, tau: np.ndarray
) -> np.ndarray:
    """Both at once, in real arithmetic, which rounds alike whether or not the CPU fuses it."""
    factor = screen(rotate(1, alpha), tau)
    product = np.empty_like(factor)
    product.real, product.imag = (
        q * factor.real - u * factor.imag,
        q * factor.imag + u * factor.real,
    )
    return product


def lens(polarization: np.ndarray, points: np.ndarray, deflection: np.ndarray) -> np.ndarray:
    """P(x) → P(x + ∇φ) at the points x. Both they and ∇φ are [(y, x), ...], in pixels."""
    return remap(polarization, points + deflection)


def smooth(polarization: np.ndarray, transfer: np.ndarray) -> np.ndarray:
    """P(ℓ) → b_ℓ P(ℓ), with b on the modes of `fft2`. It may depend on their direction."""
    return fourier.ifft2(fourier.fft2(polarization) * transfer)


def without_shift(deflection: np.ndarray, patch: tuple[int, int]) -> np.ndarray:
    """Remove the mean over the patch in the corner, which shifts E, α and τ unseen."""
    return deflection - deflection[:, : patch[0], : patch[1]].mean(axis=(1, 2), keepdims=True)


def remap(field: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Evaluate a periodic, band-limited complex map at `positions` [2, ...], in pixels."""
    values = ducc0.nufft.u2nu(
        grid=fourier.fft2(field) * (1 / field.size),
        coord=np.ascontiguousarray(positions.reshape(2, -1).T),
        forward=False,
        epsilon=_REMAP_ACCURACY,
        periodicity=field.shape,
        fft_order=True,
    )
    return values.reshape(positions.shape[1:])
