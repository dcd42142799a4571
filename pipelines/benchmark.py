"""Time every feature beside its peer, with peak memory. Run it on a quiet machine.

Examples:
  python -m pipelines.benchmark --out timings.json
  python -m pipelines.benchmark --only quadratic "one patch"
"""

import argparse
import multiprocessing
import os
import platform
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pipelines import command
from pipelines.benchmarks.timing import Case, seconds_per_item
from resunet_cmb.common.outputs import claim, run_folder, write_json


def all_cases() -> dict[str, Case]:
    from pipelines.benchmarks import inpainting, reconstruction

    return {case.name: case for case in (*reconstruction.CASES, *inpainting.CASES)}


def measure(name: str) -> dict[str, float]:
    """Run one case in this process, which is new."""
    case = all_cases()[name]
    if case.one_core and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    with tempfile.TemporaryDirectory() as scratch:
        seconds = seconds_per_item(case, Path(scratch))
    users = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    peak = max(resource.getrusage(user).ru_maxrss for user in users)
    return {"seconds": seconds, "peak_gb": peak / (1e9 if sys.platform == "darwin" else 1e6)}


def make_parser() -> argparse.ArgumentParser:
    parser = command.make_parser("benchmark", __doc__)
    parser.add_argument("--out", type=Path, metavar="FILE.json", help="default: under data/runs")
    parser.add_argument("--only", nargs="+", metavar="TEXT", help="the cases whose names hold this")
    return parser


@command.parsed_by(make_parser)
def main(options: argparse.Namespace) -> None:
    from resunet_cmb.common.workers import available_cores

    out = options.out or run_folder(None, "benchmark") / "timings.json"
    with claim(out, overwrite=options.overwrite):
        machine = {"cores": available_cores(), "architecture": platform.machine()}
        write_json(out, {"format_version": 1, **machine, "cases": run_cases(options.only)})
    command.report_written(out)


def run_cases(only: list[str] | None) -> dict[str, dict[str, Any]]:
    """Run the cases whose names hold any of these texts, after their peers."""
    cases = all_cases()
    wanted = {name for name in cases if any(text in name for text in only or [""])}
    if not wanted:
        raise ValueError(f"No case matches --only. They are: {'; '.join(cases)}.")
    peers = {cases[name].peer for name in wanted}
    results: dict[str, dict[str, Any]] = {}
    for name in sorted((n for n in cases if n in wanted | peers), key=lambda n: n not in peers):
        case = cases[name]
        if case.needs and not find_spec(case.needs):
            results[name] = {"skipped": f"{case.needs} is not installed"}
            print(f"{name:<48} skipped: {results[name]['skipped']}")
            continue
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            result: dict[str, Any] = process.submit(measure, name).result()
        line = f"{name:<48} {result['seconds']:>9.4g} s {result['peak_gb']:>6.2f} GB"
        if peer_seconds := results.get(case.peer or "", {}).get("seconds"):
            result |= {"peer": case.peer, "speedup": peer_seconds / result["seconds"]}
            line += f"   {result['speedup']:.1f}× {case.peer}"
        results[name] = result
        print(line, flush=True)
    return results


if __name__ == "__main__":
    command.run(main)
