"""Spreading independent jobs over threads, processes or MPI ranks, in order and in flat memory."""

import ctypes
import operator
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import cache, partial
from itertools import chain, islice
from typing import Any

import numpy as np
from tqdm import tqdm

from resunet_cmb.common.processes import ProcessPool

Relay = Callable[..., Any]
_LARGE_BLOCK = 31 * 2**20  # bytes; glibc learns from none over 32 MiB


def available_cores() -> int:
    """The cores that this process may use, which on a cluster is not all that the node has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def progress[Result](results: Iterable[Result], label: str, total: int) -> Iterable[Result]:
    """Show a bar if the work takes over three seconds. A log file gets few updates."""
    pause = 0.5 if sys.stderr.isatty() else 20
    return tqdm(results, label, total, leave=False, delay=3, mininterval=pause, unit="")


def ordered_map[Job, Result](
    work: Callable[[Job], Result],
    jobs: Iterable[Job],
    *,
    workers: int | None = None,
    threads: bool = False,
    mpi: bool = False,
) -> Iterator[Result]:
    """Yield `work(job)` for each job. `Executor.map` would hold every result at once."""
    rest = iter(jobs)
    first = list(islice(rest, workers or available_cores()))
    workers, jobs = len(first), chain(first, rest)
    pool: Executor
    if mpi:
        pool = _mpi_pool()
        workers = pool.num_workers  # type: ignore[attr-defined]
    elif workers <= 1:
        yield from map(work, jobs)
        return
    elif threads:
        pool = ThreadPoolExecutor(workers)
    else:
        pool = ProcessPool(workers)
    try:
        running = deque(pool.submit(work, job) for job in islice(jobs, workers + 1))
        for job in jobs:
            yield running.popleft().result()
            running.append(pool.submit(work, job))
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        _return_freed_memory()


def relayed_map[Job, Result](
    work: Callable[[Relay, Job], Result], jobs: Iterable[Job], *, mpi: bool
) -> Iterator[Result]:
    """`ordered_map` on threads, for work that holds a large map which cannot be sent.

    It passes its heavy step through the relay: `relay(function, *arguments)`. With `mpi` that runs
    on another rank.
    """
    if not mpi:
        yield from ordered_map(partial(work, operator.call), jobs, threads=True)
        return
    with _mpi_pool() as pool:

        def relay(function: Callable[..., Any], *arguments: Any) -> Any:
            return pool.submit(function, *arguments).result()

        waiting = pool.num_workers + available_cores()  # type: ignore[attr-defined]
        yield from ordered_map(partial(work, relay), jobs, threads=True, workers=waiting)


@cache
def reuse_freed_memory() -> None:
    """Until it has freed one large block, glibc gives each small one back, and faults it in anew.

    That costs a quarter of the time of code that makes many temporary maps.
    """
    np.empty(_LARGE_BLOCK, np.uint8)


def _return_freed_memory() -> None:
    """glibc keeps what each thread has freed, where no other thread's large arrays can use it."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _mpi_pool() -> Executor:
    try:
        from mpi4py.futures import MPIPoolExecutor
    except (ImportError, RuntimeError) as error:
        raise ValueError(
            f"MPI needs an MPI library and mpi4py (the package's mpi extra): {error}"
        ) from error
    return MPIPoolExecutor()
