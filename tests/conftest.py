import os
import tempfile

from resunet_cmb.common.xla import keep_ffts_on_one_thread

# The tests already run on every core, and idle BLAS threads spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# The same on every CPU. test_commands.py trains the paper's ResUNet with it on.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
_cache = tempfile.TemporaryDirectory()
os.environ["RESUNET_CMB_CACHE"] = _cache.name
keep_ffts_on_one_thread()  # some tests start Keras before the package can
