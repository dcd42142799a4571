"""A calibration that is kept in a file: killed, spread over ranks, and used for other maps."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

import resunet_cmb
from pipelines import reconstruct
from resunet_cmb.common.geometry import Flat
from tests.resunet_cmb.test_publishing import CMB, estimate, striped, white
from tests.resunet_cmb.test_real_skies import dust_power, gaussian_field

SHAPE = (64, 560)  # two tiles
RESULTS = ("s.csv", "s_covariance.csv", "s_amplitude.json")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The folder of a whole run on splits, and its arguments for any other folder."""
    folder = tmp_path_factory.mktemp("unbroken")
    sky = resunet_cmb.simulate(0.0, 1.4, shape=SHAPE)
    splits = sky.q + 1j * sky.u + 2**0.5 * white(0, 2, shape=SHAPE)
    for name, maps in zip(("coadd", "first", "second"), [splits.mean(0), *splits], strict=True):
        np.save(folder / f"{name}.npy", [maps.real, maps.imag])
    np.save(folder / "tracer.npy", sky.kappa)

    def words(out):
        return (
            f"{folder}/coadd.npy --splits {folder}/first.npy {folder}/second.npy --pixel 2.34375 "
            f"--unit uK --beam 1.4 --quadratic --simulations 20 --out {out}/fields.fits "
            f"--spectra {out}/s.csv --calibration {out}/c.h5 --sacc {out}/sacc.fits"
        ).split()

    cross = f"--tracer {folder}/tracer.npy --cross-spectrum {folder}/cross.csv".split()
    reconstruct.main([*words(folder), *cross])
    return folder, words


def test_the_command_writes_checks_amplitudes_and_a_cross_spectrum(unbroken):
    folder, _ = unbroken
    found = json.loads((folder / "s_amplitude.json").read_text())
    assert min(found["checks"].values()) > 1e-3
    assert len(found["checks"]) == 5
    assert abs(found["lensing_amplitude"]["value"] - 1) < 3 * found["lensing_amplitude"]["sigma"]
    cross = np.genfromtxt(folder / "cross.csv", delimiter=",", names=True)
    assert np.sum(cross["cl"] / cross["sigma"]) > 20
    assert (folder / "s_checks.png").exists()


def test_a_killed_calibration_goes_on_to_the_same_result(unbroken, tmp_path):
    folder, words = unbroken
    script = (
        "from resunet_cmb.spectra import calibration_file as c; from pipelines import reconstruct;"
        "c._LEAST_PAUSE = c._PAUSE_PER_WRITE = 0; reconstruct.main()"
    )

    def jobs_done():
        with h5py.File(tmp_path / "c.h5", locking=False) as file:
            return file.attrs["done"]

    with subprocess.Popen([sys.executable, "-c", script, *words(tmp_path)]) as job:
        while job.poll() is None and not ((tmp_path / "c.h5").exists() and jobs_done() > 22):
            time.sleep(0.02)
        job.kill()
    assert 22 < jobs_done() < 40
    with pytest.raises(ValueError, match="unfinished"):
        reconstruct.main([str(folder / "coadd.npy"), *words(tmp_path)[4:]])
    reconstruct.main(words(tmp_path))
    for name in RESULTS:
        assert (tmp_path / name).read_text() == (folder / name).read_text()


def test_two_working_ranks_give_the_same_result(unbroken, tmp_path):
    folder, words = unbroken
    launcher = [shutil.which("mpiexec", path=Path(sys.executable).parent), "-n", "3"]
    python = [sys.executable, "-m", "mpi4py.futures", "-m", "pipelines.reconstruct", "--mpi"]
    subprocess.run([*launcher, *python, *words(tmp_path)], check=True, timeout=300)
    for name in (*RESULTS, "fields.fits"):
        assert (tmp_path / name).read_bytes() == (folder / name).read_bytes()


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    """A dusty, striped map, its bands, and the calibration that its splits gave."""
    path = tmp_path_factory.mktemp("calibrated") / "c.h5"
    dust = gaussian_field(dust_power(Flat().ell, 0.2), 0, Flat())
    splits = CMB[0] + dust + 2**0.5 * striped(0, 2)
    maps = estimate(splits.mean(0), splits)
    return (
        splits.mean(0),
        maps.spectra(simulations=14, edges=[50, 400, 900], calibration=path),
        path,
    )


def test_other_maps_go_through_just_what_the_first_did(calibrated):
    sky, expected, path = calibrated
    before = path.read_bytes()
    batch = np.array([CMB[1] + sky - CMB[0], sky])
    other, same = estimate(batch).spectra(calibration=path)
    np.testing.assert_allclose(same.cl, expected.cl, rtol=1e-6)
    np.testing.assert_array_equal(other.windows, expected.windows)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("observed", "asked", "message"),
    [
        ({"mask": np.indices((128, 128))[0] > 3}, {}, "another mask"),
        ({"harden": False}, {}, "another model"),
        ({"stripes": (10, 0)}, {}, "another instrument"),
        ({"pixel": 2.3}, {}, "other pixels"),
        ({}, {"simulations": 20}, "other `simulations`, 14"),
        ({}, {"edges": [50, 900]}, "other `edges`"),
    ],
)
def test_a_calibration_is_refused_for_anything_else(calibrated, observed, asked, message):
    sky, _, path = calibrated
    with pytest.raises(ValueError, match=message):
        estimate(sky, **observed).spectra(calibration=path, **asked)


def test_a_file_that_is_no_calibration_of_ours_is_refused_and_kept(calibrated, tmp_path):
    sky, _, path = calibrated
    with pytest.raises(ValueError, match="instrument with a noise of"):
        estimate(sky + 5 * white(1)).spectra(calibration=path)
    (tmp_path / "notes.h5").write_text("notes")
    with pytest.raises(ValueError, match="not a calibration"):
        estimate(sky).spectra(calibration=tmp_path / "notes.h5")
    assert (tmp_path / "notes.h5").read_text() == "notes"
    with h5py.File(shutil.copy(path, tmp_path), "r+") as file:
        file.attrs["format_version"] = 3
    with pytest.raises(ValueError, match="newer release"):
        estimate(sky).spectra(calibration=tmp_path / path.name)
