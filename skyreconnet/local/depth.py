"""The variance of an image's white noise in each pixel of a window, holes included."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from resunet_cmb.common.geometry import ARCMIN, WcsImage
from resunet_cmb.common.skymap import SkyMap
from skyreconnet.local.cells import pyramid
from skyreconnet.local.holes import Box, continued, window_of
from skyreconnet.observed import POLARIZATION_VARIANCE

_SMOOTHINGS = (35, 19, 9)  # cells on a side, each of 2 × 2 pixels
_ENOUGH = 0.3  # of a square that must be known, or else the next wider one is used
_UNEVEN = 3.0  # the range of the noise in nearly all of a window, beyond which it may have a step
# A percentile in a square of cells keeps a step sharp. It lies below the median, since `_finest`
# spreads the shallow side by a pixel. A second and wider one straightens the step within a hole.
_PERCENTILE, _SQUARES = 42, (5, 7)
_ALIKE = 2  # octaves of noise power within which cells are averaged together
_LEAST_SHARE = 0.1  # of the finest structure, that is noise even if the signal could explain it


def finest_response(shape: tuple[int, int]) -> np.ndarray:
    """The power that `_finest` keeps of each mode of `rfft2`. Its mean is 1."""
    y, x = (
        np.sin(np.pi * np.fft.fftfreq(shape[0]))[:, None],
        np.sin(np.pi * np.fft.rfftfreq(shape[1])),
    )
    return (16 * y**2 * x**2 / 6) ** 2


@dataclass(frozen=True)
class Depth:
    """It is the sky's `ivar`, or else follows from `noise`, or else is measured."""

    sky: SkyMap
    noise: float | None  # of T, in the map's unit × arcmin

    def variance(self, box: Box, signal: np.ndarray | float = 0.0) -> np.ndarray:
        """[fields, y, x]. `signal` is the sky's own part of each field's finest structure."""
        sky, image = self.sky, self.sky.geometry
        assert isinstance(image, WcsImage)

        def cut(maps: np.ndarray) -> np.ndarray:
            return window_of(maps.reshape(-1, *image.shape), box)

        seen = cut(sky.seen)
        if sky.ivar is not None:
            ivar = cut(sky.ivar).astype(float)
            stated = np.divide(1, ivar, out=np.zeros_like(ivar), where=ivar > 0)
            return np.array(list(map(continued, stated, ivar > 0)))
        if self.noise is not None:
            middle = (
                np.clip((s.start + s.stop) / 2, 0, n) for s, n in zip(box, image.shape, strict=True)
            )
            area = abs(np.linalg.det(image.steps_at(*middle))) / ARCMIN**2
            return POLARIZATION_VARIANCE[: len(seen), None] * np.full(
                seen.shape, self.noise**2 / area
            )
        whole = _within_seen(seen[:2])
        power = _finest(cut(sky.values[0])) ** 2
        power[1:] = power[1:].sum(axis=0) / 2
        found = np.array(list(map(_local_level, _in_cells(power[:2] * whole), _in_cells(whole))))
        found = found[[0, 1, 1][: len(seen)]]
        found = np.maximum(found - np.reshape(signal, (-1, 1, 1)), _LEAST_SHARE * found)
        return found.repeat(2, 1).repeat(2, 2)[:, : seen.shape[1], : seen.shape[2]]


def _finest(maps: np.ndarray) -> np.ndarray:
    """Second differences along both axes, which keep white noise's variance and little else."""
    return np.diff(np.diff(maps, 2, axis=1), 2, axis=2).astype(float) / 6


def _within_seen(seen: np.ndarray) -> np.ndarray:
    """Where `_finest` reads seen pixels alone."""
    rows = seen[:, :-2] & seen[:, 1:-1] & seen[:, 2:]
    return rows[..., :-2] & rows[..., 1:-1] & rows[..., 2:]


def _in_cells(inner: np.ndarray) -> np.ndarray:
    """Means of 2 × 2 pixels, from maps that lack their outermost pixels."""
    padding = [(0, 0), *((1, 1 + side % 2) for side in inner.shape[1:])]
    return pyramid(np.pad(inner.astype(float, copy=False), padding), 2, np.add, 1 / 4)[1]


def _local_level(power: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The mean power of the cells nearby. Near a step in depth, of those on the same side."""
    level = _spread(power, known).clip(0)
    low, high = np.percentile(level[::3, ::3], (1, 99))
    if not high > _UNEVEN * low:
        return level
    usable = power > 0
    octaves = np.log2(power / known.clip(1 / 4), out=np.zeros_like(power), where=usable)
    for side in _SQUARES:
        octaves = ndimage.percentile_filter(continued(octaves, usable), _PERCENTILE, side)
    loudest, nearest = ndimage.maximum_filter(octaves, _SQUARES[0]), octaves.round()
    for octave in np.unique(nearest):
        here = nearest == octave
        alike = known * (octaves > octave - _ALIKE) * (loudest < octave + _ALIKE)
        found = _spread(power * (alike > 0), alike) if alike.any() else np.exp2(octaves)
        level[here] = found[here]
    return level.clip(0)


def _spread(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The mean of the known values about each pixel, [y, x]. The others must be 0."""
    mean = np.full(values.shape, values.sum() / (known.sum() or 1))
    for total, share in _means(values, known):
        np.divide(total, share, out=mean, where=share > _ENOUGH)
    return mean


def _means(values: np.ndarray, known: np.ndarray) -> Iterator[np.ndarray]:
    """Of both maps in squares of each side, [2, y, x], from one table of running sums."""
    (ny, nx), reach = values.shape, max(_SMOOTHINGS) // 2 + 1
    table = np.zeros((2, ny + 2 * reach, nx + 2 * reach))
    table[:, reach:-reach, reach:-reach] = values, known
    table.cumsum(axis=2, out=table).cumsum(axis=1, out=table)
    for side in _SMOOTHINGS:
        first, last = reach - side // 2 - 1, reach + side // 2
        rows = table[:, last : last + ny] - table[:, first : first + ny]
        yield (rows[..., last : last + nx] - rows[..., first : first + nx]) / side**2
