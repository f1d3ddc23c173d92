"""Inference of a column's schema from its values and the options that the user gave."""

import numpy as np

from mdnreg._data.bounds import infer_bounds
from mdnreg._data.column_options import ColumnOptions
from mdnreg._data.column_statistics import (
    compute_quantiles,
    detect_point_masses,
    detect_resolution,
)
from mdnreg._utils.types import Array, Mask
from mdnreg.distributions._schema import LATTICE_TOLERANCE, ColumnSchema

# A column on a lattice is discrete if its central 98% spans at most this many steps, as ratings do.
# A finer lattice is the rounding of a measurement.
MAX_DISCRETE_STEPS = 25
# Non-negative integers are counts, and are discrete up to this many steps.
MAX_COUNT_STEPS = 2000
# The resolution of a discrete column is read from its repeated values if they have this fraction of
# the weight, so that a stray value is reported and does not refine the lattice.
MIN_REPEATED_FRACTION = 0.9


def infer_schema(
    values: Array,
    counts: Array,
    options: ColumnOptions,
    label: str,
    *,
    censored_values: tuple[Array, Array] | None = None,
) -> ColumnSchema:
    """Return the schema of a column from its sorted unique values, of which there are two or more.

    `censored_values` holds the recorded values of the left-censored and the right-censored rows.
    `label` names the column in errors.
    """
    resolution, offset, is_discrete = _infer_lattice(values, counts, options, label)
    is_rounded = bool(resolution) and not (is_discrete or options.period)
    point_masses = values[detect_point_masses(counts, includes_heaps=is_rounded)]
    if options.period:
        return ColumnSchema(options.period, resolution, point_masses=point_masses)
    step = resolution if is_discrete else 0.0
    if options.bounds:
        require_within_bounds(values[[0, -1]], options.bounds, label)
        low, high = options.bounds
    else:
        low, high = infer_bounds(values, counts, point_masses, resolution, is_discrete)
        if censored_values:
            low, high = _release_censored_bounds(low, high, *censored_values)
    if is_discrete:
        steps = (np.array([low, high]) - offset) / step
        indices = np.ceil(steps[0] - LATTICE_TOLERANCE), np.floor(steps[1] + LATTICE_TOLERANCE)
        low, high = (offset + index / (1 / step) for index in indices)
    else:
        # A density has no value on its bound, so a value that is observed there has a probability.
        point_masses = np.union1d(point_masses, values[(values == low) | (values == high)])
    return ColumnSchema(
        None,
        resolution,
        is_discrete,
        offset,
        float(low),
        float(high),
        point_masses,
        bounds_are_given=options.bounds is not None,
        discrete_is_given=bool(options.discrete),
    )


def require_within_bounds(values: Array, bounds: tuple[float, float], label: str) -> None:
    """Raise an error that shows the first of `values` outside `bounds`."""
    low, high = bounds
    for value in values[(values < low) | (values > high)][:1]:
        raise ValueError(
            f"{label} contains {value:.15g}, which is outside bounds=({low:g}, {high:g})."
        )


def require_multiples(values: Array, resolution: float, label: str) -> None:
    """Raise an error that shows the first of `values` that is not a multiple of `resolution`."""
    for value in values[~is_on_lattice(values, resolution, 0.0)][:1]:
        raise ValueError(
            f"{label} contains {value:.15g}, which is not a multiple of the resolution "
            f"{resolution:g}, as discrete=True requires."
        )


def _infer_lattice(
    values: Array, counts: Array, options: ColumnOptions, label: str
) -> tuple[float, float, bool]:
    """Return the resolution, the offset of the lattice, and whether the column is discrete."""
    resolution = options.resolution
    if options.discrete:
        resolution = resolution or _detect_discrete_resolution(values, counts)
        require_multiples(values, resolution, label)
        return resolution, 0.0, True
    if resolution is None:
        resolution = _round_resolution(detect_resolution(values))
    if options.period or options.discrete is not None or not resolution:
        return resolution, 0.0, False
    low, median, high = compute_quantiles(values, counts, [0.01, 0.5, 0.99])
    offset = 0.0 if is_on_lattice(median, resolution, 0.0) else float(median)
    is_count = resolution == 1 and not offset and values[0] >= 0
    max_steps = MAX_COUNT_STEPS if is_count else MAX_DISCRETE_STEPS
    is_fine = high - low > max_steps * resolution and not options.is_coarsely_rounded
    # A few untied values lie on some lattice by chance.
    if (
        is_fine
        or not (is_count or counts.max() > 1)
        or not is_on_lattice(values, resolution, offset).all()
    ):
        return resolution, 0.0, False
    return resolution, offset, True


def _detect_discrete_resolution(values: Array, counts: Array) -> float:
    """Return the step of a column that is stated to be discrete: 1 unless the data show another."""
    is_integer, is_repeated = values == np.rint(values), counts > counts.min()
    for is_typical in is_integer, is_repeated:
        if is_typical.sum() > 1 and counts @ is_typical >= MIN_REPEATED_FRACTION * counts.sum():
            values = values[is_typical]
            break
    resolution = _round_resolution(detect_resolution(values))
    return resolution if resolution and is_on_lattice(values, resolution, 0.0).all() else 1.0


def _round_resolution(resolution: float) -> float:
    """Remove the error of the subtraction that found it, so that 0.1 is exactly 0.1."""
    rounded = float(f"{resolution:.2g}")
    return rounded if abs(rounded - resolution) <= LATTICE_TOLERANCE * resolution else resolution


def is_on_lattice(values: Array, resolution: float, offset: float) -> Mask:
    steps = (values - offset) / resolution
    return np.abs(steps - np.rint(steps)) <= LATTICE_TOLERANCE


def _release_censored_bounds(
    low: float, high: float, upper_limits: Array, lower_limits: Array
) -> tuple[float, float]:
    """Drop inferred bounds that censoring may have caused, or that it contradicts.

    Values stop at a detection limit or at the end of a study although the true values do not. Only
    a bound of 0 that no censored value reaches is kept on such a side.
    """
    limits = np.r_[upper_limits, lower_limits]
    if len(upper_limits) or (limits < low).any():
        low = 0.0 if low >= 0 and (upper_limits > 0).all() and (limits >= 0).all() else -np.inf
    if len(lower_limits) or (limits > high).any():
        high = np.inf
    return low, high
