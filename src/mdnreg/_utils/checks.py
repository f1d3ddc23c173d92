"""Validation of parameters, with errors that name the parameter."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from narwhals.dependencies import is_pandas_series

# The lower bound that stands for "positive". Its reciprocal is still finite.
MIN_POSITIVE = 1e-300


def check_number(
    name: str, value: Any, low: float, *, integer: bool = False, high: float = np.inf
) -> Any:
    """Return `value` as a float, or as an int if `integer`. Require low <= value < high."""
    expected_type = "an integer" if integer else "a number"
    if isinstance(value, bool | np.timedelta64) or not isinstance(
        value, Integral if integer else Real
    ):
        raise TypeError(f"{name} must be {expected_type}, not {value!r}.")
    number = int(value) if isinstance(value, Integral) and integer else float(value)
    if not low <= number < high:
        bounds = "positive" if 0 < low <= MIN_POSITIVE else f"at least {low:g}"
        bounds += f" and below {high:g}" if high < np.inf else ""
        raise ValueError(f"{name} must be {bounds}, not {value!r}.")
    return number


def check_positive(name: str, value: Any, *, high: float = np.inf) -> float:
    return check_number(name, value, MIN_POSITIVE, high=high)


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def check_auto(name: str, value: Any, low: float, *, integer: bool = False) -> Any:
    """Return None if `value` is "auto", and the result of `check_number` otherwise."""
    return None if is_auto(value) else check_number(name, value, low, integer=integer)


def check_choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def broadcast_to_columns(
    name: str, value: Any, n_columns: int, column_names: Sequence[Any] = (), default: Any = None
) -> list[Any]:
    """Expand a per-column option to a list of length `n_columns`.

    `value` is a scalar for all columns, a sequence, or a mapping whose keys are column indices or
    names, as the index of a pandas Series also is. A column that the mapping omits gets `default`.
    """
    if isinstance(value, Mapping) or is_pandas_series(value):
        index_by_key: dict[Any, int] = {index: index for index in range(n_columns)}
        index_by_key |= {key: index for index, key in enumerate(column_names)}
        entries = [default] * n_columns
        for key, entry in _get_items(value):
            if key not in index_by_key:
                raise ValueError(f"{name} names the column {key!r}, which is not in the data.")
            entries[index_by_key[key]] = entry
        return entries
    if not np.asarray(value, dtype=object).ndim:
        return [value] * n_columns
    if len(value) != n_columns:
        raise ValueError(f"{name} has {len(value)} entries, but there are {n_columns} columns.")
    return list(value)


def _get_items(options: Any) -> Any:
    """Return the items of a mapping or a Series. pandas stores None among numbers as NaN."""
    if isinstance(options, Mapping):
        return options.items()
    return options.astype(object).where(options.notna(), None).items()


def get_column_index(name: str, column: Any, column_names: Sequence[str]) -> int:
    """Return the non-negative index of `column`, which is a name or a possibly negative index."""
    if not isinstance(column, str):
        n_columns = len(column_names)
        return check_number(name, column, -n_columns, integer=True, high=n_columns) % n_columns
    if column not in column_names:
        raise ValueError(f"{name} is {column!r}, but the columns are {', '.join(column_names)}.")
    return column_names.index(column)


def check_periods(
    name: str, value: Any, n_columns: int, column_names: Sequence[str] = ()
) -> list[float | None]:
    """Return each column's positive period, or None for a column that is not circular."""
    periods = broadcast_to_columns(name, value, n_columns, column_names)
    return [None if period is None else check_positive(name, period) for period in periods]


def check_n_threads(n_threads: Any) -> int | None:
    return None if n_threads is None else check_number("n_threads", n_threads, 1, integer=True)


def as_generator(name: str, seed: Any) -> np.random.Generator:
    """Convert `seed` to a Generator. None uses fresh entropy, and not NumPy's global state."""
    if isinstance(seed, np.random.RandomState):
        seed = seed.randint(2**32, size=4, dtype=np.uint32)
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"{name} must be a non-negative integer, a Generator, a RandomState or None, "
            f"not {seed!r}."
        ) from None
