"""What the libraries leave alone in the process that uses them."""

import gc
import multiprocessing
import os
import pickle
import signal
import tracemalloc

import numpy as np
import pytest

import resunet_cmb
import skyreconnet
from resunet_cmb.common.workers import ordered_map
from tests.helpers import run_python

FIRST_CALLS = """
import multiprocessing, os, random, sys, numpy
random.seed(1), numpy.random.seed(1)
before = random.getstate(), numpy.random.get_state()[1].tolist(), os.environ.get("XLA_FLAGS")
import resunet_cmb, skyreconnet
from pipelines.benchmarks.inpainting import masked_sky

def rotation(seed):
    sky = resunet_cmb.simulate(1.0, seed=seed)
    return resunet_cmb.reconstruct(sky.q, sky.u, 1.0).rotation

first = rotation(0)
skyreconnet.inpaint(masked_sky(64), method="network", check=False)
after = random.getstate(), numpy.random.get_state()[1].tolist(), os.environ.get("XLA_FLAGS")
assert before == after
assert not {"keras", "tensorflow", "jax"} & set(sys.modules)
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map(rotation, [0, 0]) == [first, first]
"""


def test_first_calls_are_silent_change_no_state_load_no_keras_and_survive_a_fork(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    done = run_python("-W", "ignore::DeprecationWarning", "-c", FIRST_CALLS, timeout=300)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_loading_a_keras_model_leaves_the_random_state():
    script = (
        "import random, resunet_cmb as r; state = random.getstate();"
        "r.load_model(r.shipped_model(1.0)); assert state == random.getstate()"
    )
    run_python("-c", script, check=True)


def test_results_can_be_pickled_and_still_work():
    sky = resunet_cmb.simulate(1.0, seed=3)
    maps = resunet_cmb.reconstruct(sky.q, sky.u, 1.0)
    copy = pickle.loads(pickle.dumps(maps))
    np.testing.assert_array_equal(copy.unbiased().kappa, maps.unbiased().kappa)

    image = np.random.default_rng(0).standard_normal((32, 32)).cumsum(0).cumsum(1)
    image[10:14, 10:14] = np.nan
    whole = np.random.default_rng(0).standard_normal(12 * 64**2)
    whole[:500] = np.nan
    for one, options in ((image, {}), (whole, {"method": "network", "check": False})):
        fill = skyreconnet.inpaint(one, samples=0, **options)
        np.testing.assert_array_equal(*(next(f.stream(1)) for f in (fill, _copied(fill))))


def _copied(result):
    return pickle.loads(pickle.dumps(result))


def test_new_shapes_of_map_soon_take_no_more_memory():
    sky, held = resunet_cmb.simulate(1.0, shape=128), []
    tracemalloc.start()
    for side in range(120, 60, -1):
        resunet_cmb.reconstruct(sky.q[:side], sky.u[:side], 1.0)
        if side % 20 == 1:
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[2] <= held[1] < 200e6


def large_result(number):
    """One worker dies while it is sending, since a pipe holds far less than this."""
    if number == 3:
        signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        signal.setitimer(signal.ITIMER_REAL, 0.03)
    return bytes(50_000_000)


def test_a_killed_worker_is_an_error_and_leaves_no_process_behind():
    with pytest.raises(ChildProcessError, match="was killed"):
        for _ in ordered_map(large_result, range(200), workers=2):
            pass
    assert not [one for one in multiprocessing.active_children() if "Spawn" in one.name]


def test_a_workers_error_reaches_the_caller():
    with pytest.raises(ValueError, match="invalid literal"):
        list(ordered_map(int, ["1", "x"], workers=2))
