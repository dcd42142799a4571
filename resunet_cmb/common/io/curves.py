"""What users' tables of ℓ mean: beams, noise, CMB spectra, the spectra of α and τ, a cosmology."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from resunet_cmb.common.instrument import Curve
from resunet_cmb.common.io.maps import is_path
from resunet_cmb.common.io.tables import HEALPY_ORDER, Column, Table, read_table
from resunet_cmb.common.notices import log, note
from resunet_cmb.common.outputs import PathLike
from resunet_cmb.common.theory import ELL, LMAX, PAPER_ALPHA_AMPLITUDE, Cosmology, Spectra
from resunet_cmb.common.units import conversion

CurveSource = PathLike | np.ndarray
"""A file or an array: columns of ℓ and values, or the values alone from ℓ = 0."""

_SHORTEST_CURVE = 100
_NORMALISED = (0.5, 1.5)  # the peak of a beam or transfer function that needs no normalising
_RINGING = 0.05  # of its peak, by which a measured beam's tail may be negative
_ROUNDING = 1e-3  # the same for a spectrum
_LARGEST_DEVIATION = 0.1  # of α in radians, and of τ
_SHORTEST_COSMOLOGY = 4000
_LENSPOTENTIAL_ORDER = ("tt", "ee", "bb", "te", "pp", "tp", "ep")
_LENSED_B = 3e-4  # BB over EE about ℓ = 1000: lensing gives 4e-3, and r = 1 under 1e-5


def read_beams(
    source: CurveSource, subjects: Sequence[str] = ("ee",), reach: int = _SHORTEST_CURVE
) -> list[Curve]:
    """Return B_ℓ of temperature ("tt") or polarization ("ee"), which is 1 at low ℓ."""
    table = read_table(source, "beam")
    curves = []
    for values in _responses(table, subjects):
        used = (table.ell >= 2) | (values > 0)  # polarized beams are often 0 where undefined
        ell, values = table.ell[used], values[used]
        if not _NORMALISED[0] < values.max() < _NORMALISED[1]:
            if not values[0] > 0.9 * values.max() > 0:
                raise ValueError(f"{table.title} does not peak at its lowest ℓ, as B_ℓ does.")
            note(f"{table.title} starts at {values[0]:.3g}. It is normalised to start at 1.")
            values = values / values[0]
        curves.append(_curve(table, ell, values, _RINGING, reach))
    return curves


def read_transfer(source: CurveSource) -> Curve:
    """Return a factor on the amplitude of polarization."""
    table = read_table(source, "transfer function")
    (values,) = _responses(table, ["ee"])
    if not _NORMALISED[0] < values.max() < _NORMALISED[1]:
        raise ValueError(
            f"{table.title} must peak near 1, not at {values.max():.3g}. Normalise it."
        )
    return _curve(table, table.ell, values, _RINGING)


def read_noise_spectrum(source: CurveSource) -> Curve:
    """Return C_ℓ of the noise in Q or U, in µK². That is the mean of the noise in E and in B."""
    table = read_table(source, "noise spectrum")
    columns = _told(table, table.about("ee", "bb") or [_only_column(table, "N_EE")])
    power = [table.plain(c) * conversion(c.unit or "uK", "uK") ** 2 for c in columns]
    return _curve(table, table.ell, np.mean(power, axis=0), _ROUNDING)


def read_cmb_spectra(source: Any, unit: str) -> dict[str, np.ndarray]:
    """Return TT, and any of EE, BB and TE, as plain C_ℓ from ℓ = 0 in `unit` squared.

    `source` may also map those names to arrays. What states no unit is taken to be in `unit`.
    """
    if isinstance(source, Mapping):
        named = {str(name).lower(): cl for name, cl in source.items()}
        return {n: read_cmb_spectra(named[n], unit)["tt"] for n in HEALPY_ORDER if n in named}
    table = read_table(source, "spectrum")
    if (np.diff(table.ell) != 1).any() or table.ell[0] not in (0, 1, 2):
        raise ValueError(f"{table.title} must list every ℓ in turn, from 0, 1 or 2.")
    columns = table.about(*HEALPY_ORDER)
    if not columns and len(table.columns) in (4, 6):
        columns = [replace(c, subject=s) for c, s in zip(table.columns, HEALPY_ORDER, strict=False)]
    columns = _told(table, columns or [_only_column(table, "Cl_TT")])
    return {
        column.subject or "tt": np.pad(table.plain(column), (int(table.ell[0]), 0))
        * conversion(column.unit or unit or "uK", unit or "uK") ** 2
        for column in columns
    }


def chosen_spectra(
    cosmology: Cosmology | Mapping[str, float] | PathLike | None = None,
    alpha_amplitude: float | None = None,
    alpha_spectrum: CurveSource | None = None,
    tau_spectrum: CurveSource | None = None,
) -> Spectra:
    """Return the paper's spectra, with those that the user gave in their place."""
    if alpha_amplitude is not None and alpha_spectrum is not None:
        raise ValueError("Give `alpha_amplitude` or `alpha_spectrum`, not both.")
    amplitude = PAPER_ALPHA_AMPLITUDE if alpha_amplitude is None else alpha_amplitude
    own: dict[str, Any] = {}
    parameters = cosmology if isinstance(cosmology, Cosmology) else None
    if is_path(cosmology):
        own = _cosmology_table(read_table(cosmology, "cosmology"))
    elif isinstance(cosmology, Mapping):
        known = [field.name for field in fields(Cosmology)]
        if unknown := set(cosmology) - set(known):
            raise ValueError(f"A cosmology has {', '.join(known)}, and no {', '.join(unknown)}.")
        parameters = Cosmology(**cosmology)
    for name, source in (("alpha", alpha_spectrum), ("tau", tau_spectrum)):
        if source is not None:
            own[name] = _field_spectrum(read_table(source, f"{name} spectrum"), name)
    spectra = Spectra.of(parameters, amplitude)
    return replace(spectra, **own) if own else spectra


