"""Training of an ensemble by the evidence procedure."""

from functools import partial

import numpy as np

from mdnreg._mdn.adaptive import defaults
from mdnreg._mdn.adaptive.calibration import (
    compute_network_weights,
    discount_unused_parts,
    shrink_scales,
    widen_for_scale_uncertainty,
)
from mdnreg._mdn.adaptive.config import EnsembleConfig, Hyperparameters
from mdnreg._mdn.adaptive.embedding_trainer import EmbeddingTrainer, count_table_rows
from mdnreg._mdn.adaptive.encoded_batch import (
    compute_whitening_matrix,
    make_batch_encoder,
)
from mdnreg._mdn.adaptive.linear_network import add_linear_member, make_linear_network
from mdnreg._mdn.adaptive.model import Ensemble
from mdnreg._mdn.adaptive.network_trainer import NetworkTrainer, QuasiNewtonTrainer
from mdnreg._mdn.adaptive.result import EnsembleState, EvidenceCorrection, TrainingResult
from mdnreg._mdn.adaptive.rounds import run_round
from mdnreg._mdn.adaptive.schedule import LearningRateSchedule
from mdnreg._mdn.adaptive.start import EnsembleStart, Initializer, SingleRoundSchedule
from mdnreg._mdn.context import TrainingContext
from mdnreg._optimize.state import History
from mdnreg._utils.types import Array


def train_by_evidence(
    context: TrainingContext,
    config: EnsembleConfig,
    hyperparameters: Hyperparameters,
    warm_start: EnsembleStart | None = None,
) -> TrainingResult:
    """Train all networks in parallel, one round at a time, on a shared schedule."""
    weight_sum = context.dataset.weight_sum
    sample = context.dataset.sample_batch(config.max_sampled_rows, context.rng)
    batch = make_batch_encoder(context, config)(sample, context.rng)
    del sample
    # Alternate networks get whitened inputs. Neither prior suits all data, and their errors differ.
    uses_whitening = (
        not hyperparameters.uses_full_batch
        and 1 < len(context.inputs) < defaults.MAX_DENSE_FACTOR_SIZE
    )
    transforms = [None, warm_start.whitening if warm_start else None]
    if uses_whitening and not warm_start:
        transforms[1] = compute_whitening_matrix(batch)
    transformed_batches = [batch.transform_inputs(matrix) for matrix in transforms]
    initializer = Initializer.from_batch(batch, config.networks[0].architecture.head, weight_sum)
    trainers = _create_trainers(
        context, config, hyperparameters, initializer, transforms, warm_start
    )
    weight_history: list[Array] = []
    schedule: LearningRateSchedule | SingleRoundSchedule = LearningRateSchedule(
        config.steps_per_round,
        hyperparameters.max_iter,
        hyperparameters.tol,
        weight_sum,
        config.tol_factor,
    )
    if warm_start and warm_start.rate_factor:
        n_steps = min(config.steps_per_round, hyperparameters.max_iter or config.steps_per_round)
        schedule = SingleRoundSchedule(warm_start.rate_factor, n_steps)
    for learning_rate_factors in schedule:
        may_resize = (
            config.is_resizable and learning_rate_factors[0] >= defaults.MIN_RESIZE_RATE_FACTOR
        )
        train = partial(
            NetworkTrainer.run_round,
            learning_rate_factors=learning_rate_factors,
            may_resize=may_resize,
        )
        trainers = run_round(context, config, trainers, train, transformed_batches, transforms)
        log_evidences = np.array([trainer.history[-1]["log_evidence"] for trainer in trainers])
        gammas = np.array([trainer.history[-1]["gamma"] for trainer in trainers])
        weight_history.append(compute_network_weights(log_evidences, gammas, weight_sum))
        mean_gamma = sum(trainer.curvature.gamma for trainer in trainers) / len(trainers)
        schedule.record_round(float(weight_history[-1] @ log_evidences), mean_gamma)
        context.progress()

    networks = [
        trainer.make_network(transforms[index % 2]) for index, trainer in enumerate(trainers)
    ]
    usage = context.workers.map(
        lambda index: trainers[index].measure_kernel_use(transformed_batches[index % 2]),
        range(len(trainers)),
    )
    ensemble = Ensemble(context.inputs, networks, weight_history[-1], config.embeddings.coordinates)
    ensemble = discount_unused_parts(ensemble.remove_unused_coordinates(), usage)
    history, group_names = _average_histories(trainers, np.array(weight_history))
    ensemble = shrink_scales(ensemble, context)
    correction = warm_start.correction if warm_start else None
    if correction is None:
        best = int(np.argmax(log_evidences + defaults.FACTORED_EVIDENCE_BIAS * gammas))
        evidence = trainers[best].compute_evidence(transformed_batches[best % 2])
        correction = EvidenceCorrection.from_evidence(best, trainers[best].history, evidence)
    evidence = correction.apply(trainers[correction.network_index].history)
    if config.has_linear_member:
        linear = make_linear_network(
            initializer.regression, networks[0].architecture, batch, weight_sum
        )
        ensemble, evidence = add_linear_member(ensemble, evidence, *linear, weight_sum)
    ensemble = widen_for_scale_uncertainty(ensemble, evidence.gamma, weight_sum)
    state = EnsembleState([trainer.get_state() for trainer in trainers], transforms[1], correction)
    return TrainingResult(ensemble, history, group_names, schedule.converged, evidence, state)


