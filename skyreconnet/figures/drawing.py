"""Drawing figures 2 to 11 from their numbers."""

from typing import TYPE_CHECKING, Any

import numpy as np

from resunet_cmb.common.geometry import lattice_of
from resunet_cmb.common.plotting import (
    BLACK,
    BLUE,
    GREEN,
    SKY,
    VERMILION,
    MapView,
    Numbers,
    balanced_limits,
    literal,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FILLS = {"mean": VERMILION, "sample": GREEN}
_D_ELL = "D$_ℓ$ = ℓ(ℓ+1) C$_ℓ$ / 2π  [µK²]"


def masked_sky(figure: "Figure", numbers: Numbers) -> None:
    sky = numbers["target"]
    view, axes = MapView(lattice_of(sky.shape)), figure.subplots()
    masked = np.where(numbers["seen"], sky, np.nan)
    colours = view.show(axes, masked, balanced_limits(sky), title="input, grey where masked")
    figure.colorbar(colours, ax=axes, location="bottom", shrink=0.5, label="T [µK]")
    _caption(figure, numbers)


def residuals(figure: "Figure", numbers: Numbers) -> None:
    target = numbers["target"]
    view, panels = MapView(lattice_of(target.shape)), figure.subplots(2, 3)
    limits = balanced_limits(target)
    for row, name in zip(panels, _FILLS, strict=True):
        residual = target - numbers[name]
        rms = np.sqrt(np.mean(residual[~numbers["seen"]] ** 2))
        view.show(row[0], target, limits, title=f"target, {target.std():.0f} µK rms")
        view.show(row[1], numbers[name], limits, title=f"the network's {name}")
        title = f"target − {name}, {rms:.0f} µK rms in the mask"
        colours = view.show(row[2], residual, limits, title=title)
    figure.colorbar(colours, ax=panels, location="bottom", shrink=0.4, aspect=35, label="T [µK]")
    _caption(figure, numbers)


def one_spectrum(figure: "Figure", numbers: Numbers) -> None:
    ell, spectra = _band_powers(numbers)
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    top.plot(ell, spectra["target"][0], color=BLACK, label="target")
    for name, colour in _FILLS.items():
        top.plot(ell, spectra[name][0], color=colour, linewidth=1, label=f"the network's {name}")
        bottom.plot(ell, spectra[name][0] - spectra["target"][0], color=colour, linewidth=1)
    top.set(ylabel=_D_ELL)
    top.legend()
    bottom.axhline(0, color=BLACK, linewidth=0.5)
    bottom.set(xlabel="ℓ", ylabel="fill − target  [µK²]")
    _caption(figure, numbers, "; 1 unseen sky")


def covariances(figure: "Figure", numbers: Numbers) -> None:
    """In units of the target's deviations, so that every ℓ shows on one scale."""
    ell, spectra = _band_powers(numbers)
    deviations = spectra["target"].std(axis=0, ddof=1)
    matrices = {name: np.cov((rows / deviations).T) for name, rows in spectra.items()}
    panels = figure.subplots(2, 3, sharex=True, sharey=True)
    for row, name in zip(panels, _FILLS, strict=True):
        shown = {
            "target": matrices["target"],
            f"the network's {name}": matrices[name],
            f"target − {name}": matrices["target"] - matrices[name],
        }
        for axes, (title, matrix) in zip(row, shown.items(), strict=True):
            image = axes.imshow(matrix, vmin=-1, vmax=1, extent=[1.5, ell[-1] + 0.5] * 2)
            axes.set(title=title, xlabel="ℓ", ylabel="ℓ′")
            axes.label_outer()
    label = "Cov(C$_ℓ$, C$_{ℓ′}$) / σ$_ℓ$ σ$_{ℓ′}$, with the target's σ"
    figure.colorbar(image, ax=panels, shrink=0.7, label=label, extend="max")
    _caption(figure, numbers, f"; {len(spectra['target'])} unseen skies")


def mean_spectrum(figure: "Figure", numbers: Numbers) -> None:
    ell, spectra = _band_powers(numbers)
    target = spectra["target"].mean(axis=0)
    cosmic = target * np.sqrt(2 / (2 * ell + 1))
    top, bias, scatter = figure.subplots(3, sharex=True, height_ratios=[3, 1, 1])
    band: dict[str, Any] = {"color": SKY, "alpha": 0.5, "linewidth": 0}
    top.fill_between(ell, target - cosmic, target + cosmic, label="cosmic variance", **band)
    top.plot(ell, target, color=BLACK, label="target", zorder=3)
    scatter.plot(ell, spectra["target"].std(axis=0, ddof=1) / cosmic, color=BLACK, linewidth=0.7)
    for shift, (name, colour) in zip((-0.2, 0.2), _FILLS.items(), strict=True):
        mean, deviation = spectra[name].mean(axis=0), spectra[name].std(axis=0, ddof=1)
        line: dict[str, Any] = {"color": colour, "linewidth": 1}
        label = f"the network's {name}, ± its deviation over skies"
        top.errorbar(ell + shift, mean, deviation, elinewidth=0.5, label=label, **line)
        bias.plot(ell, mean / target, **line)
        scatter.plot(ell, deviation / cosmic, **line)
    for axes in (bias, scatter):
        axes.axhline(1, color=BLUE, linewidth=0.5)
    top.set(ylabel=_D_ELL)
    top.legend(loc="upper left")
    bias.set(ylabel="average over\nthe target's")
    scatter.set(xlabel="ℓ", ylabel="deviation over\ncosmic variance")
    _caption(figure, numbers, f"; {len(spectra['target'])} unseen skies")


def _band_powers(numbers: Numbers) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    ell = np.arange(2, numbers["target"].shape[1])
    weight = ell * (ell + 1) / (2 * np.pi)
    return ell, {name: weight * numbers[name][:, 2:] for name in ("target", *_FILLS)}


def _caption(figure: "Figure", numbers: Numbers, more: str = "") -> None:
    figure.suptitle(literal(f"{numbers['caption']}{more}"), fontsize=8.5, wrap=True)
