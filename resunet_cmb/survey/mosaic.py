"""An observation's pieces, each checked against what was stated of it and described by itself."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from resunet_cmb.common.instrument import Experiment
from resunet_cmb.common.notices import note
from resunet_cmb.common.theory import Spectra
from resunet_cmb.common.workers import ordered_map
from resunet_cmb.estimators.interface import Patch
from resunet_cmb.estimators.plausibility import (
    measure_power,
    require_levels,
    require_polarization,
)
from resunet_cmb.estimators.pure_modes import Modes, pure_modes
from resunet_cmb.survey.anisotropy import Anisotropy
from resunet_cmb.survey.description import Description, describe, summary, surprise
from resunet_cmb.survey.layout import lay_out
from resunet_cmb.survey.observation import Observation
from resunet_cmb.survey.pieces import CHECKED_MAPS, Piece, cut_differences
from resunet_cmb.survey.split_noise import with_measured_noise, without_sky
from resunet_cmb.survey.temperature_fit import TemperatureFit, fit_temperature, require_correlated
from resunet_cmb.survey.texture import Texture

FEWEST_SEEN = 400  # pixels: less than a square degree holds nothing to measure
_WELL_SEEN = 0.3  # the share of a piece that makes it fit to stand for the map
_BATCH_TOLERANCE = 4.0  # in power, between a batch's first map and those that are not checked
_SCALE_TOLERANCE = 1.2  # in power, on the range of depths that `noise` may refer to
_MOST_LEFT_OUT = 1 / 3  # of the pieces. If more fail, the fault is the whole map's.


class Mosaic:
    """Pieces are made when they are asked for, so that memory does not grow with the map."""

    def __init__(self, observation: Observation, spectra: Spectra) -> None:
        self.spectra, self.stated = spectra, observation
        self._t_levels: TemperatureFit | None = None
        self._lay_out(observation)
        if observation.differences is not None:
            self._take_noise_from_the_splits()
        elif observation.ivar is not None or not observation.noise_is_stated:
            self._take_noise_from_the_map()
        if observation.experiment.sky_pattern and not observation.experiment.noise_pattern:
            self._see_whether_noise_is_filtered()
        _require_alike(observation)
        self.central = self._first_described()

    def __len__(self) -> int:
        return len(self._makers)

    def piece(self, place: int) -> Piece | None:
        """None if too little of it is seen, or if it alone cannot be the CMB."""
        if place in self.left_out:
            return None
        piece = self._kept.get(place) or self._makers[place]()
        if not _is_usable(piece):
            return None
        if place not in self._described:
            try:
                self._described[place] = self._describe(piece)
            except ValueError as error:
                self.left_out[place] = str(error)
                if len(self.left_out) > _MOST_LEFT_OUT * len(self):
                    raise
                return None
        description, piece.patch = self._described[place]
        if description.anisotropy and description.anisotropy.is_filter:
            raise ValueError(str(description.anisotropy))  # it is on the other tiles too
        return piece

    def measurable(self, *, noise_is_given: bool) -> list[int]:
        """The places of the pieces that spectra can use.

        Power that depends on direction can be simulated only if the user gave the noise.
        """
        found = ordered_map(lambda place: bool(self.piece(place)), range(len(self)), threads=True)
        places = [place for place, is_used in enumerate(found) if is_used]
        if self.misfit:
            raise ValueError(f"No spectra. {self.misfit}")
        striped = {} if noise_is_given else self._striped
        if len(striped) + len(self.left_out) > _MOST_LEFT_OUT * len(self) or striped.keys() == {
            *places
        }:
            raise ValueError(f"No spectra. {striped[min(striped)]}")
        if striped:
            note(f"The spectra leave out {len(striped)} of {len(self)} tiles for their stripes.")
        return [place for place in places if place not in striped]

    def makers_at(self, noise: float) -> list[Callable[[], Piece]]:
        """What makes each piece, unchecked and undescribed, as if the map had shown this noise."""
        own = self.observation.experiment.noise
        if noise == own:
            return self._makers
        return lay_out(self.observation.with_noise_times(noise / own))

    def texture(self, place: int) -> Texture | None:
        """That of the splits' noise. Its draws follow any further factor that the map asked for."""
        if self.observation.differences is None or (piece := self.piece(place)) is None:
            return None
        description, patch = self._described[place]
        of_splits = patch.experiment.with_noise_times(1 / description.noise_factor)
        return Texture(replace(patch, experiment=of_splits), self._differences(piece))

    @property
    def descriptions(self) -> list[Description]:
        """Of the pieces that have been used, in order."""
        return [self._described[place][0] for place in sorted(self._described)]

    @property
    def patches(self) -> list[Patch]:
        """Of the same pieces."""
        return [self._described[place][1] for place in sorted(self._described)]

    @property
    def misfit(self) -> str:
        """What the first piece that its model does not fit has wrong, or nothing."""
        return next(filter(None, (found.misfit for found in self.descriptions)), "")

    def report(self, *, filters_follow: bool) -> None:
        """Say what the map showed beyond what was stated, and what was left out."""
        if found := summary(self.descriptions):
            allowing = "The maps and spectra allow" if filters_follow else "Only the spectra allow"
            note(f"The map shows {found}. {allowing} for that.")
        if self.misfit:
            note(self.misfit)
        if striped := self._striped:
            note(f"{striped[min(striped)]} The maps are noisier for it, and spectra need that.")
        if self.left_out:
            note(
                f"Left out {len(self.left_out)} of {len(self)} tiles, where `.window` is 0. In the "
                f"first: {self.left_out[min(self.left_out)]}"
            )

    @property
    def _striped(self) -> dict[int, Anisotropy]:
        """The pieces whose power depends on direction in a way that nothing explains."""
        found = {place: one.anisotropy for place, (one, _) in self._described.items()}
        is_explained = self.observation.differences is not None
        return {place: one for place, one in found.items() if one and not is_explained}

    def _lay_out(self, observation: Observation) -> None:
        """Keep a piece from the middle of the layout with as much seen sky as any near it."""
        self.observation, self._makers = observation, lay_out(observation)
        self._described: dict[int, tuple[Description, Patch]] = {}
        self.left_out: dict[int, str] = {}
        self._outwards = sorted(range(len(self)), key=lambda place: abs(place - len(self) // 2))
        tried: list[tuple[int, Piece]] = []
        for place in self._outwards:
            tried = [*tried, (place, self._makers[place]())]
            tried = [max(tried, key=lambda entry: entry[1].patch.seen.sum())]
            if tried[0][1].patch.seen.mean() > _WELL_SEEN:
                break
        self._kept = dict(tried)
        if not _is_usable(tried[0][1]):
            raise ValueError(
                "Too little of this map is seen in one piece: it needs about a square degree, "
                "and more if its beam is wide."
            )

    def _first_described(self) -> Piece:
        for place in (*self._kept, *self._outwards):
            if piece := self.piece(place):
                self._kept = {place: piece}
                return piece
        raise ValueError(self.left_out[min(self.left_out)])

    @property
    def _checked(self) -> range:
        return range(min(self.observation.count, CHECKED_MAPS))

    def _maps(self, piece: Piece) -> list[Modes]:
        return [pure_modes(piece.patch)(piece.cut(number)) for number in self._checked]

    def _differences(self, piece: Piece) -> np.ndarray:
        """Those of the maps that are checked, as `split_noise` takes them."""
        cuts = ((cut_differences(self.observation, piece, n), piece.cut(n)) for n in self._checked)
        return np.concatenate([without_sky(d, qu[..., :2], piece.patch) for d, qu in cuts])

    def _with_split_noise(self, piece: Piece) -> Patch:
        if self.observation.differences is None:
            return piece.patch
        depth_too = self.observation.ivar is None
        return with_measured_noise(piece.patch, self._differences(piece), depth_too=depth_too)

    def _describe(self, piece: Piece) -> tuple[Description, Patch]:
        """Stop at a wrong unit, sign or noise, which a fit would otherwise explain away."""
        maps, patch = self._maps(piece), self._with_split_noise(piece)
        measured = [measure_power(modes, patch, self.spectra) for modes in maps]
        for power in measured:
            require_polarization(power)
        description = describe(maps, patch, self.spectra)
        experiment = description.with_excess(patch.experiment)
        if experiment != patch.experiment:
            patch = replace(patch, experiment=experiment)
            measured = [measure_power(modes, patch, self.spectra) for modes in maps]
        for power in measured:
            require_levels(power, patch)
        experiment = description.with_levels(experiment)
        if experiment != patch.experiment:
            patch = replace(patch, experiment=experiment)
        if self.observation.temperature is None:
            return description, patch
        fit, patch = self._describe_temperature(piece, patch, self.observation.temperature.lmax)
        return replace(description, temperature=fit), patch

    def _describe_temperature(
        self, piece: Piece, patch: Patch, lmax: float
    ) -> tuple[TemperatureFit, Patch]:
        """The first piece, which is described before any other, sets the efficiency of all."""
        stated, is_first = piece.patch.temperature, self._t_levels is None
        assert stated is not None
        maps = [piece.cut(n) for n in self._checked]

        def fitted_with(fit: TemperatureFit) -> Patch:
            own = replace(stated, experiment=fit.applied_to(stated.experiment))
            return replace(patch, temperature=own)

        levels = self._t_levels or TemperatureFit()
        fit = fit_temperature(
            maps, fitted_with(levels), self.spectra, lmax, efficiency_too=is_first
        )
        fit = fit._replace(
            efficiency=fit.efficiency * levels.efficiency,
            noise_factor=fit.noise_factor * levels.noise_factor,
        )
        if is_first:
            require_correlated(maps[0], fitted_with(fit), self.spectra, lmax)
            self._t_levels = TemperatureFit(fit.efficiency, fit.noise_factor)
        return fit, fitted_with(fit)

    def _take_noise_from_the_splits(self) -> None:
        """This level chooses the model. Each piece then measures its own."""
        observation, (piece,) = self.observation, self._kept.values()
        factor = self._with_split_noise(piece).experiment.noise / piece.patch.experiment.noise
        self._lay_out(observation.with_noise_times(factor))
        note(f"The splits show a noise of {self.observation.experiment.noise:.3g} µK-arcmin.")

    def _take_noise_from_the_map(self) -> None:
        """ivar gives only the noise's pattern, and `noise` may be its level anywhere in the map."""
        observation, (piece,) = self.observation, self._kept.values()
        stated = observation.noise_is_stated
        found = describe(self._maps(piece), piece.patch, self.spectra, noise_is_stated=stated)
        factor = found.noise_factor
        if not stated and not found.measured.size:
            raise ValueError("This map is too small to show its own noise. Give `noise`.")
        if stated and observation.ivar is not None:
            shallow, typical, deep = np.percentile(
                observation.ivar[observation.seen], [0.1, 50, 100]
            )
            within = shallow / _SCALE_TOLERANCE < factor**2 * typical < deep * _SCALE_TOLERANCE
            if factor == 1 or not within:
                return
        self._lay_out(observation.with_noise_times(factor))
        where = "" if observation.ivar is None else " at the median of `ivar`"
        instead = f", in place of {observation.experiment.noise:g}" if stated else ""
        noise = self.observation.experiment.noise
        note(f"The map shows a noise of {noise:.3g} µK-arcmin{where}. Took that{instead}.")

    def _see_whether_noise_is_filtered(self) -> None:
        """A map-maker's filter takes the noise's modes with the sky's. A beam does not."""
        observation, (piece,) = self.observation, self._kept.values()
        maps, patch = self._maps(piece), piece.patch
        filtered = replace(patch, experiment=_with_filtered_noise(patch.experiment))
        if surprise(maps, filtered, self.spectra) < surprise(maps, patch, self.spectra):
            experiment = _with_filtered_noise(observation.experiment)
            self._lay_out(replace(observation, experiment=experiment))
            note("The map's noise depends on direction as `transfer_2d` does. Allowed for that.")


def _with_filtered_noise(experiment: Experiment) -> Experiment:
    return replace(experiment, noise_pattern=experiment.sky_pattern)


def _is_usable(piece: Piece) -> bool:
    return int(np.count_nonzero(piece.patch.seen)) >= FEWEST_SEEN


def _require_alike(observation: Observation) -> None:
    if observation.count > CHECKED_MAPS:
        values = observation.sky.values
        power = np.einsum("nsp,nsp->n", values, values)
        alike = (power[0] / _BATCH_TOLERANCE <= power) & (power <= _BATCH_TOLERANCE * power[0])
        if not alike.all():
            raise ValueError(
                f"Map {alike.argmin()} of the batch is far louder or fainter than map 0. Check "
                "its unit."
            )
