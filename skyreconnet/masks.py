"""Masks to train and test with. Each is a flat boolean array, true where the sky was seen."""

from pathlib import Path

import numpy as np

from resunet_cmb.common.cosmology import cache_folder
from resunet_cmb.common.healpix_files import read_mask, seen_pixels
from skyreconnet.grids import Grid, Plane, Sphere
from skyreconnet.skies import MASKS

PLANCK_MASK_URL = (
    "https://irsa.ipac.caltech.edu/data/Planck/release_3/ancillary-data/masks/"
    "COM_Mask_CMB-common-Mask-Int_2048_R3.00.fits"
)
PLANCK_HIDDEN_FRACTION = 0.22

# The paper states sizes in pixels of Nside 64. We keep the angles at any Nside.
_PAPER_PIXEL = np.sqrt(Sphere(64).pixel_area)


def disc_mask(sphere: Sphere, rng: np.random.Generator) -> np.ndarray:
    """The paper's mask: 150 discs of up to 4 pixels at |b| > 30°, and 100 of up to 10 within."""
    heights = np.concatenate(
        [rng.uniform(0.5, 1, 150) * rng.choice([-1, 1], 150), rng.uniform(-0.5, 0.5, 100)]
    )
    radii = np.concatenate([rng.uniform(0, 4, 150), rng.uniform(0, 10, 100)]) * _PAPER_PIXEL
    return _outside_discs(sphere, heights, radii, rng)


def galactic_mask(sphere: Sphere, rng: np.random.Generator) -> np.ndarray:
    """A stand-in for Planck's mask: a ragged band and point sources, with its sky fraction."""
    seen = _outside_discs(sphere, rng.uniform(-1, 1, 300), np.full(300, 0.8 * _PAPER_PIXEL), rng)
    distance = np.where(seen, _distance_from_band(sphere, np.eye(3), rng), 0)
    return distance > np.quantile(distance, PLANCK_HIDDEN_FRACTION)


def varied_mask(grid: Grid, rng: np.random.Generator) -> np.ndarray:
    """A random training mask: holes of many sizes, and often a band."""
    while True:
        seen = _varied_image_mask(grid, rng) if isinstance(grid, Plane) else _varied_sky(grid, rng)
        if 0.4 < seen.mean() < 1:
            return seen


SIMULATED_MASKS = {"circles": disc_mask, "galactic": galactic_mask}


def named_mask(name: str, sphere: Sphere, seed: int) -> np.ndarray:
    """Return the mask that `--mask` names: circles, galactic, planck or a HEALPix file."""
    if name in SIMULATED_MASKS:
        return SIMULATED_MASKS[name](sphere, np.random.default_rng([seed, MASKS, 3]))
    path = fetch_planck_mask() if name == "planck" else name
    return seen_pixels(read_mask(path).values[0], sphere.nside)


def fetch_planck_mask() -> Path:
    """Return the path of the Planck 2018 common mask (200 MB), downloading it once."""
    import pooch
    import requests

    download = pooch.HTTPDownloader(progressbar=True, timeout=20)

    def checked_download(url: str, partial: str, owner: object) -> None:
        download(url, partial, owner)
        read_mask(partial)  # keeps a proxy's error page out of the cache

    try:
        name = PLANCK_MASK_URL.rsplit("/", 1)[1]
        return Path(
            pooch.retrieve(PLANCK_MASK_URL, None, name, cache_folder(), None, checked_download)
        )
    except (requests.RequestException, ValueError) as error:
        raise ValueError(
            f"Could not download Planck's mask ({type(error).__name__}). Fetch {PLANCK_MASK_URL} "
            "by other means, and pass it as --mask FILE."
        ) from error


def _outside_discs(
    sphere: Sphere, heights: np.ndarray, radii: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    centres = np.column_stack([np.arccos(heights), rng.uniform(0, 2 * np.pi, len(heights))])
    seen = np.ones(sphere.size, bool)
    for centre, radius in zip(centres, radii, strict=True):
        for first, last in sphere.healpix.query_disc(centre, radius).tolist():
            seen[first:last] = False
    return seen


def _distance_from_band(sphere: Sphere, axes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """|sin b| over the half-width of a band that has a bulge and ragged edges."""
    x, y, z = axes @ sphere.positions(np.arange(sphere.size)).T
    orders = np.arange(1, 40)
    longitudes = np.linspace(-np.pi, np.pi, 512)
    waves = np.cos(np.outer(longitudes, orders) + rng.uniform(0, 2 * np.pi, (2, 1, len(orders))))
    edges = np.exp(0.2 * waves @ orders**-0.7 + 0.6 * np.exp(-2 * longitudes**2))
    column = ((np.arctan2(y, x) + np.pi) / (2 * np.pi) * (len(longitudes) - 1)).astype(int)
    return np.abs(z) / edges[(z > 0).astype(int), column]


def _varied_sky(sphere: Sphere, rng: np.random.Generator) -> np.ndarray:
    pixel = np.sqrt(sphere.pixel_area)
    largest = rng.uniform(2, min(12, sphere.nside / 2 + 2))
    discs = int(min(rng.uniform(0.03, 0.25) / largest**2, 1 / 120) * sphere.size)
    sources = int(rng.uniform(0, 0.008) * sphere.size)
    radii = np.concatenate([rng.uniform(0.5, largest, discs), rng.uniform(0.4, 1.3, sources)])
    seen = _outside_discs(sphere, rng.uniform(-1, 1, len(radii)), radii * pixel, rng)
    if rng.random() < 0.5:
        axes = np.eye(3) if rng.random() < 0.6 else np.linalg.qr(rng.normal(size=(3, 3)))[0]
        half_width = rng.uniform(0.03, 0.25) * np.clip(64 / sphere.nside, 1, 1.6)
        seen &= _distance_from_band(sphere, axes, rng) > half_width
    return seen


def _varied_image_mask(plane: Plane, rng: np.random.Generator) -> np.ndarray:
    y, x = np.indices(plane.shape)
    seen = rng.random(plane.shape) > rng.choice([0, 0.02])
    largest = rng.uniform(2, 2 + min(*plane.shape, 96) / 8)
    for _ in range(1 + int(rng.uniform(0.03, 0.25) * plane.size / largest**2)):
        row, column = rng.uniform(0, plane.shape)
        seen &= (y - row) ** 2 + (x - column) ** 2 > rng.uniform(0.7, largest) ** 2
    if rng.random() < 0.3:
        (row, column), angle = rng.uniform(0, plane.shape), rng.uniform(0, np.pi)
        across = (y - row) * np.cos(angle) + (x - column) * np.sin(angle)
        seen &= np.abs(across) > rng.uniform(0.5, largest)
    return seen.ravel()
