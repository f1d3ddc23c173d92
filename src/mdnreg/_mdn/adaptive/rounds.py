"""The rounds of an ensemble's networks, on the threads of this process or where the data are."""

import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from mdnreg._data.dataset import Batch
from mdnreg._mdn.adaptive.config import EnsembleConfig
from mdnreg._mdn.adaptive.encoded_batch import EncodedBatch, make_batch_encoder
from mdnreg._mdn.adaptive.network_trainer import NetworkTrainer, QuasiNewtonTrainer
from mdnreg._mdn.context import TrainingContext
from mdnreg._utils.types import Array

# Trains one network for a round. It must be picklable.
type RoundFunction = Callable[[NetworkTrainer, EncodedBatch], None]


def run_round(
    context: TrainingContext,
    config: EnsembleConfig,
    trainers: list[NetworkTrainer],
    train: RoundFunction,
    batches: list[EncodedBatch],
    transforms: list[Array | None],
) -> list[NetworkTrainer]:
    """Return the trainers after `train`. They are copies, if they were sent to a cluster.

    The trainers alternate between the input `transforms`. They read `batches`, which has an entry
    for each transform, if it holds the whole dataset. Otherwise they share a new sample.
    """
    tasks = [partial(_train_network, train, *entry) for entry in enumerate(trainers)]
    # BFGS reads the dataset itself, and takes only its curvature from the batch.
    is_full_batch = isinstance(trainers[0], QuasiNewtonTrainer)
    if is_full_batch or len(context.dataset) <= config.max_sampled_rows:
        return context.workers.map(operator.call, [partial(task, batches) for task in tasks])
    seed = int(context.rng.integers(2**63))
    prepare = partial(_prepare_batches, make_batch_encoder(context, config), transforms, seed)
    return context.dataset.apply_to_sample(
        config.max_sampled_rows, context.rng, prepare, tasks, context.workers
    )


def _prepare_batches(
    encode: Callable[[Batch, np.random.Generator], EncodedBatch],
    transforms: list[Array | None],
    seed: int,
    sample: Batch,
) -> list[EncodedBatch]:
    batch = encode(sample, np.random.default_rng(seed))
    return [batch.transform_inputs(matrix) for matrix in transforms]


def _train_network(
    train: RoundFunction, index: int, trainer: NetworkTrainer, batches: list[EncodedBatch]
) -> NetworkTrainer:
    train(trainer, batches[index % len(batches)])
    return trainer
