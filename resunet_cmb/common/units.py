"""Temperature units as FITS headers spell them."""

import re

_MICROKELVIN_PER_PREFIX = {"": 1e6, "m": 1e3, "milli": 1e3, "u": 1.0, "mu": 1.0, "micro": 1.0}
_SPELLING = re.compile(r"(|m|milli|u|mu|micro)k(?:elvins?)?(?:cmb|thermodynamic|thermo)?")


def microkelvin_per(unit: str) -> float:
    """Return how many µK make one `unit`, for spellings such as K_CMB, mK, uK and µK."""
    letters = re.sub(r"[^a-z]", "", re.sub("[µμ]", "u", unit.lower()))
    match = None if re.search(r"\d", unit) else _SPELLING.fullmatch(letters)
    if match is None:
        raise ValueError(
            f"The unit {unit!r} is not a CMB temperature. Convert the map to K, mK or uK, "
            "or state one of these with --unit."
        )
    return _MICROKELVIN_PER_PREFIX[match[1]]
