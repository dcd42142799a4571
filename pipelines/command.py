"""What every command shares: its parser, and errors as one message."""

import argparse
import math
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from resunet_cmb.common.devices import Devices
from resunet_cmb.common.outputs import CHECKPOINT


def make_parser(name: str, doc: str | None) -> argparse.ArgumentParser:
    """Return a parser with --overwrite. `doc` is the module's docstring, with an example."""
    parser = argparse.ArgumentParser(
        prog=f"python -m pipelines.{name}",
        description=doc,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--overwrite", action="store_true", help="replace existing outputs")
    return parser


def add_seed(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=natural, default=0, help="random seed (default 0)")


def add_long_run_options(parser: argparse.ArgumentParser) -> None:
    """The options of both training commands for resuming and for many devices."""
    add = parser.add_argument_group("long runs and many devices").add_argument
    add("--resume", action="store_true", help="continue the killed run in --out")
    add("--devices", type=positive_int, default=1, help="GPUs, or parts of the CPU, on each host")
    add("--mixed-precision", action="store_true", help="bfloat16 convolutions (paper preset only)")
    add("--coordinator", metavar="HOST:PORT", help="where process 0 listens, for several hosts")
    add("--processes", type=positive_int, default=1, help="how many hosts take part")
    add("--process-id", type=natural, default=0, help="this host's number, from 0")


def chosen_devices(options: argparse.Namespace) -> Devices:
    if options.resume and options.out is None:
        raise ValueError("--resume needs --out, the folder of the run to continue.")
    return Devices(
        options.devices,
        options.mixed_precision,
        options.coordinator,
        options.processes,
        options.process_id,
    )


def may_replace(options: argparse.Namespace, folder: Path) -> bool:
    """A resumed run replaces its own outputs, and only a checkpoint shows that they are its own."""
    return options.overwrite or (options.resume and (folder / CHECKPOINT).exists())


def natural(text: str) -> int:
    if int(text) < 0:
        raise argparse.ArgumentTypeError(f"{text} is negative")
    return int(text)


def positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def positive_float(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def report_written(*paths: Path) -> None:
    print("Wrote", *(f"  {path}" for path in paths), sep="\n")


def run(main: Callable[[], None]) -> None:
    """Run `main`, and end with one message, not a traceback, if the input was bad."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # A scheduler's SIGTERM then unwinds like Ctrl-C, which removes half-written files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except (ValueError, OSError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
