"""Theory spectra: CAMB's for any cosmology, cached on disk, and those of α and τ."""

import hashlib
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from functools import cache, cached_property, lru_cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
import platformdirs

from resunet_cmb.common.outputs import atomic_write

LMAX = 7000
ELL = np.arange(LMAX + 1.0)
PAPER_ALPHA_AMPLITUDE = 0.014  # ℓ² C^αα / 2π in deg²
LOW_ALPHA_AMPLITUDE = 0.0016
TEMPERATURE_COLUMNS = ("tt", "tt_lensed", "te", "te_lensed")
CAMB_COLUMNS = ("ee", "ee_lensed", "bb_lensed", "kappa", *TEMPERATURE_COLUMNS)
_TABLE_COLUMNS = ("ee", "ee_lensed", "bb_lensed", "kappa", "tau", *TEMPERATURE_COLUMNS)
_LEAST_CAMB_LMAX = 2500
TABLES = Path(__file__).with_name("tables")


@dataclass(frozen=True)
class Cosmology:
    """Flat ΛCDM in CAMB's names. The defaults are those of the ResUNet-CMB paper."""

    H0: float = 67.9
    ombh2: float = 0.0222
    omch2: float = 0.118
    ns: float = 0.962
    tau: float = 0.0943
    As: float = 2.21e-9


@dataclass(frozen=True, eq=False)
class Spectra:
    """Plain C_ℓ for ℓ = 0 to 7000: µK² for the CMB, rad² for α. Equal if their numbers are."""

    ee: np.ndarray
    ee_lensed: np.ndarray
    bb_lensed: np.ndarray
    kappa: np.ndarray
    tau: np.ndarray
    alpha: np.ndarray
    tt: np.ndarray
    tt_lensed: np.ndarray
    te: np.ndarray
    te_lensed: np.ndarray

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

    @staticmethod
    def from_dict(stored: Mapping[str, Sequence[float]]) -> "Spectra":
        """Temperature's spectra are the paper's unless they are stored."""
        return replace(_fiducial(), **{name: np.array(cl) for name, cl in stored.items()})

    def as_dict(self) -> dict[str, np.ndarray]:
        """Undo `from_dict`."""
        own = {field.name: getattr(self, field.name) for field in fields(self)}
        implied = np.array_equal(self.tt, _fiducial().tt)
        return {k: cl for k, cl in own.items() if not (implied and k in TEMPERATURE_COLUMNS)}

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
    columns = dict(zip(_TABLE_COLUMNS, table[1:], strict=True))
    return Spectra(**columns, alpha=scale_invariant(PAPER_ALPHA_AMPLITUDE))


def cache_folder() -> Path:
    """Where spectra and downloads are kept: $RESUNET_CMB_CACHE, or the user's cache folder."""
    return Path(os.environ.get("RESUNET_CMB_CACHE") or platformdirs.user_cache_dir("resunet_cmb"))


@lru_cache(maxsize=32)
def camb_spectra(
    cosmology: Cosmology, lmax: int = 7000, lens_potential_accuracy: int = 2
) -> dict[str, np.ndarray]:
    """Return `run_camb`'s spectra, computing them only once for these arguments."""
    key = repr((cosmology, lmax, lens_potential_accuracy, version("camb")))
    path = cache_folder() / f"camb-{hashlib.sha256(key.encode()).hexdigest()[:20]}.npz"
    if path.exists():
        with np.load(path) as stored:
            return dict(stored)
    spectra = run_camb(cosmology, lmax, lens_potential_accuracy)
    # A read-only home, as on many clusters, only costs the next run some seconds.
    with suppress(OSError), atomic_write(path) as partial:
        np.savez(partial, allow_pickle=False, **spectra)
    return spectra


def run_camb(
    cosmology: Cosmology, lmax: int, lens_potential_accuracy: int
) -> dict[str, np.ndarray]:
    """Return plain C_ℓ for ℓ = 0 to lmax.

    The keys are tt, ee and te (unlensed, µK²), tt_lensed, ee_lensed, bb_lensed, te_lensed (µK²)
    and kappa, which is [ℓ(ℓ + 1) / 2]² C^φφ.
    """
    import camb

    # Lensing moves power down from high ℓ, so CAMB needs those even when we do not.
    try:
        parameters = camb.set_params(
            **asdict(cosmology),
            lmax=max(lmax, _LEAST_CAMB_LMAX),
            lens_potential_accuracy=lens_potential_accuracy,
        )
        results = camb.get_results(parameters)
    except camb.CAMBError as error:
        raise ValueError(f"CAMB cannot compute {cosmology}: {error}") from error
    options = {"lmax": lmax, "CMB_unit": "muK", "raw_cl": True}
    tt, ee, _, te = results.get_unlensed_scalar_cls(**options).T
    lensed = results.get_lensed_scalar_cls(**options).T
    ell = np.arange(lmax + 1.0)
    potential = results.get_lens_potential_cls(lmax, raw_cl=True)[:, 0]
    names = ("tt_lensed", "ee_lensed", "bb_lensed", "te_lensed")
    return {
        "tt": tt,
        "ee": ee,
        "te": te,
        **dict(zip(names, lensed, strict=True)),
        "kappa": potential * (ell * (ell + 1) / 2) ** 2,
    }
