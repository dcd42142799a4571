"""Our steps as Keras layers. `on_numpy` has the same for a saved network."""

from collections.abc import Sequence
from typing import Any

import keras

from resunet_cmb.common.geometry import lattice_of
from skyreconnet.network import filter_steps, surround

register = keras.saving.register_keras_serializable(package="skyreconnet")


class GridLayer(keras.layers.Layer):
    """A layer for maps of one shape. Its tables follow from that, so they are not saved."""

    def __init__(self, map_shape: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})  # also under mixed precision
        self.grid = lattice_of(tuple(map_shape))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "map_shape": list(self.grid.shape)}


@register
class Standardise(GridLayer):
    def call(self, sky: Any, mask: Any) -> Any:
        return surround.standardise(self.grid, sky, mask)


@register
class Restore(GridLayer):
    def call(self, maps: Any, trend: Any, scale: Any) -> Any:
        return surround.restore(self.grid, maps, trend, scale)


@register
class KeepSeen(keras.layers.Layer):
    def call(self, filled: Any, sky: Any, mask: Any) -> Any:
        return surround.keep_seen(filled, sky, mask)


class TileLayer(GridLayer):
    def __init__(self, map_shape: Sequence[int], halo: int, **kwargs: Any) -> None:
        super().__init__(map_shape, **kwargs)
        self.halo = halo

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "halo": self.halo}


@register
class ToTiles(TileLayer):
    def call(self, maps: list[Any]) -> Any:
        return surround.to_tiles(self.grid, self.halo, maps)


@register
class FromTiles(TileLayer):
    def call(self, tiles: Any) -> Any:
        return surround.from_tiles(self.grid, self.halo, tiles)

    def compute_output_shape(self, tiles_shape: Any) -> Any:
        return None, self.grid.size


@register
class SplitStrips(keras.layers.Layer):
    def call(self, tiles: Any) -> list[Any]:
        return surround.split_strips(tiles)

    def compute_output_shape(self, tiles_shape: Any) -> Any:
        return [(None, *tiles_shape[1:])] * 4


@register
class PyramidFill(keras.layers.Layer):
    def call(self, tiles: Any) -> Any:
        return surround.pyramid_fill(tiles)


@register
class FilterSteps(GridLayer):
    def __init__(self, map_shape: Sequence[int], stages: int, steps: int, **kwargs: Any) -> None:
        super().__init__(map_shape, **kwargs)
        self.stages, self.steps = stages, steps
        self.hidden = [keras.layers.Dense(filter_steps.HIDDEN_UNITS) for _ in range(stages)]
        self.settings = [
            keras.layers.Dense(steps * filter_steps.PER_STEP, kernel_initializer="zeros")
            for _ in range(stages)
        ]
        self.descent = filter_steps.Descent(self.grid, steps, keras.ops.convert_to_tensor)

    def build(self, maps_shape: Any, seen_shape: Any) -> None:
        for hidden, settings in zip(self.hidden, self.settings, strict=True):
            hidden.build((None, filter_steps.FEATURES))
            settings.build((None, hidden.units))

    def call(self, maps: Any, seen: Any, training: bool = False) -> Any:
        weights = [a.weights + b.weights for a, b in zip(self.hidden, self.settings, strict=True)]
        # A loop compiles sooner, but TensorFlow cannot differentiate it under XLA.
        return self.descent(weights, maps, seen, unroll=training)

    def compute_output_shape(self, maps_shape: Any, seen_shape: Any) -> Any:
        return maps_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "stages": self.stages, "steps": self.steps}
