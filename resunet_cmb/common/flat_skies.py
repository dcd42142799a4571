"""Simulated flat patches: P_obs = beam * [exp(-τ + 2iα) P](x + ∇φ) + noise, with P = Q + iU."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy import fft

from resunet_cmb.common import fourier
from resunet_cmb.common.geometry import Flat, eb_to_qu, filter_maps
from resunet_cmb.common.instrument import Experiment, gaussian_beam
from resunet_cmb.common.operators import lens, rotate_and_screen, screen, smooth, without_shift
from resunet_cmb.common.orphics_engine import OrphicsEngine
from resunet_cmb.common.resolution import is_complete, lensing_beyond_grid
from resunet_cmb.common.theory import Spectra

DISTORTIONS = ("alpha", "kappa", "tau")
FIELDS = (*DISTORTIONS, "e")
ENGINES = ("fft", "orphics")
BOX_WIDTH = 1.5  # a cut patch comes from a periodic sky at least this much wider
_PATCH_WIDTH = 65.0  # arcmin: the FWHM of the patches of a patchy excess
_BEAM_MARGIN = 6  # pixels, besides twice the beam's width


def output_fields(outputs: int) -> tuple[str, ...]:
    if outputs not in (3, 4):
        raise ValueError(f"outputs must be 4, or 3 for the network without α, not {outputs}.")
    return FIELDS[-outputs:]


class Stream(IntEnum):
    """Separate families of skies, so that no seed lets one purpose see the skies of another."""

    USER = 0
    TRAINING = 1
    VALIDATION = 2
    CALIBRATION = 3
    SCORING = 4
    FIXED_FIELDS = 5
    MASKS = 6
    PRIMORDIAL_B = 7
    LONG_MODES = 8
    VALIDATION_MASKS = 9
    PROBES = 10
    MIXTURES = 11
    SPLIT_NOISE = 12
    LONG_LENSING = 13


def sky_rng(seed: int, stream: Stream, index: int) -> np.random.Generator:
    """The generator of one sky, which depends on nothing but these three numbers."""
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise ValueError(f"seed must be a whole number, 0 or more, not {seed!r}.")
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int(stream), int(index))))


class Sky(NamedTuple):
    """Observed Q and U (µK) and the truth: α (radians), κ, τ and primordial E (µK). Untapered."""

    q: np.ndarray
    u: np.ndarray
    alpha: np.ndarray
    kappa: np.ndarray
    tau: np.ndarray
    e: np.ndarray

    @property
    def qu(self) -> np.ndarray:
        """Q and U as a network takes them, [..., y, x, 2]."""
        return np.stack([self.q, self.u], axis=-1)

    @property
    def observed(self) -> np.ndarray:
        """The same as `qu`. A sky with temperature has T as well."""
        return self.qu


class SkyWithTemperature(NamedTuple):
    """A `Sky`, and its observed T in µK."""

    q: np.ndarray
    u: np.ndarray
    alpha: np.ndarray
    kappa: np.ndarray
    tau: np.ndarray
    e: np.ndarray
    t: np.ndarray

    @property
    def qu(self) -> np.ndarray:
        return self.observed[..., :2]

    @property
    def observed(self) -> np.ndarray:
        """Q, U and T as an estimator takes them, [..., y, x, 3]."""
        return np.stack([self.q, self.u, self.t], axis=-1)


AnySky = Sky | SkyWithTemperature


@dataclass(frozen=True)
class Simulator:
    """Draws skies of one kind. Sky number i of a seed never depends on which others are drawn."""

    experiment: Experiment
    spectra: Spectra = field(default_factory=Spectra.of)
    grid: Flat = field(default_factory=Flat)
    periodic: bool = False
    temperature: Experiment | None = None  # that observes T, if any does
    null_fraction: float = 0.0  # the chance that a sky's null_fields are zero
    null_fields: tuple[str, ...] = ("alpha",)
    rotation: float = 0.0  # a uniform α in radians
    rotation_scatter: float = 0.0  # the deviation of a further, random uniform α
    fixed_fields: int | None = None  # a seed for one α, κ and τ under every sky
    engine: str = "fft"

    def __post_init__(self) -> None:
        if self.engine not in ENGINES:
            raise ValueError(f"engine must be 'fft' or 'orphics', not {self.engine!r}.")
        if self.temperature and self.engine != "fft":
            raise ValueError('`temperature` needs `engine="fft"`.')
        if not 0 <= self.null_fraction <= 1:
            raise ValueError(f"null_fraction must lie between 0 and 1, not {self.null_fraction}.")
        if not math.isfinite(self.rotation + self.rotation_scatter):
            raise ValueError(f"rotation must be an angle in radians, not {self.rotation}.")

    @cached_property
    def box(self) -> Flat:
        """The periodic sky from whose corner the patch is cut."""
        if self.periodic:
            return self.grid
        ny, nx = (fft.next_fast_len(math.ceil(BOX_WIDTH * n), real=True) for n in self.grid.shape)
        return Flat((ny, nx), self.grid.pixel)

    @property
    def kind(self) -> type[AnySky]:
        return SkyWithTemperature if self.temperature else Sky

    def skies(self, seed: int, indices: Iterable[int], **options: Any) -> AnySky:
        """Return the skies with these numbers, along a leading axis."""
        indices = list(indices)
        maps = np.empty((len(self.kind._fields), len(indices), *self.grid.shape), np.float32)
        for row, index in enumerate(indices):
            maps[:, row] = self.sky(seed, index, **options)
        return self.kind(*maps)

    def sky(
        self,
        seed: int,
        index: int = 0,
        *,
        stream: Stream = Stream.USER,
        scale: Mapping[str, float | np.ndarray] | None = None,
        primordial_b: np.ndarray | None = None,
        noise_scale: np.ndarray | float = 1.0,
        t_noise_scale: np.ndarray | float = 1.0,
        deflection: np.ndarray | None = None,
    ) -> AnySky:
        """Return one sky.

        Args:
            scale: Factors on α, κ, τ, E or T, or on each of their modes of `rfft2` on `box`. All
                else is unchanged, which makes paired skies.
            primordial_b: A B map on `box`, to add before the distortions.
            noise_scale, t_noise_scale: A factor on the noise in each pixel of Q and U, and of T.
            deflection: More of it, [(y, x), y, x] in pixels on the patch, that `kappa` leaves out.
        """
        rng = sky_rng(seed, stream, index)
        is_null, rotation = self._draw_choices(rng)
        modes = self._draw_modes(rng)
        if self.fixed_fields is not None:
            modes[:3] = self._draw_modes(sky_rng(self.fixed_fields, Stream.FIXED_FIELDS, 0))[:3]
        modes[0, 0, 0] = rotation * math.prod(self.box.shape)
        factors = dict(scale or {}) | (dict.fromkeys(self.null_fields, 0.0) if is_null else {})
        own_rng = rng.spawn(1)[0] if self.temperature else rng  # so that T changes nothing else
        t_modes = self._draw_t(modes[3], own_rng) * factors.get("t", 1) if self.temperature else 0
        for name in factors.keys() - {"t"}:
            modes[FIELDS.index(name)] *= factors[name]
        truth = fourier.irfft2(modes, self.box.shape)
        more = {} if deflection is None else {"further": deflection}
        observed = self._engine.observe(modes, truth, primordial_b, **more)
        ny, nx = self.grid.shape
        q, u = observed[:, :ny, :nx] + noise_scale * draw_noise(self.experiment, self.grid, rng=rng)
        if self.experiment.excess is not None:
            power = self.experiment.excess(self.box.ell)
            excess = self.draw_excess(power, rng, self.experiment.excess_ee)
            q, u = np.array([q, u]) + excess * self._draw_patches(rng)
        if not is_complete(self.grid.pixel):
            lacking = self.box.on_modes(lensing_beyond_grid(self.spectra, self.grid.pixel))
            q, u = np.array([q, u]) + self.draw_excess(
                lacking * self.experiment.transfer(self.box.ell) ** 2, rng
            )
        sky = Sky(q, u, *truth[:, :ny, :nx])
        if self.temperature is None:
            return sky
        screened = screen(fourier.irfft2(np.asarray(t_modes), self.box.shape), truth[2])
        t = self._t_engine.lensed(screened + 0j, modes[1], deflection).real[:ny, :nx]
        t += t_noise_scale * draw_noise(self.temperature, self.grid, rng=own_rng)[0]
        if self.temperature.excess is not None:
            t += self.draw_scalar(self.temperature.excess(self.box.ell), own_rng)
        return SkyWithTemperature(*sky, t)

    def alpha(self, seed: int, index: int, stream: Stream) -> np.ndarray:
        """That sky's anisotropic α alone, at a small part of the cost."""
        rng, (ny, nx) = sky_rng(seed, stream, index), self.grid.shape
        self._draw_choices(rng)
        modes = _unit_modes(self._amplitudes.shape[1:], rng) * self._amplitudes[0]
        modes[0, 0] = 0
        return fourier.irfft2(modes, self.box.shape)[:ny, :nx]

    def _draw_choices(self, rng: np.random.Generator) -> tuple[bool, float]:
        """Whether the sky is a null one, and its uniform α."""
        is_null = rng.random() < self.null_fraction
        return is_null, self.rotation + self.rotation_scatter * rng.standard_normal()

    def draw_scalar(self, power: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A map on the patch that has `power` on `box`, and went through the sky's filters."""
        ny, nx = self.grid.shape
        return self._draw_filtered(power, 1, rng)[0, :ny, :nx]

    def draw_excess(
        self, power: np.ndarray, rng: np.random.Generator, ee: float = 1.0
    ) -> np.ndarray:
        """Q and U on the patch, [2, y, x], whose B has `power` on `box`, and E `ee` times it."""
        box, (ny, nx) = self.box, self.grid.shape
        e, b = self._draw_filtered(power, 2, rng)
        return np.array(eb_to_qu(e * math.sqrt(ee), b, box), np.float32)[:, :ny, :nx]

    def _draw_filtered(self, power: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        box = self.box
        white = rng.standard_normal((count, *box.shape), dtype=np.float32)
        amplitude = np.sqrt(power) * self.experiment.kept_of_sky(box) * (box.ell > 0)
        return filter_maps(white, amplitude / box.step)

    def _draw_patches(self, rng: np.random.Generator) -> np.ndarray | float:
        """A smooth, lognormal factor on the excess, with a mean square of 1."""
        if not self.experiment.patchiness:
            return 1.0
        white = rng.standard_normal(self.grid.shape, dtype=np.float32)
        blurred = filter_maps(white, gaussian_beam(self.grid.ell, _PATCH_WIDTH))
        factor = np.exp(self.experiment.patchiness * blurred / blurred.std())
        return factor / np.sqrt(np.mean(factor**2))

    def _draw_modes(self, rng: np.random.Generator) -> np.ndarray:
        return _unit_modes(self._amplitudes.shape, rng) * self._amplitudes

    def _draw_t(self, e_modes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        per_e, rest = self._t_amplitudes
        return per_e * e_modes + rest * _unit_modes(rest.shape, rng)

    @cached_property
    def _amplitudes(self) -> np.ndarray:
        spectra = self.spectra
        return self._amplitudes_of(spectra.alpha, spectra.kappa, spectra.tau, spectra.ee)

    @cached_property
    def _t_amplitudes(self) -> tuple[np.ndarray, np.ndarray]:
        """T = (C^TE / C^EE) E, and a part of its own with the rest of C^TT."""
        spectra, box = self.spectra, self.box
        per_e = np.divide(spectra.te, spectra.ee, out=0 * spectra.te, where=spectra.ee > 0)
        (rest,) = self._amplitudes_of(np.maximum(spectra.tt - per_e * spectra.te, 0))
        return box.on_modes(per_e)[box.half].astype(np.float32), rest

    def _amplitudes_of(self, *curves: np.ndarray) -> np.ndarray:
        """The deviation of each part of each mode that `irfft2` reads, [field, y, x // 2 + 1].

        A mode of `fft2` has <|a|²> = C_ℓ Ω_map / Ω_pixel², half of it in each part.
        """
        box = self.box
        power = np.stack([box.on_modes(curve) * box.resolved for curve in curves])
        variance = power[box.half] * box.area / box.step**4 / 2
        variance[..., 0] *= 2  # irfft2 keeps only the Hermitian half of this column
        return np.sqrt(variance).astype(np.float32)

    @cached_property
    def _t_engine(self) -> "FourierEngine":
        assert self.temperature is not None
        return FourierEngine(self.box, self.grid, self.temperature)

    @cached_property
    def _engine(self) -> Any:
        if self.engine == "orphics":
            return OrphicsEngine(self.box, self.grid, self.experiment)
        return FourierEngine(self.box, self.grid, self.experiment)


def _unit_modes(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    return rng.standard_normal((*shape, 2), dtype=np.float32).view(np.complex64)[..., 0]


shared_simulator = lru_cache(maxsize=32)(Simulator)
"""Equal arguments give the same simulator, so that its filters are built once."""


def draw_noise(experiment: Experiment, grid: Flat, *, rng: np.random.Generator) -> np.ndarray:
    """Return noise in Q and U in µK, [2, y, x]. If white, its variance is 2 Δ_T² / Ω_pixel."""
    white = rng.standard_normal((2, *grid.shape), dtype=np.float32)
    if experiment.noise_curve is None and not experiment.is_filtered:
        return white * np.float32(np.sqrt(experiment.noise_power(np.zeros(()))) / grid.step)
    amplitude = np.sqrt(experiment.noise_power(grid.ell)) * experiment.kept_of_noise(grid)
    return filter_maps(white, amplitude / grid.step)


class FourierEngine:
    """Distorts and smooths a primordial sky, lensing it by band-limited interpolation."""

    def __init__(self, box: Flat, patch: Flat, experiment: Experiment) -> None:
        self.box, self.patch = box, patch
        half = box.half
        self.qu_per_e = np.stack([box.spin.real, box.spin.imag])[half].astype(np.float32)
        self.deflection_per_kappa = (1j * box.deflection_per_kappa[half]).astype(np.complex64)
        # Only the patch and what the beam reaches is lensed. The patch stays in the corner.
        margin = _BEAM_MARGIN + math.ceil(2 * experiment.beam / patch.pixel)
        sides = [fft.next_fast_len(n + 2 * margin) for n in patch.shape]
        is_local = experiment.transfer_curve is None and not experiment.is_filtered
        if not is_local or np.greater(sides, box.shape).any():
            sides = list(box.shape)
        kept = [
            np.roll(np.arange(-margin, side - margin), -margin) % whole
            for side, whole in zip(sides, box.shape, strict=True)
        ]
        self.region = np.add.outer(kept[0] * box.shape[1], kept[1])
        self.positions = np.array(np.meshgrid(*kept, indexing="ij"), np.float32)
        grid = Flat(self.region.shape, box.pixel)
        self.transfer = (experiment.transfer(grid.ell) * experiment.kept_of_sky(grid)).astype(
            np.float32
        )

    def observe(
        self,
        modes: np.ndarray,
        truth: np.ndarray,
        primordial_b: np.ndarray | None,
        further: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return noiseless Q, U about the patch, from the `rfft2` and the maps of the fields."""
        qu_modes = self.qu_per_e * modes[3]
        if primordial_b is not None:
            qu_modes += np.stack([-self.qu_per_e[1], self.qu_per_e[0]]) * fft.rfft2(primordial_b)
        q, u = fourier.irfft2(qu_modes, self.box.shape)
        alpha, _, tau, _ = truth
        polarization = self.lensed(rotate_and_screen(q, u, alpha, tau), modes[1], further)
        return np.stack([polarization.real, polarization.imag])

    def lensed(self, sky: np.ndarray, kappa: np.ndarray, further: np.ndarray | None) -> np.ndarray:
        """Lens a complex map on the box by these modes of κ and any further shift. Smooth it."""
        deflection = fourier.irfft2(self.deflection_per_kappa * kappa, self.box.shape)
        if further is not None:
            # Beyond the patch it keeps the value of the nearest pixel.
            spare = np.subtract(self.box.shape, self.patch.shape)
            padded = np.pad(further, [(0, 0), *((n // 2, n - n // 2) for n in spare)], "edge")
            deflection += np.roll(padded, -(spare // 2), (1, 2))
        deflection = deflection.reshape(2, -1).take(self.region, axis=1)
        moved = lens(sky, self.positions, without_shift(deflection, self.patch.shape))
        return smooth(moved, self.transfer)
