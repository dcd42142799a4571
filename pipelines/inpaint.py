"""Fill the masked pixels of a HEALPix map or a survey's image (T, or I, Q, U), or of any image.

It writes a sample by default: only a sample has the right power inside the holes. The mean has
the least error, and is too smooth.

Examples:
  python -m pipelines.inpaint data/example_sky.fits --out filled.fits
  python -m pipelines.inpaint map.fits --mask mask.fits --fill mean --std error.fits --out mean.fits
  python -m pipelines.inpaint car.fits --mask sources.fits --ivar ivar.fits --out filled.fits
  python -m pipelines.inpaint map.fits --mask mask.fits --method network --degrade --out net.fits
"""

import argparse
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipelines import command
from pipelines.command import number_or_path, picked, positive_float, positive_int
from resunet_cmb.common.outputs import claim

if TYPE_CHECKING:
    from resunet_cmb.common.skymap import SkyMap
    from skyreconnet.fill import Fill

FORMAT_VERSION = 1
_OF_THE_MAP = (
    *("mask", "pol_mask", "variance", "ivar", "threshold", "unit", "convention", "nest"),
    *("columns", "mask_column", "pol_mask_column", "variance_columns", "ivar_column"),
)
_OF_THE_FILL = (
    *("seed", "method", "model", "cl", "beam", "noise", "pixel_window", "convention"),
    *("check", "dipole", "logarithm", "fill_outside", "tolerance", "max_iterations"),
)
_FILE_CARDS = {
    "INPUT": "map",
    "MASK": "mask",
    "POLMASK": "pol_mask",
    "VARIANCE": "variance",
    "IVAR": "ivar",
}
_ABOUT = {
    "sample": "A sample has the right power in the holes. For the least error, use --fill mean.",
    "mean": "The mean has the least error but lacks power in the holes. Take no spectra of it.",
}


def make_parser() -> argparse.ArgumentParser:
    parser = command.make_parser("inpaint", __doc__)
    add = parser.add_argument
    add("map", type=Path, help="FITS or npy; NaN and UNSEEN pixels are filled too")
    add("--mask", type=Path, metavar="FILE", help="1 where seen; HEALPix masks at any Nside")
    add("--out", type=Path, required=True, metavar="FILE", help="a PNG is written beside it")
    add(
        "--method",
        choices=["exact", "network", "diffusive"],
        help="default: exact, or network for a foreground or with --model",
    )
    add("--fill", choices=["sample", "mean"], help="default: sample, unless diffusive")
    add("--samples", type=positive_int, default=1, metavar="N", help="one FITS extension each")
    add("--std", type=Path, metavar="FILE", help="also write the error of the mean in each pixel")
    add("--std-samples", type=positive_int, default=100, metavar="N", help="for --std (100)")
    add("--fill-outside", action="store_true", help="fill the outside of an image's footprint too")
    add("--seed", type=command.natural, help="default: a fresh one, which the header records")

    add = command.add_map_options(parser, "one, or I Q U (default: I Q U if all there)")
    add("--pol-mask", type=Path, metavar="FILE", help="the mask of Q and U, if it differs")
    add("--pol-mask-column", metavar="NAME", help="default: polarization's, or the only one")
    add("--threshold", type=float, default=0.5, help="seen where the mask is above this (0.5)")

    add = parser.add_argument_group("signal and noise (estimated unless given)").add_argument
    add("--cl", type=Path, metavar="FILE", help="the spectra, as CAMB, CLASS or healpy writes them")
    add("--beam", type=number_or_path, metavar="FWHM|FILE", help="in arcmin, to apply to --cl")
    add("--noise", type=float, help="white noise of T in µK-arcmin, √2 larger in Q and U")
    add("--variance", type=Path, metavar="FILE", help="the noise variance of each pixel")
    add("--variance-columns", nargs="+", metavar="NAME", help="such as II_COV QQ_COV UU_COV")
    add("--ivar", type=Path, metavar="FILE", help="or its inverse, in 1 / (the map's unit)²")
    add("--ivar-column", nargs="+", metavar="NAME", help="if that file leaves a choice")
    add(
        "--dipole",
        choices=["auto", "free", "removed"],
        default="auto",
        help="the full sky's monopole and dipole (default: removed if the seen sky agrees)",
    )
    add("--pixel-window", action="store_true", help="apply that of an image's pixels to --cl")

    add = parser.add_argument_group("the methods").add_argument
    add(
        "--logarithm",
        action=argparse.BooleanOptionalAction,
        help="fill the map's logarithm (default: if it is a foreground)",
    )
    add(
        "--model",
        type=Path,
        metavar="FILE",
        help="default: the shipped one for the CMB at Nside 64, or for foregrounds",
    )
    add(
        "--check",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="try a network on seen pixels first, and refuse it if it does badly",
    )
    add("--degrade", action="store_true", help="average a finer map down to the network's Nside")
    add("--tolerance", type=positive_float, default=1e-4, help="of the exact mean (1e-4)")
    add("--max-iterations", type=positive_int, default=3000, metavar="N", help="default: 3000")
    return parser


