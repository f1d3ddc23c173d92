"""Calls at sizes that need blocking, a better than quadratic algorithm, or an immediate refusal.

Each factory prepares its data, and returns the call. Running this module makes the calls of
`CAPPED_CALLS` and `REFUSED_CALLS` under a cap on the address space.
"""

import re
import resource
from functools import cache, partial
from pathlib import Path

import dask.array as da
import numpy as np
import pytest

from mdnreg import GMCM, MDN, DiffusionKDE, FixedKernelMDN, idr, metrics
from mdnreg.distributions import Mixture

# The address space that the calls may add to that of the imported libraries.
MEMORY_CAP_BYTES = 2**30


def make_wide_data(n_rows, n_features):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, n_features))
    return X, X[:, 7] + rng.normal(0, 0.3, n_rows)


def make_wide_fit(estimator_class, n_rows, n_features):
    return partial(estimator_class(random_state=0).fit, *make_wide_data(n_rows, n_features))


def make_many_targets(n_rows, n_targets):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 2))
    return X, X[:, :1] + rng.normal(size=(n_rows, 1)) + rng.normal(size=(n_rows, n_targets))


@cache
def get_many_target_model(n_targets):
    model = MDN(n_networks=1, n_kernels=6, n_hidden=4, covariance="full", random_state=0)
    return model.fit(*make_many_targets(100, n_targets))


def make_narrow_mixture(n_kernels=30_000, period=None):
    rng = np.random.default_rng(0)
    means = rng.uniform(0, 360, n_kernels)
    return Mixture(rng.dirichlet(np.full(n_kernels, 5)), means, 600 / n_kernels, period=period)


@cache
def get_kde():
    return DiffusionKDE().fit(np.random.default_rng(0).normal(size=1000))


def make_huge_dask_array():
    return da.zeros(10**11, chunks=10**8)


CAPPED_CALLS = {
    "FixedKernelMDN on 50 x 20,000": lambda: make_wide_fit(FixedKernelMDN, 50, 20_000),
    "MDN on 50 x 20,000": lambda: make_wide_fit(MDN, 50, 20_000),
    "mode of 30,000 kernels": lambda: make_narrow_mixture().mode,
    "hdr of 30,000 kernels": lambda: partial(make_narrow_mixture().hdr, 0.9),
    "entropy of 30,000 kernels": lambda: make_narrow_mixture().entropy,
    "crps of 30,000 kernels": lambda: partial(make_narrow_mixture().crps, np.arange(100.0)),
    "KDE crps of 1,000,000 values": lambda: partial(get_kde().crps, np.linspace(-3, 3, 10**6)),
}
# Each has the pattern of its message.
REFUSED_CALLS = {
    "RLIMIT_AS leaves .* fewer draws": lambda: get_kde().sample(MEMORY_CAP_BYTES // 4),
    "at most 100 columns": lambda: idr(make_wide_data(100, 300)[0], higher_is_stronger=True),
    "at most 500 columns": lambda: GMCM().fit(make_wide_data(100, 501)[0]),
    "n_components": lambda: GMCM(500).fit(make_wide_data(100, 8)[0]),
    "Scoring 100,000,000,000 rows": lambda: metrics.crps(get_kde(), make_huge_dask_array()),
    "Collecting a Dask array": lambda: get_kde().cdf(make_huge_dask_array()),
}


def run_capped_calls():
    used_kilobytes = re.search(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    cap = 1024 * int(used_kilobytes) + MEMORY_CAP_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for make_call in CAPPED_CALLS.values():
        make_call()()
    for pattern, call in REFUSED_CALLS.items():
        with pytest.raises(ValueError, match=pattern):
            call()


if __name__ == "__main__":
    run_capped_calls()
