"""The bands of L in which α, κ and τ are measured: our standard ones, and then the user's."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from resunet_cmb.common.flat_skies import DISTORTIONS
from resunet_cmb.common.geometry import Flat
from resunet_cmb.common.theory import ELL, Spectra
from resunet_cmb.estimators.interface import Patch

_EDGES = (5, 10, 20, 35, 60, 100, 170, 250, 375, 500, 750, 1000, 1500, 2000, 3000)
_TAU_LMAX = 1500
_SPHERE_BELOW = 100
_LOWEST_FLAT_MODE = 60  # of κ and τ, which are measured on each piece alone
_LOWEST_LONG_KAPPA = 10
_LONG_KAPPA_FROM = 20  # the fundamental mode, below which temperature gives κ on the sphere
_MOST_BANDS = 100  # of each field

Ranges = tuple[tuple[int, int], ...]


class Bands(NamedTuple):
    """The amplitudes always come from the standard bands, so that no choice of edges moves them."""

    field: np.ndarray
    l_min: np.ndarray
    l_max: np.ndarray
    is_standard: np.ndarray
    sphere_lmax: int
    has_long_kappa: bool = False

    @classmethod
    def of(cls, area: float, patch: Patch, edges: Sequence[int] = ()) -> "Bands":
        """For a map of `area` steradians, whose pieces are like `patch`.

        Standard bands are no narrower than it resolves, from half its fundamental mode up.
        """
        fundamental, top = 2 * math.pi / math.sqrt(area), patch.highest_mode
        inner = [edge for edge in _EDGES if 0.9 * fundamental < edge <= top]
        if not inner or inner[-1] <= _LOWEST_FLAT_MODE or inner[0] > _TAU_LMAX:
            raise ValueError(
                f"This map is too small for spectra. Its {area * math.degrees(1) ** 2:.2g} deg² "
                f"resolve modes from L = {fundamental:.0f}, and it measures them only to "
                f"{top:.0f}, which leaves no band. Use a larger map, or a higher `lmax`."
            )
        first, sphere_end = max(2, round(fundamental / 2)), max(_SPHERE_BELOW, inner[0])
        long_kappa = patch.temperature is not None and fundamental < _LONG_KAPPA_FROM

        def standard_from(lowest: int) -> list[int]:
            return [max(first, lowest), *(edge for edge in inner if edge > lowest)]

        def is_measured(name: str, low: int, high: int) -> bool:
            whole = name == "alpha" or (name == "kappa" and long_kappa)
            if whole and high <= sphere_end and high - low >= fundamental / 2:
                return name == "alpha" or low >= _LOWEST_LONG_KAPPA
            return bool(np.any((low <= patch.grid.ell) & (patch.grid.ell < high)))

        _require_measured(edges, patch, is_measured)
        flat = standard_from(_LOWEST_FLAT_MODE)
        kappa = standard_from(_LOWEST_LONG_KAPPA) if long_kappa else flat
        standard = [first, *inner], kappa, [edge for edge in flat if edge <= _TAU_LMAX]
        rows = [
            (name, *band, per_field is standard)
            for per_field in (standard, [edges] * len(DISTORTIONS))
            for name, own in zip(DISTORTIONS, per_field, strict=True)
            for band in pairwise(own)
            if per_field is standard or is_measured(name, *band)
        ]
        field, l_min, l_max, is_standard = map(np.array, zip(*rows, strict=True))
        return cls(field, l_min, l_max, is_standard, sphere_end - 1, long_kappa)

    @property
    def is_shown(self) -> np.ndarray:
        return self.is_standard if self.is_standard.all() else ~self.is_standard

    @property
    def on_sphere(self) -> np.ndarray:
        whole = (self.field == "alpha") | ((self.field == "kappa") & self.has_long_kappa)
        return whole & (self.l_max <= self.sphere_lmax + 1)

    @property
    def sphere_ranges(self) -> Ranges:
        """The ranges of ℓ behind those bands. α's lowest standard one starts at 0."""
        (_, first), *others = self.ranges(self.on_sphere)
        return (0, first), *others

    def ranges(self, chosen: np.ndarray) -> Ranges:
        return tuple(zip(self.l_min[chosen].tolist(), self.l_max[chosen].tolist(), strict=True))

    def mean_of(self, spectra: Spectra) -> np.ndarray:
        """Σ (2ℓ + 1) C_ℓ / Σ (2ℓ + 1) over each band."""
        return np.array(
            [
                np.average(getattr(spectra, name)[low:high], weights=2 * ELL[low:high] + 1)
                for name, low, high in zip(*self[:3], strict=True)
            ]
        )


def checked_edges(edges: Any) -> tuple[int, ...]:
    """The user's edges, rounded up: [l_min, l_max) then holds the same whole multipoles."""
    values = np.asarray(edges)
    if values.ndim == 1 and values.dtype.kind in "iuf" and np.isfinite(values).all():
        whole = np.ceil(values).astype(int)
        if 1 < len(whole) <= _MOST_BANDS + 1 and whole[0] >= 2 and np.all(np.diff(whole) > 0):
            return tuple(whole.tolist())
    raise ValueError(
        f"`edges` must be 2 to {_MOST_BANDS + 1} rising multipoles, from 2 up, not {edges!r}."
    )


def _require_measured(
    edges: Sequence[int], patch: Patch, is_measured: Callable[[str, int, int], bool]
) -> None:
    """κ and τ may lack the longest bands, which α has."""
    if edges and edges[-1] > patch.highest_mode:
        raise ValueError(
            f"This map measures modes up to L = {patch.highest_mode:.0f}, and `edges` go to "
            f"{edges[-1]}."
        )
    for low, high in pairwise(edges):
        if not is_measured("alpha", low, high):
            raise ValueError(
                f"No mode of this map lies between the `edges` {low} and {high}. Its modes start "
                f"at L = {min(patch.grid.cell):.0f}, and are as far apart."
            )


@lru_cache(maxsize=12)
def averaging(grid: Flat, ranges: Ranges) -> sparse.csr_array:
    """Takes products of the modes of `rfft2` to the mean C_ℓ of each range, [range, mode]."""
    ell = grid.ell[grid.half]
    twice = np.arange(ell.shape[1]) % (grid.shape[1] / 2) > 0
    members = np.array(
        [(((low <= ell) & (ell < high)) * (1 + twice)).ravel() for low, high in ranges]
    )
    return sparse.csr_array(
        members / members.sum(1, keepdims=True).clip(1) * grid.step**4 / grid.area
    )
