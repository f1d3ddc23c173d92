"""The correspondence between the columns and levels of two fits."""

from dataclasses import replace
from typing import Any

import numpy as np

from mdnreg._data.chunked_dataset import Chunk
from mdnreg._data.table.columns import Kind
from mdnreg._data.table.schema import NUMERIC_KINDS, TableSchema
from mdnreg._utils.arrays import Labels, format_column_label, get_column_names, normalize_labels
from mdnreg._utils.types import Indices

REMEDY = "Pass the columns of the previous fit, or set warm_start=False."

# For each categorical column, the previous code of each current level. A new level has the code of
# an unseen one.
type PreviousCodes = dict[int, Indices]


def require_same_columns(
    name: str, data: Any, n_columns: int | None, previous_labels: Labels, n_previous: int
) -> None:
    """Raise ValueError unless `data` has the previous columns. An array has only their count."""
    labels = normalize_labels(get_column_names(data))
    if labels and previous_labels and labels != previous_labels:
        added = [label for label in labels if label not in previous_labels]
        missing = [label for label in previous_labels if label not in labels]
        problems = [f"has the new columns {added}"] * bool(added)
        problems += [f"lacks the columns {missing}"] * bool(missing)
        order = f"has the columns {list(labels)}, but had the order {list(previous_labels)}"
        raise ValueError(
            f"With warm_start=True, {name} {' and '.join(problems) or order}. {REMEDY}"
        )
    if n_columns not in (None, n_previous):
        raise ValueError(
            f"With warm_start=True, {name} has {n_columns} column(s), but had {n_previous}. "
            f"{REMEDY}"
        )


def require_same_kinds(X: Any, schema: TableSchema, previous: TableSchema) -> None:
    """Raise TypeError if a column that had values now has values of another kind."""
    for column, (new, old) in enumerate(zip(schema.features, previous.features, strict=True)):
        kinds = {new.kind, old.kind} - {Kind.EMPTY}
        if len(kinds) > 1 and not kinds.issubset(NUMERIC_KINDS):
            raise TypeError(
                f"With warm_start=True, {format_column_label('X', X, column)} holds {new.kind} "
                f"values, but held {old.kind} values. {REMEDY}"
            )


def find_previous_codes(schema: TableSchema, previous: TableSchema) -> PreviousCodes | None:
    """Return None if a column had no values in just one of the two fits."""
    codes = {}
    for column, (new, old) in enumerate(zip(schema.features, previous.features, strict=True)):
        if (new.kind is Kind.EMPTY) != (old.kind is Kind.EMPTY):
            return None
        if new.levels:
            codes[column] = np.array(old.levels.find_codes(new.levels.values), np.intp)
    return codes


def recode_features(codes: PreviousCodes, X: Any) -> Any:
    """Return `X` with the previous code of each level."""
    X = X.astype(np.float64) if codes else X
    for column, previous_codes in codes.items():
        is_observed = ~np.isnan(X[:, column])
        # A row of zero weight may have the code of an unseen level.
        levels = X[is_observed, column].astype(np.intp)
        X[is_observed, column] = previous_codes.take(levels, mode="clip")
    return X


def recode_chunk(codes: PreviousCodes, chunk: Chunk) -> Chunk:
    return replace(chunk, X=recode_features(codes, chunk.X))
