"""The lines of `GMCM.summary` that describe the training data, the constraints and the centres."""

import math
import textwrap
from typing import Any

import numpy as np

from mdnreg._data.table.columns import Kind
from mdnreg._data.table.decoding import decode_table
from mdnreg._data.table.formats import ColumnFormat, TableFormat
from mdnreg._gmcm import defaults
from mdnreg._utils.summary import Summary, format_list, summarize_gmcm
from mdnreg._utils.types import Array

LINE_WIDTH = 100
# Larger numbers are written out in full, up to the size at which an exponent is shorter.
SIGNIFICANT_DIGITS = 4
MAX_POSITIONAL_VALUE = 1e15


def build_summary(estimator: Any) -> Summary:
    labels, features = estimator._get_column_labels(), estimator._table_schema.features
    columns = list(zip(labels, features, strict=True))
    constraints = estimator._feasible_set.constraints
    lines = {
        "Categories": format_list(
            f"{len(feature.levels):,} levels for {label}"
            for label, feature in columns
            if feature.levels
        ),
        "Identifiers": format_list(
            f"{label} (not modelled)" for label, entry in columns if entry.kind is Kind.IDENTIFIER
        ),
        "Constraints": format_list(entry.format_formula(labels) for entry in constraints),
    }
    fit_lines = {}
    if (statistics := estimator._statistics) is not None:
        fractions = zip(labels, statistics.missing_fractions, strict=True)
        missing = format_list(f"{value:.1%} of {label}" for label, value in fractions if value)
        penalty = estimator.n_parameters_ * math.log(estimator.effective_sample_size_)
        suffix = "" if estimator._model.has_density else " (of the copula)"
        lines = {"Rows": f"{statistics.n_rows:,}", "Missing": missing or "none"} | lines
        fit_lines["Log likelihood"] = f"{statistics.log_likelihood:,.1f}{suffix}"
        fit_lines["BIC"] = f"{penalty - 2 * statistics.log_likelihood:,.1f}{suffix}"
    data_lines = {label: line for label, line in lines.items() if line}
    text = summarize_gmcm(estimator, data_lines, fit_lines)
    return Summary("\n".join([text, *_format_centres(estimator)]))


def _format_centres(estimator: Any) -> list[str]:
    """Return a paragraph for each of the largest components, from the model's own samples."""
    schema, labels = estimator._table_schema, estimator._get_column_labels()
    n_rows = min(defaults.MAX_CENTRE_ROWS, defaults.MAX_CENTRE_VALUES // len(labels))
    rows = estimator._sample_rows(n_rows, np.random.default_rng(0))
    responsibilities = estimator._compute_responsibilities(rows)
    weights = responsibilities.mean(axis=0)
    listed = np.argsort(-weights, kind="stable")[: defaults.MAX_LISTED_CENTRES]
    listed = np.sort(listed[weights[listed] > 0])
    memberships = np.ascontiguousarray(responsibilities.T[listed])
    centres = np.column_stack(
        [
            _compute_centres(values, memberships, len(feature.levels), period)
            for values, feature, period in zip(
                rows.T, schema.features, estimator._feasible_set.domain.periods, strict=True
            )
        ]
    )
    table_format = TableFormat("numpy", (ColumnFormat("object"),) * len(labels))
    shown = [j for j, feature in enumerate(schema.features) if feature.kind is not Kind.IDENTIFIER]
    centres[:, np.setdiff1d(np.arange(len(labels)), shown)] = np.nan
    values = decode_table(centres, schema, table_format, labels)
    lines = ["Centres of the components (medians, and most probable levels)"]
    for index, centre in zip(listed, values, strict=True):
        entries = [f"{labels[j]}={_format_value(centre[j])}" for j in shown]
        indent = f"  {index:<3} {weights[index]:6.1%}  "
        lines += textwrap.wrap(
            ", ".join(entries),
            LINE_WIDTH,
            initial_indent=indent,
            subsequent_indent=" " * len(indent),
            break_on_hyphens=False,
        )
    if n_unlisted := len(weights) - len(listed):
        lines.append(f"  and {n_unlisted} smaller components")
    return lines


def _compute_centres(values: Array, weights: Array, n_levels: int, period: float | None) -> Array:
    """Return the centre of one column's `values` under each row of the (K, n) `weights`."""
    if n_levels:
        return np.array([np.bincount(values.astype(np.intp), w).argmax() for w in weights], float)
    if period:
        angles = np.angle(weights @ np.exp(2j * np.pi * values / period))
        return angles * period / (2 * np.pi) % period
    order = np.argsort(values)
    cumulative = (row.take(order).cumsum() for row in weights)
    return values[order[[sums.searchsorted(sums[-1] / 2) for sums in cumulative]]]


def _format_value(value: Any) -> str:
    if not isinstance(value, float):
        return str(value).removesuffix(" 00:00:00").replace(" ", "T", hasattr(value, "year"))
    if 10**SIGNIFICANT_DIGITS <= abs(value) < MAX_POSITIONAL_VALUE:
        return f"{value:.0f}"
    return f"{value:.{SIGNIFICANT_DIGITS}g}"
