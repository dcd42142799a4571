import os
import tempfile

import resunet_cmb  # noqa: F401  (before Keras, so that the tests run its threads in parallel)

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
_cache = tempfile.TemporaryDirectory()
os.environ["RESUNET_CMB_CACHE"] = _cache.name
