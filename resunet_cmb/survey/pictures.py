"""The picture that `pipelines.reconstruct` writes beside its maps."""

import math
from typing import Any

import numpy as np

from resunet_cmb.common.figure_files import literal, picture
from resunet_cmb.common.outputs import PathLike
from resunet_cmb.evaluation.pictures import LABELS, shown
from resunet_cmb.reconstruction import Reconstruction
from resunet_cmb.survey.map_files import PLANES
from resunet_cmb.survey.tiling import axes_at, from_plane

_SIDE = 700  # the most pixels drawn along a panel


def draw_maps(path: PathLike, maps: Reconstruction, title: str) -> None:
    """Images are drawn as the file holds them, and HEALPix maps about their middle."""
    index: Any
    if maps.window.ndim == 1:
        index, extent, unit = *_healpix_view(maps.window), "deg"
    else:
        stride = math.ceil(max(maps.window.shape) / _SIDE)
        index, unit = np.s_[::stride, ::stride], "pixels"
        extent = 0, maps.window.shape[1], 0, maps.window.shape[0]
    window = np.asarray(maps.window)[index]
    height = 3.0 * np.clip(window.shape[0] / window.shape[1], 0.4, 1.3)
    with picture(path, (12.5, 2 * height + 1.2)) as figure:
        figure.suptitle(literal(title))
        for axes, name in zip(figure.subplots(2, 3).flat, PLANES, strict=True):
            if getattr(maps, name) is None:
                axes.set_axis_off()
                continue
            if name == "window":
                image = axes.imshow(window, extent=extent, cmap="gray", vmin=0, vmax=1)
            else:
                values = np.where(
                    window > 0, shown(name, np.asarray(getattr(maps, name))[index]), np.nan
                )
                middle = np.nanmean(values) if name == "alpha" else 0
                limit = np.nanpercentile(abs(values - middle), 99.5)
                image = axes.imshow(values, extent=extent, vmin=middle - limit, vmax=middle + limit)
                axes.set_facecolor("0.8")
            axes.set(xlabel=f"x [{unit}]", ylabel=f"y [{unit}]")
            figure.colorbar(image, ax=axes, label=LABELS.get(name, name), shrink=0.85)


def _healpix_view(window: np.ndarray) -> tuple[np.ndarray, tuple[float, ...]]:
    """Pixel numbers on a stereographic grid, or in longitude and latitude for over a hemisphere."""
    import ducc0

    nside = math.isqrt(window.size // 12)
    base = ducc0.healpix.Healpix_Base(nside, "RING")
    seen = np.flatnonzero(window)
    vectors = base.pix2vec(seen[:: max(len(seen) // 20_000, 1)]).T
    axes = axes_at(vectors.mean(1))
    height, *sideways = axes @ vectors
    if height.min() < 0:
        theta, phi = np.meshgrid(
            np.linspace(np.pi, 0, _SIDE // 2), np.linspace(2 * np.pi, 0, _SIDE), indexing="ij"
        )
        return base.ang2pix(np.stack([theta, phi], -1)), (360, 0, -90, 90)
    reach = 1.03 * abs(2 * np.array(sideways) / (1 + height)).max()
    y, x = np.meshgrid(*[np.linspace(-reach, reach, _SIDE)] * 2, indexing="ij")
    directions = np.tensordot(from_plane(y, -x), axes, (0, 0))
    return base.vec2pix(directions), tuple(math.degrees(reach) * sign for sign in (-1, 1, -1, 1))
