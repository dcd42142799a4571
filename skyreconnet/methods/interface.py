"""What every way of filling a map gives."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

Seeds = Sequence[np.random.SeedSequence]


class Method(ABC):
    """Its results are the values of the pixels `filled`, in the map's unit."""

    filled: np.ndarray  # [fields, size]
    name = "exact"
    dipole_is_removed = False

    @abstractmethod
    def mean(self) -> np.ndarray: ...

    @abstractmethod
    def samples(self, seeds: Seeds) -> Iterator[np.ndarray]: ...

    def errors(self, seeds: Seeds) -> Iterator[np.ndarray]:
        """Draws of the truth less the mean."""
        mean = self.mean()
        return (sample - mean for sample in self.samples(seeds))
