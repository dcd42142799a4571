"""What a dataset says about itself."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

FORMAT_VERSION = 1
SPLITS = ("train", "validation", "test")
DTYPE = np.dtype("<f4")

Example = dict[str, np.ndarray]
Reader = Callable[[Sequence[int]], Example]
"""Returns each field of the examples with these numbers, along a leading axis."""


@dataclass(frozen=True)
class Header:
    """The schema. Every field is float32, and the examples are split 80:10:10 in their order."""

    sky: str  # "flat", "full", or "own" for arrays that we did not write
    count: int
    shapes: dict[str, tuple[int, ...]]  # of one example's fields
    units: dict[str, str] = field(default_factory=dict)
    seed: int | None = None
    tapered: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # experiment, spectra and so on

    @property
    def example_bytes(self) -> int:
        return sum(map(math.prod, self.shapes.values())) * DTYPE.itemsize

    def split(self, name: str) -> range:
        held_out = max(self.count // 10, self.count >= len(SPLITS))
        edges = (0, self.count - 2 * held_out, self.count - held_out, self.count)
        return range(*edges[SPLITS.index(name) :][:2])

    def to_json(self) -> str:
        splits = {name: [self.split(name).start, self.split(name).stop] for name in SPLITS}
        content = {"format_version": FORMAT_VERSION, **asdict(self), "splits": splits}
        return json.dumps(content, default=lambda array: array.tolist())

    @classmethod
    def from_json(cls, text: str | bytes, source: object) -> "Header":
        try:
            content = json.loads(text)
            version = content.pop("format_version")
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ValueError(f"{source} has no readable header. Write it again.") from None
        if version > FORMAT_VERSION:
            raise ValueError(
                f"{source} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade the package."
            )
        del content["splits"]
        shapes = {name: tuple(shape) for name, shape in content["shapes"].items()}
        return cls(**content | {"shapes": shapes})
