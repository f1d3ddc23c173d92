"""Encoding and validation of the arguments of `GMCM.fit`."""

from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from mdnreg._data.angles import unwrap_columns
from mdnreg._data.chunked_dataset import Chunk, ChunkedDataset
from mdnreg._data.column_options import ColumnOptions, check_column_options
from mdnreg._data.column_ranges import make_training_dataset, validate_training_data
from mdnreg._data.dask import is_dask
from mdnreg._data.schema import require_within_bounds
from mdnreg._data.table.columns import Kind, to_level
from mdnreg._data.table.formats import TableFormat
from mdnreg._data.table.identifiers import are_identifiers, find_first_identifier
from mdnreg._data.table.levels import Levels
from mdnreg._data.table.readers import as_table
from mdnreg._data.table.schema import FeatureSchema, TableSchema
from mdnreg._data.table.validation import encode_training_table
from mdnreg._data.validation import check_columns
from mdnreg._gmcm.fitting.chunked import has_observed_values
from mdnreg._gmcm.fitting.joint import ColumnConfig
from mdnreg._margins import METHODS
from mdnreg._margins.defaults import MAX_RANGE
from mdnreg._utils import arrays
from mdnreg._utils.checks import (
    broadcast_to_columns,
    check_auto,
    check_choice,
    check_number,
    check_periods,
)
from mdnreg._utils.types import Array, Mask


class TrainingData(NamedTuple):
    """The encoded rows of positive weight, and a description of their columns.

    `dataset` has only the columns in `is_modelled`. `ranges` has the extreme values of all columns,
    and `constants` has the value of each constant one, or NaN.
    """

    dataset: ChunkedDataset
    ranges: Array
    schema: TableSchema
    table_format: TableFormat
    is_modelled: Mask
    constants: Array


def read_training_data(
    estimator: Any, X: Any, sample_weight: Any, allows_constants: bool
) -> TrainingData:
    """Check the arguments of `fit`, and record the columns on `estimator`."""
    table = X if is_dask(X) else as_table(X)
    encoded, schema = encode_training_table(table, estimator.categorical_features, sample_weight)
    if is_dask(X):
        table_format = TableFormat.from_column_count(len(schema.features))
    else:
        table_format = TableFormat.from_table(table)
    if not schema.is_numeric:
        is_active = np.asarray(arrays.broadcast_sample_weight(sample_weight, len(encoded)) > 0)
        schema, table_format = _recode_categories(encoded, schema, table_format, is_active)
    dataset = make_training_dataset(estimator, encoded, None, sample_weight)
    if not is_dask(X):
        check_columns(estimator, table, encoded, reset=True)
    ranges = validate_training_data(dataset, table, None, []).X
    is_modelled = np.array([feature.kind is not Kind.IDENTIFIER for feature in schema.features])
    if not is_modelled.any():
        label = arrays.format_column_label("X", table, 0)
        raise ValueError(f"{label} holds identifiers, and X has no other column to model.")
    lows, highs = np.fmin.reduce(ranges), np.fmax.reduce(ranges)
    is_constant = (lows == highs) & bool(allows_constants and (lows < highs).any())
    is_modelled &= ~is_constant
    # A placeholder needs a range too.
    ranges[:, ~is_modelled] = np.arange(len(ranges))[:, None] % 2
    if not is_modelled.all():
        dataset = dataset.transform_chunks(partial(_select_columns, is_modelled))
        dataset.n_features = int(is_modelled.sum())
    if np.isnan(ranges[:, is_modelled]).any(axis=0).all():
        dataset = dataset.filter_rows(has_observed_values)
    arrays.require_enough_rows("X", len(dataset))
    arrays.require_variation("X", table, ranges)
    for j, column in enumerate(ranges.T):
        # The margins accept outliers of any size, so only too small a range is rejected.
        observed_range = arrays.compute_observed_range(column, 1 / MAX_RANGE)
        arrays.require_scale_in_range(
            arrays.format_column_label("X", table, j), min(observed_range, 1.0), MAX_RANGE
        )
    periods = check_periods("period", estimator.period, ranges.shape[1], arrays.get_column_names(X))
    columns = compress(zip(periods, schema.features, strict=True), is_modelled)
    dataset = unwrap_columns(
        dataset, [None if entry.levels else period for period, entry in columns]
    )
    constants = np.where(is_constant, lows, np.nan)
    return TrainingData(dataset, ranges, schema, table_format, is_modelled, constants)


