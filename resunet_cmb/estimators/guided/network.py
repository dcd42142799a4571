"""The guided network, which is ours: trained stages of the iterative estimator, then a ResUNet."""

from typing import Any

import keras
from keras import layers, ops

from resunet_cmb.common.flat_skies import FIELDS
from resunet_cmb.common.geometry import Flat
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.theory import Spectra
from resunet_cmb.estimators.blocks import ResidualBlocks
from resunet_cmb.estimators.guided.fourier_ops import Tensor, hartley, map_sum
from resunet_cmb.estimators.guided.guide import Guide, make_guide
from resunet_cmb.estimators.guided.stages import (
    KNOTS,
    Stages,
    corrections,
    knots_to_table,
    mixed,
    on_modes,
)

_HEAD_INPUTS = 9  # four fields, the deflection, the weight and two nearnesses to an edge
_HEAD_STRENGTH = 0.1  # of a plausible correction, for a unit output of the head
_SHRINK_REACH = 0.5  # how far a unit weight moves the log of the last filter


def build_head(width: int) -> keras.Model:
    """A slim ResUNet that works at half resolution and starts by changing nothing."""
    blocks = ResidualBlocks(kernel=3, dropout=0.0, momentum=0.9)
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

    Each field is θ = s_ℓ (θ_stages + c_ℓ head), where c_ℓ colours the head's white output like a
    plausible error of the stages, and s_ℓ is a trained filter that starts at 1.
    """

    def __init__(
        self,
        stages: int,
        order: int,
        width: int,
        pixel: float,
        beam_floor: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.settings = {"stages": stages, "order": order, "width": width, "pixel": pixel}
        self.settings["beam_floor"] = beam_floor
        self.stages = Stages(stages, order, pixel)
        self.head = build_head(width)
        self.output_knots = corrections(self, "output_knots", len(FIELDS), KNOTS)
        self.built = True

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self.settings

    def guide(self, experiment: Experiment, spectra: Spectra, pixel: float) -> Guide:
        """The stages work in pixels, so the guide alone says how wide those are."""
        return make_guide(
            experiment, spectra, pixel, self.stages.count, self.settings["beam_floor"]
        )

    def call(self, inputs: dict[str, Tensor], training: bool = False) -> dict[str, Tensor]:
        guide = Guide(*(inputs[name][0] for name in Guide._fields))
        grid = Flat(tuple(inputs["qu"].shape[1:3]), self.stages.pixel)
        qu, seen = inputs["qu"], inputs["weights"][..., :1]
        if self.settings["beam_floor"]:
            # A wide beam leaves so little E that the mean, from reionization, would imitate α.
            qu -= map_sum(qu * seen) / ops.maximum(map_sum(seen), 1)
        found = self.stages(qu, inputs["weights"], guide, training=training)
        maps = _transform(found["modes"])
        standard = [field / guide.deviations[index] for index, field in enumerate(maps)]
        changes = self.head(ops.stack(standard + found["context"], axis=-1), training=training)
        # The faint fields' small scales would drown in a correction that is not coloured like them.
        colour = _HEAD_STRENGTH * guide.head_colour
        shrink = ops.exp(_SHRINK_REACH * knots_to_table(mixed(self.output_knots, guide)))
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
