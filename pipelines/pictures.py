"""The pictures that the commands write beside their results."""

from typing import TYPE_CHECKING, Any

import numpy as np

from resunet_cmb.common.geometry import Flat, Geometry, Healpix
from resunet_cmb.common.outputs import PathLike
from resunet_cmb.common.plotting import (
    BLACK,
    BLUE,
    DIVERGING,
    FIELD_LABELS,
    GREY,
    VERMILION,
    MapView,
    balanced_limits,
    literal,
    picture,
)
from resunet_cmb.common.skymap import SkyMap

if TYPE_CHECKING:
    from resunet_cmb.common.flat_skies import AnySky
    from resunet_cmb.estimators.interface import Estimate
    from resunet_cmb.spectra.band_powers import BandPowers
    from resunet_cmb.survey.description import Description
    from skyreconnet.training.scores import FillScores

_SPECTRUM_LABELS = {
    "alpha": "L² C$^{αα}$ / 2π  [10⁻⁴ rad²]",
    "kappa": "L C$^{κκ}$",
    "tau": "L² C$^{ττ}$ / 2π",
}


def draw_fields(
    path: PathLike, planes: SkyMap, title: str, descriptions: list["Description"]
) -> None:
    """Draw a reconstruction's planes, in grey where the window is zero, and the map's own power."""
    fields = dict(zip(planes.components, planes.values[0], strict=True))
    usable = fields["window"] > 0
    view = MapView(planes.geometry, footprint=np.flatnonzero(usable), located=planes)
    height = 3.0 * np.clip(view.index.shape[0] / view.index.shape[1], 0.4, 1.3)
    with picture(path, (12.5, 2 * height + 4.0)) as figure:
        figure.suptitle(literal(title))
        halves = figure.add_gridspec(2, height_ratios=[2 * height + 1, 2.8])
        top, bottom = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])
        _draw_power(bottom.subplots(1, 2), descriptions)
        for axes, (name, values) in zip(top.subplots(2, 3).flat, fields.items(), strict=True):
            if name == "window":
                colours = view.show(axes, values, (0, 1), colours="gray")
            elif np.isfinite(values[usable]).any():
                values = np.where(usable, _in_label_unit(name, values), np.nan)
                colours = view.show(axes, values, balanced_limits(values[usable]))
            else:
                axes.set_axis_off()
                continue
            if not view.graticule:
                axes.set(xlabel="x [pixels]", ylabel="y [pixels]")
            top.colorbar(colours, ax=axes, label=FIELD_LABELS.get(name, name), shrink=0.85)


def _draw_power(panels: Any, descriptions: list["Description"]) -> None:
    """Each tile's E and B power over what was stated, and the model that was fitted to it."""
    for row, (axes, name) in enumerate(zip(panels, "EB", strict=True)):
        axes.axhline(1, color=BLACK, linewidth=0.5)
        for tile in descriptions:
            ell, stated = np.sqrt(tile.l_min * tile.l_max), tile.stated[row]
            measured, sigma = tile.measured[row] / stated, tile.sigma[row] / stated
            points = axes.errorbar(ell, measured, sigma, fmt=".", color=BLUE, linewidth=0.7)
            (line,) = axes.plot(ell, tile.fitted[row] / stated, color=VERMILION)
        axes.set(xscale="log", xlabel="ℓ", ylabel=f"{name} power over CMB + stated noise")
        axes.legend([points, line], ["the map's", "fitted"])


