"""The pictures that the commands write beside their results."""

from typing import TYPE_CHECKING, Any

import numpy as np

from resunet_cmb.common.figure_files import (
    BLACK,
    BLUE,
    DIVERGING,
    GREY,
    VERMILION,
    literal,
    picture,
)
from resunet_cmb.common.outputs import PathLike
from skyreconnet.grids import Grid, Sphere, fitted_trend
from skyreconnet.spectra import auto_spectra

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from skyreconnet.scores import Scores

_MOLLWEIDE_ROWS = 400


def show_map(axes: "Axes", grid: Grid, values: np.ndarray, title: str, limits: Any) -> Any:
    """Draw a sphere in Mollweide's projection, or an image, with NaN in grey."""
    import matplotlib

    colours = matplotlib.colormaps[DIVERGING if isinstance(grid, Sphere) else "viridis"]
    if isinstance(grid, Sphere):
        y, x = np.mgrid[-1 : 1 : _MOLLWEIDE_ROWS * 1j, -1 : 1 : 2 * _MOLLWEIDE_ROWS * 1j]
        inside = x**2 + y**2 < 1
        angle = np.arcsin(y[inside])
        colatitude = np.arccos((2 * angle + np.sin(2 * angle)) / np.pi)
        longitude = -np.pi * x[inside] / np.cos(angle)  # it grows to the left, as on the sky
        image = np.full(inside.shape, np.nan)
        image[inside] = values[grid.healpix.ang2pix(np.column_stack([colatitude, longitude]))]
    else:
        image, inside = values.reshape(grid.shape), np.ones(grid.shape, bool)
    scale = matplotlib.colors.Normalize(*limits)
    rgba = colours.with_extremes(bad=GREY)(scale(np.ma.masked_invalid(image)))
    rgba[..., 3] = inside
    axes.imshow(rgba)
    axes.set_title(title)
    axes.set_axis_off()
    return matplotlib.cm.ScalarMappable(scale, colours)


def draw_fill(
    path: PathLike, grid: Grid, filled: np.ndarray, seen: np.ndarray, title: str, unit: str
) -> None:
    """Draw a row for each field: the masked map, the filled map, and their spectra."""
    filled, seen = filled.reshape(-1, grid.size), seen.reshape(-1, grid.size)
    is_sky = isinstance(grid, Sphere)
    unit = literal(unit) or "map unit"
    centred = filled.copy()
    centred[0] -= fitted_trend(grid, filled[0], seen[0])
    shares = seen.mean(axis=1, keepdims=True)
    spectra = auto_spectra(grid, centred * seen) / shares, auto_spectra(grid, centred)
    ell = np.arange(spectra[0].shape[1])
    weight = ell * (ell + 1) / (2 * np.pi) if is_sky else np.ones(len(ell))
    with picture(path, (13, 0.4 + 3 * len(filled))) as figure:
        figure.suptitle(literal(title))
        rows = figure.subplots(len(filled), 3, squeeze=False, width_ratios=[1.2, 1.2, 1])
        for field, (before, after, power) in enumerate(rows):
            name = "IQU"[field] + ", " if len(filled) > 1 else ""
            limits = colour_limits(grid, filled[field, seen[field]])
            masked = np.where(seen[field], filled[field], np.nan)
            show_map(before, grid, masked, f"{name}masked", limits)
            colours = show_map(after, grid, filled[field], f"{name}filled", limits)
            figure.colorbar(colours, ax=after, label=unit, shrink=0.7)
            labels = "masked, over the seen fraction", "filled"
            for spectrum, label, colour in zip(spectra, labels, (GREY, BLUE), strict=True):
                power.plot(ell[2:], (weight * spectrum[field])[2:], color=colour, label=label)
            if is_sky:
                power.set(
                    xlabel="ℓ", ylabel=f"ℓ(ℓ+1) C$_ℓ^{{{'TEB'[field] * 2}}}$ / 2π  [({unit})²]"
                )
            else:
                power.set(xlabel="waves across the image", ylabel=f"power [({unit})²]")
                power.loglog()
            power.legend()


def draw_summary(
    path: PathLike, grid: Grid, scores: "Scores", history: list[dict[str, float]]
) -> None:
    """Draw one unseen map filled in each way, the errors, the spectra and the training curve."""
    example = scores.example
    panels = {"masked": np.where(example["seen"], example["truth"], np.nan)}
    panels |= {name: example[name] for name in ("truth", "diffusive", "exact", "network")}
    panels["network sample"] = example["network sample"]
    limits = colour_limits(grid, example["truth"])
    with picture(path, (12, 8)) as figure:
        halves = figure.add_gridspec(2, height_ratios=[1.7, 1])
        top, bottom = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])
        maps = top.subplots(2, 3)
        for axes, (name, values) in zip(maps.flat, panels.items(), strict=True):
            colours = show_map(axes, grid, values, name, limits)
        top.colorbar(colours, ax=maps, shrink=0.7, label="map unit")
        errors, ratios, *curve = bottom.subplots(1, 2 + bool(history))
        means = {name: error for name, error in scores.errors.items() if "sample" not in name}
        errors.bar_label(errors.barh(list(means), list(means.values())), fmt="%.3f", padding=2)
        errors.set(xlabel=f"error in the mask over the variance, {scores.maps} maps", xmargin=0.2)
        for method, colour in (("network", VERMILION), ("exact", BLUE)):
            for name, line in ((method, "o--"), (f"{method} sample", "o-")):
                bands = scores.ratios[name]
                ratios.plot(list(bands), list(bands.values()), line, color=colour, label=name)
        ratios.axhline(1, color=BLACK, linewidth=0.5)
        ratios.set(xlabel="band", ylabel="spectrum over the truth's")
        ratios.legend()
        for axes in curve:
            for key, label in (("loss", "training"), ("val_loss", "validation")):
                axes.plot(
                    *zip(*((r["epoch"], r[key]) for r in history), strict=True), ".-", label=label
                )
            axes.set(xlabel="epoch", ylabel="5 MSE + 1 - SSIM")
            axes.legend()


def colour_limits(grid: Grid, values: np.ndarray) -> tuple[float, float]:
    low, middle, high = np.quantile(values, [0.002, 0.5, 0.998])
    reach = max(high - middle, middle - low)
    return (middle - reach, middle + reach) if isinstance(grid, Sphere) else (low, high)
