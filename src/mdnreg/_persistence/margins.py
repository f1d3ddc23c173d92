"""Serialization of the five margin types."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mdnreg._gmcm.mixture_margin import MixtureMargin
from mdnreg._margins import Margin, RankMargin, ScipyMargin, TableMargin
from mdnreg._margins.transform import ColumnTransform
from mdnreg._persistence.record import (
    POSITIVE,
    PROBABILITY,
    Bounds,
    Fields,
    Record,
    format_bounds_requirement,
)
from mdnreg._persistence.scipy_families import create_family, get_family_name
from mdnreg._persistence.tables import read_table, write_table
from mdnreg._persistence.transforms import read_transform, write_transform

# Bounds on shape parameters, by family name and parameter index. SciPy's time or memory grows in
# proportion to these parameters, and its nct aborts the process if the degrees of freedom are
# nearly 0.
SHAPE_PARAMETER_BOUNDS: dict[str, dict[int, Bounds]] = {
    "irwinhall": {0: (1, 1e3)},
    "ksone": {0: (1, 1e4)},
    "ncf": {2: (0, 1e9)},
    "nct": {0: (1e-6, np.inf), 1: (-1e4, 1e4)},
    "ncx2": {1: (0, 1e9)},
    "rice": {0: (0, 1e5)},
}


@dataclass(frozen=True)
class MarginSchema:
    """A margin class, with the functions that write and read its fields."""

    margin_type: type
    write_fields: Callable[[Any], Fields]
    read_fields: Callable[[Record], Margin]


def write_margin(margin: Any) -> Fields:
    kind = next(kind for kind, schema in SCHEMAS.items() if type(margin) is schema.margin_type)
    return {"kind": kind} | SCHEMAS[kind].write_fields(margin)


def read_margin(record: Record) -> Margin:
    return SCHEMAS[record.read_choice("kind", SCHEMAS)].read_fields(record)


def _write_mixture_margin(margin: MixtureMargin) -> Fields:
    return {"weights": margin.weights, "means": margin.means, "scales": margin.scales}


def _read_mixture_margin(record: Record) -> MixtureMargin:
    weights = record.read_probabilities("weights", None)
    means = record.read_floats("means", weights.shape)
    return MixtureMargin(weights, means, record.read_floats("scales", weights.shape, POSITIVE))


def _write_rank_margin(margin: RankMargin) -> Fields:
    return {"values": margin.values, "levels": margin.levels}


def _read_rank_margin(record: Record) -> RankMargin:
    values = record.read_sorted_floats("values", None)
    return RankMargin(values, record.read_sorted_floats("levels", len(values), PROBABILITY))


def _write_scipy_margin(margin: ScipyMargin) -> Fields:
    try:
        return {"name": get_family_name(margin.family), "parameters": margin.parameters}
    except TypeError as error:
        raise TypeError(f"marginals_ cannot be saved: {error}") from None


def _read_scipy_margin(record: Record) -> ScipyMargin:
    with record.attribute_errors_to("name"):
        family = create_family(record.read_field("name", str))
    # The shape parameters are followed by the location and the scale.
    parameters = record.read_floats("parameters", (family.numargs + 2,))
    with np.errstate(all="ignore"):
        is_valid = not np.isnan(family.support(*parameters)).any()
    record.require_field(
        is_valid, "parameters", f"be valid for {family.name}; got {parameters.tolist()}"
    )
    for index, (low, high) in SHAPE_PARAMETER_BOUNDS.get(family.name, {}).items():
        requirement = format_bounds_requirement((low, high), parameters[index])
        record.require_field(low <= parameters[index] <= high, f"parameters[{index}]", requirement)
    return ScipyMargin(family, parameters)


# Keyed by the "kind" field of a margin's record.
SCHEMAS = {
    "table": MarginSchema(TableMargin, write_table, read_table),
    "transform": MarginSchema(ColumnTransform, write_transform, read_transform),
    "mixture": MarginSchema(MixtureMargin, _write_mixture_margin, _read_mixture_margin),
    "ranks": MarginSchema(RankMargin, _write_rank_margin, _read_rank_margin),
    "scipy": MarginSchema(ScipyMargin, _write_scipy_margin, _read_scipy_margin),
}
