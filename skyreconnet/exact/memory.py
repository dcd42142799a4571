"""Refusing a fill that cannot fit in memory, before it starts."""

import os
import resource
from pathlib import Path

from skyreconnet.exact.solver import blocks_for
from skyreconnet.grids import Grid, Plane

_BYTES_A_VALUE = 190  # maps, coefficients and trends, as measured
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def bytes_needed(grid: Grid, fields: int, seen_share: float, samples: int) -> float:
    blocks = blocks_for(grid)
    # A block of Q and U has twice the rows and twice the columns of one of T.
    preconditioner = 4.8 * (blocks.size + blocks.neighbours) * (1 if fields == 1 else 5)
    maps = (_BYTES_A_VALUE * (2 if isinstance(grid, Plane) else 1) + 8 * samples) * fields
    return grid.size * (seen_share * preconditioner + maps)


def bytes_available() -> float:
    """The least of the machine's memory, the container's limit and the process's limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    if _CONTAINER_LIMIT.exists() and (text := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        limits.append(int(text))
    return min(limit for limit in limits if limit > 0)


def require_memory(grid: Grid, fields: int, seen_share: float, samples: int) -> None:
    needed, available = bytes_needed(grid, fields, seen_share, samples), bytes_available()
    if needed > available:
        raise ValueError(
            f"This fill at {grid} needs about {needed / 1e9:.1f} GB of memory, and there are "
            f"{available / 1e9:.1f} GB. Degrade the map, fill the temperature alone, hold fewer "
            "samples at once, or use a larger machine."
        )
