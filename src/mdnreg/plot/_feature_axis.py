"""The axis of a feature that holds categories, dates, durations or times of day."""

import numpy as np
from matplotlib.axis import Axis
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from mdnreg._data.table.columns import Kind
from mdnreg._data.table.schema import FeatureSchema
from mdnreg._utils.types import Array

# More tick labels would overlap.
MAX_AXIS_LEVELS = 50
# Labels of more characters in total are rotated, since they would not fit side by side.
MAX_HORIZONTAL_CHARACTERS = 50
UNIT_SUFFIXES = {Kind.DURATION: " (seconds)", Kind.TIME: " (hours)"}


def get_level_positions(codes: Array, n_levels: int, name: str) -> Array:
    """Return the coordinate of each of `codes`, or NaN for an unseen level."""
    if n_levels > MAX_AXIS_LEVELS:
        raise ValueError(
            f"feature {name!r} has {n_levels:,} levels, and an axis shows at most "
            f"{MAX_AXIS_LEVELS}. Choose another feature, or use plot.density for one row."
        )
    return np.where(codes < n_levels, codes, np.nan)


def set_feature_axis(axis: Axis, name: str, schema: FeatureSchema) -> None:
    """Set the label and the ticks of an axis whose coordinates are encoded values."""
    axis.set_label_text(name + UNIT_SUFFIXES.get(schema.kind, ""))
    if schema.kind is Kind.CATEGORY:
        labels = list(map(str, schema.levels.values))
        rotation = 90 if sum(map(len, labels)) > MAX_HORIZONTAL_CHARACTERS else 0
        axis.set_ticks(range(len(labels)), labels, rotation=rotation, parse_math=False)
    elif schema.kind is Kind.DATETIME:
        # matplotlib also counts days since 1970-01-01.
        axis.set_major_locator(locator := AutoDateLocator())
        axis.set_major_formatter(ConciseDateFormatter(locator))
