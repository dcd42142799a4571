"""Keeping XLA's FFTs on one thread, before Keras runs one of our networks.

On a CPU, each FFT waits for helpers from the thread pool in which it runs. Several at once can fill
that pool, and then never end. XLA reads its flags only once, and only from the environment.
"""

import os

_FLAG = "--xla_cpu_multi_thread_eigen"


def keep_ffts_on_one_thread() -> None:
    flags = os.environ.get("XLA_FLAGS", "")
    if _FLAG not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} {_FLAG}=false".strip()
