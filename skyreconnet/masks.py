"""Masks to train and test with. Each is a flat boolean array, true where the sky was seen."""

from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from resunet_cmb.common.geometry import Flat, Healpix, Lattice
from resunet_cmb.common.io.weights import read_mask
from resunet_cmb.common.theory import cache_folder
from skyreconnet.skies import MASKS

PLANCK_MASK_URL = (
    "https://irsa.ipac.caltech.edu/data/Planck/release_3/ancillary-data/masks/"
    "COM_Mask_CMB-common-Mask-Int_2048_R3.00.fits"
)
PLANCK_MASK_HASH = "sha256:23f49a3479073408b83a7f1bb2cca490d9be7f934b2e0e891524b6a1d06a5fc4"
PLANCK_HIDDEN_FRACTION = 0.22

_SOURCES, _SOURCE_RADIUS = 300, 0.8  # of the synthetic Galactic mask, in the paper's pixels
_LEAST_SEEN = 0.4  # of a training mask
_HOLE_COVER = (0.03, 0.25)  # discs × (largest radius)² over the pixels, in a training mask
_DENSEST_DISCS, _DENSEST_SOURCES = 1 / 120, 0.008  # for each pixel
_BAND_CHANCE, _LEVEL_BAND_CHANCE = 0.5, 0.6  # that a sky has a band, and that it is the equator's
_BAND_HALF_WIDTH = (0.03, 0.25)  # in sin b at Nside 64
_RAGGEDNESS, _RAGGED_SLOPE, _BULGE = 0.2, -0.7, 0.6  # of ln of a band's width, against longitude
_TYPICAL_RADIUS, _SCATTERED_COVER = (1.5, 7), (0.05, 0.2)  # in pixels, and the share hidden
_SPECKLE, _STRIPE_CHANCE = 0.02, 0.3  # an image's single hidden pixels, and its chance of a stripe

# The paper states sizes in pixels of Nside 64. We keep the angles at any Nside.
_PAPER_PIXEL = np.sqrt(Healpix(64).pixel_area)


def disc_mask(sphere: Healpix, rng: np.random.Generator) -> np.ndarray:
    """The paper's mask: 150 discs of up to 4 pixels at |b| > 30°, and 100 of up to 10 within."""
    heights = np.concatenate(
        [rng.uniform(0.5, 1, 150) * rng.choice([-1, 1], 150), rng.uniform(-0.5, 0.5, 100)]
    )
    radii = np.concatenate([rng.uniform(0, 4, 150), rng.uniform(0, 10, 100)]) * _PAPER_PIXEL
    return _outside_discs(sphere, heights, radii, rng)


def galactic_mask(sphere: Healpix, rng: np.random.Generator) -> np.ndarray:
    """A stand-in for Planck's mask: a ragged band and point sources, with its sky fraction."""
    radii = np.full(_SOURCES, _SOURCE_RADIUS * _PAPER_PIXEL)
    seen = _outside_discs(sphere, rng.uniform(-1, 1, _SOURCES), radii, rng)
    distance = np.where(seen, _distance_from_band(sphere, np.eye(3), rng), 0)
    return distance > np.quantile(distance, PLANCK_HIDDEN_FRACTION)


def varied_mask(grid: Lattice, rng: np.random.Generator) -> np.ndarray:
    """A random training mask: holes of many sizes, and often a band."""
    while True:
        seen = _varied_image_mask(grid, rng) if isinstance(grid, Flat) else _varied_sky(grid, rng)
        if _LEAST_SEEN < seen.mean() < 1:
            return seen


def scattered_holes(grid: Lattice, rng: np.random.Generator) -> np.ndarray:
    """A random mask of discs that are alike in size, as those about sources are."""
    typical = np.exp(rng.uniform(*np.log(_TYPICAL_RADIUS)))
    count = 1 + int(rng.uniform(*_SCATTERED_COVER) * grid.size / (np.pi * typical**2))
    radii = typical * rng.uniform(0.7, 1.3, count)
    if isinstance(grid, Healpix):
        return _outside_discs(grid, rng.uniform(-1, 1, count), radii * grid.pixel_area**0.5, rng)
    seen = np.ones(grid.size, bool)
    tree = KDTree(np.indices(grid.shape).reshape(2, -1).T)
    for inside in tree.query_ball_point(rng.uniform(0, grid.shape, (count, 2)), radii):
        seen[inside] = False
    return seen


SIMULATED_MASKS = {"circles": disc_mask, "galactic": galactic_mask}


