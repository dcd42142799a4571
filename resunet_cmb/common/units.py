"""Units as FITS headers, tables and astropy spell them."""

import numbers
import re
from typing import Any

import numpy as np

_MICROKELVIN_PER_PREFIX = {"": 1e6, "m": 1e3, "milli": 1e3, "u": 1.0, "mu": 1.0, "micro": 1.0}
_TEMPERATURE = re.compile(r"(|m|milli|u|mu|micro)k(?:elvins?)?(?:cmb|thermodynamic|thermo)?")
_POWER = re.compile(r"(?:\*\*|\^)?[({]?([-+]?\d)(?:\.0*)?[)}]?")
_UNSTATED = ("", "unknown", "none", "n/a", "na", "tcmb")  # SPT's "Tcmb" gives no scale


def stated_unit(unit: object) -> str:
    """Return a header's unit, or "" if it says that there is none."""
    text = "" if unit is None else str(unit).strip()
    return "" if split_power(text)[0].lower() in _UNSTATED else text


def split_power(unit: str) -> tuple[str, int]:
    """Return ("mK_CMB", -2) for "(mK_CMB)^(-2)", "mK_CMB**-2" or "1/mK_CMB2"."""
    text = unit.translate(str.maketrans("⁻²", "-2", " "))
    text, inverted = re.subn(r"^1?/", "", text)
    power = _POWER.search(text)
    root = re.sub(r"[()\[\]]", "", _POWER.sub("", text, count=1))
    return root, (int(power[1]) if power else 1) * (-1 if inverted else 1)


def is_temperature(unit: str) -> bool:
    return _prefix(unit) is not None


def microkelvin_per(unit: str) -> float:
    """Return how many µK make one `unit`, for spellings such as K_CMB, mK, uK and µK."""
    prefix = _prefix(unit)
    if prefix is None:
        raise ValueError(
            f"The unit {unit!r} is not a CMB temperature. Convert the map to K, mK or uK, "
            "or state one of these with `unit`."
        )
    return _MICROKELVIN_PER_PREFIX[prefix]


def conversion(source: str, target: str) -> float:
    """Return how many of `target` make one `source`: the same unit, or two temperatures."""
    if _letters(source) == _letters(target) and not is_temperature(source):
        return 1.0
    if not (is_temperature(source) and is_temperature(target)):
        raise ValueError(f"{source!r} cannot be converted to {target!r}. Put all in one unit.")
    return microkelvin_per(source) / microkelvin_per(target)


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (isinstance(value, np.ndarray) and value.ndim == 0)


def number_in(unit: str, value: Any, name: str) -> float:
    """Return a plain number, which is taken to be in `unit`, or a Quantity converted to it."""
    if not is_number(value):
        raise ValueError(f"`{name}` must be a number in {unit}, not {value!r}.")
    if not hasattr(value, "unit"):
        return float(value)
    if not value.unit.is_equivalent(unit):
        raise ValueError(f"`{name}` must be in {unit}, and {value.unit} cannot be converted to it.")
    return float(f"{value.to_value(unit):.12g}")  # so that 0.001 mK is exactly 1 µK


def _letters(unit: str) -> str:
    return re.sub(r"[^a-z0-9/]", "", re.sub("[µμ]", "u", unit.lower()))


def _prefix(unit: str) -> str | None:
    match = _TEMPERATURE.fullmatch(_letters(unit))
    return match[1] if match else None
