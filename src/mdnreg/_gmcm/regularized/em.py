"""Stochastic EM in which every row is evaluated under parameters fitted to the other folds.

A row therefore cannot attract a component to itself, and each E step yields a cross-validated
log-likelihood (Shinozaki and Ostendorf 2008). The E step draws each row's component, and its values
within intervals. The M step is that of complete data, so that any covariance structure can serve.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mdnreg._core import copula as core
from mdnreg._gmcm.intervals import sample_components, sample_within_intervals, sort_interval_rows
from mdnreg._gmcm.latent import LatentMixture, tabulate_margins
from mdnreg._gmcm.level_evaluator import MIN_RESPONSIBILITY
from mdnreg._gmcm.missing_patterns import MixtureParameters
from mdnreg._gmcm.prediction import MAX_ABS_NORMAL_SCORE
from mdnreg._gmcm.regularized import defaults
from mdnreg._gmcm.regularized.level_selection import compute_dirichlet_evidences
from mdnreg._gmcm.regularized.scale_mixture import GAUSSIAN, ScaleMixture
from mdnreg._gmcm.regularized.structures import CovarianceStructure, select_structure
from mdnreg._gmcm.regularized.table import ScoreTable
from mdnreg._utils.parallel import Workers
from mdnreg._utils.types import Array, Indices


class Statistics(NamedTuple):
    """Each cluster's weight, moments and level counts. Any leading axis is that of the folds."""

    counts: Array
    moments: Array
    level_counts: Array


class Parameters(NamedTuple):
    """The Gaussians, S for each cluster, and the clusters' (L, K) log level probabilities."""

    mixture: MixtureParameters
    log_probabilities: Array


@dataclass(frozen=True)
class Hyperparameters:
    """`concentrations` has the strength of each level column's Dirichlet prior, in rows."""

    structure: CovarianceStructure
    concentrations: Array
    scales: ScaleMixture = GAUSSIAN

    def estimate_clusters(self, statistics: Statistics) -> MixtureParameters:
        weights = statistics.counts + defaults.WEIGHT_PSEUDO_COUNT
        weights /= weights.sum(axis=-1, keepdims=True)
        return MixtureParameters(weights, *self.structure.estimate_gaussians(statistics.moments))

    def estimate_level_probabilities(self, level_counts: Array, table: ScoreTable) -> Array:
        if not table.level_frequencies:
            return level_counts
        sizes = np.diff(table.level_offsets)
        priors = np.concatenate(table.level_frequencies) * self.concentrations.repeat(sizes)
        posteriors = np.maximum(level_counts, 0) + priors
        sums = np.add.reduceat(posteriors, table.level_offsets[:-1], axis=-1)
        return posteriors / sums.repeat(sizes, axis=-1)


@dataclass(frozen=True)
class State:
    """A draw of what the rows of `table` leave unobserved.

    The latent scale is that of the margins of the mixture `scale`, or else that of the table.
    `observations` are the (2, d, n) intervals on it, `points` lie within them, and `log_margins`
    are its log densities. Each row has a cluster and a precision factor. `log_likelihoods` are
    those of the E step that made the draw.
    """

    table: ScoreTable
    hyperparameters: Hyperparameters
    scale: MixtureParameters | None
    observations: Array
    log_margins: Array
    points: Array
    n_clusters: int
    clusters: Indices
    precisions: Array
    log_likelihoods: Array

    @property
    def score(self) -> float:
        """The cross-validated log-likelihood. For points alone, it is that of the copula."""
        return float((self.log_likelihoods - self.log_margins) @ self.table.sample_weight)

    @cached_property
    def fold_statistics(self) -> Statistics:
        table, d = self.table, len(self.points)
        shape, weights = (len(table.folds), self.n_clusters), table.sample_weight
        groups, n_groups = table.fold_indices * self.n_clusters + self.clusters, np.prod(shape)
        moments = np.zeros((n_groups, d + 1, d + 1))
        core.add_group_moments(self.points, weights * self.precisions, groups, moments)
        n_levels, entries = table.level_offsets[-1], table.indicators.tocoo()
        level_counts = np.bincount(
            groups[entries.row] * n_levels + entries.col, weights[entries.row], n_groups * n_levels
        )
        return Statistics(
            np.bincount(groups, weights, n_groups).reshape(shape),
            moments.reshape(*shape, d + 1, d + 1),
            level_counts.reshape(*shape, n_levels),
        )

    @cached_property
    def statistics(self) -> Statistics:
        return Statistics(*(array.sum(axis=0) for array in self.fold_statistics))

    @cached_property
    def gaussians(self) -> MixtureParameters:
        """The clusters' parameters, from all the rows."""
        return self.hyperparameters.estimate_clusters(self.statistics)

    @cached_property
    def parameters(self) -> Parameters:
        """The parameters from all the rows."""
        return self._estimate_parameters(Statistics(*(a[None] for a in self.statistics)))[0]

    @cached_property
    def fold_parameters(self) -> list[Parameters]:
        """For each fold, the parameters from the other folds."""
        pairs = zip(self.statistics, self.fold_statistics, strict=True)
        return self._estimate_parameters(Statistics(*(total - own for total, own in pairs)))

    def _estimate_parameters(self, statistics: Statistics) -> list[Parameters]:
        hyperparameters, expand = self.hyperparameters, self.hyperparameters.scales.expand_clusters
        clusters = zip(*hyperparameters.estimate_clusters(statistics), strict=True)
        levels = hyperparameters.estimate_level_probabilities(statistics.level_counts, self.table)
        return [
            Parameters(expand(MixtureParameters(*arrays)), np.log(probabilities).T)
            for arrays, probabilities in zip(clusters, levels, strict=True)
        ]

    def assign_clusters(self, clusters: Indices) -> State:
        """Return the state with these clusters, numbered consecutively."""
        labels, clusters = np.unique(clusters, return_inverse=True)
        return replace(self, n_clusters=len(labels), clusters=clusters)

    def select_hyperparameters(self) -> State:
        table, counts = self.table, self.statistics.level_counts
        columns = np.split(counts, table.level_offsets[1:], axis=1)[:-1]
        hyperparameters = replace(
            self.hyperparameters,
            structure=select_structure(
                self.hyperparameters.structure, self.fold_statistics.moments
            ),
            concentrations=np.array(
                list(map(_select_concentration, columns, table.level_frequencies, strict=True))
            ),
        )
        return replace(self, hyperparameters=hyperparameters)


