"""`inpaint`: reading a masked map, and choosing how to fill it."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from resunet_cmb.common.geometry import Flat, Healpix, Lattice, is_survey_image
from resunet_cmb.common.io.maps import Columns
from resunet_cmb.common.io.weights import SEEN_ABOVE
from resunet_cmb.common.notices import note
from resunet_cmb.common.skymap import SkyMap
from resunet_cmb.common.units import is_number
from skyreconnet import checks
from skyreconnet.fill import Fill, require_count
from skyreconnet.gaussian.conditional import Effort
from skyreconnet.gaussian.memory import affordable_blocks, require_room_for_samples
from skyreconnet.local.holes import outside_of
from skyreconnet.local.torus import ImageSpectra
from skyreconnet.methods.diffusion import NO_SAMPLES, Diffusion
from skyreconnet.methods.hole_by_hole import HoleByHole
from skyreconnet.methods.interface import Method
from skyreconnet.methods.logarithm import Logarithm, is_nearer_gaussian_as_logarithm
from skyreconnet.methods.whole_map import LOOSEST_TOLERANCE, WholeMap
from skyreconnet.network.fill import NetworkFill
from skyreconnet.observed import (
    Standardised,
    lattice,
    noise_variance,
    observed_sky,
    pixels_to_fill,
    signal_spectra,
    stated_noise,
)

METHODS = ("exact", "network", "diffusive")


def inpaint(
    sky: Any,
    mask: Any = None,
    *,
    samples: int = 1,
    seed: int | None = None,
    method: str | None = None,
    model: Any = None,
    cl: Any = None,
    beam: Any = None,
    noise: float | None = None,
    variance: Any = None,
    ivar: Any = None,
    pixel_window: bool = False,
    logarithm: bool | None = None,
    fill_outside: bool = False,
    pol_mask: Any = None,
    threshold: float = SEEN_ABOVE,
    unit: str | None = None,
    convention: str | None = None,
    nest: bool | None = None,
    columns: Columns = None,
    mask_column: Columns = None,
    pol_mask_column: Columns = None,
    variance_columns: Columns = None,
    ivar_column: Columns = None,
    tolerance: float = 1e-4,
    max_iterations: int = 3000,
    progress: bool = False,
) -> Fill:
    """Fill the hidden pixels of a map. The seen ones come back unchanged.

    Maps, masks and tables may be objects or the paths of files.

    Args:
        sky: HEALPix in any one unit, T as [npix] or I, Q, U as [3, npix]; an enmap of T or
            I, Q, U; or an image [y, x]. It may be a Quantity, a masked array or a list.
            NaN, UNSEEN and masked entries are hidden pixels.
        mask: Between 0 and 1, and above `threshold` where the sky was seen. With I, Q, U it may
            have one row for T and one for Q and U.
        samples: How many to draw now. With 0, the mean is computed instead.
        seed: Gives the same samples again. Use another for each sky of a Monte Carlo set.
        method: "exact" (the default), "network", or "diffusive", which has no samples.
        model: A trained network or its path, which selects that method.
        cl: Plain C_ℓ from ℓ = 0 in the map's unit squared, before the beam: TT, or rows or keys
            TT, EE, BB, TE. Without it the spectrum is estimated, beam included.
        beam: The FWHM in arcmin, or a table of ℓ and B_ℓ, to apply to `cl`.
        noise: White noise of T in µK-arcmin, √2 larger in Q and U. A map that states no unit
            is taken to be in the unit of `noise`.
        variance: Instead of `noise`, that of each pixel: [npix] for T (doubled for Q and U), or
            [3, npix]. With neither, the noise is estimated.
        ivar: Instead of `variance`, its inverse.
        pixel_window: Whether an enmap's pixels average the sky, and `cl` and `beam` leave that out.
        logarithm: Whether to fill the logarithm of the map, as suits dust and synchrotron. The
            default is to do so if that is far nearer Gaussian, and no spectrum or noise is given.
        fill_outside: Whether to fill the outside of an enmap's footprint too.
        pol_mask: The mask of Q and U, if it is not `mask`.
        threshold: See `mask`. Use 0 to keep all of an apodized mask's slope.
        unit: The map's, in place of its own. It matters beside a spectrum or variance with a unit.
        convention: "COSMO" or "IAU", in place of the file's. Results have the input's.
        nest: Whether HEALPix maps are NESTED, in place of the file's ORDERING. So are the results.
        columns: The column, plane or extension to fill, or those of I, Q and U.
        mask_column, pol_mask_column, variance_columns, ivar_column: The same, for those files.
        tolerance: The exact mean's error relative to the map's deviation, roughly.
        max_iterations: A solve that needs more raises ValueError.
        progress: Show bars on standard error during long work.
    """
    method = method or ("exact" if model is None else "network")
    if method not in METHODS:
        raise ValueError(f"The method must be 'exact', 'network' or 'diffusive', not {method!r}.")
    if method != "network" and model is not None:
        raise ValueError(f"The {method} fill uses no model. Leave out the model or the method.")
    if not 0 < tolerance <= LOOSEST_TOLERANCE:
        raise ValueError(f"`tolerance` must lie in (0, {LOOSEST_TOLERANCE}], not {tolerance}.")
    require_count(samples, 0)
    if method == "diffusive" and samples > 1:
        raise ValueError(NO_SAMPLES)
    if cl is None and beam is not None and not (is_number(beam) and beam == 0):
        warnings.warn(
            "The beam is not used: the estimated spectrum includes it. Give `cl` to use it.",
            stacklevel=2,
        )
    sky = observed_sky(
        sky,
        mask,
        pol_mask=pol_mask,
        variance=variance,
        ivar=ivar,
        threshold=threshold,
        unit=unit,
        convention=convention,
        nest=nest,
        columns=columns,
        mask_column=mask_column,
        pol_mask_column=pol_mask_column,
        variance_columns=variance_columns,
        ivar_column=ivar_column,
        polarized=method != "network",
    )
    grid = pixels_to_fill(sky, exact=method != "network")
    if sky.seen.all() and grid.size == sky.geometry.size:
        raise ValueError(
            "Nothing is hidden, so there is nothing to fill. Give a mask that is 0 in the holes, "
            "or mark them in the map with NaN or UNSEEN."
        )
    request = _Request(
        method, model, cl, beam, stated_noise(sky, noise), pixel_window, fill_outside,
        convention is not None, samples, tolerance, max_iterations, progress,
    )  # fmt: skip
    request.require_fits(sky, grid)
    sky = sky.on(grid) if isinstance(grid, Healpix) else sky
    can_be_log = method == "exact" and len(sky.components) == 1 and not request.states_a_model(sky)
    if logarithm and not can_be_log:
        raise ValueError("`logarithm` is for the exact fill of one map, with no spectrum or noise.")
    if logarithm is None and can_be_log and (logarithm := is_nearer_gaussian_as_logarithm(sky)):
        note("The map is far from Gaussian, as a foreground is. Filled its logarithm.")
    way = Logarithm(sky, request.method_for) if logarithm else request.method_for(sky)
    return Fill(sky, way, method, 0 if method == "diffusive" else samples, seed, progress)


@dataclass(frozen=True)
class _Request:
    """The arguments of `inpaint` that choose and set up the method."""

    method: str
    model: Any
    cl: Any
    beam: Any
    noise: float | None  # in the map's unit × arcmin
    pixel_window: bool
    fill_outside: bool
    sign_is_stated: bool
    samples: int
    tolerance: float
    max_iterations: int
    progress: bool

    def states_a_model(self, sky: SkyMap) -> bool:
        return any(x is not None for x in (self.cl, self.noise, sky.ivar))

    def require_fits(self, sky: SkyMap, grid: Lattice) -> None:
        """Refuse options that this kind of map cannot use, and a job too large for the memory."""
        if self._is_local(sky):
            require_room_for_samples(sky.seen.size, self.samples)
            return
        if self.pixel_window:
            raise ValueError("`pixel_window` is for the exact fill of an image on the sky.")
        if isinstance(grid, Flat) and (self.states_a_model(sky) or self.beam is not None):
            raise ValueError(
                "`cl`, `beam`, `noise`, `variance` and `ivar` are for HEALPix maps, and for the "
                "exact fill of images with sky coordinates and pixels of 20′ or less."
            )
        self._effort(sky, grid)

    def method_for(self, sky: SkyMap) -> Method:
        if self.method == "diffusive":
            return Diffusion(sky, self._to_fill(sky))
        return self._hole_by_hole(sky) if self._is_local(sky) else self._whole_map(sky)

    def _is_local(self, sky: SkyMap) -> bool:
        return self.method != "network" and is_survey_image(sky.geometry)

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

    def _hole_by_hole(self, sky: SkyMap) -> Method:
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

    def _whole_map(self, sky: SkyMap) -> Method:
        grid, standardised, spectra, variance = lattice(sky), Standardised.of(sky), None, None
        if isinstance(grid, Healpix):
            spectra = signal_spectra(sky, self.cl, self.beam)
            variance = noise_variance(sky, self.noise)
            if sky.ivar is not None:
                checks.require_noise_within_map(
                    standardised.maps * standardised.scale, sky.ivar, sky.seen
                )
            if len(sky.components) == 3 and not self.sign_is_stated:
                checks.require_true_sphere_convention(grid, standardised.maps, sky.seen)
            checks.warn_if_unlike_a_sky(grid, standardised.maps, sky.seen)
        network = NetworkFill(self.model, grid, sky.seen) if self.method == "network" else None
        effort = self._effort(sky, grid)
        return WholeMap(sky, standardised, spectra, variance, network, self.tolerance, effort)

    def _effort(self, sky: SkyMap, grid: Lattice) -> Effort:
        seen_share = sky.seen.sum() / len(sky.seen) / grid.size
        blocks = affordable_blocks(grid, len(sky.seen), seen_share, self.samples)
        return Effort(self.max_iterations, self.progress, blocks)
