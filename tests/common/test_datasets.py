import json
import os
import shutil
import signal
import subprocess
import sys
import time
from itertools import islice

import h5py
import numpy as np
import pytest

import resunet_cmb
from resunet_cmb.common.flat_skies import FIELDS
from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.io.datasets import open_dataset, write_dataset, writing
from resunet_cmb.evaluation.stored_skies import as_skies, open_skies
from resunet_cmb.simulation import dataset_recipe, make_simulator
from tests.helpers import GRID

SUFFIXES = [".h5", ".tfrecord"]
ONE = Experiment.of(1.0)


def recipe(count=20, seed=3, shape=16):
    return dataset_recipe(make_simulator(1.0, shape=shape), count=count, seed=seed)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(writing, "_CHUNK_BYTES", 3 * 6 * 16 * 16 * 4)


def test_formats_and_workers_give_the_same_batches(tmp_path):
    streams = []
    for suffix, workers in zip(SUFFIXES, (1, 2), strict=True):
        write_dataset(tmp_path / f"a{suffix}", *recipe(), workers=workers)
        batches = open_dataset(tmp_path / f"a{suffix}").batches("train", 5, seed=1, first_step=2)
        streams.append(list(batches.take(5).as_numpy_iterator()))
    np.testing.assert_equal(*streams)
    stored = open_dataset(tmp_path / "a.tfrecord").read(range(20))
    np.testing.assert_equal(stored, resunet_cmb.simulate(1.0, count=20, seed=3, shape=16)._asdict())


def test_each_pass_shuffles_the_training_split_alone(tmp_path):
    write_dataset(tmp_path / "a.h5", *recipe(), workers=1)
    data = open_dataset(tmp_path / "a.h5")
    first, second = (b["e"][:, 0, 0] for b in islice(data.arrays("train", 16, seed=0), 2))
    assert sorted(first) == sorted(second) == sorted(data.read(range(16))["e"][:, 0, 0])
    assert list(first) != list(second)
    np.testing.assert_equal(
        next(data.arrays("train", 16, seed=0, first_step=1))["e"][:, 0, 0], second
    )


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_interrupted_dataset_continues_where_it_stopped(tmp_path, suffix):
    (header, make), path, made = recipe(), tmp_path / f"a{suffix}", []

    def failing(index):
        if index == 10 and 10 not in made:
            made.append(index)
            raise KeyboardInterrupt
        made.append(index)
        return make(index)

    with pytest.raises(KeyboardInterrupt):
        write_dataset(path, header, failing, workers=1)
    assert not path.exists()
    with pytest.raises(ValueError, match="other settings"):
        write_dataset(path, *recipe(seed=4), workers=1)
    write_dataset(path, header, failing, workers=1)
    assert made.count(0) == 1
    np.testing.assert_equal(open_dataset(path).read([9, 19])["q"], [make(9)["q"], make(19)["q"]])
    assert os.listdir(tmp_path) == [path.name]


def test_a_killed_command_leaves_no_dataset_and_resumes_to_the_same(tmp_path):
    path = tmp_path / "a.h5"
    line = [sys.executable, "-m", "pipelines.simulate", "--noise", "1", "--count", "170"]
    line += ["--periodic", "--workers", "1", "--out", str(path)]
    with subprocess.Popen(line) as job:
        while not (tmp_path / "a.h5.partial" / "progress.json").exists() and job.poll() is None:
            time.sleep(0.005)
        job.send_signal(signal.SIGKILL)
    assert not path.exists()
    assert "Continuing" in subprocess.run(line, check=True, capture_output=True, text=True).stdout
    expected = resunet_cmb.simulate(1.0, count=170, periodic=True)
    np.testing.assert_equal(open_dataset(path).read(range(170)), expected._asdict())


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("kept", [0.0, 0.01, 0.97])
def test_a_truncated_file_is_refused(tmp_path, suffix, kept):
    path = tmp_path / f"a{suffix}"
    write_dataset(path, *recipe(), workers=1)
    os.truncate(path, int(kept * path.stat().st_size))
    with pytest.raises(ValueError, match="truncated"):
        open_dataset(path)


def test_a_newer_format_and_another_experiment_are_refused(tmp_path):
    path = tmp_path / "a.h5"
    write_dataset(path, *recipe(3, shape=128), workers=1)
    with pytest.raises(ValueError, match="simulated at 1 µK"):
        open_skies(path, Experiment.of(2.0), FIELDS, untapered=True)
    shutil.copy(path, tmp_path / "b.h5")
    with h5py.File(tmp_path / "b.h5", "r+") as file:
        file.attrs["header"] = json.dumps(json.loads(file.attrs["header"]) | {"format_version": 2})
    with pytest.raises(ValueError, match="Upgrade"):
        open_dataset(tmp_path / "b.h5")


def test_a_dataset_larger_than_the_disk_is_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match="GB free"):
        write_dataset(tmp_path / "a.h5", *recipe(10**13))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(("save", "u_sign"), [(np.savez, 1), (np.savez_compressed, -1)])
def test_the_authors_files_come_out_in_our_conventions(tmp_path, save, u_sign):
    skies, taper = resunet_cmb.simulate(1.0, count=5, periodic=True), GRID.paper_taper()
    names = ("q_obs", "u_obs", "tru_cbfringe", "tru_kappa", "tru_tau", "e_prim")
    factors = (1, u_sign, u_sign * 180 / np.pi, 1, 1, 1)
    theirs = {
        n: (m * taper * f)[:, ::-1].copy() for n, m, f in zip(names, skies, factors, strict=True)
    }
    save(tmp_path / "a.npz", **theirs)
    data = open_skies(tmp_path / "a.npz", ONE, FIELDS, untapered=False)
    for found, expected in zip(as_skies(data, data.read(range(5))), skies, strict=True):
        np.testing.assert_allclose(found * taper, expected * taper, 1e-5)
    with pytest.raises(ValueError, match="tapered"):
        open_skies(tmp_path / "a.npz", ONE, FIELDS, untapered=True)
    with pytest.raises(ValueError, match="not from this experiment"):
        open_skies(tmp_path / "a.npz", Experiment.of(2.0), FIELDS, untapered=False)


def test_an_authors_file_whose_e_is_of_other_skies_is_refused(tmp_path):
    skies = resunet_cmb.simulate(1.0, count=4, periodic=True)
    np.savez(tmp_path / "a.npz", q_obs=skies.q, u_obs=skies.u, e_prim=skies.e[::-1].copy())
    with pytest.raises(ValueError, match="whichever their signs"):
        open_dataset(tmp_path / "a.npz")


@pytest.mark.parametrize("tapered", [False, True])
def test_a_users_own_arrays_are_read_and_a_taper_is_noticed(tmp_path, tapered):
    skies = resunet_cmb.simulate(1.0, count=4)
    with h5py.File(tmp_path / "own.hdf5", "w") as file:
        for name, maps in skies._asdict().items():
            file[name.upper()] = maps.astype(float) * (GRID.paper_taper() if tapered else 1)
    data = open_skies(tmp_path / "own.hdf5", ONE, FIELDS, untapered=False)
    assert data.header.tapered == tapered
    np.testing.assert_allclose(
        as_skies(data, data.read([2])).e[0, 9:-9, 9:-9], skies.e[2, 9:-9, 9:-9], 1e-5
    )
