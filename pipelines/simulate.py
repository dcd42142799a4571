"""Write a dataset of simulated skies, as HDF5 or TFRecord. Run it again to continue a killed job.

Examples:
  python -m pipelines.simulate --noise 1.0 --count 7000 --out skies.h5
  python -m pipelines.simulate --sky full --count 1200 --out spheres.tfrecord
  mpiexec -n 64 python -m mpi4py.futures -m pipelines.simulate --mpi --noise 1.0 \\
      --count 70000 --periodic --null-fraction 0.2 --out paper.h5
"""

import argparse
from pathlib import Path
from typing import Any

from pipelines import command, sky_options
from pipelines.command import positive_float, positive_int

FLAT_OPTIONS = ("beam", "shape", "pixel", "periodic", "null_fraction", "engine", "temperature")


def make_parser() -> argparse.ArgumentParser:
    parser = command.make_parser("simulate", __doc__)
    add = parser.add_argument
    add("--count", type=positive_int, required=True, help="skies, split 80:10:10")
    add("--out", type=Path, metavar="FILE.h5|FILE.tfrecord", help="default: under data/runs")
    add(
        "--sky",
        choices=["flat", "full"],
        default="flat",
        help="patches for train_resunet (the default), or spheres for train_skyreconnet",
    )
    add("--nside", type=positive_int, help="of full skies (default 64)")
    add("--workers", type=positive_int, help="processes (default: one a core)")
    add("--mpi", action="store_true", help="use the ranks of mpi4py.futures")
    command.add_seed(parser)
    sky_options.add_experiment(parser, required=False)
    add(
        "--shape", type=positive_int, nargs="+", metavar="N", help="pixels in y and x (default 128)"
    )
    add("--pixel", type=positive_float, help="side in arcmin (default 2.34375)")
    add("--periodic", action="store_true", default=None, help="patches wrap around, as the paper's")
    add("--null-fraction", type=float, help="the share of skies with α = 0 (the paper's is 0.2)")
    add("--temperature", action="store_true", default=None, help="store T beside Q and U")
    add("--engine", choices=["fft", "orphics"], help="default: fft")
    sky_options.add_spectra(parser)
    return parser


def recipe(options: argparse.Namespace) -> tuple[Any, Any]:
    flat = {name: getattr(options, name) for name in FLAT_OPTIONS}
    flat = {k: v for k, v in flat.items() if v is not None} | sky_options.given_spectra(options)
    if options.sky == "full":
        if flat:
            raise ValueError(f"--{next(iter(flat)).replace('_', '-')} is for --sky flat only.")
        if options.noise is not None:
            print("Full skies are stored without noise, so --noise has no effect.")
        from skyreconnet.skies import dataset_recipe as full_skies

        return full_skies(nside=options.nside or 64, count=options.count, seed=options.seed)
    if options.noise is None or options.nside:
        raise ValueError("Flat skies need --noise, and --nside is for --sky full only.")
    from resunet_cmb.simulation import dataset_recipe, make_simulator

    simulator = make_simulator(options.noise, **flat)
    return dataset_recipe(simulator, count=options.count, seed=options.seed)


@command.parsed_by(make_parser)
def main(options: argparse.Namespace) -> None:
    from resunet_cmb.common.io.datasets import write_dataset
    from resunet_cmb.common.outputs import run_folder

    out = options.out or run_folder(None, "simulate") / "skies.h5"
    write_dataset(out, *recipe(options), **command.picked(options, "workers", "mpi", "overwrite"))
    command.report_written(out)


if __name__ == "__main__":
    command.run(main)
