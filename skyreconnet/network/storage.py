"""What a saved network records about itself, and loading one."""

import base64
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from resunet_cmb.common.geometry import Healpix, Lattice, lattice_of
from resunet_cmb.common.learning.archive import Record, load_archive
from resunet_cmb.common.outputs import PathLike
from skyreconnet.network.designs import DESIGNS, FOREGROUND

if TYPE_CHECKING:
    import keras

_TRAINED = Path(__file__).parents[1] / "trained"
_SHIPPED = {"fast": "fast_nside64", "paper": "paper_nside64_{mask}", FOREGROUND: "foreground"}
SHIPPED_MASKS = ("circles", "galactic")  # each has a copy of the paper's network


@dataclass(frozen=True, kw_only=True)
class FillRecord(Record):
    """What a network was trained for. Its `preset` is "foreground" or a key of `DESIGNS`."""

    SYSTEM = "skyreconnet"

    grid: Lattice
    architecture: dict[str, int]
    training_skies: str
    training_masks: str
    only_mask: np.ndarray | None  # the one mask that it learnt, if it learnt no others
    batch_size: int
    steps: int
    steps_per_epoch: int | None = None

    def stored(self) -> dict[str, Any]:
        return {key: value for key, value in super().stored().items() if key != "grid"}

    def encoded(self) -> dict[str, Any]:
        packed = None
        if self.only_mask is not None:
            packed = base64.b64encode(zlib.compress(np.packbits(self.only_mask).tobytes())).decode()
        nside = self.grid.nside if isinstance(self.grid, Healpix) else None
        return {"map_shape": list(self.grid.shape), "nside": nside, "only_mask": packed}

    @classmethod
    def decoded(cls, stored: dict[str, Any]) -> dict[str, Any]:
        grid, only_mask = lattice_of(tuple(stored["map_shape"])), None
        if stored["only_mask"]:
            bits = np.frombuffer(zlib.decompress(base64.b64decode(stored["only_mask"])), np.uint8)
            only_mask = np.unpackbits(bits, count=grid.size).astype(bool)
        return {"grid": grid, "only_mask": only_mask}


def shipped_model(*, preset: str = "fast", mask: str = "circles") -> Path:
    """Return the path of a shipped network: "fast", "foreground" or "paper".

    The last is the paper's architecture, narrower and trained by our quick recipe. It serves only
    Nside 64 and the `mask` that it learnt, "circles" or "galactic": see its `record.only_mask`.
    """
    for name, given, known in (("preset", preset, _SHIPPED), ("mask", mask, SHIPPED_MASKS)):
        if given not in known:
            raise ValueError(f"`{name}` must be one of {', '.join(known)}, not {given!r}.")
    return _TRAINED / f"{_SHIPPED[preset].format(mask=mask)}.keras"


def model_record(path: PathLike | None) -> FillRecord:
    """Return the record of a saved model, or of the shipped one, without loading Keras."""
    return FillRecord.read(path or shipped_model())


def load_model(path: PathLike | None = None) -> "keras.Model":
    """Load a model that `train_skyreconnet` wrote, or the shipped one.

    `model.predict([skies, masks])` fills maps, and `model.record` says how it was trained.
    """
    record = model_record(path)
    model = load_archive(path or shipped_model(), record, "skyreconnet.network.architectures")
    model.jit_compile = record.preset in DESIGNS and DESIGNS[record.preset].has_physics
    return model
