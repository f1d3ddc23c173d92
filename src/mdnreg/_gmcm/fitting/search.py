"""The search among local maxima, and for the number of components."""

from operator import attrgetter
from typing import NamedTuple

import numpy as np

from mdnreg._gmcm.fitting import defaults
from mdnreg._gmcm.fitting.em import MixtureFit, initialize_mixture, run_em
from mdnreg._gmcm.fitting.moves import merge_components, split_components
from mdnreg._gmcm.fitting.objectives import MixtureProblem
from mdnreg._gmcm.latent import LatentMixture
from mdnreg._gmcm.missing_patterns import count_component_parameters


class BaselineFit(NamedTuple):
    """Another model of the same points. Its `mean_log_likelihood` includes its own penalty.

    Each parameter costs `parameter_penalty` nats, which is less than 1 if the points are a sample.
    """

    n_components: int
    mean_log_likelihood: float
    parameter_penalty: float = 1.0

    def is_unreachable(self, fit: MixtureFit, weight_sum: float, future_gain: float = 0.0) -> bool:
        """Return whether `fit` would stay clearly below this model after gaining `future_gain`."""
        penalty = self.parameter_penalty * fit.latent.n_parameters
        mean_log_likelihood = (fit.log_likelihood + future_gain - penalty) / weight_sum
        return mean_log_likelihood + defaults.MAX_BASELINE_DEFICIT < self.mean_log_likelihood


def _count_parameters(n_components: int, problem: MixtureProblem) -> int:
    return n_components * count_component_parameters(problem.points.n_columns)


def _get_trial_row_count(n_components: int, problem: MixtureProblem) -> int:
    row_count = defaults.TRIAL_ROWS_PER_PARAMETER * _count_parameters(n_components, problem)
    return min(max(row_count, defaults.MIN_TRIAL_ROWS), defaults.MAX_TRIAL_ROWS)


def select_initial_mixture(
    problem: MixtureProblem,
    n_components: int,
    n_init: int | None,
    rng: np.random.Generator,
    initial_clusters: LatentMixture | None = None,
) -> LatentMixture:
    """Return the best of several short fits to a sample, each started from a short run of EM.

    A fit from `initial_clusters` is preferred, unless it is worse by more than chance explains.
    """
    trial = problem.sample_rows(_get_trial_row_count(n_components, problem), rng)
    points, tol = trial.points, defaults.TRIAL_TOLERANCE
    starts: list[MixtureFit] = []
    fits = []
    for _ in range(1 if n_components == 1 else n_init or defaults.DEFAULT_N_INIT):
        mixture = initialize_mixture(points, n_components, rng)
        start = run_em(
            points, mixture, trial.min_variances, defaults.INITIAL_EM_STEPS, tol, trial.workers
        )
        if not any(_is_same_maximum(start, earlier, points.weight_sum) for earlier in starts):
            starts.append(start)
            fits.append(trial.optimize_mixture(start.latent, defaults.TRIAL_STEPS, tol))
    best_fit = max(fits, key=attrgetter("log_likelihood"))
    if n_components > 1:
        best_fit = _apply_moves(trial, best_fit, rng)
    if initial_clusters is None:
        return best_fit.latent
    clustered_fit = trial.optimize_mixture(
        _adapt_clusters(trial, initial_clusters), defaults.TRIAL_STEPS, tol
    )
    while (size := len(clustered_fit.latent.weights)) < n_components:
        enlarged = _add_components(trial, clustered_fit.latent, min(size, n_components - size), rng)
        clustered_fit = trial.optimize_mixture(enlarged, defaults.TRIAL_STEPS, tol)
    is_rejected = (
        clustered_fit.log_likelihood + clustered_fit.n_parameters < best_fit.log_likelihood
    )
    return best_fit.latent if is_rejected else clustered_fit.latent


def _adapt_clusters(problem: MixtureProblem, initial_clusters: LatentMixture) -> LatentMixture:
    """Fit `initial_clusters` to the points on their own latent scale."""
    points, n_steps = problem.compute_latent_points(initial_clusters), defaults.POST_SPLIT_EM_STEPS
    return run_em(
        points, initial_clusters, problem.min_variances, n_steps, 0.0, problem.workers
    ).latent


def _apply_moves(problem: MixtureProblem, fit: MixtureFit, rng: np.random.Generator) -> MixtureFit:
    """Split and merge components for as long as the log-likelihood increases.

    Random starts often put two components on one cluster, and one component across two clusters.
    """
    n_splits = 1 + len(fit.latent.weights) // defaults.COMPONENTS_PER_EXTRA_MOVE
    for _ in range(defaults.MAX_MOVES):
        enlarged = _add_components(problem, fit.latent, n_splits, rng)
        merged = merge_components(problem.compute_latent_points(enlarged), enlarged, n_splits)
        candidate = problem.optimize_mixture(merged, defaults.TRIAL_STEPS, defaults.TRIAL_TOLERANCE)
        gain = candidate.log_likelihood - fit.log_likelihood
        fit = max(candidate, fit, key=attrgetter("log_likelihood"))
        if gain < defaults.MIN_MOVE_GAIN * problem.points.weight_sum:
            break
    return fit


