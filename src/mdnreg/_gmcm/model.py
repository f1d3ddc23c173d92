"""A fitted joint density: one margin for each column, coupled by a latent Gaussian mixture."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mdnreg._core import copula as core
from mdnreg._gmcm.anomalies import AnomalyScorer
from mdnreg._gmcm.entry_conditionals import for_each_entry_block, impute_block
from mdnreg._gmcm.intervals import (
    IntervalEvaluator,
    sample_components,
    sample_interval_points,
    sample_missing_points,
    to_latent_intervals,
)
from mdnreg._gmcm.latent import LatentMixture
from mdnreg._gmcm.level_evaluator import LevelEvaluator
from mdnreg._gmcm.level_kernels import LevelKernels
from mdnreg._gmcm.mixture_margin import MixtureMargin
from mdnreg._gmcm.prediction import BatchPredictor, Evaluator, for_each_block
from mdnreg._gmcm.repeated_values import IsolatedValues
from mdnreg._gmcm.transforms import AffineWarp, LatentTransform, LatentWarp, NormalScoreTransform
from mdnreg._gmcm.uniforms import CLOSED_UNIT_INTERVAL, uniforms_to_score_block
from mdnreg._margins import Margin, RankMargin
from mdnreg._margins.transform import ColumnTransform
from mdnreg._utils.caching import PickleFieldsMixin
from mdnreg._utils.types import Array
from mdnreg.distributions import Mixture, Warped
from mdnreg.distributions._circular_warped import create_warped
from mdnreg.distributions._transform import SmoothTransform, Transform


@dataclass(frozen=True)
class JointModel(BatchPredictor, PickleFieldsMixin, ABC):
    """Predictions for (n, d) rows on the scale of the data, in which NaN is marginalized.

    A subclass implements `get_latent_transform`, and the conversions of `BatchPredictor` from rows
    to normal scores and to latent points.
    """

    margins: Sequence[Margin]
    latent: LatentMixture

    @property
    def mixture(self) -> LatentMixture:
        return self.latent

    @cached_property
    def evaluator(self) -> Evaluator:
        return self.create_evaluator(self.latent)

    @cached_property
    def has_density(self) -> bool:
        """Whether there is a density on the scale of the data, which a rank margin rules out."""
        return not any(isinstance(margin, RankMargin) for margin in self.margins)

    @abstractmethod
    def get_latent_transform(self, column: int) -> Transform:
        """Return the map from the values of `column` to its latent variable."""

    @cached_property
    def isolated_values(self) -> IsolatedValues:
        return IsolatedValues.from_model(self)

    @cached_property
    def anomaly_scorer(self) -> AnomalyScorer:
        return AnomalyScorer(self)

    def fill_log_density(self, rows: Array, out: Array) -> None:
        offsets = np.zeros((1, len(rows)))
        self.evaluator.compute_log_density(self.to_observations(rows, offsets), None, out)
        out -= offsets[0]

    def compute_copula_log_density(self, X: Array, n_threads: int | None) -> Array:
        """Return the log density of the copula, which does not need marginal densities."""
        out = np.empty(len(X))

        def fill_block(part: slice) -> None:
            self.latent.fill_log_density(self.to_normal_scores(X[part]).T, out[part])

        for_each_block(fill_block, X, n_threads)
        return out

    def to_uniforms(self, X: Array, n_threads: int | None) -> Array:
        """Apply each column's marginal distribution function."""
        out = np.empty(X.shape)

        def fill_block(part: slice) -> None:
            z, bounds = self.to_normal_scores(X[part]), CLOSED_UNIT_INTERVAL
            core.to_uniforms(z, low=bounds.low, high=bounds.high, u=out[part].T)

        for_each_block(fill_block, X, n_threads)
        return out

    def from_uniforms(self, u: Array, n_threads: int | None) -> Array:
        """Apply each column's marginal quantile function."""
        out = np.empty(u.shape)

        def fill_block(part: slice) -> None:
            self.from_normal_scores(uniforms_to_score_block(u[part]), out[part])

        for_each_block(fill_block, u, n_threads)
        return out

    def compute_conditional(self, X: Array, target: int, n_threads: int | None) -> Warped:
        """Return the distribution of column `target`, given each row's other observed values."""
        if target in self.latent.level_columns:
            return self._compute_level_conditional(X, target, n_threads)
        weights, means, scales = np.empty((3, len(self.latent.weights), len(X)))

        def fill_block(part: slice) -> None:
            y = self.to_observations(X[part])
            self.evaluator.compute_conditional(
                y, target, weights=weights[:, part], means=means[:, part], scales=scales[:, part]
            )

        for_each_block(fill_block, X, n_threads)
        mixture = Mixture._from_validated(weights.T, means.T, scales.T, n_threads=n_threads)
        return create_warped(mixture, self.get_latent_transform(target))

    def _compute_level_conditional(self, X: Array, target: int, n_threads: int | None) -> Warped:
        """Return a mixture with one kernel for each level, too far apart to overlap."""
        kernels, transform = self._level_transforms[target]
        weights = self.compute_level_probabilities(X, target, n_threads)
        means, scales = kernels.means.T, np.ones((1, weights.shape[1]))
        mixture = Mixture._from_validated(weights, means, scales, n_threads=n_threads)
        return create_warped(mixture, transform)

    @cached_property
    def _level_transforms(self) -> dict[int, tuple[LevelKernels, Transform]]:
        """Each level column's kernels and transform, with which its quadrature is cached."""
        transforms = {}
        for j, column in self.latent.level_columns.items():
            kernels = LevelKernels.from_frequencies(column.frequencies)
            transforms[j] = kernels, _create_latent_transform(self.margins[j], kernels, 0)
        return transforms

    def compute_level_probabilities(self, X: Array, column: int, n_threads: int | None) -> Array:
        """Return the (n, L) probabilities of a categorical or level column, given the others."""
        if column not in self.latent.level_columns:
            ones = self.compute_conditional(X, column, n_threads).ccdf(0.5)
            return np.column_stack([1 - ones, ones])
        others = np.where(np.arange(X.shape[1]) == column, np.nan, X)
        responsibilities = self.compute_responsibilities(others, n_threads)
        return responsibilities @ self.latent.level_probabilities[column]

    def sample_latent_points(self, y: Array, rng: np.random.Generator) -> Array:
        """Return (d, n) points whose intervals and NaN are drawn, given the observations `y`."""
        responsibilities = np.empty((len(self.latent.weights), y.shape[-1]))
        self.evaluator.compute_responsibilities(y, responsibilities, None)
        components = sample_components(responsibilities, rng)
        mixture, points = self.latent.parameters, y
        if y.ndim == 3:
            points = sample_interval_points(mixture, y, components, rng)
        if not (is_missing := np.isnan(points)).any():
            return points
        completed = sample_missing_points(mixture, points, components, rng)
        completed = self.latent.apply_level_probabilities(completed, components)
        return np.where(is_missing, completed, points)

    def complete_rows(self, X: Array, rng: np.random.Generator, n_threads: int | None) -> Array:
        """Return a copy of `X` whose NaN are drawn jointly, given the other values of each row."""
        out, seed = np.empty(X.shape), int(rng.integers(2**63))

        def fill_block(part: slice) -> None:
            y, block_rng = self.to_observations(X[part]), np.random.default_rng([seed, part.start])
            self.from_latent_points(self.sample_latent_points(y, block_rng), out[part])
            np.copyto(out[part], X[part], where=~np.isnan(X[part]))

        for_each_block(fill_block, X, n_threads)
        return out

    def impute_missing(
        self, X: Array, n_threads: int | None, categorical_columns: Sequence[int] = ()
    ) -> Array:
        """Return a copy of `X` with each NaN replaced by its conditional median.

        The `categorical_columns` have no order, and get their most probable level.
        """
        out = np.empty(X.shape)

        def fill_block(part: slice) -> None:
            out[part] = X[part]
            impute_block(self, out[part], categorical_columns)

        for_each_entry_block(fill_block, self.latent, len(X), n_threads)
        return out


