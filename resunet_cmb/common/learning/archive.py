"""`.keras` archives that carry a versioned record of what the model is for."""

import io
import json
import random
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from importlib import import_module
from itertools import count, takewhile
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from resunet_cmb.common.outputs import PathLike, atomic_write, require_file
from resunet_cmb.common.xla import keep_ffts_on_one_thread

if TYPE_CHECKING:
    import keras

RECORD_MEMBER = "cmb_model.json"


@dataclass(frozen=True, kw_only=True)
class Record(Mapping[str, Any]):
    """How a model was trained. Each system adds its own fields. As a mapping it is the JSON."""

    SYSTEM: ClassVar[str]
    VERSION: ClassVar[int] = 1

    preset: str
    seed: int
    training: dict[str, Any] = field(default_factory=dict)  # the run's settings, for the reader

    def encoded(self) -> dict[str, Any]:
        """The entries that are not stored as they are."""
        return {}

    @classmethod
    def decoded(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """Undo `encoded`."""
        return {}

    def stored(self) -> dict[str, Any]:
        own = {one.name: getattr(self, one.name) for one in fields(self)}
        return {"system": self.SYSTEM, "format_version": self.VERSION, **own, **self.encoded()}

    def __getitem__(self, key: str) -> Any:
        return self.stored()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored())

    def __len__(self) -> int:
        return len(self.stored())

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """Return the record of a model of this system and of this or an older format."""
        try:
            with zipfile.ZipFile(require_file(path)) as archive:
                damaged = archive.testzip()
                stored = json.loads(archive.read(RECORD_MEMBER))
        except (zipfile.BadZipFile, json.JSONDecodeError) as error:
            raise ValueError(f"{path} is not a .keras model, or is truncated.") from error
        except KeyError:
            raise ValueError(
                f"{path} does not record what it was trained for. Use the model.keras that a "
                "training command wrote: saving it again through Keras drops the record."
            ) from None
        if damaged:
            raise ValueError(f"{path} is damaged. Copy or train it again.")
        if stored["system"] != cls.SYSTEM:
            raise ValueError(f"{path} is a {stored['system']} model; {cls.SYSTEM} needs its own.")
        if stored["format_version"] > cls.VERSION:
            raise ValueError(
                f"{path} has format version {stored['format_version']}, and this release reads up "
                f"to {cls.VERSION}. Upgrade the package."
            )
        own = {one.name: stored[one.name] for one in fields(cls) if one.name in stored}
        return cls(**own | cls.decoded(stored))


def save_archive(model: "keras.Model", record: Record, path: PathLike) -> None:
    """Save `model` with `record` as one more member of the archive, which Keras ignores."""
    with atomic_write(path) as partial:
        model.save(partial)
        with zipfile.ZipFile(partial) as archive:  # which Keras leaves uncompressed
            members: dict[str, Any] = {name: archive.read(name) for name in archive.namelist()}
        members[RECORD_MEMBER] = json.dumps(record.stored(), default=lambda array: array.tolist())
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)


class SavedNetwork(NamedTuple):
    """What Keras wrote of a model, read without Keras."""

    config: dict[str, Any]
    weights: dict[str, np.ndarray]  # by their paths, such as "layers/conv2d/vars/0"

    @classmethod
    def read(cls, path: PathLike) -> Self:
        import h5py

        def keep(name: str, item: Any) -> None:
            if isinstance(item, h5py.Dataset):
                if item.external or item.is_virtual:
                    raise ValueError(f"{path} takes its weights from other files. It is not ours.")
                weights[name] = item[()]

        weights: dict[str, np.ndarray] = {}
        with zipfile.ZipFile(path) as archive:
            with h5py.File(io.BytesIO(archive.read("model.weights.h5"))) as stored:
                stored.visititems(keep)
            return cls(json.loads(archive.read("config.json"))["config"], weights)

    def of_layer(self, path: str) -> list[np.ndarray]:
        """A layer's own weights, in the order in which it added them."""
        names = (f"{path}/vars/{place}" for place in count())
        return [self.weights[name] for name in takewhile(self.weights.__contains__, names)]


@contextmanager
def _sparing_random_state() -> Iterator[None]:
    """Keras draws seeds from the global generator as it loads, and as it builds layers."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)


def load_archive(path: PathLike, record: Record, layers: str) -> "keras.Model":
    """Load the model in Keras's safe mode. `layers` is the module that registers our layers.

    Its `record` attribute is all that we add. Keras finds our layers by their registered names,
    not by their modules, so they may move but must keep those names.
    """
    keep_ffts_on_one_thread()
    with _sparing_random_state():
        import keras

        import_module(layers)
        model = keras.saving.load_model(path, compile=False, safe_mode=True)
    model.record = record
    return model
