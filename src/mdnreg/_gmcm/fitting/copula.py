"""Fitting a copula to normal scores, or a Gaussian mixture to standardized data."""

from functools import partial

import numpy as np

from mdnreg._gmcm.fitting import defaults
from mdnreg._gmcm.fitting.duplicate_columns import DuplicateColumns
from mdnreg._gmcm.fitting.em import MixtureFit
from mdnreg._gmcm.fitting.moves import has_concentric_components
from mdnreg._gmcm.fitting.objectives import CopulaProblem, MixtureProblem
from mdnreg._gmcm.fitting.search import BaselineFit, grow_mixture, select_initial_mixture
from mdnreg._gmcm.fitting.ties import jitter_ties
from mdnreg._gmcm.latent import LatentMixture
from mdnreg._gmcm.missing_patterns import MissingPatternBatch, count_component_parameters
from mdnreg._gmcm.regularized.fit import fit_regularized
from mdnreg._gmcm.regularized.table import ScoreTable
from mdnreg._utils.limits import require_at_most, require_memory
from mdnreg._utils.parallel import Workers, serial_blas
from mdnreg._utils.types import Array, Progress


def require_feasible_fit(d: int, n_components: int | None) -> None:
    """Raise if a fit to d columns would take too long, or if its buffers cannot fit in memory."""
    n_components = n_components or 2
    # There are two tiles of monomials, and copies of each component's parameters for each fold.
    n_bytes = (d + 1) * (d + 2) * (1700.0 + 500.0 * n_components) + 2000.0 * n_components
    require_memory(n_bytes, "This fit", "Use fewer columns, or lower n_components.")
    require_at_most(d, defaults.MAX_COLUMNS, "A copula fit", "columns", "Use fewer columns.")


def scale_tolerance(tol: float, mixture: LatentMixture) -> float:
    """Return `tol`, scaled up for a mixture with more than PARAMETERS_PER_TOLERANCE parameters."""
    return tol * max(1.0, mixture.n_parameters / defaults.PARAMETERS_PER_TOLERANCE)


def needs_regularization(d: int, weight_sum: float) -> bool:
    """Return whether the rows are too few for several full covariances over d columns."""
    min_rows = defaults.MIN_ROWS_PER_FULL_PARAMETER * count_component_parameters(d)
    return d >= defaults.MIN_REGULARIZED_COLUMNS and weight_sum < min_rows


def fit_copula(
    z: Array,
    sample_weight: Array,
    *,
    n_components: int | None,
    n_init: int | None,
    max_iter: int,
    tol: float,
    rng: np.random.Generator,
    workers: Workers,
    progress: Progress,
    start: LatentMixture | None = None,
    initial_clusters: LatentMixture | None = None,
) -> MixtureFit:
    """Fit a copula to (n, d) normal scores, with NaN for missing ones. `z` may be overwritten.

    The search chooses `n_components` and `n_init` if they are None. The final maximization takes
    up to `max_iter` steps, and has converged when five steps gain less than `tol` nats a row. If
    the search chose `n_components`, `scale_tolerance` applies. The log-likelihood is that of the
    scores with their ties jittered, and without duplicate columns. If `start` is given, it replaces
    the search. The search prefers to keep the `initial_clusters`.
    """
    points = MissingPatternBatch.from_columns(z.T, sample_weight, overwrite=True)
    limit = defaults.MAX_ABS_TRAINING_SCORE
    np.clip(points.values, -limit, limit, out=points.values)
    points = jitter_ties(points, rng, workers)
    duplicates = DuplicateColumns.from_scores(points.values)
    d = len(duplicates.distinct_indices)
    if d < z.shape[1]:
        points = MissingPatternBatch.from_columns(
            points.values[duplicates.distinct_indices], points.sample_weight, overwrite=True
        )
    if d == 1:
        # With one column, every mixture gives the uniform density.
        size = n_components or 1
        latent = LatentMixture(np.full(size, 1 / size), np.zeros((size, 1)), np.ones((size, 1, 1)))
        fit = MixtureFit(latent, 0.0, True, 0)
    else:
        problem = CopulaProblem(points, np.zeros(d), workers, progress)
        start = start and duplicates.reduce_mixture(start)
        initial_clusters = initial_clusters and duplicates.reduce_mixture(initial_clusters)
        fit = _select_fit(
            problem, n_components, n_init, max_iter, tol, rng, None, start, initial_clusters
        )
    return fit if d == z.shape[1] else fit._replace(latent=duplicates.expand_mixture(fit.latent))


