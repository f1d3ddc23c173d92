"""`ChunkedDataset` against a `Batch` of the same rows."""

from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mdnreg._data import chunked_dataset
from mdnreg._data.chunked_dataset import Chunk, ChunkedDataset
from mdnreg._data.dataset import Batch
from mdnreg._utils.parallel import Workers

N_ROWS = 3000
X = np.arange(N_ROWS, dtype=np.int16)[:, None]
Y = np.random.default_rng(0).normal(size=(N_ROWS, 1)).astype(np.float32)
WEIGHTS = np.random.default_rng(1).integers(4, size=N_ROWS) * ((X[:, 0] > 9) & (X[:, 0] < 2900))
FULL_BATCH = Batch(X.astype(float), Y.astype(float), WEIGHTS.astype(float))[WEIGHTS > 0]
# These include an empty chunk, and first and last chunks that have only zero-weight rows.
CHUNK_BOUNDS = [[0, N_ROWS], [0, 5, 5, 700, 701, 2950, N_ROWS], list(range(0, N_ROWS + 1, 50))]


def make_dataset(bounds):
    parts = [slice(start, stop) for start, stop in pairwise(bounds)]
    chunks = [Chunk.from_arrays(X[part], Y[part], WEIGHTS[part]) for part in parts]
    return ChunkedDataset(chunks, n_features=1, n_targets=1)


def assert_batches_equal(actual, expected):
    for name in ("X", "y", "sample_weight"):
        assert_array_equal(getattr(actual, name), getattr(expected, name), strict=True)


def split_into_batches(dataset):
    parts = dataset.split(0.2, np.random.default_rng(3))
    return [part.sample_batch(N_ROWS, None) for part in parts]


@pytest.mark.parametrize("bounds", CHUNK_BOUNDS)
@pytest.mark.parametrize("max_rows", [7, 2000, N_ROWS])
def test_sample_matches_in_memory_sample(bounds, max_rows):
    dataset = make_dataset(bounds)
    assert (len(dataset), dataset.weight_sum) == (len(FULL_BATCH), FULL_BATCH.weight_sum)
    expected = FULL_BATCH.sample_batch(max_rows, np.random.default_rng(2))
    assert_batches_equal(dataset.sample_batch(max_rows, np.random.default_rng(2)), expected)


@pytest.mark.parametrize("bounds", CHUNK_BOUNDS)
@pytest.mark.parametrize("mask_period", [101, N_ROWS])
def test_split_matches_in_memory_split(bounds, mask_period, monkeypatch):
    monkeypatch.setattr("mdnreg._data.dataset.VALIDATION_MASK_PERIOD", mask_period)
    training, validation = split_into_batches(make_dataset(bounds))
    _, expected_validation = split_into_batches(FULL_BATCH)
    assert_batches_equal(validation, expected_validation)
    combined = Batch.concatenate([training, validation])
    assert_batches_equal(combined[combined.X[:, 0].argsort()], FULL_BATCH)
    assert len(validation) / len(FULL_BATCH) == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize("fraction", [1e-9, 1 - 1e-9])
def test_split_returns_non_empty_datasets(fraction):
    assert all(map(len, make_dataset(CHUNK_BOUNDS[1]).split(fraction, np.random.default_rng(0))))


@pytest.mark.parametrize("bounds", CHUNK_BOUNDS)
def test_map_reduce_covers_all_rows_and_respects_cache_size(bounds, monkeypatch):
    monkeypatch.setattr(chunked_dataset, "CACHE_BYTES", 8 * 1000)
    prepared_lengths = []

    def record_length(batch):
        prepared_lengths.append(len(batch))
        return batch

    blocks = make_dataset(bounds).prepare_blocks(record_length, 64, Workers(), bytes_per_row=8)
    assert 1000 - 64 < sum(prepared_lengths) <= 1000
    (moment,) = blocks.map_reduce(lambda batch: (batch.sample_weight @ (batch.X * batch.y),))
    assert_allclose(moment, FULL_BATCH.sample_weight @ (FULL_BATCH.X * FULL_BATCH.y))
    assert sum(prepared_lengths) == len(FULL_BATCH)
    assert max(prepared_lengths) <= 64
