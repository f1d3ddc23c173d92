"""The time, the working memory and the latency of Ctrl-C of calls at large sizes."""

import _thread
import threading
import time
import tracemalloc
from functools import partial

import dask.array as da
import numpy as np
import pytest

from mdnreg import GMCM, MDN, DiffusionKDE, FixedKernelMDN, metrics, special
from support import large_calls
from support.entry_points import TEST, TRAIN
from support.large_calls import get_kde, get_many_target_model, make_many_targets, make_wide_fit

MEGABYTE = 2**20


def make_many_target_call(function):
    return partial(function, get_many_target_model(30), *make_many_targets(10_000, 30))


def predict_distribution(model, X, _):
    return model.predict_distribution(X)


def make_conditional_call(feature_scale):
    distribution = GMCM(2, random_state=0).fit(TRAIN).conditional(feature_scale * TEST, -1)
    return partial(distribution.pdf, np.linspace(-2, 2, 4000), outer=True)


def make_dask_fit():
    values = da.random.default_rng(0).normal(size=2**25, chunks=2**20)
    return partial(DiffusionKDE().fit, values)


LONG_CALLS = large_calls.CAPPED_CALLS | {
    "FixedKernelMDN on 200 x 8,000": lambda: make_wide_fit(FixedKernelMDN, 200, 8000),
    "MDN on 50 x 100,000": lambda: make_wide_fit(MDN, 50, 100_000),
    "log_score of 30 targets": lambda: make_many_target_call(metrics.log_score),
    "distributions of 30 targets": lambda: make_many_target_call(predict_distribution),
    "KDE logpdf of 10,000,000 values": lambda: partial(get_kde().logpdf, np.zeros(10**7)),
    "gamma of 1,500 weights": lambda: partial(special.effective_parameters, np.eye(1500) + 1, 1),
}
# Each has its limit in MB: 1.25 times the size of the result, or a fraction of that of the input.
MEMORY_CALLS = {
    "KDE sample of 80 MB": (lambda: partial(get_kde().sample, 10 * 2**20), 100),
    "conditional pdf table of 61 MB": (lambda: make_conditional_call(0.1), 76),
    "extrapolated pdf table of 61 MB": (lambda: make_conditional_call(5), 76),
    "log_score of 30 targets": (LONG_CALLS["log_score of 30 targets"], 32),
    "distributions of 30 targets": (LONG_CALLS["distributions of 30 targets"], 200),
    "KDE fit to a Dask array of 256 MB": (make_dask_fit, 256),
}


@pytest.mark.parametrize("name", LONG_CALLS)
@pytest.mark.usefixtures("ctrl_c")
def test_interrupt_latency(name, report_result):
    call, latencies = LONG_CALLS[name](), []

    def call_until_interrupted(timer):
        timer.start()
        while True:
            call()

    for delay in 0.1, 0.5:
        start = time.perf_counter()
        with pytest.raises(KeyboardInterrupt):
            call_until_interrupted(threading.Timer(delay, _thread.interrupt_main))
        latencies.append(time.perf_counter() - start - delay)
    report_result(f"{name}: maximum latency after Ctrl-C, s", max(latencies), ("at most", 1))


@pytest.mark.parametrize("name", MEMORY_CALLS)
def test_peak_memory(name, report_result):
    make_call, limit = MEMORY_CALLS[name]
    call = make_call()
    tracemalloc.start()
    try:
        call()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    report_result(f"{name}: peak memory, MB", peak / MEGABYTE, ("at most", limit))


@pytest.mark.parametrize(("n_targets", "resolution", "limit"), [(30, None, 2), (5, 0.1, 30)])
def test_log_score_time(n_targets, resolution, limit, time_interleaved, report_result):
    model = MDN(n_networks=2, target_transform=None, random_state=0, n_threads=1)
    model.fit(*make_many_targets(300, n_targets))
    X, y = make_many_targets(10_000, n_targets)
    score = partial(metrics.log_score, model, X, y, resolution=resolution)
    seconds, baseline = time_interleaved(score, partial(model.log_density, X, y), rounds=3)
    label = f"log_score over log_density, {n_targets} targets, resolution {resolution}"
    report_result(label, seconds / baseline, ("at most", limit))


def test_kde_crps_time(time_interleaved, report_result):
    kde, values = get_kde(), np.random.default_rng(0).normal(size=10**6)
    seconds, baseline = time_interleaved(
        partial(kde.crps, values), partial(kde.cdf, values), rounds=3
    )
    report_result("DiffusionKDE.crps over cdf", seconds / baseline, ("at most", 15))


@pytest.mark.parametrize("method", ["mode", "hdr", "entropy"])
def test_narrow_kernel_scaling(method, time_interleaved, report_result):
    arguments = (0.9,) if method == "hdr" else ()
    calls = [
        partial(getattr(large_calls.make_narrow_mixture(n_kernels), method), *arguments)
        for n_kernels in (30_000, 3000)
    ]
    seconds, baseline = time_interleaved(*calls, rounds=2)
    report_result(f"{method}: time for ten times the kernels", seconds / baseline, ("at most", 20))
