"""The weights of the networks in an ensemble, and corrections of their kernels."""

from dataclasses import replace

import numpy as np
from scipy.special import logsumexp

from mdnreg._mdn.adaptive import defaults
from mdnreg._mdn.adaptive.curvature import KroneckerCurvature
from mdnreg._mdn.adaptive.model import Ensemble, FittedNetwork
from mdnreg._mdn.context import TrainingContext
from mdnreg._utils.types import Array


def compute_network_weights(log_evidences: Array, gammas: Array, weight_sum: float) -> Array:
    """Return weights that sum to 1, and are equal except where the log evidence is clearly lower.

    A network has a low evidence if it missed a mode or overfitted.
    """
    best = log_evidences.argmax()
    tolerance = defaults.EVIDENCE_TOLERANCE_PER_GAMMA * gammas[best]
    deficits = np.maximum(log_evidences[best] - log_evidences - tolerance, 0)
    odds = np.exp(-defaults.EVIDENCE_WEIGHT_SHARPNESS * deficits / weight_sum)
    return odds / odds.sum()


def discount_unused_parts(ensemble: Ensemble, curvatures: list[KroneckerCurvature]) -> Ensemble:
    """Reduce the weights of networks that miss rows, and of kernels that explain none."""
    explained_rows = np.array([curvature.kernel_masses[0].sum() for curvature in curvatures])
    weights = ensemble.network_weights
    best = explained_rows[weights >= weights.mean() / 2].max()
    # The masses are scaled to all the rows, and the tolerance is in sampled rows.
    row_unit = max(1.0, best / defaults.MAX_USAGE_ROWS)
    deficits = (best - explained_rows) / row_unit - defaults.UNEXPLAINED_ROW_TOLERANCE
    weights = weights * np.exp(-np.clip(deficits, 0, defaults.MAX_UNEXPLAINED_ROWS))
    networks = list(map(_discount_unused_kernels, ensemble.networks, curvatures, strict=True))
    return replace(ensemble, networks=networks, network_weights=weights / weights.sum())


def _discount_unused_kernels(
    network: FittedNetwork, curvature: KroneckerCurvature
) -> FittedNetwork:
    """An unused kernel stays wide, and would determine the variance of precise data."""
    head, masses = network.architecture.head, curvature.kernel_masses[0]
    information = curvature.centre_information * head.is_adaptive
    precisions = information.sum(axis=1, keepdims=True) / masses.sum()
    is_wide = (information < defaults.WIDE_KERNEL_PRECISION * precisions * masses).any(axis=0)
    min_rows = np.where(is_wide, defaults.MIN_WIDE_KERNEL_ROWS, defaults.MIN_KERNEL_ROWS)
    is_unused = (masses < min_rows) & head.is_adaptive.all(axis=0)
    if is_unused.all() or not is_unused.any():
        return network
    # For the most precise target, relative to an unused kernel as wide as half the support.
    spans = np.array([[target.span] for target in head.targets.columns])
    noise_variance = 1 / max((precisions * (spans / 2) ** 2).max(), 1)
    factor = defaults.UNUSED_VARIANCE_FRACTION * masses.sum() * noise_variance / is_unused.sum()
    shifts = np.log(np.clip(factor, 1e-15, 1)) * is_unused
    weights = network.weights.copy()
    output_layer = network.architecture.split_by_layer(weights)[-1]
    output_layer[: head.n_kernels - 1, -1] += np.linalg.solve(head.kernel_basis, shifts)[1:]
    return replace(network, weights=weights)


def shrink_scales(ensemble: Ensemble, context: TrainingContext) -> Ensemble:
    """Shrink the kernel scales in proportion to the ensemble's gain in log density.

    Each network's kernels already cover its own error, and averaging the networks adds that
    variance a second time.
    """
    if min(len(context.dataset), context.dataset.weight_sum) < defaults.MIN_SHRINKAGE_ROWS:
        return ensemble
    batch = context.dataset.sample_batch(defaults.SHRINKAGE_SAMPLE_ROWS, context.rng)
    lows, highs, _ = context.targets.to_intervals(*context.targets.split_censored(batch.y))
    log_densities = np.empty((len(ensemble.networks), len(batch)))
    for network, out in zip(ensemble.networks, log_densities, strict=True):
        predictive = replace(
            ensemble, networks=[network], network_weights=np.ones(1)
        ).make_predictive()
        predictive.write_log_density(batch.X, lows, out, highs)
    log_densities = np.maximum(log_densities, defaults.MIN_SHRINKAGE_LOG_DENSITY)
    weights = ensemble.network_weights
    row_gains = logsumexp(log_densities, axis=0, b=weights[:, None]) - weights @ log_densities
    row_gains = np.minimum(row_gains, defaults.MAX_SHRINKAGE_ROW_GAIN)
    gain = np.average(row_gains, weights=batch.sample_weight) / len(ensemble.targets)
    shift = -min(defaults.SHRINKAGE_PER_NAT * gain, defaults.MAX_LOG_SHRINKAGE)
    networks = [_shift_log_scales(network, shift) for network in ensemble.networks]
    return replace(ensemble, networks=networks)


def widen_for_scale_uncertainty(ensemble: Ensemble, gamma: float, weight_sum: float) -> Ensemble:
    """Widen every kernel, as the t distribution does for a scale that few rows determine.

    `gamma` counts the well-determined weights. The split nodes give the t distribution's tails.
    """
    degrees_of_freedom = max(
        weight_sum - 1 - gamma / len(ensemble.targets),
        defaults.MIN_RESIDUAL_ROW_FRACTION * weight_sum,
    )
    shift = np.log1p(defaults.T_QUANTILE_EXCESS / degrees_of_freedom)
    networks = [
        replace(
            _shift_log_scales(network, shift),
            centre_variances=network.centre_variances * np.exp(2 * shift),
        )
        for network in ensemble.networks
    ]
    return replace(ensemble, networks=networks)


def _shift_log_scales(network: FittedNetwork, shift: float) -> FittedNetwork:
    """Add `shift` to every log scale, through the biases of the outputs that kernels share."""
    weights, head = network.weights.copy(), network.architecture.head
    output_layer = network.architecture.split_by_layer(weights)[-1]
    output_layer[np.unique(head.scale_starts), -1] += shift / head.kernel_basis[0, 0]
    return replace(network, weights=weights)
