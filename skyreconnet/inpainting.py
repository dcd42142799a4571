"""`inpaint`: the mean, samples and scatter of a masked map, by either method."""

import warnings
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from tqdm import trange

from resunet_cmb.common.geometry import Flat, Healpix
from resunet_cmb.common.io.maps import Columns
from resunet_cmb.common.io.weights import SEEN_ABOVE
from resunet_cmb.common.skymap import SkyMap
from resunet_cmb.common.units import is_number
from skyreconnet import checks
from skyreconnet.gaussian.conditional import Effort, ExactFill, GaussianModel
from skyreconnet.gaussian.image_model import image_model
from skyreconnet.gaussian.memory import affordable_blocks
from skyreconnet.gaussian.sky_model import sky_model
from skyreconnet.network.fill import NetworkFill
from skyreconnet.observed import (
    Standardised,
    lattice,
    noise_variance,
    observed_sky,
    pixels_to_fill,
    signal_spectra,
)

METHODS = ("exact", "network")
SAMPLE_TOLERANCE_FACTOR = 30  # a sample's own scatter dwarfs the solver's error
_LOOSEST_TOLERANCE = 0.01
_SAMPLE_STREAM, _SCATTER_STREAM = 0x5A, 0x5C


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
    pol_mask: Any = None,
    threshold: float = SEEN_ABOVE,
    unit: str | None = None,
    convention: str | None = None,
    nest: bool | None = None,
    columns: Columns = None,
    mask_column: Columns = None,
    pol_mask_column: Columns = None,
    variance_columns: Columns = None,
    tolerance: float = 1e-4,
    max_iterations: int = 3000,
    progress: bool = False,
) -> "Fill":
    """Fill the hidden pixels of a map. The seen ones come back unchanged.

    Maps, masks and tables may be objects or the paths of files.

    Args:
        sky: HEALPix in any one unit, T as [npix] or I, Q, U as [3, npix]; or an image [y, x]. It
            may be an enmap, a Quantity or a masked array, or a list of I, Q and U.
            NaN, UNSEEN and masked entries are hidden pixels.
        mask: Between 0 and 1, and above `threshold` where the sky was seen. With I, Q, U it may
            have one row for T and one for Q and U.
        samples: How many to draw now. With 0, the mean is computed instead.
        seed: Gives the same samples again. Use another for each sky of a Monte Carlo set.
        method: "exact" (the default) or "network".
        model: A trained network or its path, which selects that method.
        cl: Plain C_ℓ from ℓ = 0 in the map's unit squared, before the beam: TT, or rows or keys
            TT, EE, BB, TE. Without it the spectrum is estimated, beam included.
        beam: The FWHM in arcmin, or a table of ℓ and B_ℓ, to apply to `cl`.
        noise: White noise of T in the map's unit × arcmin, √2 larger in Q and U.
        variance: Instead of `noise`, that of each pixel: [npix] for T (doubled for Q and U), or
            [3, npix]. With neither, the noise is estimated.
        pol_mask: The mask of Q and U, if it is not `mask`.
        threshold: See `mask`. Use 0 to keep all of an apodized mask's slope.
        unit: The map's, in place of its own. It matters beside a spectrum or variance with a unit.
        convention: "COSMO" or "IAU", in place of the file's. Results have the input's.
        nest: Whether HEALPix maps are NESTED, in place of the file's ORDERING. So are the results.
        columns: The column, plane or extension to fill, or those of I, Q and U.
        mask_column, pol_mask_column, variance_columns: The same, if those files leave a choice.
        tolerance: The exact mean's error relative to the map's deviation, roughly.
        max_iterations: A solve that needs more raises ValueError.
        progress: Show bars on standard error during long work.
    """
    method = method or ("exact" if model is None else "network")
    if method not in METHODS:
        raise ValueError(f"The method must be 'exact' or 'network', not {method!r}.")
    if method == "exact" and model is not None:
        raise ValueError("The exact fill uses no model. Leave out the model or the method.")
    if not 0 < tolerance <= _LOOSEST_TOLERANCE:
        raise ValueError(f"`tolerance` must lie in (0, {_LOOSEST_TOLERANCE}], not {tolerance}.")
    _require_count(samples, 0)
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
        threshold=threshold,
        unit=unit,
        convention=convention,
        nest=nest,
        columns=columns,
        mask_column=mask_column,
        pol_mask_column=pol_mask_column,
        variance_columns=variance_columns,
        polarized=method == "exact",
    )
    grid = pixels_to_fill(sky, exact=method == "exact")
    if isinstance(grid, Flat) and any(x is not None for x in (cl, beam, noise, sky.ivar)):
        raise ValueError("`cl`, `beam`, `noise` and `variance` are for HEALPix maps, not images.")
    seen_share = sky.seen.sum() / len(sky.seen) / grid.size
    if seen_share == 1:
        raise ValueError(
            "Nothing is hidden, so there is nothing to fill. Give a mask that is 0 in the holes, "
            "or mark them in the map with NaN or UNSEEN."
        )
    effort = Effort(
        max_iterations, progress, affordable_blocks(grid, len(sky.seen), seen_share, samples)
    )
    sky = sky.on(grid) if isinstance(grid, Healpix) else sky
    stated = signal_spectra(sky, cl, beam), noise_variance(sky, noise)
    standardised = Standardised.of(sky)
    if isinstance(grid, Healpix):
        if sky.ivar is not None:
            checks.require_noise_within_map(standardised.maps * standardised.scale, sky)
        if len(sky.components) == 3 and convention is None:
            checks.require_true_convention(grid, standardised.maps, sky.seen)
        checks.warn_if_unlike_a_sky(grid, standardised.maps, sky.seen)
    network = NetworkFill(model, grid, sky.seen) if method == "network" else None
    return Fill(sky, standardised, stated, network, tolerance, effort, samples, seed)