def _is_same_maximum(first: MixtureFit, second: MixtureFit, weight_sum: float) -> bool:
    """Return whether the log-likelihoods are close, and the means match one to one."""
    difference = abs(first.log_likelihood - second.log_likelihood)
    if difference > defaults.SAME_LOG_LIKELIHOOD_TOLERANCE * weight_sum:
        return False
    distances = np.abs(first.latent.means[:, None] - second.latent.means).max(axis=2)
    is_close = distances < defaults.SAME_MEAN_TOLERANCE
    return bool((is_close.sum(axis=0) == 1).all() and (is_close.sum(axis=1) == 1).all())


def _add_components(
    problem: MixtureProblem, mixture: LatentMixture, n_splits: int, rng: np.random.Generator
) -> LatentMixture:
    """Choose `n_splits` splits on a sample, and adapt the result to all the points by EM."""
    points = problem.compute_latent_points(mixture)
    min_variances, workers = problem.min_variances, problem.workers
    sample = points.sample_batch(_get_trial_row_count(2 * len(mixture.weights), problem), rng)
    mixture = split_components(sample, mixture, n_splits, min_variances, rng, workers)
    return run_em(points, mixture, min_variances, defaults.POST_SPLIT_EM_STEPS, 0.0, workers).latent


def grow_mixture(
    problem: MixtureProblem,
    n_init: int | None,
    rng: np.random.Generator,
    baseline: BaselineFit | None,
    initial_clusters: LatentMixture | None,
) -> LatentMixture:
    """Split components for as long as the estimated validation log-likelihood increases."""
    problem = problem.sample_rows(defaults.MAX_SEARCH_ROWS, rng)
    weight_sum, n_steps = problem.points.weight_sum, defaults.GROWTH_STEPS
    # The sample weights can sum to more than the number of distinct points, which limits the size.
    n_rows = min(weight_sum, len(problem.points))

    def estimate_validation_score(fit: MixtureFit) -> float:
        n_parameters = _count_parameters(len(fit.latent.weights), problem)
        # A covariance from r rows has r / (r - d - 2) times the optimistic bias of one from many.
        counts, d = weight_sum * fit.latent.weights, problem.points.n_columns
        factors = counts / np.maximum(counts - d - 2, counts / problem.max_penalty_factor)
        bias = defaults.OPTIMISM_PER_PARAMETER * n_parameters * factors.mean()
        # This is the small-sample correction of AICc, with a floor that keeps it positive.
        degrees_of_freedom = max(weight_sum - n_parameters, 1e-3 * weight_sum)
        return float(fit.log_likelihood - bias * weight_sum / degrees_of_freedom)

    start = (
        _adapt_clusters(problem, initial_clusters)
        if initial_clusters
        else select_initial_mixture(problem, 1, 1, rng)
    )
    best_fit = fit = problem.optimize_mixture(start, n_steps, defaults.FIRST_ROUND_TOLERANCE)
    n_failures, gains = 0, []
    while n_failures < defaults.MAX_FAILED_ROUNDS:
        n_components, previous_log_likelihood = len(fit.latent.weights), fit.log_likelihood
        n_splits = max(1, n_components // defaults.COMPONENTS_PER_SPLIT)
        n_splits = min(n_splits, defaults.MAX_COMPONENTS - n_components)
        n_components += n_splits
        if not n_splits or 2 * _count_parameters(n_components, problem) > n_rows:
            break
        n_new_parameters = _count_parameters(n_splits, problem)
        tol = defaults.GROWTH_TOLERANCE_PER_PARAMETER * n_new_parameters / weight_sum
        start = _add_components(problem, fit.latent, n_splits, rng)
        fit = problem.optimize_mixture(start, n_steps, tol)
        if n_init and n_init > 1:
            start = select_initial_mixture(problem, n_components, n_init - 1, rng)
            restarted_fit = problem.optimize_mixture(start, n_steps, tol)
            fit = max(fit, restarted_fit, key=estimate_validation_score)
        if estimate_validation_score(fit) > estimate_validation_score(best_fit):
            best_fit, n_failures = fit, 0
        else:
            n_failures += 1
        gains.append(max(fit.log_likelihood - previous_log_likelihood, 0.0))
        # Up to the baseline's number of components, the gains need not diminish.
        if (
            baseline
            and n_components > baseline.n_components
            and baseline.is_unreachable(fit, weight_sum, sum(gains[-2:]))
        ):
            break
    return best_fit.latent
