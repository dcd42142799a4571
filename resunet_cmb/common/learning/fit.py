"""The one `model.fit` path: schedule, best model, time estimate and resuming."""

import json
import math
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from resunet_cmb.common.learning.devices import Devices, own_share
from resunet_cmb.common.learning.recipe import CHECKPOINT, HISTORY, Batch, Feed, Schedule
from resunet_cmb.common.notices import log
from resunet_cmb.common.outputs import atomic_write, write_csv

CHECKPOINT_VERSION = 2
_CHECKPOINT_SECONDS = 120.0


def fit(
    model: keras.Model,
    feed: Feed,
    validation: Sequence[Batch],
    schedule: Schedule,
    folder: Path,
    *,
    resume: bool = False,
    settings: dict[str, Any] | None = None,
    callbacks: Iterable[keras.callbacks.Callback] = (),
    devices: Devices | None = None,
    advice: str = "",
) -> list[dict[str, float]]:
    """Train a built, compiled model, leave it at its best weights and return the history.

    Args:
        validation: A sequence of batches, which may read or draw each one when it is asked for.
        folder: Gets history.csv and checkpoint.npz after every epoch, and within a long one.
        resume: Continue from the folder's checkpoint.
        settings: What defines the run. Resuming with other settings is refused.
        devices: Those in whose scope the model was built. Every process draws the same batches.
        advice: Follows the estimate of the running time.
    """
    devices = devices or Devices()
    plateau = keras.callbacks.ReduceLROnPlateau(
        factor=schedule.plateau_factor,
        patience=schedule.plateau_patience,
        min_lr=schedule.min_learning_rate,
        min_delta=schedule.plateau_delta,
    )
    stopping = _EarlyStopping(schedule)
    checkpoint = _Checkpoint(folder, [plateau, stopping], settings or {}, devices.is_chief)
    checkpoint.set_model(model)
    model.optimizer.build(model.trainable_variables)
    if resume:
        checkpoint.restore()
    steps, taken = schedule.steps_per_epoch, checkpoint.steps_into_epoch
    first_step = len(checkpoint.history) * steps + taken
    progress = _Progress(schedule, first_step, checkpoint, advice)
    annealing = [_Annealing(schedule.epochs)] if schedule.anneal else []
    model.stop_training = checkpoint.stopped_early
    while (done := len(checkpoint.history)) < schedule.epochs and not model.stop_training:
        # An epoch that was cut short is finished by a call of its own.
        model.fit(
            (own_share(batch, devices) for batch in feed(done * steps + taken)),
            validation_data=_Batches(validation, devices),
            epochs=done + 1 if taken else schedule.epochs,
            initial_epoch=done,
            steps_per_epoch=steps - taken,
            callbacks=[*callbacks, plateau, *annealing, stopping, checkpoint, progress],
            shuffle=False,
            verbose=0,
        )
        taken = 0
    if not checkpoint.best_weights:
        raise ValueError("Training diverged in its first epoch. Lower the learning rate.")
    model.set_weights(checkpoint.best_weights)
    return checkpoint.history


def spoken_duration(seconds: float) -> str:
    """Return a duration in the largest unit that it has at least two of."""
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} seconds"


class _Batches(keras.utils.PyDataset):
    def __init__(self, batches: Sequence[Batch], devices: Devices) -> None:
        super().__init__()
        self.batches, self.devices = batches, devices

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> Batch:
        return own_share(self.batches[index], self.devices)


class _EarlyStopping(keras.callbacks.EarlyStopping):
    def __init__(self, schedule: Schedule) -> None:
        super().__init__(patience=schedule.stop_patience)
        self.schedule = schedule

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        rate = float(self.model.optimizer.learning_rate.numpy())
        if self.schedule.stop_only_at_floor and rate > 1.001 * self.schedule.min_learning_rate:
            self.wait = -1
        super().on_epoch_end(epoch, logs)


class _Annealing(keras.callbacks.Callback):
    """Multiplies the rate instead of setting it, so that cuts at a plateau stay."""

    def __init__(self, epochs: int) -> None:
        super().__init__()
        self.epochs = epochs

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        now, after = (
            math.cos(math.pi / 2 * done / self.epochs) ** 2 for done in (epoch, epoch + 1)
        )
        optimizer = self.model.optimizer
        optimizer.learning_rate = float(optimizer.learning_rate.numpy()) * after / now