def _only_column(table: Table, example: str) -> Column:
    values = [column for column in table.columns if column.subject != "error"]
    if len(values) != 1:
        raise ValueError(
            f"{table.title} has {table.contents}, and it is not clear which to take. Name the "
            f"columns in a first line, as in '# l {example}'."
        )
    return values[0]


def _told(table: Table, chosen: list[Column], *, spectra: bool = True) -> list[Column]:
    """Say what was taken from a table that offers a choice."""
    kinds = [" as D_ℓ" * (spectra and column.is_d_ell) for column in chosen]
    names = [column.name for column in chosen]
    taken = ", ".join(name + kind for name, kind in zip(names, kinds, strict=True))
    if left_out := [column.name for column in table.columns if column.name not in names]:
        note(f"{table.title}: took {taken}, and left out {', '.join(left_out)}.")
    elif len(chosen) > 1 or any(kinds):
        log.info("%s: took %s.", table.title, taken)
    return chosen


def _responses(table: Table, subjects: Sequence[str]) -> list[np.ndarray]:
    """In a survey's table, the columns that follow ℓ and B_ℓ are its error modes."""
    unnamed = dict.fromkeys(subjects, table.columns[0])
    if not table.lists_ell and len(table.columns) == 2:
        unnamed["ee"] = table.columns[1]  # as healpy.pixwin(pol=True) gives them
    columns = [(table.about(subject) or [unnamed[subject]])[0] for subject in subjects]
    _told(table, list({column.name: column for column in columns}.values()), spectra=False)
    return [column.values for column in columns]


def _curve(
    table: Table, ell: np.ndarray, values: np.ndarray, slack: float, reach: int = _SHORTEST_CURVE
) -> Curve:
    if table.ell[-1] < reach:
        raise ValueError(f"{table.title} ends at ℓ = {table.ell[-1]:g}, and must reach {reach}.")
    if values.min() < -slack * values.max():
        raise ValueError(f"{table.title} has negative values, down to {values.min():.3g}.")
    return Curve.of(ell, values.clip(0))


