"""From the arguments of `inpaint` and the map in hand to a way of filling it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from resunet_cmb.common.geometry import Flat, Healpix, Lattice, is_survey_image
from resunet_cmb.common.notices import note
from resunet_cmb.common.skymap import SkyMap
from skyreconnet import checks
from skyreconnet.gaussian.conditional import Effort
from skyreconnet.gaussian.memory import affordable_blocks, require_room_for_samples
from skyreconnet.local.holes import outside_of
from skyreconnet.local.torus import ImageSpectra
from skyreconnet.methods import trial
from skyreconnet.methods.corrected import Corrected
from skyreconnet.methods.diffusion import Diffusion
from skyreconnet.methods.hole_by_hole import HoleByHole
from skyreconnet.methods.interface import Method
from skyreconnet.methods.logarithm import Logarithm, is_nearer_gaussian_as_logarithm
from skyreconnet.methods.not_negative import NotNegative
from skyreconnet.methods.whole_map import ByNetwork, Exact, is_whole_sphere
from skyreconnet.network.designs import FOREGROUND
from skyreconnet.network.fill import NetworkFill, predictor, record_of
from skyreconnet.network.storage import shipped_model
from skyreconnet.observed import (
    Standardised,
    lattice,
    noise_variance,
    require_supported,
    signal_spectra,
)


@dataclass(frozen=True)
class Request:
    """The arguments of `inpaint` that choose and set up the method. None leaves a choice open."""

    method: str | None
    model: Any
    check: bool
    logarithm: bool | None
    cl: Any
    beam: Any
    noise: float | None  # in the map's unit × arcmin
    pixel_window: bool
    fill_outside: bool
    dipole: str
    sign_is_stated: bool
    samples: int
    tolerance: float
    max_iterations: int
    progress: bool
    keeps_sign: bool = False  # whether a map with no negative value must get none

    def settled(self, sky: SkyMap) -> "Request":
        """Decide whether this map is a foreground, which is filled by its logarithm."""
        if self.method == "network" and len(sky.components) > 1:
            raise ValueError(
                "The network fills temperature only. Use the exact method for I, Q, U, or pass "
                'the I map alone (`columns="I"`).'
            )
        preset = None if self.model is None else getattr(record_of(self.model), "preset", None)
        can_be_log = (
            self.method != "diffusive"
            and (self.model is None or preset == FOREGROUND)
            and len(sky.components) == 1
            and not self._states_a_model(sky)
        )
        if preset == FOREGROUND and self.logarithm is False:
            raise ValueError("The foreground network works on a map's logarithm alone.")
        if (self.logarithm or preset == FOREGROUND) and not can_be_log:
            raise ValueError(
                "`logarithm` is for the exact fill or the foreground network, and for one map with "
                "no spectrum or noise."
            )
        if self.logarithm is not None or not can_be_log:
            return self
        if preset != FOREGROUND:
            if not is_nearer_gaussian_as_logarithm(sky):
                return replace(self, keeps_sign=True)
            note("The map is far from Gaussian, as a foreground is. Filled its logarithm.")
        return replace(self, logarithm=True)

    @property
    def network_sees_whole_map(self) -> bool:
        """The foreground network does not: it corrects the exact fill, tile by tile."""
        return self.method == "network" and not self.logarithm

    def require_fits(self, sky: SkyMap, grid: Lattice) -> None:
        """Refuse options that this kind of map cannot use, and a job too large for the memory."""
        is_exact = self.method in (None, "exact") and not self.logarithm
        if self.dipole == "removed" and not (is_exact and is_whole_sphere(grid)):
            raise ValueError(
                '`dipole="removed"` is for the exact fill of a whole HEALPix sphere, and not of '
                "its logarithm."
            )
        if self._is_local(sky):
            require_room_for_samples(sky.seen.size, self.samples)
            return
        if self.network_sees_whole_map:
            require_supported(grid)
        if self.pixel_window:
            raise ValueError("`pixel_window` is for the exact fill of an image on the sky.")
        if isinstance(grid, Flat) and (self._states_a_model(sky) or self.beam is not None):
            raise ValueError(
                "`cl`, `beam`, `noise`, `variance` and `ivar` are for HEALPix maps, and for the "
                "exact fill of images with sky coordinates and pixels of 20′ or less."
            )
        self._effort(sky, grid)

    def way_to_fill(self, sky: SkyMap) -> Method:
        if self.method == "diffusive":
            return Diffusion(sky, self._to_fill(sky))
        if self.logarithm:
            return Logarithm(sky, replace(self, dipole="free")._of_logarithm)
        way = self._checked_network(sky) if self.method == "network" else self._exact(sky)
        if self.keeps_sign and (least := sky.values[0].min(where=sky.seen, initial=np.inf)) >= 0:
            return NotNegative(way, least)
        return way

    def _of_logarithm(self, sky: SkyMap) -> Method:
        exact = self._exact(sky)
        if self.method == "exact":
            return exact
        network = predictor(self.model or shipped_model(preset=FOREGROUND))
        if self.check:
            try:
                trial.require_sound_correction(sky, lambda s: Corrected(s, self._exact(s), network))
            except trial.FailedTrial as failure:
                if self.method == "network":
                    raise
                note(f"{failure.finding} Used the exact fill.")
                return exact
        return Corrected(sky, exact, network)

    def _checked_network(self, sky: SkyMap) -> Method:
        way = self._network(sky)
        if self.check and getattr(record_of(self.model), "only_mask", None) is not None:
            trial.require_sound_under_own_mask(sky, way, self._exact(sky))
        elif self.check:
            trial.require_sound_fill(sky, self._network, self._exact)
        return way

    def _network(self, sky: SkyMap) -> Method:
        grid = lattice(sky)
        network = NetworkFill(self.model, grid, sky.seen)
        return ByNetwork(sky, *self._evidence(sky), network, self._effort(sky, grid))

    def _exact(self, sky: SkyMap) -> Method:
        if not self._is_local(sky):
            effort = self._effort(sky, lattice(sky))
            return Exact(sky, *self._evidence(sky), self.dipole, self.tolerance, effort)
        stated = None
        if (values := signal_spectra(sky, self.cl, self.beam)) is not None:
            stated = ImageSpectra(values, np.arange(values.shape[-1]), self.pixel_window)
        return HoleByHole(
            sky,
            self._to_fill(sky),
            self.noise,
            stated,
            sign_is_stated=self.sign_is_stated,
            show=self.progress,
        )

    def _evidence(self, sky: SkyMap) -> tuple[Standardised, np.ndarray | None, np.ndarray | None]:
        """The map, checked, and any stated spectra and variance."""
        grid, standardised = lattice(sky), Standardised.of(sky)
        if not isinstance(grid, Healpix):
            return standardised, None, None
        spectra, variance = signal_spectra(sky, self.cl, self.beam), noise_variance(sky, self.noise)
        maps = standardised.maps
        if sky.ivar is not None:
            checks.require_noise_within_map(maps * standardised.scale, sky.ivar, sky.seen)
        if len(sky.components) == 3 and not self.sign_is_stated:
            checks.require_true_sphere_convention(grid, maps, sky.seen)
        checks.warn_if_unlike_a_sky(grid, maps, sky.seen)
        return standardised, spectra, variance

    def _states_a_model(self, sky: SkyMap) -> bool:
        return any(x is not None for x in (self.cl, self.noise, sky.ivar))

    def _is_local(self, sky: SkyMap) -> bool:
        return not self.network_sees_whole_map and is_survey_image(sky.geometry)

    def _to_fill(self, sky: SkyMap) -> np.ndarray:
        if self.fill_outside or not self._is_local(sky):
            return ~sky.seen
        outside = outside_of(np.max(sky.seen, axis=0).reshape(sky.geometry.shape)).ravel()
        filled = ~sky.seen & ~outside
        if not filled.any():
            raise ValueError(
                "All that is hidden lies outside the map's footprint. Give a mask that is 0 in its "
                "holes, or ask for `fill_outside`."
            )
        if outside.any():
            note(f"Left {outside.mean():.1%} of the map as it was: it lies outside the footprint.")
        return filled

    def _effort(self, sky: SkyMap, grid: Lattice) -> Effort:
        seen_share = sky.seen.sum() / len(sky.seen) / grid.size
        blocks = affordable_blocks(grid, len(sky.seen), seen_share, self.samples)
        return Effort(self.max_iterations, self.progress, blocks)
