"""Columns that take a few irregularly spaced values, such as list prices and logs of counts."""

import numpy as np

from mdnreg._data.excess_ties import MAX_SPACING_RATIO, MIN_EXCESS_RATIO, find_lattice_steps
from mdnreg._data.schema import MAX_DISCRETE_STEPS
from mdnreg._utils.types import Array

# Values of at least this many rows must hold this fraction of the rows. Rounded measurements leave
# more of their rows in rarer values.
MIN_REPEAT_COUNT = 4
MIN_REPEATED_FRACTION = 0.75
# Bounds the size of a margin's table. The most frequent values are kept.
MAX_REPEATED_VALUES = 1000


def find_repeated_values(x: Array, resolution: float) -> Array:
    """Return the sorted repeated values of `x` if they make up most of it, and else none.

    Rounding explains repeats that the adjacent multiples of `resolution` share. Among many values,
    those multiples may have been transformed, as when a measurement is given as its logarithm.
    """
    values, counts = np.unique(x, return_counts=True)
    if counts @ (counts >= MIN_REPEAT_COUNT) < MIN_REPEATED_FRACTION * len(x):
        return values[:0]
    is_step = np.diff(values / 2) < MAX_SPACING_RATIO * resolution / 2
    if len(values) > MAX_DISCRETE_STEPS:
        is_step = find_lattice_steps(np.diff(values / 2), resolution / 2)
    if counts @ (counts - 1) <= MIN_EXCESS_RATIO * (counts[1:] * counts[:-1]) @ is_step:
        return values[:0]
    order = np.argsort(-counts, kind="stable")[:MAX_REPEATED_VALUES]
    return np.sort(values[order[counts[order] > 1]])
