import json
import os
import socket
import subprocess
import sys

import keras
import numpy as np
import pytest

from resunet_cmb.common.learning.muon import ConvolutionMuon
from tests.common import small_training
from tests.common.small_training import batch, train

RESTLESS = {"plateau_patience": 1, "stop_patience": 50}


class Killed(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 9:
            raise KeyboardInterrupt


def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path):
    whole, expected = train(tmp_path / "whole", epochs=16, schedule=RESTLESS)
    assert expected[8]["learning_rate"] < expected[0]["learning_rate"]
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, epochs=16, schedule=RESTLESS, callbacks=[Killed()], settings={"seed": 1})
    with pytest.raises(ValueError, match="other settings: seed"):
        train(tmp_path, resume=True, settings={"seed": 2})
    resumed, history = train(
        tmp_path, epochs=16, schedule=RESTLESS, resume=True, settings={"seed": 1}
    )
    assert history == expected
    np.testing.assert_equal(resumed.get_weights(), whole.get_weights())


def test_a_run_goes_on_across_jobs_that_are_shorter_than_an_epoch(tmp_path):
    whole, expected = train(tmp_path / "whole", epochs=3)
    for _ in range(12):  # each takes one step
        train(tmp_path, epochs=3, schedule={"anneal": True, "minutes": 1e-9}, resume=True)
    resumed, history = train(tmp_path, epochs=3, resume=True)
    assert [row["val_loss"] for row in history] == [row["val_loss"] for row in expected]
    np.testing.assert_equal(resumed.get_weights(), whole.get_weights())


def test_muon_steps_every_direction_of_a_kernel_alike():
    kernel = keras.Variable(np.zeros((3, 3, 4, 6), np.float32))
    gradient = np.random.default_rng(0).normal(size=kernel.shape) * np.geomspace(1, 30, 6)
    ConvolutionMuon(1.0).apply([keras.ops.convert_to_tensor(gradient, "float32")], [kernel])
    left, _, right = np.linalg.svd(gradient.reshape(-1, 6), full_matrices=False)
    along = np.diag(left.T @ -kernel.numpy().reshape(-1, 6) @ right.T)
    assert 0 < along.max() < 2 * along.min()


def test_training_stops_early_at_its_best_weights(tmp_path):
    model, history = train(tmp_path, epochs=200, schedule={"stop_patience": 2})
    losses = [row["val_loss"] for row in history]
    assert np.argmin(losses) == len(losses) - 3
    x, y = (np.concatenate(parts) for parts in zip(batch(0), batch(1), strict=True))
    assert model.evaluate(x, y, verbose=0) == pytest.approx(min(losses), 1e-4)


def run_together(folder, backend, *device_options):
    line = [sys.executable, small_training.__file__, str(folder)]
    environment = os.environ | {"KERAS_BACKEND": backend}
    jobs = [
        subprocess.Popen([*line, json.dumps(options)], stdout=subprocess.PIPE, env=environment)
        for options in device_options
    ]
    try:
        return [json.loads(job.communicate(timeout=240)[0].splitlines()[-1]) for job in jobs]
    finally:
        for job in jobs:
            job.kill()


def test_two_logical_devices_train_as_one(tmp_path):
    _, history = train(tmp_path / "one")
    (two,) = run_together(tmp_path, keras.backend.backend(), {"count": 2})
    assert len(two["weights"]) == 2
    assert two["weights"][0] == two["weights"][1]
    assert two["val_loss"] == pytest.approx(history[-1]["val_loss"], 0.05)


def test_two_processes_train_as_one(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        cluster = {"coordinator": f"127.0.0.1:{free.getsockname()[1]}", "processes": 2}
    first, second = run_together(tmp_path, "jax", *(cluster | {"process_id": n} for n in (0, 1)))
    (alone,) = run_together(tmp_path / "one", "jax", {})
    assert first["weights"] == second["weights"]
    assert first["val_loss"] == pytest.approx(alone["val_loss"], 0.05)
