"""Training of an ensemble by BFGS with early stopping."""

import numpy as np

from mdnreg._mdn.adaptive import defaults
from mdnreg._mdn.adaptive.architecture import Architecture
from mdnreg._mdn.adaptive.config import EnsembleConfig, Hyperparameters
from mdnreg._mdn.adaptive.encoded_batch import FullBatchLikelihood
from mdnreg._mdn.adaptive.model import Ensemble, FittedNetwork
from mdnreg._mdn.adaptive.result import TrainingResult
from mdnreg._mdn.context import TrainingContext
from mdnreg._optimize.early_stopping import train_with_early_stopping
from mdnreg._optimize.optimizers import BFGS, Point
from mdnreg._optimize.state import StoppingCriteria, TrainingState


def train_by_early_stopping(
    context: TrainingContext, config: EnsembleConfig, hyperparameters: Hyperparameters
) -> TrainingResult:
    """Train the standard network of section 1.1, with no prior and no weight uncertainty."""
    states, networks = [], []
    for architecture in (network.architecture for network in config.networks):
        state = _train_network(context, architecture, hyperparameters)
        states.append(state)
        networks.append(FittedNetwork.from_weights(architecture, state.point.weights, None, None))
    ensemble = Ensemble(context.inputs, networks, np.full(len(networks), 1 / len(networks)))
    converged = all(state.converged for state in states)
    return TrainingResult(
        ensemble, states[0].history, networks[0].architecture.group_names, converged
    )


def _train_network(
    context: TrainingContext, architecture: Architecture, hyperparameters: Hyperparameters
) -> TrainingState:
    """Train one network on its own random split into training and validation rows."""
    training, validation = (
        FullBatchLikelihood(architecture, dataset, context)
        for dataset in context.dataset.split(hyperparameters.validation_fraction, context.rng)
    )
    weights = architecture.initialize_weights(context.rng)
    state = TrainingState(
        Point.from_weights(weights, training.compute_loss_and_gradient),
        architecture.make_prior(training.weight_sum, alpha=0.0),
    )
    optimizer = BFGS(np.full(len(weights), 1 / training.weight_sum))
    tol = defaults.EARLY_STOPPING_TOL if hyperparameters.tol is None else hyperparameters.tol
    criteria = StoppingCriteria(
        interval=defaults.EARLY_STOPPING_INTERVAL,
        max_iter=hyperparameters.max_iter or defaults.EARLY_STOPPING_MAX_ITER,
        tol=training.weight_sum * tol,
    )
    train_with_early_stopping(state, training, validation, optimizer, criteria, context.progress)
    return state
