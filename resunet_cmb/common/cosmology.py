"""CAMB spectra of any cosmology, cached on disk."""

import hashlib
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
import platformdirs

from resunet_cmb.common.outputs import atomic_write


@dataclass(frozen=True)
class Cosmology:
    """Flat ΛCDM in CAMB's names. The defaults are those of the ResUNet-CMB paper."""

    H0: float = 67.9
    ombh2: float = 0.0222
    omch2: float = 0.118
    ns: float = 0.962
    tau: float = 0.0943
    As: float = 2.21e-9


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
    and kappa.
    """
    import camb

    # Lensing moves power down from high ℓ, so CAMB needs those even when we do not.
    try:
        parameters = camb.set_params(
            **asdict(cosmology),
            lmax=max(lmax, 2500),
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
