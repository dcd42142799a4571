"""What the guided and the paper's network have in common as estimators."""

import hashlib
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from resunet_cmb.common.theory import Spectra
from resunet_cmb.estimators.interface import Estimator

if TYPE_CHECKING:
    import keras


@dataclass(frozen=True, eq=False, kw_only=True)
class NetworkEstimator(Estimator):
    spectra: Spectra
    network: "keras.Model | None" = None  # if Keras is to run it
    reopen: Callable[[], Estimator] | None = None  # from its file

    @property
    @abstractmethod
    def weights(self) -> list[np.ndarray]: ...

    @cached_property
    def digest(self) -> str:
        weights = b"".join(array.tobytes() for array in self.weights)
        return hashlib.sha256(weights + self.spectra.digest.encode()).hexdigest()

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, NetworkEstimator)
            and self.network is other.network
            and self.digest == other.digest
        )

    def __hash__(self) -> int:
        return hash(self.digest)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Another process opens the file once, and so keeps what it has compiled."""
        return (self.reopen, ()) if self.reopen else super().__reduce_ex__(protocol)
