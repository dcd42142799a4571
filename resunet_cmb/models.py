"""Loading a saved model, and choosing a shipped one."""

import os
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from resunet_cmb.common.geometry import PAPER_PIXEL
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.learning.archive import SavedNetwork, load_archive
from resunet_cmb.common.learning.devices import has_gpu
from resunet_cmb.common.learning.recipe import QUICK
from resunet_cmb.common.outputs import PathLike, require_file
from resunet_cmb.common.resolution import PAPER_ONLY
from resunet_cmb.common.theory import Spectra
from resunet_cmb.estimators.guided.estimator import GuidedEstimator
from resunet_cmb.estimators.guided.weights import Corrections, Layout
from resunet_cmb.estimators.interface import Estimator
from resunet_cmb.estimators.record import ModelRecord

if TYPE_CHECKING:
    import keras

SHIPPED = Path(__file__).resolve().with_name("trained")
_COVERED = {
    "guided": "they are for no noise and no beam, and 0.2 to 100 µK-arcmin with beams up to 40′",
    "paper": "the paper's are for no noise and no beam, and for 1 µK-arcmin with a 1.4′ beam",
}


@dataclass(frozen=True, eq=False)
class Trained:
    """A model with its record. Keras loads only when the network is first needed."""

    record: ModelRecord
    source: "Path | keras.Model"

    @property
    def description(self) -> str:
        kind, training = self.record.architecture.title, self.record.training
        if training.get("recipe") == QUICK:
            kind += f" at width {training['width']}, quick recipe"
        if not isinstance(self.source, Path):
            return kind
        return f"{kind} ({'shipped' if self.source.parent == SHIPPED else self.source.name})"

    def assuming(self, spectra: Spectra) -> "Trained":
        """The same weights. A guided model's filters then follow these spectra."""
        return replace(self, record=replace(self.record, spectra=spectra))

    @cached_property
    def model(self) -> "keras.Model":
        return load_model(self.source) if isinstance(self.source, Path) else self.source

    @cached_property
    def estimator(self) -> Estimator:
        """Keras loads only for the paper's network, or a guided one with a head."""
        spectra, is_guided = self.record.spectra, self.record.preset == "guided"
        reopen = None
        if isinstance(self.source, Path):
            reopen = partial(_reopened, self.source, spectra)
            if is_guided and not (layout := self.saved[0]).width:
                return GuidedEstimator(spectra=spectra, layout=layout, corrections=self.saved[1])
        if is_guided:
            return replace(self.model.estimator(spectra), reopen=reopen)
        from resunet_cmb.estimators.paper import PaperEstimator

        return PaperEstimator(spectra=spectra, network=self.model, reopen=reopen)

    @cached_property
    def saved(self) -> tuple[Layout, Corrections]:
        """What a guided model's file holds of its stages."""
        saved, home = SavedNetwork.read(self.source), "layers/guided_network"
        corrections = Corrections(*saved.of_layer(f"{home}/layers/stages"), *saved.of_layer(home))
        return Layout(**saved.config["settings"]), corrections

    def on_gpu(self) -> "Trained":
        """The same, loaded by Keras, which then runs it on the GPU."""
        if not has_gpu():
            raise ValueError(
                "`gpu` needs a GPU, and Keras sees none. Install the package's cuda extra."
            )
        return replace(self, source=self.model)


@lru_cache(maxsize=2)
def _reopened(path: Path, spectra: Spectra) -> Estimator:
    return open_model(path).assuming(spectra).estimator


def load_model(path: PathLike) -> "keras.Model":
    """Return a saved model. Its `record` says what it was trained for.

    `model.predict(qu)` takes untapered Q, U in µK, [batch, y, x, 2], and returns α, κ, τ and E.
    """
    return load_archive(path, ModelRecord.read(path), "resunet_cmb.estimators.guided.model")


def shipped_model(noise: float, beam: float | None = None, *, preset: str = "guided") -> Path:
    """Return the path of the shipped model for Δ_T in µK-arcmin and a FWHM in arcmin.

    `preset="paper"` gives the paper's architecture, narrower and trained by our quick recipe.
    """
    return Path(str(_shipped(Experiment.of(noise, beam), preset).source))


def _shipped(experiment: Experiment, preset: str = "guided", pixel: float = PAPER_PIXEL) -> Trained:
    for trained in all_shipped(preset):
        if trained.record.covers(experiment) and pixel <= trained.record.pixel_range[1]:
            return trained
    raise ValueError(
        f"No shipped model covers {experiment}: {_COVERED[preset]}. Train one with python -m "
        "pipelines.train_resunet."
    )


def shipped_pixels(experiment: Experiment) -> tuple[float, float]:
    """The range of working pixels on which a shipped model takes this experiment."""
    records = (one.record for one in all_shipped("guided") if one.record.covers(experiment))
    return max((record.pixel_range for record in records), default=PAPER_ONLY)


def choose_model(
    model: "PathLike | keras.Model | None", experiment: Experiment, pixel: float = PAPER_PIXEL
) -> Trained:
    """Return the user's model, or else a shipped one, if it is for this experiment."""
    trained = _shipped(experiment, pixel=pixel) if model is None else open_model(model)
    trained.record.require_covers(experiment)
    return trained


def open_model(model: "PathLike | keras.Model") -> Trained:
    if isinstance(model, str | os.PathLike):
        path = require_file(model).resolve()
        return _open_file(path, path.stat().st_mtime_ns)
    if not isinstance(getattr(model, "record", None), ModelRecord):
        raise ValueError(
            "`model` must be the path of a trained model, or what resunet_cmb.load_model returned."
        )
    return Trained(model.record, model)


@lru_cache(maxsize=8)
def _open_file(path: Path, changed: int) -> Trained:
    return Trained(ModelRecord.read(path), path)


@cache
def all_shipped(preset: str) -> list[Trained]:
    """Those for narrow beams first, and among each kind the noisiest, which has fewer stages."""
    if preset not in _COVERED:
        raise ValueError(f'`preset` must be "guided" or "paper", not {preset!r}.')
    models = [
        one for one in map(open_model, SHIPPED.glob("*.keras")) if one.record.preset == preset
    ]
    return sorted(models, key=lambda one: (one.record.pixel_range, -one.record.noise_range[0]))
