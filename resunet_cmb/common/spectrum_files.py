"""Text tables as CAMB, NumPy or a spreadsheet write them, and CMB spectra in such tables."""

import gzip
import re
import zlib
from dataclasses import dataclass

import numpy as np

from resunet_cmb.common.healpix_files import open_fits
from resunet_cmb.common.outputs import PathLike, require_file

MAX_TABLE_BYTES = 50_000_000
SPECTRUM_NAMES = ("tt", "ee", "bb", "te")

_ELL_NAMES = {"l", "ell", "ℓ", "multipole"}
_HEALPY_COLUMNS = {"TEMPERATURE": "tt", "GRADIENT": "ee", "CURL": "bb", "G-T": "te"}


@dataclass(frozen=True)
class Table:
    names: tuple[str, ...]  # empty unless a line just above the numbers names every column
    values: np.ndarray  # [rows, columns], all finite
    heading: str  # the last two lines above the numbers


@dataclass(frozen=True)
class Spectra:
    cl: dict[str, np.ndarray]  # plain C_ℓ from ℓ = 0, under those of SPECTRUM_NAMES that it has
    unit: str  # of the map whose spectra these are; "" if the format has none


def read_table(path: PathLike) -> Table:
    """Read rows of numbers, parted by spaces, tabs, commas or semicolons, from UTF-8 text.

    Text above the numbers is a header, and # starts a comment. The file may be gzipped.
    """
    header: list[str] = []
    rows: list[list[float]] = []
    for number, line in enumerate(_lines(path), 1):
        content = line.partition("#")[0]
        cells = _cells(content)
        numeric = [_is_numeric(cell) for cell in cells]
        if not rows and not any(numeric[:1]) and sum(numeric) <= len(cells) / 2:
            header += [line.strip().lstrip("#")] if _cells(line.replace("#", "")) else []
        elif cells:
            rows.append([_number(cell, f"{path}, line {number}") for cell in cells])
            if len(rows[-1]) != len(rows[0]):
                raise ValueError(
                    f"{path}, line {number} has {len(rows[-1])} columns, and the first row of "
                    f"numbers has {len(rows[0])}. Give every row the same columns."
                )
    if not rows:
        raise ValueError(f"{path} holds no rows of numbers.")
    # A row of units may stand between the names and the numbers.
    fitting = [cells for cells in map(_cells, header[-2:]) if len(cells) == len(rows[0])]
    naming_ell = [cells for cells in fitting if _ELL_NAMES & {cell.lower() for cell in cells}]
    names = tuple((naming_ell or fitting or [[]])[-1])
    return Table(names, np.array(rows), " ".join(header[-2:]))


def read_spectra(path: PathLike) -> Spectra:
    """Read TT, or TT, EE, BB and TE.

    Three forms are known:
    - healpy's `write_cl`: FITS, C_ℓ from ℓ = 0.
    - CAMB's text: L, TT, EE, BB, TE as D_ℓ = ℓ(ℓ+1) C_ℓ / 2π in µK², under its header line.
    - Other text: C_ℓ from ℓ = 0 with no column of ℓ; or ℓ and columns named as Cl_TT or Dl_TT.
    """
    if str(path).lower().endswith((".fits", ".fits.gz", ".fit")):
        return _read_healpy_spectra(path)
    table = read_table(path)
    names = [re.sub(r"[\W_]|\(.*|\[.*", "", name.lower()) for name in table.names]
    columns = list(table.values.T)
    place = next((n for n, name in enumerate(names) if name in _ELL_NAMES), None)
    from_camb = names[:2] == ["l", "tt"]
    if place is None and not (np.diff(columns[0]) > 0).all():
        ell, unnamed_kind = np.arange(len(columns[0])), "c"
    else:
        ell, unnamed_kind = columns.pop(place or 0), "d" if from_camb else ""
        del names[place or 0 : (place or 0) + 1]
    if (np.diff(ell) != 1).any() or ell[0] not in (0, 1, 2):
        raise ValueError(f"{path} must list every ℓ in turn, from 0, 1 or 2.")
    plain_order = SPECTRUM_NAMES if len(columns) in (1, 4, 6) else ()
    spectra = {}
    for name, column in zip(names or plain_order, columns, strict=False):
        if name and (match := re.fullmatch(r"(?:([cd])(?:l|ell|ℓ)?)?(tt|ee|bb|te|)", name)):
            kind = match[1] or unnamed_kind
            if not kind:
                raise ValueError(
                    f"{path} does not say whether it holds C_ℓ or D_ℓ. Name the columns in a first "
                    "line, as in '# l Cl_TT', '# l Dl_TT' or CAMB's '# L TT EE BB TE'."
                )
            factor = 2 * np.pi / np.maximum(ell * (ell + 1), 1) if kind == "d" else 1
            spectra[match[2] or "tt"] = np.pad(column * factor, (int(ell[0]), 0))
    if "tt" not in spectra:
        raise ValueError(f"{path} has no TT column. Name the columns, as in '# l Cl_TT Cl_EE'.")
    return Spectra(spectra, "uK" if from_camb else "")


def _read_healpy_spectra(path: PathLike) -> Spectra:
    with open_fits(path) as hdus:
        tables = [hdu for hdu in hdus if not hdu.is_image and "TEMPERATURE" in hdu.columns.names]
        if not tables or "NSIDE" in tables[0].header:
            raise ValueError(f"{path} holds no spectra as healpy.write_cl writes them.")
        table = tables[0]
        held = [name for name in table.columns.names if name in _HEALPY_COLUMNS]
        return Spectra({_HEALPY_COLUMNS[n]: np.array(table.data[n], float) for n in held}, "")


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


def _cells(line: str) -> list[str]:
    """Split at one kind of mark only, so that a decimal comma is noticed and not split at."""
    mark = next((mark for mark in ";\t," if mark in line.strip()), None)
    if mark == "," and re.search(r"\d\s+[-+.\d]", line):
        mark = None
    cells = [cell.strip().strip("\"'").strip() for cell in line.strip().split(mark)]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _is_numeric(cell: str) -> bool:
    return re.fullmatch(r"[-+−]?[.,]?\d[-+−\d.,eEdD\s]*", cell) is not None


def _number(cell: str, place: str) -> float:
    try:
        value = float(cell.replace("−", "-").lower().replace("d", "e"))  # Fortran writes 1D-3
    except ValueError:
        value = np.nan
    if not np.isfinite(value):
        raise ValueError(
            f"{place}: {cell!r} is not a finite number. Use a decimal point and no thousands "
            "marks, leave no cell empty, and start other text with #."
        )
    return value
