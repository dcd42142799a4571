"""Recover α, κ, τ, E and the delensed B from a map of Q and U, and on request their spectra.

Examples:
  python -m pipelines.reconstruct data/example_patch.fits --noise 1.0 --out fields.fits
  python -m pipelines.reconstruct q.fits u.fits --noise 8 --beam 1.4 --mask mask.fits \\
      --ivar ivar.fits --lmin 200 --out fields.fits --spectra spectra.csv
  python -m pipelines.reconstruct iqu.fits --noise 35 --beam 7 --temperature --mask mask.fits
  python -m pipelines.reconstruct coadd.fits --beam 1.4 --splits s1.fits s2.fits \\
      --spectra spectra.csv --sacc bands.fits --calibration calibration.h5
"""

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING

from pipelines import command, sky_options, spectra_options
from pipelines.command import number_or_path, picked, positive_float
from resunet_cmb.common.outputs import claim, run_folder

if TYPE_CHECKING:
    from resunet_cmb.reconstruction import Reconstruction

_INPUT_FILES = (
    *("model", "mask", "ivar", "beam"),
    *("noise_spectrum", "noise_2d", "transfer", "transfer_2d", "mask_t", "ivar_t"),
)
_PASSED_ON = (
    *_INPUT_FILES,
    *("noise", "pixel_window", "lmin", "lmax", "pixel", "periodic", "unit", "convention", "nest"),
    *("columns", "mask_column", "ivar_column", "stripes", "splits", "mpi", "lmax_t", "noise_t"),
)


def make_parser() -> argparse.ArgumentParser:
    parser = command.make_parser("reconstruct", __doc__)
    add = parser.add_argument
    add("maps", type=Path, nargs="+", metavar="MAP.fits", help="I, Q, U or Q, U; or Q and then U")
    add("--noise", type=float, help="Δ_T in µK-arcmin; default: measured from the map")
    add(
        "--beam",
        type=number_or_path,
        metavar="FWHM|FILE",
        help="in arcmin, or a table of ℓ and B_ℓ; noise 0, 0.2, 1 and 2 pick the paper's",
    )
    add("--out", type=Path, metavar="OUT.fits", help="default: in a new folder under data/runs")
    add("--model", type=Path, metavar="FILE", help="default: a shipped one")
    add("--unbiased", action="store_true", help="apply A_ℓ to the maps")
    add("--mpi", action="store_true", help="use the ranks of mpi4py.futures")
    add("--gpu", action="store_true", help="run the network on a GPU, through Keras")
    spectra_options.add_to(parser)
    add = parser.add_argument_group("how the map was observed").add_argument
    add("--mask", type=Path, metavar="FILE", help="1 where the sky was seen")
    add("--ivar", type=Path, metavar="FILE", help="each pixel's inverse noise variance")
    add("--splits", type=Path, nargs="+", metavar="FILE", help="of the map, to measure its noise")
    add(
        "--noise-spectrum", type=Path, metavar="FILE", help="a table of ℓ and C_ℓ in Q or U, in µK²"
    )
    add("--transfer", type=Path, metavar="FILE", help="a table of ℓ and a factor on the amplitude")
    add(
        "--stripes",
        type=float,
        nargs=2,
        metavar=("LX", "LY"),
        help="|ℓx| and |ℓy| below these were removed",
    )
    add("--transfer-2d", type=Path, metavar="FILE", help="a factor on each of the image's modes")
    add("--noise-2d", type=Path, metavar="FILE", help="C_ℓ in Q or U on each of them, in µK²")
    add("--pixel-window", action="store_true", help="pixels average the sky")
    add("--lmin", type=float, help="use no longer modes")
    add("--lmax", type=positive_float, help="use no shorter modes")
    add("--pixel", type=positive_float, help="side in arcmin, for an image with no coordinates")
    add("--periodic", action="store_true", help="the map wraps around, as simulations may")
    add = parser.add_argument_group("temperature").add_argument
    add(
        "--temperature",
        type=Path,
        nargs="?",
        const=True,
        metavar="FILE",
        help="also use the map's I, or that of this file",
    )
    add("--lmax-t", type=positive_float, help="use no shorter modes of it (default 3000)")
    add("--noise-t", type=float, help="its noise in µK-arcmin; default: --noise, or as it shows")
    add("--mask-t", type=Path, metavar="FILE", help="1 where it may be used")
    add("--ivar-t", type=Path, metavar="FILE", help="default: the pattern of --ivar")
    add = parser.add_argument_group("the quadratic estimators").add_argument
    add("--quadratic", action="store_true", help="use them in place of the network")
    add("--with-ee", action="store_true", help="add the EE estimator to κ")
    add("--no-harden", action="store_true", help="leave lensing's part in τ")
    sky_options.add_cosmology(add)
    add = command.add_map_options(parser, "those of Q and U")
    add("--ivar-column", metavar="NAME", help="default: polarization's")
    return parser


