"""What `GMCM.summary` reports about the training data."""

from functools import partial
from typing import NamedTuple

import numpy as np

from mdnreg._data.chunked_dataset import Chunk, ChunkedDataset
from mdnreg._gmcm.model import JointModel
from mdnreg._utils.types import Array


class TrainingStatistics(NamedTuple):
    """`log_likelihood` is weighted, so it sums as many terms as the effective sample size."""

    n_rows: int
    missing_fractions: Array
    log_likelihood: float


def compute_training_statistics(
    model: JointModel, dataset: ChunkedDataset, n_rows: int, n_threads: int | None
) -> TrainingStatistics:
    """`n_rows` counts the duplicates that `dataset` has merged."""
    terms = dataset.map_chunks(partial(_sum_chunk_terms, model, n_threads))
    log_likelihood, *missing_weights = np.sum(terms, axis=0).tolist()
    fractions = np.minimum(np.array(missing_weights) / dataset.weight_sum, 1)
    return TrainingStatistics(n_rows, fractions, log_likelihood)


def _sum_chunk_terms(model: JointModel, n_threads: int | None, chunk: Chunk) -> Array:
    batch = chunk.to_batch()
    compute = model.compute_log_density if model.has_density else model.compute_copula_log_density
    log_likelihood = batch.sample_weight @ compute(batch.X, n_threads)
    return np.r_[log_likelihood, batch.sample_weight @ np.isnan(batch.X)]
