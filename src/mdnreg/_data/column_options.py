"""What the user has stated about each column, in place of what the schema would infer."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from mdnreg._utils.checks import broadcast_to_columns, check_auto, check_periods, is_auto

UNBOUNDED = (-np.inf, np.inf)


@dataclass(frozen=True)
class ColumnOptions:
    """The checked options of one column. Except for `period`, None means "infer from the data"."""

    period: float | None = None
    resolution: float | None = None
    bounds: tuple[float, float] | None = None
    discrete: bool | None = None
    # Whether a model has found the noise to be smaller than the rounding step.
    is_coarsely_rounded: bool = False


def check_column_options(
    n_columns: int,
    column_names: Sequence[str] = (),
    *,
    period: Any = None,
    resolution: Any = "auto",
    bounds: Any = "auto",
    discrete: Any = "auto",
) -> list[ColumnOptions]:
    """Return the options of each column, from scalars, sequences or mappings."""
    if _is_bounds_pair(bounds):
        bounds = [bounds] * n_columns
    entries = zip(
        check_periods("period", period, n_columns, column_names),
        broadcast_to_columns("resolution", resolution, n_columns, column_names),
        broadcast_to_columns("bounds", bounds, n_columns, column_names, default="auto"),
        broadcast_to_columns("discrete", discrete, n_columns, column_names, default="auto"),
        strict=True,
    )
    return [_check_one_column(*entry) for entry in entries]


def _check_one_column(
    period: float | None, resolution: Any, bounds: Any, discrete: Any
) -> ColumnOptions:
    options = ColumnOptions(
        period,
        check_auto("resolution", 0 if resolution is None else resolution, 0),
        _check_bounds(bounds),
        _check_discrete(discrete),
    )
    if period and (options.discrete or options.bounds not in (None, UNBOUNDED)):
        raise ValueError(
            f"A column with period={period:g} cannot have bounds or be discrete; got "
            f"bounds={bounds!r} and discrete={discrete!r}. Give these options per column."
        )
    if options.discrete and options.resolution == 0:
        raise ValueError(f"discrete=True needs a positive resolution; got {resolution!r}.")
    return options


def _is_bounds_pair(bounds: Any) -> bool:
    return (
        isinstance(bounds, tuple | list | np.ndarray)
        and np.asarray(bounds, dtype=object).shape == (2,)
        and all(bound is None or isinstance(bound, Real) for bound in bounds)
    )


def _check_bounds(bounds: Any) -> tuple[float, float] | None:
    if is_auto(bounds):
        return None
    if bounds is None:
        return UNBOUNDED
    if not _is_bounds_pair(bounds):
        raise TypeError(
            f'bounds must be "auto", None or (low, high), each a number or None; got {bounds!r}.'
        )
    low = -np.inf if bounds[0] is None else float(bounds[0])
    high = np.inf if bounds[1] is None else float(bounds[1])
    if not low < high:
        raise ValueError(f"bounds must have low below high; got {bounds!r}.")
    return low, high


def _check_discrete(discrete: Any) -> bool | None:
    if is_auto(discrete):
        return None
    if not isinstance(discrete, bool | np.bool_):
        raise TypeError(f'discrete must be "auto", True or False; got {discrete!r}.')
    return bool(discrete)
