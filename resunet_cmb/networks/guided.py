"""The guided network, which is ours: trained stages of the iterative estimator, then a ResUNet."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

from resunet_cmb.common.experiment import Experiment
from resunet_cmb.common.flat_simulation import FIELDS
from resunet_cmb.common.flat_sky import Grid
from resunet_cmb.common.spectra import Spectra
from resunet_cmb.networks.blocks import Blocks
from resunet_cmb.networks.canvas import Canvas
from resunet_cmb.networks.fourier_ops import Tensor, hartley
from resunet_cmb.networks.guide import Guide, make_guide
from resunet_cmb.networks.stages import (
    KNOTS,
    Stages,
    corrections,
    knots_to_table,
    mixed,
    on_modes,
)

_HEAD_INPUTS = 9
_HEAD_STRENGTH = 0.1


def build_head(width: int) -> keras.Model:
    """A slim ResUNet that works at half resolution and starts by changing nothing."""
    blocks = Blocks(kernel=3, dropout=0.0, momentum=0.9)
    block, add_shortcut = blocks.block, blocks.add_shortcut
    maps = keras.Input((None, None, _HEAD_INPUTS))
    fine = block(maps, width, stride=2, first=True)
    coarse = add_shortcut(block(block(fine, 2 * width, stride=2), 2 * width), fine, stride=2)
    joined = layers.Add()([layers.UpSampling2D()(layers.Conv2D(width, 1)(coarse)), fine])
    last = layers.Conv2DTranspose(len(FIELDS), 2, 2, kernel_initializer="zeros", use_bias=False)
    return keras.Model(maps, last(block(joined, width)), name="head")


@keras.saving.register_keras_serializable(package="resunet_cmb")
class GuidedNetwork(keras.Model):
    """Works on any canvas, mask and instrument, all of which are inputs.

    Takes `qu` [batch, y, x, 2], the canvas's `weights` [batch, y, x, 3] and the fields of one
    `Guide`, repeated along the batch. Returns α, κ, τ, E and B on the whole canvas.
    """

    def __init__(self, stages: int, order: int, width: int, pixel: float, **options: Any) -> None:
        super().__init__(**options)
        self.settings = {"stages": stages, "order": order, "width": width, "pixel": pixel}
        self.stages = Stages(stages, order, pixel)
        self.head = build_head(width)
        self.output_knots = corrections(self, "output_knots", len(FIELDS), KNOTS)
        self.built = True

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self.settings

    def guide(self, experiment: Experiment, spectra: Spectra) -> Guide:
        return make_guide(experiment, spectra, self.stages.pixel, self.stages.count)

    def call(self, inputs: dict[str, Tensor], training: bool = False) -> dict[str, Tensor]:
        guide = Guide(*(inputs[name][0] for name in Guide._fields))
        grid = Grid(tuple(inputs["qu"].shape[1:3]), self.stages.pixel)
        found = self.stages(inputs["qu"], inputs["weights"], guide, training=training)
        maps = _transform(found["modes"])
        standard = [field / guide.deviations[index] for index, field in enumerate(maps)]
        changes = self.head(ops.stack(standard + found["context"], axis=-1), training=training)
        # The faint fields' small scales would drown in a correction that is not coloured like them.
        colour = _HEAD_STRENGTH * guide.head_colour
        shrink = ops.exp(0.5 * knots_to_table(mixed(self.output_knots, guide)))
        modes = [
            (estimate + change * on_modes(colour[index], grid)) * on_modes(shrink[index], grid)
            for index, (estimate, change) in enumerate(
                zip(found["modes"], _transform(ops.unstack(changes, axis=-1)), strict=True)
            )
        ]
        outputs = dict(zip(FIELDS, _transform(modes), strict=True))
        outputs["alpha"] += found["rotation"]
        outputs["b"], _ = hartley(found["b"], found["b"])
        return outputs


def _transform(four: list[Tensor]) -> list[Tensor]:
    return [*hartley(*four[:2]), *hartley(*four[2:])]


@keras.saving.register_keras_serializable(package="resunet_cmb")
class GuidedModel(keras.Model):
    """A guided network with the guide of its own experiment: `predict` takes a cut patch's Q, U."""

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

    def set_experiment(self, experiment: Experiment, spectra: Spectra) -> None:
        for variable, table in zip(
            self.own_guide, self.network.guide(experiment, spectra), strict=True
        ):
            variable.assign(table)

    def predict(self, x: Any, *arguments: Any, **options: Any) -> dict[str, np.ndarray]:
        """Arrays take the path that compiles once and uses every core. Datasets take Keras's."""
        if not isinstance(x, np.ndarray) or not hasattr(self, "trained"):
            return super().predict(x, *arguments, **options)
        return self.trained().predict(x)

    def call(self, qu: Tensor) -> dict[str, Tensor]:
        canvas = Canvas(Grid(tuple(qu.shape[1:3]), self.network.stages.pixel), periodic=False)
        weights = canvas.weights()
        inputs = {
            "qu": ops.pad(qu, [(0, 0), *canvas.margins, (0, 0)]),
            "weights": ops.repeat(weights[np.newaxis], ops.shape(qu)[0], axis=0),
            **{variable.name: variable[np.newaxis] for variable in self.own_guide},
        }
        outputs = self.network(inputs)
        return {name: outputs[name][:, *canvas.inside] * canvas.window(weights) for name in FIELDS}
