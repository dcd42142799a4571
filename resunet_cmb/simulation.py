"""`simulate`, and datasets of flat skies."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from resunet_cmb.common.flat_skies import AnySky, Simulator, Stream, shared_simulator
from resunet_cmb.common.geometry import PAPER_PIXEL, Flat
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.io.curves import CurveSource, chosen_spectra
from resunet_cmb.common.io.datasets.header import Example, Header
from resunet_cmb.common.outputs import PathLike
from resunet_cmb.common.theory import Cosmology

PAPER_NULL_FRACTION = 0.2
UNITS = {"q": "uK", "u": "uK", "alpha": "rad", "kappa": "", "tau": "", "e": "uK", "t": "uK"}
_MOST_PIXELS = 2**30  # in one call: 26 GB of maps
_LONGEST_SIDE = 8192


def simulate(
    noise: float,
    beam: float | None = None,
    *,
    seed: int = 0,
    count: int | None = None,
    shape: int | Sequence[int] = 128,
    pixel: float = PAPER_PIXEL,
    periodic: bool = False,
    engine: str = "fft",
    null_fraction: float = 0.0,
    rotation: float = 0.0,
    fixed_fields: int | None = None,
    alpha_amplitude: float | None = None,
    alpha_spectrum: CurveSource | None = None,
    tau_spectrum: CurveSource | None = None,
    cosmology: Cosmology | Mapping[str, float] | PathLike | None = None,
    temperature: bool = False,
) -> AnySky:
    """Return observed Q and U, beam * [exp(-τ + 2iα) P](x + ∇φ) + noise, with their truth.

    Args:
        noise: Δ_T in µK-arcmin. 0, 0.2, 1 and 2 pick the paper's beam.
        beam: FWHM in arcmin.
        seed: Gives the same skies again.
        count: Adds a leading axis. Sky number i of a seed is the same for any count.
        shape: Pixels on a side, or (y, x).
        pixel: Their side in arcmin.
        periodic: Whether the patch wraps around, as the paper's do, or is cut from a wider sky.
        engine: "fft", or "orphics" where that package is installed.
        null_fraction: The chance that a sky has α = 0.
        rotation: A uniform α in radians.
        fixed_fields: A seed for one α, κ and τ under every sky.
        alpha_amplitude: ℓ² C^αα / 2π in deg². The paper's is 0.014.
        alpha_spectrum, tau_spectrum: Tables of ℓ and C_ℓ.
        cosmology: Parameters by CAMB's names, or CAMB's or CLASS's file of unlensed spectra.
        temperature: Adds `.t`, beam * [exp(-τ) T](x + ∇φ) + noise. The other maps stay the same.
    """
    if count is not None and (not isinstance(count, int | np.integer) or count < 1):
        raise ValueError(f"count must be a whole number, 1 or more, not {count!r}.")
    simulator = make_simulator(
        noise,
        beam,
        shape=shape,
        pixel=pixel,
        periodic=periodic,
        engine=engine,
        null_fraction=null_fraction,
        rotation=rotation,
        fixed_fields=fixed_fields,
        alpha_amplitude=alpha_amplitude,
        alpha_spectrum=alpha_spectrum,
        tau_spectrum=tau_spectrum,
        cosmology=cosmology,
        temperature=temperature,
    )
    if (count or 1) * np.prod(simulator.grid.shape) > _MOST_PIXELS:
        raise ValueError(
            f"{count} such skies exceed the limit of 2³⁰ pixels in memory. Write them to a file "
            "with python -m pipelines.simulate."
        )
    skies = simulator.skies(seed, range(count or 1))
    return skies if count else simulator.kind(*(maps[0] for maps in skies))


def make_simulator(
    noise: float,
    beam: float | None = None,
    *,
    shape: int | Sequence[int] = 128,
    pixel: float = PAPER_PIXEL,
    periodic: bool = False,
    engine: str = "fft",
    null_fraction: float = 0.0,
    rotation: float = 0.0,
    fixed_fields: int | None = None,
    alpha_amplitude: float | None = None,
    alpha_spectrum: CurveSource | None = None,
    tau_spectrum: CurveSource | None = None,
    cosmology: Cosmology | Mapping[str, float] | PathLike | None = None,
    temperature: bool = False,
) -> Simulator:
    experiment = Experiment.of(noise, beam)
    return shared_simulator(
        experiment,
        chosen_spectra(cosmology, alpha_amplitude, alpha_spectrum, tau_spectrum),
        _grid(shape, pixel),
        periodic,
        replace(experiment, is_scalar=True) if temperature else None,
        null_fraction=null_fraction,
        rotation=rotation,
        fixed_fields=fixed_fields,
        engine=engine,
    )


def _grid(shape: Any, pixel: float) -> Flat:
    sides = np.atleast_1d(shape)
    if sides.dtype.kind not in "iu" or sides.size > 2 or sides.max() > _LONGEST_SIDE:
        raise ValueError(f"shape must be one or two sides of up to {_LONGEST_SIDE}, not {shape}.")
    return Flat((int(sides[0]), int(sides[-1])), pixel)


def dataset_recipe(
    simulator: Simulator, *, count: int, seed: int, stream: Stream = Stream.USER
) -> tuple[Header, "partial[Example]"]:
    """Return the header and the picklable maker of a dataset of this simulator's skies."""
    settings = {
        "noise": simulator.experiment.noise,
        "beam": simulator.experiment.beam,
        "pixel": simulator.grid.pixel,
        "periodic": simulator.periodic,
        "null_fraction": simulator.null_fraction,
        "null_fields": simulator.null_fields,
        "engine": simulator.engine,
        "spectra": simulator.spectra.as_dict(),
    }
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(simulator.kind._fields, simulator.grid.shape)
    header = Header(
        "flat", count, shapes, {name: UNITS[name] for name in shapes}, seed, settings=settings
    )
    return header, partial(_example, simulator, seed, stream)


def _example(simulator: Simulator, seed: int, stream: Stream, index: int) -> Example:
    return simulator.sky(seed, index, stream=stream)._asdict()
