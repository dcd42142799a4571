"""Recover α, κ, τ, E and the delensed B from a map of Q and U, and on request their spectra.

Examples:
  python -m pipelines.reconstruct data/example_patch.fits --noise 1.0 --out fields.fits
  python -m pipelines.reconstruct q.fits u.fits --noise 8 --beam 1.4 --mask mask.fits \\
      --ivar ivar.fits --lmin 200 --out fields.fits --spectra spectra.csv
"""

import argparse
import math
from pathlib import Path

from pipelines import command
from pipelines.command import positive_float, positive_int
from resunet_cmb.common.outputs import require_free, require_inputs_kept, run_folder


def number_or_path(text: str) -> float | Path:
    try:
        return float(text)
    except ValueError:
        return Path(text)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = command.make_parser("reconstruct", __doc__)
    add = parser.add_argument
    add("maps", type=Path, nargs="+", metavar="MAP.fits", help="I, Q, U or Q, U; or Q and then U")
    add("--noise", type=float, required=True, help="Δ_T in µK-arcmin")
    add(
        "--beam",
        type=number_or_path,
        metavar="FWHM|FILE",
        help="in arcmin, or a table of ℓ and B_ℓ; noise 0, 0.2, 1 and 2 pick the paper's",
    )
    add("--out", type=Path, metavar="OUT.fits", help="default: in a new folder under data/runs")
    add("--model", type=Path, metavar="FILE", help="default: a shipped one")
    add("--unbiased", action="store_true", help="apply A_ℓ to the maps")
    add(
        "--spectra", type=Path, metavar="OUT.csv", help="also write band powers and the α amplitude"
    )
    add("--simulations", type=positive_int, default=100, help="for --spectra (default 100)")
    command.add_seed(parser)
    add = parser.add_argument_group("how the map was observed").add_argument
    add("--mask", type=Path, metavar="FILE", help="1 where the sky was seen")
    add("--ivar", type=Path, metavar="FILE", help="each pixel's inverse noise variance")
    add(
        "--noise-spectrum", type=Path, metavar="FILE", help="a table of ℓ and C_ℓ in Q or U, in µK²"
    )
    add("--transfer", type=Path, metavar="FILE", help="a table of ℓ and a factor on the amplitude")
    add("--pixel-window", action="store_true", help="pixels average the sky")
    add("--lmin", type=float, help="use no longer modes")
    add("--lmax", type=positive_float, help="use no shorter modes")
    add("--unit", help="K, mK or uK, in place of the header's")
    add("--convention", type=str.upper, choices=["COSMO", "IAU"], help="in place of the header's")
    add("--pixel", type=positive_float, help="side in arcmin, for an image with no coordinates")
    add("--periodic", action="store_true", help="the map wraps around, as simulations may")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)

    from resunet_cmb.reconstruction import reconstruct
    from resunet_cmb.survey.band_powers import BandPowers, require_enough
    from resunet_cmb.survey.map_files import read_polarization
    from resunet_cmb.survey.pictures import draw_maps

    out = options.out or run_folder(None, "reconstruct") / "fields.fits"
    picture = out.with_name(Path(out.name.removesuffix(".gz")).stem + ".png")
    outputs = [out, picture, *(BandPowers.paths(options.spectra) if options.spectra else [])]
    require_free(*outputs, overwrite=options.overwrite)
    named = (options.mask, options.ivar, options.noise_spectrum, options.transfer, options.beam)
    require_inputs_kept([*options.maps, options.model, *named], outputs)
    require_enough(options.simulations)

    source = read_polarization(options.maps, options.unit, options.convention, options.pixel)
    weights = {name: getattr(options, name) for name in ("mask", "ivar")}
    passed = ("model", "noise_spectrum", "transfer", "pixel_window", "lmin", "lmax", "pixel")
    maps = reconstruct(
        source.q,
        source.u,
        options.noise,
        options.beam,
        unit=source.unit,
        periodic=options.periodic,
        **{name: getattr(options, name) for name in passed},
        **{name: source.read_weights(path, name) for name, path in weights.items() if path},
    )
    if math.isfinite(maps.rotation_error):
        angle, error = math.degrees(maps.rotation), math.degrees(maps.rotation_error)
        print(f"Uniform rotation: {angle:.3f}° ± {error:.3f}°")
    powers = options.spectra and maps.spectra(simulations=options.simulations, seed=options.seed)
    if options.unbiased:
        maps = maps.unbiased()
    if powers:
        print(f"Scale-invariant α amplitude: {powers.amplitude}")
        powers.save(options.spectra)
    notes = {
        "NOISE": (options.noise, "[uK arcmin] stated temperature noise"),
        "UNBIASED": (options.unbiased, "whether A_l was applied"),
        "MODEL": options.model.name if options.model else "shipped",
    }
    source.write(out, maps, notes)
    kind = "unbiased" if options.unbiased else "least-error"
    draw_maps(picture, maps, f"{options.maps[0].name}: {kind} estimates")
    command.report_written(*outputs)


if __name__ == "__main__":
    command.run(main)
