"""A flat patch as it was observed, and what every estimator makes of one."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np

from resunet_cmb.common.flat_skies import AnySky, Simulator, shared_simulator
from resunet_cmb.common.geometry import Flat, cosine_ramp, filter_maps
from resunet_cmb.common.instrument import Curve, Experiment
from resunet_cmb.common.theory import Spectra
from resunet_cmb.common.workers import ordered_map

_HIGHEST_MODE = 3000.0
_ROLL_OFF = 0.15  # the share of the highest L over which A_ℓ falls to zero beyond it
_USABLE_BAND = 0.7  # of the map's own limit in ℓ, up to which L is well measured

Gains = Mapping[str, Curve]
"""For each field, the function of L by which to multiply its modes."""


@dataclass(frozen=True, eq=False)
class Patch:
    """Patches that were observed alike are equal, so that they can share filters and A_ℓ."""

    experiment: Experiment
    grid: Flat = field(default_factory=Flat)
    periodic: bool = False
    depth: np.ndarray | None = None  # inverse noise variance over the experiment's; 0 if unseen
    temperature: "Patch | None" = None  # the same pixels as they were observed in T

    @cached_property
    def polarization(self) -> "Patch":
        return replace(self, temperature=None) if self.temperature else self

    @cached_property
    def seen(self) -> np.ndarray:
        return np.ones(self.grid.shape, bool) if self.depth is None else self.depth > 0

    @cached_property
    def digest(self) -> str:
        depth = b"" if self.depth is None else self.depth.astype(np.float16).tobytes()
        described = repr((self.experiment, self.grid, self.periodic)).encode()
        of_t = self.temperature.digest.encode() if self.temperature else b""
        return hashlib.sha256(described + depth + of_t).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Patch) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    @property
    def highest_mode(self) -> float:
        """The L up to which A_ℓ is applied. Beyond, it would raise noise that pixels then alias."""
        return min(_HIGHEST_MODE, _USABLE_BAND * min(self.experiment.lmax, self.grid.nyquist))

    def kept(self, ell: np.ndarray) -> np.ndarray:
        """1 up to the highest mode, and falling to 0 just beyond."""
        return cosine_ramp(1 + (1 - ell / self.highest_mode) / _ROLL_OFF)

    @property
    def noise_scale(self) -> np.ndarray | float:
        """The amplitude of each pixel's noise over the experiment's, and 0 where it is unseen."""
        if self.depth is None:
            return 1.0
        return self.seen / np.sqrt(np.where(self.seen, self.depth, 1))

    def mean_variance(self, weight: np.ndarray) -> float:
        """The weighted mean of the noise variance over the experiment's."""
        if self.depth is None or not weight.any():
            return 1.0
        return float(np.average(self.seen / np.where(self.seen, self.depth, 1), weights=weight))

    def simulator(self, spectra: Spectra) -> Simulator:
        of_t = self.temperature.experiment if self.temperature else None
        return shared_simulator(self.experiment, spectra, self.grid, self.periodic, of_t)

    def simulate(self, spectra: Spectra, seed: int, index: int, **options: Any) -> AnySky:
        """Return a sky with this patch's noise. The options are those of `Simulator.sky`."""
        options["noise_scale"] = options.get("noise_scale", 1) * self.noise_scale
        if self.temperature:
            options["t_noise_scale"] = self.temperature.noise_scale
        return self.simulator(spectra).sky(seed, index, **options)


class Accuracy(NamedTuple):
    """What theory expects of the estimate of one field."""

    response: Curve
    error: Curve  # the power of the estimate less the truth


class Estimate(NamedTuple):
    """One patch's fields, before any sharp edge is put on them, so that they can be filtered."""

    fields: dict[str, np.ndarray]  # on a periodic grid that holds the patch
    border: int  # how far into that grid the patch starts
    window: np.ndarray  # on the patch
    edge: np.ndarray  # the factor of the window that the fields still lack
    checks: Mapping[str, np.ndarray] = {}  # whitened, windowed maps that temperature adds

    def cropped(self, maps: np.ndarray) -> np.ndarray:
        (ny, nx), start = self.window.shape, self.border
        return maps[start : start + ny, start : start + nx]

    def unedged(self, name: str) -> np.ndarray:
        return self.cropped(self.fields[name])

    def mean_alpha(self) -> np.float32:
        return np.float32(np.sum(self.unedged("alpha") * self.edge) / max(self.window.sum(), 1e-6))

    def on_patch(self) -> dict[str, np.ndarray]:
        """The estimates of window × field."""
        return {name: self.unedged(name) * self.edge for name in self.fields}

    def tapered(self, grid: Flat) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The estimates under the paper's taper, and what to multiply a truth by to match them."""
        taper = grid.paper_taper()
        if np.array_equal(self.window, taper):
            return self.on_patch(), taper
        return {name: maps * taper for name, maps in self.on_patch().items()}, self.window * taper

    def times(self, gains: Gains, pixel: float) -> "Estimate":
        """Multiply the modes by their gains. A uniform α is measured without bias, and stays."""
        fields = dict(self.fields)
        for name in gains.keys() & fields.keys():
            uniform = self.mean_alpha() if name == "alpha" and self.border else np.float32(0)
            gain = _on_modes(gains[name], Flat(fields[name].shape, pixel))
            fields[name] = filter_maps(fields[name] - uniform, gain) + uniform
        return self._replace(fields=fields)


@lru_cache(maxsize=32)
def _on_modes(curve: Curve, grid: Flat) -> np.ndarray:
    return curve(grid.ell).astype(np.float32)


class Estimator(ABC):
    """A network or a quadratic estimator. Calibrations are kept for each, so it is hashable."""

    spectra: Spectra  # those that its filters assume
    is_normalised: ClassVar[bool] = False  # whether its maps need no A_ℓ

    @abstractmethod
    def __call__(self, qu: np.ndarray, patch: Patch) -> Estimate:
        """Estimate the fields from one map's Q and U in µK, [y, x, 2]. Gaps may hold anything."""

    @property
    @abstractmethod
    def digest(self) -> str:
        """Equal in any process for estimators that give the same results."""

    def batch(self, maps: Sequence[np.ndarray] | np.ndarray, patch: Patch) -> Iterator[Estimate]:
        """The same for maps that were observed alike, in order, on every core."""
        return ordered_map(lambda qu: self(qu, patch), list(maps), threads=True)

    def rough_gains(self, patch: Patch) -> Gains:
        """What theory expects A_ℓ to be, if it can say."""
        return {}

    def accuracy(self, patch: Patch) -> dict[str, Accuracy]:
        """Of α and κ, if theory can say. Temperature is weighed against them."""
        return {}

    def rotation_noise(self, patch: Patch) -> float:
        """N_L of α at the longest scales in rad², or NaN if it cannot fit a uniform angle."""
        return np.nan
