"""The start of each network of a warm refit, from its fitted weights and its previous prior."""

from dataclasses import replace

import numpy as np

from mdnreg._mdn.adaptive.architecture import SKIP_GROUP_NAMES, Architecture
from mdnreg._mdn.adaptive.model import FittedNetwork
from mdnreg._mdn.adaptive.result import NetworkState
from mdnreg._mdn.adaptive.start import NetworkStart
from mdnreg._mdn.context import TrainingContext
from mdnreg._optimize.prior import Prior
from mdnreg._utils.types import Array


def extend_whitening(matrix: Array | None, n_inputs: int) -> Array | None:
    """Return a whitening matrix for `n_inputs`, which leaves the new inputs unchanged."""
    if matrix is None:
        return None
    extended, n_previous = np.eye(n_inputs + 1), len(matrix) - 1
    extended[:n_previous, :n_previous] = matrix[:-1, :-1]
    return extended


def restore_architecture(network: FittedNetwork, state: NetworkState) -> Architecture:
    """Return the architecture with the groups of the prior that training had."""
    head = replace(network.architecture.head, n_split_columns=state.n_split_columns)
    skip_groups = state.skip_groups if network.architecture.has_skip else None
    return replace(network.architecture, head=head, skip_groups=skip_groups)


def resume_network(
    network: FittedNetwork,
    state: NetworkState,
    context: TrainingContext,
    whitening: Array | None,
    *,
    alpha: float | None,
    resets_pruning: bool,
) -> NetworkStart:
    """Return `network` on the inputs of `context`. Those that are new have zero weights.

    `whitening` is the network's extended input transform, and `alpha` a fixed value for every
    group. If `resets_pruning`, no alpha exceeds its initial value, so that pruned weights can grow.
    """
    previous, weight_sum = restore_architecture(network, state), context.dataset.weight_sum
    n_previous, n_inputs = len(previous.input_columns), len(context.inputs)
    new_skip_groups = np.full(n_inputs - n_previous, len(SKIP_GROUP_NAMES) - 1)
    architecture = replace(
        previous,
        input_columns=context.inputs.columns,
        head=replace(
            previous.head, targets=context.targets, n_rows=min(len(context.dataset), weight_sum)
        ),
        skip_groups=np.r_[state.skip_groups, new_skip_groups] if previous.has_skip else None,
    )

    blocks = previous.split_by_block(network.weights.copy())
    blocks[len(previous.hidden_sizes)][:, -1] = state.output_biases
    for index in [0, -1][: 1 + previous.has_skip]:
        block = np.insert(blocks[index], [n_previous] * (n_inputs - n_previous), 0, axis=1)
        if whitening is not None:
            block[:, :n_inputs] = np.linalg.solve(whitening[:-1, :-1].T, block[:, :n_inputs].T).T
        blocks[index] = block
    weights = np.concatenate([block.ravel() for block in blocks])

    skip = blocks[-1] if architecture.has_skip else None
    prior = architecture.make_prior(weight_sum, alpha, skip_weights=skip)
    if alpha is None:
        prior = _transfer_alphas(prior, architecture, previous, state, resets_pruning)
    return NetworkStart(architecture, weights, prior, network.centre_variances)


def _transfer_alphas(
    initial: Prior,
    architecture: Architecture,
    previous: Architecture,
    state: NetworkState,
    resets_pruning: bool,
) -> Prior:
    previous_alphas = dict(zip(previous.group_names, state.alphas, strict=True))
    pairs = zip(architecture.group_names, initial.alphas, strict=True)
    alphas = np.array([previous_alphas.get(name, alpha) for name, alpha in pairs])
    if resets_pruning:
        alphas = np.minimum(alphas, initial.alphas)
    return replace(initial, alphas=alphas, min_alpha=np.minimum(initial.min_alpha, alphas))
