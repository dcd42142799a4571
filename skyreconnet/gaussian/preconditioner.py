"""A sparse approximate inverse of the covariance of the seen pixels, built from coarse to fine.

The pixels are put in order: first a thin lattice over the whole map, then lattices twice as
dense, down to every pixel. The density of each small block of pixels, given all earlier ones,
is replaced by its density given the nearest earlier ones (Vecchia 1988). That gives
C⁻¹ ≈ GᵀG with a sparse G, which knows the mask, the noise of each pixel and every scale, and
costs time and memory in proportion to the number of pixels.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack
from scipy.spatial import KDTree
from threadpoolctl import threadpool_limits

from resunet_cmb.common.geometry import Lattice

_DENSE_PIXELS = 300  # the coarsest lattices form one block
_ENTRIES_AT_ONCE = 60_000  # of the covariances, so that they stay in the processor's cache
_BLOCKS_AT_ONCE = 256


@dataclass(frozen=True)
class BlockSizes:
    cell_bits: int  # a block is the new pixels among 2^cell_bits places of a lattice
    neighbours: int  # how many earlier pixels it is conditioned on

    @property
    def size(self) -> int:
        return 3 * 2**self.cell_bits // 4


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
        self.parts = []
        # Threads gain nothing on such small matrices, and on a busy machine cost fifty times more.
        with threadpool_limits(1, "blas"):
            for members, own in _conditioning_sets(grid, pixels, blocks):
                # An empty slot holds a pixel so noisy that it tells nothing.
                variances = np.where(members[..., None] < 0, 1e20, noise[members])
                factors = _inverse_factors(signal, pixels[members], variances, own * components)
                slots = members.clip(0)[..., None] * components + np.arange(components)
                self.parts.append((slots.reshape(len(members), -1).astype(np.int32), factors))
                advance(int(np.count_nonzero(members[:, -own:] >= 0)))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        single = values.astype(np.float32).ravel()
        result = np.zeros_like(single)
        for slots, factors in self.parts:
            whitened = factors @ single.take(slots)[..., None]
            np.add.at(result, slots.ravel(), (whitened.swapaxes(1, 2) @ factors).ravel())
        return result.reshape(values.shape)


def _conditioning_sets(
    grid: Lattice, pixels: np.ndarray, blocks: BlockSizes
) -> Iterator[tuple[np.ndarray, int]]:
    """Yield rows of indices into `pixels`, -1 for none, and how many at the end are the block."""
    keys = grid.tree_keys(pixels)
    lattice = np.argsort(keys)
    keys = keys[lattice]
    while len(lattice) > _DENSE_PIXELS:
        coarser = np.diff(keys >> 2, prepend=-1) > 0
        new = np.flatnonzero(~coarser)
        if len(new):
            _, starts, block = np.unique(
                keys[new] >> blocks.cell_bits, return_index=True, return_inverse=True
            )
            own = np.full((len(starts), blocks.size), -1)
            own[block, np.arange(len(new)) - starts[block]] = new
            # The entry past the end is for the neighbours that the tree cannot find.
            rank = np.append(np.full(len(lattice), -1), len(own))
            rank[new] = block
            tree = KDTree(grid.positions(pixels[lattice]), balanced_tree=False, compact_nodes=False)
            for first in range(0, len(own), _BLOCKS_AT_ONCE):
                group = own[first : first + _BLOCKS_AT_ONCE]
                members = np.hstack([_nearest_earlier(tree, rank, group, blocks), group])
                yield np.where(members < 0, -1, lattice[members]), blocks.size
        lattice, keys = lattice[coarser], keys[coarser] >> 2
    yield lattice[None], len(lattice)


def _nearest_earlier(
    tree: KDTree, rank: np.ndarray, own: np.ndarray, blocks: BlockSizes
) -> np.ndarray:
    filled = (own >= 0)[..., None]
    centres = (tree.data[own] * filled).sum(axis=1) / filled.sum(axis=1)
    _, near = tree.query(centres, k=blocks.size + 2 * blocks.neighbours)
    earlier = rank[near] < rank[own[:, :1]]
    chosen = np.argsort(~earlier, axis=1, kind="stable")[:, : blocks.neighbours]
    return np.take_along_axis(np.where(earlier, near, -1), chosen, axis=1)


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
