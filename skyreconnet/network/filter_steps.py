"""Trained harmonic filtering, which carries information across the holes before the U-Net."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from skyreconnet.network.layers import GridLayer, register
from skyreconnet.network.transforms import KNOTS, transform_of

_LOG_REST_BIAS = 2.66  # log 4, for the quarter of the modes beyond the band, less E log χ²
_PER_STEP = 3 * len(KNOTS)


@register
class FilterSteps(GridLayer):
    """Fit harmonic coefficients a to the seen pixels M d, by a fixed number of steps

        v ← β v + η (Yᵀ M (d - Y a) - k a),    a ← a + v.

    With k the ratio of noise to signal, this descends towards the conditional mean. Here β, η and
    k are functions of ℓ and of the step, which a small dense network adapts to the spectrum of
    the map. Each stage measures that spectrum anew.
    """

    def __init__(self, map_shape: Sequence[int], stages: int, steps: int, **kwargs: Any) -> None:
        super().__init__(map_shape, **kwargs)
        self.stages, self.steps = stages, steps
        self.transform = transform_of(self.grid)
        self.hidden = [keras.layers.Dense(32, "tanh") for _ in range(stages)]
        self.settings = [
            keras.layers.Dense(steps * _PER_STEP, kernel_initializer="zeros") for _ in range(stages)
        ]

    def build(self, maps_shape: Any, seen_shape: Any) -> None:
        for hidden, settings in zip(self.hidden, self.settings, strict=True):
            hidden.build((None, len(KNOTS) + 3))
            settings.build((None, hidden.units))

    def call(self, maps: Any, seen: Any, training: bool = False) -> Any:
        transform = self.transform
        data, mask = transform.arrange(maps), transform.arrange(seen)

        def step(state: Any, setting: Any) -> tuple[Any, Any]:
            modes, velocity = state
            momentum, rate, shrinkage = map(transform.gains, ops.split(setting, 3, axis=1))
            pull = transform.analysis(mask * (data - transform.synthesis(modes)))
            velocity = momentum * velocity + rate * pull - shrinkage * modes
            return (modes + velocity, velocity), None

        modes = transform.analysis(data)
        state, fill = (modes, ops.zeros_like(modes)), data
        for stage in range(self.stages):
            settings = self._settings(stage, *self._describe(fill, state[0], seen))
            # A loop compiles sooner, but TensorFlow cannot differentiate it under XLA.
            if training:
                for setting in ops.unstack(settings, self.steps):
                    state, _ = step(state, setting)
            else:
                state, _ = ops.scan(step, state, settings)
            fill = mask * data + (1 - mask) * transform.synthesis(state[0])
        return transform.restore(fill)

    def _settings(self, stage: int, log_power: Any, log_noise: Any, features: Any) -> Any:
        """Return β, η and η k at the knots, [steps, n, 3 knots]."""
        learnt = self.settings[stage](self.hidden[stage](features) / 4)
        learnt = ops.transpose(ops.reshape(learnt, (-1, self.steps, _PER_STEP)), (1, 0, 2))
        momentum, rate, shift = ops.split(learnt, 3, axis=2)
        done = np.linspace(0, 1, self.stages * self.steps, dtype="float32")
        done = ops.convert_to_tensor(done.reshape(self.stages, -1, 1, 1)[stage])
        # Untrained, the noise level falls from step to step towards the map's own.
        level = ops.logaddexp(log_power[:, -1:] + 1 - 5 * done, log_noise - 1.3)
        ratio = ops.exp(ops.minimum(level - log_power + 2 * shift, 10))
        largest = ops.convert_to_tensor(self.transform.LARGEST_GAINS.astype("float32"))
        rate = 1.8 * ops.exp(rate / 2) / (largest + ratio)
        return ops.concatenate([0.7 + 0.15 * done + momentum / 3, rate, rate * ratio], axis=2)

    def _describe(self, fill: Any, modes: Any, seen: Any) -> tuple[Any, Any, Any]:
        """Return the log spectrum, the log noise variance, and what the dense network reads."""
        transform = self.transform
        fill, modes = ops.stop_gradient(fill), ops.stop_gradient(modes)
        # What the harmonics cannot represent tells the level of noise and aliasing.
        modes = modes + transform.analysis(fill - transform.synthesis(modes))
        rest = transform.restore(fill - transform.synthesis(modes))
        log_noise = ops.sum(seen * ops.log(rest**2 + 1e-5), axis=1, keepdims=True)
        log_noise = log_noise / (ops.sum(seen, axis=1, keepdims=True) + 1e-6) + _LOG_REST_BIAS
        log_power = ops.log(transform.power(modes) + 1e-8)
        end = log_power[:, -1:]
        seen_share = ops.mean(seen, axis=1, keepdims=True)
        features = [(log_power - end) / 4, end / 2 + 1, log_noise - end + 1.5, 4 * seen_share - 3]
        return log_power, log_noise, ops.concatenate(features, axis=1)

    def compute_output_shape(self, maps_shape: Any, seen_shape: Any) -> Any:
        return maps_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "stages": self.stages, "steps": self.steps}
