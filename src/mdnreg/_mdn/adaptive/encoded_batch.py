"""Training rows in the format of the core, and the loss summed over a dataset."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdnreg._core import mdn as core
from mdnreg._data.dataset import Batch, Dataset
from mdnreg._mdn.adaptive import defaults
from mdnreg._mdn.adaptive.architecture import Architecture, NetworkLayout
from mdnreg._mdn.adaptive.config import EnsembleConfig
from mdnreg._mdn.adaptive.head import Head
from mdnreg._mdn.context import TrainingContext
from mdnreg._mdn.inputs import InputEncoder
from mdnreg._utils.types import Array, Float32Array, Indices


@dataclass(frozen=True)
class EncodedBatch:
    """The (D + 1, n) inputs and the observations of `src/_core/mdn/workspace.pxd`."""

    inputs: NDArray[Any]
    observations: NDArray[Any]
    # The (P, n) coordinates that the embeddings read.
    coordinates: Float32Array
    # The number of rows at the end that repeat the first ones.
    n_repeated_rows: int = 0

    @classmethod
    def from_batch(
        cls, batch: Batch, encoder: InputEncoder, head: Head, dtype: type[np.floating]
    ) -> EncodedBatch:
        inputs, _ = encoder.encode(batch.X, n_extra_rows=1)
        inputs[-1] = 1
        targets, bound = head.targets.standardize(batch.y), defaults.MAX_ABS_ENCODED_TARGET
        rows = targets.values * head.unit_factors
        if targets.offsets is not None:
            rows = np.vstack([rows, *targets.offsets])
        observations = np.empty((len(rows) + 2, len(batch)), dtype)
        observations[:-2] = np.clip(rows, -bound, bound)
        observations[-2] = head.targets.compute_log_background(targets) - head.log_kernel_mass
        observations[-2, head.targets.find_cluster_members(targets.values)] = (
            defaults.CLUSTER_LOG_BACKGROUND
        )
        observations[-1] = batch.sample_weight
        return cls(
            inputs.astype(dtype, copy=False), observations, np.empty((0, len(batch)), np.float32)
        )

    def __len__(self) -> int:
        return self.observations.shape[1]

    @property
    def sample_weight(self) -> NDArray[Any]:
        return self.observations[-1]

    @property
    def n_distinct_rows(self) -> int:
        return len(self) - self.n_repeated_rows

    def select_rows(self, rows: slice | Indices, dtype: type[np.floating]) -> EncodedBatch:
        """Return a copy of some of the distinct rows."""
        inputs, observations, coordinates = (
            values[:, : self.n_distinct_rows][:, rows].astype(array_dtype, "C")
            for values, array_dtype in (
                (self.inputs, dtype),
                (self.observations, dtype),
                (self.coordinates, np.float32),
            )
        )
        return EncodedBatch(inputs, observations, coordinates)

    def transform_inputs(self, matrix: Array | None) -> EncodedBatch:
        """Return the batch with inputs `matrix @ inputs`. None stands for the identity."""
        if matrix is None:
            return self
        return replace(self, inputs=matrix.astype(self.inputs.dtype) @ self.inputs)


def make_batch_encoder(
    context: TrainingContext, config: EnsembleConfig
) -> Callable[[Batch, np.random.Generator], EncodedBatch]:
    """Return a picklable function that shuffles and encodes a sample.

    Its result ends with a copy of its first minibatch.
    """
    head, coordinates = config.networks[0].architecture.head, config.embeddings.coordinates
    return partial(_shuffle_and_encode, context.inputs, coordinates, head, config.batch_size)


def _shuffle_and_encode(
    inputs: InputEncoder,
    coordinates: InputEncoder,
    head: Head,
    batch_size: int,
    sample: Batch,
    rng: np.random.Generator,
) -> EncodedBatch:
    shuffled = sample[np.resize(rng.permutation(len(sample)), len(sample) + batch_size)]
    return replace(
        EncodedBatch.from_batch(shuffled, inputs, head, np.float32),
        coordinates=coordinates.encode(shuffled.X)[0].astype(np.float32),
        n_repeated_rows=batch_size,
    )


def compute_whitening_matrix(batch: EncodedBatch) -> Array:
    """Return the symmetric (ZCA) whitening matrix, which changes each input as little as possible.

    It leaves the last row of `batch.inputs`, the constant, unchanged.
    """
    inputs, ridge = batch.inputs[:-1].astype(float), defaults.WHITENING_RIDGE
    covariance = (inputs * batch.sample_weight) @ inputs.T / batch.sample_weight.sum()
    variances, eigenvectors = np.linalg.eigh(covariance)
    sample_ridge = defaults.WHITENING_SAMPLE_RIDGE * len(inputs) / len(batch)
    factors = 1 / np.sqrt(variances + ridge + sample_ridge)
    factors /= np.sqrt(np.mean(factors**2 * variances) + ridge)
    matrix = np.eye(len(inputs) + 1)
    matrix[:-1, :-1] = (eigenvectors * factors) @ eigenvectors.T
    return matrix


class FullBatchLikelihood:
    """The negative log-likelihood of a whole dataset and its gradient, for BFGS."""

    def __init__(
        self, architecture: Architecture, dataset: Dataset, context: TrainingContext
    ) -> None:
        head = architecture.head
        self.weight_sum = dataset.weight_sum
        # The (c, K) variance that is added to each squared residual.
        self.added_variance = head.min_added_variance
        self._layout = architecture.layout
        self._loss_offset = -dataset.weight_sum * head.log_kernel_mass
        block_rows = defaults.FULL_BATCH_BLOCK_OPERATIONS // architecture.n_weights
        values_per_row = architecture.layer_sizes[0] + len(head.targets) + 3
        self._blocks = dataset.prepare_blocks(
            partial(EncodedBatch.from_batch, encoder=context.inputs, head=head, dtype=np.float64),
            max(defaults.MIN_FULL_BATCH_BLOCK_ROWS, block_rows),
            context.workers,
            bytes_per_row=8 * values_per_row,
        )

    def compute_loss_and_gradient(self, weights: Array) -> tuple[float, Array]:
        evaluate_block = partial(_evaluate_block, self._layout, weights, self.added_variance)
        loss, gradient = self._blocks.map_reduce(evaluate_block)
        return loss + self._loss_offset, gradient


def _evaluate_block(
    layout: NetworkLayout, weights: Array, added_variance: Array, block: EncodedBatch
) -> tuple[float, Array]:
    gradient = np.empty(len(weights))
    loss = core.compute_loss_and_gradient(
        layout, weights, block.inputs, block.observations, added_variance, gradient
    )
    return loss, gradient
