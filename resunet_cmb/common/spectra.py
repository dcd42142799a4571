"""The spectra from which flat skies are drawn."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property, lru_cache
from pathlib import Path

import numpy as np

from resunet_cmb.common.cosmology import Cosmology, camb_spectra

LMAX = 7000
ELL = np.arange(LMAX + 1.0)
PAPER_ALPHA_AMPLITUDE = 0.014  # ℓ² C^αα / 2π in deg²
LOW_ALPHA_AMPLITUDE = 0.0016
CAMB_COLUMNS = ("ee", "ee_lensed", "bb_lensed", "kappa")
TABLES = Path(__file__).with_name("tables")


@dataclass(frozen=True, eq=False)
class Spectra:
    """Plain C_ℓ for ℓ = 0 to 7000: µK² for polarization, rad² for α. Equal if their numbers are."""

    ee: np.ndarray
    ee_lensed: np.ndarray
    bb_lensed: np.ndarray
    kappa: np.ndarray
    tau: np.ndarray
    alpha: np.ndarray

    @staticmethod
    @lru_cache(maxsize=16)
    def of(
        cosmology: Cosmology | None = None, alpha_amplitude: float = PAPER_ALPHA_AMPLITUDE
    ) -> "Spectra":
        """Return the paper's spectra, or those of another cosmology or α amplitude (deg²)."""
        spectra = replace(_fiducial(), alpha=scale_invariant(alpha_amplitude))
        if cosmology is None or cosmology == Cosmology():
            return spectra
        computed = camb_spectra(cosmology, LMAX)
        return replace(spectra, **{name: computed[name] for name in CAMB_COLUMNS})

    @classmethod
    def from_dict(cls, stored: Mapping[str, Sequence[float]]) -> "Spectra":
        return cls(**{name: np.array(cl) for name, cl in stored.items()})

    def as_dict(self) -> dict[str, np.ndarray]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def digest(self) -> str:
        table = np.array(list(self.as_dict().values()), dtype=np.float32)
        return hashlib.sha256(table.tobytes()).hexdigest()[:16]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spectra) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)


def scale_invariant(amplitude: float) -> np.ndarray:
    """C^αα in rad² with ℓ² C / 2π = `amplitude` deg²."""
    if not 0 <= amplitude < math.inf:
        raise ValueError(f"The α amplitude must be 0 or more deg², not {amplitude}.")
    return (ELL >= 2) * 2 * np.pi * amplitude * math.radians(1) ** 2 / np.maximum(ELL, 1) ** 2


@cache
def _fiducial() -> Spectra:
    table = np.loadtxt(TABLES / "fiducial.txt", unpack=True)
    names = (*CAMB_COLUMNS, "tau")
    return Spectra(
        **dict(zip(names, table[1:], strict=True)), alpha=scale_invariant(PAPER_ALPHA_AMPLITUDE)
    )
