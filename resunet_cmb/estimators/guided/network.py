"""The guided network in Keras, which is ours: trained stages of the iterative estimator."""

from typing import Any

import keras
from keras import layers, ops

from resunet_cmb.common.flat_skies import FIELDS
from resunet_cmb.common.ops import Tensor
from resunet_cmb.estimators.blocks import ResidualBlocks
from resunet_cmb.estimators.guided.guide import Guide
from resunet_cmb.estimators.guided.stages import Passage, Staged
from resunet_cmb.estimators.guided.weights import Corrections, Layout

_HEAD_INPUTS = 9  # four fields, the deflection, the weight and two nearnesses to an edge
_HEAD_STRENGTH = 0.1  # of a plausible correction, for a unit output of the head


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


class Stages(keras.layers.Layer):
    """Holds all `Corrections` but the last. Saved files have them under this class's name."""

    def __init__(self, start: Corrections) -> None:
        super().__init__()
        for name, values in list(start._asdict().items())[:-1]:
            self.add_weight(values.shape, "zeros", name=name)
        self.built = True


@keras.saving.register_keras_serializable(package="resunet_cmb")
class GuidedNetwork(keras.Model):
    """Works on any canvas, mask and instrument, all of which are inputs.

    Takes `qu` [batch, y, x, 2], the fields of one `Guide`, repeated along the batch, and unless
    every pixel is seen the canvas's `weights` [batch, y, x, 3]. Returns α, κ, τ, E and B on the
    whole canvas.

    With a head each field is θ = s_ℓ (θ_stages + c_ℓ head), where c_ℓ colours the head's white
    output like a plausible error of the stages, and s_ℓ is a trained filter that starts at 1.
    """

    def __init__(self, settings: dict[str, Any], **options: Any) -> None:
        super().__init__(**options)
        self.settings = dict(settings)
        start = Corrections.zeros(self.layout.stages)
        self.stages = Stages(start)
        self.head = build_head(self.layout.width) if self.layout.width else None
        self.output_knots = self.add_weight(start.output_knots.shape, "zeros", name="output_knots")
        self.built = True

    @property
    def layout(self) -> Layout:
        return Layout(**self.settings)

    @property
    def corrections(self) -> Corrections:
        """As variables."""
        return Corrections(*[*self.stages.weights, self.output_knots])

    def start_from(self, corrections: Corrections) -> None:
        for variable, values in zip(self.corrections, corrections, strict=True):
            variable.assign(values)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"settings": dict(self.settings)}

    def call(self, inputs: dict[str, Tensor], training: bool = False) -> dict[str, Tensor]:
        guide = Guide(*(inputs[name][0] for name in Guide._fields))
        tuning = self.corrections.applied_to(guide)
        # TensorFlow cannot differentiate a loop under XLA.
        unroll = training and keras.backend.backend() != "jax"
        passage = Passage(
            inputs["qu"], inputs.get("weights"), guide, tuning, self.layout, unroll=unroll
        )
        found = passage.run()
        return passage.outputs(self._with_head(found, passage, training) if self.head else found)

    def _with_head(self, found: Staged, passage: Passage, training: bool) -> Staged:
        assert self.head is not None
        plane, guide = passage.plane, passage.guide
        standard = [one / guide.deviations[i] for i, one in enumerate(plane.maps(*found.modes))]
        changes = self.head(ops.stack(standard + found.context, axis=-1), training=training)
        # The faint fields' small scales would drown in a correction that is not coloured like them.
        colours = ops.unstack(plane.on_modes(_HEAD_STRENGTH * guide.head_colour))
        parts = zip(found.modes, plane.modes(*ops.unstack(changes, axis=-1)), colours, strict=True)
        return found._replace(modes=[modes + change * colour for modes, change, colour in parts])
