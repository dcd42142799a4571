"""What the foreground network sees of a tile, and how its answer becomes a correction.

A filter L, fitted to the tile, turns the filled logarithm g into w = L g, which is white if the
map is a stationary Gaussian field. Whatever pattern is left in w is what that fill has missed. The
network returns a change v to w, and the holes h change by the δ that comes nearest to making it:

    δ = (L_hᵀ L_h)⁻¹ L_hᵀ v.

A v of order one then gives a δ of the size and shape of the fill's own error, for any hole, beam
and contrast. Wavenumbers k are in radians a pixel.
"""

from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, linalg, ndimage, sparse

from skyreconnet.network.designs import TILE

_FIT_REACH, _REACH = 3, 6  # pixels, of the autoregression, and of the symmetric L made from it
_DEEPEST = 8  # pixels from the seen sky, beyond which a hole keeps its fill
_LEAST_SEEN = 0.2  # of a tile, for its L to be known
_LOCAL, _NEARER, _WIDER = 3.0, 1.5, 6.0  # pixels: the deviations of windows that measure roughness
_STREAK_WINDOWS, _STREAK_K = (2.5, 5.0, 9.0), 2.0  # those for its direction, and the k that count
_STREAK_GAIN, _LARGEST = 8.0, 6.0  # to bring channels to order one, and where they are squashed
_BEND_GAIN = 4.0
_FLOOR = 0.03  # of a tile's mean roughness, which holds deep inside a hole

_KY, _KX = np.meshgrid(2 * np.pi * fft.fftfreq(TILE), 2 * np.pi * fft.rfftfreq(TILE), indexing="ij")
_K2 = _KY**2 + _KX**2
_QUADRUPOLES = np.array([_KX**2 - _KY**2, 2 * _KX * _KY]) / (_K2 + 1e-9)
_STREAK_FILTERS = (_QUADRUPOLES * np.exp(-_K2 / _STREAK_K**2)).astype(np.float32)
_INNER = np.pad(np.ones((TILE - 2 * _REACH,) * 2, bool), _REACH)


