"""How rough a map is from place to place: by each pixel less the mean of its neighbours."""

import numpy as np
from scipy.spatial import KDTree

from resunet_cmb.common.geometry import Lattice

_SAMPLED_PIXELS = 200_000
_SHORE_STEPS, _NEAREST = 5, 64  # how far from the holes, and over how many pixels, it is measured
_AT_ONCE = 2**16


def neighbourhoods(grid: Lattice, seen: np.ndarray, pixels: np.ndarray | None = None) -> np.ndarray:
    """Those `pixels` whose neighbours are all seen, and the neighbours: [n, 9]. None takes many."""
    if pixels is None:
        stride = max(seen.size // _SAMPLED_PIXELS, 1) | 1
        pixels = stride * np.flatnonzero(seen[::stride])
    around = grid.neighbours(pixels)
    return np.column_stack([pixels, around])[((around >= 0) & seen[around]).all(axis=1)]


def fine_structure(values: np.ndarray) -> np.ndarray:
    """From a map's values in `neighbourhoods`."""
    return values[:, 0] - values[:, 1:].mean(axis=1)


def shores(grid: Lattice, seen: np.ndarray, holes: np.ndarray, steps: int) -> list[np.ndarray]:
    """The seen pixels that lie 1, 2 and so on up to `steps` from the pixels `holes`."""
    reached, fronts = ~seen, [holes]
    for _ in range(steps):
        parts = np.array_split(fronts[-1], 1 + len(fronts[-1]) // _AT_ONCE)
        around = (near[(near >= 0) & ~reached[near]] for near in map(grid.neighbours, parts))
        fronts.append(np.unique(np.concatenate(list(around))))
        reached[fronts[-1]] = True
    return fronts[1:]


def relative_roughness(
    grid: Lattice, values: np.ndarray, seen: np.ndarray, holes: np.ndarray
) -> np.ndarray:
    """For each of the pixels `holes`, the rms of the fine structure near it over the map's."""
    near = neighbourhoods(grid, seen, np.concatenate(shores(grid, seen, holes, _SHORE_STEPS)))
    if len(near) < _NEAREST:
        return np.ones(len(holes))
    usual = np.mean(fine_structure(values[neighbourhoods(grid, seen)]) ** 2)
    power, tree = fine_structure(values[near]) ** 2, KDTree(grid.positions(near[:, 0]))
    parts = np.array_split(holes, 1 + len(holes) // _AT_ONCE)
    local = [power[tree.query(grid.positions(part), _NEAREST)[1]].mean(axis=1) for part in parts]
    return np.sqrt(np.concatenate(local) / (usual or 1))
