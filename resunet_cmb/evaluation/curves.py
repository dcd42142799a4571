"""A study's spectra as plain arrays, and the panels that show them."""

from typing import TYPE_CHECKING, Any

import numpy as np

from resunet_cmb.common.plotting import BLACK, BLUE, GREEN, GREY, VERMILION
from resunet_cmb.evaluation.scored_skies import SYMBOLS, forecast_bands
from resunet_cmb.evaluation.study import AMPLITUDES, CURVE_EDGES, Study

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Curves = dict[str, np.ndarray]
CENTRES = np.add(CURVE_EDGES[1:], CURVE_EDGES[:-1]) / 2


def noise_curves(study: Study, name: str) -> Curves:
    curves = forecast_bands(study.patch, study.spectra, name, CURVE_EDGES) | {
        "signal": study.network.biased.signal(name, CURVE_EDGES).value,
        "network": study.network.smooth_noise(name, CURVE_EDGES),
        "quadratic": study.quadratic.smooth_noise(name, CURVE_EDGES),
    }
    is_measured = np.array(CURVE_EDGES[1:]) <= study.patch.highest_mode
    return {key: np.where(is_measured, curve, np.nan) for key, curve in curves.items()}


def draw_noise(axes: "Axes", curves: Curves, name: str) -> None:
    axes.plot(CENTRES, curves["signal"], color=BLACK, label="signal")
    axes.plot(CENTRES, curves["plain"], "--", color=VERMILION, label="plain EB, forecast")
    axes.plot(CENTRES, curves["quadratic"], "x", color=VERMILION, label="plain EB, measured")
    axes.plot(CENTRES, curves["iterated"], "--", color=GREEN, label="iterated EB, forecast")
    axes.plot(CENTRES, curves["network"], "o-", color=BLUE, markersize=3, label="network")
    label_spectrum(axes, name, "N")


def null_curves(study: Study) -> Curves:
    return {
        "signal": study.network.unbiased.signal("alpha", CURVE_EDGES).value,
        "with_signal": study.network.unbiased.power("alpha", CURVE_EDGES).value,
        "noise": study.network.smooth_noise("alpha", CURVE_EDGES),
        "null": study.null.unbiased.power("kappa", CURVE_EDGES).value,
    }


def draw_null(axes: "Axes", curves: Curves) -> None:
    axes.plot(CENTRES, curves["signal"], color=BLACK, label="signal")
    axes.plot(CENTRES, curves["noise"], "--", color=GREY, label="noise on rotated skies")
    axes.plot(CENTRES, curves["with_signal"], "o-", color=BLUE, markersize=3, label="rotated skies")
    axes.plot(CENTRES, curves["null"], "s-", color=VERMILION, markersize=3, label="α = 0 skies")
    label_spectrum(axes, "alpha")


def fixed_field_curves(study: Study) -> Curves:
    """Each is [amplitude, band]."""
    runs = [study.fixed_fields(amplitude) for amplitude in AMPLITUDES]
    return {key: np.array([run[key] for run in runs]) for key in runs[0]}


def draw_fixed_fields(axes: "Axes", curves: Curves) -> None:
    for key, colour in (("truth", BLACK), ("quadratic", VERMILION), ("network", BLUE)):
        for power, amplitude, style in zip(curves[key], AMPLITUDES, ("-", "--"), strict=True):
            axes.plot(CENTRES, power, style, color=colour, label=f"{key}, {amplitude} deg²")
    label_spectrum(axes, "alpha")


def label_spectrum(axes: "Axes", name: str, letter: str = "C") -> None:
    unit = " [rad²]" if name == "alpha" else ""
    axes.set(xscale="log", yscale="log", xlabel="$L$")
    axes.set_ylabel(f"${letter}_L^{{{SYMBOLS[name] * 2}}}${unit}")


def legend_below(figure: Any, axes: "Axes", columns: int) -> None:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=columns)
