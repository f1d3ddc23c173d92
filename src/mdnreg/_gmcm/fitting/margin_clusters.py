"""Clusters that only a margin separates, to which the copula's likelihood is indifferent.

The search starts from them, so that its components are the groups that a histogram shows.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from mdnreg._gmcm.fitting import defaults
from mdnreg._gmcm.latent import LatentMixture
from mdnreg._margins import Margin
from mdnreg._margins.table import TableMargin
from mdnreg._margins.transform import ColumnTransform
from mdnreg._utils.types import Array

QUANTILE_SCORES = ndtri(np.linspace(0, 1, defaults.N_MARGIN_CELLS + 1)[1:-1])


def find_antimodes(margin: Margin, min_probability: float) -> tuple[Array, float]:
    """Return the sorted values at which the density has a deep minimum, and the deepest's depth.

    Each has `min_probability` on both sides. The depth is the factor by which the density rises on
    the side where it rises less.
    """
    if isinstance(margin, ColumnTransform) and not len(margin.schema.point_masses):
        table = None if margin.schema.is_discrete or margin.schema.period else margin.warp
    else:
        table = margin if isinstance(margin, TableMargin) else None
    if table is None:
        return np.empty(0), 0.0
    # The cells between quantiles are equally probable, so a width is a reciprocal density.
    quantiles = table.inverse(QUANTILE_SCORES) / 2
    widths, padding = np.diff(quantiles), int(min_probability * defaults.N_MARGIN_CELLS)
    cuts, max_depth, segments = [], 0.0, [(0, len(widths))]
    while segments:
        start, stop = segments.pop()
        if stop - start <= 2 * padding:
            continue
        part = widths[start:stop]
        left_minima = np.minimum.accumulate(part)
        mode_widths = np.maximum(left_minima, np.minimum.accumulate(part[::-1])[::-1])
        with np.errstate(all="ignore"):
            depths = (part / mode_widths)[padding : len(part) - padding]
        if (depth := float(depths.max())) >= defaults.MIN_ANTIMODE_DEPTH:
            cell, max_depth = start + padding + int(depths.argmax()), max(max_depth, depth)
            cuts.append(quantiles[cell] + quantiles[cell + 1])
            segments += [(start, cell), (cell + 1, stop)]
    return np.sort(cuts), max_depth


def create_initial_clusters(
    X: Array, sample_weight: Array, margins: Sequence[Margin], max_clusters: int
) -> LatentMixture | None:
    """Return independent, well separated components for the cells between the margins' antimodes.

    Columns are added, from the deepest antimode on, while they give few cells and none too small.
    """
    min_probability = defaults.MIN_CLUSTER_ROWS / float(sample_weight.sum())
    min_probability = max(min_probability, defaults.MIN_CLUSTER_PROBABILITY)
    antimodes = [find_antimodes(margin, min_probability) for margin in margins]
    columns: list[int] = []
    initial_clusters = None
    candidates = [j for j, (cuts, _) in enumerate(antimodes) if len(cuts)]
    for j in sorted(candidates, key=lambda j: -antimodes[j][1])[: defaults.MAX_CLUSTER_COLUMNS]:
        trial = [*columns, j]
        rows = np.flatnonzero(~np.isnan(X[:, trial]).any(axis=1))
        sides = [antimodes[i][0].searchsorted(X[rows, i]) for i in trial]
        shape = [len(antimodes[i][0]) + 1 for i in trial]
        cells, indices = np.unique(np.ravel_multi_index(sides, shape), return_inverse=True)
        probabilities = np.bincount(indices, sample_weight[rows] / sample_weight[rows].sum())
        is_kept = probabilities >= min_probability
        if 1 < is_kept.sum() <= max_clusters and probabilities @ ~is_kept < min_probability:
            columns, means = trial, np.zeros((is_kept.sum(), X.shape[1]))
            means[:, trial] = np.transpose(np.unravel_index(cells[is_kept], shape))
            covariances = np.tile(np.eye(X.shape[1]), (len(means), 1, 1))
            weights = probabilities[is_kept] / probabilities[is_kept].sum()
            initial_clusters = LatentMixture(
                weights, defaults.CLUSTER_SEPARATION * means, covariances
            )
    return initial_clusters and initial_clusters.standardize_margins()
