"""What every command shares: its parser, how it speaks, and errors as one message."""

import argparse
import dis
import math
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from resunet_cmb.common.learning.devices import Devices
from resunet_cmb.common.learning.recipe import CHECKPOINT, HISTORY, QUICK
from resunet_cmb.common.outputs import claim

_PACKAGES = ("pipelines", "resunet_cmb", "skyreconnet")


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


def parsed_by(
    make: Callable[[], argparse.ArgumentParser],
) -> Callable[[Callable[[argparse.Namespace], None]], Callable[..., None]]:
    """Make a function of the options into one of the command line, which speaks of its flags."""

    def decorate(work: Callable[[argparse.Namespace], None]) -> Callable[..., None]:
        def main(arguments: list[str] | None = None) -> None:
            options = make().parse_args(arguments)
            with _speaking(options):
                work(options)

        return main

    return decorate


@contextmanager
def _speaking(options: argparse.Namespace) -> Iterator[None]:
    """Print the libraries' progress and notes, and name options as flags in those and in errors."""
    import logging  # --help need not wait for it

    from resunet_cmb.common.notices import Note, log

    def as_flag(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name not in options:
            return match[0]
        flag = name.replace("_", "-")
        switches = {None: f"--{flag}", "True": f"--{flag}", "False": f"--no-{flag}"}
        return switches.get(value) or f"--{flag} " + value.strip('"')

    def with_flags(message: object) -> str:
        return re.sub(r"`(\w+)(?:=([^`]+))?`", as_flag, str(message))

    def show(message: Any, category: type, *_: Any, **__: Any) -> None:
        print(f"{'Note' if category is Note else 'Warning'}: {with_flags(message)}", flush=True)

    handler, level = logging.StreamHandler(sys.stdout), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False  # TensorFlow gives the root logger a handler of its own
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show
            yield
    except ValueError as error:
        if type(error) is ValueError:
            error.args = (with_flags(error),)
        raise
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = True


def picked(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(options, name) for name in names}


def add_map_options(parser: argparse.ArgumentParser, columns: str) -> Callable[..., Any]:
    """The options that say how to read a map. Returns what adds more to their group."""
    add = parser.add_argument_group("the files").add_argument
    add("--columns", nargs="+", metavar="NAME", help=f"or planes or extensions: {columns}")
    add("--mask-column", metavar="NAME", help="default: the one for each Stokes parameter")
    add("--unit", help="the map's, such as K, mK or uK, in place of the header's")
    add("--convention", type=str.upper, choices=["COSMO", "IAU"], help="in place of the header's")
    add("--nest", action=argparse.BooleanOptionalAction, help="in place of the header's ORDERING")
    return add


def add_seed(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=natural, default=0, help="random seed (default 0)")


def add_recipe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--recipe",
        choices=["published", QUICK],
        help="how --preset paper is trained: as published (the default), or by our quick recipe",
    )


def add_long_run_options(parser: argparse.ArgumentParser) -> None:
    """The options of both training commands for resuming and for many devices."""
    add = parser.add_argument_group("long runs and many devices").add_argument
    add("--resume", action="store_true", help="continue the killed run in --out")
    add("--devices", type=positive_int, default=1, help="GPUs, or parts of the CPU, on each host")
    add(
        "--mixed-precision",
        action="store_true",
        help="bfloat16 convolutions (not for the guided or fast network)",
    )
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


@contextmanager
def claim_run(options: argparse.Namespace, folder: Path, *names: str) -> Iterator[list[Path]]:
    """Reserve a training run's outputs, and yield them.

    A resumed run replaces its own outputs, and only a checkpoint shows that they are its own.
    """
    outputs = [folder / name for name in ("model.keras", HISTORY, *names)]
    overwrite = options.overwrite or (options.resume and (folder / CHECKPOINT).exists())
    written = [*outputs, folder / CHECKPOINT] if options.process_id == 0 else []
    with claim(*written, overwrite=overwrite):
        yield outputs


def picture_beside(out: Path) -> Path:
    return out.with_name(re.sub(r"(?i)\.gz$", "", out.name)).with_suffix(".png")


def number_or_path(text: str) -> float | Path:
    try:
        return float(text)
    except ValueError:
        return Path(text)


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
    except OSError as error:
        sys.exit(f"Error: {error.strerror if error.errno and not error.filename else error}")
    except Exception as error:
        if is_refusal(error):
            sys.exit(f"Error: {error}")
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit("This is an internal error, not a fault in your input. Please report it.")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)


def is_refusal(error: BaseException) -> bool:
    """Whether a `raise ValueError` of ours made it. Python and NumPy raise those for bugs."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or not isinstance(error, ValueError):
        return False
    frame = last.tb_frame
    ours = str(frame.f_globals.get("__package__")).partition(".")[0] in _PACKAGES
    return ours and dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
