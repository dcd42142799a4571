"""A trained network as a fill under one mask. NumPy runs a file, and Keras its own model."""

import os
import warnings
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from resunet_cmb.common.geometry import Flat, Healpix, Lattice, lattice_of
from skyreconnet.network import on_numpy
from skyreconnet.network.storage import FillRecord, model_record, shipped_model

if TYPE_CHECKING:
    import keras


class NetworkFill:
    """Fills maps [1, size]. `model` is a Keras model, a path, or None for the shipped one."""

    def __init__(self, model: Any, grid: Lattice, seen: np.ndarray) -> None:
        _require_match(_grid_of(model), grid)
        only_mask = getattr(record_of(model), "only_mask", None)
        if only_mask is not None and (only_mask != seen[0]).any():
            warnings.warn(
                "The paper's network learns one mask, and this is another. Train it for this "
                "one, or use the fast network.",
                stacklevel=2,
            )
        self.predict = predictor(model, grid)
        self.mask = seen.reshape(1, *grid.shape).astype(np.float32)

    def __call__(self, maps: np.ndarray) -> np.ndarray:
        # One map at a time: there is then a single shape to compile, however many are asked for.
        sky = maps.reshape(self.mask.shape).astype(np.float32)
        filled = np.asarray(self.predict([sky, self.mask]), float)
        if not np.isfinite(filled).all():
            raise ValueError("The network gave non-finite values. Use the exact method.")
        return filled.reshape(maps.shape)


def record_of(model: Any) -> FillRecord | None:
    """That of a model, its path, or None for the shipped one. An unsaved model has none."""
    return model_record(model) if _is_path(model) else getattr(model, "record", None)


def predictor(model: Any, grid: Lattice | None = None) -> Callable[[list[np.ndarray]], Any]:
    """The model's `predict_on_batch`, on its own grid or on an image of another size."""
    own = _grid_of(model)
    if _is_path(model):
        return partial(on_numpy.predict, Path(model or shipped_model()).resolve(), grid or own)
    return (model if grid in (None, own) else _resized(model, grid)).predict_on_batch


def _grid_of(model: Any) -> Lattice:
    if _is_path(model):
        return model_record(model).grid
    if [getattr(x, "name", None) for x in getattr(model, "inputs", [])] != ["sky", "mask"]:
        raise ValueError("`model` takes a SkyReconNet from skyreconnet.load_model, or its path.")
    return lattice_of(tuple(model.input_shape[1][1:]))


def _is_path(model: Any) -> bool:
    return model is None or isinstance(model, str | os.PathLike)


def _require_match(trained_on: Lattice, grid: Lattice) -> None:
    if trained_on == grid or (isinstance(trained_on, Flat) and isinstance(grid, Flat)):
        return
    remedy = "train a model for it with train_skyreconnet"
    if (
        isinstance(trained_on, Healpix)
        and isinstance(grid, Healpix)
        and grid.size > trained_on.size
    ):
        remedy = f"bring the map to {trained_on} with `degrade=True`"
    raise ValueError(
        f"The model was trained at {trained_on}, and the map has {grid}. Use the exact method, "
        f"or {remedy}."
    )


@lru_cache(maxsize=4)
def _resized(model: "keras.Model", plane: Flat) -> "keras.Model":
    from skyreconnet.network.architectures import build

    return build("fast", plane, model.record.architecture, model.get_weights())
