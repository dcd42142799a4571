"""Noticing a HEALPix map that was read in the wrong ordering."""

from collections.abc import Callable

import ducc0
import numpy as np

from resunet_cmb.common.geometry import Healpix
from resunet_cmb.common.skymap import SkyMap

_SAMPLED, _FEWEST_PAIRS = 3000, 2000
_ROUGHER = 1.2  # in the median step between neighbours, which chance moves by a few percent
_MORE_SCATTERED = 0.7  # in the share of a seen pixel's neighbours that are seen


def require_true_ordering(sky: SkyMap, *, stated: bool) -> None:
    """A sky is smoother, and its seen part more compact, in its true ordering than in the other.

    Some true masks are not compact. So that counts only unless the user has `stated` the ordering.
    """
    sphere = sky.geometry
    if not isinstance(sphere, Healpix) or not sphere.can_nest:
        return
    values, seen = sky.values[0, 0], sky.seen[0]
    index = np.flatnonzero(seen)
    index = index[:: len(index) // _SAMPLED + 1]
    ring, nested = sphere.base, ducc0.healpix.Healpix_Base(sphere.nside, "NEST")

    def other_neighbours(index: np.ndarray) -> np.ndarray:
        numbers = sphere.numbers(index)
        if not sky.form.nested:
            return sphere.places(nested.neighbors(numbers))
        around = ring.neighbors(ring.ring2nest(numbers))
        return np.where(around < 0, -1, sphere.places(ring.nest2ring(around.clip(0))))

    def steps(neighbours: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        around = neighbours(index)
        return abs(values[around] - values[index, None])[(around >= 0) & seen[around]]

    ours, others = steps(sphere.neighbours), steps(other_neighbours)
    if len(others) < _FEWEST_PAIRS:
        return
    read, other = ("NESTED", "RING") if sky.form.nested else ("RING", "NESTED")
    remedy = f"Pass `nest={not sky.form.nested}`, or mend the file's ORDERING."
    if len(ours) >= _FEWEST_PAIRS and np.median(ours) > _ROUGHER * np.median(others):
        raise ValueError(f"The map was read as {read}, and is smooth only as {other}. {remedy}")
    if not stated and len(ours) < _MORE_SCATTERED * len(others):
        raise ValueError(
            f"The map was read as {read}, and its seen pixels join up only as {other}. {remedy} "
            f"Or else its mask is {other}: reorder that. If both are right, pass "
            f"`nest={sky.form.nested}`."
        )
