"""ResUNet-CMB as Guzman and Meyers published it, from built-in Keras layers only."""

from collections.abc import Mapping

import keras
import numpy as np
from keras import layers

from resunet_cmb.common.flat_skies import output_fields
from resunet_cmb.common.geometry import Flat
from resunet_cmb.estimators.blocks import ResidualBlocks
from resunet_cmb.estimators.compiled import compiled
from resunet_cmb.estimators.interface import Estimate, Patch
from resunet_cmb.estimators.networks import NetworkEstimator

Moments = Mapping[str, tuple[float, float]]
"""The mean and deviation of q, u and each output, as the network sees them."""


def build_resunet(
    outputs: int = 4, width: int = 64, *, side: int = 128, dropout: float = ResidualBlocks.dropout
) -> keras.Model:
    """Return the untrained network, from standardised Q, U to standardised fields.

    It takes [n, side, side, 2] and returns {field: [n, side, side]}, as in figure 1 of the paper.

    Args:
        outputs: 4 for α, κ, τ and E, or 3 for the earlier network without α.
        width: Filters in the first block. The paper has 64.
        side: Pixels, a multiple of 4. No weight depends on it.
        dropout: Its rate. The paper's is 0.3.
    """
    blocks = ResidualBlocks(dropout=dropout)
    block, add_shortcut = blocks.block, blocks.add_shortcut
    qu = keras.Input((side, side, 2), name="qu")
    a = add_shortcut(block(block(qu, width, first=True), width), qu)
    skip = block(a, width)
    b = add_shortcut(block(skip, 2 * width, stride=2), a, stride=2)
    c = add_shortcut(block(block(b, 2 * width), 2 * width), b)
    d = add_shortcut(block(block(c, 4 * width, stride=2), 2 * width, up=True), c)
    joined = layers.Concatenate()([d, c])
    e = add_shortcut(block(block(joined, 2 * width), 2 * width), joined)
    joined = layers.Concatenate()([block(e, width, up=True), skip])
    f = add_shortcut(block(joined, width), e, up=True)
    g = block(f, width)
    branches = {}
    for name in output_fields(outputs):
        branch = block(block(add_shortcut(block(g, width), f), width), 1, last=True)
        branches[name] = layers.Reshape((side, side), name=name, dtype="float32")(branch)
    return keras.Model(qu, branches, name="resunet")


def shift_output(network: keras.Model, name: str, offset: float) -> None:
    """Add a constant to one field of `build_resunet`, in the batch norm that ends its branch."""
    last_norm = network.get_layer(name).input._keras_history.operation
    last_norm.beta.assign_add([offset])


def freeze_norms(network: keras.Model) -> None:
    """Make the batch norms keep, and train with, the statistics that they predict with."""
    for layer in network.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.trainable = False


def network_within(model: keras.Model) -> keras.Model:
    """The inverse of `in_physical_units`."""
    return model.get_layer("resunet")


def in_physical_units(
    network: keras.Model, moments: Moments, *, taper_first: bool = True
) -> keras.Model:
    """Wrap `network` to take untapered Q, U in µK and return taper × field in its own unit.

    The paper tapers before its network. One that learnt untapered maps is tapered after.
    """
    qu = keras.Input(network.input_shape[1:], name="qu")
    seen = _tapered(qu, "taper") if taper_first else qu
    mean, deviation = np.array([moments["q"], moments["u"]]).T
    standard = network(layers.Rescaling(list(1 / deviation), list(-mean / deviation))(seen))
    if not taper_first:
        standard = {name: _tapered(maps, f"taper_{name}") for name, maps in standard.items()}
    fields = {
        name: layers.Rescaling(moments[name][1], moments[name][0], name=name)(maps)
        for name, maps in standard.items()
    }
    return keras.Model(qu, fields, name="resunet_cmb")


def _tapered(maps: keras.KerasTensor, name: str) -> keras.KerasTensor:
    axes = "byxs"[: maps.ndim]
    taper = layers.EinsumDense(f"{axes},yx->{axes}", maps.shape[1:], name=name, trainable=False)
    tapered = taper(maps)
    taper.set_weights([Flat().paper_taper()])
    return tapered


class PaperEstimator(NetworkEstimator):
    """Its network works in physical units."""

    network: keras.Model

    @property
    def weights(self) -> list[np.ndarray]:
        return list(self.network.get_weights())

    def __call__(self, qu: np.ndarray, patch: Patch) -> Estimate:
        fields = compiled(self.network)(qu.astype(np.float32, copy=False))
        taper = patch.grid.paper_taper()
        return Estimate(fields, 0, taper, np.ones_like(taper))