class CopulaModel(JointModel):
    """The general model: values map to normal scores, and normal scores to latent points."""

    @cached_property
    def _transform(self) -> NormalScoreTransform:
        return NormalScoreTransform(self.margins)

    @cached_property
    def _latent_transforms(self) -> list[Transform]:
        return [
            _create_latent_transform(margin, self.latent, j)
            for j, margin in enumerate(self.margins)
        ]

    def get_latent_transform(self, column: int) -> Transform:
        return self._latent_transforms[column]

    def to_normal_scores(self, rows: Array) -> Array:
        return self._transform.to_normal_scores(rows)

    def from_normal_scores(self, z: Array, rows: Array) -> None:
        self._transform.from_normal_scores(z, rows)

    def to_latent_points(self, rows: Array, offsets: Array | None = None) -> Array:
        block = self._transform.to_clipped_normal_scores(rows, offsets)
        self.latent.score_to_latent_map.apply(block, offsets, 0)
        return block


class ConstrainedCopulaModel(CopulaModel):
    """A model in which some column has bounds, point masses or discrete values.

    Its observations are (2, d, n) blocks with the low and high ends of latent intervals.
    """

    def create_evaluator(self, mixture: LatentMixture) -> Evaluator:
        if mixture.level_probabilities:
            return LevelEvaluator(mixture, IntervalEvaluator)
        return IntervalEvaluator(mixture)

    def to_observations(self, rows: Array, offsets: Array | None = None) -> Array:
        if offsets is None:
            return to_latent_intervals(self.latent, self._transform.to_nearest_intervals(rows))
        scores = self._transform.to_intervals(rows)
        return to_latent_intervals(self.latent, scores[:2], scores[2], offsets)

    def to_upper_limits(self, rows: Array) -> Array:
        block = self._transform.to_upper_ends(rows)
        self.latent.score_to_latent_map.apply(block, None, 0)
        return block


