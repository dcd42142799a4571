"""Inpainting of CMB maps and images, by an exact Gaussian fill or by SkyReconNet."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from skyreconnet.fill import Fill
    from skyreconnet.inpainting import inpaint
    from skyreconnet.network.architectures import build_skyreconnet
    from skyreconnet.network.storage import load_model, shipped_model

__all__ = ["Fill", "build_skyreconnet", "inpaint", "load_model", "shipped_model"]

_HOMES = {
    "Fill": "fill",
    "inpaint": "inpainting",
    "build_skyreconnet": "network.architectures",
    "load_model": "network.storage",
    "shipped_model": "network.storage",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that only the network loads Keras."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
