"""Trained harmonic filtering, which carries information across the holes before the U-Net."""

from functools import partial
from typing import Any

import numpy as np

from resunet_cmb.common import ops
from resunet_cmb.common.geometry import Lattice
from skyreconnet.network.transforms import KNOTS, Converter, transform_of

_LOG_REST_BIAS = 2.66  # log 4, for the quarter of the modes beyond the band, less E log χ²
PER_STEP = 3 * len(KNOTS)  # β, η and k
FEATURES, HIDDEN_UNITS = len(KNOTS) + 3, 32

# Saved weights are corrections to the values below, so changing one changes every saved model.
_HIDDEN_SCALE = 4  # divides the hidden units, so that early training moves the filters gently
_FIRST_LEVEL, _LEVEL_FALL = 1, 5  # ln of the assumed noise over the last knot's power, and its fall
_LEVEL_MARGIN = 1.3  # ln of the map's own noise over the least that is assumed
_MOST_LOG_RATIO = 10  # of noise to signal
_STEP = 1.8  # over the largest eigenvalue; without momentum, 2 would diverge
_FIRST_MOMENTUM, _MOMENTUM_RISE = 0.7, 0.15
_RATIO_REACH, _STEP_REACH, _MOMENTUM_REACH = 2, 1 / 2, 1 / 3  # of a unit output on ln k, ln η, β
_REST_FLOOR, _POWER_FLOOR = 1e-5, 1e-8  # of the map's variance, inside logarithms
# The typical value and spread of each feature, which bring it to order one.
_SHAPE, _LAST_POWER, _NOISE_OVER_LAST, _SEEN_SHARE = (0, 4), (-2, 2), (-1.5, 1), (0.75, 0.25)


class Descent:
    """Fit harmonic coefficients a to the seen pixels M d, by a fixed number of steps

        v ← β v + η (Yᵀ M (d - Y a) - k a),    a ← a + v.

    With k the ratio of noise to signal, this descends towards the conditional mean. Here β, η and
    k are functions of ℓ and of the step, which a small dense network adapts to the spectrum of
    the map. Each stage measures that spectrum anew. This is Polyak's heavy-ball method, and is
    ours, not the paper's. Maps and the mask M are [n, size], standardised to unit variance.
    """

    def __init__(self, grid: Lattice, steps: int, convert: Converter) -> None:
        self.steps, self.transform = steps, transform_of(grid, convert)

    def __call__(self, weights: list[Any], maps: Any, seen: Any, *, unroll: bool = False) -> Any:
        """`weights` has, for each stage, the kernels and biases of its two dense layers."""
        transform = self.transform
        data, mask = transform.arrange(maps), transform.arrange(seen)

        def step(settings: Any, index: Any, state: Any) -> Any:
            modes, velocity = state
            momentum, rate, shrinkage = map(transform.gains, ops.split(settings[index], 3, axis=1))
            pull = transform.analysis(mask * (data - transform.synthesis(modes)))
            velocity = momentum * velocity + rate * pull - shrinkage * modes
            return modes + velocity, velocity

        modes = transform.analysis(data)
        state, fill = (modes, ops.zeros_like(modes)), data
        progress = np.linspace(0, 1, len(weights) * self.steps, dtype="float32")
        for own, done in zip(weights, progress.reshape(len(weights), -1, 1, 1), strict=True):
            settings = self._settings(own, done, *self._describe(fill, state[0], seen))
            state = ops.repeat_steps(partial(step, settings), self.steps, state, unroll=unroll)
            fill = mask * data + (1 - mask) * transform.synthesis(state[0])
        return transform.restore(fill)

    def _settings(
        self, weights: Any, done: np.ndarray, log_power: Any, log_noise: Any, features: Any
    ) -> Any:
        """Return β, η and η k at the knots, [steps, n, 3 knots]."""
        hidden = ops.tanh(ops.matmul(features, weights[0]) + weights[1]) / _HIDDEN_SCALE
        learnt = ops.matmul(hidden, weights[2]) + weights[3]
        learnt = ops.transpose(ops.reshape(learnt, (-1, self.steps, PER_STEP)), (1, 0, 2))
        momentum, rate, shift = ops.split(learnt, 3, axis=2)
        # Untrained, the noise level falls from step to step towards the map's own.
        falling = log_power[:, -1:] + _FIRST_LEVEL - _LEVEL_FALL * done
        level = ops.logaddexp(falling, log_noise - _LEVEL_MARGIN)
        ratio = ops.exp(ops.minimum(level - log_power + _RATIO_REACH * shift, _MOST_LOG_RATIO))
        largest = self.transform.LARGEST_GAINS.astype("float32")
        rate = _STEP * ops.exp(_STEP_REACH * rate) / (ratio + largest)
        momentum = _MOMENTUM_REACH * momentum + (_FIRST_MOMENTUM + _MOMENTUM_RISE * done)
        return ops.concatenate([momentum, rate, rate * ratio], axis=2)

    def _describe(self, fill: Any, modes: Any, seen: Any) -> tuple[Any, Any, Any]:
        """Return the log spectrum, the log noise variance, and what the dense network reads."""
        transform = self.transform
        fill, modes = ops.stop_gradient(fill), ops.stop_gradient(modes)
        # What the harmonics cannot represent tells the level of noise and aliasing.
        modes = modes + transform.analysis(fill - transform.synthesis(modes))
        rest = transform.restore(fill - transform.synthesis(modes))
        log_noise = ops.sum(seen * ops.log(rest**2 + _REST_FLOOR), axis=1, keepdims=True)
        log_noise = log_noise / (ops.sum(seen, axis=1, keepdims=True) + 1e-6) + _LOG_REST_BIAS
        log_power = ops.log(transform.power(modes) + _POWER_FLOOR)
        end = log_power[:, -1:]
        seen_share = ops.mean(seen, axis=1, keepdims=True)
        raw = log_power - end, end, log_noise - end, seen_share
        typical = _SHAPE, _LAST_POWER, _NOISE_OVER_LAST, _SEEN_SHARE
        features = [(x - centre) / spread for x, (centre, spread) in zip(raw, typical, strict=True)]
        return log_power, log_noise, ops.concatenate(features, axis=1)
