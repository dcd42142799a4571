"""What `pipelines.benchmark` times. Each system's module here lists its `CASES`."""

import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

Work = Callable[[], object]


@dataclass(frozen=True)
class Case:
    """One piece of work. Each case runs in a process of its own, which gives its peak memory."""

    name: str
    prepare: Callable[[Path], Work]  # gets a scratch folder; is not timed
    items: int = 1  # the time is reported per item
    peer: str | None = None  # the name of the case to compare with
    needs: str | None = None  # a module without which the case is skipped
    cold: bool = False  # time the first call, and only that
    one_core: bool = False


def command(name: str, *arguments: str) -> Work:
    """A command in a new process, so that its start-up counts."""
    line = [sys.executable, "-m", f"pipelines.{name}", *arguments, "--overwrite"]
    return partial(subprocess.run, line, check=True, capture_output=True)


def seconds_per_item(case: Case, scratch: Path, budget: float = 2.0) -> float:
    """Return the best time of the calls that fit in `budget` seconds, after one to warm up."""
    work = case.prepare(scratch)
    if not case.cold:
        work()
    times: list[float] = []
    while not times or (not case.cold and sum(times) < budget):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times) / case.items
