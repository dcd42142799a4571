"""Data-parallel training: several devices on TensorFlow or JAX, and several hosts on JAX."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from resunet_cmb.common.notices import log
from resunet_cmb.common.workers import available_cores, ordered_map
from resunet_cmb.common.xla import keep_ffts_on_one_thread


@dataclass(frozen=True)
class Devices:
    """Where to train. Without a GPU, the CPU is split into `count` logical devices."""

    count: int = 1  # on each host
    mixed_precision: bool = False
    coordinator: str | None = None  # host:port of process 0
    processes: int = 1
    process_id: int = 0

    def __post_init__(self) -> None:
        if (self.processes > 1) != (self.coordinator is not None):
            raise ValueError("Several hosts need both `coordinator` and `processes` of 2 or more.")
        if not 0 <= self.process_id < self.processes:
            raise ValueError(f"`process_id` must lie between 0 and {self.processes - 1}.")

    @property
    def is_chief(self) -> bool:
        """Only this process scores and writes."""
        return self.process_id == 0

    @property
    def replicas(self) -> int:
        return self.count * self.processes

    def require_divisible(self, batch_size: int) -> None:
        if batch_size % self.replicas:
            raise ValueError(
                f"A batch of {batch_size} does not split over {self.replicas} "
                "devices. Give a `batch_size` that does."
            )

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Build, compile and fit the model inside this, before anything else has used Keras.

        A model built here belongs to the devices: copy its weights to a new one to score and save.
        """
        keep_ffts_on_one_thread()
        if self.processes > 1 and "keras" not in sys.modules:
            os.environ["KERAS_BACKEND"] = "jax"
        import keras

        with ExitStack() as stack:
            if keras.backend.backend() == "jax" and self.replicas > 1:
                stack.enter_context(self._data_parallel().scope())
            elif self.processes > 1:
                raise ValueError("Training on several hosts needs KERAS_BACKEND=jax.")
            elif self.count > 1:
                stack.enter_context(self._mirrored_strategy().scope())
            if self.mixed_precision:
                stack.callback(keras.config.set_dtype_policy, keras.config.dtype_policy())
                keras.config.set_dtype_policy("mixed_bfloat16")
            log.info("Training with %s on %s.", keras.backend.backend(), self._described())
            yield

    def _described(self) -> str:
        import keras

        hosts = f", on each of {self.processes} hosts" if self.processes > 1 else ""
        if not has_gpu():
            return f"the CPU{hosts}: Keras sees no GPU. To use one, install the cuda extra"
        names = keras.distribution.list_devices("gpu")[: self.count]
        return ", ".join(names) + hosts

    def jit_compile(self, on_cpu: bool) -> bool | str:
        """Whether to use XLA, given whether that pays on a CPU. MirroredStrategy cannot."""
        return True if on_cpu and self.count == 1 else "auto"

    def _mirrored_strategy(self) -> Any:
        import tensorflow as tf

        kind = "GPU" if tf.config.list_physical_devices("GPU") else "CPU"
        if kind == "CPU":
            parts = [tf.config.LogicalDeviceConfiguration()] * self.count
            tf.config.set_logical_device_configuration(tf.config.list_physical_devices()[0], parts)
        return tf.distribute.MirroredStrategy(self._first(tf.config.list_logical_devices(kind)))

    def _data_parallel(self) -> Any:
        import jax
        import keras

        jax.config.update("jax_num_cpu_devices", self.count)
        if self.processes > 1:
            keras.distribution.initialize(self.coordinator, self.processes, self.process_id)
        chosen = [d for p in range(self.processes) for d in self._first(jax.local_devices(p))]
        return keras.distribution.DataParallel(devices=chosen, auto_shard_dataset=False)

    def _first(self, devices: list[Any]) -> list[Any]:
        if len(devices) < self.count:
            raise ValueError(f"`devices` is {self.count}, and this machine has {len(devices)}.")
        return devices[: self.count]


def has_gpu() -> bool:
    keep_ffts_on_one_thread()  # since this may be what starts XLA
    import keras

    if keras.backend.backend() == "jax":
        import jax

        return bool(jax.default_backend() != "cpu")
    import tensorflow as tf

    return bool(tf.config.list_physical_devices("GPU"))


def prepared[Job, Result](
    make: Callable[[Job], Result], jobs: Iterable[Job], *, threads: bool = False
) -> Iterator[Result]:
    """Yield `make(job)` in order. The cores that a GPU leaves idle work ahead of it."""
    workers = max(available_cores() - 1, 1) if has_gpu() else 1
    return ordered_map(make, jobs, workers=workers, threads=threads)


def own_share(batch: Any, devices: Devices) -> Any:
    """This process's rows of a batch that every process has drawn alike."""
    import keras

    if devices.processes == 1:
        return batch
    return keras.tree.map_structure(lambda x: x[devices.process_id :: devices.processes], batch)
