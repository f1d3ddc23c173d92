"""Serialization of the spline tables that margins and transforms share."""

import numpy as np

from mdnreg._margins import TableMargin
from mdnreg._persistence.record import FINITE, POSITIVE, Bounds, Fields, Record

# These contain the normal score of the smallest positive double, and its negative.
NORMAL_SCORE_BOUNDS = -39.0, 39.0
# The spline multiplies ratios of a derivative to a secant's slope, which must not overflow.
MAX_DERIVATIVE_RATIO = 1e305


def write_support(low: float, high: float) -> Fields:
    return {"low": None if np.isinf(low) else low, "high": None if np.isinf(high) else high}


def read_support(record: Record) -> Bounds:
    """Read `low` and `high`, where null stands for no bound."""
    low, high = record.read_optional_number("low"), record.read_optional_number("high")
    low, high = -np.inf if low is None else low, np.inf if high is None else high
    record.require_field(low < high, "low", f"be below high={high}; got {low}")
    return low, high


def write_table(table: TableMargin) -> Fields:
    return {
        "location": table.location,
        "scale": table.scale,
        "knots": table.standardized_knots,
        "latent_values": table.normal_scores,
        "derivatives": table.derivatives,
        **write_support(table.low, table.high),
        "tails": "linear" if table.has_linear_tails else "power_law",
    }


def read_table(record: Record, *, allow_jumps: bool = False) -> TableMargin:
    """Read a spline. If `allow_jumps`, a knot may occur twice."""
    has_linear_tails = record.read_choice("tails", ("power_law", "linear")) == "linear"
    knots = record.read_sorted_floats("knots", None)
    if allow_jumps:
        is_valid = knots[0] < knots[-1] and (knots[2:] > knots[:-2]).all()
        record.require_field(is_valid, "knots", "span a positive length, and occur at most twice")
    else:
        record.require_field((knots[1:] > knots[:-1]).all(), "knots", "be distinct")
    latent_bounds = FINITE if has_linear_tails else NORMAL_SCORE_BOUNDS
    latent = record.read_sorted_floats("latent_values", len(knots), latent_bounds)
    record.require_field((latent[1:] > latent[:-1]).all(), "latent_values", "be distinct")
    low, high = read_support(record)
    table = TableMargin(
        location=record.read_number("location"),
        scale=record.read_number("scale", POSITIVE),
        standardized_knots=knots,
        normal_scores=latent,
        derivatives=record.read_floats("derivatives", (len(knots),), POSITIVE),
        low=low,
        high=high,
        has_linear_tails=has_linear_tails,
    )
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(table.location + table.scale * knots).all()
        rises = np.maximum(table.derivatives[1:], table.derivatives[:-1]) * np.diff(knots)
        is_gradual = (rises / np.diff(latent) < MAX_DERIVATIVE_RATIO).all()
    record.require_field(is_finite, "scale", f"keep the knots finite; got {table.scale}")
    requirement = f"be below {MAX_DERIVATIVE_RATIO:g} times the slope between the adjacent knots"
    record.require_field(is_gradual, "derivatives", requirement)
    return table