def _select_concentration(counts: Array, frequencies: Array) -> float:
    """Return the Dirichlet concentration under which (K, L) `counts` have the highest evidence."""
    clusters, levels = counts.nonzero()
    evidences = compute_dirichlet_evidences(
        counts[clusters, levels], frequencies[levels], counts.sum(axis=1)
    )
    return defaults.LEVEL_CONCENTRATIONS[evidences.argmax()]


def map_to_latent_scale(table: ScoreTable, scale: MixtureParameters | None) -> tuple[Array, Array]:
    """Return the observations on the margins of `scale`, and their marginal log densities."""
    if not table.is_copula:
        return table.intervals, np.zeros(len(table))
    scale = scale or LatentMixture.create_standard_normal(table.intervals.shape[1]).parameters
    margin_map = tabulate_margins(scale, defaults.RESCALING_TOLERANCE, Workers())
    observations, log_margins = table.intervals.copy(), np.zeros(table.intervals.shape[1:])
    margin_map.apply(observations[0], log_margins, 0)
    if table.has_intervals:
        margin_map.apply(observations[1], None, 0)
        np.clip(observations, -MAX_ABS_NORMAL_SCORE, MAX_ABS_NORMAL_SCORE, out=observations)
    else:
        observations[1] = observations[0]
    return observations, np.where(table.is_point, log_margins, 0).sum(axis=0)


def compute_log_terms(
    state: State, index: int, parameters: Parameters, floors: Array | None = None
) -> Array:
    """Return the (K S, m) logs of weight times likelihood for the m rows of fold `index`.

    A term far below `floors`, or else below that of the row's current cluster, may be -inf.
    """
    table, fold, (mixture, log_probabilities) = state.table, state.table.folds[index], parameters
    n_scales, y = len(state.hyperparameters.scales.weights), state.observations[:, :, fold]
    log_terms = (table.fold_indicators[index] @ log_probabilities).T.repeat(n_scales, axis=0)
    if not table.has_intervals:
        responsibilities, log_densities = np.empty(log_terms.shape), np.empty(y.shape[2])
        evaluator = core.MixtureEvaluator(*mixture)
        evaluator.compute_responsibilities(y[0], responsibilities, log_densities)
        return log_terms + np.log(np.maximum(responsibilities, MIN_RESPONSIBILITY)) + log_densities
    rows = core.IntervalTerms(mixture, *sort_interval_rows(y))
    if floors is None:
        is_current = np.arange(len(log_terms))[:, None] // n_scales == state.clusters[fold]
        current_terms = np.where(is_current, log_terms, -np.inf)
        rows.add_terms(current_terms, np.full(y.shape[2], -np.inf))
        floors = current_terms.max(axis=0)
    rows.add_terms(log_terms, floors - defaults.MAX_LOG_TERM_DEFICIT)
    return log_terms


def run_em_step(
    state: State, parameters: list[Parameters], rng: np.random.Generator, workers: Workers
) -> tuple[State, Array]:
    """Return a draw under each fold's `parameters`, and the clusters' (K, n) responsibilities."""
    table, scales, seed = state.table, state.hyperparameters.scales, int(rng.integers(2**63))
    points, log_likelihoods = state.observations[0].copy(), np.empty(len(table))
    components = np.empty(len(table), np.intp)
    responsibilities = np.empty((state.n_clusters, len(table)))

    def update_fold(index: int) -> None:
        fold, fold_rng = table.folds[index], np.random.default_rng([seed, index])
        terms = compute_log_terms(state, index, parameters[index])
        maxima = terms.max(axis=0)
        terms -= maxima
        sums = np.exp(terms, out=terms).sum(axis=0)
        log_likelihoods[fold] = maxima + np.log(sums)
        components[fold] = sample_components(terms, fold_rng)
        responsibilities[:, fold] = terms.reshape(state.n_clusters, -1, len(sums)).sum(1) / sums
        if not table.is_complete:
            points[:, fold] = sample_within_intervals(
                parameters[index].mixture, state.observations[..., fold], components[fold], fold_rng
            )

    workers.run(update_fold, range(len(table.folds)))
    clusters, scale_indices = np.divmod(components, len(scales.weights))
    precisions = 1 / scales.factors[scale_indices]
    drawn = replace(state, points=points, clusters=clusters, precisions=precisions)
    return replace(drawn, log_likelihoods=log_likelihoods), responsibilities


def compute_training_score(previous: State, state: State, workers: Workers) -> float:
    """Return the score of `state`, had the parameters of `previous` come from all the rows."""
    parameters = [previous.parameters] * len(state.table.folds)
    return run_em_step(state, parameters, np.random.default_rng(0), workers)[0].score
