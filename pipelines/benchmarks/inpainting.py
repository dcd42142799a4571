"""The inpainting cases of `pipelines.benchmark`, on skies with 3 µK of noise a pixel."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from pipelines.benchmarks.timing import Case, Work, command
from resunet_cmb.common.geometry import Flat, Healpix
from skyreconnet.diffusive import DiffusiveFill
from skyreconnet.inpainting import inpaint
from skyreconnet.masks import named_mask, varied_mask
from skyreconnet.skies import TEST, TEST_VIEWING, numbered_sky

_SEED = 90
_FURTHER = 100  # samples


def masked_sky(nside: int, index: int = 0) -> np.ndarray:
    """A sky in µK with NaN under a synthetic Galactic mask."""
    sphere = Healpix(nside)
    sky, _ = numbered_sky(sphere, TEST_VIEWING, _SEED, TEST, index)
    return np.where(named_mask("galactic", sphere, _SEED), sky, np.nan)


def _fill(make_map: Callable[[], np.ndarray], **options: Any) -> Callable[[Path], Work]:
    return lambda scratch: partial(inpaint, make_map(), seed=1, **options)


def _polarized() -> np.ndarray:
    """Q and U with the shape of the TT spectrum, and so with equal E and B."""
    return np.array([masked_sky(64, index) for index in range(3)]) * [[1], [0.02], [0.02]]


def _image() -> np.ndarray:
    rng, plane = np.random.default_rng(_SEED), Flat((256, 256))
    image = rng.standard_normal(plane.shape).cumsum(0).cumsum(1)
    return np.where(varied_mask(plane, rng).reshape(plane.shape), image, np.nan)


def _diffusive(scratch: Path) -> Work:
    sky = masked_sky(64)
    return lambda: DiffusiveFill(Healpix(64), np.isfinite(sky))(sky)


def _further_samples(scratch: Path) -> Work:
    """Once the set-up for many is done, as cmbpaint's is."""
    samples = inpaint(masked_sky(32), seed=1).stream(100 * _FURTHER)
    return lambda: list(islice(samples, _FURTHER))


def _cmbpaint(scratch: Path) -> Work:
    """Its step for each sample, whose time follows the sizes of its Cholesky factors alone."""
    from CMBPAInT.Tools.inpainting_tools import Inpaint

    sky, rng = masked_sky(32), np.random.default_rng(_SEED)
    seen, holes = np.isfinite(sky).sum(), np.isnan(sky).sum()
    factors = rng.random((holes, seen)), rng.random((holes, holes))
    return partial(Inpaint, sky, *factors, rng.random(seen), np.isfinite(sky) * 1.0)


def _command(nside: int, *options: str) -> Callable[[Path], Work]:
    def prepare(scratch: Path) -> Work:
        import healpy

        source = scratch / "sky.fits"
        healpy.write_map(source, masked_sky(nside), column_units="uK")
        return command("inpaint", str(source), *options, "--out", str(scratch / "filled.fits"))

    return prepare


_NSIDE_64 = partial(masked_sky, 64)
CASES = [
    Case("first exact sample, Nside 32", _fill(partial(masked_sky, 32)), cold=True),
    Case("first exact sample, Nside 64", _fill(_NSIDE_64), cold=True),
    Case("first exact sample, Nside 256", _fill(partial(masked_sky, 256)), cold=True),
    Case("first exact sample, Nside 64, I Q U", _fill(_polarized), cold=True),
    Case("first exact sample, 256 × 256 image", _fill(_image), cold=True),
    Case("cmbpaint", _cmbpaint, needs="CMBPAInT"),
    Case("each further sample, Nside 32", _further_samples, _FURTHER, "cmbpaint"),
    *(
        Case(
            f"each of {count:,} exact samples, Nside {nside}",
            _fill(partial(masked_sky, nside), samples=count),
            count,
            cold=True,
        )
        for count, nside in ((100, 32), (1000, 32), (100, 64))
    ),
    Case("exact mean, Nside 64", _fill(_NSIDE_64, samples=0)),
    Case(
        "network mean, Nside 64",
        _fill(_NSIDE_64, samples=0, method="network"),
        peer="exact mean, Nside 64",
    ),
    Case("diffusive fill, Nside 64", _diffusive),
    Case("inpaint command, exact, Nside 64", _command(64)),
    Case("inpaint command, exact, Nside 256", _command(256), cold=True),
    Case("inpaint command, network, Nside 64", _command(64, "--method", "network")),
]
