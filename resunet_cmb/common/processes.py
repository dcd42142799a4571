"""A pool of processes that notices when one is killed.

The workers of `ProcessPoolExecutor` share one pipe, so it waits for ever for the rest of a result
whose sender has died. Here each has its own, which then closes.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

_SPAWN = multiprocessing.get_context("spawn")  # forking hangs once OpenMP or TensorFlow has started


class ProcessPool(ThreadPoolExecutor):
    """Each thread hands its jobs to a process of its own."""

    def __init__(self, workers: int) -> None:
        super().__init__(workers)
        self._own, self._processes = threading.local(), list[BaseProcess]()

    def submit(self, work: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        return super().submit(self._relay, (work, arguments, options))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait, cancel_futures=cancel_futures)
        for process in self._processes:
            process.kill()
            process.join()

    def _relay(self, job: Any) -> Any:
        try:
            if not hasattr(self._own, "pipe"):
                self._own.pipe, theirs = _SPAWN.Pipe()
                with theirs:
                    process = _SPAWN.Process(target=_serve, args=(theirs,), daemon=True)
                    process.start()
                self._processes.append(process)
            self._own.pipe.send(job)
            result, error = self._own.pipe.recv()
        except (EOFError, OSError):
            raise ChildProcessError(
                "A worker process was killed, perhaps for lack of memory. Use fewer workers."
            ) from None
        if error:
            raise error
        return result


def _serve(pipe: Connection) -> None:
    """Leave Ctrl-C to the parent, and end with it even if it is killed."""

    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
    answer: tuple[Any, Exception | None]
    while True:
        try:
            work, arguments, options = pipe.recv()
        except EOFError:
            return
        try:
            answer = work(*arguments, **options), None
        except Exception as error:
            answer = None, error
        pipe.send(answer)
