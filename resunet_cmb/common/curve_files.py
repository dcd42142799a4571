"""Users' own functions of ℓ: a noise spectrum, a beam, the spectra of α and τ, a cosmology."""

import os
import re
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np

from resunet_cmb.common.cosmology import Cosmology
from resunet_cmb.common.experiment import Curve
from resunet_cmb.common.outputs import PathLike
from resunet_cmb.common.spectra import ELL, LMAX, PAPER_ALPHA_AMPLITUDE, Spectra
from resunet_cmb.common.spectrum_files import read_table

CurveSource = PathLike | np.ndarray
"""A text table or an array: the columns ℓ and value, or the values alone from ℓ = 0."""

_ELL = "(?:l|ell|ℓ)"
_D_ELL = rf"\bd[_{{\\]*{_ELL}(?:\b|_|[a-z]{{2}}\b|tau|alpha)|{_ELL}[ *]*\({_ELL} ?\+ ?1\)"
_LARGEST_DEVIATION = 0.1  # of α in radians, and of τ
_SHORTEST_CAMB_TABLE = 4000


def read_curve(source: CurveSource, what: str) -> Curve:
    """Return a table's curve. If its heading says Dl or l(l+1), D_ℓ becomes plain C_ℓ."""
    heading = ""
    if isinstance(source, str | os.PathLike):
        table = read_table(source)
        what, rows = f"{what} {source}", table.values
        is_plain = any(re.fullmatch(rf"[cn]_?{_ELL}", name.lower()) for name in table.names)
        heading = "" if is_plain else table.heading
    else:
        rows = np.atleast_1d(np.asarray(source, float))
        rows = rows.reshape(len(rows), -1)
        rows = rows.T if len(rows) == 2 < rows.shape[1] else rows
    if rows.shape[1] not in (1, 2) or len(rows) < 2 or not np.isfinite(rows).all():
        raise ValueError(
            f"The {what} must have two or more rows of finite numbers, with the columns ℓ and "
            f"value or the values alone from ℓ = 0. It has the shape {rows.shape}."
        )
    ell, values = rows.T if rows.shape[1] == 2 else (np.arange(len(rows)), rows[:, 0])
    ell, values = ell[np.argsort(ell)], values[np.argsort(ell)]
    if ell[0] < 0 or ell[-1] < 100 or (np.diff(ell) == 0).any():
        raise ValueError(f"The {what} must list each ℓ once, in its first column, to 100 or more.")
    if re.search(_D_ELL, heading.lower()):
        values = values * 2 * np.pi / np.maximum(ell * (ell + 1), 1)
    if values.min() < -1e-3 * values.max():
        raise ValueError(f"The {what} has negative values, down to {values.min():.3g}.")
    return Curve.of(ell, values.clip(0))


def chosen_spectra(
    cosmology: Cosmology | Mapping[str, float] | PathLike | None = None,
    alpha_amplitude: float | None = None,
    alpha_spectrum: CurveSource | None = None,
    tau_spectrum: CurveSource | None = None,
) -> Spectra:
    """Return the paper's spectra, with those that the user gave in their place."""
    if alpha_amplitude is not None and alpha_spectrum is not None:
        raise ValueError("Give alpha_amplitude or alpha_spectrum, not both.")
    amplitude = PAPER_ALPHA_AMPLITUDE if alpha_amplitude is None else alpha_amplitude
    own: dict[str, Any] = {}
    if isinstance(cosmology, str | os.PathLike):
        own, cosmology = _camb_table(cosmology), None
    elif isinstance(cosmology, Mapping):
        known = [field.name for field in fields(Cosmology)]
        if unknown := set(cosmology) - set(known):
            raise ValueError(f"A cosmology has {', '.join(known)}, and no {', '.join(unknown)}.")
        cosmology = Cosmology(**cosmology)
    for name, source in (("alpha", alpha_spectrum), ("tau", tau_spectrum)):
        if source is not None:
            own[name] = _field_spectrum(source, f"{name} spectrum")
    spectra = Spectra.of(cosmology, amplitude)
    return replace(spectra, **own) if own else spectra


def _field_spectrum(source: CurveSource, what: str) -> np.ndarray:
    """Linear in ℓ(ℓ + 1) C_ℓ between the rows, and zero outside them."""
    ell, values = np.array([(curve := read_curve(source, what)).ell, curve.values])
    band_power = np.interp(ELL, ell, values * ell * (ell + 1), left=0, right=0)
    cl = (ELL >= 2) * band_power / np.maximum(ELL * (ELL + 1), 1)
    deviation = np.sqrt(np.sum(ELL * cl) / (2 * np.pi))
    if deviation > _LARGEST_DEVIATION:
        raise ValueError(
            f"The {what} gives maps with a deviation of {deviation:.2g}, which is not small. It "
            "must be plain C_ℓ, in rad² for α. If it is D_ℓ, start the file with '# l Dl'."
        )
    return cl


def _camb_table(path: PathLike) -> dict[str, np.ndarray]:
    """From CAMB's lenspotentialCls file: unlensed D_ℓ in µK², and the lensing potential's."""
    from camb.correlations import lensed_cls

    table = read_table(path)
    names = [name.lower() for name in table.names] or [
        "l",
        "tt",
        "ee",
        "bb",
        "te",
        "pp",
        "tp",
        "ep",
    ]
    if len(names) != table.values.shape[1] or not {"ee", "pp"} <= set(names):
        raise ValueError(
            f"{path} must have the columns L, EE and PP, as CAMB's lenspotentialCls file does."
        )
    ell = table.values[:, 0]
    if ell[-1] < _SHORTEST_CAMB_TABLE or (np.diff(ell) <= 0).any():
        raise ValueError(f"{path} must run in order to ℓ = {_SHORTEST_CAMB_TABLE} or more.")
    ee, pp = (np.interp(ELL, ell, table.values[:, names.index(n)], 0, 0) for n in ("ee", "pp"))
    if not (1 < ee.max() < 1e3 and 1e-9 < pp.max() < 1e-5):
        raise ValueError(
            f"{path} must hold D_ℓ in µK², and [L(L+1)]² C_L / 2π for PP, as CAMB's do."
        )
    unlensed = np.zeros((LMAX + 1, 4))
    unlensed[:, 1] = ee
    _, ee_lensed, bb_lensed, _ = lensed_cls(unlensed, pp).T
    plain = 2 * np.pi / np.maximum(ELL * (ELL + 1), 1)
    spectra = {"ee": ee, "ee_lensed": ee_lensed, "bb_lensed": bb_lensed}
    return {name: abs(dl) * plain for name, dl in spectra.items()} | {"kappa": pp * np.pi / 2}
