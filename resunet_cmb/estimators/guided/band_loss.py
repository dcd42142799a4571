"""The guided network's loss. Plain MSE would ignore all but the loudest scales."""

import keras
import numpy as np
from keras import ops

from resunet_cmb.common.geometry import cosine_taper
from resunet_cmb.estimators.guided.canvas import Canvas
from resunet_cmb.estimators.guided.fourier_ops import Tensor, hartley

LOSS_EDGES = (0, 110, 250, 375, 500, 750, 1000, 1500, 2000, 3000, 4500)
_RIM_TAPER = 6  # pixels
_RIM_SHARE = 0.1
_NULL_FLOOR = 0.01  # of the residual power, which stands in for the truth's if that is zero


class BandLoss(keras.losses.Loss):
    """Σ_b w_b ln(C_b^residual / C_b^true), over bands of L.

    It is taken under the paper's taper, on which the scores rest, and, with a small share, under
    a narrow one, which trains the rim. The truth is [batch, y, x, 3]: the field, its window, and
    on each Fourier mode the weight of its band, which changes with the experiment.
    """

    def __init__(self, canvas: Canvas) -> None:
        super().__init__(name="band_loss")
        grid = canvas.patch
        self.inside = canvas.inside
        self.tapers = grid.paper_taper(), cosine_taper(grid.shape, _RIM_TAPER)
        bands = np.digitize(grid.ell, LOSS_EDGES).ravel() - 1
        self.members = (bands[:, None] == np.arange(len(LOSS_EDGES) - 1)).astype(np.float32)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        truth, window, importance = ops.unstack(y_true, axis=-1)
        totals = ops.matmul(ops.reshape(importance[0], (1, -1)), self.members)
        weights = totals / self.members.sum(0)
        residual = self._band_power((y_pred[:, *self.inside] - truth) * window)
        scale = self._band_power(truth * window) + _NULL_FLOOR * ops.stop_gradient(residual)
        logs = ops.log(residual / scale)
        return ops.sum((logs[0] + _RIM_SHARE * logs[1]) * weights)

    def _band_power(self, maps: Tensor) -> Tensor:
        modes = hartley(*(maps * taper for taper in self.tapers))
        power = ops.stack([ops.reshape(ops.mean(m * m, axis=0), (-1,)) for m in modes])
        return ops.matmul(power, self.members) + 1e-30
