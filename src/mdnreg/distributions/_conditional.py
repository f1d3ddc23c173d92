"""The distribution of the remaining targets of a mixture, given points or intervals of others."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
lazy from scipy.special import i0e

from mdnreg._utils.types import Array
from mdnreg.distributions import _checks as checks
from mdnreg.distributions._base import Arguments, BaseMixture, select_rows
from mdnreg.distributions._kernel_list import KernelList, build_parameters, concatenate_kernels
from mdnreg.distributions._kernel_splitting import (
    ScoreTable,
    match_moments,
    normalize_log_terms,
    select_splits,
)

# This rule integrates a standard normal over 13 scales to 1e-10.
NODES, NODE_WEIGHTS = np.polynomial.legendre.leggauss(32)
# An interval is cut where the square of the score exceeds its minimum by this much.
MAX_SQUARED_SCORE = 42.0


def check_given(given: Any, n_rows: int, n_targets: int) -> tuple[list[int], Array]:
    """Return the indices of the given targets, and their values as (n, g) or (1, g)."""
    if not isinstance(given, Mapping):
        raise TypeError(
            f"given must be a dict from target indices to values, not {type(given).__name__}."
        )
    indices = checks.check_target_indices("The key of given", given, n_targets)
    if len(indices) == n_targets:
        raise ValueError(f"given must leave at least one of the {n_targets} targets free.")
    columns, result_rows = [], None if n_rows == 1 else n_rows
    for key, entry in given.items():
        values = checks.as_finite_array(name := f"given[{key}]", entry)
        if values.ndim:
            checks.check_non_empty(name, values, n_rows)
            if checks.is_batch(values) or result_rows not in (None, len(values)):
                raise ValueError(
                    f"{name} must be a scalar or have one value for each of the "
                    f"{result_rows or 1} rows, but has shape {values.shape}."
                )
            result_rows = len(values)
        columns.append(values.ravel())
    return indices, np.column_stack(np.broadcast_arrays(*columns))


def condition_kernels(
    mixture: BaseMixture, indices: list[int], lows: Array, highs: Array
) -> Arguments:
    """Return the parameters of the other targets, given that `indices` lie in [lows, highs].

    The ends are (n, g) or (1, g), and equal ends are a point.
    """
    periods = mixture._get_joint_arguments()["periods"]
    n_rows = len(lows) if len(mixture) == 1 else len(mixture)
    free_indices = [j for j in range(len(periods)) if j not in indices]

    def list_kernels(rows: slice) -> KernelList:
        count = rows.stop - rows.start
        kernels = KernelList.from_mixture(mixture if len(mixture) == 1 else mixture[rows], count)
        ends = np.broadcast_to(
            [select_rows(lows, rows), select_rows(highs, rows)], (2, count, len(indices))
        )
        # Points come first, since a kernel is still exactly Gaussian after conditioning on them.
        for j, (low, high) in zip(indices, ends.transpose(2, 0, 1), strict=True):
            if periods[j]:
                _weight_by_angle(kernels, j, low[kernels.rows], periods[j])
            elif (is_point := (low == high)[kernels.rows]).all():
                _fix_target(kernels, j, low[kernels.rows])
            elif is_point.any():
                points = kernels.select(is_point)
                _fix_target(points, j, low[points.rows])
                kernels = concatenate_kernels([points, kernels.select(~is_point)])
        for j, (low, high) in zip(indices, ends.transpose(2, 0, 1), strict=True):
            if (is_interval := (low < high)[kernels.rows]).any():
                subset = kernels.select(is_interval)
                parts = _restrict_target(subset, j, low[subset.rows], high[subset.rows])
                kernels = concatenate_kernels([kernels.select(~is_interval), *parts])
        return kernels.select_variables(free_indices)

    elements_per_row = mixture._weights.shape[1] * max(len(periods) ** 2, len(NODES) // 4)
    shape, cause = (n_rows, len(free_indices)), "The values in given have density 0"
    return build_parameters(list_kernels, shape, elements_per_row, mixture.n_threads, cause)


def _weight_by_angle(kernels: KernelList, j: int, angles: Array, period: float) -> None:
    radius = period / (2 * np.pi)
    concentrations = (radius / kernels.scales[:, j]) ** 2
    half_chords = np.sin((np.fmod(angles, period) - kernels.means[:, j]) / (2 * radius))
    kernels.log_weights -= 2 * concentrations * half_chords**2 + np.log(i0e(concentrations))


def _fix_target(kernels: KernelList, j: int, values: Array) -> None:
    scales = kernels.scales[:, j]
    kernels.fix_score(kernels.get_factors()[:, j], (values - kernels.means[:, j]) / scales, scales)


def _restrict_target(kernels: KernelList, j: int, lows: Array, highs: Array) -> list[KernelList]:
    """Return kernels that approximate `kernels` restricted to an interval of target j."""
    means, scales, factors = kernels.means[:, j], kernels.scales[:, j], kernels.get_factors()
    nearest = np.clip(means, lows, highs)
    modes = (nearest - means) / scales
    radii = MAX_SQUARED_SCORE / (np.hypot(modes, np.sqrt(MAX_SQUARED_SCORE)) + np.abs(modes))
    starts, stops = np.clip((np.array([lows, highs]) - nearest) / scales, -radii, radii)[..., None]
    scores = modes[:, None] + (starts + stops) / 2 + (stops - starts) / 2 * NODES
    with np.errstate(divide="ignore", over="ignore"):
        log_masses = np.log((stops - starts) * NODE_WEIGHTS) - 0.5 * scores**2
    masses, log_probabilities = normalize_log_terms(log_masses)
    kernels = replace(kernels, log_weights=kernels.log_weights + log_probabilities)
    table = ScoreTable(factors[:, j, None], scores[:, None], masses)
    # Another target inherits the skewness in proportion to the cube of its correlation with j.
    squared_slopes = np.delete(np.vecdot(factors, factors[:, j, None]), j, axis=1) ** 2
    variances = np.vecdot(masses, (scores - np.vecdot(masses, scores)[:, None]) ** 2)
    explained = squared_slopes.max(axis=1) * variances
    fractions = explained / np.maximum(explained + 1 - squared_slopes.max(axis=1), 1e-15)
    errors = kernels.compute_weights() * table.measure_non_normality() * fractions**1.5
    is_split = select_splits(kernels.rows, errors)
    whole, split = table.select(~is_split), table.select(is_split)
    return [
        match_moments(kernels.select(~is_split), whole, whole.masses[:, None]),
        match_moments(kernels.select(is_split), split, split.fit_parts()),
    ]
