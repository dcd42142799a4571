"""Writing results without losing or half-writing anything."""

import csv
import json
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

PathLike = str | os.PathLike[str]
CHECKPOINT = "checkpoint.npz"  # in a training run's folder


def require_file(path: PathLike) -> Path:
    """Return `path` if it names a file."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}. Check the path.")
    return Path(path)


def require_free(*paths: PathLike, overwrite: bool) -> None:
    """Check, before the work starts, that each output can be written and replaces nothing."""
    targets = [Path(path).resolve() for path in paths]
    for path, target in zip(paths, targets, strict=True):
        if targets.count(target) > 1:
            raise ValueError(f"Two outputs would be written to {path}. Give them different names.")
        if target.is_dir():
            raise ValueError(f"{path} is a folder. Give the name of a file to write.")
        if target.exists() and not overwrite:
            raise ValueError(f"{path} exists. Choose another name, or pass --overwrite.")
        folder = next(parent for parent in target.parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise ValueError(f"Cannot write {path}: {folder} is not a writable folder.")


def require_inputs_kept(inputs: Iterable[object], outputs: Iterable[Path]) -> None:
    """Even --overwrite does not replace an input. Those that are not paths are ignored."""
    kept = {path.resolve() for path in inputs if isinstance(path, Path)}
    for path in outputs:
        if path.resolve() in kept:
            raise ValueError(f"{path} is one of the inputs. Give the output another name.")


def run_folder(out: PathLike | None, command: str) -> Path:
    """Return `out`, or a new name under data/runs. The first write creates the folder."""
    if out is not None:
        return Path(out)
    stamp = datetime.now().strftime("%Y%m%d-%H%M%S")
    return Path("data", "runs", f"{command}-{stamp}-{secrets.token_hex(2)}")


@contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yield a hidden name with the same suffix, which becomes `path` if the block succeeds."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{secrets.token_hex(4)}-{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: PathLike, content: Any) -> None:
    """Write JSON, with NumPy arrays as lists."""
    with atomic_write(path) as partial:
        partial.write_text(json.dumps(content, indent=1, default=lambda array: array.tolist()))


def write_csv(path: PathLike, rows: Iterable[Mapping[str, Any]]) -> None:
    """Write one line a row, under a header of every key in order of appearance."""
    rows = list(rows)
    columns = list(dict.fromkeys(key for row in rows for key in row))
    with atomic_write(path) as partial, partial.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
