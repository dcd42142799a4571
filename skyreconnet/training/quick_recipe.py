"""Our quick recipe for the paper's network: one U-Net learns for all four, from exact fills.

Most of a hole's error is structure that no fill can know, and it drowns the gradient. The exact
fill of the same sky has the same best answer without that noise.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from resunet_cmb.common.geometry import Healpix
from resunet_cmb.common.instrument import spherical_beam
from resunet_cmb.common.learning.recipe import Batch
from skyreconnet.gaussian.conditional import Effort, ExactFill, GaussianModel
from skyreconnet.gaussian.memory import affordable_blocks
from skyreconnet.gaussian.sky_signal import SkySignal
from skyreconnet.skies import ERRORS, TEST_VIEWING, temperature_spectrum
from skyreconnet.training import feeds
from skyreconnet.training.presets import FillLesson

if TYPE_CHECKING:
    import keras

_TOLERANCE, _MOST_ITERATIONS = 1e-2, 1000


@dataclass(frozen=True)
class TiedLesson(FillLesson):
    """A user's own maps are their own targets, since we do not know their spectrum."""

    def build(self) -> "keras.Model":
        return self._network(tied=True)

    def feed(self, first_step: int) -> Iterator[Batch]:
        if not self.data.simulated:
            return super().feed(first_step)
        size, finish = self.recipe.batch_size, partial(_with_exact_targets, self.data.grid)
        return feeds.training_batches(self.data, self._masks, size, self.seed, first_step, finish)

    def for_users(self, weights: list[np.ndarray]) -> "keras.Model":
        tied, network = self._network(tied=True), self._network(tied=False)
        tied.set_weights(weights)
        for layer in (layer for layer in network.layers if layer.weights):
            layer.set_weights(tied.get_layer(re.sub(r"\d", "1", layer.name, count=1)).get_weights())
        return network

    def _network(self, *, tied: bool) -> "keras.Model":
        from skyreconnet.network.architectures import build_skyreconnet

        assert isinstance(self.data.grid, Healpix)
        return build_skyreconnet(self.data.grid.nside, **self.recipe.architecture, tied=tied)


def _with_exact_targets(sphere: Any, batch: feeds.Batch) -> feeds.Batch:
    (masked, masks), _ = batch
    seen = masks[0] > 0
    exact = _exact_fill(sphere, seen.tobytes())
    targets = [np.where(seen, sky, exact(sky[None], _TOLERANCE)[0]) for sky in masked]
    return (masked, masks), np.array(targets, np.float32)


@lru_cache(maxsize=1)
def _exact_fill(sphere: Healpix, seen: bytes) -> ExactFill:
    """For the mean cosmology, scaled to unit variance as the batches are."""
    spectrum = temperature_spectrum(np.zeros(len(ERRORS)), sphere.lmax)
    spectrum *= spherical_beam(TEST_VIEWING.beam(sphere), sphere.lmax) ** 2
    variance = spectrum @ (2 * np.arange(len(spectrum)) + 1) / (4 * np.pi)
    signal = SkySignal(sphere, spectrum[None, None] / variance)
    model = GaussianModel(signal, np.array(TEST_VIEWING.pixel_noise**2 / variance))
    effort = Effort(_MOST_ITERATIONS, False, affordable_blocks(sphere, 1, 1, 0))
    return ExactFill(model, np.frombuffer(seen, bool)[None], effort)
