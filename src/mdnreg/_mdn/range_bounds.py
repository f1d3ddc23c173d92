"""Bounds that were inferred from where a target's values stop, and that a trend may pass."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mdnreg._data.schema import MAX_DISCRETE_STEPS
from mdnreg._margins.transform_selection import RegressionSample
from mdnreg._mdn import defaults
from mdnreg._utils.types import Mask
from mdnreg.distributions._schema import ColumnSchema


def find_range_bounds(schema: ColumnSchema) -> Mask:
    """Return whether the low and the high bound rest only on a sharp edge of the values."""
    bounds = np.array([schema.low, schema.high])
    is_rating = schema.high - schema.low <= MAX_DISCRETE_STEPS * schema.step
    if schema.bounds_are_given or is_rating:
        return np.zeros(2, bool)
    return np.isfinite(bounds) & ~np.isin(bounds, [*defaults.NATURAL_BOUNDS, *schema.point_masses])


def release_explained_bounds(
    schema: ColumnSchema, make_sample: Callable[[], RegressionSample]
) -> ColumnSchema:
    """Drop the range bounds of a target whose range is that of a function of the features."""
    is_released = find_range_bounds(schema)
    if not is_released.any():
        return schema
    if (
        make_sample().compute_explained_variance(schema.low, schema.high)
        < defaults.MIN_EXPLAINED_VARIANCE
    ):
        return schema
    low, high = np.where(is_released, [-np.inf, np.inf], [schema.low, schema.high])
    return replace(schema, low=float(low), high=float(high))
