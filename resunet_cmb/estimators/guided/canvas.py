"""The periodic grid on which the guided network works, and where a patch lies on it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from resunet_cmb.common.geometry import Flat, cosine_ramp
from resunet_cmb.estimators.interface import Patch

BORDER = 16  # unseen pixels on each side of a cut patch
RAMP = 3.0  # pixels over which the data take over from the fill
MULTIPLE = 4  # of each side: the head halves the canvas twice


@dataclass(frozen=True)
class Canvas:
    """A periodic patch is its own canvas. A cut one gets a border, so that it does not wrap."""

    patch: Flat
    periodic: bool

    @classmethod
    def of(cls, patch: Patch) -> "Canvas":
        """To treat a map that wraps as if it were cut loses a little, but is still right."""
        return cls(patch.grid, patch.periodic and not any(n % MULTIPLE for n in patch.grid.shape))

    @cached_property
    def shape(self) -> tuple[int, int]:
        return self.patch.shape if self.periodic else self.patch.bordered(BORDER).shape

    @cached_property
    def margins(self) -> list[tuple[int, int]]:
        """The border before and after the patch, along y and x."""
        border = 0 if self.periodic else BORDER
        return [(border, m - n - border) for m, n in zip(self.shape, self.patch.shape, strict=True)]

    @cached_property
    def inside(self) -> tuple[slice, slice]:
        y, x = (slice(m, m + n) for (m, _), n in zip(self.margins, self.patch.shape, strict=True))
        return y, x

    def weights(self, seen: np.ndarray | None = None) -> np.ndarray:
        """Return [y, x, 3] on the canvas: the seen pixels, their weight, and the patch's frame.

        `seen` is the patch's mask, in which a fraction stands for a pixel with more noise.
        """
        frame = np.pad(np.ones(self.patch.shape), self.margins)
        depth = frame if seen is None else np.pad(seen, self.margins)
        return np.stack([depth > 0, depth * edge_ramp(depth > 0), frame], -1, dtype=np.float32)

    def window(self, weights: np.ndarray) -> np.ndarray:
        """What estimates are multiplied by, on the patch: 1 but for the pixels beside a gap."""
        return edge_ramp(weights[..., 0] > 0)[self.inside].astype(np.float32)


def edge_ramp(seen: np.ndarray, width: float = RAMP, margin: int = 0) -> np.ndarray:
    """0 up to `margin` pixels from unseen ones and 1 from `width` further, on a periodic grid."""
    if seen.all():
        return np.ones(seen.shape)
    reach = int(np.ceil(width)) + margin
    distance = ndimage.distance_transform_edt(np.pad(seen, reach, mode="wrap"))
    return cosine_ramp((distance[reach:-reach, reach:-reach] - margin) / width)
