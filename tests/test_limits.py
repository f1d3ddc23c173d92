"""Large calls finish or are refused, under caps that only a hang or a runaway allocation reaches.

bench/test_limits.py measures their time, their memory and the latency of Ctrl-C.
"""

import os
import subprocess
import sys

import numpy as np
import pytest

from mdnreg import FixedKernelMDN
from support.large_calls import make_wide_data

TIMEOUT_SECONDS = 300


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
@pytest.mark.skipif(
    "asan" in os.environ.get("LD_PRELOAD", ""), reason="the sanitizer reserves the address space"
)
def test_large_calls_under_memory_cap():
    # Each thread reserves address space for its stack and its heap.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "support.large_calls"]
    subprocess.run(command, env=environment, timeout=TIMEOUT_SECONDS, check=True)


@pytest.mark.parametrize("has_signal", [True, False])
def test_wide_data_keep_strong_feature_and_select_no_noise(has_signal):
    X, y = make_wide_data(260, 5000)
    X[:, 7] *= has_signal
    model = FixedKernelMDN(random_state=0).fit(X[:60], y[:60])
    noise_scale = 0.3 if has_signal else np.hypot(1, 0.3)
    # Estimating a density from 60 rows costs a few tenths of a nat.
    assert model.score(X[60:], y[60:]) > -np.log(noise_scale * np.sqrt(2 * np.pi * np.e)) - 0.35
