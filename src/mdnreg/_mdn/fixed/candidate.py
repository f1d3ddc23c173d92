"""The training and the log evidence of one candidate in the search.

A candidate is initialized from the logits of the best one so far, so it needs only one or two
Hessians.
"""

from dataclasses import dataclass, replace

import numpy as np

from mdnreg._data.dataset import Batch
from mdnreg._mdn.fixed import defaults
from mdnreg._mdn.fixed.design import Design
from mdnreg._mdn.fixed.metric import Metric
from mdnreg._mdn.fixed.objective import FixedKernelObjective, SearchObjective
from mdnreg._mdn.fixed.search_space import SearchSpace, Settings
from mdnreg._optimize.evidence import maximize_evidence
from mdnreg._optimize.gamma_estimators import HessianGammaEstimator
from mdnreg._optimize.objective import Preconditioner
from mdnreg._optimize.optimizers import LimitedBFGS, Optimizer, Point
from mdnreg._optimize.state import StoppingCriteria, TrainingState
from mdnreg._utils.types import Array


@dataclass(frozen=True)
class Candidate:
    settings: Settings
    design: Design
    state: TrainingState
    metric: Metric
    # The last Hessian of its training.
    curvature: Preconditioner | None = None

    @property
    def log_evidence(self) -> float:
        """The log evidence, less penalties for the metric and for density-adapted axes' knots."""
        pairs = zip(self.design.grid.targets.columns, self.settings.density_adapted, strict=True)
        n_knots = sum(len(target.knots) - 2 for target, is_adapted in pairs if is_adapted)
        penalty = self.metric.penalty + defaults.KNOT_PENALTY * n_knots
        return float(self.state.history[-1]["log_evidence"]) - penalty


def train_candidate(
    space: SearchSpace, settings: Settings, design: Design, best: Candidate | None
) -> Candidate:
    """Train `design` on the search's sample. Stop early if it cannot improve on `best`."""
    context = space.context
    objective = SearchObjective(design, space.sample, context.workers)
    state = _initialize_state(objective, best, space.basis_sample)
    diagonal = objective.logistic_curvature
    optimizer = LimitedBFGS(lambda vector: vector / (diagonal + state.prior.precisions))
    criteria = StoppingCriteria(
        _select_interval(design),
        max_iter=defaults.CANDIDATE_MAX_ITER,
        tol=defaults.CANDIDATE_TOL + defaults.CANDIDATE_TOL_PER_ROW * objective.weight_sum,
    )
    if best is None:
        _run_warmup_rounds(state, objective, optimizer, criteria)
    gamma_estimator = HessianGammaEstimator(
        objective, optimizer, criteria.interval / defaults.HESSIAN_REFRESH_DIVISOR
    )
    candidate = Candidate(settings, design, state, space.metrics[settings.metric_index])

    def should_prune(expected_gain: float) -> bool:
        if best is None or gamma_estimator.curvature is None:
            return False
        # Add the gain that is expected from a Newton step in the weights.
        gradient = state.point.gradient + state.prior.precisions * state.point.weights
        expected_gain += gradient @ gamma_estimator.curvature.solve(gradient) / 2
        upper_bound = candidate.log_evidence + defaults.PRUNING_GAIN_FACTOR * expected_gain
        return upper_bound + defaults.PRUNING_MARGIN < best.log_evidence

    maximize_evidence(
        state,
        objective,
        optimizer,
        gamma_estimator,
        criteria,
        context.progress,
        should_prune=should_prune,
    )
    return replace(candidate, curvature=gamma_estimator.curvature)


def _initialize_state(
    objective: FixedKernelObjective, best: Candidate | None, sample: Batch
) -> TrainingState:
    """Start from weights that reproduce the logits of `best` on `sample`, if there is a best."""
    design = objective.design
    if best is None:
        prior = design.make_prior(defaults.INITIAL_ALPHA)
        weights = objective.initialize_weights(prior)
    else:
        prior = design.make_prior(best.state.prior.alphas[0])
        moments = _compute_logit_moments(best, design, sample)
        weights = objective.fit_weights_to_logits(moments, prior)
        prior = prior.reestimate_alphas(np.asarray(best.state.history[-1]["gamma"]), weights)
    return TrainingState(Point.from_weights(weights, objective.compute_loss_and_gradient), prior)


def _compute_logit_moments(best: Candidate, design: Design, sample: Batch) -> Array:
    """Return the means of z psi^T, for the logits z of `best` and the basis psi of `design`."""
    row_weights = sample.sample_weight / sample.weight_sum
    weighted_activations = best.design.compute_activations(sample.X) * row_weights
    cross_moments = weighted_activations @ design.compute_activations(sample.X).T
    moments = best.design.expand_weights(best.state.point.weights) @ cross_moments
    return design.grid.interpolate_moments(best.design.grid, moments)


def _select_interval(design: Design) -> int:
    """Return the number of steps in a round, which is proportional to the cost of a Hessian."""
    gradient_cost = len(design.grid) * (design.shape[1] + defaults.SOFTMAX_COST)
    hessian_cost = defaults.HESSIAN_BASE_COST + design.n_weights**2 / (
        defaults.HESSIAN_COST_DIVISOR * gradient_cost
    )
    return int(min(defaults.STEPS_PER_HESSIAN_COST * hessian_cost, defaults.MAX_CANDIDATE_INTERVAL))


def _run_warmup_rounds(
    state: TrainingState,
    objective: FixedKernelObjective,
    optimizer: Optimizer,
    criteria: StoppingCriteria,
) -> None:
    """Bring alpha near its optimum, using a diagonal approximation to the Hessian."""
    criteria = replace(criteria, interval=defaults.WARMUP_INTERVAL)
    diagonal = defaults.WARMUP_CURVATURE_FRACTION * objective.logistic_curvature
    for _ in range(defaults.N_WARMUP_ROUNDS):
        state.run_steps(optimizer, objective.compute_loss_and_gradient, criteria)
        gammas = state.prior.compute_gammas(1 / (diagonal + state.prior.precisions))
        state.prior = state.prior.reestimate_alphas(gammas, state.point.weights)
