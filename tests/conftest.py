import os
import tempfile

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
_cache = tempfile.TemporaryDirectory()
os.environ["RESUNET_CMB_CACHE"] = _cache.name
