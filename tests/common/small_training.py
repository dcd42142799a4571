"""Fits a small model through the shared fit path. As a script, on the devices that it is given."""

import json
import sys
from itertools import count
from pathlib import Path

import numpy as np

from resunet_cmb.common.learning.devices import Devices
from resunet_cmb.common.learning.recipe import Schedule


def batch(step):
    x, noise = np.random.default_rng(step).standard_normal((2, 32, 3), np.float32)
    return x, np.tanh(x @ np.array([[1], [-2], [0.5]], np.float32)) + 0.2 * noise[:, :1]


def train(folder, devices=None, epochs=12, schedule=None, **options):
    devices = devices or Devices()
    with devices.scope():
        import keras

        from resunet_cmb.common.learning.fit import fit

        keras.utils.set_random_seed(0)
        layers = [keras.Input((3,)), keras.layers.Dense(6, "tanh"), keras.layers.Dense(1)]
        model = keras.Sequential(layers)
        model.compile(keras.optimizers.Adam(0.05), "mse")
        history = fit(
            model,
            lambda first: map(batch, count(first + 100)),
            [batch(0), batch(1)],
            Schedule(epochs, 10, **schedule or {"anneal": True}),
            Path(folder),
            devices=devices,
            **options,
        )
    return model, history


def replicas(variable):
    value = variable.value
    if hasattr(value, "addressable_shards"):
        return [np.asarray(shard.data) for shard in value.addressable_shards]
    return [part.numpy() for part in getattr(value, "values", [value])]


if __name__ == "__main__":
    model, history = train(sys.argv[1], Devices(**json.loads(sys.argv[2])))
    weights = [copy.ravel().tolist() for copy in replicas(model.weights[0])]
    print(json.dumps({"weights": weights, "val_loss": history[-1]["val_loss"]}))
