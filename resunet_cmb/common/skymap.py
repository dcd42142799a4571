"""A user's map in the package's own terms, whatever file or object it came from."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from resunet_cmb.common.geometry import Geometry, Healpix, WcsImage

UNSEEN = -1.6375e30
FRAMES = {"G": "galactic", "C": "equatorial", "E": "ecliptic"}


def is_gap(values: np.ndarray) -> np.ndarray:
    """NaN, infinite or UNSEEN, also where a change of unit has rescaled UNSEEN."""
    return ~((values > np.float32(UNSEEN * 1e-10)) & (values < np.inf))


@dataclass(frozen=True)
class Form:
    """How the user held a map, so that results can go back in the same way."""

    leading: tuple[int, ...] = ()  # the axes before one map's own
    nested: bool = False
    convention: str = ""  # of U: "COSMO" or "IAU", or "" if nobody said
    frame: str = ""  # of a HEALPix map: a key of FRAMES, or "" if nobody said
    names: tuple[str, ...] = ()  # of the file's columns
    units: tuple[str, ...] = ()  # of those, if they are not all the map's
    header: Any = None  # of a FITS image
    path: str = ""  # "" for an object
    is_fits: bool = False


@dataclass(frozen=True)
class SkyMap:
    """One or more skies on the same pixels, with the same gaps and weights.

    HEALPix pixels are in RING order, and U is in the COSMO convention.
    """

    geometry: Geometry
    components: tuple[str, ...]  # "I", "Q" or "U" in an input, where any other scalar counts as I
    values: np.ndarray  # [sky, component, pixel] in `unit`, and 0 where not seen
    seen: np.ndarray  # [component, pixel]; Q and U have the same
    unit: str = ""  # "" if nobody said
    ivar: np.ndarray | None = None  # [component, pixel]: the inverse variance of the noise
    form: Form = field(default_factory=Form)
    unseen_values: np.ndarray | None = None  # what lay in `~seen`, if it is to be given back

    @property
    def listed_pixels(self) -> np.ndarray | None:
        """The numbers of a partial HEALPix map's pixels, in the input's ordering."""
        if not isinstance(self.geometry, Healpix) or self.geometry.listed is None:
            return None
        return self.geometry.listed_as(nested=self.form.nested)

    def masked(self, seen: np.ndarray) -> "SkyMap":
        """The same with only those pixels seen that `seen`, [component, pixel], also has."""
        seen = shared_by_q_and_u(self.seen & seen, self.components)
        return replace(self, values=self.values * seen, seen=seen)

    def weighted(self, ivar: np.ndarray) -> "SkyMap":
        """The same with this inverse variance. Pixels of no weight are not seen."""
        return replace(self.masked(ivar > 0), ivar=ivar)

    def as_given(self, maps: np.ndarray, *, signed: bool = True) -> np.ndarray:
        """Give maps [..., component, pixel] the input's ordering, convention, shape and WCS.

        The sign of U does not touch maps that are not `signed`, such as a scatter or κ. Those
        need no axis of components.
        """
        if signed:
            maps = self._with_u_flipped(maps)
        geometry = self.geometry
        if isinstance(geometry, Healpix):
            return maps[..., geometry.nested_order] if self.form.nested else maps
        maps = maps.reshape(*maps.shape[:-1], *geometry.shape)
        if isinstance(geometry, WcsImage) and not self.form.path:
            from pixell import enmap

            return enmap.ndmap(maps, geometry.wcs)
        return maps

    def holding(self, maps: np.ndarray) -> "SkyMap":
        """Undo `as_given`: one sky like this, with these values in every pixel."""
        maps = np.asarray(maps).reshape(len(self.components), -1)
        if isinstance(self.geometry, Healpix) and self.form.nested:
            maps = self.geometry.from_nested(maps)
        values = self._with_u_flipped(maps)[None]
        return replace(self, values=values, seen=np.ones(maps.shape, bool), ivar=None)

    def on(self, geometry: Geometry) -> "SkyMap":
        """The same skies on more or fewer of the same pixels."""
        if geometry == self.geometry:
            return self
        index = geometry.gather(np.arange(self.geometry.size), self.geometry, "The map")
        held, places = np.isfinite(index), np.nan_to_num(index).astype(int)
        values, seen = self.values[..., places] * held, self.seen[:, places] & held
        ivar = None if self.ivar is None else self.ivar[:, places] * held
        return replace(self, geometry=geometry, values=values, seen=seen, ivar=ivar)

    def _with_u_flipped(self, maps: np.ndarray) -> np.ndarray:
        if self.form.convention != "IAU" or "U" not in self.components:
            return maps
        return maps * np.array([[-1 if name == "U" else 1] for name in self.components], maps.dtype)


def shared_by_q_and_u(seen: np.ndarray, components: tuple[str, ...]) -> np.ndarray:
    """Hide, in place, in both Q and U what is hidden in either."""
    if components[-2:] == ("Q", "U"):
        seen[-2:] = seen[-2] & seen[-1]
    return seen