def _select_columns(is_selected: Mask, chunk: Chunk) -> Chunk:
    return replace(chunk, X=chunk.X[:, is_selected])


def _recode_categories(
    encoded: Array, schema: TableSchema, table_format: TableFormat, is_active: Mask
) -> tuple[TableSchema, TableFormat]:
    """Replace identifiers by NaN, and sort ordered levels. `encoded` is modified."""
    features, forms = list(schema.features), list(table_format.columns)
    for j, (feature, form) in enumerate(zip(schema.features, table_format.columns, strict=True)):
        if feature.kind is not Kind.CATEGORY:
            continue
        levels, codes = feature.levels.values, encoded[is_active, j]
        if are_identifiers(codes):
            features[j] = FeatureSchema(Kind.IDENTIFIER)
            forms[j] = replace(form, categories=(), first_identifier=find_first_identifier(levels))
            encoded[is_active, j] = np.nan
        elif form.is_ordered:
            ranks = {to_level(category): rank for rank, category in enumerate(form.categories)}
            ordered = Levels(sorted(levels, key=lambda level: ranks.get(level, len(ranks))))
            features[j] = replace(feature, levels=ordered)
            new_codes = np.array(ordered.find_codes([*levels, None]))
            encoded[is_active, j] = new_codes[np.nan_to_num(codes, nan=-1).astype(np.intp)]
    return replace(schema, features=tuple(features)), replace(table_format, columns=tuple(forms))


def resolve_fit_options(estimator: Any) -> dict[str, Any]:
    """Return the checked options of `fit_copula` that are parameters of `estimator`."""
    return {
        "n_components": check_auto("n_components", estimator.n_components, 1, integer=True),
        "n_init": check_auto("n_init", estimator.n_init, 1, integer=True),
        "max_iter": check_number("max_iter", estimator.max_iter, 1, integer=True),
        "tol": check_number("tol", estimator.tol, 0),
    }


def resolve_column_configs(
    estimator: Any, names: list[str], data: TrainingData, rows_per_weight: float | None
) -> list[ColumnConfig]:
    """Return each modelled column's options, after checking them against its extreme values."""
    n_columns, configs = data.ranges.shape[1], []
    methods = broadcast_to_columns("marginals", estimator.marginals, n_columns, names)
    options = check_column_options(
        n_columns,
        names,
        period=estimator.period,
        bounds=estimator.bounds,
        discrete=estimator.discrete,
    )
    for j, key in enumerate(names or range(n_columns)):
        method, label = "auto" if methods[j] is None else methods[j], f"X column {key!r}"
        if isinstance(method, str):
            check_choice("marginals", method, (*METHODS, "ranks"))
        if not data.is_modelled[j]:
            continue
        if (feature := data.schema.features[j]).kind is Kind.CATEGORY:
            n_levels = len(feature.levels)
            code_options = ColumnOptions(None, 1.0, (0.0, n_levels - 1.0), discrete=True)
            configs.append(ColumnConfig("auto", code_options, label, rows_per_weight, n_levels))
            continue
        if options[j].discrete and not (isinstance(method, str) and method in METHODS):
            raise ValueError(
                f"discrete=True for {label} requires marginals to be one of {METHODS}; "
                f"got {method!r}."
            )
        if bounds := options[j].bounds:
            require_within_bounds(data.ranges[:, j], bounds, label)
        configs.append(ColumnConfig(method, options[j], label, rows_per_weight))
    return configs
