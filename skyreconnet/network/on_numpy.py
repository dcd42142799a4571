"""A saved network as a function of arrays, which needs no Keras."""

from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from resunet_cmb.common.geometry import Lattice
from resunet_cmb.common.learning.archive import SavedNetwork
from resunet_cmb.common.learning.saved_graph import Makers, SavedGraph, SavedLayer
from skyreconnet.network import surround
from skyreconnet.network.filter_steps import Descent


def predict(path: Path, grid: Lattice, inputs: list[np.ndarray]) -> np.ndarray:
    """No weight depends on the grid, so an image's network takes images of any size."""
    return _graph(path, path.stat().st_mtime_ns, grid)(inputs)


@lru_cache(maxsize=4)
def _graph(path: Path, modified: int, grid: Lattice) -> SavedGraph:
    def filter_steps(layer: SavedLayer) -> Callable[..., Any]:
        weights = [
            layer.part("hidden", "Dense", stage) + layer.part("settings", "Dense", stage)
            for stage in range(layer.config["stages"])
        ]
        return partial(Descent(grid, layer.config["steps"], np.asarray), weights)

    own: Makers = {
        "FilterSteps": filter_steps,
        "FromTiles": lambda layer: partial(surround.from_tiles, grid, layer.config["halo"]),
        "KeepSeen": lambda _: surround.keep_seen,
        "PyramidFill": lambda _: surround.pyramid_fill,
        "Restore": lambda _: partial(surround.restore, grid),
        "SplitStrips": lambda _: surround.split_strips,
        "Standardise": lambda _: partial(surround.standardise, grid),
        "ToTiles": lambda layer: partial(surround.to_tiles, grid, layer.config["halo"]),
    }
    return SavedGraph(SavedNetwork.read(path), own)
