"""Any input as a list of single maps: its columns, planes, extensions or list items.

Files and Python objects differ only in how their layers are found. Choosing among the layers is
then the same for both.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np

from resunet_cmb.common.geometry import Geometry, Healpix, WcsImage, lattice_of, nside_of
from resunet_cmb.common.notices import listing, log, note
from resunet_cmb.common.skymap import Form
from resunet_cmb.common.units import stated_unit

_NARROWEST_IMAGE = 8  # an array with fewer rows is a stack of HEALPix maps
_WIDEST_IMAGE, _MOST_ELONGATED = 4096, 16


class Kind(Enum):
    """What a layer's name says that it holds."""

    UNKNOWN = auto()
    MAP = auto()
    MASK = auto()
    INVERSE_VARIANCE = auto()
    VARIANCE = auto()
    NOISE_MATRIX = auto()  # an entry such as QQ, of a covariance or of its inverse
    HITS = auto()
    DEVIATION = auto()


_KIND_WORDS = {
    Kind.MASK: r"MASK|^GAL\d+$",
    Kind.INVERSE_VARIANCE: r"INV(ERSE)?_?(VAR(IANCE)?|COV)|IVAR|WEIGHTS?|WGT",
    Kind.VARIANCE: r"(CO)?VAR(IANCE)?|COV",
    Kind.HITS: r"N_?OBS|N?_?HITS?",
    Kind.DEVIATION: r"S?ERR(OR)?|RMS|SIGMA|STD",
    Kind.NOISE_MATRIX: r"^(?=[ITQU]{2}$)",
}
_DECORATION = r"_?(STOKES|POL[A-Z]*|MAP|MEAN|ML|CMB)?"
_STOKES_WORDS = {
    "I": rf"(STOKES_?)?(II?|TT?|TEMP|TEMPERATURE|INT|INTENSITY|SIGNAL){_DECORATION}",
    "Q": rf"(STOKES_?)?QQ?{_DECORATION}",
    "U": rf"(STOKES_?)?UU?{_DECORATION}",
    "P": r"PP?|POL[A-Z]*",  # both Q and U
}


def meaning(name: str) -> tuple[Kind, str]:
    """Return what a name such as Q_STOKES, PMASK or II_COV holds, and for which of I, Q, U, P."""
    rest, kind = re.sub(r"[\W_]+", "_", name.strip().upper()), Kind.UNKNOWN
    for candidate, pattern in _KIND_WORDS.items():
        if re.search(pattern, rest):
            rest, kind = re.sub(pattern, "", rest).strip("_"), candidate
            break
    stokes = next((s for s, words in _STOKES_WORDS.items() if re.fullmatch(words, rest)), "")
    return (Kind.MAP if kind is Kind.UNKNOWN and stokes else kind), stokes


@dataclass(frozen=True, eq=False)
class Layer:
    geometry: Geometry
    read: Callable[[], np.ndarray]  # gives [size], in RING order, with U's sign as it is held
    unit: str = ""
    form: Form = field(default_factory=Form)
    name: str = ""
    extension: str = ""  # if the file has several
    kind: Kind = Kind.UNKNOWN
    stokes: str = ""
    cards: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Source:
    """The layers of one input. `title` is how messages call it."""

    title: str
    layers: list[Layer]
    leading: tuple[int, ...] = ()  # how an array's layers were stacked
    unread: tuple[str, ...] = ()  # extensions and columns that hold no maps

    def label(self, layer: Layer) -> str:
        name = layer.name or f"plane {self.layers.index(layer)}"
        return f"{layer.extension}:{name}" if layer.extension not in ("", name) else name

    @property
    def contents(self) -> str:
        return listing([self.label(layer) for layer in self.layers])

    def of_kind(self, kind: Kind) -> list[Layer]:
        return [layer for layer in self.layers if layer.kind is kind]

    def named(self, column: str | int) -> Layer:
        """The layer with this label, name or Stokes letter, or this number from 0."""
        text = str(column).strip().upper()
        if text.isdigit() and int(text) < len(self.layers):
            return self.layers[int(text)]
        found = (
            [layer for layer in self.layers if self.label(layer).upper() == text]
            or [layer for layer in self.layers if layer.name.upper() == text]
            or [
                layer
                for layer in self.of_kind(Kind.MAP)
                if (Kind.MAP, layer.stokes) == meaning(text)
            ]
        )
        if not found and not any(layer.name for layer in self.layers):
            letters = {2: "QU", 3: "IQU"}.get(len(self.layers), "")
            pairs = zip(self.layers, letters, strict=False)
            found = [layer for layer, letter in pairs if (Kind.MAP, letter) == meaning(text)]
        if not found:
            raise ValueError(f"{self.title} has no column {column}. It has {self.contents}.")
        if len(found) > 1:
            self.tell(found[:1])
        return found[0]

    def tell(self, chosen: Sequence[Layer], purpose: str = "") -> None:
        """Say what was chosen on the user's behalf, and what that leaves out."""
        if len(self.layers) == 1 and not self.unread:
            return
        taken = f"{self.title}: took {', '.join(map(self.label, dict.fromkeys(chosen)))}{purpose}"
        left_out = [self.label(layer) for layer in self.layers if layer not in chosen]
        if left_out or self.unread:
            note(f"{taken}, and left out {listing([*left_out, *self.unread])}.")
        else:
            log.info("%s.", taken)


