"""The one reader of tables of ℓ: text, FITS, npy or arrays. It goes by the columns' names.

A column holds plain C_ℓ unless its own name says D_ℓ = ℓ(ℓ + 1) C_ℓ / 2π. Two kinds of name do:
those such as Dl, D_TT or l(l+1)Cl/2pi; and a bare TT, EE, BB or TE beside a column of ℓ, as CAMB,
CLASS and Planck write them, which is also in µK². Comments change nothing.
"""

import gzip
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from resunet_cmb.common.io.fits import FITS_SUFFIXES, column_values, is_map_table, open_fits
from resunet_cmb.common.io.maps import is_npy, is_path, load_npy
from resunet_cmb.common.notices import listing, note
from resunet_cmb.common.outputs import PathLike, require_file
from resunet_cmb.common.units import is_temperature, split_power, stated_unit

MAX_TABLE_BYTES = 50_000_000
HEALPY_ORDER = ("tt", "ee", "bb", "te")
CMB_TEMPERATURE = 2.7255e6  # µK

_MOST_ROWS_OF_CURVES = 8  # a table with so few rows, and more columns, has one curve in each row
_LARGEST_DIMENSIONLESS = 1e-6  # CLASS's own D_ℓ stay below 1e-9, and none in µK² does
_ELL = "(?:ell|l|ℓ)"
_ELL_NAME = rf"{_ELL}s?|multipoles?|{_ELL}(?:eff|mean|cent(?:re|er))"
_SUBJECTS = {
    "tt": "tt|t|temp|temperature|int|i",
    "ee": "ee|e|gradient|p|pol|polari[sz]ation",
    "bb": "bb|b|curl",
    "te": "te|gt",
    "pp": "pp|dd",
    "phiphi": "phiphi",
    "alpha": "(?:alpha|α){1,2}|aa",
    "tau": "(?:tau|τ){1,2}",
    "error": rf"d[cdb]{_ELL}|.*err.*|sigma.*|bestfit",
}
_UNIT = r"\s*(\[[^\]]*\]|\((?:[^()]|\([^()]*\))*\))"


@dataclass(frozen=True)
class Column:
    name: str
    values: np.ndarray
    subject: str = ""  # a key of _SUBJECTS, if the name gives one
    is_d_ell: bool = False
    unit: str = ""  # of the map whose spectrum this is, such as "uK"; "" if it states none


@dataclass(frozen=True)
class Table:
    """Its ℓ rise, and its values are finite. Rows below ℓ = 2 that were not are left out."""

    title: str
    ell: np.ndarray
    columns: list[Column]
    lists_ell: bool  # or else the rows were counted from ℓ = 0

    @property
    def contents(self) -> str:
        return listing([column.name for column in self.columns])

    def about(self, *subjects: str) -> list[Column]:
        """The first column about each subject, of those that are there."""
        first = {column.subject: column for column in reversed(self.columns)}
        return [first[subject] for subject in subjects if subject in first]

    def plain(self, column: Column) -> np.ndarray:
        """The column as C_ℓ."""
        per_d_ell = 2 * np.pi / np.maximum(self.ell * (self.ell + 1), 1)
        return column.values * per_d_ell if column.is_d_ell else column.values


def read_table(source: Any, what: str) -> Table:
    """Read columns of values, with ℓ in one of them or else counted from 0."""
    title = f"The {what} {source}" if is_path(source) else f"The {what}"
    names: Sequence[str] = ()
    if not is_path(source):
        names, rows = _array_rows(source, title)
    elif Path(source).name.lower().endswith(FITS_SUFFIXES):
        names, rows = _fits_rows(source)
    elif is_npy(source):
        names, rows = _array_rows(load_npy(source), title)
    else:
        names, rows = text_rows(source)
    if not any(names) and len(rows) <= _MOST_ROWS_OF_CURVES < rows.shape[1]:
        names, rows = (), rows.T
    quantity_unit = f" [{source.unit}]" if hasattr(source, "unit") else ""
    names = names or [quantity_unit] * rows.shape[1]
    place = next((n for n, name in enumerate(names) if _names_ell(name)), None)
    if place is None and rows.shape[1] > 1 and _looks_like_ell(rows[:, 0]):
        place = 0
    ell = np.arange(len(rows), dtype=float) if place is None else rows[:, place]
    finite = np.isfinite(rows).all(axis=1)
    if len(bad := ell[~finite & ~(ell < 2)]):
        raise ValueError(f"{title} is not finite at ℓ = {bad[0]:g}.")
    order = np.flatnonzero(finite)[np.argsort(ell[finite], kind="stable")]
    if len(order) < 2 or ell[order[0]] < 0 or not np.diff(ell[order]).all():
        raise ValueError(f"{title} must have two or more rows, and list each ℓ once.")
    columns = [
        _column(name, number, rows[order, number], beside_ell=place is not None)
        for number, name in enumerate(names)
        if number != place
    ]
    if not columns:
        raise ValueError(f"{title} has a column of ℓ, and no values.")
    return Table(title, ell[order], _in_context(columns, names, place), place is not None)