def fit_mixture(
    x: Array,
    sample_weight: Array,
    *,
    min_variances: Array,
    n_components: int | None,
    n_init: int | None,
    max_iter: int,
    tol: float,
    rng: np.random.Generator,
    workers: Workers,
    progress: Progress,
    baseline: BaselineFit | None = None,
    start: LatentMixture | None = None,
    initial_clusters: LatentMixture | None = None,
) -> MixtureFit:
    """Fit a Gaussian mixture to (n, d) standardized values by EM. See `fit_copula`.

    `min_variances` is added to the diagonal of every covariance. The fit stops early once it
    cannot reach the log-likelihood of `baseline`. If `start` is given, it replaces the search.
    Only with `initial_clusters`, which it then keeps, can the fit be regularized.
    """
    points = MissingPatternBatch.from_columns(x.T, sample_weight, overwrite=True)
    min_variances = np.ascontiguousarray(min_variances, np.float64)
    problem = MixtureProblem(points, min_variances, workers, progress)
    return _select_fit(
        problem, n_components, n_init, max_iter, tol, rng, baseline, start, initial_clusters
    )


def _select_fit(
    problem: MixtureProblem,
    n_components: int | None,
    n_init: int | None,
    max_iter: int,
    tol: float,
    rng: np.random.Generator,
    baseline: BaselineFit | None,
    start: LatentMixture | None,
    initial_clusters: LatentMixture | None,
) -> MixtureFit:
    """Fit regularized covariances to wide data, and else full ones or a single t distribution."""
    points, is_copula = problem.points, isinstance(problem, CopulaProblem)
    require_feasible_fit(points.n_columns, n_components)
    fit_regularized_table = partial(
        fit_regularized,
        n_components=n_components,
        max_iter=max_iter,
        rng=rng,
        workers=problem.workers,
        progress=problem.progress,
    )
    may_regularize = start is None and (is_copula or initial_clusters is not None)
    if may_regularize and needs_regularization(points.n_columns, points.weight_sum):
        table = ScoreTable.from_points(points, rng, is_copula=is_copula)
        return fit_regularized_table(
            table, n_init=n_init, initial_clusters=initial_clusters, grows=is_copula
        )
    initial_clusters = initial_clusters if is_copula else None
    fit = _search_and_optimize(
        problem, n_components, n_init, max_iter, tol, rng, baseline, start, initial_clusters
    )
    if (
        not may_regularize
        or initial_clusters
        or n_components
        or not has_concentric_components(fit.latent)
    ):
        return fit
    table = ScoreTable.from_points(points, rng, is_copula=is_copula)
    alternative = fit_regularized_table(table, n_init=1, grows=False)
    with serial_blas:
        log_likelihood = problem.optimize_mixture(alternative.latent, 0, tol).log_likelihood
    penalty = defaults.OPTIMISM_PER_PARAMETER * (fit.n_parameters - alternative.n_parameters)
    return alternative if log_likelihood + penalty > fit.log_likelihood else fit


def _search_and_optimize(
    problem: MixtureProblem,
    n_components: int | None,
    n_init: int | None,
    max_iter: int,
    tol: float,
    rng: np.random.Generator,
    baseline: BaselineFit | None,
    start: LatentMixture | None,
    initial_clusters: LatentMixture | None,
) -> MixtureFit:
    with serial_blas:
        uses_sample = start is None and len(problem.points) > defaults.MAX_ROWS_WITHOUT_SAMPLING
        subproblem = problem.sample_rows(defaults.MAX_SEARCH_ROWS, rng) if uses_sample else problem
        if start is None and n_components is None:
            start = grow_mixture(subproblem, n_init, rng, baseline, initial_clusters)
        elif start is None:
            start = select_initial_mixture(
                subproblem, n_components or 1, n_init, rng, initial_clusters
            )
        if n_components is None:
            tol = scale_tolerance(tol, start)
        if uses_sample:
            fit = problem.optimize_with_warm_up(subproblem, start, max_iter, tol)
        elif baseline:
            trial = fit = problem.optimize_mixture(
                start, max_iter, max(tol, defaults.TRIAL_TOLERANCE)
            )
            if not baseline.is_unreachable(trial, problem.points.weight_sum):
                fit = problem.optimize_mixture(trial.latent, max_iter - trial.n_iter, tol)
                fit = fit._replace(n_iter=trial.n_iter + fit.n_iter)
        else:
            fit = problem.optimize_mixture(start, max_iter, tol)
    return fit._replace(latent=fit.latent.sort_by_weight())
