"""Regularization by early stopping."""

from mdnreg._optimize import defaults
from mdnreg._optimize.objective import Likelihood
from mdnreg._optimize.optimizers import Optimizer
from mdnreg._optimize.state import StoppingCriteria, TrainingState
from mdnreg._utils.types import Progress


def train_with_early_stopping(
    state: TrainingState,
    objective: Likelihood,
    validation: Likelihood,
    optimizer: Optimizer,
    criteria: StoppingCriteria,
    progress: Progress,
) -> None:
    """Train until the validation loss stops decreasing, and leave its minimizer in `state`."""
    best_point = state.point
    best_loss = validation.compute_loss_and_gradient(state.point.weights)[0]
    n_rounds_without_improvement = 0
    while not state.converged and state.n_iter < criteria.max_iter:
        state.run_steps(optimizer, objective.compute_loss_and_gradient, criteria)
        loss = validation.compute_loss_and_gradient(state.point.weights)[0]
        state.record_round(objective.weight_sum, validation_nll=loss / validation.weight_sum)
        progress()
        n_rounds_without_improvement += 1
        if loss < best_loss:
            best_point, best_loss, n_rounds_without_improvement = state.point, loss, 0
        if n_rounds_without_improvement == defaults.MAX_ROUNDS_WITHOUT_IMPROVEMENT:
            state.converged = True
    state.point = best_point
