"""Blocks of seen pixels from coarse to fine, and the earlier pixels that each is conditioned on."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from resunet_cmb.common.geometry import Lattice

_DENSE_PIXELS = 300  # the coarsest lattices form one block
_BLOCKS_AT_ONCE, _ALIKE_AT_ONCE = 256, 4096
_FEWEST_ALIKE, _CANDIDATES, _MOST_FAILURES = 8, 3, 2
_SHAPE_STEP, _NOISE_STEP = 0.04, 0.3  # in ln of a block's sides and noise, between kinds of block
_MOST_BEND = 0.005  # of a step, from where its model has a pixel. At 0.03 the iterations triple.
_MOST_NOISE_RATIO = 2.0
_X_BITS, _Y_BITS = 0x1555555555555555, 0x2AAAAAAAAAAAAAAA  # of a tree key


@dataclass(frozen=True)
class BlockSizes:
    cell_bits: int  # a block is the new pixels among 2^cell_bits places of a lattice
    neighbours: int  # how many earlier pixels it is conditioned on

    @property
    def size(self) -> int:
        return 3 * 2**self.cell_bits // 4


class Scale:
    """The pixels of one lattice that the next coarser one lacks, in blocks.

    `lattice` holds indices into `pixels`, in the order of their tree `keys`. So do the rows that
    the methods yield: first a block's neighbours and then its own pixels, with -1 for none.
    """

    def __init__(
        self, places: np.ndarray, lattice: np.ndarray, keys: np.ndarray, blocks: BlockSizes
    ) -> None:
        self._lattice, self._keys, self._blocks = lattice, keys, blocks
        new = np.flatnonzero(np.diff(keys >> 2, prepend=-1) == 0)
        is_first = np.diff(keys[new] >> blocks.cell_bits, prepend=-1) > 0
        starts, block = np.flatnonzero(is_first), np.cumsum(is_first) - 1
        self._own = np.full((len(starts), blocks.size), -1, np.int32)
        self._own[block, np.arange(len(new)) - starts[block]] = new
        # The entry past the end is for the neighbours that cannot be found.
        self._rank = np.full(len(lattice) + 1, -1, np.int32)
        self._rank[new], self._rank[-1] = block, len(starts)
        self._tree = KDTree(places, 24, balanced_tree=False, compact_nodes=False)
        self.is_left = np.ones(len(starts), bool)

    def singles(self) -> Iterator[np.ndarray]:
        """The blocks that `alike` has not taken."""
        left = np.flatnonzero(self.is_left)
        for first in range(0, len(left), _BLOCKS_AT_ONCE):
            members = self._members(left[first : first + _BLOCKS_AT_ONCE])
            yield np.where(members < 0, -1, self._lattice[members])

    def alike(self, noise: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield one block, and blocks that are copies of it in shape, neighbours and noise.

        Away from the mask's edges nearly all are. `noise` is the variance of each of `pixels`.
        """
        noise, rng = noise[self._lattice].astype(np.float32), np.random.default_rng(0)
        place_of = np.full(self._keys[-1] + 2, -1, np.int32)
        place_of[self._keys] = np.arange(len(self._keys))
        for kind in self._kinds(noise):
            failures = 0
            while len(kind) >= _FEWEST_ALIKE and failures < _MOST_FAILURES:
                model = self._most_compact(self._members(rng.choice(kind, _CANDIDATES)))
                for some in np.array_split(kind, 1 + len(kind) // _ALIKE_AT_ONCE):
                    taken, members = self._copies(model, some, place_of, noise)
                    self.is_left[taken] = False
                    if len(taken):
                        yield self._lattice[model], self._lattice[members]
                failures += int(np.count_nonzero(~self.is_left[kind]) < _FEWEST_ALIKE)
                kind = kind[self.is_left[kind]]

    def _kinds(self, noise: np.ndarray) -> list[np.ndarray]:
        """The whole blocks, by the sides of a triangle within them and by their noise."""
        whole = np.flatnonzero(self._own[:, -1] >= 0)
        own, third = self._own[whole], self._blocks.size // 3
        corners = self._tree.data[own[:, [0, third + third // 4, -1]]]
        sides = np.linalg.norm(corners - np.roll(corners, 1, axis=1), axis=-1)
        traits = np.c_[np.log(sides) / _SHAPE_STEP, np.log(noise[own].mean(1)) / _NOISE_STEP]
        _, kind, counts = np.unique(traits.round(), axis=0, return_inverse=True, return_counts=True)
        return np.split(whole[np.argsort(kind, kind="stable")], np.cumsum(counts)[:-1])

    def _most_compact(self, candidates: np.ndarray) -> np.ndarray:
        """Beside a gap, a block must reach further for its neighbours."""
        return candidates[self._tree.data[candidates].var(axis=1).sum(axis=1).argmin()]

    def _copies(
        self, model: np.ndarray, blocks: np.ndarray, place_of: np.ndarray, noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Those `blocks` onto which the model can be moved, and their members."""
        keys, start = self._keys[model], self._keys[self._own[blocks, -1:]]
        moved = 0
        for bits, others in ((_X_BITS, _Y_BITS), (_Y_BITS, _X_BITS)):
            offsets = ((keys & bits) - (keys[-1] & bits)) & bits
            moved = moved | ((start | others) + offsets) & bits  # carries jump the other bits
        members = place_of.take(moved, mode="clip")
        fits = (self._rank[members[:, : -self._blocks.size]] < blocks[:, None]).all(axis=1)
        blocks, members = blocks[fits], members[fits]
        points = self._tree.data[model] - self._tree.data[model].mean(axis=0)
        axes = np.linalg.svd(points, full_matrices=False).U
        affine = np.c_[axes[:, :2], np.full(len(model), len(model) ** -0.5)]
        found = self._tree.data[members]
        fitted = affine.T @ found
        along = fitted[:, :2] / np.linalg.norm(fitted[:, :2], axis=-1, keepdims=True)
        bends = abs((found - affine @ fitted) @ along.mT).max(axis=(1, 2), initial=0)
        step = np.linalg.norm(points[-1] - points[-2])
        ratios = abs(np.log(noise[members] / noise[model])).max(axis=1, initial=0)
        fits = (bends < _MOST_BEND * step) & (ratios < np.log(_MOST_NOISE_RATIO))
        return blocks[fits], members[fits]

    def _members(self, blocks: np.ndarray) -> np.ndarray:
        own, sizes = self._own[blocks], self._blocks
        filled = (own >= 0)[..., None]
        centres = (self._tree.data[own] * filled).sum(axis=1) / filled.sum(axis=1)
        _, near = self._tree.query(centres, k=sizes.size + 2 * sizes.neighbours)
        earlier = self._rank[near] < blocks[:, None]
        chosen = np.argsort(~earlier, axis=1, kind="stable")[:, : sizes.neighbours]
        return np.hstack([np.take_along_axis(np.where(earlier, near, -1), chosen, axis=1), own])


def scales(grid: Lattice, pixels: np.ndarray, blocks: BlockSizes) -> Iterator[Scale | np.ndarray]:
    """From fine to coarse, and last the indices into `pixels` of the coarsest lattices."""
    keys = grid.tree_keys(pixels)
    lattice = np.argsort(keys).astype(np.int32)
    keys = keys[lattice]
    while len(lattice) > _DENSE_PIXELS:
        coarser = np.diff(keys >> 2, prepend=-1) > 0
        if not coarser.all():
            yield Scale(grid.positions(pixels[lattice]), lattice, keys, blocks)
        lattice, keys = lattice[coarser], keys[coarser] >> 2
    yield lattice
