"""The time of fits on Dask arrays, as the workers and the chunk length vary."""

import time

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster

from mdnreg import MDN, FixedKernelMDN


def simulate_rows(n_rows):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 8))
    mode_offset = rng.choice([-1, 1], n_rows) * np.tanh(X[:, 3])
    return X, np.sin(X[:, 0]) + X[:, 1] * X[:, 2] / 2 + mode_offset + rng.normal(0, 0.2, n_rows)


def time_cluster_fit(n_workers, X, y):
    with (
        LocalCluster(
            n_workers=n_workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster) as client,
    ):
        # The first task on a worker would include the import.
        client.run(MDN)
        arrays = [
            da.concatenate(
                [
                    da.from_delayed(future, part.shape, part.dtype)
                    for part, future in zip(parts, client.scatter(parts), strict=True)
                ]
            )
            for parts in (np.array_split(X, 10), np.array_split(y, 10))
        ]
        start = time.perf_counter()
        MDN(random_state=0, n_threads=1).fit(*arrays)
        return time.perf_counter() - start


def test_two_workers(report_result, is_quick):
    if is_quick:
        pytest.skip("large")
    X, y = simulate_rows(1_000_000)
    one, two = (time_cluster_fit(n_workers, X, y) for n_workers in (1, 2))
    label = f"MDN on a million rows: {two:.1f} s on two workers, {one:.1f} on one; ratio"
    report_result(label, one / two, ("at least", 1.5))


@pytest.mark.parametrize("model_class", [MDN, FixedKernelMDN])
def test_short_chunks(time_interleaved, report_result, model_class):
    X, y = simulate_rows(60_000)

    def make_fit(chunk_rows):
        arrays = da.from_array(X, (chunk_rows, -1)), da.from_array(y, chunk_rows)
        return lambda: model_class(random_state=0, n_threads=1).fit(*arrays)

    short, long = time_interleaved(make_fit(200), make_fit(30_000), rounds=1)
    label = f"{model_class.__name__}.fit, chunks of 200 rows over chunks of 30,000"
    report_result(label, short / long, ("at most", 1.5))