def _temperature(options: argparse.Namespace) -> Path | None:
    if options.temperature is not True:
        return options.temperature
    if len(options.maps) > 1:
        raise ValueError("Q and U come in two files, so name that of T: --temperature FILE.")
    return options.maps[0]


def _estimate(options: argparse.Namespace) -> "Reconstruction":
    from resunet_cmb.reconstruction import quadratic_estimate, reconstruct

    described = picked(options, *_PASSED_ON)
    described["t"] = _temperature(options)
    if not options.quadratic:
        if options.with_ee or options.no_harden or options.cosmology:
            raise ValueError("--with-ee, --no-harden and --cosmology are for --quadratic.")
        return reconstruct(*options.maps, **described, gpu=options.gpu)
    if described.pop("model", None) or options.gpu:
        raise ValueError(f"Give --quadratic or --{'gpu' if options.gpu else 'model'}, not both.")
    described |= {"harden": not options.no_harden, "with_ee": options.with_ee}
    return quadratic_estimate(*options.maps, **described | sky_options.given_spectra(options))


@command.parsed_by(make_parser)
def main(options: argparse.Namespace) -> None:
    from pipelines.pictures import draw_fields
    from resunet_cmb.common.io.map_writer import require_suffix, write_maps

    if len(options.maps) > 2:
        raise ValueError("Give one file with Q and U, or the file of Q and then the file of U.")
    out = options.out or run_folder(None, "reconstruct") / "fields.fits"
    require_suffix(out, npy=False)
    picture = command.picture_beside(out)
    outputs = [out, picture, *spectra_options.outputs(options)]
    inputs = [*options.maps, *(options.splits or ()), *picked(options, *_INPUT_FILES).values()]
    inputs += filter(None, [_temperature(options)])
    with claim(
        *outputs, overwrite=options.overwrite, inputs=inputs + spectra_options.inputs(options)
    ):
        maps = _estimate(options)
        if maps.kappa.ndim > maps.window.ndim:
            raise ValueError("The files hold a batch of maps. The command takes one at a time.")
        if math.isfinite(maps.rotation_error):
            angle, error = math.degrees(maps.rotation), math.degrees(maps.rotation_error)
            print(f"Uniform rotation: {angle:.3f}° ± {error:.3f}°")
        powers, cross = spectra_options.measured(maps, options)
        if options.unbiased:
            maps = maps.unbiased()
        default = "quadratic" if options.quadratic else "shipped"
        cards = maps.cards() | {
            "NOISE": (maps.noise, "[uK arcmin] noise of T, stated or measured"),
            "MODEL": options.model.name if options.model else default,
        }
        planes = maps.as_sky_map()
        write_maps(out, [planes], cards=cards)
        spectra_options.report(powers, cross, options)
        kind = (
            "quadratic" if options.quadratic else "unbiased" if options.unbiased else "least-error"
        )
        draw_fields(picture, planes, f"{options.maps[0].name}: {kind} estimates", maps.descriptions)
    command.report_written(*outputs, *filter(None, [options.calibration]))


if __name__ == "__main__":
    command.run(main)
