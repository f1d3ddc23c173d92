"""All three models on two worker processes of this machine."""

import os

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal

from mdnreg import GMCM
from mdnreg._data.dataset import Batch
from mdnreg.datasets import make_inverse_sine
from tests.data.dask.cases import MODELS, make_two_clusters

N_ROWS, CHUNK_ROWS = 60_000, 15_000
CASES = {
    name: (make_model, make_inverse_sine(N_ROWS + 5000, rng=0))
    for name, make_model in MODELS.items()
}
CASES["GMCM"] = lambda: GMCM(2, random_state=0), (np.exp(make_two_clusters(N_ROWS + 5000, 0) / 2),)
# In nats per row. The fixed model's search is in single precision, so the order of sums matters.
# The GMCM's margins are fitted to only 4,000 rows here.
TOLERANCES = {"MDN": 1e-6, "FixedKernelMDN": 2e-3, "GMCM": 0.025}


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            # Without a dashboard the scheduler still serves HTTP, by default on a fixed port.
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def make_logging_array(X, log_path, fatal_read=None):
    """Return `X` as a Dask array that logs the process ID on each read of its third chunk.

    Read number `fatal_read` terminates the worker process.
    """

    def read_chunk(chunk, block_id=None):
        if block_id[0] == 2:
            with log_path.open("a") as file:
                print(os.getpid(), file=file)
            if len(log_path.read_text().split()) == fatal_read:
                os._exit(1)
        return chunk

    return da.from_array(X, CHUNK_ROWS).map_blocks(read_chunk, meta=X[:0])


def compute_log_densities(model, *data):
    return model.score_samples(*data) if isinstance(model, GMCM) else model.log_density(*data)


@pytest.mark.parametrize("name", CASES)
def test_cluster_fit_matches_in_memory_fit_and_recovers_from_worker_loss(
    name, client, tmp_path, monkeypatch
):
    make_model, data = CASES[name]
    (X, *y), test_data = [array[:N_ROWS] for array in data], [array[N_ROWS:] for array in data]
    expected = make_model().fit(X, *y)
    gathered, concatenate = [], Batch.concatenate
    monkeypatch.setattr(
        Batch, "concatenate", lambda parts: gathered.append(concatenate(parts)) or gathered[-1]
    )

    client.wait_for_workers(2)
    model = make_model().fit(make_logging_array(X, tmp_path / "normal.log"), *y)
    assert model.score(*test_data) == pytest.approx(
        expected.score(*test_data), abs=TOLERANCES[name]
    )
    assert 0 < max(map(len, gathered)) <= N_ROWS / 5
    lazy = compute_log_densities(model, *(da.from_array(array, 2000) for array in test_data))
    assert_allclose(lazy.compute(), compute_log_densities(model, *test_data), rtol=1e-5, atol=1e-5)

    # The fatal read occurs after validation and sampling, and before the last training passes.
    n_reads = len((tmp_path / "normal.log").read_text().split())
    fatal_read = n_reads - 3
    assert fatal_read > 5
    recovered_model = make_model().fit(
        make_logging_array(X, tmp_path / "failure.log", fatal_read), *y
    )
    reader_pids = (tmp_path / "failure.log").read_text().split()
    assert len(reader_pids) > n_reads
    assert reader_pids[fatal_read - 1] not in reader_pids[fatal_read:]
    assert_array_equal(
        compute_log_densities(recovered_model, *test_data), compute_log_densities(model, *test_data)
    )


def test_method_wrapped_by_scikit_learn_is_picklable(client):
    X = make_two_clusters(300, 0)
    model = GMCM(1).fit(X)
    assert np.allclose(model.transform(da.from_array(X, 100)).compute(), model.transform(X))
