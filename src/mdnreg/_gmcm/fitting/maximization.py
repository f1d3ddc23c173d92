"""Quasi-Newton maximization of the copula's likelihood times a weak prior."""

from collections import deque

import numpy as np

from mdnreg._core import copula as core
from mdnreg._gmcm.fitting import defaults
from mdnreg._gmcm.fitting.em import MixtureFit
from mdnreg._gmcm.fitting.likelihood import Likelihood
from mdnreg._gmcm.latent import LatentMixture
from mdnreg._gmcm.missing_patterns import MixtureParameters, count_component_parameters
from mdnreg._optimize.optimizers import (
    BFGS,
    LimitedBFGS,
    LinearOperator,
    LossFunction,
    Optimizer,
    Point,
    minimize,
)
from mdnreg._utils.types import Array, Progress


def add_prior_gradient(mixture: MixtureParameters, weight_sum: float, gradient: Array) -> float:
    """Return the log prior for `weight_sum` rows, and add its gradient to `gradient`."""
    multiplier = max(1.0, weight_sum / defaults.MAX_ROWS_WITH_FIXED_PRIOR)
    # With barely more rows than columns, even one component's correlations are nearly singular.
    # The last term dominates there, and vanishes with a few rows for each column.
    d = min(mixture.means.shape[1], weight_sum)
    correlation_strength = (
        defaults.CORRELATION_PRIOR_STRENGTH * multiplier
        + d / weight_sum
        + d / 2 * (d / weight_sum) ** 4
    )
    return core.add_prior_gradient(
        mixture.weights,
        mixture.means,
        mixture.covariances,
        defaults.WEIGHT_PRIOR_STRENGTH * multiplier,
        correlation_strength,
        defaults.SCALE_PRIOR_STRENGTH * multiplier,
        gradient,
    )


class Objective:
    """The negative log posterior a row, in reparameterization.pxi's coordinates about `origin`."""

    def __init__(self, likelihood: Likelihood, origin: LatentMixture) -> None:
        self._likelihood, self._weight_sum = likelihood, likelihood.scores.weight_sum
        self._origin = origin
        self._cholesky_factors = np.empty_like(origin.covariances)
        component_size = count_component_parameters(origin.means.shape[1])
        self.coordinate_scales = np.repeat(origin.weights**-0.5, component_size)

    def unpack_mixture(self, coordinates: Array) -> MixtureParameters:
        """Return the mixture at `coordinates`, and store its Cholesky factors."""
        origin = self._origin
        weights, means = np.empty_like(origin.weights), np.empty_like(origin.means)
        covariances = np.empty_like(origin.covariances)
        core.unpack_coordinates(
            origin.weights,
            origin.means,
            origin.cholesky_factors,
            coordinates,
            weights,
            means,
            self._cholesky_factors,
            covariances,
        )
        return MixtureParameters(weights, means, covariances)

    def __call__(self, coordinates: Array) -> tuple[float, Array]:
        mixture, coordinate_gradient = self.unpack_mixture(coordinates), np.empty_like(coordinates)
        log_posterior, gradient = self._likelihood(mixture)
        log_posterior += add_prior_gradient(mixture, self._weight_sum, gradient)
        core.compute_coordinate_gradient(
            self._origin.weights,
            self._origin.cholesky_factors,
            mixture.weights,
            self._cholesky_factors,
            gradient,
            -1 / self._weight_sum,
            coordinate_gradient,
        )
        return -log_posterior / self._weight_sum, coordinate_gradient

    def compute_log_likelihood(self, point: Point) -> float:
        """Recover the log-likelihood from the loss at `point`, without a pass over the rows."""
        mixture = self.unpack_mixture(point.weights)
        n_components, d = mixture.means.shape
        unused_gradient = np.zeros((n_components, d + 1, d + 1))
        log_prior = add_prior_gradient(mixture, self._weight_sum, unused_gradient)
        return -point.loss * self._weight_sum - log_prior


class ScaledLimitedBFGS(LimitedBFGS):
    """L-BFGS whose initial inverse Hessian is scaled by the curvature along the last step."""

    def __init__(self) -> None:
        super().__init__(lambda gradient: self._scale * gradient)
        self._history, self._scale = deque(maxlen=defaults.LBFGS_HISTORY_SIZE), 1.0

    def record_step(self, step: Array, gradient_change: Array) -> None:
        super().record_step(step, gradient_change)
        self._scale = float(step @ gradient_change / (gradient_change @ gradient_change))


class BoundedStepOptimizer:
    """A quasi-Newton optimizer that keeps every |step * coordinate_scales| at most 1."""

    def __init__(self, coordinate_scales: Array) -> None:
        self._coordinate_scales = coordinate_scales
        is_dense = len(coordinate_scales) <= defaults.MAX_DENSE_COORDINATES
        self._optimizer: Optimizer = (
            BFGS(np.ones(len(coordinate_scales))) if is_dense else ScaledLimitedBFGS()
        )

    def compute_direction(self, point: Point, gradient: Array, precisions: Array) -> Array:
        step = self._optimizer.compute_direction(point, gradient, precisions)
        return step / max(1.0, np.abs(step * self._coordinate_scales).max())

    def record_step(self, step: Array, gradient_change: Array) -> None:
        self._optimizer.record_step(step, gradient_change)

    def set_preconditioner(self, solve: LinearOperator) -> None:
        self._optimizer.set_preconditioner(solve)


def minimize_loss(
    loss_function: LossFunction,
    start: Array,
    optimizer: Optimizer,
    n_steps: int,
    tol: float,
    progress: Progress,
) -> tuple[Point, bool, int]:
    """Take up to `n_steps`, until CONVERGENCE_INTERVAL steps lower the loss by less than `tol`.

    Return the final point, whether it converged, and the number of steps.
    """
    precisions, interval = np.zeros_like(start), defaults.CONVERGENCE_INTERVAL
    point, n_iter, converged = Point.from_weights(start, loss_function), 0, False
    while n_iter < n_steps and not converged:
        previous_loss, max_steps = point.loss, min(interval, n_steps - n_iter)
        point, n_taken, has_stalled = minimize(
            optimizer, loss_function, precisions, point, max_steps, 0.0
        )
        n_iter += n_taken
        converged = has_stalled or previous_loss - point.loss < tol * n_taken / interval
        progress()
    return point, converged, n_iter


def maximize_posterior(
    likelihood: Likelihood,
    start: LatentMixture,
    n_steps: int,
    tol: float,
    progress: Progress,
    warm_up_likelihood: Likelihood | None = None,
) -> MixtureFit:
    """Maximize the copula's posterior from `start`.

    If `warm_up_likelihood` is given, that of a sample, it is maximized first. The optimizer then
    continues from that point, and keeps its estimate of the curvature.
    """
    objective = Objective(likelihood, start)
    optimizer = BoundedStepOptimizer(objective.coordinate_scales)
    coordinates = np.zeros_like(objective.coordinate_scales)
    if warm_up_likelihood:
        warm_up = Objective(warm_up_likelihood, start)
        point, _, _ = minimize_loss(warm_up, coordinates, optimizer, n_steps, tol, progress)
        coordinates = point.weights
    point, converged, n_iter = minimize_loss(
        objective, coordinates, optimizer, n_steps, tol, progress
    )
    latent = LatentMixture(*objective.unpack_mixture(point.weights)).standardize_margins()
    return MixtureFit(latent, objective.compute_log_likelihood(point), converged, n_iter)
