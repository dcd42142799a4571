"""Fill the masked pixels of a HEALPix map (T, or I, Q, U) or of a 2-D image.

It writes a sample by default: only a sample has the right power inside the holes. The mean has
the least error, and is too smooth.

Examples:
  python -m pipelines.inpaint data/example_sky.fits --out filled.fits
  python -m pipelines.inpaint map.fits --mask mask.fits --fill mean --std error.fits --out mean.fits
  python -m pipelines.inpaint map.fits --mask mask.fits --method network --degrade --out net.fits
"""

import argparse
import warnings
from pathlib import Path

from pipelines import command
from pipelines.command import positive_float, positive_int
from resunet_cmb.common.outputs import require_free


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = command.make_parser("inpaint", __doc__)
    add = parser.add_argument
    add("map", type=Path, help="FITS or npy; NaN and UNSEEN pixels are filled too")
    add("--mask", type=Path, metavar="FILE", help="1 where seen; HEALPix masks at any Nside")
    add("--out", type=Path, required=True, metavar="FILE", help="a PNG is written beside it")
    add("--method", choices=["exact", "network"], help="default: exact, or network with --model")
    add("--fill", choices=["sample", "mean"], default="sample", help="default: sample")
    add("--samples", type=positive_int, default=1, metavar="N", help="one FITS extension each")
    add("--std", type=Path, metavar="FILE", help="also write the error of the mean in each pixel")
    add("--std-samples", type=positive_int, default=100, metavar="N", help="for --std (100)")
    command.add_seed(parser)

    add = parser.add_argument_group("the files").add_argument
    add("--columns", nargs="+", metavar="NAME", help="one, or I Q U (default: I Q U if all there)")
    add("--mask-column", metavar="NAME", help="default: the first, or one each for I, Q, U")
    add("--pol-mask", type=Path, metavar="FILE", help="the mask of Q and U, if it differs")
    add("--threshold", type=float, default=0.5, help="seen where the mask is above this (0.5)")

    add = parser.add_argument_group("signal and noise (estimated unless given)").add_argument
    add("--cl", type=Path, metavar="FILE", help="the spectra, as CAMB or healpy writes them")
    add("--beam", type=float, metavar="ARCMIN", help="the FWHM to apply to --cl")
    add("--noise", type=float, help="white noise of T in µK-arcmin, √2 larger in Q and U")
    add("--variance", type=Path, metavar="FILE", help="the noise variance of each pixel")
    add("--variance-columns", nargs="+", metavar="NAME", help="such as II_COV QQ_COV UU_COV")
    add("--unit", help="the map's, if the file states none (then µK) or a wrong one")

    add = parser.add_argument_group("the methods").add_argument
    add("--model", type=Path, metavar="FILE", help="default: the shipped Nside 64 network")
    add("--degrade", action="store_true", help="average a finer map down to the network's Nside")
    add("--tolerance", type=positive_float, default=1e-4, help="of the exact mean (1e-4)")
    add("--max-iterations", type=positive_int, default=3000, metavar="N", help="default: 3000")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> None:
    options = vars(parse(arguments))
    overwrite = options.pop("overwrite")

    from skyreconnet.file_fill import Request, fill_file

    request = Request(**options)
    require_free(*request.outputs, overwrite=overwrite)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}")
        fill_file(request)
    command.report_written(*request.outputs)


if __name__ == "__main__":
    command.run(main)
