"""Writing results without losing or half-writing anything."""

import csv
import errno
import fcntl
import glob
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from itertools import takewhile
from pathlib import Path
from typing import Any

PathLike = str | os.PathLike[str]
_TOKEN_BYTES = 4
_PROBE_BYTES = 2**20
_NO_ROOM = {
    errno.ENOSPC: "The disk is full",
    errno.EDQUOT: "Your share of the disk is full",
    errno.EFBIG: "The disk is full, or allows no file this large",
}


def require_file(path: PathLike) -> Path:
    """Return `path` if it names a file."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}. Check the path.")
    return Path(path)


def require_new(path: PathLike, *, overwrite: bool) -> None:
    if Path(path).exists() and not overwrite:
        raise ValueError(f"{path} exists. Choose another name, or pass `overwrite=True`.")


@contextmanager
def claim(*paths: PathLike, overwrite: bool, inputs: Iterable[object] = ()) -> Iterator[None]:
    """Reserve the outputs for the length of a job, before it starts.

    Each must be writable, must replace nothing unasked, and must not be another job's. What a
    killed job left of them is removed. Even `overwrite` does not replace one of the `inputs`,
    of which those that are not paths are ignored.
    """
    targets = [Path(path).resolve() for path in paths]
    kept = {path.resolve() for path in inputs if isinstance(path, Path)}
    with ExitStack() as stack:
        for path, target in zip(paths, targets, strict=True):
            if targets.count(target) > 1:
                raise ValueError(f"Two outputs would be written to {path}. Name them differently.")
            if target in kept:
                raise ValueError(f"{path} would replace one of the inputs. Give it another name.")
            if target.is_dir():
                raise ValueError(f"{path} is a folder. Give the name of a file to write.")
            folder = _nearest_folder(target)
            if not folder.is_dir() or not os.access(folder, os.W_OK):
                raise ValueError(f"Cannot write {path}: {folder} is not a writable folder.")
            stack.enter_context(_locked(Path(path)))
            require_new(path, overwrite=overwrite)
            token = "[0-9a-f]" * (2 * _TOKEN_BYTES)
            for stale in Path(path).parent.glob(f".partial-{token}-{glob.escape(Path(path).name)}"):
                stale.unlink(missing_ok=True)
        yield


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The system frees the lock even of a killed job. Folders that stay empty are removed."""
    made = list(takewhile(lambda folder: not folder.exists(), path.absolute().parents))
    lock = path.with_name(f".lock-{path.name}")
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        with lock.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(
                    f"Another job is writing {path}. Wait for it, or choose another name."
                ) from None
            except OSError:
                pass  # some cluster file systems have no locks
            if not os.fstat(file.fileno()).st_nlink:
                continue  # its last holder removed it just before we locked it
            try:
                yield
            finally:
                lock.unlink(missing_ok=True)
                with suppress(OSError):
                    for folder in made:
                        folder.rmdir()
            return


def require_space(path: PathLike, needed: float, remedy: str) -> None:
    """Refuse to start on a file of `needed` bytes that the disk cannot hold."""
    folder = _nearest_folder(Path(path).resolve())
    free = shutil.disk_usage(folder).free
    if 1.01 * needed > free:
        raise ValueError(
            f"The disk is full, or would be: {path} needs {needed / 1e9:.3g} GB, and {folder} has "
            f"{free / 1e9:.3g} GB free. {remedy}"
        )


def _nearest_folder(path: Path) -> Path:
    return next(parent for parent in path.parents if parent.exists())


def run_folder(out: PathLike | None, command: str) -> Path:
    """Return `out`, or a new name under data/runs. The first write creates the folder."""
    if out is not None:
        return Path(out)
    stamp = datetime.now().strftime("%Y%m%d-%H%M%S")
    return Path("data", "runs", f"{command}-{stamp}-{os.urandom(2).hex()}")


@contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yield a hidden name with the same suffix, which becomes `path` if the block succeeds."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{os.urandom(_TOKEN_BYTES).hex()}-{path.name}")
    try:
        with naming_a_full_disk(partial, path):
            yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def naming_a_full_disk(scratch: Path, output: PathLike) -> Iterator[None]:
    """NumPy, HDF5 and TensorFlow each hide why a write failed. So try one more, to `scratch`."""
    try:
        yield
    except Exception as error:
        code = getattr(error, "errno", None)
        if code not in _NO_ROOM:
            code = _error_on_growing(scratch)
        if code in _NO_ROOM:
            message = f"{_NO_ROOM[code]}, so {output} was not written. Make room for it."
            raise OSError(code, message) from error
        raise


def _error_on_growing(path: Path) -> int | None:
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.write(bytes(_PROBE_BYTES))
    except OSError as error:
        return error.errno
    finally:
        with suppress(OSError):
            os.truncate(path, size)
    return None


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
