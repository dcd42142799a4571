"""The options that name an experiment and the spectra of simulated skies."""

import argparse
from collections.abc import Callable
from typing import Any


def add_experiment(parser: argparse.ArgumentParser, required: bool = True) -> None:
    parser.add_argument(
        "--noise",
        type=float,
        required=required,
        help="Δ_T in µK-arcmin; 0, 0.2, 1 and 2 are the paper's, and pick its beam",
    )
    parser.add_argument("--beam", type=float, help="FWHM in arcmin; needed for any other noise")


def add_cosmology(add: Callable[..., object]) -> None:
    add(
        "--cosmology",
        nargs="+",
        metavar="NAME=VALUE|FILE",
        help="any of H0, ombh2, omch2, ns, tau and As, or CAMB's lenspotentialCls file",
    )


def add_spectra(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("spectra (default: the paper's)").add_argument
    add_cosmology(add)
    add("--alpha-amplitude", type=float, metavar="DEG2", help="ℓ² C/2π in deg² (default 0.014)")
    add("--alpha-spectrum", metavar="FILE", help="a table of ℓ and C_ℓ in rad²")
    add("--tau-spectrum", metavar="FILE", help="a table of ℓ and C_ℓ")


def given_spectra(options: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `chosen_spectra` that the user gave."""
    names = ("cosmology", "alpha_amplitude", "alpha_spectrum", "tau_spectrum")
    given = {name: value for name in names if (value := vars(options).get(name)) is not None}
    words = given.get("cosmology", [])
    if len(words) == 1 and "=" not in words[0]:
        given["cosmology"] = words[0]
    elif words:
        try:
            given["cosmology"] = {k: float(v) for k, v in (word.split("=") for word in words)}
        except ValueError:
            raise ValueError(
                "--cosmology takes one file, or pairs such as H0=70 ns=0.96."
            ) from None
    return given
