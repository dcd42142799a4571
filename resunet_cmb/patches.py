"""A flat patch as it was observed, and what every estimator makes of one."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from resunet_cmb.common.experiment import Curve, Experiment
from resunet_cmb.common.flat_simulation import Simulator, Sky, shared_simulator
from resunet_cmb.common.flat_sky import Grid, filter_maps
from resunet_cmb.common.spectra import Spectra

_HIGHEST_MODE = 3000.0

Gains = Mapping[str, Curve]
"""For each field, the function of L by which to multiply its modes."""


@dataclass(frozen=True, eq=False)
class Patch:
    """Patches that were observed alike are equal, so that they can share filters and A_ℓ."""

    experiment: Experiment
    grid: Grid = field(default_factory=Grid)
    periodic: bool = False
    depth: np.ndarray | None = None  # inverse noise variance over the experiment's; 0 if unseen

    @cached_property
    def seen(self) -> np.ndarray:
        return np.ones(self.grid.shape, bool) if self.depth is None else self.depth > 0

    @cached_property
    def digest(self) -> str:
        depth = b"" if self.depth is None else self.depth.astype(np.float16).tobytes()
        described = repr((self.experiment, self.grid, self.periodic)).encode()
        return hashlib.sha256(described + depth).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Patch) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    @property
    def highest_mode(self) -> float:
        """The L up to which A_ℓ is applied. Beyond, it would raise noise that pixels then alias."""
        return min(_HIGHEST_MODE, 0.7 * self.experiment.lmax)

    def mean_variance(self, weight: np.ndarray) -> float:
        """The weighted mean of the noise variance over the experiment's."""
        if self.depth is None or not weight.any():
            return 1.0
        return float(np.average(self.seen / np.where(self.seen, self.depth, 1), weights=weight))

    def simulator(self, spectra: Spectra) -> Simulator:
        return shared_simulator(self.experiment, spectra, self.grid, self.periodic)

    def simulate(self, spectra: Spectra, seed: int, index: int, **options: Any) -> Sky:
        """Return a sky with this patch's noise. The options are those of `Simulator.sky`."""
        if self.depth is not None:
            uneven = self.seen / np.sqrt(np.where(self.seen, self.depth, 1))
            options["noise_scale"] = options.get("noise_scale", 1) * uneven
        return self.simulator(spectra).sky(seed, index, **options)


class Estimate(NamedTuple):
    """One patch's fields, before any sharp edge is put on them, so that they can be filtered."""

    fields: dict[str, np.ndarray]  # on a periodic grid that holds the patch
    border: int  # how far into that grid the patch starts
    window: np.ndarray  # on the patch
    edge: np.ndarray  # the factor of the window that the fields still lack

    def unedged(self, name: str) -> np.ndarray:
        (ny, nx), start = self.window.shape, self.border
        return self.fields[name][start : start + ny, start : start + nx]

    def on_patch(self) -> dict[str, np.ndarray]:
        """The estimates of window × field."""
        return {name: self.unedged(name) * self.edge for name in self.fields}

    def tapered(self, grid: Grid) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The estimates under the paper's taper, and what to multiply a truth by to match them."""
        taper = grid.paper_taper()
        if np.array_equal(self.window, taper):
            return self.on_patch(), taper
        return {name: maps * taper for name, maps in self.on_patch().items()}, self.window * taper

    def times(self, gains: Gains, pixel: float) -> "Estimate":
        """Multiply the modes by their gains. A uniform α is measured without bias, and stays."""
        fields = dict(self.fields)
        for name in gains.keys() & fields.keys():
            uniform = np.float32(0)
            if name == "alpha" and self.border:
                uniform = np.sum(self.unedged(name) * self.edge) / self.window.sum()
            gain = _on_modes(gains[name], Grid(fields[name].shape, pixel))
            fields[name] = filter_maps(fields[name] - uniform, gain) + uniform
        return self._replace(fields=fields)


@lru_cache(maxsize=32)
def _on_modes(curve: Curve, grid: Grid) -> np.ndarray:
    return curve(grid.ell).astype(np.float32)


class Estimator(Protocol):
    """A network or a quadratic estimator."""

    @property
    def spectra(self) -> Spectra:
        """Those that its filters assume."""

    def __call__(self, qu: np.ndarray, patch: Patch) -> Estimate:
        """Estimate the fields from one map's Q and U, [y, x, 2], whatever is in unseen pixels."""

    def __hash__(self) -> int:
        """Calibrations are kept for each estimator."""

    def rough_gains(self, patch: Patch) -> Gains:
        """What theory expects A_ℓ to be."""

    def rotation_noise(self, patch: Patch) -> float:
        """N_L of α at the longest scales, or NaN if this estimator cannot fit a uniform angle."""
