"""The regularized fit, from intervals of normal scores to a latent mixture."""

from dataclasses import replace
from typing import Any

import numpy as np

from mdnreg._gmcm.fitting.em import MixtureFit
from mdnreg._gmcm.intervals import sample_within_intervals
from mdnreg._gmcm.latent import LatentMixture
from mdnreg._gmcm.levels import match_level_frequencies
from mdnreg._gmcm.missing_patterns import MixtureParameters
from mdnreg._gmcm.regularized import defaults
from mdnreg._gmcm.regularized.em import (
    Hyperparameters,
    State,
    Statistics,
    compute_training_score,
    map_to_latent_scale,
    run_em_step,
)
from mdnreg._gmcm.regularized.search import Search, compute_criterion, is_stationary
from mdnreg._gmcm.regularized.structures import CovarianceStructure
from mdnreg._gmcm.regularized.table import ScoreTable
from mdnreg._utils.parallel import serial_blas


def fit_regularized(
    table: ScoreTable,
    *,
    n_components: int | None,
    n_init: int | None,
    max_iter: int,
    initial_clusters: LatentMixture | None = None,
    grows: bool = True,
    **options: Any,
) -> MixtureFit:
    """Fit a mixture over all the columns of `table`. `options` are those of `fit_copula`.

    The search starts from `initial_clusters`, and adds none unless it `grows`. The result's
    log-likelihood is the cross-validated one plus the effective number of parameters.
    """
    search = Search(n_components, options["rng"], options["workers"], options["progress"])
    sample = table.sample_rows(_get_search_row_count(table), search.rng)
    initial_clusters = (
        initial_clusters.select_columns(table.gaussian_columns) if initial_clusters else None
    )
    with serial_blas:
        starts = (_create_state(sample, initial_clusters, search) for _ in range(n_init or 1))
        states = (search.grow_mixture(start, grows=grows) for start in starts)
        state = max(states, key=compute_criterion)
        n_gaussians = state.n_clusters * len(state.hyperparameters.scales.weights)
        max_rows = max(len(sample), defaults.MAX_FINAL_COST // n_gaussians)
        if len(sample) < len(table):
            state = _move_to_table(state, table.sample_rows(max_rows, search.rng), search)
            state = state.select_hyperparameters()
        state = state.assign_clusters(state.clusters)
        # More rows need fewer steps for the same noise.
        n_steps = defaults.N_FINAL_STEPS * defaults.MAX_SEARCH_ROWS // len(state.table)
        n_steps, history = min(max(n_steps, 2), defaults.N_FINAL_STEPS), []
        for _ in range(max_iter):
            previous, state = state, search.run_step(state)
            history.append(state.statistics)
            if converged := is_stationary(previous, state) or len(history) == n_steps:
                break
        optimism = compute_training_score(previous, state, search.workers) - state.score
        statistics = Statistics(*(np.mean(draws, axis=0) for draws in zip(*history, strict=True)))
        latent = _create_mixture(state, statistics, n_components or 1)
    # The location and scale of each column belong to its margin.
    n_parameters = max(optimism + state.score - compute_criterion(state) - 2 * len(state.points), 0)
    log_likelihood = compute_criterion(state) * table.weight_sum / state.table.weight_sum
    return MixtureFit(latent, log_likelihood + n_parameters, converged, len(history), n_parameters)


def _get_search_row_count(table: ScoreTable) -> int:
    row_count = max(defaults.MAX_ROWS_PER_WEIGHT * table.weight_sum, defaults.MIN_THINNED_ROWS)
    return int(min(row_count, defaults.MAX_SEARCH_ROWS))


def _create_state(
    table: ScoreTable, initial_clusters: LatentMixture | None, search: Search
) -> State:
    """Return a draw from `initial_clusters`, or else from a standard normal."""
    mixture = initial_clusters or LatentMixture.create_standard_normal(table.intervals.shape[1])
    scale = mixture.parameters if initial_clusters and table.is_copula else None
    observations, log_margins = map_to_latent_scale(table, scale)
    components, ones = np.zeros(len(table), np.intp), np.ones(len(table))
    if initial_clusters:
        observed_points = np.where(table.is_point, observations[0], np.nan)
        initial_clusters.drop_levels().evaluator.predict_component(observed_points, components)
    points = sample_within_intervals(mixture.parameters, observations, components, search.rng)
    hyperparameters = Hyperparameters(CovarianceStructure(), np.ones(len(table.codes)))
    state = State(
        table, hyperparameters, scale, observations, log_margins, points, 1, components, ones, ones
    )
    return state.assign_clusters(components // mixture.n_scales)


def _move_to_table(state: State, table: ScoreTable, search: Search) -> State:
    """Return a draw for the rows of `table`, from the parameters of `state`."""
    observations, log_margins = map_to_latent_scale(table, state.scale)
    moved = replace(
        state,
        table=table,
        observations=observations,
        log_margins=log_margins,
        clusters=np.zeros(len(table), np.intp),
    )
    return run_em_step(moved, [state.parameters] * len(table.folds), search.rng, search.workers)[0]


def _create_mixture(state: State, statistics: Statistics, min_clusters: int) -> LatentMixture:
    """Return the mixture over all the columns, with its clusters in decreasing order of weight."""
    table, hyperparameters, scales = (
        state.table,
        state.hyperparameters,
        state.hyperparameters.scales,
    )
    clusters = hyperparameters.estimate_clusters(statistics)
    levels = hyperparameters.estimate_level_probabilities(statistics.level_counts, table)
    # If the rows support fewer clusters than were asked for, the heaviest are repeated.
    order = np.resize(np.argsort(-clusters.weights), max(min_clusters, state.n_clusters))
    weights = clusters.weights[order] / np.bincount(order)[order]
    order, weights = order[np.argsort(-weights, kind="stable")], -np.sort(-weights)
    clusters = MixtureParameters(weights, clusters.means[order], clusters.covariances[order])
    gaussian = LatentMixture(*scales.expand_clusters(clusters))
    if table.is_copula:
        gaussian = gaussian.standardize_margins()
    size, d, columns = len(gaussian.weights), table.n_columns, table.gaussian_columns
    means, covariances = np.zeros((size, d)), np.tile(np.eye(d), (size, 1, 1))
    if len(columns):
        means[:, columns] = gaussian.means
        covariances[:, columns[:, None], columns] = gaussian.covariances
    blocks = np.split(levels[order], table.level_offsets[1:], axis=1)[:-1]
    probabilities = {
        j: match_level_frequencies(weights, block, frequencies).repeat(len(scales.weights), axis=0)
        for j, block, frequencies in zip(
            table.level_columns, blocks, table.level_frequencies, strict=True
        )
    }
    return LatentMixture(gaussian.weights, means, covariances, probabilities, len(scales.weights))
