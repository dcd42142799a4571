"""Cutting a map into the 2-D tiles that a U-Net sees: four strips of a sphere, or one image."""

from functools import cache

import numpy as np

from resunet_cmb.common.geometry import Healpix, Lattice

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
    for _ in range(2):
        strips = strips.swapaxes(1, 2)
        for _ in range(halo):
            before = _step_beyond(grid, strips[:, 1], strips[:, 0])
            after = _step_beyond(grid, strips[:, -2], strips[:, -1])
            strips = np.concatenate([before[:, None], strips, after[:, None]], axis=1)
    return strips


@cache
def pixel_places(grid: Lattice, halo: int) -> np.ndarray:
    """Return where each pixel lies in the flattened tiles, not counting copies in a halo."""
    pixels = tile_pixels(grid, halo)
    rows, columns = (3 * grid.nside, grid.nside) if isinstance(grid, Healpix) else grid.shape
    core = np.s_[:, halo : halo + rows, halo : halo + columns]
    places = np.empty(grid.size, int)
    places[pixels[core]] = np.arange(pixels.size).reshape(pixels.shape)[core]
    return places


def _step_beyond(sphere: Healpix, previous: np.ndarray, current: np.ndarray) -> np.ndarray:
    """Walk straight on. Directions turn between faces, but opposite neighbours stay opposite."""
    neighbours = sphere.neighbours(current)
    came_from = (neighbours == previous[..., None]).argmax(axis=-1)
    return np.take_along_axis(neighbours, (came_from[..., None] + 4) % 8, axis=-1)[..., 0]
