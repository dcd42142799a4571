"""Simulated temperature skies in µK, each with a cosmology of its own."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from resunet_cmb.common.geometry import Healpix
from resunet_cmb.common.geometry.harmonics import harmonics
from resunet_cmb.common.instrument import spherical_beam
from resunet_cmb.common.io.datasets import Header
from resunet_cmb.common.outputs import PathLike
from resunet_cmb.common.theory import Cosmology, run_camb

PLANCK_2018 = Cosmology(H0=67.37, ombh2=0.02233, omch2=0.1198, ns=0.9652, tau=0.054, As=2.105e-9)
ERRORS = {"H0": 0.54, "ombh2": 0.00015, "omch2": 0.0012, "ns": 0.0042, "tau": 0.0074, "As": 3e-11}

EXPANSION_TABLE = Path(__file__).parent / "tables" / "log_tt_expansion.npz"
EXPANSION_LMAX = 3100

# The range that real maps span, for training.
_MATCHED_BEAM, _ANY_BEAM, _MATCHED_SHARE = (0.8, 1.25), (0, 3), 0.6  # FWHM in pixels
_LEAST_NOISE, _MOST_NOISES = 0.7, (6, 30)  # µK in a pixel; half the skies stop at each
_AVERAGED_SHARE = 0.25

TRAINING, VALIDATION, TEST, MASKS, ORDER, DATASET = range(1, 7)
"""Random streams. No sky of one is ever drawn in another, whatever the seeds."""


@dataclass(frozen=True)
class Viewing:
    """How a sky is seen. The defaults are the paper's at Nside 64."""

    beam_pixels: float = 0.92 * 60 / Healpix(64).pixel_arcmin  # FWHM over the pixel's side
    pixel_noise: float = 0.0  # µK in each pixel
    averaged: bool = False  # pixels average a finer map, which aliases power into them
    shrink: int = 1  # a miniature: its pixels have the statistics of this many times its Nside

    def beam(self, sphere: Healpix) -> float:
        """FWHM in arcmin."""
        return self.beam_pixels * sphere.pixel_arcmin

    def noise(self, sphere: Healpix) -> float:
        """In µK-arcmin."""
        return self.pixel_noise * sphere.pixel_arcmin


PAPER_VIEWING = Viewing()
TEST_VIEWING = Viewing(pixel_noise=3.0)


def varied_viewing(rng: np.random.Generator, shrink: int = 1) -> Viewing:
    """Draw from the range that real maps at a given Nside span."""
    beams = rng.uniform(*_MATCHED_BEAM), rng.uniform(*_ANY_BEAM)
    return Viewing(
        beam_pixels=rng.choice(beams, p=[_MATCHED_SHARE, 1 - _MATCHED_SHARE]),
        pixel_noise=np.exp(rng.uniform(np.log(_LEAST_NOISE), np.log(rng.choice(_MOST_NOISES)))),
        averaged=rng.random() < _AVERAGED_SHARE,
        shrink=shrink,
    )


def cosmology_at(offsets: np.ndarray) -> Cosmology:
    """Return the cosmology that lies `offsets` errors from Planck's, in the order of ERRORS."""
    centre = asdict(PLANCK_2018)
    steps = zip(ERRORS.items(), offsets, strict=True)
    return replace(PLANCK_2018, **{name: centre[name] + error * n for (name, error), n in steps})


def temperature_spectrum(offsets: np.ndarray, lmax: int) -> np.ndarray:
    """Return lensed C_ℓ in µK² for `cosmology_at(offsets)`, for ℓ = 0 to lmax.

    ln C_ℓ is expanded to second order in each offset, without cross terms.
    """
    if lmax > EXPANSION_LMAX:
        raise ValueError(f"Simulated skies end at ℓ = {EXPANSION_LMAX}. Use a smaller Nside.")
    centre, slopes, curvatures = _expansion()
    spectrum = np.exp(centre + offsets @ slopes + offsets**2 @ curvatures / 2)
    return np.concatenate([[0, 0], spectrum])[: lmax + 1]


def simulate_sky(
    sphere: Healpix, viewing: Viewing, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return a RING map in µK, and the C_ℓ of its cosmology before the beam, to 3 Nside - 1.

    The map is Σ b_ℓ a_ℓm Y_ℓm + noise. A miniature, s times coarser, has the spectrum s² C_sℓ.
    """
    fine = Healpix(2 * sphere.nside) if viewing.averaged else sphere
    shrink = viewing.shrink
    spectrum = temperature_spectrum(rng.standard_normal(len(ERRORS)), shrink * fine.lmax)
    spectrum = spectrum[::shrink] * shrink**2
    smoothed = spectrum * spherical_beam(viewing.beam(sphere), fine.lmax) ** 2
    transform = harmonics(fine)
    sky = transform.synthesis(transform.draw(smoothed[None, None], rng))[0]
    if viewing.averaged:
        sky = sphere.average(sky, fine)
    noise = viewing.pixel_noise * rng.standard_normal(sphere.size)
    return sky + noise, spectrum[: sphere.lmax + 1]


def numbered_sky(
    sphere: Healpix,
    viewing: Viewing | Callable[[np.random.Generator], Viewing],
    seed: int,
    stream: int,
    index: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return what `simulate_sky` does, for one place in one endless stream of skies."""
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, index)))
    return simulate_sky(sphere, viewing(rng) if callable(viewing) else viewing, rng)


def dataset_recipe(
    *, nside: int, count: int, seed: int
) -> tuple[Header, Callable[[int], dict[str, np.ndarray]]]:
    """Return what `write_dataset` needs for the paper's skies: RING, noiseless, one-pixel beam."""
    sphere = Healpix(nside)
    temperature_spectrum(np.zeros(len(ERRORS)), sphere.lmax)  # refuses too large an Nside now
    settings = {
        "nside": nside,
        "ordering": "RING",
        "beam": PAPER_VIEWING.beam(sphere),
        "noise": PAPER_VIEWING.noise(sphere),
        "cosmology": asdict(PLANCK_2018),
        "cosmology_errors": ERRORS,
    }
    header = Header("full", count, {"t": sphere.shape}, {"t": "uK"}, seed, settings=settings)
    return header, partial(_dataset_example, nside, seed)


def _dataset_example(nside: int, seed: int, index: int) -> dict[str, np.ndarray]:
    return {"t": numbered_sky(Healpix(nside), PAPER_VIEWING, seed, DATASET, index)[0]}


def write_expansion(path: PathLike = EXPANSION_TABLE) -> None:
    """Recompute the packaged table from 13 CAMB calls: the centre, and ±1.5 errors in each."""

    def log_spectrum(offsets: np.ndarray) -> np.ndarray:
        return np.log(run_camb(cosmology_at(offsets), EXPANSION_LMAX, 1)["tt_lensed"][2:])

    step = 1.5
    centre = log_spectrum(np.zeros(len(ERRORS)))
    above, below = (
        np.array([log_spectrum(sign * step * axis) for axis in np.eye(len(ERRORS))])
        for sign in (1, -1)
    )
    np.savez_compressed(
        path,
        format_version=1,
        centre=centre.astype(np.float32),
        slopes=((above - below) / (2 * step)).astype(np.float32),
        curvatures=((above + below - 2 * centre) / step**2).astype(np.float32),
    )


@cache
def _expansion() -> list[np.ndarray]:
    with np.load(EXPANSION_TABLE) as table:
        return [table[name].astype(float) for name in ("centre", "slopes", "curvatures")]
