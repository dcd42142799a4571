"""Lines and labels of longitude and latitude on the picture of a map, in any projection."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from resunet_cmb.common.geometry import Geometry, WcsImage

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NAMES = {
    "C": ("RA", "Dec"),
    "G": ("Galactic longitude", "Galactic latitude"),
    "E": ("ecliptic longitude", "ecliptic latitude"),
}
_FRAME_OF_AXIS = {"RA": "C", "GLON": "G", "ELON": "E"}
_LINE: dict[str, Any] = {"colors": "0.25", "linewidths": 0.3, "linestyles": "solid"}


class Graticule(NamedTuple):
    """Degrees at each pixel of the picture, [y, x], and NaN off the sky."""

    longitude: np.ndarray
    latitude: np.ndarray
    names: tuple[str, str]

    @classmethod
    def of(cls, geometry: Geometry, frame: str | None, angles: np.ndarray) -> "Graticule":
        """`angles` is (latitude, longitude) in radians. `frame` is a HEALPix file's COORDSYS."""
        if isinstance(geometry, WcsImage):
            frame = _FRAME_OF_AXIS.get(geometry.wcs.wcs.lngtyp)
        latitude, longitude = np.degrees(angles)
        middle = longitude[len(longitude) // 2, longitude.shape[1] // 2]
        names = _NAMES.get(frame or "", ("longitude", "latitude"))
        return cls(_near(longitude, np.nan_to_num(middle)), latitude, names)

    def draw(self, axes: "Axes") -> None:
        """Ticks stand where the lines meet the frame. A whole sky is labelled inside."""
        from matplotlib.ticker import MaxNLocator

        ny, nx = self.latitude.shape
        limits, every = (axes.get_xlim(), axes.get_ylim()), 1 + max(ny, nx) // 200
        x, y = (
            np.linspace(*ends, 2 * n + 1)[1::2] for ends, n in zip(limits, (nx, ny), strict=True)
        )
        locator, sparse = MaxNLocator(6, steps=[1, 1.5, 2, 3, 5, 6, 10]), np.s_[::every, ::every]
        meridians, parallels = (
            locator.tick_values(np.nanmin(one), np.nanmax(one))[1:-1] for one in self[:2]
        )
        for meridian in meridians:
            beyond = np.ma.masked_outside(_near(self.longitude[sparse] - meridian, 0), -90, 90)
            axes.contour(x[::every], y[::every], beyond, [0], **_LINE)
        axes.contour(x[::every], y[::every], self.latitude[sparse], parallels, **_LINE)
        row, column = (0, 0) if axes.axison else (ny // 2, nx // 2)
        along_x = _crossings(x, self.longitude[row], meridians, 360)
        along_y = _crossings(y, self.latitude[:, column], parallels, np.inf)
        if axes.axison:
            axes.set_xticks(list(along_x), along_x.values())
            axes.set_yticks(list(along_y), along_y.values())
            axes.set(xlabel=self.names[0], ylabel=self.names[1])
        else:
            places = [(at, y[row], text) for at, text in along_x.items()]
            places += [(x[column], at, text) for at, text in along_y.items() if text != "0°"]
            for at_x, at_y, text in places:
                axes.text(at_x, at_y, text, fontsize=6)
            axes.text(
                1,
                0,
                ", ".join(self.names),
                fontsize=6,
                ha="right",
                va="top",
                transform=axes.transAxes,
            )
        axes.set(xlim=limits[0], ylim=limits[1])


def _near(angles: np.ndarray, middle: float) -> np.ndarray:
    return (angles - middle + 180) % 360 + middle - 180


def _crossings(
    places: np.ndarray, values: np.ndarray, levels: Any, period: float
) -> dict[float, str]:
    found = {}
    for level in levels:
        before, after = values[:-1] - level, values[1:] - level
        for at in np.flatnonzero(((before < 0) != (after < 0)) & (abs(after - before) < 90)):
            share = before[at] / (before[at] - after[at])
            place = places[at] + share * (places[at + 1] - places[at])
            found[float(place)] = f"{level % period if period < np.inf else level + 0:g}°"
    return found
