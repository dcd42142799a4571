"""The paper's U-Net of mixed plain and dilated convolutions, from built-in layers."""

from dataclasses import dataclass
from typing import Any

from keras import layers


@dataclass(frozen=True)
class UNet:
    """Calling it on tiles [n, rows, columns, channels] adds a new U-Net to their graph."""

    name: str
    width: int  # filters at the top level; they double at each level below
    levels: int = 4
    kernel_size: int = 3

    def __call__(self, tiles: Any) -> Any:
        skips = []
        for level in range(self.levels):
            skips.append(self._block(tiles, level, f"{self.name}_encoder{level + 1}"))
            tiles = layers.MaxPooling2D(name=f"{self.name}_pool{level + 1}")(skips[-1])
        for level in reversed(range(self.levels)):
            tiles = self._block(tiles, level, f"{self.name}_decoder{level + 1}")
            tiles = layers.UpSampling2D(name=f"{self.name}_up{level + 1}")(tiles)
            tiles = layers.Concatenate(name=f"{self.name}_skip{level + 1}")([tiles, skips[level]])
        tiles = self._block(tiles, 0, f"{self.name}_last")
        # From a random start, hundreds of steps go into just shrinking the output.
        return layers.Conv2D(1, 1, kernel_initializer="zeros", name=f"{self.name}_out")(tiles)

    def _block(self, tiles: Any, level: int, name: str) -> Any:
        """Two mixed layers and a residual connection, projected where the widths differ."""
        filters = self.width * 2**level
        mixed = self._mixed(self._mixed(tiles, filters, f"{name}_a"), filters, f"{name}_b")
        if tiles.shape[-1] != filters:
            tiles = layers.Conv2D(filters, 1, name=f"{name}_project")(tiles)
        return layers.Add(name=f"{name}_add")([tiles, mixed])

    def _mixed(self, tiles: Any, filters: int, name: str) -> Any:
        halves = [
            layers.Conv2D(
                filters // 2, self.kernel_size, padding="same", dilation_rate=rate, name=name + kind
            )(tiles)
            for rate, kind in ((1, "_plain"), (2, "_dilated"))
        ]
        # PReLU and batch norm act on each channel alone, so one of each serves both halves.
        tiles = layers.Concatenate(name=f"{name}_join")(halves)
        tiles = layers.PReLU(shared_axes=[1, 2], name=f"{name}_prelu")(tiles)
        return layers.BatchNormalization(momentum=0.9, name=f"{name}_norm")(tiles)
