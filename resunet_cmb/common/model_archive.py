"""`.keras` archives that carry a versioned record of what the model is for."""

import json
import zipfile
from typing import TYPE_CHECKING, Any

from resunet_cmb.common.outputs import PathLike, atomic_write, require_file

if TYPE_CHECKING:
    import keras

RECORD_MEMBER = "cmb_model.json"


def save_archive(
    model: "keras.Model", path: PathLike, *, system: str, version: int, record: dict[str, Any]
) -> None:
    """Save `model` with `record` as one more member of the archive, which Keras ignores."""
    content = {"system": system, "format_version": version, **record}
    with atomic_write(path) as partial:
        model.save(partial)
        with zipfile.ZipFile(partial, "a", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(RECORD_MEMBER, json.dumps(content, default=lambda a: a.tolist()))


def read_record(path: PathLike, *, system: str, version: int) -> dict[str, Any]:
    """Return the record of a model of `system`, of format `version` or older, without Keras."""
    try:
        with zipfile.ZipFile(require_file(path)) as archive:
            damaged = archive.testzip()
            record = json.loads(archive.read(RECORD_MEMBER))
    except (zipfile.BadZipFile, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is not a .keras model, or is truncated.") from error
    except KeyError:
        raise ValueError(
            f"{path} does not record what it was trained for. Use the model.keras that a "
            "training command wrote: saving it again through Keras drops the record."
        ) from None
    if damaged:
        raise ValueError(f"{path} is damaged. Copy or train it again.")
    if record["system"] != system:
        raise ValueError(f"{path} is a {record['system']} model, and {system} needs its own.")
    if record["format_version"] > version:
        raise ValueError(
            f"{path} has format version {record['format_version']}, and this release reads up "
            f"to {version}. Upgrade the package."
        )
    return record


def load_archive(path: PathLike) -> "keras.Model":
    """Load the model in Keras's safe mode. Import the module of its custom layers first."""
    import keras

    return keras.saving.load_model(path, compile=False, safe_mode=True)
