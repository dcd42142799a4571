"""A user's own maps to train on, from FITS and npy files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from resunet_cmb.common.geometry import Healpix, Lattice
from resunet_cmb.common.io.fits import FITS_SUFFIXES
from resunet_cmb.common.io.layers import Kind
from resunet_cmb.common.io.maps import open_source
from resunet_cmb.common.notices import note
from resunet_cmb.common.skymap import is_gap

PATCH_SIDE = 128  # larger training images are cut up
_GAUSSIAN_KURTOSIS = 1.0  # the CMB's excess stays below this even at Nside 8; dust has over 10


def read_examples(paths: Sequence[Path]) -> list[np.ndarray]:
    """Read whole maps, from files and folders. Patches with gaps are left out."""
    files = []
    for path in paths:
        inside = sorted(path.iterdir()) if path.is_dir() else []
        files += [f for f in inside if f.name.lower().endswith((*FITS_SUFFIXES, ".npy"))] or [path]
    examples = [example for file in files for example in _examples_in(file)]
    if len(shapes := {example.shape for example in examples}) > 1:
        raise ValueError(f"The training maps differ in shape: {sorted(shapes)[:4]}.")
    whole = [x for x in examples if not is_gap(x).any() and np.ptp(x) > 0]
    if len(whole) < len(examples):
        note(f"Left out {len(examples) - len(whole)} training maps that have gaps or are blank.")
    return whole


def looks_gaussian(grid: Lattice, values: np.ndarray) -> bool:
    """Whether the steps between neighbouring pixels have a Gaussian's kurtosis, <d⁴>/<d²>² = 3."""
    steps = (values - values[grid.neighbours(np.arange(grid.size))[:, 0]]).astype(float)
    steps /= np.sqrt(np.mean(steps**2)) or 1
    return bool(abs(np.mean(steps**4) - 3) < _GAUSSIAN_KURTOSIS)


def _examples_in(path: Path) -> list[np.ndarray]:
    """Every temperature map of a file, or else every map that has no other name."""
    with open_source(path, str(path)) as source:
        layers = [layer for layer in source.of_kind(Kind.MAP) if layer.stokes == "I"]
        layers = layers or source.of_kind(Kind.UNKNOWN) or source.layers[:1]
        if len(layers) < len(source.layers):
            source.tell(layers)
        maps = [(layer.geometry, np.array(layer.read(), float)) for layer in layers]
    examples = []
    for geometry, values in maps:
        if isinstance(geometry, Healpix):
            if geometry.listed is not None:
                raise ValueError(f"{path} holds a part of the sky. Train on whole maps.")
            examples.append(values)
            continue
        image, (height, width) = values.reshape(geometry.shape), geometry.shape
        rows, columns = min(height, PATCH_SIDE), min(width, PATCH_SIDE)
        examples += [
            image[y : y + rows, x : x + columns]
            for y in range(0, height - rows + 1, rows)
            for x in range(0, width - columns + 1, columns)
        ]
    return examples
