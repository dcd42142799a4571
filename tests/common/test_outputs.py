import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from resunet_cmb.common.outputs import claim
from tests.helpers import run_python

WRITER = """
import sys, time
from resunet_cmb.common.outputs import atomic_write, claim
with claim("out.fits", overwrite=False), atomic_write("out.fits") as partial:
    partial.write_text("half")
    print("writing", flush=True)
    time.sleep(60)
"""
# Past this limit a write fails as on a full disk, which a test cannot mount.
LIMITED = """
import resource, runpy, signal, sys
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""
EXAMPLE = Path(__file__).parents[2] / "data" / "example_sky.fits"


def test_a_running_job_keeps_its_output_and_a_killed_one_is_cleaned_up_after(tmp_path):
    line = [sys.executable, "-c", WRITER]
    with subprocess.Popen(line, cwd=tmp_path, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        with (
            pytest.raises(ValueError, match="Another job"),
            claim(tmp_path / "out.fits", overwrite=True),
        ):
            pass
        assert len(list(tmp_path.glob(".partial-*"))) == 1
        job.send_signal(signal.SIGKILL)
    with claim(tmp_path / "out.fits", overwrite=False):
        pass
    assert not os.listdir(tmp_path)


def test_a_job_that_writes_nothing_leaves_no_folder(tmp_path):
    with claim(tmp_path / "a" / "b" / "one.csv", tmp_path / "a" / "b" / "two.csv", overwrite=False):
        pass
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "line",
    [
        f"inpaint {EXAMPLE} --out out.fits",
        "simulate --noise 1 --count 3 --workers 1 --out out.h5",
        "simulate --noise 1 --count 3 --workers 1 --out out.tfrecord",
    ],
    ids=["fits", "hdf5", "tfrecord"],
)
def test_a_full_disk_is_named(tmp_path, line):
    result = run_python("-c", LIMITED, *f"pipelines.{line}".split(), cwd=tmp_path)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("Error: The disk is full")
    assert not (tmp_path / line.split()[-1]).exists()
