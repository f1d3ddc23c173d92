"""Fitting of the joint density to a dataset, whether it holds arrays, memory maps or Dask arrays.

The model is fitted to a sample, and a dataset that fits in memory is its own sample. For a larger
one, the final optimization then continues on all rows, one block at a time.
"""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mdnreg._data.chunked_dataset import Chunk, ChunkedDataset
from mdnreg._data.column_statistics import count_unique_values
from mdnreg._data.dataset import Batch
from mdnreg._data.extreme_rows import add_extreme_rows
from mdnreg._data.schema import require_multiples
from mdnreg._gmcm import defaults
from mdnreg._gmcm.fitting.copula import scale_tolerance
from mdnreg._gmcm.fitting.defaults import (
    LIKELIHOOD_TOLERANCE,
    MAX_ABS_TRAINING_SCORE,
    MIN_TIE_FRACTION,
)
from mdnreg._gmcm.fitting.duplicate_columns import DuplicateColumns
from mdnreg._gmcm.fitting.em import run_em
from mdnreg._gmcm.fitting.gaussian_mixture import GaussianMixtureCandidate
from mdnreg._gmcm.fitting.joint import ColumnConfig, JointFit, fit_joint
from mdnreg._gmcm.fitting.likelihood import compute_block_terms
from mdnreg._gmcm.fitting.maximization import maximize_posterior
from mdnreg._gmcm.fitting.stochastic_em import has_intervals, sample_normal_scores
from mdnreg._gmcm.fitting.ties import jitter_within_ties
from mdnreg._gmcm.fitting.wide_components import add_wide_components
from mdnreg._gmcm.latent import LatentMixture, tabulate_margins
from mdnreg._gmcm.missing_patterns import MissingPatternBatch, MixtureParameters
from mdnreg._gmcm.model import create_joint_model
from mdnreg._gmcm.prediction import get_block_row_count
from mdnreg._gmcm.transforms import NormalScoreTransform
from mdnreg._margins import Margin
from mdnreg._margins.transform import ColumnTransform
from mdnreg._utils.parallel import Workers
from mdnreg._utils.types import Array, Indices, Mask


def has_observed_values(chunk: Chunk, start: int) -> Mask:
    """Return, for each selected row of `chunk`, whether any of its values is not NaN."""
    return ~np.isnan(chunk.X).all(axis=1)[chunk.mask]


def fit_dataset(
    dataset: ChunkedDataset, configs: Sequence[ColumnConfig], **options: Any
) -> JointFit:
    """Fit the joint density of `dataset`. The other arguments are those of `fit_joint`."""
    fit = _fit_sample_and_refine(dataset, configs, options)
    if not any(config.options.period for config in configs):
        return fit
    latent = add_wide_components(fit.model.latent)
    return replace(fit, model=create_joint_model(fit.model.margins, latent))


def _fit_sample_and_refine(
    dataset: ChunkedDataset, configs: Sequence[ColumnConfig], options: dict[str, Any]
) -> JointFit:
    max_rows = _get_max_sample_rows(dataset)
    sample = dataset.sample_batch(max_rows, options["rng"])
    if len(dataset) <= max_rows:
        return fit_joint(sample.X, sample.sample_weight, configs, **options)
    sample = add_extreme_rows(sample, dataset, max_rows, options["rng"])
    fit = fit_joint(sample.X, sample.sample_weight, configs, **options)
    for j, (margin, config) in enumerate(zip(fit.model.margins, configs, strict=True)):
        if config.options.discrete and isinstance(margin, ColumnTransform):
            values = np.concatenate(dataset.map_chunks(partial(_find_unique_values, j)))
            require_multiples(values, margin.schema.resolution, config.label)
    if fit.mixture_fit.n_effective_parameters is not None:
        return fit
    tol = options["tol"]
    if options["n_components"] is None:
        tol = scale_tolerance(tol, fit.mixture_fit.latent)
    if fit.gaussian_mixture:
        start = fit.mixture_fit.latent
        return _refine_gaussian_mixture(fit.gaussian_mixture, start, dataset, tol, options)
    return _refine_copula(fit, sample, dataset, tol, options)


