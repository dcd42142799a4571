"""Running a saved functional model on NumPy, which starts in a hundredth of Keras's time."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from resunet_cmb.common import ops
from resunet_cmb.common.learning.archive import SavedNetwork


class SavedLayer(NamedTuple):
    config: dict[str, Any]
    network: SavedNetwork
    path: str  # of its weights

    @property
    def weights(self) -> list[np.ndarray]:
        return self.network.of_layer(self.path)

    def part(self, group: str, kind: str, number: int) -> list[np.ndarray]:
        """The weights of one of the layers that it keeps in a list."""
        return self.network.of_layer(f"{self.path}/{group}/{_numbered(kind, number)}")


Makers = Mapping[str, Callable[[SavedLayer], Callable[..., Any]]]
"""For each class of layer, what turns a saved one into a function of arrays."""


class SavedGraph:
    """Takes a list of arrays, like `predict_on_batch`. `own` has the layers that are not Keras's.

    It knows only the options of Keras's layers that our U-Net uses.
    """

    def __init__(self, network: SavedNetwork, own: Makers) -> None:
        makers, counts = {**_BUILT_IN, **own}, Counter[str]()
        self._inputs = [name for name, _, _ in network.config["input_layers"]]
        self._output = network.config["output_layers"][0]
        self._steps = []
        for layer in network.config["layers"]:
            kind = layer["class_name"]
            if kind == "InputLayer":
                continue
            if kind not in makers:
                raise ValueError(f"The model has a {kind} layer, which none of ours has.")
            saved = SavedLayer(layer["config"], network, f"layers/{_numbered(kind, counts[kind])}")
            counts[kind] += 1
            (node,) = layer["inbound_nodes"]
            self._steps.append((layer["name"], makers[kind](saved), node["args"]))

    def __call__(self, inputs: list[np.ndarray]) -> np.ndarray:
        made: dict[str, Any] = dict(zip(self._inputs, inputs, strict=True))

        def value(source: Any) -> Any:
            if isinstance(source, list):
                return [value(one) for one in source]
            name, _, place = source["config"]["keras_history"]
            return made[name] if isinstance(made[name], np.ndarray) else made[name][place]

        for name, function, sources in self._steps:
            made[name] = function(*value(sources))
        return made[self._output]


def _numbered(kind: str, number: int) -> str:
    """The name under which Keras stores the weights of the n-th layer of a class."""
    words = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", kind).lower()
    return f"{words}_{number}" if number else words


def _convolved(layer: SavedLayer, maps: np.ndarray) -> np.ndarray:
    """With "same" padding. In a flattened image each tap is one product of whole matrices."""
    (kernel, bias), rate = layer.weights, layer.config["dilation_rate"][0]
    size, (count, ny, nx, channels) = len(kernel), maps.shape
    reach = rate * (size - 1)
    around = reach // 2, reach - reach // 2
    padded = np.pad(maps, [(0, 0), around, around, (0, 0)])
    rows = padded.reshape(-1, channels)
    found = np.empty((len(rows), len(bias)), np.float32)
    within = found[: len(rows) - reach * (padded.shape[2] + 1)]
    within[:] = bias
    for y, x in np.ndindex(size, size):
        within += rows[rate * (y * padded.shape[2] + x) :][: len(within)] @ kernel[y, x]
    return found.reshape(count, *padded.shape[1:3], -1)[:, :ny, :nx]


def _batch_norm(layer: SavedLayer) -> Callable[..., Any]:
    gamma, beta, mean, variance = layer.weights
    scale = gamma / np.sqrt(variance + layer.config["epsilon"])
    return lambda maps: maps * scale + (beta - mean * scale)


def _leaky(slopes: np.ndarray, maps: np.ndarray) -> np.ndarray:
    return np.maximum(maps, 0) + slopes * np.minimum(maps, 0)


def _pooled(maps: np.ndarray) -> np.ndarray:
    return reduce(np.maximum, (maps[:, y::2, x::2] for y, x in np.ndindex(2, 2)))


def doubled(maps: Any) -> Any:
    return ops.repeat(ops.repeat(maps, 2, axis=1), 2, axis=2)


_BUILT_IN: Makers = {
    "Add": lambda _: partial(reduce, np.add),
    "BatchNormalization": _batch_norm,
    "Concatenate": lambda layer: partial(np.concatenate, axis=layer.config["axis"]),
    "Conv2D": lambda layer: partial(_convolved, layer),
    "MaxPooling2D": lambda _: _pooled,
    "PReLU": lambda layer: partial(_leaky, *layer.weights),
    "Reshape": lambda layer: lambda maps: maps.reshape(-1, *layer.config["target_shape"]),
    "UpSampling2D": lambda _: doubled,
}
