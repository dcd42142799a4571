"""Scoring the fills on maps that took no part in training."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tqdm import tqdm

from resunet_cmb.common.geometry import Healpix, Lattice
from skyreconnet.diffusive import DiffusiveFill
from skyreconnet.inpainting import inpaint
from skyreconnet.skies import TEST, TEST_VIEWING, numbered_sky
from skyreconnet.spectra import auto_spectra, band_ratios

SCORES_VERSION = 1
BEST = "exact, true spectrum"

HeldOut = tuple[np.ndarray, np.ndarray, dict[str, Any] | None]
"""A whole flat map, its mask, and the options that tell the exact fill the truth, if known."""


@dataclass(frozen=True)
class FillScores:
    grid: Lattice
    maps: int
    hidden: float
    errors: dict[str, float]  # mean square inside the mask, over the map's variance
    ratios: dict[str, dict[str, float]]  # mean spectrum over the truth's, in bands
    example: dict[str, np.ndarray]  # the first map: its mask, the truth and each fill
    history: list[dict[str, float]] = field(default_factory=list)  # if it was just trained

    @property
    def gap_closed(self) -> float:
        """How far the network gets from the diffusive fill's error to the exact fill's."""
        start, goal = self.errors["diffusive"], self.errors.get(BEST, self.errors["exact"])
        return (start - self.errors["network"]) / (start - goal)

    def as_json(self) -> dict[str, Any]:
        return {
            "format_version": SCORES_VERSION,
            "maps": self.maps,
            "hidden_fraction": self.hidden,
            "error_in_mask": self.errors,
            "spectrum_ratio": self.ratios,
            "gap_closed": self.gap_closed,
        }


def simulated_cases(sphere: Healpix, seen: np.ndarray, count: int, seed: int) -> Iterator[HeldOut]:
    """Skies with a one-pixel beam and 3 µK of noise a pixel."""
    for index in range(count):
        sky, cl = numbered_sky(sphere, TEST_VIEWING, seed, TEST, index)
        beam, noise = TEST_VIEWING.beam(sphere), TEST_VIEWING.noise(sphere)
        yield sky, seen, {"cl": cl, "beam": beam, "noise": noise}


def score(
    model: Any, grid: Lattice, cases: Iterable[HeldOut], count: int, seed: int, *, logarithm: bool
) -> FillScores:
    """Fill each case in every way. Unless told the truth, a fill knows only the seen pixels."""
    errors, spectra = defaultdict(list), defaultdict(list)
    example: dict[str, np.ndarray] = {}
    hidden = []
    for index, (truth, seen, known) in enumerate(
        tqdm(cases, "Scoring", count, leave=False, delay=2)
    ):
        masked = np.where(seen, truth, np.nan).reshape(grid.shape)
        fills = {"zeros": truth * seen, "diffusive": DiffusiveFill(grid, seen)(truth)}
        for name, network in (("network", model), ("exact", None)):
            how: dict[str, Any] = {"model": network, "check": False, "logarithm": logarithm}
            fill = inpaint(masked, method=name, seed=seed * 2**32 + index, tolerance=3e-4, **how)
            fills[name], fills[f"{name} sample"] = fill.mean.ravel(), fill.samples[0].ravel()
        if known is not None:
            fills[BEST] = inpaint(masked, samples=0, tolerance=1e-3, **known).mean
        for name, values in fills.items():
            errors[name].append(np.mean((values - truth)[~seen] ** 2) / truth.var())
        for name, values in {"truth": truth, **fills}.items():
            spectra[name].append(auto_spectra(grid, values)[0] / (1 if known else truth.var()))
        hidden.append(1 - seen.mean())
        example = example or {"seen": seen, "truth": truth, **fills}
    means = {name: np.mean(rows, axis=0) for name, rows in spectra.items()}
    return FillScores(
        grid,
        len(hidden),
        float(np.mean(hidden)),
        {name: float(np.mean(values)) for name, values in errors.items()},
        {name: band_ratios(means[name], means["truth"]) for name in errors},
        example,
    )
