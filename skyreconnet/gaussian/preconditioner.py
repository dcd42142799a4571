"""A sparse approximate inverse of the covariance of the seen pixels, built from coarse to fine.

The pixels are put in order: first a thin lattice over the whole map, then lattices twice as
dense, down to every pixel. The density of each small block of pixels, given all earlier ones,
is replaced by its density given the nearest earlier ones (Vecchia 1988). That gives
C⁻¹ ≈ GᵀG with a sparse G, which knows the mask, the noise of each pixel and every scale, and
costs time and memory in proportion to the number of pixels. On a large map most blocks are alike,
and share their rows of G.
"""

from collections.abc import Callable

import numpy as np
from scipy.linalg import lapack
from threadpoolctl import threadpool_limits

from resunet_cmb.common.geometry import Lattice
from skyreconnet.gaussian.conditioning import BlockSizes, Scale, scales
from skyreconnet.gaussian.memory import SHARED_FROM, require_room_for_blocks

_ENTRIES_AT_ONCE = 60_000  # of the covariances, so that they stay in the processor's cache


class LocalInverse:
    """Applies GᵀG to values [seen pixels, components].

    Args:
        pixels: The seen pixels.
        signal: Given pixels [n, k], returns their signal covariance, [n, k c, k c].
        noise: The noise variance of the seen pixels, [seen pixels, c].
    """

    def __init__(
        self,
        grid: Lattice,
        pixels: np.ndarray,
        signal: Callable[[np.ndarray], np.ndarray],
        noise: np.ndarray,
        blocks: BlockSizes,
        advance: Callable[[int], object],
    ) -> None:
        components = noise.shape[1]
        self.parts: list[tuple[np.ndarray, np.ndarray]] = []

        def factors_of(members: np.ndarray, own: int) -> np.ndarray:
            # An empty slot holds a pixel so noisy that it tells nothing.
            variances = np.where(members[..., None] < 0, 1e20, noise[members])
            return _inverse_factors(signal, pixels[members], variances, own * components)

        def add(members: np.ndarray, factors: np.ndarray) -> None:
            slots = members.clip(0)[..., None] * components + np.arange(components, dtype=np.int32)
            self.parts.append((slots.reshape(len(members), -1), factors))
            advance(int(np.count_nonzero(members[:, -factors.shape[-2] // components :] >= 0)))

        # Threads gain nothing on such small matrices, and on a busy machine cost fifty times more.
        with threadpool_limits(1, "blas"):
            for scale in scales(grid, pixels, blocks):
                if not isinstance(scale, Scale):
                    add(scale[None], factors_of(scale[None], len(scale)))
                    continue
                # The axes of Q and U turn from block to block.
                if components == 1 and len(scale.is_left) * blocks.size > SHARED_FROM:
                    for model, copies in scale.alike(noise[:, 0]):
                        add(copies, factors_of(model[None], blocks.size)[0])
                    require_room_for_blocks(grid, int(scale.is_left.sum()), blocks)
                for members in scale.singles():
                    add(members, factors_of(members, blocks.size))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        single = values.astype(np.float32).ravel()
        result = np.zeros_like(single)
        for slots, factors in self.parts:
            rows = single.take(slots) if factors.ndim == 2 else single.take(slots)[:, None]
            np.add.at(result, slots.ravel(), (rows @ factors.mT @ factors).ravel())
        return result.reshape(values.shape)


def _inverse_factors(
    signal: Callable[[np.ndarray], np.ndarray], pixels: np.ndarray, noise: np.ndarray, rows: int
) -> np.ndarray:
    """Return the last rows of L⁻¹, where L Lᵀ is the covariance of each row of pixels."""
    noise = noise.reshape(len(pixels), -1)
    size = noise.shape[1]
    last_columns = np.asfortranarray(np.eye(size)[:, -rows:])
    factors = np.empty((len(pixels), rows, size), np.float32)
    at_once = max(1, _ENTRIES_AT_ONCE // size**2)
    for first in range(0, len(pixels), at_once):
        matrices = signal(pixels[first : first + at_once])
        np.einsum("nii->ni", matrices)[:] += noise[first : first + at_once]
        for index, matrix in enumerate(matrices, first):
            lower, failed = lapack.dpotrf(matrix.T, lower=1, clean=0, overwrite_a=1)
            if failed:
                raise ValueError(
                    "The covariance of the seen pixels is singular. Give a larger noise level, "
                    "or leave it to be estimated."
                )
            factors[index] = lapack.dtrtrs(lower, last_columns, lower=1, trans=1)[0].T
    factors[np.abs(factors) < 1e-8] = 0  # what is left of the empty slots
    return factors
