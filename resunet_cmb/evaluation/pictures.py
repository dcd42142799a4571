"""Panels of maps and of spectra, for the commands' pictures and the paper's figures."""

from typing import TYPE_CHECKING, Any

import numpy as np

from resunet_cmb.common.figure_files import picture
from resunet_cmb.common.flat_simulation import FIELDS, Sky
from resunet_cmb.common.flat_sky import Grid
from resunet_cmb.common.outputs import PathLike
from resunet_cmb.patches import Estimate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LABELS = {"alpha": "α [deg]", "kappa": "κ", "tau": "τ", "e": "E [µK]", "b": "B [µK]"}


def shown(name: str, maps: np.ndarray) -> np.ndarray:
    """The field in the unit of its label."""
    return np.degrees(maps) if name == "alpha" else maps


def show_patch(axes: "Axes", maps: np.ndarray, pixel: float, limit: float) -> Any:
    ny, nx = np.array(maps.shape) * pixel / 60
    return axes.imshow(maps, vmin=-limit, vmax=limit, extent=(0, nx, 0, ny))


def draw_summary(path: PathLike, title: str, sky: Sky, estimate: Estimate, grid: Grid) -> None:
    """Truth, estimate and residual of each field, on one scale."""
    found = estimate.on_patch()
    names = [name for name in FIELDS if name in found]
    with picture(path, (8.5, 2.45 * len(names) + 0.4)) as figure:
        figure.suptitle(title)
        panels = figure.subplots(len(names), 3, sharex=True, sharey=True)
        for name, row in zip(names, panels, strict=True):
            truth = shown(name, getattr(sky, name) * estimate.window)
            maps = truth, shown(name, found[name]), truth - shown(name, found[name])
            limit = float(np.percentile(abs(truth), 99.5)) or 1.0
            images = [show_patch(a, m, grid.pixel, limit) for a, m in zip(row, maps, strict=True)]
            figure.colorbar(images[0], ax=row, label=LABELS[name])
            row[0].set_ylabel("y [deg]")
        for column, heading in zip(panels.T, ("truth", "estimate", "residual"), strict=True):
            column[0].set_title(heading)
            column[-1].set_xlabel("x [deg]")