def named_mask(name: str, grid: Lattice, seed: int, column: str | None = None) -> np.ndarray:
    """Return the mask called circles, galactic or planck, or else the one in the file `name`."""
    if name in (*SIMULATED_MASKS, "planck") and not isinstance(grid, Healpix):
        raise ValueError(f"The mask {name} is for HEALPix maps. For images, give a file or none.")
    if name in SIMULATED_MASKS and isinstance(grid, Healpix):
        return SIMULATED_MASKS[name](grid, np.random.default_rng([seed, MASKS, 3]))
    return read_mask(fetch_planck_mask() if name == "planck" else name, grid, column=column)[0]


def fetch_planck_mask() -> Path:
    """Return the path of the Planck 2018 common mask (200 MB), downloading it once."""
    import pooch
    import requests

    name = PLANCK_MASK_URL.rsplit("/", 1)[1]
    download = pooch.HTTPDownloader(progressbar=True, timeout=20)
    try:
        return Path(
            pooch.retrieve(PLANCK_MASK_URL, PLANCK_MASK_HASH, name, cache_folder(), None, download)
        )
    except (requests.RequestException, ValueError) as error:
        cause = "its checksum is wrong" if type(error) is ValueError else type(error).__name__
        raise ValueError(
            f"Could not download Planck's mask ({cause}). Fetch {PLANCK_MASK_URL} by other "
            "means, and pass the file as `mask`."
        ) from error


def _outside_discs(
    sphere: Healpix, heights: np.ndarray, radii: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    centres = np.column_stack([np.arccos(heights), rng.uniform(0, 2 * np.pi, len(heights))])
    seen = np.ones(sphere.size, bool)
    for centre, radius in zip(centres, radii, strict=True):
        for first, last in sphere.base.query_disc(centre, radius).tolist():
            seen[first:last] = False
    return seen


def _distance_from_band(sphere: Healpix, axes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """|sin b| over the half-width of a band that has a bulge and ragged edges."""
    x, y, z = axes @ sphere.positions(np.arange(sphere.size)).T
    orders = np.arange(1, 40)
    longitudes = np.linspace(-np.pi, np.pi, 512)
    waves = np.cos(np.outer(longitudes, orders) + rng.uniform(0, 2 * np.pi, (2, 1, len(orders))))
    edges = np.exp(
        _RAGGEDNESS * waves @ orders**_RAGGED_SLOPE + _BULGE * np.exp(-2 * longitudes**2)
    )
    column = ((np.arctan2(y, x) + np.pi) / (2 * np.pi) * (len(longitudes) - 1)).astype(int)
    return np.abs(z) / edges[(z > 0).astype(int), column]


def _varied_sky(sphere: Healpix, rng: np.random.Generator) -> np.ndarray:
    pixel = np.sqrt(sphere.pixel_area)
    largest = rng.uniform(2, min(12, sphere.nside / 2 + 2))
    discs = int(min(rng.uniform(*_HOLE_COVER) / largest**2, _DENSEST_DISCS) * sphere.size)
    sources = int(rng.uniform(0, _DENSEST_SOURCES) * sphere.size)
    radii = np.concatenate([rng.uniform(0.5, largest, discs), rng.uniform(0.4, 1.3, sources)])
    seen = _outside_discs(sphere, rng.uniform(-1, 1, len(radii)), radii * pixel, rng)
    if rng.random() < _BAND_CHANCE:
        axes = (
            np.eye(3)
            if rng.random() < _LEVEL_BAND_CHANCE
            else np.linalg.qr(rng.normal(size=(3, 3)))[0]
        )
        half_width = rng.uniform(*_BAND_HALF_WIDTH) * np.clip(64 / sphere.nside, 1, 1.6)
        seen &= _distance_from_band(sphere, axes, rng) > half_width
    return seen


def _varied_image_mask(plane: Flat, rng: np.random.Generator) -> np.ndarray:
    y, x = np.indices(plane.shape)
    seen = rng.random(plane.shape) > rng.choice([0, _SPECKLE])
    largest = rng.uniform(2, 2 + min(*plane.shape, 96) / 8)
    for _ in range(1 + int(rng.uniform(*_HOLE_COVER) * plane.size / largest**2)):
        row, column = rng.uniform(0, plane.shape)
        seen &= (y - row) ** 2 + (x - column) ** 2 > rng.uniform(0.7, largest) ** 2
    if rng.random() < _STRIPE_CHANCE:
        (row, column), angle = rng.uniform(0, plane.shape), rng.uniform(0, np.pi)
        across = (y - row) * np.cos(angle) + (x - column) * np.sin(angle)
        seen &= np.abs(across) > rng.uniform(0.5, largest)
    return seen.ravel()
