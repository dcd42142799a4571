"""The reconstruction cases of `pipelines.benchmark`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import resunet_cmb
from pipelines.benchmarks import lensit
from pipelines.benchmarks.timing import Case, Work, command
from resunet_cmb.common.geometry import ARCMIN, PAPER_PIXEL

_SEED = 90
_BATCH = 32


def _simulate(count: int, **options: Any) -> Callable[[Path], Work]:
    return lambda scratch: partial(resunet_cmb.simulate, 1.0, count=count, seed=_SEED, **options)


def _estimate(
    function: str, count: int | None, noise: float = 1.0, shape: int = 128, **options: Any
) -> Callable[[Path], Work]:
    def prepare(scratch: Path) -> Work:
        periodic = options.get("periodic", False)
        sky = resunet_cmb.simulate(noise, count=count, seed=_SEED, shape=shape, periodic=periodic)
        return partial(getattr(resunet_cmb, function), sky.q, sky.u, noise, **options)

    return prepare


def _paper_network(scratch: Path) -> Work:
    qu = resunet_cmb.simulate(1.0, count=4, seed=_SEED).qu
    return partial(resunet_cmb.build_resunet().predict, qu, verbose=0)


def _predict(scratch: Path) -> Work:
    model = resunet_cmb.load_model(resunet_cmb.shipped_model(1.0))
    return partial(model.predict, resunet_cmb.simulate(1.0, count=_BATCH, seed=_SEED).qu)


def _reconstruct_file(side: int, *options: str) -> Callable[[Path], Work]:
    def prepare(scratch: Path) -> Work:
        from astropy.io import fits

        sky = resunet_cmb.simulate(1.0, seed=_SEED, shape=side)
        fits.writeto(scratch / "qu.fits", np.array([sky.q, sky.u]), fits.Header({"BUNIT": "uK"}))
        line = [str(scratch / "qu.fits"), "--noise", "1", "--pixel", str(PAPER_PIXEL), *options]
        return command("reconstruct", *line, "--out", str(scratch / "fields.fits"))

    return prepare


def _write(count: int, suffix: str) -> Callable[[Path], Work]:
    return lambda scratch: command(
        "simulate", "--noise", "1", "--count", str(count), "--out", str(scratch / f"skies{suffix}")
    )


def _read(suffix: str) -> Callable[[Path], Work]:
    def prepare(scratch: Path) -> Work:
        from resunet_cmb.common.io.datasets import open_dataset

        _write(200, suffix)(scratch)()
        batches = open_dataset(scratch / f"skies{suffix}").batches("train", 32, seed=_SEED)
        return lambda: sum(1 for _ in batches.take(10))

    return prepare


def _spectra(side: int) -> Callable[[Path], Work]:
    return lambda scratch: _estimate("reconstruct", None, shape=side)(scratch)().spectra  # type: ignore[attr-defined]


def _side(square_degrees: float) -> int:
    return round(np.radians(square_degrees**0.5) / (PAPER_PIXEL * ARCMIN))


_PAPER, _ORPHICS, _SYMLENS = "the paper's network", "orphics engine", "symlens engine"
_quadratic = partial(_estimate, "quadratic_estimate")
_reconstruct = partial(_estimate, "reconstruct")
CASES = [
    Case(_PAPER, _paper_network, 4),
    Case("reconstruct one patch", _reconstruct(None), peer=_PAPER),
    Case("reconstruct each of a batch", _reconstruct(_BATCH), _BATCH, peer=_PAPER),
    Case("predict each of a batch", _predict, _BATCH, peer=_PAPER),
    Case("reconstruct each of a batch, no noise", _reconstruct(8, 0.0), 8, peer=_PAPER),
    *(
        Case(f"reconstruct {area:,} deg²", _reconstruct(None, shape=_side(area)))
        for area in (250, 1000, 2500)
    ),
    Case("LensIt", lensit.theirs, lensit.SKIES, needs="lensit", cold=True, one_core=True),
    Case("κ of a periodic 256² patch", lensit.ours, lensit.SKIES, "LensIt", one_core=True),
    Case("spectra of one patch", _spectra(128), cold=True),
    Case("spectra of 1,000 deg²", _spectra(_side(1000)), cold=True),
    Case("command: reconstruct one patch", _reconstruct_file(128)),
    Case("command: reconstruct 1,000 deg²", _reconstruct_file(_side(1000)), cold=True),
    Case(_ORPHICS, _simulate(8, engine="orphics"), 8, needs="orphics", one_core=True),
    Case("simulate a patch", _simulate(_BATCH), _BATCH, peer=_ORPHICS, one_core=True),
    Case("simulate 1,600 deg²", _simulate(1, shape=1024), one_core=True),
    Case(_SYMLENS, _quadratic(2, engine="symlens"), 2, one_core=True),
    Case("quadratic estimates, one patch", _quadratic(None), peer=_SYMLENS, one_core=True),
    Case(
        "quadratic estimates, each of a batch", _quadratic(_BATCH), _BATCH, _SYMLENS, one_core=True
    ),
    Case(
        "quadratic estimates, each of a periodic batch",
        _quadratic(_BATCH, periodic=True),
        _BATCH,
        _SYMLENS,
        one_core=True,
    ),
    Case("quadratic estimates, 1,000 deg²", _quadratic(None, shape=_side(1000))),
    Case("command: write each of 700 skies, HDF5", _write(700, ".h5"), 700, cold=True),
    Case("command: write each of 700 skies, TFRecord", _write(700, ".tfrecord"), 700, cold=True),
    Case("read a sky, HDF5", _read(".h5"), 320),
    Case("read a sky, TFRecord", _read(".tfrecord"), 320),
    Case("command: --help", lambda scratch: command("train_resunet", "--help")),
]
