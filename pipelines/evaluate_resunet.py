"""Measure a model's A_ℓ and N_ℓ beside the quadratic estimators, and run the paper's tests.

Examples:
  python -m pipelines.evaluate_resunet --noise 1.0
  python -m pipelines.evaluate_resunet --noise 0.2 --periodic --count 7000 --no-tests
  python -m pipelines.evaluate_resunet --noise 1.0 --model model.keras
"""

import argparse
from pathlib import Path

from pipelines import command, sky_options
from pipelines.command import positive_int
from resunet_cmb.common.outputs import claim, run_folder


def make_parser() -> argparse.ArgumentParser:
    parser = command.make_parser("evaluate_resunet", __doc__)
    add = parser.add_argument
    sky_options.add_experiment(parser)
    add("--model", type=Path, metavar="FILE", help="default: the shipped one for this noise")
    add("--data", type=Path, metavar="FILE", help="take A_ℓ and N_ℓ from this dataset's test split")
    add("--out", type=Path, metavar="DIR", help="default: a new folder under data/runs")
    add("--count", type=positive_int, default=1000, help="skies for A_ℓ and N_ℓ (default 1000)")
    add("--test-count", type=positive_int, help="skies for each other test (default: a quarter)")
    add("--periodic", action="store_true", help="patches that wrap around, as the paper's do")
    add(
        "--temperature", action="store_true", help="add T up to ℓ = 3000, here and in the forecasts"
    )
    add("--no-tests", action="store_true", help="skip the null and fixed-field tests")
    command.add_seed(parser)
    return parser


@command.parsed_by(make_parser)
def main(options: argparse.Namespace) -> None:
    from pipelines import reports
    from resunet_cmb.common.instrument import Experiment
    from resunet_cmb.evaluation.study import open_study

    folder = run_folder(options.out, "evaluate_resunet")
    names = (*reports.NOISE_OUTPUTS, *reports.TEST_OUTPUTS)
    chosen = command.picked(options, "model", "data", "periodic", "count", "test_count", "seed")
    with claim(*(folder / name for name in names), overwrite=options.overwrite):
        study = open_study(
            Experiment.of(options.noise, options.beam), **chosen, temperature=options.temperature
        )
        written = reports.report_noise(study, folder)
        if "alpha" in study.distortions and not options.no_tests:
            written += reports.report_tests(study, folder)
    command.report_written(*written)


if __name__ == "__main__":
    command.run(main)
