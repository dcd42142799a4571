"""Opening a dataset of any format, and streaming batches from it."""

import threading
from collections.abc import Iterator, Sequence
from functools import partial
from importlib import import_module
from itertools import count, islice
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from resunet_cmb.common.io.datasets.header import SPLITS, Example, Header, Reader
from resunet_cmb.common.outputs import PathLike, require_file

FORMATS = {
    ".h5": "hdf5",
    ".hdf5": "hdf5",
    ".tfrecord": "tfrecord",
    ".tfrecords": "tfrecord",
    ".npz": "authors_npz",
}
_PREFETCHED = 2


def file_format(path: Path) -> ModuleType:
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"A dataset's name must end in .h5 or .tfrecord, and {path} does not.")
    return import_module(f"{__package__}.{FORMATS[path.suffix.lower()]}")


def open_dataset(path: PathLike) -> "Dataset":
    """Open one of our files, a user's own HDF5 arrays, or an .npz of the ResUNet-CMB authors."""
    path = require_file(path)
    return Dataset(path, *file_format(path).open_reader(path))


class Dataset:
    """Every format is read at random, so all give the same batches and shuffle completely."""

    def __init__(self, path: Path, header: Header, reader: Reader) -> None:
        self.path, self.header = path, header
        self._reader, self._lock = reader, threading.Lock()

    def read(self, indices: Sequence[int]) -> Example:
        """Return each field of the examples with these numbers, along a leading axis."""
        with self._lock:
            return self._reader(indices)

    def split(self, name: str) -> range:
        if self.header.count < len(SPLITS):
            raise ValueError(f"{self.path} needs at least 3 examples, to train, validate and test.")
        return self.header.split(name)

    def arrays(
        self, split: str, batch_size: int, *, seed: int | None = None, first_step: int = 0
    ) -> Iterator[Example]:
        """Yield a split's batches, from number `first_step` on.

        Without a seed this goes once through the split, in order. With one it is endless, and
        shuffles each pass anew.
        """
        return map(self.read, self.numbers(split, batch_size, seed=seed, first_step=first_step))

    def numbers(
        self, split: str, batch_size: int, *, seed: int | None = None, first_step: int = 0
    ) -> Iterator[list[int]]:
        """Yield the numbers of the examples in each of those batches."""
        order = _order(self.split(split), seed, first_step * batch_size)
        while indices := list(islice(order, batch_size)):
            yield indices

    def stream(self, batch_size: int, *, seed: int, first_step: int) -> Iterator[Example]:
        """The endless training batches, through `tf.data` where TensorFlow is what trains."""
        import keras

        if keras.backend.backend() != "tensorflow":
            return self.arrays("train", batch_size, seed=seed, first_step=first_step)
        batches = self.batches("train", batch_size, seed=seed, first_step=first_step)
        return iter(batches.as_numpy_iterator())

    def batches(
        self, split: str, batch_size: int, *, seed: int | None = None, first_step: int = 0
    ) -> Any:
        """Return the batches of `arrays` as a prefetching `tf.data.Dataset`."""
        import tensorflow as tf

        rows = self.split(split)
        generate = partial(self.arrays, split, batch_size, seed=seed, first_step=first_step)
        signature = {name: tf.TensorSpec((None, *s)) for name, s in self.header.shapes.items()}
        batches = tf.data.Dataset.from_generator(generate, output_signature=signature)
        if seed is None:
            length = -(-len(rows) // batch_size) - first_step
            batches = batches.apply(tf.data.experimental.assert_cardinality(length))
        return batches.prefetch(_PREFETCHED)


def _order(rows: range, seed: int | None, skipped: int) -> Iterator[int]:
    if seed is None:
        yield from rows[skipped:]
        return
    passes, skipped = divmod(skipped, len(rows))
    for turn in count(passes):
        yield from np.random.default_rng([seed, turn]).permutation(rows)[skipped:].tolist()
        skipped = 0
