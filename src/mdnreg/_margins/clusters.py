"""Distant clusters of a column's values, between which a transform can shorten the empty space."""

import numpy as np

from mdnreg._data.column_statistics import find_inlier_range
from mdnreg._margins import defaults
from mdnreg._utils.types import Array


def find_distant_clusters(values: Array, counts: Array, resolution: float) -> Array:
    """Return the (k, 2) first and last values of each cluster, or no rows if there is only one.

    Clusters are separated by spacings that each exceed the total length of all the clusters. Groups
    of very few rows are outliers, and belong to no cluster. Clusters that are common and moderately
    far apart are not reported, since a model resolves them on the given scale. Without such
    spacings, a compact group of values beyond the inlier range is a cluster.
    """
    clusters = _split_at_gaps(values, counts, resolution)
    return clusters if len(clusters) else _group_outliers(values, counts)


def _group_outliers(values: Array, counts: Array) -> Array:
    low, high = find_inlier_range(values, counts)
    clusters = [(low, high)]
    for is_outside in values < low, values > high:
        group = values[is_outside]
        is_large = counts[is_outside].sum() >= defaults.MIN_OUTLIER_GROUP_ROWS * counts.min()
        if is_large and np.ptp(group) <= defaults.MAX_OUTLIER_GROUP_LENGTH * (high - low):
            clusters.append((group[0], group[-1]))
    return np.array(sorted(clusters)) if len(clusters) > 1 else np.empty((0, 2))


def _split_at_gaps(values: Array, counts: Array, resolution: float) -> Array:
    spacings = np.diff(values)
    n_candidates = min(defaults.MAX_CLUSTER_GAPS, len(spacings) // 2)
    no_clusters = np.empty((0, 2))
    if not n_candidates:
        return no_clusters
    partitioned = np.partition(spacings, -n_candidates)
    largest = np.sort(partitioned[-n_candidates:])
    # Summed upwards, so that an extreme spacing cannot absorb the small ones.
    lengths = partitioned[:-n_candidates].sum() + resolution + np.r_[0, largest[:-1].cumsum()]
    is_gap = (largest > lengths) & (lengths > 0)
    if not is_gap.any():
        return no_clusters
    min_gap, length = largest[is_gap][0], lengths[is_gap][0]
    starts = np.r_[0, np.flatnonzero(spacings >= min_gap) + 1]
    last_indices = np.r_[starts[1:], 0] - 1
    ranges = np.column_stack([values[starts], values[last_indices]])
    sizes = np.add.reduceat(counts, starts)
    is_cluster = sizes >= defaults.MIN_CLUSTER_ROWS * counts.min()
    ranges, sizes = ranges[is_cluster], sizes[is_cluster]
    if len(ranges) < 2:
        return no_clusters
    is_rare = sizes.min() < defaults.RARE_CLUSTER_FRACTION * counts.sum()
    separations = ranges[1:, 0] - ranges[:-1, 1]
    is_far = separations.max() > defaults.FAR_CLUSTER_LENGTHS * length
    return ranges if is_rare or is_far else no_clusters
