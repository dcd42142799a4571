"""Cutting a map into the 2-D tiles that a U-Net sees: four strips of a sphere, or one image."""

from functools import cache

import numpy as np

from skyreconnet.grids import Grid, Sphere

STRIP_FACES = ((11, 4, 0), (8, 5, 1), (9, 6, 2), (10, 7, 3))
IMAGE_MULTIPLE = 16  # an image is padded so that four poolings divide it
# Four poolings need Nside 16. The tables of the fast network's transform grow as Nside³.
NSIDES = {"paper": (16, 512), "fast": (8, 128)}


def require_trainable(preset: str, grid: Grid) -> None:
    low, high = NSIDES[preset]
    if isinstance(grid, Sphere) and not low <= grid.nside <= high:
        raise ValueError(
            f"The {preset} network takes Nside {low} to {high}, not {grid.nside}. "
            "The exact fill needs no training and takes any."
        )
    if preset == "paper" and not isinstance(grid, Sphere):
        raise ValueError("The paper's network takes HEALPix maps. Use --preset fast on images.")


@cache
def tile_pixels(grid: Grid, halo: int) -> np.ndarray:
    """Return the pixel at each place of the tiles, [tiles, rows, columns].

    A strip has 3 Nside × Nside pixels, inside `halo` pixels of its true neighbours. An image is
    mirrored at its edges.
    """
    if not isinstance(grid, Sphere):
        padding = [(halo, halo + -(side + 2 * halo) % IMAGE_MULTIPLE) for side in grid.shape]
        return np.pad(np.arange(grid.size).reshape(grid.shape), padding, "symmetric")[None]
    face = np.array(STRIP_FACES)[:, :, None, None]
    x, y = np.indices((grid.nside, grid.nside))
    places = np.stack(np.broadcast_arrays(x, y, face), axis=-1)
    strips = grid.healpix.xyf2pix(places).reshape(4, 3 * grid.nside, grid.nside)
    for _ in range(2):
        strips = strips.swapaxes(1, 2)
        for _ in range(halo):
            before = _step_beyond(grid, strips[:, 1], strips[:, 0])
            after = _step_beyond(grid, strips[:, -2], strips[:, -1])
            strips = np.concatenate([before[:, None], strips, after[:, None]], axis=1)
    return strips


@cache
def pixel_places(grid: Grid, halo: int) -> np.ndarray:
    """Return where each pixel lies in the flattened tiles, not counting copies in a halo."""
    pixels = tile_pixels(grid, halo)
    rows, columns = (3 * grid.nside, grid.nside) if isinstance(grid, Sphere) else grid.shape
    core = np.s_[:, halo : halo + rows, halo : halo + columns]
    places = np.empty(grid.size, int)
    places[pixels[core]] = np.arange(pixels.size).reshape(pixels.shape)[core]
    return places


def _step_beyond(sphere: Sphere, previous: np.ndarray, current: np.ndarray) -> np.ndarray:
    """Walk straight on. Directions turn between faces, but opposite neighbours stay opposite."""
    neighbours = sphere.neighbours(current)
    came_from = (neighbours == previous[..., None]).argmax(axis=-1)
    return np.take_along_axis(neighbours, (came_from[..., None] + 4) % 8, axis=-1)[..., 0]
