"""Training of the fixed-kernel network, by one of the paper's four methods or a fixed alpha."""

from dataclasses import dataclass, replace

import numpy as np

from mdnreg._mdn.context import TrainingContext
from mdnreg._mdn.fixed import defaults
from mdnreg._mdn.fixed.candidate import Candidate
from mdnreg._mdn.fixed.design import Design
from mdnreg._mdn.fixed.model import FixedKernelNetwork
from mdnreg._mdn.fixed.objective import FixedKernelObjective
from mdnreg._mdn.fixed.search import search_settings
from mdnreg._mdn.fixed.search_space import WHITENED_METRIC, Hyperparameters, SearchSpace, Settings
from mdnreg._mdn.level_effects import add_level_effects
from mdnreg._optimize.early_stopping import train_with_early_stopping
from mdnreg._optimize.evidence import maximize_evidence
from mdnreg._optimize.gamma_estimators import (
    GammaEstimator,
    HessianGammaEstimator,
    QuasiNewtonGammaEstimator,
    WeightCountGammaEstimator,
)
from mdnreg._optimize.optimizers import BFGS, LimitedBFGS, LinearOperator, Newton, Optimizer, Point
from mdnreg._optimize.state import StoppingCriteria, TrainingState
from mdnreg._utils.types import Array


@dataclass(frozen=True)
class TrainingConfig:
    """The validated parameters of the final fit."""

    regularization: str | float
    solver: str
    # Steps between re-estimations, or None for the method's default.
    interval: int | None
    max_iter: int
    # In nats per row.
    tol: float
    validation_fraction: float

    @property
    def uses_newton(self) -> bool:
        requires_bfgs = self.regularization in ("evidence_bfgs", "early_stopping")
        return self.solver == "newton" and not requires_bfgs

    @property
    def has_fixed_alpha(self) -> bool:
        return not isinstance(self.regularization, str)

    def make_stopping_criteria(self, weight_sum: float) -> StoppingCriteria:
        if self.uses_newton:
            interval = defaults.NEWTON_INTERVAL
        else:
            method = "evidence" if self.has_fixed_alpha else str(self.regularization)
            interval = defaults.QUASI_NEWTON_INTERVALS[method]
        return StoppingCriteria(self.interval or interval, self.max_iter, self.tol * weight_sum)


def train_network(
    context: TrainingContext, hyperparameters: Hyperparameters, config: TrainingConfig
) -> tuple[FixedKernelNetwork, Settings, TrainingState]:
    """Select the settings that `hyperparameters` leaves free, and then run the final fit."""
    context, prediction_inputs, level_penalty = add_level_effects(context)
    space = SearchSpace(context, hyperparameters)
    best = search_settings(space) if space.list_free_coordinates() else None
    settings = best.settings if best else space.list_initial_settings()[0]
    design = best.design if best else space.build_design(settings)
    is_large = len(context.dataset) > defaults.MAX_DIRECT_FIT_ROWS
    if config.regularization == "early_stopping":
        state = _fit_with_early_stopping(context, design, config)
    elif is_large and config.regularization != "evidence_bfgs":
        state = _fit_with_prior(replace(context, dataset=space.sample), design, config, best)
        state = _refine_in_stages(context, design, config, state)
    else:
        state = _fit_with_prior(context, design, config, best)
    weights = design.expand_weights(state.point.weights) @ design.rotation
    metric = space.metrics[settings.metric_index]
    for record in state.history:
        if "log_evidence" in record:
            record["log_evidence"] -= level_penalty + metric.penalty
    is_supervised = settings.metric_index > WHITENED_METRIC
    basis = replace(design.basis, metric=metric.prediction_matrix, is_supervised=is_supervised)
    diffuse_logits = design.grid.compute_diffuse_logits(
        FixedKernelObjective(design, space.basis_sample, context.workers).base_rates
    )
    # The metric's variance is the same for every row, so its widening is part of the weights.
    weights[:, -1] += metric.relative_variance * diffuse_logits
    weights /= 1 + metric.relative_variance
    network = FixedKernelNetwork(prediction_inputs, basis, design.grid, weights, diffuse_logits)
    return network, settings, state


