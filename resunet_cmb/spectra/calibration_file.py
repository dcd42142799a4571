"""A calibration on disk, as HDF5: whom it is for, what was fitted to their map, and its sums."""

import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from resunet_cmb.common.instrument import Curve
from resunet_cmb.common.outputs import atomic_write
from resunet_cmb.estimators.interface import Estimator, Patch
from resunet_cmb.spectra.options import SpectraOptions
from resunet_cmb.spectra.pseudo_spectra import Footprint, Products
from resunet_cmb.spectra.tally import Tally
from resunet_cmb.survey.mosaic import Mosaic
from resunet_cmb.survey.pieces import Piece

KIND, FORMAT_VERSION = "resunet_cmb calibration", 2
_FITTED = ("noise", "noise_curve", "efficiency", "excess", "excess_ee", "patchiness", "has_sources")
_LEAST_PAUSE = 2.0  # seconds between two saves
_PAUSE_PER_WRITE = 30  # so that saving a large map's sums costs 3% at most
_OTHER_NOISE = 1.25  # in amplitude, if either was measured
_LANDMARKS = 17  # pixels whose places stand for all


class Owner(NamedTuple):
    """What a map must share with the one that was calibrated."""

    landmarks: list[float]  # radians
    mask: str  # this and the next two are digests
    model: str
    instrument: str
    stated_noise: float | None
    noise: float  # as the map showed it
    maps: str  # their digest, which only an unfinished calibration insists on

    @classmethod
    def of(cls, mosaic: Mosaic, estimator: Estimator) -> "Owner":
        stated, shown = mosaic.stated, mosaic.observation.experiment
        geometry, seen = stated.sky.geometry, np.flatnonzero(stated.seen)
        angles = geometry.angles(seen[np.linspace(0, len(seen) - 1, _LANDMARKS).astype(int)])
        instrument = replace(stated.experiment, noise=0, noise_pattern=shown.noise_pattern)
        seen_by, instruments, maps = [stated.seen, stated.ivar], [instrument], [stated.sky.values]
        if of_t := stated.temperature:
            seen_by += [of_t.sky.seen, of_t.sky.ivar]
            instruments.append(replace(of_t.experiment, noise=0))
            maps.append(of_t.sky.values)
        return cls(
            landmarks=(np.nan_to_num(angles).ravel() * geometry.radius).tolist(),
            mask=digest(geometry.shape, *seen_by),
            model=estimator.digest,
            instrument=digest(*instruments, stated.periodic, stated.pixel_window),
            stated_noise=stated.experiment.noise if stated.noise_is_stated else None,
            noise=shown.noise,
            maps=digest(*maps, stated.differences),
        )

    def difference(self, other: "Owner") -> str:
        if self.mask != other.mask:
            return "another mask, depth or shape of map, or another choice of `t`"
        if not np.allclose(self.landmarks, other.landmarks, rtol=0, atol=1e-6):
            return "other pixels"
        if self.instrument != other.instrument:
            return "another instrument: its beam, filters or noise spectrum differ"
        stated = {self.stated_noise, other.stated_noise} - {None}
        quieter, louder = sorted([self.noise, other.noise])
        if len(stated) > 1 or louder > _OTHER_NOISE * quieter:
            return (
                f"an instrument with a noise of {self.noise:.3g} µK-arcmin, not {other.noise:.3g}"
            )
        return "another model or estimator" if self.model != other.model else ""


@dataclass
class Progress:
    """A calibration as far as it has come. It takes several rounds if the map is not as fitted."""

    owner: Owner
    options: SpectraOptions
    footprints: tuple[Footprint, ...]
    tally: Tally
    round: int = 1
    is_complete: bool = False

    def begin_round(self, footprints: tuple[Footprint, ...]) -> None:
        self.round, self.footprints = self.round + 1, footprints
        self.tally = Tally.empty(footprints, self.options.simulations)


