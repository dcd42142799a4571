"""Writing a dataset on many cores, so that a killed job can go on where it stopped."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from resunet_cmb.common.io.datasets.header import DTYPE, Example, Header
from resunet_cmb.common.io.datasets.reading import file_format
from resunet_cmb.common.notices import log
from resunet_cmb.common.outputs import (
    PathLike,
    claim,
    naming_a_full_disk,
    require_space,
    write_json,
)
from resunet_cmb.common.workers import ordered_map, progress

_CHUNK_BYTES = 16 << 20


def write_dataset(
    path: PathLike,
    header: Header,
    make_example: Callable[[int], Example],
    *,
    workers: int | None = None,
    mpi: bool = False,
    overwrite: bool = False,
) -> None:
    """Write `make_example(i)`, which must be picklable, for each i below `header.count`.

    The work lies in the folder `path`.partial until it is whole. A second call continues it.
    """
    path = Path(path)
    layout = file_format(path)
    if not hasattr(layout, "create"):
        raise ValueError(f"Datasets are written as .h5 or .tfrecord, not as {path.suffix}.")
    folder = path.with_name(f"{path.name}.partial")
    data, state = folder / "data", folder / "progress.json"
    recipe = hashlib.sha256(header.to_json().encode()).hexdigest()
    with claim(path, overwrite=overwrite):
        done = _examples_done(state, recipe, overwrite) if data.exists() else 0
        needed = (header.count - done) * header.example_bytes
        require_space(path, needed, "Write it elsewhere, or lower `count`.")
        folder.mkdir(parents=True, exist_ok=True)
        if done:
            log.info("Continuing after %d of %d skies.", done, header.count)
        else:
            state.unlink(missing_ok=True)
            with naming_a_full_disk(data, path):
                layout.create(data, header)
        size = max(1, _CHUNK_BYTES // header.example_bytes)
        chunks = [range(i, min(i + size, header.count)) for i in range(done, header.count, size)]
        made = ordered_map(partial(make_examples, make_example), chunks, workers=workers, mpi=mpi)
        for chunk, examples in zip(chunks, progress(made, "Writing", len(chunks)), strict=True):
            with naming_a_full_disk(data, path), data.open("rb") as file:
                layout.write(data, header, chunk.start, examples)
                os.fsync(file.fileno())
            write_json(state, {"recipe": recipe, "done": chunk.stop})
        layout.finish(data)
        data.replace(path)
        shutil.rmtree(folder)


def make_examples(make_example: Callable[[int], Example], indices: Sequence[int]) -> Example:
    examples = [make_example(index) for index in indices]
    return {name: np.array([example[name] for example in examples], DTYPE) for name in examples[0]}


def _examples_done(path: Path, recipe: str, overwrite: bool) -> int:
    if not path.exists():
        return 0
    state = json.loads(path.read_text())
    if state["recipe"] != recipe and not overwrite:
        raise ValueError(
            f"{path.parent} holds an unfinished dataset with other settings. Continue it with "
            "the options that began it, or pass `overwrite=True` to start anew."
        )
    return state["done"] if state["recipe"] == recipe else 0
