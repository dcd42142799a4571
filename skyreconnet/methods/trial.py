"""Checking a network on the map in hand: it fills seen pixels that are hidden for the purpose.

The trial holes lie beside the true ones, since a network may fail in one part of the sky alone.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from resunet_cmb.common.geometry import Lattice
from resunet_cmb.common.skymap import SkyMap
from skyreconnet.diffusive import DiffusiveFill
from skyreconnet.methods.corrected import Corrected
from skyreconnet.methods.interface import Method
from skyreconnet.observed import lattice
from skyreconnet.roughness import neighbourhoods, shores

_STEPS_FROM_HOLE, _SPACING = 4, 5  # of the trial holes' middles, in pixels
_MOST_HOLES, _FEWEST_HOLES = 2000, 8
_PIXELS_A_HOLE = 300  # denser holes would change how the network sees the whole map
_WORSE = 2.0  # than the diffusive fill in all, in mean square error
_WORSE_IN_ONE = 5.0  # than both its error in that hole and its usual error
_SMOOTH = 0.15  # of the diffusive fill's error, below which the exact fill may do far better
_WORSE_THAN_EXACT = 2.0
_WORSE_THAN_UNCORRECTED = 1.15
_ON_TRIAL = "On seen pixels hidden as a trial"


class FailedTrial(ValueError):
    def __init__(self, finding: str) -> None:
        super().__init__(f"{finding} Use the exact method, or `check=False` to see this fill.")
        self.finding = finding


def require_sound_fill(
    sky: SkyMap, network_for: Callable[[SkyMap], Method], exact_for: Callable[[SkyMap], Method]
) -> None:
    """Refuse a network that loses badly to diffusion, and warn if it does to the exact fill."""
    trial = _Trial(sky)
    if not trial.is_possible():
        return
    ours, diffusive = trial.errors(trial.set_up(network_for)), trial.diffusive_errors()
    _require_no_worse(ours, diffusive, _ON_TRIAL)
    if ours.mean() < _SMOOTH * diffusive.mean():
        ratio = ours.mean() / trial.errors(trial.set_up(exact_for)).mean()
        if ratio > _WORSE_THAN_EXACT:
            warnings.warn(
                f"{_ON_TRIAL}, the network's squared error is {ratio:.2g} times the exact fill's. "
                "This map is smoother than those that it learnt from. Use the exact method.",
                stacklevel=2,
            )


def require_sound_correction(sky: SkyMap, corrected_for: Callable[[SkyMap], Corrected]) -> None:
    """The same for the foreground network, which must not spoil the fill that it corrects."""
    trial = _Trial(sky)
    if not trial.is_possible():
        return
    way = trial.set_up(corrected_for)
    ours, before = trial.errors(way), trial.errors(way, way.uncorrected)
    _require_no_worse(ours, trial.diffusive_errors(), _ON_TRIAL, excused=before)
    if ours.mean() > _WORSE_THAN_UNCORRECTED * before.mean():
        raise FailedTrial(
            f"{_ON_TRIAL}, the network's squared error is {ours.mean() / before.mean():.3g} times "
            "the exact fill's."
        )


def require_sound_under_own_mask(sky: SkyMap, network: Method, exact: Method) -> None:
    """A network that knows one mask can hide no more. An exact sample stands in for the truth."""
    truth = next(exact.samples([np.random.SeedSequence(0)]))
    diffused = DiffusiveFill(lattice(sky), sky.seen[0])(sky.values[0, 0])[~sky.seen[0]]
    ours, diffusive = (np.mean((x - truth) ** 2, keepdims=True) for x in (network.mean(), diffused))
    _require_no_worse(ours, diffusive, "Against a sample of the hidden sky")


class _Trial:
    """Its errors are mean squares in each trial hole."""

    def __init__(self, sky: SkyMap) -> None:
        self._grid, self._truth = lattice(sky), sky.values[0, 0]
        self._holes = _trial_holes(self._grid, sky.seen[0])
        self._hidden = np.zeros_like(sky.seen[0])
        self._hidden[self._holes] = True
        self._sky = replace(sky.masked(sky.seen & ~self._hidden), unseen_values=None)

    def is_possible(self) -> bool:
        if len(self._holes) < _FEWEST_HOLES:
            warnings.warn("Too little of the map is seen to check the network on it.", stacklevel=2)
        return len(self._holes) >= _FEWEST_HOLES

    def set_up[Way: Method](self, way_for: Callable[[SkyMap], Way]) -> Way:
        with warnings.catch_warnings(action="ignore"):  # the true fill has said it all
            return way_for(self._sky)

    def errors(self, way: Method, fill: np.ndarray | None = None) -> np.ndarray:
        fill = way.mean() if fill is None else fill
        found = fill[np.searchsorted(np.flatnonzero(way.filled), self._holes)]
        return np.mean((found - self._truth[self._holes]) ** 2, axis=1)

    def diffusive_errors(self) -> np.ndarray:
        diffused = DiffusiveFill(self._grid, self._sky.seen[0], self._hidden)(self._truth)
        return np.mean((diffused - self._truth)[self._holes] ** 2, axis=1)


def _require_no_worse(
    ours: np.ndarray, diffusive: np.ndarray, where: str, excused: np.ndarray | float = 0
) -> None:
    """`excused` is the error in each hole that was there before the network."""
    usual = diffusive.mean()
    if not usual > 0:
        return
    for ratio, limit, extent in (
        (ours.mean() / usual, _WORSE, ""),
        (np.max(ours / np.maximum(diffusive, usual).clip(excused)), _WORSE_IN_ONE, " in one place"),
    ):
        if not ratio < limit:
            raise FailedTrial(
                f"{where}, the network's squared error{extent} is {ratio:.3g} times the diffusive "
                "fill's."
            )


def _trial_holes(grid: Lattice, seen: np.ndarray) -> np.ndarray:
    """Squares of nine seen pixels, [holes, 9], apart from each other and from the true holes."""
    shore = shores(grid, seen, np.flatnonzero(~seen), _STEPS_FROM_HOLE)[-1]
    middles = np.random.default_rng(0).permutation(shore)[: 20 * _MOST_HOLES]
    squares = neighbourhoods(grid, seen, middles)
    if not len(squares):
        return squares
    places = grid.positions(squares[:, 0])
    step = np.median(np.linalg.norm(grid.positions(squares[:, 1]) - places, axis=1))
    tree, free, chosen = KDTree(places), np.ones(len(places), bool), []
    for index in range(len(places)):
        if free[index]:
            chosen.append(index)
            free[tree.query_ball_point(places[index], _SPACING * step)] = False
    return squares[chosen[: np.clip(seen.sum() // _PIXELS_A_HOLE, 2 * _FEWEST_HOLES, _MOST_HOLES)]]
