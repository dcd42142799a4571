"""Keeping XLA's FFTs on one thread.

On a CPU, each FFT waits for helpers from the thread pool in which it runs. Calls from several
threads can fill that pool with waiting FFTs, and then never end. XLA reads its flags only once.
"""

import os
import sys

_FLAG = "--xla_cpu_multi_thread_eigen"
_flags = os.environ.get("XLA_FLAGS", "")
_in_time = _FLAG not in _flags and not {"tensorflow", "jax"} & sys.modules.keys()
CALLS_MAY_OVERLAP = _in_time or f"{_FLAG}=false" in _flags

if _FLAG not in _flags:
    os.environ["XLA_FLAGS"] = f"{_flags} {_FLAG}=false".strip()
