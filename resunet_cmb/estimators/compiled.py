"""Running a Keras network for several threads, compiled once for each shape of patch."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import keras
import numpy as np

from resunet_cmb.common.learning.devices import has_gpu

_CHOOSING = threading.Lock()
_MAPS_ON_A_GPU = 8


def compiled(model: keras.Model) -> "Compiled":
    """Every caller gets the same one, so that each shape is compiled once."""
    with _CHOOSING:
        return _cached(model, _MAPS_ON_A_GPU if has_gpu() else 1)


@dataclass(eq=False)
class _Call:
    inputs: Any
    kind: Hashable
    outputs: dict[str, np.ndarray] | None = None


class Compiled:
    """One call runs at a time, since XLA's FFTs can deadlock if calls overlap on a CPU.

    Those that have waited meanwhile then run together, in a batch that always has `size` maps.
    """

    def __init__(self, model: keras.Model, size: int) -> None:
        self._lock, self._waiting, self._size = threading.Lock(), list[_Call](), size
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

    def __call__(self, inputs: Any, kind: Hashable = None) -> dict[str, np.ndarray]:
        """Return the outputs for one map. Calls of one `kind` may share a batch."""
        own = _Call(inputs, kind)
        self._waiting.append(own)
        with self._lock:
            if own.outputs is None:
                others = [one for one in self._waiting[:] if one is not own and one.kind == kind]
                self._run([own, *others][: self._size])
        assert own.outputs is not None
        return own.outputs

    def _run(self, calls: list[_Call]) -> None:
        self._waiting.remove(calls[0])
        full = [calls[min(place, len(calls) - 1)].inputs for place in range(self._size)]
        outputs = self._function(keras.tree.map_structure(lambda *rows: np.stack(rows), *full))
        outputs = {name: np.asarray(maps) for name, maps in outputs.items()}
        for place, call in enumerate(calls):
            call.outputs = {name: maps[place] for name, maps in outputs.items()}
        for call in calls[1:]:
            self._waiting.remove(call)


_cached = lru_cache(maxsize=8)(Compiled)
