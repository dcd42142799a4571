"""Pictures in one style, and the numbers behind them.

Each system has a `figures` package with two names:

    FIGURES: dict[int, PaperFigure]
    def study(*, models: list[Path], count: int | None, full: bool, seed: int, ...) -> Any

`study` returns what the figures share and computes lazily. `count` overrides the number of
skies, and `full` asks for the paper's.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from resunet_cmb.common.outputs import PathLike, atomic_write, require_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Numbers = dict[str, Any]
"""Arrays, numbers and strings. After saving and loading, each is a NumPy array."""

NUMBERS_VERSION = 1

# Okabe and Ito's colour-blind-safe palette.
BLUE, VERMILION, GREEN, ORANGE = "#0072B2", "#D55E00", "#009E73", "#E69F00"
PURPLE, SKY, BLACK, GREY = "#CC79A7", "#56B4E9", "#000000", "#777777"
DIVERGING = "RdBu_r"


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
