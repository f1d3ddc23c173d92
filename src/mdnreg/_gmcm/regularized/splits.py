"""Proposals to split every cluster in two, and the gain that each split achieves."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from mdnreg._gmcm.regularized import defaults
from mdnreg._gmcm.regularized.em import State, compute_log_terms
from mdnreg._utils.parallel import Workers
from mdnreg._utils.types import Array, Indices

# Gives each row a score, whose sign within its cluster decides the half that it joins.
type SplitRule = Callable[[Residuals, np.random.Generator], Array]


class Residuals:
    """The rows of a state relative to their clusters, as (n, d) arrays."""

    def __init__(self, state: State) -> None:
        self.state, self.clusters = state, state.clusters
        _, means, covariances = state.gaussians
        weights = state.table.sample_weight * state.precisions
        counts = np.bincount(self.clusters, weights)
        rows = np.arange(len(weights))
        self._averages = sparse.csr_array((weights / counts[self.clusters], (self.clusters, rows)))
        residuals = state.points.T - means[self.clusters]
        self.standardized = residuals / np.sqrt(covariances.diagonal(0, 1, 2))[self.clusters]
        self.whitened = np.empty(residuals.shape)
        for k, whitener in enumerate(np.linalg.inv(np.linalg.cholesky(covariances))):
            members = self._averages.indices[
                self._averages.indptr[k] : self._averages.indptr[k + 1]
            ]
            self.whitened[members] = residuals[members] @ whitener.T

    @property
    def distances(self) -> Array:
        """The squared Mahalanobis distances."""
        return np.vecdot(self.whitened, self.whitened)

    def average_clusters(self, values: Array) -> Array:
        """Return, for each row, the mean of `values` over its cluster."""
        return (self._averages @ values)[self.clusters]

    def project_scores(self, features: Array, scores: Array) -> Array:
        """Multiply `scores` by the Gram matrix of `features`, within each cluster."""
        return np.vecdot(features, self.average_clusters(features * scores[:, None]))

    def find_leading_scores(
        self, multiply: Callable[[Array], Array], rng: np.random.Generator
    ) -> Array:
        """Return each cluster's leading centered eigenvector of `multiply`, by power iteration."""
        scores = rng.standard_normal(len(self.clusters))
        for _ in range(defaults.N_POWER_ITERATIONS):
            scores = multiply(scores)
            scores -= self.average_clusters(scores)
            scores /= np.sqrt(self.average_clusters(scores**2)) + defaults.MIN_VARIANCE
        return scores


def score_principal_axis(residuals: Residuals, rng: np.random.Generator) -> Array:
    features = residuals.standardized
    return residuals.find_leading_scores(lambda s: residuals.project_scores(features, s), rng)


def score_skewness(residuals: Residuals, rng: np.random.Generator) -> Array:
    return residuals.project_scores(residuals.whitened, residuals.distances)


def score_bimodality(residuals: Residuals, rng: np.random.Generator) -> Array:
    """Seek the direction of least kurtosis, by a fixed-point iteration like that of FastICA."""
    return residuals.find_leading_scores(
        lambda s: residuals.project_scores(residuals.whitened, np.tanh(2 * s) - s / 2), rng
    )


def score_association(residuals: Residuals, rng: np.random.Generator) -> Array:
    """Seek the scores on which the level columns and the Gaussian columns agree most.

    This is homogeneity analysis. A row is left out of its own level's mean, or else the rare levels
    would decide.
    """
    table = residuals.state.table
    entries = table.indicators.tocoo()
    keys = residuals.clusters[entries.row] * table.level_offsets[-1] + entries.col
    cells = np.unique(keys, return_inverse=True)[1]
    sizes = np.bincount(cells)[cells]

    def multiply(scores: Array) -> Array:
        own = scores[entries.row]
        means = (np.bincount(cells, own)[cells] - own) / sizes
        return np.bincount(entries.row, means, len(scores)) + residuals.project_scores(
            residuals.whitened, scores
        )

    return residuals.find_leading_scores(multiply, rng)


def get_split_rules(state: State) -> list[SplitRule]:
    rules: list[SplitRule] = [score_principal_axis, score_skewness, score_bimodality]
    return [score_association, *rules] if state.table.level_frequencies else rules


def compute_split_gains(
    split: State, responsibilities: Array, merged: State, parents: Indices, workers: Workers
) -> Array:
    """Return the cross-validated log-likelihood that undoing each split alone would lose.

    Cluster k of `split`, whose last E step gave the `responsibilities`, is part of cluster
    `parents[k]` of `merged`.
    """
    table, parameters = split.table, merged.fold_parameters
    sum_children = sparse.csr_array((np.ones(len(parents)), (parents, np.arange(len(parents)))))

    def compute_fold_gains(index: int) -> tuple[Array]:
        fold = table.folds[index]
        log_likelihoods = split.log_likelihoods[fold]
        terms = compute_log_terms(merged, index, parameters[index], log_likelihoods)
        ratios = np.exp(
            np.minimum(terms - log_likelihoods, -np.log(defaults.MIN_MERGE_DENSITY_RATIO))
        )
        ratios += 1 - sum_children @ responsibilities[:, fold]
        return (
            -np.log(np.maximum(ratios, defaults.MIN_MERGE_DENSITY_RATIO))
            @ table.sample_weight[fold],
        )

    return workers.map_reduce(compute_fold_gains, range(len(table.folds)))[0]