def _fit_with_prior(
    context: TrainingContext, design: Design, config: TrainingConfig, best: Candidate | None
) -> TrainingState:
    objective = FixedKernelObjective(design, context.dataset, context.workers)

    def solve_diagonal(vector: Array) -> Array:
        return vector / (objective.logistic_curvature + state.prior.precisions)

    solve: LinearOperator = solve_diagonal
    # Only the default method continues from the search's weights. The others start afresh, as in
    # the paper, and take only their settings from the search.
    if best and config.regularization == "evidence" and config.uses_newton:
        prior, weights = best.state.prior, best.state.point.weights
        solve = best.curvature.solve if best.curvature else solve
    else:
        fixed_alpha = float(config.regularization) if config.has_fixed_alpha else None
        prior = design.make_prior(fixed_alpha or defaults.INITIAL_ALPHA)
        weights = objective.initialize_weights(prior)
    state = TrainingState(Point.from_weights(weights, objective.compute_loss_and_gradient), prior)

    optimizer: Optimizer
    if config.uses_newton:
        optimizer = Newton(objective.compute_hessian_product, solve)
    else:
        optimizer = BFGS(solve_diagonal(np.ones(len(weights))))
    maximize_evidence(
        state,
        objective,
        optimizer,
        _make_gamma_estimator(config, objective, optimizer),
        config.make_stopping_criteria(context.dataset.weight_sum),
        context.progress,
        fix_alpha=config.has_fixed_alpha,
    )
    return state


def _make_gamma_estimator(
    config: TrainingConfig, objective: FixedKernelObjective, optimizer: Optimizer
) -> GammaEstimator:
    if config.regularization == "evidence_approx":
        return WeightCountGammaEstimator()
    if config.regularization == "evidence_bfgs" and isinstance(optimizer, BFGS):
        return QuasiNewtonGammaEstimator(optimizer)
    refresh_tol = defaults.NEWTON_HESSIAN_REFRESH_TOL if config.uses_newton else 0.0
    return HessianGammaEstimator(objective, optimizer, refresh_tol)


def _refine_in_stages(
    context: TrainingContext, design: Design, config: TrainingConfig, state: TrainingState
) -> TrainingState:
    """Refine `state` on an intermediate sample, if the dataset is large, and then on all rows."""
    dataset = context.dataset
    n_rows = min(
        defaults.INTERMEDIATE_SAMPLE_ROWS, defaults.INTERMEDIATE_SAMPLE_VALUES // dataset.n_features
    )
    if defaults.MAX_DIRECT_FIT_ROWS < 2 * n_rows < len(dataset):
        sample = dataset.sample_batch(n_rows, context.rng)
        # With the weight of the whole dataset, the sample also brings alpha near its final value.
        sample = sample.scale_weights(dataset.weight_sum / sample.weight_sum)
        state = _refine_fit(replace(context, dataset=sample), design, config, state)
    return _refine_fit(context, design, config, state)


def _refine_fit(
    context: TrainingContext, design: Design, config: TrainingConfig, start: TrainingState
) -> TrainingState:
    """Continue the fit `start` on more rows, by quasi-Newton steps of one pass each."""
    objective = FixedKernelObjective(design, context.dataset, context.workers)
    point = Point.from_weights(start.point.weights, objective.compute_loss_and_gradient)
    state = TrainingState(point, start.prior)
    optimizer = LimitedBFGS(lambda vector: vector)
    gamma_estimator: GammaEstimator = HessianGammaEstimator(
        objective, optimizer, defaults.REFINEMENT_REFRESH_TOL_PER_ROW * objective.weight_sum
    )
    # This computes the first Hessian now, so that it preconditions the first steps.
    gamma_estimator.estimate_gammas(state.point, state.prior)
    if config.regularization == "evidence_approx":
        gamma_estimator = WeightCountGammaEstimator()
    tol_factor = np.sqrt(len(context.dataset) / defaults.REFINEMENT_TOL_ROWS)
    criteria = StoppingCriteria(
        config.interval or defaults.REFINEMENT_INTERVAL,
        config.max_iter,
        config.tol * objective.weight_sum * tol_factor,
    )
    maximize_evidence(
        state,
        objective,
        optimizer,
        gamma_estimator,
        criteria,
        context.progress,
        fix_alpha=config.has_fixed_alpha,
    )
    return state


def _fit_with_early_stopping(
    context: TrainingContext, design: Design, config: TrainingConfig
) -> TrainingState:
    training_set, validation_set = context.dataset.split(config.validation_fraction, context.rng)
    objective = FixedKernelObjective(design, training_set, context.workers)
    initial_alpha = defaults.EARLY_STOPPING_INITIAL_ALPHA
    weights = objective.initialize_weights(design.make_prior(initial_alpha))
    point = Point.from_weights(weights, objective.compute_loss_and_gradient)
    state = TrainingState(point, design.make_prior(0.0))
    # All weights share one step length, so the well-determined ones converge first. That ordering
    # is what makes early stopping regularize.
    step_length = 1 / np.median(objective.logistic_curvature + initial_alpha)
    optimizer = BFGS(np.full(len(weights), step_length))
    validation = FixedKernelObjective(design, validation_set, context.workers)
    criteria = config.make_stopping_criteria(training_set.weight_sum)
    train_with_early_stopping(state, objective, validation, optimizer, criteria, context.progress)
    return state
