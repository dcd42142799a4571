"""A small, flat map as one piece."""

import numpy as np

from resunet_cmb.common.geometry import ARCMIN, filter_maps
from resunet_cmb.common.geometry.tangent import from_plane
from resunet_cmb.estimators.interface import Estimate
from resunet_cmb.survey.observation import Observation
from resunet_cmb.survey.pieces import (
    SHALLOWEST,
    Pasted,
    joined,
    levelled_patch,
    observed_maps,
    offset_of,
    windowed,
)


class Whole:
    """It already has a working pixel, and needs at most mirroring."""

    def __init__(
        self, observation: Observation, pixel: float, y_step: int, x_step: int, sign: float
    ) -> None:
        self._observation, self._sign = observation, np.float32(sign)
        self._mirror = np.s_[::y_step, ::x_step]
        shape, step, patches = observation.sky.geometry.shape, pixel * ARCMIN, []
        for experiment, seen, ivar, _ in observed_maps(observation):
            depth = seen.astype(np.float32)
            if ivar is not None:
                depth = depth * ivar / np.median(ivar[seen])
            depth = np.where(depth > SHALLOWEST, depth, 0).reshape(shape)[self._mirror]
            experiment = windowed(observation, experiment, pixel)
            if experiment.is_directional:
                experiment = experiment.along(((y_step * step, 0), (0, x_step * step)))
            patches.append(levelled_patch(experiment, depth, pixel, observation.periodic))
        self.patch = joined(*patches)

    def cut(self, number: int) -> np.ndarray:
        qu = self.cut_other(self._observation.sky.values[number])
        if of_t := self._observation.temperature:
            t = of_t.sky.values[number, 0].reshape(self.patch.grid.shape)
            return np.dstack([qu, t[self._mirror]])
        return qu

    def cut_other(self, qu: np.ndarray) -> np.ndarray:
        seen = self.patch.seen
        weights = seen[self._mirror].ravel().astype(np.float32)
        offset = offset_of(qu @ weights / np.float32(np.count_nonzero(seen)))
        qu = (qu - offset[:, None] if offset.any() else qu) * self._sign
        qu, experiment = qu.reshape(2, *seen.shape), self.patch.experiment
        if experiment.is_band_limited:
            qu = filter_maps(qu, experiment.band(self.patch.grid.ell))
        return np.moveaxis(qu, 0, -1)[self._mirror]

    def cut_scalar(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values = values.reshape(self.patch.grid.shape)[self._mirror]
        return np.nan_to_num(values), np.isfinite(values)

    def paste(self, estimate: Estimate) -> Pasted:
        fields = estimate.on_patch() | {"window": estimate.window}
        return Pasted(np.s_[:], 1.0, {k: maps[self._mirror].ravel() for k, maps in fields.items()})

    def owned(self) -> np.ndarray:
        return np.ones(self.patch.grid.shape, bool)

    def directions(self) -> np.ndarray:
        y, x = np.indices(self.patch.grid.shape) * self.patch.grid.step
        return from_plane(y - y.mean(), x - x.mean())
