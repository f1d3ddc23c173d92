"""Gamma and the log determinant of a network's whole Fisher matrix, from a random sketch of it.

The Kronecker factors treat the layers as independent, so they count a function once for each layer
that can represent it. The sketch keeps the terms between layers. Each of its m rows is the gradient
of a random combination of one sample's channels. In a block, that gradient is delta a^T, so the
Gram matrix of the rows is the sum over blocks of (delta . delta') (a . a'), and the rows themselves
are never formed.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import eigvalsh

from mdnreg._core import mdn as core
from mdnreg._data.dataset import draw_stratified_positions
from mdnreg._mdn.adaptive import defaults
from mdnreg._mdn.adaptive.architecture import Architecture
from mdnreg._mdn.adaptive.curvature import draw_signs
from mdnreg._mdn.adaptive.embedding_trainer import EmbeddingTrainer
from mdnreg._mdn.adaptive.encoded_batch import EncodedBatch
from mdnreg._optimize.prior import Prior
from mdnreg._utils.types import Array


@dataclass(frozen=True)
class JointCurvature:
    """With F in units of the prior: tr(F (I + F)**-1) less the output biases, and log |I + F|."""

    gamma: float
    log_determinant: float

    @classmethod
    def estimate(
        cls,
        architecture: Architecture,
        weights: Array,
        prior: Prior,
        embeddings: EmbeddingTrainer | None,
        batch: EncodedBatch,
        added_variance: Array,
        weight_sum: float,
        n_rows: int,
        rng: np.random.Generator,
        *,
        with_levels: bool,
    ) -> JointCurvature:
        """Use a sketch of `n_rows`, which covers the tables of levels only if `with_levels`."""
        cumulative_weights = np.cumsum(batch.sample_weight[: batch.n_distinct_rows], dtype=float)
        positions = draw_stratified_positions(cumulative_weights[-1], n_rows, rng)
        rows = batch.select_rows(cumulative_weights[:-1].searchsorted(positions), np.float32)
        rows.sample_weight[:] = 1
        widths = np.array([width for width, _ in architecture.block_shapes])
        activations, deltas = np.empty((2, (widths + 1).sum(), n_rows), np.float32)
        core.write_fisher_roots(
            architecture.layout,
            weights.astype(np.float32),
            rows.inputs,
            rows.observations,
            added_variance,
            embeddings.make_state(rows) if embeddings else None,
            signs=draw_signs(architecture.head.n_channels, n_rows, rng),
            activations=activations,
            deltas=deltas,
        )
        offsets, n_layers = np.cumsum(widths + 1), len(architecture.hidden_sizes) + 1
        block_inputs = [rows.inputs, *np.split(activations, offsets)[: n_layers - 1], rows.inputs]
        block_deltas = np.split(deltas.astype(float) * np.sqrt(weight_sum / n_rows), offsets)
        gram = np.zeros((n_rows, n_rows))
        for block, precisions in enumerate(architecture.split_by_block(prior.precisions)):
            delta = block_deltas[block][: len(precisions)]
            if block == n_layers - 1:
                bias_roots, precisions = delta / np.sqrt(precisions[:, -1:]), precisions[:, :-1]
                gram += bias_roots.T @ bias_roots
            precision_ratios = precisions[0, 0] / precisions[:, :1]
            left = delta * np.sqrt(precision_ratios)
            right = block_inputs[block][: precisions.shape[1]] / np.sqrt(precisions[:1].T)
            overlaps = right.T @ right
            if block == 0 and embeddings:
                overlaps += embeddings.compute_prior_covariance(
                    rows.coordinates, with_levels=with_levels
                )
            gram += left.T @ left * overlaps
        gamma, log_determinant = _correct_sketch(eigvalsh(gram, check_finite=False).clip(0))
        bias_values = np.linalg.svdvals(bias_roots) ** 2
        return cls(max(gamma - (bias_values / (1 + bias_values)).sum(), 0), log_determinant)


def _correct_sketch(eigenvalues: Array) -> tuple[float, float]:
    """Return gamma and the log determinant of the matrix whose sketch has these `eigenvalues`.

    By random matrix theory, a sketch of m rows under a prior precision p has the gamma of the
    matrix itself under the precision p kappa, where kappa (1 - gamma / m) = 1. If gamma is too
    close to m for a precision of 1, it is extrapolated as a power of the precision.
    """
    n_rows = len(eigenvalues)
    precisions = np.geomspace(*defaults.SKETCH_PRECISION_GRID)
    ratios = eigenvalues / precisions[:, None]
    gammas = (ratios / (1 + ratios)).sum(axis=1)
    is_reliable = gammas <= defaults.MAX_SKETCH_SATURATION * n_rows
    is_reliable[-2:] = True
    gammas, kappas = gammas[is_reliable], 1 / (1 - gammas[is_reliable] / (n_rows + 1))
    log_precisions = np.log(precisions[is_reliable] * kappas)
    log_determinants = np.log1p(ratios[is_reliable]).sum(axis=1)
    log_determinants -= n_rows * (np.log(kappas) - 1 + 1 / kappas)
    if (distance := log_precisions[0]) <= 0:
        gamma, log_determinant = (
            np.interp(0, log_precisions, v) for v in (gammas, log_determinants)
        )
        return float(gamma), float(log_determinant)
    # The derivative of the log determinant in the log precision is -gamma.
    exponent = np.log(gammas[0] / gammas[1]) / (log_precisions[1] - distance)
    gamma = gammas[0] * np.exp(exponent * distance)
    return float(gamma), float(log_determinants[0] + distance * (gamma + gammas[0]) / 2)