def _create_trainers(
    context: TrainingContext,
    config: EnsembleConfig,
    hyperparameters: Hyperparameters,
    initializer: Initializer,
    transforms: list[Array | None],
    warm_start: EnsembleStart | None,
) -> list[NetworkTrainer]:
    """Give each trainer its own generator, so that results do not depend on thread scheduling."""
    trainer_type = QuasiNewtonTrainer if hyperparameters.uses_full_batch else NetworkTrainer
    regularization, candidates = hyperparameters.regularization, config.embeddings
    alpha = None if isinstance(regularization, str) else regularization
    counts = count_table_rows(context, candidates) if candidates.n_rows else None
    n_networks, trainers = len((warm_start or config).networks), []
    for index, seed in enumerate(context.rng.integers(2**63, size=n_networks)):
        rng, embeddings = np.random.default_rng(seed), None
        if warm_start:
            start = warm_start.networks[index]
        else:
            network = config.networks[index]
            start = initializer.start_network(network, transforms[index % 2], alpha, rng)
        if counts is not None:
            embeddings = EmbeddingTrainer(
                start.architecture, candidates, counts, context.dataset, config.batch_size, rng
            )
        trainers.append(
            trainer_type(
                context,
                start,
                embeddings,
                config.batch_size,
                regularization,
                rng,
            )
        )
    return trainers


def _average_histories(
    trainers: list[NetworkTrainer], weight_history: Array
) -> tuple[History, list[str]]:
    """Average the trainers' histories. `weight_history` has shape (n_rounds, n_networks).

    Also return the names of the alphas. Each is an unweighted geometric mean over the networks that
    have its group. Before any has it, it takes its first value.
    """

    def stack_values(key: str) -> Array:
        return np.array([[entry[key] for entry in trainer.history] for trainer in trainers]).T

    records = [trainer.alpha_history for trainer in trainers]
    group_names = list(dict.fromkeys(name for rounds in records for name in rounds[-1]))
    alphas = np.array(
        [
            [[entry.get(name, np.nan) for name in group_names] for entry in rounds]
            for rounds in records
        ]
    )
    counts = (~np.isnan(alphas)).sum(axis=0)
    log_alphas = np.nansum(np.log(alphas), axis=0) / np.maximum(counts, 1)
    for index in range(len(counts) - 2, -1, -1):
        log_alpha = np.where(counts[index], log_alphas[index], log_alphas[index + 1])
        log_alphas[index] = log_alpha
    columns = {
        "iteration": stack_values("iteration").max(axis=1),
        "alpha": np.exp(log_alphas),
    }
    for key in "log_evidence", "gamma", "nll":
        columns[key] = (weight_history * stack_values(key)).sum(axis=1)
    rows = zip(*columns.values(), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows], group_names
