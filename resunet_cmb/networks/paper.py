"""ResUNet-CMB as Guzman and Meyers published it, from built-in Keras layers only."""

from collections.abc import Mapping

import keras
import numpy as np
from keras import layers

from resunet_cmb.common.flat_simulation import output_fields
from resunet_cmb.common.flat_sky import Grid
from resunet_cmb.networks.blocks import Blocks

Moments = Mapping[str, tuple[float, float]]
"""The mean and deviation of the tapered q, u and each output."""


def build_resunet(outputs: int = 4, width: int = 64) -> keras.Model:
    """Return the untrained network, from standardised Q, U to standardised fields."""
    blocks = Blocks()
    block, add_shortcut = blocks.block, blocks.add_shortcut
    qu = keras.Input((*Grid().shape, 2), name="qu")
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
        branches[name] = layers.Reshape(Grid().shape, name=name, dtype="float32")(branch)
    return keras.Model(qu, branches, name="resunet")


def in_physical_units(network: keras.Model, moments: Moments) -> keras.Model:
    """Wrap `network` to take untapered Q, U in µK and return taper × field in its own unit."""
    qu = keras.Input(network.input_shape[1:], name="qu")
    taper = layers.EinsumDense("byxs,yx->byxs", qu.shape[1:], name="taper", trainable=False)
    tapered = taper(qu)
    taper.set_weights([Grid().paper_taper()])
    mean, deviation = np.array([moments["q"], moments["u"]]).T
    standard = network(layers.Rescaling(list(1 / deviation), list(-mean / deviation))(tapered))
    fields = {
        name: layers.Rescaling(moments[name][1], moments[name][0], name=name)(maps)
        for name, maps in standard.items()
    }
    return keras.Model(qu, fields, name="resunet_cmb")