class _Checkpoint(keras.callbacks.Callback):
    """Keeps the best model and all that resuming needs, in one file so that they always agree."""

    def __init__(
        self, folder: Path, patient: list[Any], settings: dict[str, Any], writes: bool
    ) -> None:
        super().__init__()
        self.folder, self.patient, self.writes = folder, patient, writes
        self.settings = json.loads(json.dumps(settings))
        self.history: list[dict[str, float]] = []
        self.best_weights: list[np.ndarray] = []
        self.counters: list[list[Any]] = []
        self.stopped_early = False
        self.steps_into_epoch = 0
        self.is_paused = False
        self.saved = time.monotonic()

    def restore(self) -> None:
        path = self.folder / CHECKPOINT
        if not path.exists():
            log.info("%s holds no finished epoch, so training starts afresh.", self.folder)
            return
        with np.load(path) as stored:
            state = json.loads(str(stored["state"]))
            if state["format_version"] > CHECKPOINT_VERSION:
                raise ValueError(f"{path} is from a newer release. Upgrade the package.")
            if state["format_version"] < CHECKPOINT_VERSION:
                raise ValueError(
                    f"{path} is from release 0.1.0, which did not record all of a run's settings. "
                    "Finish the run with that release, or start it anew."
                )
            began = state["settings"]
            changed = [
                f"{name} was {began.get(name)}, and is now {value}"
                for name, value in self.settings.items()
                if began.get(name) != value
            ]
            if changed:
                raise ValueError(
                    f"The run in {self.folder} had other settings: {'; '.join(changed)}. "
                    "Resume it with the options that started it."
                )
            for index, variable in enumerate(self._variables()):
                variable.assign(stored[f"variable_{index}"])
            self.best_weights = [stored[f"best_{index}"] for index in range(state["best_count"])]
        self.history, self.counters = state["history"], state["counters"]
        self.stopped_early = state["stopped_early"]
        self.steps_into_epoch = state.get("steps_into_epoch", 0)
        log.info("Resuming after epoch %d and %d steps.", len(self.history), self.steps_into_epoch)

    def on_train_begin(self, logs: Any = None) -> None:
        # Keras's callbacks have just reset their counters.
        for callback, (wait, best) in zip(self.patient, self.counters, strict=False):
            callback.wait, callback.best = wait, best

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.steps_into_epoch += 1
        if time.monotonic() - self.saved > _CHECKPOINT_SECONDS and self._goes_on(batch):
            self._save()

    def pause(self, batch: int) -> None:
        """Keep this state for resuming, so that the validation that follows leaves no mark."""
        if self._goes_on(batch):
            self._save()
            self.is_paused = True

    def _goes_on(self, batch: int) -> bool:
        return bool(batch + 1 < self.params["steps"])

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        losses = [row["val_loss"] for row in self.history if math.isfinite(row["val_loss"])]
        if logs["val_loss"] < min(losses, default=math.inf):
            self.best_weights = self.model.get_weights()
        if not math.isfinite(logs["loss"]):
            log.warning("The loss is no longer finite. Training stops at the best model so far.")
            self.model.stop_training = True
        self.history.append({"epoch": epoch + 1} | {k: float(v) for k, v in logs.items()})
        self.counters = [[callback.wait, callback.best] for callback in self.patient]
        self.stopped_early, self.steps_into_epoch = self.patient[-1].stopped_epoch > 0, 0
        if not self.is_paused:
            self._save()
        if self.writes:
            write_csv(self.folder / HISTORY, self.history)

    def _save(self) -> None:
        self.saved = time.monotonic()
        if not self.writes:
            return
        state = {
            "format_version": CHECKPOINT_VERSION,
            "settings": self.settings,
            "history": self.history,
            "counters": self.counters,
            "best_count": len(self.best_weights),
            "stopped_early": self.stopped_early,
            "steps_into_epoch": self.steps_into_epoch,
        }
        arrays = {f"variable_{i}": v.numpy() for i, v in enumerate(self._variables())}
        arrays |= {f"best_{i}": weight for i, weight in enumerate(self.best_weights)}
        with atomic_write(self.folder / CHECKPOINT) as partial:
            np.savez(partial, state=json.dumps(state, default=float), **arrays)

    def _variables(self) -> list[Any]:
        return [*self.model.variables, *self.model.optimizer.variables]


class _Progress(keras.callbacks.Callback):
    """Prints a time estimate after the first steps and a line an epoch. Keeps the time limit."""

    TIMED_STEPS = 4
    QUIET_SECONDS = 60.0

    def __init__(
        self, schedule: Schedule, first_step: int, checkpoint: _Checkpoint, advice: str
    ) -> None:
        super().__init__()
        self.schedule, self.checkpoint, self.advice = schedule, checkpoint, advice
        self.steps_left = schedule.epochs * schedule.steps_per_epoch - first_step
        self.steps = 0
        self.started = self.compiled = self.spoke = time.monotonic()

    def on_train_begin(self, logs: Any = None) -> None:
        if not self.steps:
            self._say("Compiling the training step.")

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        loss = float(logs["loss"])
        now = time.monotonic()
        self.steps += 1
        minutes = self.schedule.minutes
        if self.steps <= 2:  # TensorFlow may trace the second step again
            self.compiled = self.spoke = now
        elif self.steps == 2 + self.TIMED_STEPS:
            step = (now - self.compiled) / self.TIMED_STEPS
            total = min(step * self.steps_left, 60 * (minutes or math.inf))
            self._say(
                f"A step takes {step:.2f} s and an epoch "
                f"{spoken_duration(step * self.schedule.steps_per_epoch)}. Training will take "
                f"about {spoken_duration(total)}, or less if it stops early. {self.advice}".strip()
            )
        elif now - self.spoke > self.QUIET_SECONDS:
            self._say(f"  step {batch + 1}/{self.params['steps']}  loss {loss:.4f}")
        if minutes is not None and now - self.started > 60 * minutes:
            self.checkpoint.pause(batch)
            self.model.stop_training = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._say(
            f"epoch {epoch + 1}/{self.schedule.epochs}  loss {logs['loss']:.4f}  "
            f"validation {logs['val_loss']:.4f}  rate {logs['learning_rate']:.2g}  "
            f"{spoken_duration(time.monotonic() - self.started)}"
        )

    def _say(self, text: str) -> None:
        log.info(text)
        self.spoke = time.monotonic()