@dataclass
class CalibrationFile:
    path: Path
    _due: float = field(default=0.0, init=False)

    def is_complete(self) -> bool:
        with self._opened() as file:
            return bool(file.attrs["complete"])

    def read(self, mosaic: Mosaic, estimator: Estimator) -> Progress:
        """Refuse a file that is not for this map. Its pieces get the fits that are stored."""
        with self._opened() as file:
            owner = Owner(**json.loads(file.attrs["owner"]))
            if difference := owner.difference(Owner.of(mosaic, estimator)):
                raise ValueError(
                    f"{self.path} was made for {difference}. Give the same options as then, or "
                    "another `calibration`."
                )
            makers = mosaic.makers_at(owner.noise)
            pieces = sorted((int(place), group) for place, group in file["pieces"].items())
            footprints = tuple(_footprint(makers[place](), place, group) for place, group in pieces)
            groups = (file[f"sums/{number}"] for number in range(len(file["sums"])))
            sums = [Products(*(group[name][()] for name in Products._fields)) for group in groups]
            arrays = (file[name][()] for name in ("gauges", "means", "windows"))
            return Progress(
                owner,
                SpectraOptions(**json.loads(file.attrs["options"])),
                footprints,
                Tally(*arrays, sums=sums, done=int(file.attrs["done"])),  # type: ignore[misc]
                int(file.attrs["round"]),
                bool(file.attrs["complete"]),
            )

    def write(self, progress: Progress) -> None:
        start, tally = time.monotonic(), progress.tally
        with atomic_write(self.path) as partial, h5py.File(partial, "w") as file:
            file.attrs.update(
                kind=KIND,
                format_version=FORMAT_VERSION,
                owner=json.dumps(progress.owner._asdict()),
                options=json.dumps(progress.options._asdict(), default=int),
                round=progress.round,
                done=tally.done,
                complete=progress.is_complete,
            )
            for footprint in progress.footprints:
                _store(footprint, file.create_group(f"pieces/{footprint.place}"))
            sums = file.create_group("sums")
            for number, products in enumerate(tally.sums):
                sums.create_group(str(number)).update(products._asdict())
            file.update(gauges=tally.gauges, means=tally.means, windows=tally.windows)
        now = time.monotonic()
        self._due = now + max(_LEAST_PAUSE, _PAUSE_PER_WRITE * (now - start))

    def write_if_due(self, progress: Progress) -> None:
        if time.monotonic() > self._due:
            self.write(progress)

    @contextmanager
    def _opened(self) -> Iterator[h5py.File]:
        not_ours = f"{self.path} is not a calibration, or is damaged. Choose another name."
        try:
            file = h5py.File(self.path, locking=False)
        except PermissionError:
            raise
        except OSError as error:
            raise ValueError(not_ours) from error
        with file:
            if file.attrs.get("kind") != KIND:
                raise ValueError(not_ours)
            if file.attrs["format_version"] < FORMAT_VERSION:  # its skies were paired otherwise
                raise ValueError(f"{self.path} is of an older format. Give another `calibration`.")
            if file.attrs["format_version"] > FORMAT_VERSION:
                raise ValueError(f"{self.path} is from a newer release. Upgrade the package.")
            yield file


def digest(*parts: Any) -> str:
    found = hashlib.sha256()
    for part in parts:
        is_array = isinstance(part, np.ndarray)
        found.update(np.ascontiguousarray(part).data if is_array else repr(part).encode())
    return found.hexdigest()


def _store(footprint: Footprint, group: h5py.Group) -> None:
    _store_patch(footprint.patch, group, drawn_excess=footprint.drawn.experiment.excess)


def _store_patch(patch: Patch, group: h5py.Group, **more: Any) -> None:
    fitted = {name: getattr(patch.experiment, name) for name in _FITTED}
    group["fitted"] = json.dumps(fitted | more, default=asdict)
    if patch.depth is not None:
        group.create_dataset("depth", data=patch.depth)
    if patch.temperature:
        _store_patch(patch.temperature, group.create_group("temperature"))


def _footprint(piece: Piece, place: int, group: h5py.Group) -> Footprint:
    piece.patch = _as_stored(piece.patch, group)
    return Footprint.of(piece, place).drawing(_fitted(group)["drawn_excess"])


def _as_stored(patch: Patch, group: h5py.Group) -> Patch:
    fitted = _fitted(group)
    return replace(
        patch,
        experiment=replace(patch.experiment, **{name: fitted[name] for name in _FITTED}),
        depth=group["depth"][()] if "depth" in group else None,
        temperature=patch.temperature and _as_stored(patch.temperature, group["temperature"]),
    )


def _fitted(group: h5py.Group) -> dict[str, Any]:
    stored = json.loads(group["fitted"][()]).items()
    return {k: Curve.of(**value) if isinstance(value, dict) else value for k, value in stored}
