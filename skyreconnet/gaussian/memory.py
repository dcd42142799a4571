"""Fitting a fill into the memory, or refusing it before it starts."""

import os
import resource
from pathlib import Path

from resunet_cmb.common.geometry import Flat, Lattice
from skyreconnet.gaussian.conditioning import BlockSizes

_BYTES_A_VALUE = 190  # maps, coefficients and trends, as measured
# Large blocks take twice the memory, and at Nside 1024 a quarter of the iterations.
_SMALL, _LARGE = BlockSizes(5, 48), BlockSizes(6, 96)
_BYTES_AN_ENTRY = 4.8  # of the preconditioner, with its indices
_ROOMY, _LARGE_FROM = 0.8, 10_000  # large blocks need this share of memory, and these pixels
SHARED_FROM = 4_000_000  # pixels of one scale, from which like blocks of T share their entries
_UNSHARED = 0.3  # the share of those entries that is left under a usual mask
_WORKING_COPIES = 4
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def bytes_needed(
    grid: Lattice, fields: int, seen_share: float, samples: int, blocks: BlockSizes
) -> float:
    # A block of Q and U has twice the rows and twice the columns of one of T.
    preconditioner = _BYTES_AN_ENTRY * (blocks.size + blocks.neighbours) * (1 if fields == 1 else 5)
    if fields == 1 and grid.size * seen_share > 2 * SHARED_FROM:
        preconditioner *= _UNSHARED
    padding = 2 if isinstance(grid, Flat) else 1 if grid.listed is None else 5
    maps = (_BYTES_A_VALUE * padding + 8 * samples) * fields
    return grid.size * (seen_share * preconditioner + maps)


def bytes_available() -> float:
    """The least of the machine's memory, the container's limit and the process's limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    if _CONTAINER_LIMIT.exists() and (text := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        limits.append(int(text))
    return min(limit for limit in limits if limit > 0)


def affordable_blocks(grid: Lattice, fields: int, seen_share: float, samples: int) -> BlockSizes:
    """Return the preconditioner's blocks, or raise ValueError if not even the small ones fit."""
    available = bytes_available()
    roomy = bytes_needed(grid, fields, seen_share, samples, _LARGE) < _ROOMY * available
    blocks = _LARGE if roomy and grid.size > _LARGE_FROM else _SMALL
    _require(bytes_needed(grid, fields, seen_share, samples, blocks))
    return blocks


def require_room_for_samples(values: int, samples: int) -> None:
    """For a fill that needs little more than its input and its results."""
    _require(8 * values * (samples + _WORKING_COPIES))


def require_room_for_blocks(grid: Lattice, count: int, blocks: BlockSizes) -> None:
    """Once it is known how many are unlike any other, as many holes or rough noise make them."""
    entries = count * blocks.size * (blocks.size + blocks.neighbours)
    _require(bytes_needed(grid, 1, 0, 0, blocks) + _BYTES_AN_ENTRY * entries)


def _require(needed: float) -> None:
    if needed > (available := bytes_available()):
        raise ValueError(
            f"This fill needs about {needed / 1e9:.1f} GB of memory, and there are "
            f"{available / 1e9:.1f} GB. Degrade the map, fill the temperature alone, hold fewer "
            "samples at once, or use a larger machine."
        )
