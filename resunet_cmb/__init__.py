"""Recover polarization rotation α, lensing κ, patchy screening τ and primordial E from Q and U."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from resunet_cmb.estimators.paper import build_resunet
    from resunet_cmb.models import load_model, shipped_model
    from resunet_cmb.reconstruction import quadratic_estimate, reconstruct
    from resunet_cmb.simulation import simulate

__all__ = [
    "build_resunet",
    "load_model",
    "quadratic_estimate",
    "reconstruct",
    "shipped_model",
    "simulate",
]

_HOMES = {
    "build_resunet": "estimators.paper",
    "load_model": "models",
    "quadratic_estimate": "reconstruction",
    "reconstruct": "reconstruction",
    "shipped_model": "models",
    "simulate": "simulation",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` and simulating need not wait for TensorFlow."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
