"""Validation of the `given` argument of `GMCM.sample`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from narwhals.dependencies import is_into_dataframe, is_pandas_series

from mdnreg._data.table.columns import Kind, is_null
from mdnreg._data.table.readers import as_table
from mdnreg._data.table.schema import FeatureSchema, TableSchema, encode_table
from mdnreg._gmcm.constraints.enforcement import FeasibleSet
from mdnreg._gmcm.constraints.relations import Constraint, Ordering
from mdnreg._gmcm.domain import ColumnDomain
from mdnreg._mdn.range_bounds import find_range_bounds
from mdnreg._utils.arrays import get_column_names
from mdnreg._utils.checks import broadcast_to_columns
from mdnreg._utils.types import Array


def encode_condition(
    given: Any,
    schema: TableSchema,
    labels: Sequence[Any],
    feasible_set: FeasibleSet,
    *,
    has_labels: bool,
) -> Array:
    """Return `given` as a (1, d) encoded row. Raise an error unless its probability is positive.

    Unless the training table `has_labels`, a frame is read by position.
    """
    row, entries = np.full((1, len(labels)), np.nan), _list_entries(given, labels, has_labels)
    for j, (value, feature) in enumerate(zip(entries, schema.features, strict=True)):
        shown = value.item() if isinstance(value, np.number | np.str_) else value
        prefix = f"given has {shown!r:.80} in column {labels[j]!r}"
        # A row of the data may be passed as it is, with its identifier.
        if is_null(value) or (feature.kind is Kind.IDENTIFIER and not isinstance(given, Mapping)):
            continue
        row[0, j] = _encode_value(value, feature, prefix)
        _require_possible_value(row[0, j], feasible_set.domain.columns[j], prefix)
    require_constraints(row, feasible_set.constraints, labels)
    return row


def _list_entries(given: Any, labels: Sequence[Any], has_labels: bool) -> list[Any]:
    """Return one entry for each column, which is null unless the column is given."""
    if is_into_dataframe(given):
        if len(table := as_table(given)) != 1:
            raise ValueError(f"given must have one row; got {len(table)}.")
        entries = [table.item(0, j) for j in range(table.shape[1])]
        given = dict(zip(get_column_names(table), entries, strict=True)) if has_labels else entries
    elif not (isinstance(given, Mapping) or is_pandas_series(given)):
        is_array = isinstance(given, np.ndarray)
        row = given if is_array else np.asarray(given, dtype=object)
        if row.shape not in ((len(labels),), (1, len(labels))):
            raise ValueError(
                f"given must be a dict, or a row of {len(labels)} values with NaN in the columns "
                f"to draw; got shape {row.shape}."
            )
        return list(row.ravel())
    return broadcast_to_columns("given", given, len(labels), labels)


def _encode_value(value: Any, feature: FeatureSchema, prefix: str) -> float:
    if feature.kind is Kind.IDENTIFIER:
        raise ValueError(f"{prefix}, which holds identifiers and is not modelled.")
    try:
        cell = np.fromiter([value], object).reshape(1, 1)
        number = float(encode_table(cell, TableSchema((feature,)))[0, 0])
    except TypeError:
        raise TypeError(f"{prefix}, which takes one {feature.kind} value.") from None
    if feature.kind is Kind.CATEGORY and number == len(feature.levels):
        raise ValueError(f"{prefix}, but its levels are {list(feature.levels.values)!r:.200}.")
    if np.isinf(number):
        raise ValueError(f"{prefix}, which must be finite.")
    return number


def _require_possible_value(value: float, domain: ColumnDomain, prefix: str) -> None:
    is_beyond = np.array([value < domain.low, value > domain.high]) & (not domain.schema.period)
    # The density is positive beyond a bound that only marks the end of the training range.
    if (is_beyond & ~find_range_bounds(domain.schema)).any():
        raise ValueError(
            f"{prefix}, which has probability 0 outside its bounds ({domain.low:g}, "
            f"{domain.high:g}). If the value is possible, fit with wider bounds."
        )
    if domain.schema.is_discrete and not domain.is_on_lattice(np.array(value)):
        raise ValueError(
            f"{prefix}, which has probability 0, since the column is discrete in steps of "
            f"{domain.schema.step:g}. If the value is possible, fit with discrete=False."
        )


def require_constraints(
    rows: Array, constraints: Sequence[Constraint], labels: Sequence[Any]
) -> None:
    """Raise an error that describes the first constraint that `rows` violate."""
    for constraint in constraints:
        if constraint.find_violations(rows).any():
            kind = "ordering" if isinstance(constraint, Ordering) else "equation"
            raise ValueError(
                f"given has probability 0: it contradicts the {kind} "
                f"{constraint.format_formula(labels)}, which every training row satisfies."
            )
