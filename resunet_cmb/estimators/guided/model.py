"""The guided network as the Keras model that users save and load."""

from typing import Any

import keras
import numpy as np
from keras import ops

from resunet_cmb.common.flat_skies import FIELDS
from resunet_cmb.common.geometry import Flat
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.learning.devices import has_gpu
from resunet_cmb.common.ops import Tensor
from resunet_cmb.common.theory import Spectra
from resunet_cmb.estimators.guided.canvas import Canvas
from resunet_cmb.estimators.guided.estimator import GuidedEstimator
from resunet_cmb.estimators.guided.guide import Guide
from resunet_cmb.estimators.guided.network import GuidedNetwork
from resunet_cmb.estimators.guided.weights import Corrections
from resunet_cmb.estimators.interface import Patch
from resunet_cmb.estimators.plausibility import require_plausible
from resunet_cmb.estimators.record import ModelRecord


@keras.saving.register_keras_serializable(package="resunet_cmb")
class GuidedModel(keras.Model):
    """A guided network with the guide of its own experiment.

    It takes a cut patch's untapered Q, U in µK, [batch, y, x, 2], and returns α, κ, τ and E.
    """

    record: ModelRecord | None = None

    def __init__(self, settings: dict[str, Any], **options: Any) -> None:
        super().__init__(**options)
        self.network = GuidedNetwork(settings)
        shapes = Guide.shapes(settings["stages"])
        self.own_guide = [
            self.add_weight(shape, "zeros", trainable=False, name=name)
            for name, shape in zip(Guide._fields, shapes, strict=True)
        ]
        self.built = True

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"settings": dict(self.network.settings)}

    def set_experiment(self, experiment: Experiment, spectra: Spectra, pixel: float) -> None:
        tables = self.network.layout.guide(experiment, spectra, pixel)
        for variable, table in zip(self.own_guide, tables, strict=True):
            variable.assign(table)

    def estimator(self, spectra: Spectra) -> GuidedEstimator:
        """NumPy runs the present weights, unless there is a head or a GPU."""
        network = self.network
        return GuidedEstimator(
            spectra=spectra,
            network=network if network.head or has_gpu() else None,
            layout=network.layout,
            corrections=Corrections(*(variable.numpy() for variable in network.corrections)),
        )

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> dict[str, np.ndarray]:
        """Keras's `predict`, after a check that an array holds skies of the model's experiment.

        Unless told how to batch them, it runs them as `reconstruct` does, which on a CPU is the
        fastest and compiles nothing.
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
                estimates = self.estimator(self.record.spectra).batch(x, patch)
                found = [estimate.on_patch() for estimate in estimates]
                return {name: np.array([maps[name] for maps in found]) for name in FIELDS}
        return super().predict(x, batch_size, verbose, steps, callbacks)

    def call(self, qu: Tensor) -> dict[str, Tensor]:
        canvas = Canvas(Flat(tuple(qu.shape[1:3]), self.network.layout.pixel), periodic=False)
        weights = canvas.weights()
        inputs = {
            "qu": ops.pad(qu, [(0, 0), *canvas.margins, (0, 0)]),
            "weights": ops.repeat(weights[np.newaxis], ops.shape(qu)[0], axis=0),
            **{variable.name: variable[np.newaxis] for variable in self.own_guide},
        }
        outputs = self.network(inputs)
        return {name: outputs[name][:, *canvas.inside] * canvas.window(weights) for name in FIELDS}
