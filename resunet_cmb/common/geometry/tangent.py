"""The stereographic projection onto a plane that touches the sphere.

It is conformal, so it shears nothing and makes no B. A point at an angle θ from the plane's middle
lies 2 tan(θ/2) from it, where lengths grow by 2 / (1 + cos θ).

A plane is given by its `axes` [3, 3]: its middle, and the directions of its x and of its y.
Vectors are [3, ...], and angles and coordinates are in radians.
"""

import numpy as np

from resunet_cmb.common.geometry.image import unit_vectors


def angles_of(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Latitude and longitude."""
    x, y, z = vectors
    return np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)


def axes_at(latitude: np.ndarray | float, longitude: np.ndarray | float) -> np.ndarray:
    """A direction, and east and north there."""
    return unit_vectors(
        np.array([latitude, 0, latitude + np.pi / 2]),
        np.array([longitude, longitude + np.pi / 2, longitude]),
    ).T


def onto_plane(axes: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return y, x and the factor by which lengths grow."""
    height, x, y = axes @ vectors
    scale = 2 / (1 + height)
    return y * scale, x * scale, scale


def from_plane(y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Undo the projection, in the plane's own axes."""
    shrink = 1 / (1 + (x * x + y * y) / 4)
    return np.array([2 * shrink - 1, x * shrink, y * shrink])


def spin_onto_plane(axes: np.ndarray, vectors: np.ndarray, longitude: np.ndarray) -> np.ndarray:
    """The factor exp(2iγ) that carries Q + iU onto the plane, with γ from its x to south."""
    longitude = longitude.astype(np.float32)
    east = axes[:, :2].astype(np.float32) @ [-np.sin(longitude), np.cos(longitude)]
    height, x, y = (axes @ vectors).astype(np.float32)
    lean = east[0] / (1 + height)
    return -((east[1] - x * lean + 1j * (east[2] - y * lean)) ** 2)  # south is east turned by 90°
