"""The networks. Each takes [sky, mask], and all but the last return the filled sky, [n, *shape]."""

from typing import Any

import keras

from resunet_cmb.common.geometry import Healpix, Lattice
from skyreconnet.network import layers
from skyreconnet.network.designs import CHANNELS, DESIGNS, PAPER_WIDTH, TILE, require_trainable
from skyreconnet.network.unet import UNet

HALO = 4  # pixels of true neighbours about each strip


def build_skyreconnet(
    nside: int = 64, width: int = PAPER_WIDTH, kernel_size: int = 3, *, tied: bool = False
) -> keras.Model:
    """Return the paper's network, untrained: one U-Net of four levels for each of four strips.

    As in the paper it predicts the whole sky, and does not see the mask except as zeros. If
    `tied`, the first U-Net serves all four strips.
    """
    require_trainable("paper", Healpix(nside))
    shape = Healpix(nside).shape
    inputs = _inputs(shape, width)
    standard, _, trend, scale = layers.Standardise(shape, name="standardise")(*inputs)
    tiles = layers.ToTiles(shape, 0, name="to_strips")([standard])
    unets = [UNet(f"unet{n + 1}", width, 4, kernel_size) for n in range(4)]
    if tied:
        joined = unets[0](tiles)
    else:
        strips = layers.SplitStrips(name="split")(tiles)
        filled = [unet(strip) for unet, strip in zip(unets, strips, strict=True)]
        joined = keras.layers.Concatenate(axis=1, name="join")(filled)
    sky = layers.FromTiles(shape, 0, name="from_strips")(joined)
    sky = layers.Restore(shape, name="restore")(sky, trend, scale)
    return keras.Model(inputs, sky, name="skyreconnet")


def build_fast(
    grid: Lattice, width: int, levels: int, stages: int, steps: int, kernel_size: int = 3
) -> keras.Model:
    """Return the fast network, untrained: a rough fill, filter steps, and one shared U-Net."""
    require_trainable("fast", grid)
    shape = grid.shape
    inputs = _inputs(shape, width)
    standard, seen, trend, scale = layers.Standardise(shape, name="standardise")(*inputs)
    rough = layers.ToTiles(shape, 2 * HALO, name="rough_tiles")([standard, seen])
    rough = layers.PyramidFill(name="pyramid_fill")(rough)
    rough = layers.FromTiles(shape, 2 * HALO, name="rough_fill")(rough)
    filtered = layers.FilterSteps(shape, stages, steps, name="filter_steps")(rough, seen)
    tiles = layers.ToTiles(shape, HALO, name="to_strips")([filtered, rough, seen])
    correction = UNet("unet1", width, levels, kernel_size)(tiles)
    correction = layers.FromTiles(shape, HALO, name="from_strips")(correction)
    sky = keras.layers.Add(name="correct")([filtered, correction])
    sky = layers.Restore(shape, name="restore")(sky, trend, scale)
    model = keras.Model(inputs, layers.KeepSeen(name="keep_seen")(sky, *inputs), name="fast")
    model.jit_compile = True  # five times faster on a CPU
    return model


def build_foreground(width: int, levels: int, kernel_size: int = 3) -> keras.Model:
    """Return the foreground network, untrained: one U-Net, from a `WhitenedTile` to its change."""
    _, mask = _inputs((TILE, TILE), width)
    sky = keras.Input((TILE, TILE, CHANNELS), name="sky")
    channels = keras.layers.Concatenate()([sky, keras.layers.Reshape((TILE, TILE, 1))(mask)])
    change = UNet("unet1", width, levels, kernel_size)(channels)
    change = keras.layers.Reshape((TILE, TILE), dtype="float32")(change)
    return keras.Model([sky, mask], change, name="foreground")


def build(
    preset: str, grid: Lattice, architecture: dict[str, int], weights: list[Any] | None = None
) -> keras.Model:
    """Return either network. No weight depends on the grid, so `weights` may come from another."""
    require_trainable(preset, grid)
    if not DESIGNS[preset].has_physics and isinstance(grid, Healpix):
        model = build_skyreconnet(grid.nside, **architecture, tied=False)
    else:
        model = build_fast(grid, **architecture)
    if weights is not None:
        model.set_weights(weights)
    return model


def _inputs(shape: tuple[int, ...], width: int) -> list[Any]:
    if width < 2 or width % 2:
        raise ValueError(f"The width must be even, for the two halves of a layer. It is {width}.")
    return [keras.Input(shape, name="sky"), keras.Input(shape, name="mask")]
