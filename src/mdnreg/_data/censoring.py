"""Validation of the `censored` argument, which marks targets that are only bounded on one side."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mdnreg._data.dask import collect_rows
from mdnreg._utils import arrays
from mdnreg._utils.types import Array


def check_censored(
    censored: ArrayLike, y: Any, shape: tuple[int, int], periods: Sequence[float | None]
) -> Array | None:
    """Return flags of the targets' (n, c) `shape`, or None if no value is censored.

    A flag is 1 where the true value is above y, -1 where it is below, and otherwise 0. `y` only
    supplies the names of its columns.
    """
    names, expected_names = arrays.get_column_names(censored), arrays.get_column_names(y)
    if names != expected_names and set(names) & set(expected_names):
        raise ValueError(f"censored has the columns {names}, but y has {expected_names}.")
    flags = arrays.as_float_array("censored", collect_rows(censored))
    if flags.shape != shape and not (shape[1] == 1 and flags.shape == shape[:1]):
        raise ValueError(f"censored must have the shape of y, {shape}; got {flags.shape}.")
    flags = flags.reshape(shape)
    for row, column in np.argwhere((flags != 0) & (np.abs(flags) != 1))[:1].tolist():
        raise ValueError(
            f"censored must be True, False, 1, 0 or -1; got {flags[row, column]:g} in row {row} "
            f"for {arrays.format_column_label('y', y, column)}."
        )
    for column in np.flatnonzero(flags.any(axis=0)).tolist():
        if periods[column]:
            raise ValueError(
                f"censored marks values of {arrays.format_column_label('y', y, column)}, which has "
                f"period={periods[column]:g}. An angle is neither above nor below another."
            )
    return flags if flags.any() else None