class WhitenedTile:
    """All are [TILE, TILE], and the holes already hold the exact fill. See `strips.bends`."""

    def __init__(
        self, logarithm: np.ndarray, seen: np.ndarray, bends: np.ndarray, on_map: np.ndarray
    ) -> None:
        self._bends = bends
        self._level, self.seen = logarithm - logarithm.mean(dtype=float), seen
        is_known = seen[_INNER].mean() > _LEAST_SEEN and self._level[seen & _INNER].std() > 0
        near = ndimage.distance_transform_edt(~seen) <= _DEEPEST
        self.free = ~seen & on_map & _INNER & near & is_known  # the pixels that may change

    def channels(self) -> np.ndarray:
        """[TILE, TILE, CHANNELS], each of order one."""
        white, level = (self._white / self._unit).astype(np.float32), self._level
        # A beam smooths the map itself, and not its logarithm.
        of_map = self._whitened(np.exp(level)) / ndimage.gaussian_filter(np.exp(level), 1)
        relief = level - ndimage.gaussian_filter(level, _LOCAL)
        contrast = self._deviation(relief, _WIDER)
        found = [white, (self._white - of_map) / self._unit, relief / contrast]
        found += [np.log(self._deviation(self._white, r) / self._unit) for r in (_NEARER, _WIDER)]
        found += [np.log(self._unit / contrast) / 2 + 1, np.tanh(3 * contrast)]
        found.append(np.tanh(_BEND_GAIN * self._bends))
        across = _filtered(white, _STREAK_FILTERS)
        for window in _STREAK_WINDOWS:
            streaks = _STREAK_GAIN * self._about(white * across, window)
            found.append(np.sum(streaks * across + _filtered(streaks * white, _STREAK_FILTERS), 0))
        channels = np.stack([*found, *across, *streaks], axis=-1, dtype=np.float32)
        return _LARGEST * np.tanh(channels / _LARGEST)

    def correction(self, answer: np.ndarray) -> np.ndarray:
        """δ, [TILE, TILE], for the network's v in units of the local deviation of w."""
        found = np.zeros(answer.shape)
        found[self.free] = self._solve(self._filter_of_holes.T @ (self._unit * answer).ravel())
        return found

    def responses(self, places: np.ndarray) -> np.ndarray:
        """The rows of the matrix of `correction` for these of the `free` pixels, [n, TILE²]."""
        chosen = np.arange(self._filter_of_holes.shape[1])[:, None] == places
        holes = sparse.diags_array(self._unit.ravel()) @ self._filter_of_holes
        return (holes.astype(np.float32) @ self._solve(chosen).astype(np.float32, order="C")).T

    def _solve(self, values: np.ndarray) -> np.ndarray:
        side, (y, x) = 2 * _REACH + 1, np.nonzero(self.free)
        padded = np.pad(self._kernel, _REACH)
        overlaps = np.pad(ndimage.correlate(padded, self._kernel, mode="constant"), TILE - side)
        normal = overlaps[y[:, None] - y + TILE - 1, x[:, None] - x + TILE - 1]
        normal[np.diag_indices(len(y))] *= 1 + 1e-10
        return linalg.cho_solve(linalg.cho_factor(normal, check_finite=False), values)

    @cached_property
    def _filter_of_holes(self) -> sparse.csc_array:
        """L_h, [TILE², free pixels]."""
        y, x = np.indices(self._kernel.shape) - _REACH
        rows = np.flatnonzero(self.free)[:, None] + (y * TILE + x).ravel()
        values, starts = np.tile(self._kernel.ravel(), len(rows)), np.arange(len(rows) + 1) * y.size
        return sparse.csc_array((values, rows.ravel(), starts), shape=(TILE**2, len(rows)))

    @cached_property
    def _kernel(self) -> np.ndarray:
        """Predict each seen pixel from those before it, and keep the modulus of that filter."""
        side, within = 2 * _FIT_REACH + 1, np.s_[_FIT_REACH:-_FIT_REACH, _FIT_REACH:-_FIT_REACH]
        earlier = side**2 // 2
        around = sliding_window_view(self._level, (side, side)).reshape(-1, side**2)
        steps, errors = around[:, :earlier] - around[:, earlier, None], np.ones((TILE, TILE))
        others, last = steps[:, :-1] - steps[:, -1:], -steps[:, -1]
        for _ in range(2):  # the second fit does not let the roughest parts rule
            weighted = others.T * (self.seen / self._deviation(errors, _LOCAL) ** 2)[within].ravel()
            taps = np.linalg.lstsq(weighted @ others, weighted @ last, rcond=1e-10)[0]
            errors[within] = (last - others @ taps).reshape(errors[within].shape)
        causal = np.concatenate([-taps, [taps.sum() - 1, 1], np.zeros(earlier)]).reshape(side, side)
        even = np.roll(fft.irfft2(abs(fft.rfft2(causal, (TILE, TILE)))), _REACH, (0, 1))
        kernel = even[: 2 * _REACH + 1, : 2 * _REACH + 1]
        return kernel - kernel.mean()

    @cached_property
    def _white(self) -> np.ndarray:
        return self._whitened(self._level)

    @cached_property
    def _unit(self) -> np.ndarray:
        return self._deviation(self._white, _LOCAL)

    def _whitened(self, tile: np.ndarray) -> np.ndarray:
        wrapped = _filtered(tile, fft.rfft2(self._kernel, tile.shape))  # right within _INNER
        return np.roll(wrapped, -_REACH, (0, 1)) * _INNER

    def _deviation(self, tile: np.ndarray, window: float) -> np.ndarray:
        floor = _FLOOR * np.mean(tile[self.seen & _INNER] ** 2) + 1e-30
        return np.sqrt(self._about(tile**2, window) + floor)

    def _about(self, tiles: np.ndarray, window: float) -> np.ndarray:
        """The mean over the seen pixels about each pixel."""
        gain, weights = np.exp(-_K2 * window**2 / 2), self.seen & _INNER
        total, share = (_filtered(x, gain) for x in (tiles * weights, weights))
        return (total / (share + 1e-3)).clip(tiles.min())


def _filtered(tiles: np.ndarray, gains: np.ndarray) -> np.ndarray:
    return fft.irfft2(fft.rfft2(tiles) * gains)
