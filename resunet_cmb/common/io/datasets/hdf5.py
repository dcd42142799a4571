"""HDF5: one contiguous array a field, and the header as JSON in an attribute."""

from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np

from resunet_cmb.common.io.datasets.header import DTYPE, Example, Header, Reader


def create(path: Path, header: Header) -> None:
    """Lay out the whole file now. Later writes then touch no metadata, so a kill breaks nothing."""
    with h5py.File(path, "w") as file:
        file.attrs["unfinished"] = True
        for name, shape in header.shapes.items():
            layout = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            layout.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            file.create_dataset(name, (header.count, *shape), DTYPE, dcpl=layout, fill_time="never")
        file.attrs["header"] = header.to_json()


def write(path: Path, header: Header, first: int, examples: Example) -> None:
    with h5py.File(path, "r+", locking=False) as file:
        for name, maps in examples.items():
            file[name][first : first + len(maps)] = maps


def finish(path: Path) -> None:
    with h5py.File(path, "r+", locking=False) as file:
        file.attrs.pop("unfinished", None)


def open_reader(path: Path) -> tuple[Header, Reader]:
    try:
        file = h5py.File(path, "r", locking=False)
    except OSError as error:
        raise ValueError(f"{path} is truncated, or is not an HDF5 file: {error}") from error
    if "unfinished" in file.attrs:
        raise ValueError(f"{path} is unfinished. Run the command that began it again.")
    ours = "header" in file.attrs and "format_version" in str(file.attrs["header"])
    header = Header.from_json(file.attrs["header"], path) if ours else _describe(file, path)
    held = {name.lower(): array for name, array in file.items()}
    for name, shape in header.shapes.items():
        if getattr(held.get(name), "shape", None) != (header.count, *shape):
            raise ValueError(f"{path} does not hold the {header.count} maps of {name} it lists.")

    def read(indices: Sequence[int]) -> Example:
        return {name: np.array([held[name][i] for i in indices], DTYPE) for name in header.shapes}

    return header, read


def _describe(file: h5py.File, path: Path) -> Header:
    """A user's own file: its numeric arrays of as many maps as the largest one has."""
    arrays = {
        name.lower(): array
        for name, array in file.items()
        if isinstance(array, h5py.Dataset) and array.ndim > 1 and array.dtype.kind in "fiub"
    }
    if not arrays:
        raise ValueError(f"{path} holds no arrays of maps, [count, ...], at its top level.")
    count = len(max(arrays.values(), key=lambda array: array.size))
    shapes = {name: array.shape[1:] for name, array in arrays.items() if len(array) == count}
    return Header("own", count, shapes, tapered=bool(file.attrs.get("tapered", False)))
