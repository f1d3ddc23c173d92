"""Serialization of a GMCM's lattices, constraints and training statistics."""

import sys
from collections.abc import Sequence

import numpy as np

from mdnreg._data.lattice import Lattice
from mdnreg._gmcm.constraints.enforcement import FeasibleSet
from mdnreg._gmcm.constraints.relations import Equation, Ordering
from mdnreg._gmcm.domain import Domain
from mdnreg._gmcm.training_statistics import TrainingStatistics
from mdnreg._margins import Margin
from mdnreg._persistence.record import POSITIVE, PROBABILITY, Fields, Record
from mdnreg._persistence.values import read_value, write_value


def write_feasible_set(feasible_set: FeasibleSet) -> Fields | None:
    """Return None if rows are neither rounded nor constrained."""
    if not feasible_set.constraints and set(feasible_set.domain.lattices) == {Lattice()}:
        return None
    constraints = [
        {"kind": type(entry).__name__.lower(), **entry._asdict()}
        for entry in feasible_set.constraints
    ]
    lattices = np.array(feasible_set.domain.lattices, np.float64)
    return {"lattices": lattices} | ({"constraints": constraints} if constraints else {})


def read_feasible_set(record: Record | None, margins: Sequence[Margin]) -> FeasibleSet:
    if record is None:
        return FeasibleSet(Domain(margins, [Lattice()] * len(margins)))
    rows = record.read_floats("lattices", (len(margins), len(Lattice._fields))).tolist()
    lattices = [Lattice(*row)._replace(is_monthly=bool(row[3])) for row in rows]
    is_valid = all(lattice.step >= 0 and lattice.denominator > 0 for lattice in lattices)
    record.require_field(is_valid, "lattices", "have steps of 0 or more, and positive denominators")
    entries = record.read_records("constraints") if "constraints" in record else []
    constraints = [
        _read_equation(entry, len(margins))
        if entry.read_choice("kind", ("equation", "ordering")) == "equation"
        else _read_ordering(entry, len(margins))
        for entry in entries
    ]
    return FeasibleSet(Domain(margins, lattices), constraints)


def _read_equation(record: Record, n_columns: int) -> Equation:
    columns = record.read_indices("columns", None, n_columns)
    is_valid = len(np.unique(columns)) == len(columns) > 1
    record.require_field(is_valid, "columns", "list two or more distinct columns")
    coefficients = record.read_floats("coefficients", columns.shape)
    record.require_field(coefficients.all(), "coefficients", "not contain 0")
    return Equation(
        columns,
        coefficients,
        record.read_number("constant"),
        record.read_number("tolerance", POSITIVE),
        record.read_floats("scales", columns.shape, POSITIVE),
        record.read_field("is_exact", bool),
    )


def _read_ordering(record: Record, n_columns: int) -> Ordering:
    lower, upper = (record.read_integer(name, 0, n_columns - 1) for name in ("lower", "upper"))
    record.require_field(lower != upper, "upper", "differ from lower")
    return Ordering(lower, upper, record.read_field("is_strict", bool))


def write_statistics(statistics: TrainingStatistics) -> Fields:
    log_likelihood = write_value(statistics.log_likelihood, "log_likelihood")
    return statistics._asdict() | {"log_likelihood": log_likelihood}


def read_statistics(record: Record, n_columns: int) -> TrainingStatistics:
    return TrainingStatistics(
        record.read_integer("n_rows", 1, sys.maxsize),
        record.read_floats("missing_fractions", (n_columns,), PROBABILITY),
        read_value(record, "log_likelihood", float),
    )