def _looks_like_ell(values: np.ndarray) -> bool:
    whole = np.array_equal(values, values.round()) and len(np.unique(values)) == len(values)
    return bool(values.min() >= 0 and values.max() > 2 and (whole or (np.diff(values) > 0).all()))


def _split_unit(name: str) -> tuple[str, str]:
    """Return a name's letters in lower case, and the unit that follows them in brackets."""
    name = re.sub(r"^\d+:", "", name.strip())
    match = re.fullmatch(rf"(.*?){_UNIT}", name)
    is_unit = match and not re.fullmatch(rf"{_ELL} ?\+ ?1|2.?pi", match[2][1:-1].lower())
    stem, unit = (match[1], match[2][1:-1]) if match and is_unit else (name, "")
    return re.sub(r"[\W_]", "", stem.lower()), unit


def _names_ell(name: str) -> bool:
    return re.fullmatch(_ELL_NAME, _split_unit(name)[0]) is not None


def _meaning(letters: str) -> tuple[str, str] | None:
    """Return the quantity's letter (c, d, n, b, w or "") and the subject, if both are known."""
    letters = re.sub(rf"^{_ELL}{_ELL}1c(.*?)(?:2pi|2π)?$", r"d\1", letters)
    for subject, words in (*_SUBJECTS.items(), ("", "")):
        for pattern in (
            rf"()(?:{words})",
            rf"([cdnbw]|beam|noise)(?:{_ELL})?(?:{words})(?:{_ELL})?",
            rf"(?:{words})([cdn](?={_ELL})|beam|noise)(?:{_ELL})?",
        ):
            if letters and (match := re.fullmatch(pattern, letters)):
                return match[1][:1], subject
    return None


def _column(name: str, number: int, values: np.ndarray, *, beside_ell: bool) -> Column:
    letters, unit = _split_unit(name)
    quantity, subject = _meaning(letters) or ("", "")
    root, power = split_power(stated_unit(unit))
    unit = root if power == 2 and is_temperature(root) else ""
    label = name.strip() if letters else f"column {number}"
    if beside_ell and letters in (*HEALPY_ORDER, "pp", "dd", "phiphi"):
        return Column(label, values, subject, True, unit or "uK")
    return Column(label, values, subject, quantity == "d", unit)


def _in_context(columns: list[Column], names: Sequence[str], place: int | None) -> list[Column]:
    """What the columns say of each other."""
    letters = [_split_unit(name)[0] for name in names]
    if not any(letters) and place is None and len(columns) in (3, 4, 6):
        subjects = (*HEALPY_ORDER, "other", "other")
        return [replace(c, subject=s) for c, s in zip(columns, subjects, strict=False)]
    if letters.count("ddl") == 2:  # Planck's l, Dl, -dDl, +dDl
        return [replace(column, unit=column.unit or "uK") for column in columns]
    spectra = [column.values for column in columns if column.subject in HEALPY_ORDER]
    from_class = all(re.match(r"\d+:", name) for name in names)
    if from_class and spectra and np.abs(spectra).max() < _LARGEST_DIMENSIONLESS:
        return [
            replace(c, values=c.values * CMB_TEMPERATURE**2) if c.subject in HEALPY_ORDER else c
            for c in columns
        ]
    return columns


def _array_rows(source: Any, title: str) -> tuple[Sequence[str], np.ndarray]:
    try:
        array = np.asarray(source)
        names = array.dtype.names or ()
        if names:
            return names, np.column_stack([array[name] for name in names]).astype(float)
        if np.ma.isMaskedArray(source):
            array = np.ma.filled(source.astype(float), np.nan)
        if array.ndim in (1, 2) and array.size:
            return (), array.astype(float).reshape(len(array), -1)
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{title} must be a file, or an array of numbers with one or two axes.")


def _fits_rows(path: PathLike) -> tuple[Sequence[str], np.ndarray]:
    """The first table that is not a map: Planck keeps a map's beam in the map's own file."""
    with open_fits(path) as hdus:
        tables = [hdu for hdu in hdus if len(getattr(hdu, "columns", ())) and hdu.size]
        curves = [t for t in tables if not ("ORDERING" in t.header and is_map_table(t, {}))]
        if not curves:
            raise ValueError(f"{path} holds no FITS table of ℓ, such as healpy.write_cl writes.")
        numeric = [column for column in curves[0].columns if "A" not in str(column.format)]
        values = [column_values(curves[0], column.name, path) for column in numeric]
        if len({len(column) for column in values}) != 1:
            raise ValueError(f"The FITS table in {path} needs columns of numbers, of one length.")
        if len(curves) > 1:
            note(f"{path}: took the first of its {len(curves)} tables, {curves[0].name}.")
        names = [column.name + f" [{column.unit}]" * bool(column.unit) for column in numeric]
        return names, np.array(values, float).T


