"""Distributions of one target on 100,000 rows, against NumPy and SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bench.distributions.mixtures import ONE_TARGET
from bench.distributions.numpy_peers import make_numpy_peer
from mdnreg.distributions import Warped

MIN_SPEEDUPS = {"logpdf": 2, "icdf": 5, "mode": 5, "sample": 5, "crps": 5}


@pytest.fixture(scope="module", params=ONE_TARGET)
def case(request, is_quick):
    return request.param, *ONE_TARGET[request.param](10_000 if is_quick else 100_000)


def check_agreement(dist, name, values):
    actual, expected = getattr(dist, name)(*values), make_numpy_peer(dist).run_method(name, *values)
    uses_grid = isinstance(dist, Warped) and name in ("mode", "crps")
    if name == "sample":
        assert_allclose(dist.cdf(actual).std(), dist.cdf(expected).std(), rtol=0.06)
    elif name == "mode":
        # In a few rows the baseline may stop early or converge to a lower local maximum.
        log_density_gains = dist.logpdf(actual) - dist.logpdf(expected)
        tolerance = 5e-3 if uses_grid else 1e-12
        assert log_density_gains.min() > -tolerance
        assert np.mean(log_density_gains < tolerance) > 0.99
    elif name == "icdf":
        assert_allclose(dist.cdf(actual), dist.cdf(expected), atol=1e-9)
    else:
        assert_allclose(actual, expected, atol=1e-9, rtol=1e-2 if uses_grid else 1e-9)


@pytest.mark.parametrize("name", MIN_SPEEDUPS)
def test_speedup_over_numpy(time_interleaved, report_result, is_quick, case, name):
    case_name, dist, y = case
    u = np.random.default_rng(0).random(len(y))
    values = {"logpdf": [y], "crps": [y], "icdf": [u]}.get(name, [])
    check_agreement(dist[:1000], name, [value[:1000] for value in values])
    method, peer = getattr(dist, name), make_numpy_peer(dist)
    rounds = 5 if name in ("logpdf", "sample") else 1 + is_quick
    weights = np.ravel(peer.arrays[0], "K")
    mdnreg_seconds, numpy_seconds, read_seconds = time_interleaved(
        lambda: method(*values), lambda: peer.run_method(name, *values), weights.max, rounds=rounds
    )
    report_result(
        f"{case_name}, {name}: {1e3 * mdnreg_seconds:.1f} ms, NumPy {1e3 * numpy_seconds:.1f}, "
        f"reading the weights {1e3 * read_seconds:.1f}; times faster",
        numpy_seconds / mdnreg_seconds,
        ("at least", MIN_SPEEDUPS[name]),
    )


def test_speedup_with_two_threads(time_interleaved, report_result, case):
    case_name, dist, _ = case
    threaded = dist[:]
    threaded.n_threads = 2
    two_thread_seconds, one_thread_seconds = time_interleaved(threaded.mode, dist.mode, rounds=2)
    report_result(
        f"{case_name}, mode on two threads; times faster than on one",
        one_thread_seconds / two_thread_seconds,
    )
