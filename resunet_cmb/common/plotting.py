"""Pictures in one style: their files, maps of any geometry, and the numbers behind figures.

Each system has a `figures` package with two names:

    FIGURES: dict[int, PaperFigure]
    def study(*, models: list[Path], count: int | None, full: bool, seed: int, ...) -> Any

`study` returns what the figures share and computes lazily. `count` overrides the number of
skies, and `full` asks for the paper's.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from resunet_cmb.common.geometry import Geometry, Healpix, WcsImage
from resunet_cmb.common.geometry.tangent import angles_of, axes_at, from_plane
from resunet_cmb.common.graticule import Graticule
from resunet_cmb.common.outputs import PathLike, atomic_write, require_file
from resunet_cmb.common.skymap import SkyMap

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Numbers = dict[str, Any]
"""Arrays, numbers and strings. After saving and loading, each is a NumPy array."""

NUMBERS_VERSION = 1

# Okabe and Ito's colour-blind-safe palette.
BLUE, VERMILION, GREEN, ORANGE = "#0072B2", "#D55E00", "#009E73", "#E69F00"
PURPLE, SKY, BLACK, GREY = "#CC79A7", "#56B4E9", "#000000", "#777777"
DIVERGING = "RdBu_r"
FIELD_LABELS = {"alpha": "α [deg]", "kappa": "κ", "tau": "τ", "e": "E [µK]", "b": "B [µK]"}
_SIDE = 800  # the most pixels drawn along a panel


@dataclass(frozen=True)
class PaperFigure:
    """One figure of a paper. Drawing sees only the numbers, so restyling simulates nothing."""

    title: str
    compute: Callable[[Any], Numbers]
    draw: Callable[["Figure", Numbers], None]
    size: tuple[float, float]  # inches


@contextmanager
def picture(path: PathLike, size: tuple[float, float]) -> Iterator["Figure"]:
    """Yield an empty figure, and save it atomically as PNG or PDF. No display is needed."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.rcsetup import cycler

    style: Any = {
        "font.size": 9,
        "legend.frameon": False,
        "image.origin": "lower",
        "image.cmap": DIVERGING,
        "axes.prop_cycle": cycler(color=[BLUE, VERMILION, GREEN, ORANGE, PURPLE]),
    }
    with matplotlib.rc_context(style):
        figure = Figure(figsize=size, layout="constrained")
        yield figure
        with atomic_write(path) as partial:
            figure.savefig(partial, dpi=120)


class MapView:
    """How the maps of one geometry are drawn.

    An image is drawn as it is held: in degrees if `pixel`, its side in arcmin, is given. A
    HEALPix map is drawn in Mollweide's projection, or about its middle if the pixels of
    `footprint` lie within a hemisphere. East is then to the left. Any `located` map, on the same
    pixels, gives the axes its coordinates.
    """

    def __init__(
        self,
        geometry: Geometry,
        *,
        pixel: float | None = None,
        footprint: np.ndarray | None = None,
        located: SkyMap | None = None,
    ) -> None:
        self.extent: Any = None
        if isinstance(geometry, Healpix):
            self.index, self.on_sky, angles = self._projected(geometry, footprint)
        else:
            (ny, nx), stride = geometry.shape, math.ceil(max(geometry.shape) / _SIDE)
            self.index = np.add.outer(nx * np.arange(0, ny, stride), np.arange(0, nx, stride))
            self.on_sky, side = np.ones(self.index.shape, bool), pixel / 60 if pixel else 1
            self.extent, angles = (0, nx * side, 0, ny * side), None
            if located and isinstance(located.geometry, WcsImage):
                angles = np.reshape(
                    located.geometry.angles(self.index.ravel()), (2, *self.index.shape)
                )
        self.graticule = None
        if located and angles is not None:
            self.graticule = Graticule.of(located.geometry, located.form.frame, angles)

    def show(
        self,
        axes: "Axes",
        values: np.ndarray,
        limits: Any,
        *,
        title: str = "",
        colours: str = DIVERGING,
    ) -> Any:
        """Draw one map with NaN in grey, and return what a colour bar needs."""
        import matplotlib

        image = np.where(self.index < 0, np.nan, np.ravel(values)[self.index])
        palette = matplotlib.colormaps[colours].with_extremes(bad=GREY)
        scale = matplotlib.cm.ScalarMappable(matplotlib.colors.Normalize(*limits), palette)
        rgba = scale.to_rgba(np.ma.masked_invalid(image))
        rgba[..., 3] = self.on_sky
        axes.imshow(rgba, extent=self.extent)
        axes.set_title(title)
        if self.extent is None:
            axes.set_axis_off()
        if self.graticule:
            self.graticule.draw(axes)
        return scale

    def _projected(
        self, sphere: Healpix, footprint: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        middle, radius = (None, math.pi) if footprint is None else sphere.cap_around(footprint)
        east = 1 - (2 * np.arange(_SIDE) + 1) / _SIDE
        if middle is not None and radius < math.pi / 2:
            reach = 1.03 * 2 * math.tan(radius / 2)
            self.extent = -reach, reach, -reach, reach
            north, east = np.meshgrid(-reach * east, reach * east, indexing="ij")
            vectors = np.tensordot(axes_at(*angles_of(middle)).T, from_plane(north, east), 1)
            angles, on_sky = np.array(angles_of(vectors)), np.ones(north.shape, bool)
        else:
            turn = np.arcsin(-(east[::2] + east[1::2]) / 2)[:, None]
            latitude = np.arcsin((2 * turn + np.sin(2 * turn)) / np.pi)
            angles = np.array(np.broadcast_arrays(latitude, np.pi * east / np.cos(turn)))
            on_sky = abs(angles[1]) <= np.pi
        index = np.full(on_sky.shape, -1)
        latitude, longitude = angles[:, on_sky]
        places = np.stack([np.pi / 2 - latitude, longitude % (2 * np.pi)], axis=-1)
        index[on_sky] = sphere.places(sphere.base.ang2pix(places))
        return index, on_sky, np.where(on_sky, angles, np.nan)


def balanced_limits(values: np.ndarray) -> tuple[float, float]:
    """Colour limits about the median, which all but the most extreme pixels lie within."""
    low, middle, high = np.nanquantile(values, [0.002, 0.5, 0.998])
    reach = max(high - middle, middle - low) or 1.0
    return middle - reach, middle + reach


def literal(text: object) -> str:
    """Escape a user's text, such as a file name, so that matplotlib does not read it as maths."""
    return str(text).replace("$", r"\$")


def save_numbers(path: PathLike, numbers: Numbers) -> None:
    with atomic_write(path) as partial:
        np.savez_compressed(partial, allow_pickle=False, format_version=NUMBERS_VERSION, **numbers)


def load_numbers(path: PathLike) -> Numbers:
    with np.load(require_file(path)) as stored:
        numbers = dict(stored)
    if numbers.pop("format_version") > NUMBERS_VERSION:
        raise ValueError(f"{path} is from a newer release. Upgrade the package.")
    return numbers
