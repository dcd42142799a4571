"""Reading periodic maps [batch, y, x] between their pixels."""

from collections.abc import Sequence

import numpy as np

from resunet_cmb.common import ops
from resunet_cmb.common.ops import Tensor
from resunet_cmb.estimators.guided.planes import sum_of_products

MAX_SHIFT = 10  # pixels; lensing reaches about 4
_MARGIN = 2 * MAX_SHIFT + 2


class Interpolator:
    """A B-spline on a grid twice as fine, so that each reading needs only (order + 1)² points."""

    def __init__(self, fine: Sequence[Tensor], order: int) -> None:
        """`fine` holds the maps as `FourierPlane.fine_maps` gives them."""
        ny, nx = (side // 2 for side in fine[0].shape[1:])
        rows, self.columns = 2 * (ny + _MARGIN), 2 * (nx + _MARGIN)
        self.order, self.is_numpy = order, ops.is_numpy(fine)
        # NumPy gathers single numbers fastest, and XLA whole rows.
        if self.is_numpy:
            self.tables = [_wrapped(maps).ravel() for maps in fine]
        else:
            self.tables = [ops.reshape(_wrapped(ops.stack(fine, axis=-1)), (-1, len(fine)))]
        y, x = (2 * np.arange(side, dtype=np.int32) + _MARGIN for side in (ny, nx))
        first = ops.arange(ops.shape(fine[0])[0], dtype="int32") * (rows * self.columns)
        self.home = first[:, None, None] + (y[:, None] * self.columns + x)

    def __call__(self, dy: Tensor, dx: Tensor) -> list[Tensor]:
        """Return each map at (y + dy, x + dx), for shifts in pixels."""
        (y, y_weights), (x, x_weights) = self._taps(dy), self._taps(dx)
        corner = ops.cast(y * self.columns + x, "int32") + self.home
        taps = [
            (i * self.columns + j, wy * wx)
            for i, wy in enumerate(y_weights)
            for j, wx in enumerate(x_weights)
        ]
        if self.is_numpy:
            corner = corner.astype(np.intp)
            return [
                sum_of_products(*((table[at:].take(corner, mode="clip"), w) for at, w in taps))
                for table in self.tables
            ]
        rows = ((ops.take(self.tables[0], corner + at, axis=0), w[..., None]) for at, w in taps)
        return list(ops.unstack(sum_of_products(*rows), axis=-1))

    def _taps(self, shift: Tensor) -> tuple[Tensor, list[Tensor]]:
        position = 2 * ops.clip(shift, -MAX_SHIFT, MAX_SHIFT)
        if self.order == 2:
            position -= 0.5
        start = ops.stop_gradient(ops.floor(position))
        t = position - start
        rest = 1 - t
        return start, [rest, t] if self.order == 1 else [rest * rest / 2, 0.5 + t * rest, t * t / 2]


def _wrapped(maps: Tensor) -> Tensor:
    maps = ops.concatenate([maps[:, -_MARGIN:], maps, maps[:, :_MARGIN]], 1)
    return ops.concatenate([maps[:, :, -_MARGIN:], maps, maps[:, :, :_MARGIN]], 2)
