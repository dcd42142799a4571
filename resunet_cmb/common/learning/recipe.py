"""How a network is trained, as plain data. It loads no Keras."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

CHECKPOINT = "checkpoint.npz"  # in a training run's folder
HISTORY = "history.csv"
QUICK = "quick"  # our recipe for a paper's network

Batch = tuple[Any, ...]
Feed = Callable[[int], Iterable[Batch]]
"""Given the number of steps already taken, returns the endless batches that follow."""


@dataclass(frozen=True)
class Schedule:
    """When to lower the learning rate that the model was compiled with, and when to stop."""

    epochs: int
    steps_per_epoch: int
    plateau_patience: int = 3
    plateau_factor: float = 0.5
    plateau_delta: float = 0.0  # a smaller gain than this is none
    min_learning_rate: float = 0.0
    stop_patience: int = 10
    stop_only_at_floor: bool = False  # count stop_patience only at min_learning_rate
    anneal: bool = False  # also lower the rate along a half cosine over the epochs
    minutes: float | None = None  # stop after the first step that ends later than this

    @classmethod
    def annealed(cls, epochs: int, steps_per_epoch: int) -> "Schedule":
        """One that runs its whole course, whatever the validation loss does."""
        never = sys.maxsize
        return cls(
            epochs, steps_per_epoch, plateau_patience=never, stop_patience=never, anneal=True
        )


@dataclass(frozen=True)
class Recipe:
    architecture: dict[str, Any]  # the arguments that build the network
    batch_size: int
    learning_rate: float
    schedule: Schedule
    optimizer: dict[str, float] = field(default_factory=dict)  # its departures from the defaults
    muon: bool = False  # in place of Adam
    advice: str = ""  # for a user whom a CPU would keep waiting
    has_physics: bool = False  # its transforms need float32, and gain from XLA even on a CPU

    def changed(self, **options: Any) -> "Recipe":
        """Set fields of the recipe, its architecture or its schedule. None changes nothing."""
        given = {name: value for name, value in options.items() if value is not None}
        sizes = {name: given.pop(name, size) for name, size in self.architecture.items()}
        timing = {name: given.pop(name) for name in asdict(self.schedule) if name in given}
        return replace(self, architecture=sizes, schedule=replace(self.schedule, **timing), **given)

    def settings(self) -> dict[str, Any]:
        """What a resumed run must keep. More epochs would change nothing but an annealed run."""
        kept = ("steps_per_epoch", "epochs") if self.schedule.anneal else ("steps_per_epoch",)
        return {
            **self.architecture,
            "batch_size": self.batch_size,
            "learning_rate": self.learning_rate,
            **{name: getattr(self.schedule, name) for name in kept},
        }


class LazyBatches(Sequence[Batch]):
    """Batches that are read or drawn when they are asked for, and so take no memory."""

    def __init__(self, make: Callable[[int], Batch], count: int) -> None:
        self.make, self.steps = make, range(count)

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: Any) -> Any:
        return self.make(self.steps[index])