def draw_spectra(path: PathLike, powers: "BandPowers", title: str) -> None:
    """One page: the band powers of each field, and under them every null test."""
    from resunet_cmb.spectra.null_tests import MEANINGS

    rows = 1 + -(-len(powers.null_tests) // 3)
    with picture(path, (12.5, 3.1 * rows + 0.4)) as figure:
        figure.suptitle(
            literal(f"{title}: lensing amplitude {powers.lensing_amplitude}, A_CB {powers.a_cb}")
        )
        panels = figure.subplots(rows, 3).flat
        for (name, label), axes in zip(_SPECTRUM_LABELS.items(), panels, strict=False):
            own = powers.field == name
            low, high = powers.l_min[own], powers.l_max[own]
            scale = np.sqrt(low * high) ** (1 if name == "kappa" else 2)
            scale *= 1 if name == "kappa" else (1e4 if name == "alpha" else 1) / (2 * np.pi)
            _draw_bands(axes, low, high, scale * powers.cl[own], scale * powers.sigma[own])
            axes.set(xlabel="L", ylabel=label)
            if name != "alpha":
                expected = scale * powers.fiducial[own]
                axes.stairs(
                    expected, [*low, high[-1]], baseline=None, color=VERMILION, label="fiducial"
                )
                axes.legend()
        for (name, test), axes in zip(powers.null_tests.items(), panels, strict=False):
            for deviations in test.deviations:
                _draw_bands(axes, test.l_min, test.l_max, deviations, 1)
            axes.set_title(
                f"{MEANINGS[name]}: p = {test.p_value:.2g}",
                color=VERMILION if test.p_value < 0.01 else BLACK,
            )
            axes.set(
                xlabel="ℓ" if name in ("split_gain", "split_angle") else "L",
                ylabel="from the simulations' mean [σ]",
            )
        for axes in panels:
            axes.set_axis_off()


def _draw_bands(
    axes: Any, low: np.ndarray, high: np.ndarray, values: np.ndarray, sigma: Any
) -> None:
    middle = np.sqrt(low * high)
    axes.axhline(0, color=BLACK, linewidth=0.5)
    axes.errorbar(middle, values, sigma, [middle - low, high - middle], fmt=".", linewidth=0.7)
    axes.set_xscale("log")


def draw_residuals(
    path: PathLike, title: str, sky: "AnySky", estimate: "Estimate", grid: Flat
) -> None:
    """Truth, estimate and residual of each field, on one scale."""
    found, view = estimate.on_patch(), MapView(grid, pixel=grid.pixel)
    names = [name for name in FIELD_LABELS if name in found and hasattr(sky, name)]
    with picture(path, (8.5, 2.45 * len(names) + 0.4)) as figure:
        figure.suptitle(literal(title))
        panels = figure.subplots(len(names), 3, sharex=True, sharey=True)
        for name, row in zip(names, panels, strict=True):
            truth = _in_label_unit(name, getattr(sky, name) * estimate.window)
            guess = _in_label_unit(name, found[name])
            limit = float(np.percentile(abs(truth), 99.5)) or 1.0
            for axes, maps in zip(row, (truth, guess, truth - guess), strict=True):
                colours = view.show(axes, maps, (-limit, limit))
            figure.colorbar(colours, ax=row, label=FIELD_LABELS[name])
            row[0].set_ylabel("y [deg]")
        for column, heading in zip(panels.T, ("truth", "estimate", "residual"), strict=True):
            column[0].set_title(heading)
            column[-1].set_xlabel("x [deg]")


def draw_fill(path: PathLike, sky: SkyMap, filled: np.ndarray, title: str) -> None:
    """Draw a row for each field of `filled`: the masked map, the filled map, and their spectra."""
    from skyreconnet.observed import fitted_trend, lattice
    from skyreconnet.spectra import auto_spectra

    grid, seen = lattice(sky), sky.seen
    is_sky = isinstance(grid, Healpix)
    view = MapView(
        grid, footprint=None if sky.listed_pixels is None else np.arange(grid.size), located=sky
    )
    unit = literal(sky.unit) or "map unit"
    centred = np.nan_to_num(filled)
    centred[0] -= fitted_trend(grid, centred[0], seen[0])
    shares = seen.mean(axis=1, keepdims=True)
    spectra = auto_spectra(grid, centred * seen) / shares, auto_spectra(grid, centred)
    ell = np.arange(spectra[0].shape[1])
    weight = ell * (ell + 1) / (2 * np.pi) if is_sky else np.ones(len(ell))
    with picture(path, (13, 0.4 + 3 * len(filled))) as figure:
        figure.suptitle(literal(title))
        rows = figure.subplots(len(filled), 3, squeeze=False, width_ratios=[1.2, 1.2, 1])
        for field, (before, after, power) in enumerate(rows):
            name = "IQU"[field] + ", " if len(filled) > 1 else ""
            limits, palette = _colours(grid, filled[field, seen[field]])
            masked = np.where(seen[field], filled[field], np.nan)
            view.show(before, masked, limits, title=f"{name}masked", colours=palette)
            colours = view.show(
                after, filled[field], limits, title=f"{name}filled", colours=palette
            )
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


def draw_fill_scores(path: PathLike, scores: "FillScores") -> None:
    """Draw one unseen map filled in each way, the errors, the spectra and the training curve."""
    example, history = scores.example, scores.history
    panels = {"masked": np.where(example["seen"], example["truth"], np.nan)}
    panels |= {name: example[name] for name in ("truth", "diffusive", "exact", "network")}
    panels["network sample"] = example["network sample"]
    view, (limits, palette) = MapView(scores.grid), _colours(scores.grid, example["truth"])
    with picture(path, (12, 8)) as figure:
        halves = figure.add_gridspec(2, height_ratios=[1.7, 1])
        top, bottom = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])
        maps = top.subplots(2, 3)
        for axes, (name, values) in zip(maps.flat, panels.items(), strict=True):
            colours = view.show(axes, values, limits, title=name, colours=palette)
        top.colorbar(colours, ax=maps, shrink=0.7, label="map unit")
        errors, ratios, *curve = bottom.subplots(1, 2 + bool(history))
        means = {name: error for name, error in scores.errors.items() if "sample" not in name}
        errors.bar_label(errors.barh(list(means), list(means.values())), fmt="%.3f", padding=2)
        errors.set(xlabel=f"error in the mask over the variance, {scores.maps} maps", xmargin=0.2)
        if means["zeros"] > 10 * means["diffusive"]:  # as on a positive map
            errors.set_xscale("log")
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
            axes.set(xlabel="epoch", ylabel="loss")
            axes.legend()


def _colours(grid: Geometry, values: np.ndarray) -> tuple[tuple[float, float], str]:
    """A sky scatters about its mean. An image may be one-sided, as dust is."""
    if isinstance(grid, Healpix):
        return balanced_limits(values), DIVERGING
    low, high = np.quantile(values, [0.002, 0.998])
    return (low, high), "viridis"


def _in_label_unit(name: str, maps: np.ndarray) -> np.ndarray:
    return np.degrees(maps) if name == "alpha" else maps
