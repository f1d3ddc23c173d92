"""The weights of the background kernels, during training and after it.

In training the background makes the loss robust: an outlier costs a bounded amount, and moves no
weight. Afterwards it keeps only the rows that the network has not explained, so that it determines
no variance or quantile that the data do not support.
"""

from dataclasses import replace

import numpy as np

from mdnreg._data.dataset import Batch
from mdnreg._mdn import defaults
from mdnreg._mdn.targets import Target, Targets
from mdnreg._utils.types import Array


def add_training_background(
    columns: tuple[Target, ...], sample: Batch, weight_sum: float
) -> Targets:
    """Return the targets with a background that covers the outliers of `sample`."""
    widths = defaults.BACKGROUND_WIDTHS
    standardized = Targets(columns, np.zeros(1), widths).standardize(sample.y)
    # Each row's largest distance from the midpoint of a support, in half spans.
    radii = np.zeros(len(sample))
    for j, (target, values) in enumerate(zip(columns, standardized.values, strict=True)):
        distances = np.abs(2 * values - target.knots[0] - target.knots[-1]) / target.span
        is_point_mass = np.isin(values, target.point_masses)
        if target.transform is not None:
            is_point_mass = np.isin(sample.y[:, j], target.transform.schema.point_masses)
        radii = np.maximum(radii, np.where(is_point_mass, 0, distances))
    # Each kernel gets the fraction of rows that it covers best. The widest gets none.
    edges = np.r_[defaults.SUPPORT_RADIUS, defaults.BACKGROUND_RADIUS * widths[:-1]]
    observed = np.histogram(radii, edges, weights=sample.sample_weight)[0] / sample.weight_sum
    prior_factors = np.r_[1, defaults.WIDE_BACKGROUND_VARIANCE_FRACTION / widths[1:] ** 2]
    prior = defaults.BACKGROUND_PSEUDO_COUNT / (weight_sum + 1) * prior_factors
    # If every target is circular, one uniform kernel is enough.
    n_kernels = 1 if all(target.family.is_circular for target in columns) else None
    return Targets(columns, (np.r_[observed, 0] + prior)[:n_kernels], widths[:n_kernels])


def remove_background(targets: Targets) -> Targets:
    """Return the targets with background weights that only keep every log density moderate."""
    weights = defaults.MIN_PREDICTIVE_BACKGROUND / targets.background_widths**2
    return replace(targets, background_weights=weights)


def refit_background(targets: Targets, sample: Batch, log_likelihoods: Array) -> Targets:
    """Return the targets with the maximum-likelihood background, less one row for each kernel.

    `log_likelihoods` are those of the network alone on `sample`, on the standard scale. A single
    outlier is no evidence of more, hence the row that is left out.
    """
    log_kernels = targets.compute_log_background_kernels(targets.standardize(sample.y))
    log_ratios = np.clip(log_kernels - log_likelihoods, -700, defaults.MAX_BACKGROUND_LOG_RATIO)
    # The other rows together add a negligible count.
    is_candidate = log_ratios.max(axis=0) > 0
    ratios, row_weights = np.exp(log_ratios[:, is_candidate]), sample.sample_weight[is_candidate]
    counts = targets.background_weights * sample.weight_sum
    for _ in range(defaults.BACKGROUND_EM_STEPS):
        odds = ratios * (counts / sample.weight_sum)[:, None]
        counts = odds / (1 + odds.sum(axis=0)) @ row_weights
    excess = np.where(counts >= defaults.MIN_BACKGROUND_COUNT, counts - 1, 0)
    # The widest kernel only takes outliers that no kernel covers.
    excess[targets.background_widths == defaults.BACKGROUND_WIDTHS[-1]] = 0
    weights = remove_background(targets).background_weights + excess / (sample.weight_sum + 1)
    return replace(targets, background_weights=weights)


def add_edge_kernel(targets: Targets, weight_sum: float) -> Targets:
    """Add a kernel for values just past the training range, which fixed kernels do not reach."""
    if all(target.family.is_circular for target in targets.columns):
        return targets
    weight = defaults.BACKGROUND_PSEUDO_COUNT / (weight_sum + 1)
    return Targets(
        targets.columns,
        np.r_[targets.background_weights, weight],
        np.r_[targets.background_widths, defaults.EDGE_KERNEL_WIDTH],
    )