@command.parsed_by(make_parser)
def main(options: argparse.Namespace) -> None:
    if options.method is None and options.model is not None:
        options.method = "network"
    options.fill = options.fill or ("mean" if options.method == "diffusive" else "sample")
    rules = {
        "The diffusive fill has only a mean, and so no samples and no --std.": (
            options.method == "diffusive" and (options.fill == "sample" or options.std)
        ),
        "There is only one mean. Leave out --samples or --fill mean.": (
            options.fill == "mean" and options.samples > 1
        ),
        "--degrade is for --method network. The exact fill works at the map's Nside.": (
            options.degrade and options.method != "network"
        ),
        "--degrade cannot degrade a variance map. Give --noise instead.": (
            options.degrade and (options.variance or options.ivar)
        ),
        "--std-samples must be 2 or more.": options.std_samples < 2,
    }
    for message, broken in rules.items():
        if broken:
            raise ValueError(message)
    picture = command.picture_beside(options.out)
    outputs = [options.out, *filter(None, [options.std]), picture]
    inputs = picked(options, *_FILE_CARDS.values(), "cl", "beam", "model").values()
    with claim(*outputs, overwrite=options.overwrite, inputs=inputs):
        _fill_and_write(_read(options), options, picture)
    print(_ABOUT[options.fill])
    command.report_written(*outputs)


def _read(options: argparse.Namespace) -> "SkyMap":
    from resunet_cmb.common.geometry import Healpix
    from resunet_cmb.common.io.map_writer import require_suffix
    from skyreconnet.network.storage import model_record
    from skyreconnet.observed import degraded, observed_sky

    polarized = options.method != "network"
    sky = observed_sky(options.map, polarized=polarized, **picked(options, *_OF_THE_MAP))
    is_table = isinstance(sky.geometry, Healpix) and sky.form.is_fits
    for path in filter(None, (options.out, options.std)):
        require_suffix(path, npy=not is_table)
    print(f"Read {', '.join(sky.components)} at {sky.geometry}.", flush=True)
    if options.degrade and isinstance(sky.geometry, Healpix):
        target = model_record(options.model).grid
        if isinstance(target, Healpix) and sky.geometry.nside > target.nside:
            print(f"Degraded it to {target}, which the outputs then have.")
            return degraded(sky, target)
    return sky


def _fill_and_write(sky: "SkyMap", options: argparse.Namespace, picture: Path) -> None:
    from pipelines.pictures import draw_fill
    from resunet_cmb.common.io.map_writer import require_room, write_maps
    from skyreconnet.inpainting import inpaint
    from skyreconnet.observed import patch_around, pixels_to_fill

    patch = patch_around(sky)
    count = options.samples + bool(options.std)
    written = patch or pixels_to_fill(sky, exact=False)
    require_room(options.out, count, len(sky.components) * written.size)
    samples = int(options.fill == "sample")
    fill = inpaint(sky, samples=samples, progress=True, **picked(options, *_OF_THE_FILL))

    def as_written(maps: Any) -> "SkyMap":
        return fill.sky.holding(maps).on(patch or fill.sky.geometry)

    first = fill.samples[0] if samples else fill.mean
    scatter = fill.std(options.std_samples) if options.std else None
    cards = _cards(options, fill)
    maps = chain([first], fill.stream(options.samples, first=1))
    write_maps(options.out, map(as_written, maps), options.samples, cards)
    if options.std:
        cards |= {"FILL": "std", "NSAMPLES": (options.std_samples, "behind the scatter")}
        write_maps(options.std, [as_written(scatter)], cards=cards)
    title = f"{options.map.name}: {fill.method} fill, {options.fill}"
    draw_fill(picture, fill.sky, fill.sky.holding(first).values[0], title)
    print(f"Filled {fill.filled.mean():.1%} of the pixels by the {fill.method} method.")
    if patch:
        print(f"The input lists a small patch, so only the {patch.size} pixels within it are kept.")


def _cards(options: argparse.Namespace, fill: "Fill") -> dict[str, Any]:
    """How the file was made."""
    from importlib.metadata import version

    cards: dict[str, Any] = {
        "CREATOR": f"skyreconnet {version('resunet-cmb')}",
        "FILLVERS": (FORMAT_VERSION, "version of this format"),
        "METHOD": fill.method,
        "FILL": options.fill,
        "NSAMPLES": (options.samples, "maps in this file, one in each extension"),
        "SEED": str(fill.seed),
        "LOGFILL": (fill.of_logarithm, "whether the logarithm was filled"),
        "DIPOLE": (fill.dipole, "how the monopole and dipole were taken"),
        "HIDDEN": (float(fill.filled.mean()), "fraction of the pixels that was filled"),
        "THRESH": (options.threshold, "seen where the mask is above this"),
        "SPECTRUM": options.cl.name if options.cl else "estimated",
    }
    if fill.method == "network":
        cards["MODEL"] = options.model.name if options.model else "shipped"
        cards["DEGRADE"] = options.degrade
        cards["CHECKED"] = options.check, "whether it was tried on seen pixels"
    if fill.method == "exact" or fill.of_logarithm:
        cards["TOLERANC"] = options.tolerance
    files = {key: getattr(options, name) for key, name in _FILE_CARDS.items()}
    cards |= {key: path.name for key, path in files.items() if path}
    if isinstance(options.beam, Path):
        cards["FILLBEAM"] = options.beam.name
    elif options.beam is not None:
        cards["FILLBEAM"] = options.beam, "[arcmin] FWHM applied to the spectrum"
    if options.noise is not None:
        cards["FILLNOIS"] = options.noise, "[uK-arcmin] white noise of T"
    return cards


if __name__ == "__main__":
    command.run(main)
