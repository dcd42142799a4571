"""`keras.ops`, which NumPy stands in for when no argument is a tensor.

So a network's arithmetic is written once. Keras trains it, and NumPy runs it with nothing to load
or compile.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from scipy.special import expit

Tensor = Any
_PLAIN = np.ndarray, np.generic, int, float, str


def is_numpy(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(is_numpy, value))
    return isinstance(value, _PLAIN) or callable(value)


def _fori_loop(start: int, stop: int, body: Callable[[int, Any], Any], state: Any) -> Any:
    for index in range(start, stop):
        state = body(index, state)
    return state


def repeat_steps(body: Callable[[Any, Any], Any], count: int, state: Any, *, unroll: bool) -> Any:
    """A loop compiles several times sooner, and its unrolled form has the faster gradient."""
    return (_fori_loop if unroll else _operation("fori_loop"))(0, count, body, state)


def _average_pool(maps: np.ndarray, size: int) -> np.ndarray:
    count, ny, nx, channels = maps.shape
    return maps.reshape(count, ny // size, size, nx // size, size, channels).mean((2, 4))


_UNLIKE_NUMPY: dict[str, Callable[..., Any]] = {
    "average_pool": _average_pool,
    "cast": np.astype,
    "einsum": lambda *arguments: np.einsum(*arguments, optimize=True),
    "fori_loop": _fori_loop,
    "inv": np.linalg.inv,
    "sigmoid": expit,
    "stop_gradient": lambda array: array,
}


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return _operation(name)


@cache
def _operation(name: str) -> Callable[..., Any]:
    def either(*arguments: Any, **options: Any) -> Any:
        if is_numpy(arguments):
            return (_UNLIKE_NUMPY.get(name) or getattr(np, name))(*arguments, **options)
        from keras import ops

        return getattr(ops, name)(*arguments, **options)

    return either
