"""Training of an ensemble with adaptive kernels, by the evidence procedure or early stopping."""

from dataclasses import replace

from mdnreg._mdn.adaptive.config import EnsembleConfig, Hyperparameters
from mdnreg._mdn.adaptive.early_stopping import train_by_early_stopping
from mdnreg._mdn.adaptive.evidence import train_by_evidence
from mdnreg._mdn.adaptive.result import TrainingResult
from mdnreg._mdn.context import TrainingContext
from mdnreg._mdn.level_effects import add_level_effects


def train_ensemble(context: TrainingContext, hyperparameters: Hyperparameters) -> TrainingResult:
    """Configure the ensemble, and train it by the method that `regularization` selects."""
    if not hyperparameters.uses_full_batch:
        config = EnsembleConfig.from_context(context, hyperparameters)
        return train_by_evidence(context, config, hyperparameters)
    # BFGS needs a dense gradient, so categories enter through their effects, not by embeddings.
    context, prediction_inputs, _ = add_level_effects(context)
    is_early_stopping = hyperparameters.regularization == "early_stopping"
    train = train_by_early_stopping if is_early_stopping else train_by_evidence
    result = train(context, EnsembleConfig.from_context(context, hyperparameters), hyperparameters)
    return replace(result, ensemble=replace(result.ensemble, inputs=prediction_inputs))
