"""Choosing which terms of a model a map's band powers demand."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_DEMANDED = 13.0  # the fall in χ² for which a term is freed
_PIVOT, _LONGEST_MODE = 500.0, 30.0  # of the power law, which is flat on longer scales
_LEVELS_PER_OCTAVE = 4  # of an excess, so that like tiles share their filters
SLOPES = (-1.5, -2.0, -2.5, -3.0, -4.0)


class Fit(NamedTuple):
    chi2: float
    terms: np.ndarray
    slope: int  # its place in SLOPES
    model: np.ndarray


def demanded(
    fit: Callable[[frozenset[int]], Fit], terms: set[int], always: set[int]
) -> tuple[frozenset[int], Fit]:
    """Free these terms, and then fix again, one by one, those that the map can do without."""
    free = frozenset(terms)
    best = fit(free)
    while free - always:
        fits = {term: fit(free - {term}) for term in sorted(free - always)}
        term = min(fits, key=lambda term: fits[term].chi2)
        if fits[term].chi2 - best.chi2 > _DEMANDED:
            break
        free, best = free - {term}, fits[term]
    return free, best


def power_law(ell: np.ndarray, slope: float) -> np.ndarray:
    """It is 1 at ℓ = 500."""
    return (np.maximum(ell, _LONGEST_MODE) / _PIVOT) ** slope


def levelled(power: float) -> float:
    return 2 ** (round(_LEVELS_PER_OCTAVE * np.log2(power)) / _LEVELS_PER_OCTAVE) if power else 0.0