def text_rows(path: PathLike) -> tuple[Sequence[str], np.ndarray]:
    """Return the columns' names, if a line above the numbers gives them, and the numbers.

    Spaces, tabs, commas or semicolons part them, and # starts a comment. The file is UTF-8, and
    may be gzipped.
    """
    lines = _lines(path)
    first = next((n for n, line in enumerate(lines) if _is_row(line.partition("#")[0])), None)
    if first is None:
        raise ValueError(f"{path} holds no rows of numbers.")
    mark, reached = _mark(lines[first].partition("#")[0]), first

    def body() -> Iterator[str]:
        nonlocal reached
        for number, line in enumerate(lines[first:], first + 1):
            reached = number
            if content := line.partition("#")[0].strip().rstrip(f"{mark or ''} \t"):
                yield content

    try:
        rows = np.loadtxt(body(), delimiter=mark, quotechar='"', converters=_number, ndmin=2)
    except ValueError as error:
        raise ValueError(
            f"{path}, line {reached}: {lines[reached - 1].strip()[:80]!r} is not a row of numbers "
            f"like line {first + 1}. Use a decimal point and no thousands marks, leave no cell "
            "empty, and start other text with #."
        ) from error
    header = [line.strip().lstrip("#").strip() for line in lines[:first]]
    return _names([line for line in header if line.strip(",;\t")], rows.shape[1], path), rows


def _names(header: list[str], count: int, path: PathLike) -> Sequence[str]:
    """The last line that names every column, with the units of a line below it."""
    for place in reversed(range(len(header))):
        cells = _cells(re.sub(r"(?i)^(columns?|cols)\s*:", "", header[place]))
        if (
            len(cells) > count == 2
            and _names_ell(cells[0])
            and _meaning(_split_unit(" ".join(cells[1:]))[0])
        ):
            cells = [cells[0], " ".join(cells[1:])]
        known = [_meaning(_split_unit(cell)[0]) or _names_ell(cell) for cell in cells]
        if len(cells) > count and all(known) and _names_ell(cells[0]):
            raise ValueError(
                f"{path} names {len(cells)} columns, {header[place]!r}, and has {count}."
            )
        if len(cells) == count and (all(known) or any(map(_names_ell, cells))):
            below = _cells(header[place + 1]) if place + 1 < len(header) else []
            units = [unit.strip("[]") for unit in below] if len(below) == count else [""] * count
            return [
                f"{cell} [{unit}]" if is_temperature(split_power(unit)[0]) else cell
                for cell, unit in zip(cells, units, strict=True)
            ]
    return ()


def _lines(path: PathLike) -> list[str]:
    opener = gzip.open if require_file(path).suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            text = file.read(MAX_TABLE_BYTES + 1)
    except (UnicodeDecodeError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not UTF-8 text, or is truncated. Save it as UTF-8.") from error
    if len(text) > MAX_TABLE_BYTES:
        raise ValueError(f"{path} is over {MAX_TABLE_BYTES // 10**6} MB, too large for a table.")
    return text.splitlines()


def _mark(line: str) -> str | None:
    """One kind of mark only, so that a decimal comma is noticed and not split at."""
    if ";" in line:
        return ";"
    return "," if "," in line and not re.search(r"\d\s+[-+.\d]", line) else None


def _cells(line: str) -> list[str]:
    """Split a line of names. A unit in brackets stays with its name."""
    mark = next((mark for mark in ";\t," if mark in re.sub(_UNIT, "", line).strip()), None)
    cells = line.split(mark) if mark else re.findall(rf"(\S+(?:(?=\s){_UNIT}(?!\S))?)", line)
    cells = [(cell if mark else cell[0]).strip().strip("\"'").strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _is_row(line: str) -> bool:
    cells = [cell for cell in re.split(r"[\s,;\"']+", line) if cell]
    numeric = [re.fullmatch(r"(?i)[-+−]?(\.?\d[-+−\d.ed]*|nan|inf)", cell) for cell in cells]
    return sum(map(bool, numeric)) > len(cells) / 2 or (len(cells) == 2 and bool(numeric[0]))


def _number(cell: str) -> float:
    return float(cell.strip("' ").replace("−", "-").lower().replace("d", "e"))  # Fortran's 1D-3
