"""The guided network as an estimator, and as the Keras model that users save and load."""

from functools import lru_cache
from typing import Any

import keras
import numpy as np
from keras import ops

from resunet_cmb.common.flat_skies import FIELDS
from resunet_cmb.common.geometry import Flat
from resunet_cmb.common.instrument import Curve, Experiment
from resunet_cmb.common.theory import Spectra
from resunet_cmb.estimators.compiled import compiled
from resunet_cmb.estimators.guided.canvas import Canvas
from resunet_cmb.estimators.guided.fourier_ops import Tensor
from resunet_cmb.estimators.guided.guide import Guide, long_mode_share, prior_table, table_ell
from resunet_cmb.estimators.guided.network import GuidedNetwork
from resunet_cmb.estimators.interface import Accuracy, Estimate, Gains, Patch
from resunet_cmb.estimators.networks import NetworkEstimator
from resunet_cmb.estimators.plausibility import require_plausible
from resunet_cmb.estimators.record import ModelRecord

_LEAST_RECOVERED = 1e-6  # modes with a smaller share of their signal are dropped


class GuidedEstimator(NetworkEstimator):
    network: GuidedNetwork

    def __call__(self, qu: np.ndarray, patch: Patch) -> Estimate:
        canvas, inputs, window = _inputs(self, patch)
        padded = np.pad(qu.astype(np.float32, copy=False), [*canvas.margins, (0, 0)])
        fields = compiled(self.network)({"qu": padded[None], **inputs}, canvas.shape)
        return Estimate(fields, canvas.margins[0][0], window, window)

    def rough_gains(self, patch: Patch) -> Gains:
        """A Wiener estimate keeps C / (C + N) of each mode, so A_ℓ is about the inverse."""
        guide = self.network.guide(patch.experiment, self.spectra, patch.grid.pixel)
        e_odds = np.exp(guide.e_log_odds[-1].astype(float))
        recovered = [*(1 - guide.unknown[-1].astype(float)), e_odds / (1 + e_odds)]
        ell = table_ell(patch.grid.pixel)
        kept = patch.kept(ell)
        return {
            name: Curve.of(ell, kept * (share > _LEAST_RECOVERED) / share.clip(_LEAST_RECOVERED))
            for name, share in zip(FIELDS, recovered, strict=True)
        }

    def accuracy(self, patch: Patch) -> dict[str, Accuracy]:
        pixel = patch.grid.pixel
        guide, ell = self.network.guide(patch.experiment, self.spectra, pixel), table_ell(pixel)
        found = {}
        for name, reach in (("alpha", 1), ("kappa", long_mode_share(pixel))):
            recovered = (1 - guide.unknown[-1, FIELDS.index(name)].astype(float)) * reach
            error = prior_table(getattr(self.spectra, name), pixel) * (1 - recovered)
            found[name] = Accuracy(Curve.of(ell, recovered), Curve.of(ell, error))
        return found

    def rotation_noise(self, patch: Patch) -> float:
        level = round(patch.mean_variance(patch.seen) ** 0.5, 1)
        experiment = patch.experiment.with_noise_times(level)
        guide = self.network.guide(experiment, self.spectra, patch.grid.pixel)
        return float(guide.error[-1, 0, 0] / max(1 - guide.unknown[-1, 0, 0], _LEAST_RECOVERED))


@lru_cache(maxsize=4)
def _inputs(estimator: GuidedEstimator, patch: Patch) -> tuple[Canvas, dict[str, Any], np.ndarray]:
    canvas = Canvas.of(patch)
    # The stages apply a weight twice, to the data and to the gradient, so each takes the root.
    weights = canvas.weights(None if patch.depth is None else np.sqrt(np.minimum(patch.depth, 1)))
    guide = estimator.network.guide(patch.experiment, estimator.spectra, patch.grid.pixel)
    inputs = {"weights": weights[None], **guide.for_batch(1)}
    tensors = {name: ops.convert_to_tensor(array) for name, array in inputs.items()}
    return canvas, tensors, canvas.window(weights)


@keras.saving.register_keras_serializable(package="resunet_cmb")
class GuidedModel(keras.Model):
    """A guided network with the guide of its own experiment.

    It takes a cut patch's untapered Q, U in µK, [batch, y, x, 2], and returns α, κ, τ and E.
    """

    record: ModelRecord | None = None

    def __init__(self, settings: dict[str, Any], **options: Any) -> None:
        super().__init__(**options)
        self.network = GuidedNetwork(**settings)
        shapes = Guide.shapes(settings["stages"])
        self.own_guide = [
            self.add_weight(shape, "zeros", trainable=False, name=name)
            for name, shape in zip(Guide._fields, shapes, strict=True)
        ]
        self.built = True

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"settings": self.network.settings}

    def set_experiment(self, experiment: Experiment, spectra: Spectra, pixel: float) -> None:
        tables = self.network.guide(experiment, spectra, pixel)
        for variable, table in zip(self.own_guide, tables, strict=True):
            variable.assign(table)

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> dict[str, np.ndarray]:
        """Keras's `predict`, after a check that an array holds skies of the model's experiment.

        Unless told how to batch them, it gives each core one map at a time. On a CPU that is the
        fastest, and compiles once for any number of maps.
        """
        if self.record is not None and isinstance(x, np.ndarray):
            patch = Patch(self.record.experiment, self.record.grid)
            if x.shape[1:] != (*patch.grid.shape, 2) or not len(x) or not np.isfinite(x).all():
                raise ValueError(
                    f"predict takes finite Q, U of shape (batch, 128, 128, 2), and got {x.shape}. "
                    "resunet_cmb.reconstruct takes other shapes, and gaps."
                )
            require_plausible(x[0], patch, self.record.spectra)
            if batch_size is None and steps is None and not callbacks:
                estimates = GuidedEstimator(self.network, self.record.spectra).batch(x, patch)
                found = [estimate.on_patch() for estimate in estimates]
                return {name: np.array([maps[name] for maps in found]) for name in FIELDS}
        return super().predict(x, batch_size, verbose, steps, callbacks)

    def call(self, qu: Tensor) -> dict[str, Tensor]:
        canvas = Canvas(Flat(tuple(qu.shape[1:3]), self.network.stages.pixel), periodic=False)
        weights = canvas.weights()
        inputs = {
            "qu": ops.pad(qu, [(0, 0), *canvas.margins, (0, 0)]),
            "weights": ops.repeat(weights[np.newaxis], ops.shape(qu)[0], axis=0),
            **{variable.name: variable[np.newaxis] for variable in self.own_guide},
        }
        outputs = self.network(inputs)
        return {name: outputs[name][:, *canvas.inside] * canvas.window(weights) for name in FIELDS}
