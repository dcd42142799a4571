"""Cutting a map into the 2-D tiles that a U-Net sees: four strips, one image, or many squares."""

import math
from functools import cache

import numpy as np
from scipy import ndimage

from resunet_cmb.common.geometry import Healpix, Lattice
from skyreconnet.network.designs import TILE

STRIP_FACES = ((11, 4, 0), (8, 5, 1), (9, 6, 2), (10, 7, 3))
IMAGE_MULTIPLE = 16  # an image is padded so that four poolings divide it


@cache
def tile_pixels(grid: Lattice, halo: int) -> np.ndarray:
    """Return the pixel at each place of the tiles, [tiles, rows, columns].

    A strip has 3 Nside × Nside pixels, inside `halo` pixels of its true neighbours. An image is
    mirrored at its edges.
    """
    if not isinstance(grid, Healpix):
        padding = [(halo, halo + -(side + 2 * halo) % IMAGE_MULTIPLE) for side in grid.shape]
        return np.pad(np.arange(grid.size).reshape(grid.shape), padding, "symmetric")[None]
    face = np.array(STRIP_FACES)[:, :, None, None]
    x, y = np.indices((grid.nside, grid.nside))
    places = np.stack(np.broadcast_arrays(x, y, face), axis=-1)
    strips = grid.base.xyf2pix(places).reshape(4, 3 * grid.nside, grid.nside)
    return _with_halo(grid, strips, halo)


@cache
def pixel_places(grid: Lattice, halo: int) -> np.ndarray:
    """Return where each pixel lies in the flattened tiles, not counting copies in a halo."""
    pixels = tile_pixels(grid, halo)
    rows, columns = (3 * grid.nside, grid.nside) if isinstance(grid, Healpix) else grid.shape
    core = np.s_[:, halo : halo + rows, halo : halo + columns]
    places = np.empty(grid.size, int)
    places[pixels[core]] = np.arange(pixels.size).reshape(pixels.shape)[core]
    return places


class TileCover:
    """Squares of TILE pixels a side, whose middle halves hold the pixels `holes` once each."""

    def __init__(self, grid: Lattice, holes: np.ndarray) -> None:
        self._grid, self._core = grid, TILE // 2
        if isinstance(grid, Healpix):
            self._core = min(self._core, grid.nside)
            places, sides = grid.base.pix2xyf(grid.numbers(holes)), (grid.nside, grid.nside)
        else:
            places = np.column_stack([*np.divmod(holes, grid.shape[1]), 0 * holes])
            sides = grid.shape
        corners = places.copy()  # row, column and face
        last = np.maximum(np.array(sides) - self._core, 0)
        corners[:, :2] = np.minimum(places[:, :2] // self._core * self._core, last)
        self._corners, tiles = np.unique(corners, axis=0, return_inverse=True)
        self.count, self._halo = len(self._corners), math.ceil((TILE - self._core) / 2)
        self._within = (places - corners)[:, :2] + self._halo
        self._members = np.split(np.argsort(tiles), np.cumsum(np.bincount(tiles)))

    def pixels(self, numbers: np.ndarray) -> np.ndarray:
        """[tiles, TILE, TILE], with -1 beyond the map."""
        grid, (row, column, face) = self._grid, self._corners[numbers].T[..., None, None]
        if isinstance(grid, Healpix):
            x, y = np.indices((self._core, self._core))
            cores = grid.base.xyf2pix(np.stack(np.broadcast_arrays(row + x, column + y, face), -1))
            return grid.places(_with_halo(Healpix(grid.nside), cores, self._halo)[:, :TILE, :TILE])
        y, x = np.indices((TILE, TILE)) - self._halo
        y, x, (height, width) = y + row, x + column, grid.shape
        return np.where((y >= 0) & (y < height) & (x >= 0) & (x < width), y * width + x, -1)

    def holes_in(self, number: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which of `holes` a tile answers for, and their rows and columns in it."""
        which = self._members[number]
        return which, self._within[which, 0], self._within[which, 1]


def bends(grid: Lattice, pixels: np.ndarray) -> np.ndarray:
    """How far a tile's rows and columns turn at each pixel, in radians, as they do between faces.

    A smooth sky looks kinked there.
    """
    if not isinstance(grid, Healpix):
        return np.zeros(pixels.shape)
    places = grid.positions(pixels)
    turns = sum(np.linalg.norm(ndimage.convolve1d(places, [1, -2, 1], a), axis=-1) for a in (0, 1))
    return turns / grid.pixel_area**0.5


def _with_halo(sphere: Healpix, tiles: np.ndarray, halo: int) -> np.ndarray:
    for _ in range(2):
        tiles = tiles.swapaxes(1, 2)
        for _ in range(halo):
            before = _step_beyond(sphere, tiles[:, 1], tiles[:, 0])
            after = _step_beyond(sphere, tiles[:, -2], tiles[:, -1])
            tiles = np.concatenate([before[:, None], tiles, after[:, None]], axis=1)
    return tiles


def _step_beyond(sphere: Healpix, previous: np.ndarray, current: np.ndarray) -> np.ndarray:
    """Walk straight on. Directions turn between faces, but opposite neighbours stay opposite."""
    neighbours = sphere.neighbours(current)
    came_from = (neighbours == previous[..., None]).argmax(axis=-1)
    return np.take_along_axis(neighbours, (came_from[..., None] + 4) % 8, axis=-1)[..., 0]
