"""Serialization of column schemas, and of the transforms that combine one with a table."""

import numpy as np

from mdnreg._margins import TableMargin
from mdnreg._margins.transform import ColumnTransform
from mdnreg._persistence.record import FINITE, POSITIVE, Fields, Record
from mdnreg._persistence.tables import read_support, read_table, write_support, write_table
from mdnreg._utils.types import Array
from mdnreg.distributions._schema import LATTICE_TOLERANCE, ColumnSchema

# The core multiplies by the inverse of a discrete column's resolution, which must be finite.
DISCRETE_RESOLUTION = 1e-300, 1e300


def write_schema(schema: ColumnSchema) -> Fields:
    return {
        "period": schema.period,
        "resolution": float(schema.resolution),
        "is_discrete": bool(schema.is_discrete),
        "offset": float(schema.offset),
        **write_support(schema.low, schema.high),
        "point_masses": schema.point_masses,
        "bounds_are_given": bool(schema.bounds_are_given),
        "discrete_is_given": bool(schema.discrete_is_given),
    }


def read_schema(record: Record) -> ColumnSchema:
    is_discrete, (low, high) = record.read_field("is_discrete", bool), read_support(record)
    schema = ColumnSchema(
        period=record.read_optional_number("period", POSITIVE),
        resolution=record.read_number(
            "resolution", DISCRETE_RESOLUTION if is_discrete else (0.0, FINITE[1])
        ),
        is_discrete=is_discrete,
        offset=record.read_number("offset"),
        low=low,
        high=high,
        point_masses=record.read_floats("point_masses", (None,), allow_empty=True),
        bounds_are_given=record.read_field("bounds_are_given", bool),
        discrete_is_given=record.read_field("discrete_is_given", bool),
    )
    masses = schema.point_masses
    record.require_field((masses[1:] > masses[:-1]).all(), "point_masses", "be strictly ascending")
    # A recorded discrete value may differ from the bound's lattice point by rounding error.
    tolerance = LATTICE_TOLERANCE * schema.step
    is_outside = (masses < low - tolerance) | (masses > high + tolerance)
    _reject_values(record, "point_masses", masses[is_outside], f"lie between {low} and {high}")
    record.require_field(
        is_discrete or not schema.discrete_is_given,
        "discrete_is_given",
        "be false, since is_discrete is false",
    )
    record.require_field(
        schema.period is None or not (is_discrete or low > -np.inf or high < np.inf),
        "period",
        f"be null for a discrete or bounded column; got {schema.period}",
    )
    if is_discrete:
        for name, values in ("low", [low]), ("high", [high]), ("point_masses", masses):
            _require_on_lattice(record, name, np.array(values), schema)
    return schema


def _require_on_lattice(record: Record, name: str, values: Array, schema: ColumnSchema) -> None:
    """Check that the finite `values` are `offset` plus a multiple of `resolution`."""
    with np.errstate(all="ignore"):
        steps = (values - schema.offset) / schema.resolution
        rounding_error = 4 * np.spacing(np.abs(values) + abs(schema.offset)) / schema.resolution
        is_on_lattice = np.abs(steps - np.rint(steps)) <= LATTICE_TOLERANCE + rounding_error
    requirement = f"be offset={schema.offset} plus a multiple of resolution={schema.resolution}"
    _reject_values(record, name, values[np.isfinite(values) & ~is_on_lattice], requirement)


def write_transform(transform: ColumnTransform) -> Fields:
    return {"schema": write_schema(transform.schema), "table": write_table(transform.warp)}


def read_transform(record: Record, *, allow_period: bool = True) -> ColumnTransform:
    schema = read_schema(record.read_record("schema"))
    table = read_table(record.read_record("table"), allow_jumps=True)
    if period := schema.period:
        record.require_field(
            allow_period and 0 < table.low <= period and table.high == table.low + period,
            "schema.period",
            f"be null, or the width of the bounds ({table.low}, {table.high}); got {period}",
        )
    else:
        record.require_field(
            table.low <= schema.low and schema.high <= table.high,
            "table",
            f"have bounds that contain the schema's ({schema.low}, {schema.high}); "
            f"got ({table.low}, {table.high})",
        )
    # A discrete value has the interval of its cell, wherever the knots are.
    if not schema.is_discrete:
        _require_jumps_at_point_masses(record, schema, table)
    return ColumnTransform(schema, table)


def _require_jumps_at_point_masses(
    record: Record, schema: ColumnSchema, table: TableMargin
) -> None:
    """Check the knots from which `ColumnTransform` takes the point masses' latent intervals."""
    masses, knots, name = schema.point_masses, table.standardized_knots, "schema.point_masses"
    with np.errstate(over="ignore"):
        mass_knots = (masses - table.location) / table.scale
    _reject_values(record, name, masses[~np.isin(mass_knots, knots)], "be knots of the table")
    jump_knots = knots[1:][knots[1:] == knots[:-1]]
    lacks_jump = (masses > schema.low) & (masses < schema.high) & ~np.isin(mass_knots, jump_knots)
    _reject_values(record, name, masses[lacks_jump], "be repeated knots, unless on a bound")
    unmatched_jumps = jump_knots[~np.isin(jump_knots, mass_knots)]
    _reject_values(record, "table.knots", unmatched_jumps, "repeat only at a point mass")


def _reject_values(record: Record, name: str, invalid_values: Array, requirement: str) -> None:
    """Raise an error that shows the first of `invalid_values`, if there is one."""
    if len(invalid_values):
        record.reject_field(name, f"{requirement}; got {invalid_values[0]}")
