"""Running a Keras network from several threads, compiled once for each shape of patch."""

import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import keras
import numpy as np

from resunet_cmb.common.xla import CALLS_MAY_OVERLAP

_CHOOSING = threading.Lock()


def compiled(model: keras.Model) -> "_Compiled":
    """Every caller gets the same one, so that each shape is compiled once."""
    with _CHOOSING:
        return _cached(model)


class _Compiled:
    """Runs a model on one map at a time, from any thread, so that no batch size compiles anew."""

    def __init__(self, model: keras.Model) -> None:
        self._lock, self._shapes = threading.Lock(), set[tuple[int, ...]]()
        self._function: Callable[[Any], Any]
        if keras.backend.backend() == "jax":
            import jax

            call = jax.jit(lambda weights, x: model.stateless_call(*weights, x)[0])
            groups = model.trainable_variables, model.non_trainable_variables
            self._function = lambda x: call([[v.value for v in group] for group in groups], x)
        else:
            import tensorflow as tf

            # Without XLA, oneDNN's fused convolutions can be 300 times slower on AVX2.
            self._function = tf.function(lambda x: model(x), jit_compile=True, autograph=False)

    def __call__(self, inputs: Any, shape: tuple[int, ...]) -> dict[str, np.ndarray]:
        if CALLS_MAY_OVERLAP and shape in self._shapes:
            outputs = self._function(inputs)
        else:
            with self._lock:
                outputs = self._function(inputs)
                outputs = {name: np.asarray(maps) for name, maps in outputs.items()}
                self._shapes.add(shape)
        return {name: np.asarray(maps)[0] for name, maps in outputs.items()}


_cached = lru_cache(maxsize=8)(_Compiled)
