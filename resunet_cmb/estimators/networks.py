"""What the guided and the paper's network have in common as estimators."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import keras

from resunet_cmb.common.theory import Spectra
from resunet_cmb.estimators.interface import Estimator


@dataclass(frozen=True)
class NetworkEstimator(Estimator):
    network: keras.Model
    spectra: Spectra
    reopen: Callable[[], Estimator] | None = field(default=None, compare=False)  # from its file

    @property
    def digest(self) -> str:
        weights = b"".join(array.tobytes() for array in self.network.get_weights())
        return hashlib.sha256(weights + self.spectra.digest.encode()).hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        """Another rank opens the file once, and so keeps what it has compiled."""
        if self.reopen is None:
            raise ValueError("With `mpi`, give `model` as the path of a file that all ranks see.")
        return self.reopen, ()
