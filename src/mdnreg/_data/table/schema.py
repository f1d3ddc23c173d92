"""The schema of a table, its inference, and the encoding of a table as one number per cell."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdnreg._data.table.columns import Kind, LabelColumn, Level
from mdnreg._data.table.levels import Levels
from mdnreg._data.table.readers import (
    Table,
    get_columns,
    has_category_dtype,
    is_pandas_table,
    read_column,
)
from mdnreg._data.table.unparsed_text import reject_unparsed_text
from mdnreg._utils.arrays import (
    Labels,
    format_column_label,
    get_column_names,
    normalize_labels,
    require_column_order,
)
from mdnreg._utils.caching import PickleFieldsMixin
from mdnreg._utils.types import Indices, Mask

NUMERIC_KINDS = Kind.NUMBER, Kind.BOOLEAN, Kind.EMPTY


@dataclass(frozen=True)
class FeatureSchema:
    """A column's kind, with the levels of a category or the time zone of datetimes."""

    kind: Kind = Kind.NUMBER
    levels: Levels = field(default_factory=Levels)
    time_zone: str | None = None


@dataclass(frozen=True)
class TableSchema(PickleFieldsMixin):
    """`column_labels` are a frame's column labels, or empty if all of them are strings.

    scikit-learn checks only strings. Other labels are usually integers, but may have any type.
    """

    features: tuple[FeatureSchema, ...]
    column_labels: Labels = ()

    @classmethod
    def from_column_count(cls, n_columns: int) -> TableSchema:
        """Return the schema of a numeric array."""
        return cls((FeatureSchema(),) * n_columns)

    @cached_property
    def is_numeric(self) -> bool:
        """Whether a numeric array is its own encoding."""
        return all(feature.kind in NUMERIC_KINDS for feature in self.features)


def infer_table_schema(table: Table, is_categorical: Mask | None, is_active: Mask) -> TableSchema:
    """Return the schema of the rows of `table` that are in `is_active`.

    `is_categorical` marks the categorical columns. If it is None, their dtypes determine them.
    """
    is_numeric_array = isinstance(table, np.ndarray) and table.dtype.kind in "biuf"
    if is_numeric_array and (is_categorical is None or not is_categorical.any()):
        return TableSchema.from_column_count(table.shape[1])
    features = []
    for index, source in enumerate(get_columns(table, keep_dtypes=True)):
        is_declared = (
            has_category_dtype(source) if is_categorical is None else is_categorical[index]
        )
        column = read_column(table, index, source, as_labels=bool(is_declared))
        if not isinstance(column, LabelColumn):
            is_empty = np.isnan(column.values[is_active]).all()
            feature = FeatureSchema(column.kind, time_zone=column.time_zone)
            features.append(FeatureSchema(Kind.EMPTY) if is_empty else feature)
            continue
        levels, row_counts = _count_levels(column, is_active)
        if levels and not is_declared:
            label = format_column_label("X", table, index)
            reject_unparsed_text(label, levels, row_counts)
            if is_categorical is not None:
                raise ValueError(
                    f"{label} holds text, such as {levels[-1]!r:.80}, but is not in "
                    'categorical_features. List it there, or use categorical_features="from_dtype".'
                )
        features.append(FeatureSchema(Kind.CATEGORY if levels else Kind.EMPTY, Levels(levels)))
    return TableSchema(tuple(features), _get_column_labels(table))


def _count_levels(column: LabelColumn, is_active: Mask) -> tuple[list[Level], Indices]:
    """Return the levels of the active rows, numbers before strings and sorted, with row counts."""
    label_counts = np.bincount(column.indices[is_active], minlength=len(column.labels))
    counts: Counter[Level] = Counter()
    for label, count in zip(column.labels, label_counts.tolist(), strict=True):
        if count and label is not None:
            counts[label] += count
    levels: list[Level] = sorted(level for level in counts if not isinstance(level, str))
    levels += sorted(level for level in counts if isinstance(level, str))
    return levels, np.array([counts[level] for level in levels], np.intp)


def _get_column_labels(table: Table) -> Labels:
    labels = get_column_names(table)
    return () if all(isinstance(label, str) for label in labels) else normalize_labels(labels)


def encode_table(table: Table, schema: TableSchema) -> NDArray[Any]:
    """Return `table`, which has the schema's number of columns, as an (n, d) real array.

    A null is NaN, a category is its code in `Levels`, and other values have the unit of their
    `Kind`. A numeric array that needs no encoding is returned as it is.
    """
    if isinstance(table, np.ndarray):
        if schema.is_numeric and table.dtype.kind in "biuf":
            return table
    else:
        if schema.column_labels:
            require_column_order("X", _get_column_labels(table), schema.column_labels)
        # pandas converts a block of columns at once, and does not copy float64.
        if schema.is_numeric and is_pandas_table(table):
            frame = table.to_native()
            if all(dtype.kind in "biuf" for dtype in frame.dtypes):
                return frame.to_numpy(np.float64, na_value=np.nan)
    encoded = np.full(table.shape, np.nan, order="F")
    sources = get_columns(table, keep_dtypes=False)
    for index, (source, feature) in enumerate(zip(sources, schema.features, strict=True)):
        if feature.kind in (Kind.EMPTY, Kind.IDENTIFIER):
            continue
        as_labels = feature.kind is Kind.CATEGORY
        column = read_column(table, index, source, as_labels=as_labels, time_zone=feature.time_zone)
        if isinstance(column, LabelColumn) and as_labels:
            encoded[:, index] = np.array(feature.levels.find_codes(column.labels))[column.indices]
        elif isinstance(column, LabelColumn):
            text = next(label for label in column.labels if isinstance(label, str))
            raise _make_kind_error(table, index, f"text, such as {text!r:.80}", feature.kind)
        elif _are_compatible(column.kind, feature.kind):
            encoded[:, index] = column.values
        elif not np.isnan(column.values).all():
            raise _make_kind_error(table, index, f"{column.kind} values", feature.kind)
    return encoded


def _are_compatible(kind: Kind, expected: Kind) -> bool:
    return kind is expected or (kind in NUMERIC_KINDS and expected in NUMERIC_KINDS)


def _make_kind_error(table: Table, index: int, content: str, expected: Kind) -> TypeError:
    return TypeError(
        f"{format_column_label('X', table, index)} holds {content}, but held {expected} values "
        "during fit. Convert it to the dtype that it had then."
    )
