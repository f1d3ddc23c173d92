"""Models, data and assertions that the Dask tests share."""

import dask.array as da
import numpy as np
import pytest

from mdnreg import MDN, FixedKernelMDN

SMALL_GRID = {"n_kernels": 16, "n_centers": 8, "basis_width": 1.0, "kernel_smoothness": 1.0}
MODELS = {
    "MDN": lambda: MDN(3, 15, n_networks=2, max_iter=400, tol=1e9, random_state=0),
    "FixedKernelMDN": lambda: FixedKernelMDN(**SMALL_GRID, random_state=0),
}


def make_two_clusters(n_rows, seed):
    """Sample three columns from a Gaussian mixture with two components."""
    rng = np.random.default_rng(seed)
    first, second = (
        rng.multivariate_normal(mean, np.where(np.eye(3), 1, correlation), n_rows)
        for mean, correlation in (([0, 0, 0], 0.7), ([3, -2, 1], -0.3))
    )
    return np.where(rng.random((n_rows, 1)) < 0.6, first, second)


def make_unknown_length_array(values, chunks=5000):
    array = da.from_array(values, chunks=chunks)
    return array[da.ones(len(values), dtype=bool, chunks=array.chunks[0:1])]


def fail_on_compute(*arguments, **options):
    raise AssertionError("A lazy operation triggered a computation.")


def copy_with(values, index, value):
    values = values.astype(type(value) if isinstance(value, complex) else float)
    values[index] = value
    return values


def assert_same_error(call, arguments):
    """Assert that `call` raises the same error for Dask arrays as for NumPy `arguments`."""
    with pytest.raises((TypeError, ValueError)) as expected:
        call(*arguments)
    with pytest.raises(expected.type) as actual:
        call(*(array if array is None else da.from_array(array, 7000) for array in arguments))
    assert str(actual.value) == str(expected.value)
