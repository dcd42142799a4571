"""TensorFlow picks oneDNN's kernels by itself on newer CPUs. The other tests run without them."""

import csv
import math
import os

from tests.helpers import run_python

PAPER = "--noise 0 --preset paper --width 8 --batch-size 4 --skies 20 --test-skies 3"


def test_the_papers_network_trains_with_onednn(tmp_path):
    line = f"-m pipelines.train_resunet {PAPER} --epochs 1 --steps-per-epoch 2".split()
    run = run_python(*line, "--out", tmp_path, env=os.environ | {"TF_ENABLE_ONEDNN_OPTS": "1"})
    assert run.returncode == 0, run.stderr
    (row,) = csv.DictReader((tmp_path / "history.csv").read_text().splitlines())
    assert math.isfinite(float(row["loss"]))