def _field_spectrum(table: Table, name: str) -> np.ndarray:
    """Linear in ℓ(ℓ + 1) C_ℓ between the rows, and zero outside them."""
    (column,) = _told(table, table.about(name) or [_only_column(table, f"Cl_{name}")])
    curve = _curve(table, table.ell, table.plain(column), _ROUNDING)
    ell, values = np.array([curve.ell, curve.values])
    band_power = np.interp(ELL, ell, values * ell * (ell + 1), left=0, right=0)
    cl = (ELL >= 2) * band_power / np.maximum(ELL * (ELL + 1), 1)
    deviation = np.sqrt(np.sum(ELL * cl) / (2 * np.pi))
    if deviation > _LARGEST_DEVIATION:
        raise ValueError(
            f"{table.title} gives maps with a deviation of {deviation:.2g}, which is not small. It "
            "must be plain C_ℓ, in rad² for α. If it is D_ℓ, start the file with '# l Dl'."
        )
    return cl


def _cosmology_table(table: Table) -> dict[str, np.ndarray]:
    """From unlensed EE and the lensing potential: C^κκ = [L(L + 1)]² C^φφ / 4."""
    from camb.correlations import lensed_cls

    wanted = "Give CAMB's lenspotentialCls file, or CLASS's unlensed _cl.dat."
    if not table.about("ee") and len(table.columns) == len(_LENSPOTENTIAL_ORDER):
        named = zip(table.columns, _LENSPOTENTIAL_ORDER, strict=True)
        table = replace(table, columns=[replace(c, subject=s, is_d_ell=True) for c, s in named])
    potential = table.about("pp", "phiphi")
    if not (table.about("ee") and potential):
        raise ValueError(f"{table.title} must have the columns L, EE and PP. {wanted}")
    per_ell = ELL * (ELL + 1) / (2 * np.pi)

    def d_ell(column: Column) -> np.ndarray:
        return np.interp(ELL, table.ell, column.values, 0, 0) * (1 if column.is_d_ell else per_ell)

    ee, *bb = map(d_ell, table.about("ee", "bb"))
    if bb and bb[0][800:1200].mean() > _LENSED_B * ee[800:1200].mean():
        raise ValueError(
            f"{table.title} holds lensed spectra, as its BB shows, and they would be lensed again. "
            f"{wanted} CAMB's save_cmb_power_spectra does not write that."
        )
    if table.ell[-1] < _SHORTEST_COSMOLOGY:
        raise ValueError(f"{table.title} must run to ℓ = {_SHORTEST_COSMOLOGY} or more.")
    # CAMB's PP and CLASS's dd are those of the deflection, and CLASS's phiphi that of φ itself.
    is_deflection = potential[0].subject == "pp" and potential[0].is_d_ell
    pp = d_ell(potential[0]) * (1 if is_deflection else ELL * (ELL + 1))
    if not (1 < ee.max() < 1e3 and 1e-9 < pp.max() < 1e-5):
        raise ValueError(
            f"{table.title} must hold D_ℓ in µK², and [L(L+1)]² C_L / 2π for PP, as CAMB's do."
        )
    unlensed = np.zeros((LMAX + 1, 4))
    unlensed[:, 1] = ee
    if has_temperature := bool(table.about("tt") and table.about("te")):
        unlensed[:, 0], unlensed[:, 3] = (d_ell(table.about(name)[0]) for name in ("tt", "te"))
    tt_lensed, ee_lensed, bb_lensed, te_lensed = lensed_cls(unlensed, pp).T
    plain = 2 * np.pi / np.maximum(ELL * (ELL + 1), 1)
    spectra = {"ee": ee, "ee_lensed": ee_lensed, "bb_lensed": bb_lensed}
    spectra = {name: abs(dl) for name, dl in spectra.items()}
    if has_temperature:
        spectra |= {"tt": unlensed[:, 0], "tt_lensed": abs(tt_lensed)}
        spectra |= {"te": unlensed[:, 3], "te_lensed": te_lensed}
    return {name: dl * plain for name, dl in spectra.items()} | {"kappa": pp * np.pi / 2}