class Fill:
    """A filled map. Every result has the shape, unit, ordering and convention of the input.

    For a fill f, a mask M and a fresh Gaussian sky s with the map's spectrum and noise,

        sample = f(M d) + s - f(M s).

    For the exact fill that is a draw from the posterior (Hoffman and Ribak 1991).

    Attributes:
        sky: The input as it was read, on all the pixels that are filled.
        samples: [n, ...]. They have the right power, which the mean lacks inside the holes.
        seen: Which pixels were kept.
        pixels: If only a patch of a partial HEALPix file was filled, its pixels' numbers.
        seed: The seed given, or the one drawn.
    """

    def __init__(
        self,
        sky: SkyMap,
        standardised: Standardised,
        stated: tuple[np.ndarray | None, np.ndarray | None],
        network: Callable[[np.ndarray], np.ndarray] | None,
        tolerance: float,
        effort: Effort,
        samples: int,
        seed: int | None,
    ) -> None:
        self.sky, self._stated, self._network = sky, stated, network
        self._tolerance, self._effort = tolerance, effort
        self._standard, self._trend, self._scale = standardised
        self.method = "exact" if network is None else "network"
        self.grid = lattice(sky)
        self.seen = self._as_given(sky.seen, signed=False)
        self.pixels = sky.listed_pixels
        self.seed = np.random.SeedSequence(seed).entropy
        self.samples = np.empty_like(self.seen, float, shape=(samples, *self.seen.shape))
        for index, sample in enumerate(self.stream(samples)):
            self.samples[index] = sample
        if samples == 0:
            _ = self.mean

    @cached_property
    def mean(self) -> np.ndarray:
        """The fill with the least error."""
        if self._network is None:
            return self._restore(self._exact(self._standard, self._tolerance))
        return self._restore(self._network_mean)

    def stream(self, count: int, first: int = 0) -> Iterator[np.ndarray]:
        """Yield samples `first` to `count` - 1, one at a time. They start as `samples` does."""
        for index in self._counting(count, first):
            sky = self._fresh_sky(_SAMPLE_STREAM, index)
            if self._network is None:
                # The exact fill is linear, so one solve serves for both terms.
                yield self._restore(sky + self._fill(self._standard - sky))
            else:
                yield self._restore(self._network_mean + sky - self._fill(sky))

    def std(self, samples: int = 100) -> np.ndarray:
        """Return the scatter of samples about the mean, to 1/√(2 samples). It is 0 where seen."""
        _require_count(samples, 2)
        total = np.zeros_like(self._standard)
        for index in self._counting(samples):
            sky = self._fresh_sky(_SCATTER_STREAM, index)
            total += (sky - self._fill(sky)) ** 2
        scatter = np.where(self.sky.seen, 0, np.sqrt(total / samples) * self._scale)
        return self._as_given(scatter, signed=False)

    @cached_property
    def gaussian_model(self) -> GaussianModel:
        """The signal and noise that the fill assumes, for maps of unit variance."""
        grid, seen = self.grid, self.sky.seen
        if isinstance(grid, Flat):
            return image_model(grid, self._standard, seen)
        spectra, variance = self._stated
        scale = np.where(self._scale > 0, self._scale, 1)
        if spectra is not None:
            spectra = spectra / (scale * scale.T)[..., None]
        if variance is not None:
            variance = variance / scale**2
        return sky_model(grid, self._standard, seen, spectra, variance, self._effort)

    @property
    def pixel_noise(self) -> np.ndarray:
        """The typical noise of a pixel that the fill assumes, for each field."""
        return np.sqrt(self.gaussian_model.noise.mean(axis=1)) * self._scale[:, 0]

    @cached_property
    def _exact(self) -> ExactFill:
        return ExactFill(self.gaussian_model, self.sky.seen, self._effort)

    @cached_property
    def _network_mean(self) -> np.ndarray:
        return self._fill(self._standard)

    def _fill(self, maps: np.ndarray) -> np.ndarray:
        if self._network is None:
            return self._exact(
                maps, min(SAMPLE_TOLERANCE_FACTOR * self._tolerance, _LOOSEST_TOLERANCE)
            )
        return self._network(maps)

    def _fresh_sky(self, stream: int, index: int) -> np.ndarray:
        # The key sets these draws apart from a sky that the user simulated with the same seed.
        rng = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(stream, index)))
        signal = self.gaussian_model.signal.draw(rng)
        return signal + np.sqrt(self.gaussian_model.noise) * rng.standard_normal(signal.shape)

    def _restore(self, standard: np.ndarray) -> np.ndarray:
        maps = standard * self._scale
        maps[0] += self._trend
        return self._as_given(np.where(self.sky.seen, self.sky.values[0], maps), signed=True)

    def _as_given(self, maps: np.ndarray, *, signed: bool) -> np.ndarray:
        shape = self.sky.form.leading + self.grid.shape
        return self.sky.as_given(maps, signed=signed).reshape(shape)

    def _counting(self, count: int, first: int = 0) -> Iterator[int]:
        shown = self._effort.progress and count > 1
        yield from trange(first, count, desc="Samples", disable=not shown, delay=2, leave=False)


def _require_count(samples: Any, least: int) -> None:
    if not isinstance(samples, int | np.integer) or samples < least:
        raise ValueError(f"`samples` must be a whole number, {least} or more, not {samples!r}.")