@dataclass(frozen=True)
class GaussianMixtureModel(JointModel):
    """A Gaussian mixture in the data: each column is an affine function of its latent variable.

    The margins are those of the mixture itself, so densities need no quantile function.
    """

    margins: Sequence[MixtureMargin]

    @cached_property
    def _scales(self) -> Array:
        first_scales = np.array([margin.scales[0] for margin in self.margins])
        return first_scales / self.latent.covariances[0].diagonal() ** 0.5

    @cached_property
    def _locations(self) -> Array:
        first_means = np.array([margin.means[0] for margin in self.margins])
        return first_means - self._scales * self.latent.means[0]

    def get_latent_transform(self, column: int) -> Transform:
        return SmoothTransform(AffineWarp(self._locations[column], self._scales[column]))

    def to_normal_scores(self, rows: Array) -> Array:
        block = self.to_latent_points(rows)
        self.latent.latent_to_score_map.apply(block, None, 0)
        return block

    def from_normal_scores(self, z: Array, rows: Array) -> None:
        self.latent.score_to_latent_map.apply(z, None, 0)
        self.from_latent_points(z, rows)

    def to_latent_points(self, rows: Array, offsets: Array | None = None) -> Array:
        block = np.empty(rows.shape[::-1])
        core.standardize(rows.T, self._locations, self._scales, block, offsets)
        return block

    def from_latent_points(self, y: Array, rows: Array) -> None:
        core.unstandardize(y, self._locations, self._scales, rows.T)


def _create_latent_transform(margin: Margin, latent: LatentMixture, column: int) -> Transform:
    if isinstance(margin, ColumnTransform):
        return LatentTransform(margin, latent, column)
    return SmoothTransform(LatentWarp(margin, latent, column))


def create_joint_model(margins: Sequence[Margin], latent: LatentMixture) -> JointModel:
    """Return a `GaussianMixtureModel` if `margins` are those of `latent`, else a `CopulaModel`."""
    mixture_margins = [
        margin
        for margin in margins
        if isinstance(margin, MixtureMargin) and np.array_equal(margin.weights, latent.weights)
    ]
    if len(mixture_margins) == len(margins):
        return GaussianMixtureModel(mixture_margins, latent)
    if any(isinstance(margin, ColumnTransform) for margin in margins):
        return ConstrainedCopulaModel(margins, latent)
    return CopulaModel(margins, latent)
