"""Losses in bands of L. Plain MSE would ignore all but the loudest scales."""

import keras
import numpy as np
from keras import ops

from resunet_cmb.common.geometry import Flat, cosine_taper
from resunet_cmb.common.ops import Tensor
from resunet_cmb.estimators.guided.canvas import Canvas
from resunet_cmb.estimators.guided.planes import hartley

LOSS_EDGES = (0, 110, 250, 375, 500, 750, 1000, 1500, 2000, 3000, 4500)
_RIM_TAPER, _CROP_TAPER = 6, 8  # pixels
_RIM_SHARE = 0.1
_TINY = 1e-30  # keeps the logarithms of a field that is 0 finite
_NULL_FLOOR = 0.01  # of the residual power, which stands in for the truth's if that is zero


class BandLoss(keras.losses.Loss):
    """The guided network's: Σ_b w_b ln(C_b^residual / C_b^true), over bands of L.

    It is taken under the paper's taper, on which the scores rest, and, with a small share, under
    a narrow one, which trains the rim. The truth is [batch, y, x, 3]: the field, its window, and
    on each Fourier mode the weight of its band, which changes with the experiment.
    """

    def __init__(self, canvas: Canvas) -> None:
        super().__init__(name="band_loss")
        grid = canvas.patch
        self.inside = canvas.inside
        self.tapers = grid.paper_taper(), cosine_taper(grid.shape, _RIM_TAPER)
        self.members = _members(grid)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        truth, window, importance = ops.unstack(y_true, axis=-1)
        totals = ops.matmul(ops.reshape(importance[0], (1, -1)), self.members)
        weights = totals / self.members.sum(0)
        residual = self._band_power((y_pred[:, *self.inside] - truth) * window)
        scale = self._band_power(truth * window) + _NULL_FLOOR * ops.stop_gradient(residual)
        logs = ops.log(residual / scale)
        return ops.sum((logs[0] + _RIM_SHARE * logs[1]) * weights)

    def _band_power(self, maps: Tensor) -> Tensor:
        wide, narrow = self.tapers
        return _band_power(maps * wide, maps * narrow, self.members)


class CropLoss(keras.losses.Loss):
    """The same sum for the paper's network, on maps [batch, y, x] and with fixed weights.

    It adds ln(1 - R²) of the whole map, or the loud bands would be learnt no better than any.
    """

    def __init__(self, grid: Flat, importance: np.ndarray, whole_weight: float) -> None:
        """`importance` is the weight of each mode. A band takes its mean."""
        super().__init__(name="crop_loss", dtype="float32")
        self.taper, self.whole_weight = cosine_taper(grid.shape, _CROP_TAPER), whole_weight
        self.members = _members(grid)
        self.weights = (importance.ravel() @ self.members / self.members.sum(0)).astype(np.float32)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        residual, truth = (y_pred - y_true) * self.taper, y_true * self.taper
        power = _band_power(residual, truth, self.members)
        whole = [ops.log(ops.sum(maps * maps) + _TINY) for maps in (residual, truth)]
        bands = ops.mean(ops.log(power[0] / power[1]) * self.weights)
        return bands + self.whole_weight * (whole[0] - whole[1])


def _members(grid: Flat) -> np.ndarray:
    """Which modes lie in each band that has any, [mode, band]."""
    bands = np.digitize(grid.ell, LOSS_EDGES).ravel()
    return (bands[:, None] == np.unique(bands[bands < len(LOSS_EDGES)])).astype(np.float32)


def _band_power(first: Tensor, second: Tensor, members: np.ndarray) -> Tensor:
    """The power of two batches of maps, summed in bands, [2, band]."""
    power = [ops.reshape(ops.mean(m * m, axis=0), (-1,)) for m in hartley(first, second)]
    return ops.matmul(ops.stack(power), members) + _TINY