def object_source(maps: Any, title: str, *, nest: bool, coarsest_stack: int) -> Source:
    """Split an array, enmap, Quantity or masked array, or a list of them, into layers.

    A 2-D array may be an image or a stack of HEALPix maps. If its shape fits both, it is taken
    for a stack only from an Nside of `coarsest_stack`.
    """
    if isinstance(maps, list | tuple) and any(_is_decorated_map(item) for item in maps):
        parts = [object_source(m, title, nest=nest, coarsest_stack=coarsest_stack) for m in maps]
        if len({(part.leading, part.layers[0].geometry.shape) for part in parts}) > 1:
            raise ValueError(f"The maps in {title} must have one shape.")
        layers = [layer for part in parts for layer in part.layers]
        return Source(title, layers, (len(parts), *parts[0].leading))
    try:
        held = maps if isinstance(maps, np.ndarray) else np.asarray(maps)
    except ValueError:
        raise ValueError(f"The maps in {title} must have one shape.") from None
    if held.dtype.kind not in "fiub" or not held.size:
        raise ValueError(f"{title} must hold real numbers, not {held.size} of {held.dtype}.")
    bare = np.ma.getdata(held)
    wcs = getattr(held, "wcs", None) if held.ndim > 1 else None
    geometry: Geometry
    if wcs is not None:
        geometry = WcsImage((held.shape[-2], held.shape[-1]), wcs)
    else:
        geometry = lattice_of(held.shape[-_map_axes(held.shape, coarsest_stack) :])
    leading = held.shape[: held.ndim - len(geometry.shape)]
    values = np.asarray(bare)
    hidden = getattr(held, "mask", None)
    if hidden is not None and np.any(hidden):
        values = np.where(np.asarray(hidden), np.nan, values)
    form = Form(nested=nest and isinstance(geometry, Healpix))
    unit = stated_unit(getattr(held, "unit", getattr(bare, "unit", None)))
    rows = values.reshape(-1, geometry.size)
    layers = [Layer(geometry, partial(in_ring, row, geometry, form), unit, form) for row in rows]
    return Source(title, name_matrix(layers, leading), leading)


def in_ring(values: np.ndarray, geometry: Any, form: Form) -> np.ndarray:
    return geometry.from_nested(values) if form.nested else values


def name_matrix(layers: list[Layer], leading: tuple[int, ...]) -> list[Layer]:
    """Planes [3, 3, y, x] are each pixel's noise matrix, as ACT writes it."""
    if leading != (3, 3):
        return layers
    names = [row + column for row in "IQU" for column in "IQU"]
    return [
        replace(layer, name=name, kind=Kind.NOISE_MATRIX, stokes=meaning(name)[1])
        for layer, name in zip(layers, names, strict=True)
    ]


def _is_decorated_map(item: Any) -> bool:
    """Whether stacking it with NumPy would lose its coordinates, unit or mask."""
    if isinstance(item, list | tuple):
        return bool(item) and _is_decorated_map(item[0])
    return isinstance(item, np.ndarray) and type(item) is not np.ndarray and item.ndim > 0


def _map_axes(shape: tuple[int, ...], coarsest_stack: int) -> int:
    if len(shape) < 2 or shape[-2] < _NARROWEST_IMAGE:
        return 1 if len(shape) < 2 or nside_of(shape[-1]) or shape[-2] <= 3 else 2
    too_wide = shape[-1] > min(_MOST_ELONGATED * shape[-2], _WIDEST_IMAGE)
    return 1 if too_wide and nside_of(shape[-1]) >= coarsest_stack else 2