def _get_max_sample_rows(dataset: ChunkedDataset) -> int:
    if len(dataset) * dataset.n_features <= defaults.MAX_IN_MEMORY_VALUES:
        return len(dataset)
    max_rows = max(defaults.MAX_SAMPLE_VALUES // dataset.n_features, defaults.MIN_SAMPLE_ROWS)
    return min(max_rows, defaults.MAX_SAMPLE_ROWS)


def _find_unique_values(column: int, chunk: Chunk) -> Array:
    """Return the unique observed values of `column` among the selected rows of `chunk`."""
    values = np.unique(chunk.X[chunk.mask, column]).astype(float)
    return values[~np.isnan(values)]


def _refine_gaussian_mixture(
    candidate: GaussianMixtureCandidate,
    start: LatentMixture,
    dataset: ChunkedDataset,
    tol: float,
    options: dict[str, Any],
) -> JointFit:
    """Continue EM from `start`, on all rows of `dataset`."""
    prepare = partial(
        _standardize_batch, candidate.locations, candidate.scales, candidate.resolutions
    )
    points: Any = _ChunkedLikelihood(dataset, prepare, _compute_mixture_terms, options["workers"])
    min_variances = np.full(dataset.n_features, defaults.MIN_STANDARDIZED_VARIANCE)
    mixture_fit = run_em(points, start, min_variances, options["max_iter"], tol, Workers())
    mixture_fit = mixture_fit._replace(latent=mixture_fit.latent.sort_by_weight())
    return JointFit(*candidate.unstandardize_fit(mixture_fit), gaussian_mixture=candidate)


def _refine_copula(
    fit: JointFit, sample: Batch, dataset: ChunkedDataset, tol: float, options: dict[str, Any]
) -> JointFit:
    """Continue to maximize the copula's posterior on all rows, with the margins of `fit` fixed."""
    ties = [_TiedValues.from_column(x, sample.sample_weight) for x in sample.X.T]
    encoder = _NormalScoreEncoder(fit.model.margins, fit.model.latent, ties)
    duplicates = DuplicateColumns.from_scores(encoder.compute_normal_scores(sample))
    columns = duplicates.distinct_indices
    if len(columns) == 1:
        return fit
    start = duplicates.reduce_mixture(fit.mixture_fit.latent)
    prepare, workers = partial(encoder.encode_batch, columns), options["workers"]
    likelihood: Any = _ChunkedLikelihood(dataset, prepare, _compute_copula_terms, workers)
    result = maximize_posterior(likelihood, start, options["max_iter"], tol, options["progress"])
    latent = duplicates.expand_mixture(result.latent).sort_by_weight()
    model = create_joint_model(fit.model.margins, latent)
    return replace(fit, model=model, mixture_fit=result._replace(latent=latent))


class _ChunkedLikelihood:
    """A log-likelihood and its gradient, summed over all the blocks of a dataset.

    It implements what `maximize_posterior` needs of a likelihood, and what `run_em` needs of a
    `MissingPatternBatch`.
    """

    def __init__(
        self,
        dataset: ChunkedDataset,
        prepare: Callable[[Batch], MissingPatternBatch],
        compute_terms: Callable[[MixtureParameters, MissingPatternBatch], tuple[float, Array]],
        workers: Workers,
    ) -> None:
        self.scores, self.weight_sum = dataset, dataset.weight_sum
        self._compute_terms = compute_terms
        n_columns = min(dataset.n_features, defaults.MAX_BLOCK_SIZING_COLUMNS)
        max_rows = defaults.CHUNKED_BLOCK_FACTOR * get_block_row_count(n_columns)
        bytes_per_row = 8 * (dataset.n_features + 1)
        self._blocks = dataset.prepare_blocks(prepare, max_rows, workers, bytes_per_row)

    def __call__(self, mixture: MixtureParameters) -> tuple[float, Array]:
        log_likelihood, gradient = self._blocks.map_reduce(partial(self._compute_terms, mixture))
        return log_likelihood, gradient

    def compute_log_likelihood(
        self, mixture: MixtureParameters, workers: Workers
    ) -> tuple[float, Array]:
        return self(mixture)


def _compute_copula_terms(
    mixture: MixtureParameters, block: MissingPatternBatch
) -> tuple[float, Array]:
    """Return the copula's log-likelihood and its gradient, for a block of normal scores."""
    margin_map = tabulate_margins(mixture, LIKELIHOOD_TOLERANCE, Workers())
    return compute_block_terms(block, mixture, margin_map)


def _compute_mixture_terms(
    mixture: MixtureParameters, block: MissingPatternBatch
) -> tuple[float, Array]:
    """Return the mixture's log-likelihood and its gradient, for a block of standardized values."""
    return block.compute_run_terms(mixture, block.run_offsets, None)


def _hash_batch(batch: Batch) -> int:
    """Return a seed that depends only on the values of `batch`, so that all passes agree."""
    return zlib.crc32(batch.X.tobytes())


def _draw_uniform_noise(batch: Batch) -> Array:
    """Return one uniform draw for each value."""
    return np.random.default_rng(_hash_batch(batch)).random(batch.X.shape)


def _standardize_batch(
    locations: Array, scales: Array, resolutions: Array, batch: Batch
) -> MissingPatternBatch:
    """Dequantize, standardize and clip the values of `batch`."""
    X, limit = batch.X, defaults.MAX_ABS_STANDARDIZED_VALUE
    if resolutions.any():
        X = X + (_draw_uniform_noise(batch) - 0.5) * resolutions
    with np.errstate(over="ignore"):
        standardized = np.clip((X - locations) / scales, -limit, limit)
        return MissingPatternBatch.from_columns(standardized.T, batch.sample_weight)


class _TiedValues(NamedTuple):
    """The sorted values of a column that are frequent, and the fraction of its rows at each."""

    values: Array
    fractions: Array

    @classmethod
    def from_column(cls, x: Array, sample_weight: Array) -> _TiedValues:
        is_observed = ~np.isnan(x)
        values, counts = count_unique_values(x[is_observed], sample_weight[is_observed])
        is_frequent = counts >= max(2.0, MIN_TIE_FRACTION * sample_weight.sum())
        return cls(values[is_frequent], counts[is_frequent] / counts.sum())


@dataclass(frozen=True)
class _NormalScoreEncoder:
    """Computes, one block at a time, the normal scores that `fit_copula` would use.

    `ties` come from the sample, so that every block jitters the same values. Scores within
    intervals are drawn from `latent`, the mixture that was fitted to the sample.
    """

    margins: Sequence[Margin]
    latent: LatentMixture
    ties: list[_TiedValues]

    def compute_normal_scores(self, batch: Batch) -> Array:
        """Return the clipped (d, n) normal scores of `batch`, with ties jittered."""
        transform, is_point = NormalScoreTransform(self.margins), np.ones(batch.X.T.shape, bool)
        if any(map(has_intervals, self.margins)):
            intervals = transform.to_nearest_intervals(batch.X)
            is_point = intervals[0] == intervals[1]
            z = sample_normal_scores(self.latent, intervals, _hash_batch(batch), Workers())
        else:
            z = transform.to_normal_scores(batch.X, np.nan)
        z = np.clip(z, -MAX_ABS_TRAINING_SCORE, MAX_ABS_TRAINING_SCORE)
        if any(len(ties.values) for ties in self.ties):
            noise = _draw_uniform_noise(batch)
            for j, (x, ties) in enumerate(zip(batch.X.T, self.ties, strict=True)):
                is_tied = np.isin(x, ties.values) & is_point[j]
                fractions = ties.fractions[ties.values.searchsorted(x[is_tied])]
                z[j, is_tied] = jitter_within_ties(z[j, is_tied], fractions, noise[is_tied, j])
        return z

    def encode_batch(self, columns: Indices, batch: Batch) -> MissingPatternBatch:
        """Return the normal scores of `columns`, grouped by missing pattern."""
        z = self.compute_normal_scores(batch)[columns]
        return MissingPatternBatch.from_columns(z, batch.sample_weight)
