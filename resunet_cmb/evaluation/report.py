"""What `evaluate_resunet` prints and writes."""

from collections.abc import Sequence
from pathlib import Path

from resunet_cmb.common.figure_files import literal, picture
from resunet_cmb.common.outputs import write_csv
from resunet_cmb.evaluation import curves
from resunet_cmb.evaluation.derivatives import derivative_rows
from resunet_cmb.evaluation.scored_skies import SYMBOLS, band_rows, noise_rows, noise_table
from resunet_cmb.evaluation.study import AMPLITUDES, CURVE_EDGES, Study
from resunet_cmb.scoring import BANDS

NOISE_OUTPUTS = ("noise.csv", "noise.png")
TEST_OUTPUTS = ("null.csv", "fixed_fields.csv", "tests.png")
DERIVATIVE_OUTPUT = "derivatives.csv"


def report_noise(study: Study, folder: Path) -> list[Path]:
    table, plot = paths = [folder / name for name in NOISE_OUTPUTS]
    rows = noise_rows(study.network, study.patch, study.spectra, study.quadratic)
    print(study.title, noise_table(rows), sep="\n")
    print(f"R² of E: {study.network.biased.r_squared('e'):.3f}", flush=True)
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
    columns = {
        "null_power": null.power("kappa", BANDS),
        "rotated_power": rotated.power("alpha", BANDS),
        "signal": rotated.signal("alpha", BANDS),
        **{f"correlation_with_{name}": null.correlation(name, BANDS) for name in ("kappa", "tau")},
    }
    rows = band_rows("alpha", columns)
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


def report_derivatives(study: Study, parameters: Sequence[str], folder: Path) -> list[Path]:
    write_csv(folder / DERIVATIVE_OUTPUT, derivative_rows(study, parameters))
    return [folder / DERIVATIVE_OUTPUT]
