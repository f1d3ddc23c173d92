"""Timings of every method on 1 to a million rows, compared with NumPy or with a lower bound.

The bound is the longer of the times to read the parameters and to evaluate one exp per kernel.
"""

import time
from functools import partial

import numpy as np
import pytest

from bench.distributions.mixtures import ONE_TARGET, SEVERAL_TARGETS
from bench.distributions.numpy_peers import make_numpy_peer
from mdnreg.distributions import Warped

FACTORIES = ONE_TARGET | SEVERAL_TARGETS
COMMON_METHODS = "pdf logpdf sample mean variance mode modes indexing outer"
UNIVARIATE_METHODS = f"{COMMON_METHODS} cdf ccdf logcdf icdf median interval hdr entropy crps"
JOINT_METHODS = f"{COMMON_METHODS} covariance"
# Methods that the peers lack, or in some families define otherwise.
METHODS_WITHOUT_PEER = {"modes", "indexing", "outer", "ccdf", "hdr", "entropy", "covariance"}
OUTER_POINTS = 10


def make_arguments(name, y):
    if name in ("icdf", "interval", "hdr"):
        return [np.random.default_rng(0).uniform(0.01, 0.99, len(y))]
    takes_y = name in ("pdf", "logpdf", "cdf", "ccdf", "logcdf", "crps", "responsibilities")
    return [y] if takes_y else []


def make_call(dist, name, y):
    if name == "indexing":
        return partial(dist.__getitem__, np.arange(len(dist))[::-1])
    if name == "outer":
        return partial(dist.logpdf, np.resize(y, (OUTER_POINTS, *y.shape[1:])), outer=True)
    return partial(getattr(dist, name), *make_arguments(name, y))


def time_call(call, time_budget):
    """Return the minimum time of as many calls as fit in `time_budget` seconds, at least one."""
    times = []
    while not times or sum(times) + times[-1] < time_budget:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_lower_bound(dist, time_budget):
    base = dist._base if isinstance(dist, Warped) else dist
    arrays = [np.ravel(array, "K") for array in (base._weights, base._means, base._scales)]
    exponents = np.full(4096, -0.5)
    seconds_per_exp = time_call(lambda: np.exp(exponents, out=np.empty(4096)), 1e-3) / 4096
    return max(
        time_call(lambda: [a.max() for a in arrays], time_budget),
        seconds_per_exp * base.weights.size,
    )


def has_peer(dist, name):
    if name in METHODS_WITHOUT_PEER:
        return False
    if isinstance(getattr(dist, "period", None), tuple):
        return name not in ("mode", "responsibilities")
    return not (getattr(dist, "period", None) and name in ("median", "interval"))


@pytest.mark.parametrize("case_name", FACTORIES)
def test_time_every_method(report_result, is_quick, case_name):
    single_row = FACTORIES[case_name](1)[0]
    size = (single_row._base if isinstance(single_row, Warped) else single_row).means.size
    max_rows, time_budget = (10_000, 0.005) if is_quick else (10**6 if size < 30 else 10**5, 0.04)
    dist, y = FACTORIES[case_name](max_rows)
    lower_bound_per_row = measure_lower_bound(dist, time_budget) / max_rows
    names = (UNIVARIATE_METHODS if case_name in ONE_TARGET else JOINT_METHODS).split()
    names += [] if isinstance(dist, Warped) else ["responsibilities"]
    report_result(
        f"{case_name}: microseconds per call, and speedup over NumPy or [ratio to the bound]"
    )
    for name in names:
        # Expensive methods are timed on fewer rows. The first call may import a module.
        _, one_row_seconds, batch_seconds = (
            time_call(make_call(dist[:n], name, y[:n]), 0.003) for n in (1, 1, 33)
        )
        seconds_per_row = max(batch_seconds - one_row_seconds, batch_seconds / 10) / 32
        affordable_rows = next(
            (n for n in (10**6, 10**5, 10**4, 1000) if n * seconds_per_row < 6 * time_budget), 32
        )
        cells = []
        for n in sorted({1, min(1000, affordable_rows), min(max_rows, affordable_rows)}):
            mdnreg_seconds = time_call(make_call(dist[:n], name, y[:n]), time_budget / 2)
            if has_peer(dist, name):
                # Above 4,000 rows, the peer's time is extrapolated linearly.
                m = min(n, 4000)
                peer = partial(
                    make_numpy_peer(dist[:m]).run_method, name, *make_arguments(name, y[:m])
                )
                ratio = f"{time_call(peer, time_budget / 2) * n / m / mdnreg_seconds:.1f}"
            else:
                passes = OUTER_POINTS if name == "outer" else 1
                ratio = f"[{mdnreg_seconds / passes / (lower_bound_per_row * n):.1f}]"
            cells.append(f"n = {n:<9,} {1e6 * mdnreg_seconds:9.0f} {ratio:>9}")
        report_result(f"  {name:17}{' |'.join(cells)}")
