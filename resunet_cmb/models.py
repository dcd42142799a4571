"""Saved models: what each records about itself, loading one, and choosing a shipped one."""

import copy
import os
from dataclasses import asdict, dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from resunet_cmb.common.experiment import Curve, Experiment
from resunet_cmb.common.flat_simulation import FIELDS
from resunet_cmb.common.flat_sky import Grid
from resunet_cmb.common.model_archive import load_archive, read_record, save_archive
from resunet_cmb.common.outputs import PathLike, require_file
from resunet_cmb.common.spectra import Spectra
from resunet_cmb.common.workers import ordered_map
from resunet_cmb.patches import Estimator, Gains, Patch
from resunet_cmb.plausibility import require_plausible

if TYPE_CHECKING:
    import keras

SYSTEM = "ResUNet-CMB"
FORMAT_VERSION = 1
SHIPPED = Path(__file__).resolve().with_name("trained")
_NOISE_TOLERANCE = 1.1
_BEAM_TOLERANCE = 0.15  # arcmin


@dataclass(frozen=True)
class ModelRecord:
    """What a model was trained for. It is kept in the `.keras` archive."""

    preset: str  # "guided" or "paper"
    experiment: Experiment
    noise_range: tuple[float, float]  # µK-arcmin
    beam_range: tuple[float, float]  # arcmin
    grid: Grid
    periodic: bool  # whether the skies of `gains` were
    spectra: Spectra
    seed: int
    training: dict[str, Any] = field(default_factory=dict)  # the options, for the reader
    gains: Gains = field(default_factory=dict)  # A_ℓ on `patch`
    b_transfer: Curve | None = None

    @property
    def patch(self) -> Patch:
        return Patch(self.experiment, self.grid, self.periodic)

    def has_gains_for(self, patch: Patch) -> bool:
        """The paper's network tapers its input, so it cannot tell whether a patch wraps."""
        return self.preset == "paper" or patch == self.patch

    def covers(self, experiment: Experiment) -> bool:
        (quietest, loudest), (narrowest, widest) = self.noise_range, self.beam_range
        return (
            quietest / _NOISE_TOLERANCE <= experiment.noise <= loudest * _NOISE_TOLERANCE
            and narrowest - _BEAM_TOLERANCE <= experiment.beam <= widest + _BEAM_TOLERANCE
        )

    def require_covers(self, experiment: Experiment) -> None:
        if not self.covers(experiment):
            ranges = self.noise_range, self.beam_range
            noise, beam = (" to ".join(f"{x:g}" for x in dict.fromkeys(r)) for r in ranges)
            raise ValueError(
                f"This model is for {noise} µK-arcmin with a {beam}′ beam, not for {experiment}. "
                "Leave out the model to use a shipped one, or train one for this experiment."
            )

    def as_dict(self) -> dict[str, Any]:
        return vars(self) | {
            "experiment": {"noise": self.experiment.noise, "beam": self.experiment.beam},
            "grid": asdict(self.grid),
            "spectra": self.spectra.as_dict(),
            "gains": {name: asdict(curve) for name, curve in self.gains.items()},
            "b_transfer": self.b_transfer and asdict(self.b_transfer),
        }

    @classmethod
    def read(cls, path: PathLike) -> "ModelRecord":
        stored = read_record(path, system=SYSTEM, version=FORMAT_VERSION)
        return cls(
            preset=stored["preset"],
            experiment=Experiment(**stored["experiment"]),
            noise_range=tuple(stored["noise_range"]),
            beam_range=tuple(stored["beam_range"]),
            grid=Grid(tuple(stored["grid"]["shape"]), stored["grid"]["pixel"]),
            periodic=stored["periodic"],
            spectra=Spectra.from_dict(stored["spectra"]),
            seed=stored["seed"],
            training=stored["training"],
            gains={name: Curve.of(**curve) for name, curve in stored["gains"].items()},
            b_transfer=stored["b_transfer"] and Curve.of(**stored["b_transfer"]),
        )


