import subprocess
import sys

import numpy as np

from resunet_cmb.common.geometry import Flat
from resunet_cmb.evaluation.scoring import Scores

GRID = Flat()


def run_python(*arguments, **options):
    line = [sys.executable, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, **options)


def correlation(first, second):
    return np.corrcoef(np.ravel(first), np.ravel(second))[0, 1]


def relative_difference(first, second):
    return np.std(np.asarray(first) - np.asarray(second)) / np.std(np.asarray(second))


def scores_of(truth, estimate, window=1.0):
    """The paper's scores of batches of one field, under the name "field"."""
    scores, taper = Scores(GRID), GRID.paper_taper()
    for true, found in zip(truth, estimate, strict=True):
        scores.add({"field": true * window * taper}, {"field": found * taper})
    return scores


def mean_power(maps, edges, grid=GRID):
    modes = np.fft.fft2(maps)
    return grid.band_mean(grid.cross_power(modes, modes).mean(0), edges)


def band_means(curve, edges, grid=GRID):
    return grid.band_mean(grid.on_modes(curve), edges)
