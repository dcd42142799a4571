"""Trained networks as estimators, each compiled once for a shape of patch."""

import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import keras
import numpy as np

from resunet_cmb.common.experiment import Curve
from resunet_cmb.common.flat_simulation import FIELDS
from resunet_cmb.common.flat_sky import cosine_ramp
from resunet_cmb.common.spectra import Spectra
from resunet_cmb.common.xla import CALLS_MAY_OVERLAP
from resunet_cmb.networks.canvas import Canvas
from resunet_cmb.networks.guide import table_ell
from resunet_cmb.networks.guided import GuidedNetwork
from resunet_cmb.patches import Estimate, Gains, Patch

_LEAST_RECOVERED = 1e-6
_ROLL_OFF = 0.15


class _Compiled:
    """Runs a model on one map at a time, from any thread, so that no batch size compiles anew."""

    def __init__(self, model: keras.Model, *, xla: bool) -> None:
        self._lock, self._shapes = threading.Lock(), set[tuple[int, ...]]()
        self._function: Callable[[Any], Any]
        if keras.backend.backend() == "jax":
            import jax

            call = jax.jit(lambda weights, x: model.stateless_call(*weights, x)[0])
            groups = model.trainable_variables, model.non_trainable_variables
            self._function = lambda x: call([[v.value for v in group] for group in groups], x)
        else:
            import tensorflow as tf

            self._function = tf.function(lambda x: model(x), jit_compile=xla, autograph=False)

    def __call__(self, inputs: Any, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
        if CALLS_MAY_OVERLAP and shape in self._shapes:
            outputs = self._function(inputs)
        else:
            with self._lock:
                outputs = self._function(inputs)
                outputs = {name: np.asarray(maps) for name, maps in outputs.items()}
                self._shapes.add(shape)
        return {name: np.asarray(maps)[0] for name, maps in outputs.items()}


class GuidedEstimator:
    def __init__(self, network: GuidedNetwork, spectra: Spectra) -> None:
        self.network, self.spectra = network, spectra
        self._run = _Compiled(network, xla=True)

    def __call__(self, qu: np.ndarray, patch: Patch) -> Estimate:
        canvas, inputs, window = _inputs(self, patch)
        padded = np.pad(qu.astype(np.float32, copy=False), [*canvas.margins, (0, 0)])
        fields = self._run({"qu": padded[None], **inputs}, canvas.shape)
        return Estimate(fields, canvas.margins[0][0], window, window)

    def rough_gains(self, patch: Patch) -> Gains:
        guide = self.network.guide(patch.experiment, self.spectra)
        e_odds = np.exp(guide.e_log_odds[-1].astype(float))
        recovered = [*(1 - guide.unknown[-1].astype(float)), e_odds / (1 + e_odds)]
        ell = table_ell(patch.grid.pixel)
        kept = cosine_ramp(1 + (1 - ell / patch.highest_mode) / _ROLL_OFF)
        return {
            name: Curve.of(ell, kept * (share > _LEAST_RECOVERED) / share.clip(_LEAST_RECOVERED))
            for name, share in zip(FIELDS, recovered, strict=True)
        }

    def rotation_noise(self, patch: Patch) -> float:
        level = round(patch.mean_variance(patch.seen) ** 0.5, 1)
        guide = self.network.guide(patch.experiment.with_noise_times(level), self.spectra)
        return float(guide.error[-1, 0, 0] / max(1 - guide.unknown[-1, 0, 0], _LEAST_RECOVERED))


@lru_cache(maxsize=4)
def _inputs(estimator: GuidedEstimator, patch: Patch) -> tuple[Canvas, dict[str, Any], np.ndarray]:
    canvas = Canvas(patch.grid, patch.periodic)
    weights = canvas.weights(None if patch.depth is None else np.minimum(patch.depth, 1))
    guide = estimator.network.guide(patch.experiment, estimator.spectra)
    inputs = {"weights": weights[None], **guide.for_batch(1)}
    tensors = {name: keras.ops.convert_to_tensor(array) for name, array in inputs.items()}
    return canvas, tensors, canvas.window(weights)


class PaperEstimator:
    def __init__(self, model: keras.Model, spectra: Spectra) -> None:
        self.spectra = spectra
        self._run = _Compiled(model, xla=False)

    def __call__(self, qu: np.ndarray, patch: Patch) -> Estimate:
        fields = self._run(qu[None].astype(np.float32, copy=False), qu.shape)
        taper = patch.grid.paper_taper()
        return Estimate(fields, 0, taper, np.ones_like(taper))

    def rough_gains(self, patch: Patch) -> Gains:
        return {}

    def rotation_noise(self, patch: Patch) -> float:
        return np.nan
