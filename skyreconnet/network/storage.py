"""Saving and loading a network with the record of what it was trained for."""

import base64
import zlib
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from resunet_cmb.common.model_archive import load_archive, read_record, save_archive
from resunet_cmb.common.outputs import PathLike
from skyreconnet.grids import Grid, grid_of

if TYPE_CHECKING:
    import keras

FORMAT_VERSION = 1
SHIPPED_MODEL = Path(__file__).parents[1] / "trained" / "fast_nside64.keras"


def load_model(path: PathLike | None = None) -> "keras.Model":
    """Load a model that `train_skyreconnet` wrote, or the shipped one.

    `model.predict([skies, masks])` fills maps, and `model.record` says how it was trained.
    """
    record = model_record(path)
    import skyreconnet.network.architectures  # noqa: F401  (registers the layers)

    model = load_archive(path or SHIPPED_MODEL)
    model.jit_compile = record["preset"] == "fast"
    attach_record(model, record)
    return model


def save_model(model: "keras.Model", path: PathLike) -> None:
    record = dict(model.record)
    save_archive(model, path, system="skyreconnet", version=FORMAT_VERSION, record=record)


def attach_record(model: "keras.Model", record: dict[str, Any]) -> None:
    model.record = MappingProxyType(record)  # Keras would track a dict as part of the model


def model_record(path: PathLike | None) -> dict[str, Any]:
    """Return a saved model's record, without loading Keras."""
    return read_record(path or SHIPPED_MODEL, system="skyreconnet", version=FORMAT_VERSION)


def model_grid(path: PathLike | None) -> Grid:
    return grid_of(tuple(model_record(path)["map_shape"]))


def pack_mask(seen: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(np.packbits(seen).tobytes())).decode()


def unpack_mask(text: str, grid: Grid) -> np.ndarray:
    bits = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)
    return np.unpackbits(bits, count=grid.size).astype(bool)
