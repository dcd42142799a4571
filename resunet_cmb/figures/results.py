"""Figures 2 to 7. Each array has one row for each experiment."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from resunet_cmb.common.geometry import Flat
from resunet_cmb.common.plotting import (
    BLACK,
    BLUE,
    FIELD_LABELS,
    GREEN,
    ORANGE,
    VERMILION,
    MapView,
    Numbers,
    literal,
)
from resunet_cmb.evaluation import curves
from resunet_cmb.evaluation.curves import CENTRES, Curves
from resunet_cmb.evaluation.study import CURVE_EDGES, Study
from resunet_cmb.figures.studies import Studies

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def maps(studies: Studies) -> Numbers:
    def one_sky(study: Study) -> Curves:
        sky = study.skies.get(0)
        estimates, taper = study.trained.estimator(sky.qu, study.patch).tapered(study.patch.grid)
        return {"truth": np.degrees(sky.alpha * taper), "estimate": np.degrees(estimates["alpha"])}

    pixel = studies.four[0].patch.grid.pixel
    return _each(studies, one_sky, "one tapered periodic patch") | {"pixel": pixel}


def draw_maps(figure: "Figure", numbers: Numbers) -> None:
    figure.suptitle(literal(numbers["source"]))
    panels = figure.subplots(2, 1 + len(numbers["truth"]), sharex=True, sharey=True)
    view = MapView(Flat(numbers["truth"].shape[1:]), pixel=float(numbers["pixel"]))
    limit = np.percentile(abs(numbers["truth"]), 99.7)
    show = partial(view.show, limits=(-limit, limit))
    image = show(panels[0, 0], numbers["truth"][0])
    panels[0, 0].set(title="truth", xlabel="x [deg]", ylabel="y [deg]")
    panels[0, 0].tick_params(labelbottom=True)
    panels[1, 0].set_axis_off()
    columns = panels.T[1:], numbers["experiments"], numbers["truth"], numbers["estimate"]
    for (upper, lower), experiment, truth, estimate in zip(*columns, strict=True):
        show(upper, estimate)
        show(lower, truth - estimate)
        upper.set_title(f"estimate, {experiment}")
        lower.set(title="truth − estimate", xlabel="x [deg]")
    figure.colorbar(image, ax=panels, label=FIELD_LABELS["alpha"], shrink=0.8)


def biased(studies: Studies) -> Numbers:
    def power(study: Study) -> Curves:
        scores = study.network.biased
        found = {"truth": scores.signal, "estimate": scores.power}
        return {key: spectrum("alpha", CURVE_EDGES).value for key, spectrum in found.items()}

    return _each(studies, power, f"{studies.four[0].count} periodic patches")


def draw_biased(figure: "Figure", numbers: Numbers) -> None:
    axes = figure.subplots()
    per_log = CENTRES**2 / (2 * np.pi) * math.degrees(1) ** 2
    axes.loglog(CENTRES, per_log * numbers["truth"][0], color=BLACK, label="truth")
    for experiment, power in zip(numbers["experiments"], numbers["estimate"], strict=True):
        axes.loglog(CENTRES, per_log * power, "o-", markersize=3, label=experiment)
    axes.set(xlabel="$L$", ylabel=r"$L^2 C_L^{αα} / 2π$ [deg²]", title=literal(numbers["source"]))
    axes.legend()


def fixed(studies: Studies) -> Numbers:
    skies = f"{studies.four[0].test_count} periodic patches for each amplitude"
    return _each(studies, curves.fixed_field_curves, skies)


def noise(studies: Studies) -> Numbers:
    of_alpha = partial(curves.noise_curves, name="alpha")
    return _each(studies, of_alpha, f"{studies.four[0].count} periodic patches")


def null(studies: Studies) -> Numbers:
    first = studies.four[0]
    skies = f"{first.count} rotated and {first.test_count} unrotated periodic patches"
    return _each(studies, curves.null_curves, skies)


def outputs(studies: Studies) -> Numbers:
    def both(study: Study) -> Curves:
        three = studies.three_outputs(study)
        found: Curves = {}
        for name in ("tau", "kappa"):
            four = curves.noise_curves(study, name)
            missing = np.full(len(CENTRES), np.nan)
            four["three"] = three.network.smooth_noise(name, CURVE_EDGES) if three else missing
            found |= {f"{name}_{key}": curve for key, curve in four.items()}
        return found

    return _each(studies, both, f"{studies.four[0].count} periodic patches")


def draw_outputs(figure: "Figure", numbers: Numbers) -> None:
    figure.suptitle(literal(numbers["source"]))
    panels = figure.subplots(
        2, len(numbers["experiments"]), sharex=True, sharey="row", squeeze=False
    )
    has_three = np.isfinite(numbers["tau_three"]).any()
    lines = [
        ("signal", "-", BLACK, "signal"),
        ("plain", "--", VERMILION, "plain EB, forecast"),
        ("iterated", "--", GREEN, "iterated EB, forecast"),
        ("network", "o-", BLUE, "4 outputs"),
        (
            "three",
            "s:",
            ORANGE,
            "3 outputs, skies without α" if has_three else "3 outputs: no model given",
        ),
    ]
    for name, row in zip(("tau", "kappa"), panels, strict=True):
        for at, axes in enumerate(row):
            for key, style, colour, label in lines:
                curve = numbers[f"{name}_{key}"][at]
                axes.plot(CENTRES, curve, style, color=colour, markersize=3, label=label)
            curves.label_spectrum(axes, name, "N")
            axes.set_title(numbers["experiments"][at])
            axes.label_outer()
    curves.legend_below(figure, axes, len(lines))


def _each(studies: Studies, compute: Callable[[Study], Curves], skies: str) -> Numbers:
    rows = [compute(study) for study in studies.four]
    models = ", ".join(dict.fromkeys(study.trained.description for study in studies.four))
    noises = [study.patch.experiment.noise for study in studies.four]
    return {key: np.array([row[key] for row in rows]) for key in rows[0]} | {
        "band_edges": np.array(CURVE_EDGES),
        "experiments": np.array([f"{n:g} µK-arcmin" if n else "no noise" for n in noises]),
        "source": f"{models[0].upper()}{models[1:]}, {skies}",
    }


def _draw_panels(
    draw: Callable[["Axes", Curves], None], columns: int, figure: "Figure", numbers: Numbers
) -> None:
    figure.suptitle(literal(numbers["source"]))
    count = len(numbers["experiments"])
    across = min(count, 2)
    panels = figure.subplots(-(-count // across), across, sharex=True, sharey=True, squeeze=False)
    for at, axes in enumerate(panels.flat):
        if at >= count:
            axes.set_axis_off()
            continue
        draw(axes, {key: rows[at] for key, rows in numbers.items() if np.ndim(rows) > 1})
        axes.set_title(numbers["experiments"][at])
        axes.label_outer()
    curves.legend_below(figure, panels[0, 0], columns)


draw_fixed = partial(_draw_panels, curves.draw_fixed_fields, 3)
draw_noise = partial(_draw_panels, partial(curves.draw_noise, name="alpha"), 5)
draw_null = partial(_draw_panels, curves.draw_null, 4)