class Trained:
    """A model with its record. Keras loads only when the network is first needed."""

    def __init__(self, record: ModelRecord, source: "Path | keras.Model") -> None:
        self.record, self._source = record, source

    @property
    def description(self) -> str:
        kind = "the paper's network" if self.record.preset == "paper" else "guided network"
        if not isinstance(self._source, Path):
            return kind
        return f"{kind} ({'shipped' if self._source.parent == SHIPPED else self._source.name})"

    @cached_property
    def model(self) -> "keras.Model":
        import resunet_cmb.networks.guided  # noqa: F401  (it registers the custom layers)

        return load_archive(self._source) if isinstance(self._source, Path) else self._source

    @cached_property
    def estimator(self) -> Estimator:
        from resunet_cmb.networks.estimators import GuidedEstimator, PaperEstimator

        if self.record.preset == "paper":
            return PaperEstimator(self.model, self.record.spectra)
        return GuidedEstimator(self.model.network, self.record.spectra)

    def with_record(self, record: ModelRecord) -> "Trained":
        """The same guided network, already compiled, with filters for the spectra of `record`."""
        other = Trained(record, self._source)
        other.estimator = copy.copy(self.estimator)
        other.estimator.spectra = record.spectra  # type: ignore[misc]
        return other

    def predict(self, qu: np.ndarray) -> dict[str, np.ndarray]:
        """Estimate the fields of whole cut patches of the model's own experiment."""
        patch = Patch(self.record.experiment, self.record.grid)
        if qu.shape[1:] != (*patch.grid.shape, 2) or not len(qu) or not np.isfinite(qu).all():
            raise ValueError(
                f"predict takes finite Q, U of shape (batch, 128, 128, 2), and got {qu.shape}. "
                "resunet_cmb.reconstruct takes other shapes, and gaps."
            )
        require_plausible(qu[0], patch, self.record.spectra)
        estimator = self.estimator
        found = list(ordered_map(lambda one: estimator(one, patch).on_patch(), [*qu], threads=True))
        return {name: np.array([maps[name] for maps in found]) for name in FIELDS}

    def save(self, path: PathLike) -> None:
        record = self.record.as_dict()
        save_archive(self.model, path, system=SYSTEM, version=FORMAT_VERSION, record=record)


def load_model(path: PathLike) -> "keras.Model":
    """Return a saved model. Its `record` says what it was trained for.

    `model.predict(qu)` takes untapered Q, U in µK, [batch, y, x, 2], and returns α, κ, τ and E.
    """
    trained = Trained(ModelRecord.read(path), Path(path))
    # Keras would otherwise track these, and count the model among its own layers.
    vars(trained.model).update(record=trained.record, trained=lambda: trained)
    return trained.model


def shipped_model(noise: float, beam: float | None = None) -> Path:
    """Return the path of the shipped model for an experiment."""
    experiment = Experiment.of(noise, beam)
    for path, record in _shipped_records():
        if record.covers(experiment):
            return path
    raise ValueError(
        f"No shipped model covers {experiment}: they are for no noise and no beam, and for 0.2 to "
        "30 µK-arcmin with beams up to 5′. Train one with python -m pipelines.train_resunet."
    )


def choose_model(model: "PathLike | keras.Model | None", experiment: Experiment) -> Trained:
    """Return the user's model, or else a shipped one, if it is for this experiment."""
    trained = open_model(
        shipped_model(experiment.noise, experiment.beam) if model is None else model
    )
    trained.record.require_covers(experiment)
    return trained


def open_model(model: "PathLike | keras.Model") -> Trained:
    if isinstance(model, str | os.PathLike):
        path = require_file(model).resolve()
        return _open_file(path, path.stat().st_mtime_ns)
    if not hasattr(model, "trained"):
        raise ValueError(
            "model must be the path of a trained model, or what resunet_cmb.load_model returned."
        )
    return model.trained()


@lru_cache(maxsize=8)
def _open_file(path: Path, changed: int) -> Trained:
    return Trained(ModelRecord.read(path), path)


@lru_cache(maxsize=1)
def _shipped_records() -> list[tuple[Path, ModelRecord]]:
    """The noisiest first: where two cover an experiment, that one has fewer stages."""
    records = [(path, open_model(path).record) for path in SHIPPED.glob("*.keras")]
    return sorted(records, key=lambda entry: entry[1].noise_range, reverse=True)
