"""The input of training and the interface of a fitted model, shared by both kinds of MDN."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, Protocol, Self

import numpy as np

from mdnreg._core import mdn as core
from mdnreg._data.chunked_dataset import Chunk, ChunkedDataset
from mdnreg._data.column_statistics import wrap_angles
from mdnreg._data.dataset import Batch, Dataset
from mdnreg._data.table.schema import TableSchema
from mdnreg._data.weighting import find_repeated_features
from mdnreg._mdn import defaults
from mdnreg._mdn.background import add_training_background
from mdnreg._mdn.features import Feature, FeatureDescription, describe_features
from mdnreg._mdn.inputs import InputEncoder
from mdnreg._mdn.screening.wide_data import select_features
from mdnreg._mdn.target_fitting import fit_targets
from mdnreg._mdn.target_options import TargetOptions
from mdnreg._mdn.targets import Targets
from mdnreg._mdn.trend import LinearTrend, fit_trend
from mdnreg._utils.limits import get_block_size
from mdnreg._utils.parallel import Workers
from mdnreg._utils.types import Array, Indices, Mask, Progress


@dataclass(frozen=True)
class TrainingData:
    """The validated arguments of `fit`, before any encoding is fitted to them."""

    dataset: ChunkedDataset
    schema: TableSchema
    features: list[FeatureDescription]
    target_options: list[TargetOptions]
    # The code of each row's group, if the user has given groups.
    given_groups: Indices | None
    rng: np.random.Generator
    workers: Workers
    progress: Progress

    def find_groups(self) -> Indices | None:
        """Return the given groups, or else any that repeated feature vectors form."""
        if self.given_groups is None:
            return find_repeated_features(self.dataset)
        return self.given_groups


def get_description_size(dataset: Dataset) -> int:
    """Return the maximum number of rows that the inputs and the targets are described from."""
    return get_block_size(
        dataset.n_features,
        defaults.MAX_DESCRIPTION_VALUES,
        min_rows=defaults.MIN_DESCRIPTION_ROWS,
        max_rows=defaults.MAX_DESCRIPTION_ROWS,
    )


@dataclass(frozen=True)
class TrainingContext:
    """The training data, its fitted encodings, and the generator and threads that training uses."""

    dataset: Dataset
    # The rows that the inputs and the targets were described from.
    sample: Batch
    features: list[Feature]
    inputs: InputEncoder
    # What has been subtracted from the targets of `dataset` and `sample`.
    trend: LinearTrend | None
    targets: Targets
    rng: np.random.Generator
    workers: Workers
    progress: Progress

    @classmethod
    def from_dataset(
        cls,
        dataset: ChunkedDataset,
        *,
        features: Sequence[FeatureDescription],
        target_options: Sequence[TargetOptions],
        rng: np.random.Generator,
        workers: Workers,
        progress: Progress,
    ) -> TrainingContext:
        """Fit the input encoder and the target descriptions to a sample of `dataset`."""
        max_rows = get_description_size(dataset)
        periods = [options.column.period for options in target_options]
        sample = _sample_varying_targets(dataset, periods, max_rows, rng)
        linear_columns = [
            column
            for column, feature in enumerate(features)
            if not (feature.period or feature.has_missing or feature.n_levels)
        ]
        trend_sample = sample.sample_batch(defaults.MAX_REGRESSION_ROWS, np.random.default_rng(0))
        trend, target_options = fit_trend(trend_sample, linear_columns, target_options)
        if trend:
            dataset = dataset.transform_chunks(trend.remove_from_chunk)
            sample = dataset.sample_batch(max_rows, rng)
        is_kept = select_features(sample, features, periods, len(dataset))
        described = describe_features(sample, features, is_kept)
        definitions = [entry for feature in described for entry in feature.define_inputs()]
        inputs = InputEncoder.fit(definitions, sample)
        columns = fit_targets(sample, inputs, target_options, workers, dataset.rows_per_weight)
        targets = add_training_background(columns, sample, dataset.weight_sum)
        training_data = sample if len(dataset) <= max_rows else dataset
        return cls(training_data, sample, described, inputs, trend, targets, rng, workers, progress)

    @cached_property
    def log_jacobians(self) -> Array:
        """For `sample`: log likelihoods in the targets' units, less those on the standard scale."""
        return self.targets.compute_log_jacobians(self.sample.y)

    @property
    def mean_log_jacobian(self) -> float:
        return float(np.average(self.log_jacobians, weights=self.sample.sample_weight))


def _sample_varying_targets(
    dataset: ChunkedDataset,
    periods: Sequence[float | None],
    max_rows: int,
    rng: np.random.Generator,
) -> Batch:
    """Sample `max_rows` rows. For a target that is constant in them, add rows where it differs."""
    sample = dataset.sample_batch(max_rows, rng)
    for column in range(len(periods)):
        values = wrap_angles(sample.y[:, : len(periods)], periods)[:, column]
        if (values == values[0]).all():
            rare_rows = dataset.filter_rows(partial(_mask_other_values, periods, column, values[0]))
            rare_sample = rare_rows.sample_batch(max_rows, rng)
            rare_sample = rare_sample.scale_weights(rare_rows.weight_sum / rare_sample.weight_sum)
            sample = sample.scale_weights(dataset.weight_sum / sample.weight_sum)
            sample = Batch.concatenate([sample, rare_sample])
    return sample


def _mask_other_values(
    periods: Sequence[float | None], column: int, common_value: float, chunk: Chunk, start: int
) -> Mask:
    return wrap_angles(chunk.to_batch().y[:, : len(periods)], periods)[:, column] != common_value


class KernelArrays(NamedTuple):
    """The mixture parameters of n rows, in the targets' original units, with rows on the last axis.

    `weights` has shape (K, n). `means`, `scales` and `model_variances` have shape (c, K, n), or
    (c, K, 1) if `is_shared`, when they are the same for every row. `correlation_factors` has shape
    (c, c, K, n).
    """

    weights: Array
    means: Array
    scales: Array
    model_variances: Array | None = None
    correlation_factors: Array | None = None
    is_shared: bool = False
    # For shared kernels, of their shape: 1 where extrapolation moves a kernel, and otherwise 0.
    is_movable: Array | None = None

    @property
    def per_row_bytes(self) -> int:
        """The size of the arrays that differ from row to row."""
        arrays = [self.weights]
        if not self.is_shared:
            optional = self.means, self.scales, self.model_variances, self.correlation_factors
            arrays += [array for array in optional if array is not None]
        return sum(array.nbytes for array in arrays)


class FittedModel(Protocol):
    """What `Predictor` requires of a fitted model."""

    @property
    def inputs(self) -> InputEncoder: ...

    @property
    def targets(self) -> Targets: ...

    def replace_targets(self, targets: Targets) -> Self:
        """Return the model with `targets`, which may differ only in background and transforms."""

    def make_predictive(self) -> core.Predictive:
        """Create the compiled object that evaluates this model."""

    def allocate_kernels(self, n_rows: int, *, with_model_variances: bool) -> KernelArrays:
        """Allocate the output of `Predictive.write_kernels` for `n_rows` rows."""


@dataclass(frozen=True)
class PredictiveConfig:
    """What every `core.Predictive` reads: the encodings, and the B background kernels."""

    inputs: InputEncoder
    targets: Targets
    # Shape (c, B), on the standard scale.
    background_means: Array
    background_scales: Array


def make_predictive_config(inputs: InputEncoder, targets: Targets) -> PredictiveConfig:
    means, scales = targets.get_background_kernels()
    return PredictiveConfig(inputs, targets, background_means=means, background_scales=scales)
