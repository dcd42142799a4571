"""What the commands that train and evaluate print and write."""

from pathlib import Path
from typing import Any

from pipelines.pictures import draw_fill_scores, draw_residuals
from resunet_cmb.common.outputs import write_csv, write_json
from resunet_cmb.common.plotting import literal, picture
from resunet_cmb.evaluation import curves
from resunet_cmb.evaluation.scored_skies import SYMBOLS, band_rows, bands_on, noise_rows
from resunet_cmb.evaluation.study import AMPLITUDES, CURVE_EDGES, Study
from skyreconnet.training.scores import BEST, FillScores

NOISE_OUTPUTS = ("noise.csv", "noise.png")
TEST_OUTPUTS = ("null.csv", "fixed_fields.csv", "tests.png")
TRAINING_OUTPUTS = ("scores.json", "summary.png")


def report_training(study: Study, folder: Path) -> None:
    numbers, summary = (folder / name for name in TRAINING_OUTPUTS)
    scored, title = study.network, study.title
    rows = noise_rows(scored, study.patch, study.spectra)
    r_squared = _r_squared(study)
    write_json(numbers, {"format_version": 1, "what": title, "r_squared": r_squared, "bands": rows})
    sky = study.skies.get(study.skies.indices[0])
    draw_residuals(
        summary, title, sky, study.trained.estimator(sky.qu, study.patch), study.patch.grid
    )
    print()
    _print_scores(study, rows)


def _r_squared(study: Study) -> dict[str, float]:
    scores = study.network.biased
    return {name: scores.r_squared(name) for name in scores.fields}


def _print_scores(study: Study, rows: list[dict[str, Any]]) -> None:
    shares = ", ".join(f"{name} {value:.3f}" for name, value in _r_squared(study).items())
    print(study.title, noise_table(rows), f"R²: {shares}", sep="\n", flush=True)


def report_fills(scores: FillScores, folder: Path) -> None:
    numbers, summary = (folder / name for name in TRAINING_OUTPUTS)
    write_json(numbers, scores.as_json())
    draw_fill_scores(summary, scores)
    bands = "".join(f"{band:>9}" for band in scores.ratios["zeros"])
    print(
        f"{scores.maps} unseen maps, {scores.hidden:.1%} hidden. The error is the mean square "
        "inside the mask, over the map's variance."
    )
    print(f"{'':30}{'spectrum over the truth, by band':>{len(bands)}}")
    print(f"{'fill':22}{'error':>8}{bands}")
    for name, error in scores.errors.items():
        ratios = "".join(f"{ratio:9.3f}" for ratio in scores.ratios[name].values())
        print(f"{name:22}{error:8.4f}{ratios}")
    if BEST in scores.errors:
        print(
            f"The network closes {scores.gap_closed:.0%} of the gap in error between the "
            "diffusive fill and the exact fill with the true spectrum."
        )


def noise_table(rows: list[dict[str, Any]]) -> str:
    lines = [f"{'':<2}{'L':>10}{'N_L':>11}{'plain':>11}{'iterated':>11}   N_L / iterated"]
    lines += [
        f"{SYMBOLS[row['field']]:<2}{row['l_min']:>5}–{row['l_max']:<4}{row['noise']:>11.2e}"
        f"{row['plain']:>11.2e}{row['iterated']:>11.2e}   {row['noise'] / row['iterated']:.3g}"
        f" ± {row['noise_error'] / row['iterated']:.2g}"
        for row in rows
    ]
    return "\n".join(lines)


def report_noise(study: Study, folder: Path) -> list[Path]:
    table, plot = paths = [folder / name for name in NOISE_OUTPUTS]
    rows = noise_rows(study.network, study.patch, study.spectra, study.quadratic)
    _print_scores(study, rows)
    write_csv(table, rows)
    names = study.distortions
    with picture(plot, (4 * len(names), 7)) as figure:
        figure.suptitle(literal(study.title))
        panels = figure.subplots(2, len(names), height_ratios=[3, 2], sharex=True)
        for (upper, lower), name in zip(panels.T, names, strict=True):
            curves.draw_noise(upper, curves.noise_curves(study, name), name)
            lower.loglog(study.gains[name].ell, study.gains[name].values)
            highest = 2 * max(study.gains[name](curves.CENTRES).max(), 1)
            lower.set(xlim=(60, 3000), ylim=(0.5, highest), xlabel="$L$")
            lower.set_ylabel(f"$A_L^{SYMBOLS[name]}$")
        curves.legend_below(figure, upper, 5)
    return paths


def report_tests(study: Study, folder: Path) -> list[Path]:
    """The null test, and the test with fixed fields."""
    null_table, fixed_table, plot = paths = [folder / name for name in TEST_OUTPUTS]
    null, rotated = study.null.unbiased, study.network.unbiased
    edges = bands_on(study.patch.grid)
    columns = {
        "null_power": null.power("kappa", edges),
        "rotated_power": rotated.power("alpha", edges),
        "signal": rotated.signal("alpha", edges),
        **{f"correlation_with_{name}": null.correlation(name, edges) for name in ("kappa", "tau")},
    }
    rows = band_rows("alpha", columns, edges)
    write_csv(null_table, rows)
    print(f"\nNull test, {study.test_count} skies with α = 0")
    print(f"{'L':>12}   power / noise   correlation with κ, τ")
    for row in rows:
        ratio = row["null_power"] / (row["rotated_power"] - row["signal"])
        both = (f"correlation_with_{name}" for name in ("kappa", "tau"))
        spread = ", ".join(f"{row[key]:+.3f} ± {row[f'{key}_error']:.3f}" for key in both)
        print(f"{row['l_min']:>7}–{row['l_max']:<4}   {ratio:>13.2f}   {spread}")
    fixed = curves.fixed_field_curves(study)
    write_csv(
        fixed_table,
        (
            {"amplitude": amplitude} | row
            for at, amplitude in enumerate(AMPLITUDES)
            for row in band_rows("alpha", {k: c[at] for k, c in fixed.items()}, CURVE_EDGES)
        ),
    )
    with picture(plot, (11, 4.4)) as figure:
        figure.suptitle(literal(study.title))
        left, right = figure.subplots(1, 2)
        curves.draw_null(left, curves.null_curves(study))
        curves.draw_fixed_fields(right, fixed)
        for axes, title in ((left, "Null test"), (right, "Fixed α, κ and τ")):
            axes.set_title(f"{title}, {study.test_count} skies")
            axes.legend(fontsize=8, loc="lower left")
    return paths
