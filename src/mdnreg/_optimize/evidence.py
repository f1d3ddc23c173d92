"""The evidence procedure: fit the weights, re-estimate alpha, and repeat (section 2.1)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mdnreg._optimize.gamma_estimators import GammaEstimator
from mdnreg._optimize.objective import Curvature, Objective
from mdnreg._optimize.optimizers import Optimizer, compute_penalized_loss
from mdnreg._optimize.prior import Prior
from mdnreg._optimize.state import StoppingCriteria, TrainingState
from mdnreg._utils.types import Array, Progress


class WeightFit(NamedTuple):
    """The weights that were fitted under a prior, and the terms of their evidence."""

    weights: Array
    # The negative log likelihood.
    loss: float
    # The number of well-determined weights in each of the prior's groups.
    gammas: Array
    # None if the estimator of gamma gives no determinant.
    curvature: Curvature | None


class EvidenceRound(NamedTuple):
    fit: WeightFit
    # Laplace's approximation to log p(data | alpha), or NaN without a curvature.
    log_evidence: float
    next_prior: Prior
    # The gain in log evidence, in nats, that is expected from `next_prior`.
    expected_gain: float


def run_evidence_round(
    prior: Prior, fit_weights: Callable[[], WeightFit], *, fix_alpha: bool = False
) -> EvidenceRound:
    """Fit the weights under `prior`, evaluate the evidence, and re-estimate the alphas."""
    fit, log_evidence = fit_weights(), np.nan
    if fit.curvature:
        penalized_loss = compute_penalized_loss(fit.weights, fit.loss, prior.precisions)
        log_evidence = fit.curvature.compute_log_occam_factor(prior) - penalized_loss
    next_prior = prior if fix_alpha else prior.reestimate_alphas(fit.gammas, fit.weights)
    # The second derivative of the log evidence in log alpha is about -gamma / 2.
    expected_gain = fit.gammas @ np.log(next_prior.alphas / prior.alphas) ** 2 / 4
    return EvidenceRound(fit, log_evidence, next_prior, float(expected_gain))


def maximize_evidence(
    state: TrainingState,
    objective: Objective,
    optimizer: Optimizer,
    gamma_estimator: GammaEstimator,
    criteria: StoppingCriteria,
    progress: Progress,
    *,
    fix_alpha: bool = False,
    should_prune: Callable[[float], bool] = lambda expected_gain: False,
) -> None:
    """Update the weights and the alphas of `state` in turn, until neither gains `criteria.tol`.

    After each round, call `should_prune(expected_gain)` with the gain in log evidence, in nats,
    that is expected from new alphas. Stop if it returns True.
    """

    def fit_weights() -> WeightFit:
        state.run_steps(optimizer, objective.compute_loss_and_gradient, criteria)
        gammas = gamma_estimator.estimate_gammas(state.point, state.prior)
        return WeightFit(state.point.weights, state.point.loss, gammas, gamma_estimator.curvature)

    while True:
        fit, log_evidence, next_prior, expected_gain = run_evidence_round(
            state.prior, fit_weights, fix_alpha=fix_alpha
        )
        state.record_round(objective.weight_sum, gamma=fit.gammas, log_evidence=log_evidence)
        progress()
        state.converged = state.converged and bool(expected_gain < criteria.tol)
        if state.converged or state.n_iter >= criteria.max_iter or should_prune(expected_gain):
            return
        state.prior = next_prior
