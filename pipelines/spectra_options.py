"""The part of the `reconstruct` command that measures spectra: its options, and its outputs."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from pipelines.command import natural, picked, positive_float, positive_int

if TYPE_CHECKING:
    from resunet_cmb.reconstruction import Reconstruction
    from resunet_cmb.spectra.band_powers import BandPowers
    from resunet_cmb.spectra.cross import CrossSpectrum

_OF_BOTH = ("edges", "simulations", "seed", "noise_maps")
_OF_A_TRACER = ("tracer", "tracer_mask", "tracer_column")


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("spectra").add_argument
    add(
        "--spectra",
        type=Path,
        metavar="OUT.csv",
        help="write band powers, amplitudes and null tests",
    )
    add("--sacc", type=Path, metavar="OUT.fits", help="write the bands as SACC, for a likelihood")
    add("--edges", type=positive_float, nargs="+", metavar="L", help="default: to suit the map")
    add("--simulations", type=positive_int, help="default: 100, or one for each noise map")
    add("--seed", type=natural, help="of those (default 0)")
    add(
        "--noise-maps",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="simulations of the noise and foregrounds, in place of ours",
    )
    add(
        "--calibration",
        type=Path,
        metavar="FILE.h5",
        help="keep it here; if the file exists, finish it or use it",
    )
    add = parser.add_argument_group("a cross-spectrum").add_argument
    add("--cross-spectrum", type=Path, metavar="OUT.csv", help="write that of --field and --tracer")
    add("--tracer", type=Path, metavar="FILE", help="a scalar map on the same pixels")
    add("--field", choices=["kappa", "alpha", "tau"], default="kappa", help="default: kappa")
    add("--tracer-mask", type=Path, metavar="FILE", help="1 where the tracer was seen")
    add("--tracer-column", metavar="NAME", help="if its file has several")


def inputs(options: argparse.Namespace) -> list[Path]:
    return [*(options.noise_maps or ()), options.calibration, options.tracer, options.tracer_mask]


def outputs(options: argparse.Namespace) -> list[Path]:
    """Those that were asked for. Options that would do nothing are refused."""
    from resunet_cmb.spectra.band_powers import BandPowers, BandTable
    from resunet_cmb.spectra.options import require_enough

    if options.simulations:
        require_enough(options.simulations, "simulations")
    if any(picked(options, *_OF_A_TRACER, "cross_spectrum").values()) and not (
        options.tracer and options.cross_spectrum
    ):
        raise ValueError("A cross-spectrum needs both --tracer and --cross-spectrum.")
    if (options.edges or options.noise_maps) and not (_wants_powers(options) or options.tracer):
        raise ValueError("--edges and --noise-maps are for --spectra, --sacc or --cross-spectrum.")
    return [
        *([*BandPowers.paths(options.spectra), _page(options)] if options.spectra else []),
        *([options.sacc] if options.sacc else []),
        *(BandTable.paths(options.cross_spectrum) if options.tracer else []),
    ]


def measured(
    maps: "Reconstruction", options: argparse.Namespace
) -> tuple["BandPowers | None", "CrossSpectrum | None"]:
    both = picked(options, *_OF_BOTH)
    if len(options.noise_maps or ()) == 1:
        both["noise_maps"] = options.noise_maps[0]  # a stack
    # First, so that a tracer that cannot be read is refused before the long work.
    cross = options.tracer and maps.cross_spectrum(
        **picked(options, *_OF_A_TRACER, "field"), **both
    )
    powers = (
        maps.spectra(calibration=options.calibration, **both) if _wants_powers(options) else None
    )
    return powers, cross


def report(
    powers: "BandPowers | None", cross: "CrossSpectrum | None", options: argparse.Namespace
) -> None:
    from pipelines.pictures import draw_spectra

    if cross:
        cross.save(options.cross_spectrum, overwrite=options.overwrite)
    if powers is None:
        return
    print(f"Lensing amplitude: {powers.lensing_amplitude}")
    print(f"Scale-invariant α amplitude: {powers.amplitude}")
    print(f"  as A_CB: {powers.a_cb}")
    print(f"Goodness of fit: {powers.goodness}")
    print("Null tests:", ", ".join(f"{name} p = {p:.2g}" for name, p in powers.checks.items()))
    if options.spectra:
        powers.save(options.spectra, overwrite=options.overwrite)
        draw_spectra(_page(options), powers, options.maps[0].name)
    if options.sacc:
        powers.to_sacc(options.sacc, overwrite=options.overwrite)


def _wants_powers(options: argparse.Namespace) -> bool:
    return bool(options.spectra or options.sacc or options.calibration)


def _page(options: argparse.Namespace) -> Path:
    return options.spectra.with_name(f"{options.spectra.stem}_checks.png")
