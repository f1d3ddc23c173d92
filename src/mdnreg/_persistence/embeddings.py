"""Serialization of a network's embeddings, and of the coordinates that they read."""

import numpy as np

from mdnreg._mdn.adaptive.embeddings import (
    COORDINATE,
    IS_STEPWISE,
    N_INTERVALS,
    SIZE,
    EmbeddingTables,
    allocate_vectors,
)
from mdnreg._mdn.inputs import GAIN, HIGH, LOW, MEAN, InputEncoder
from mdnreg._persistence.inputs import read_inputs
from mdnreg._persistence.record import STANDARDIZED, STANDARDIZED_NON_NEGATIVE, Fields, Record
from mdnreg._utils.types import Array

# The core indexes the rows with 32-bit integers.
MAX_ROWS = 2**31 - 1


def read_coordinates(record: Record, n_features: int) -> InputEncoder:
    """The core indexes a table by a coordinate, so each must lie between 0 and 1."""
    encoder = read_inputs(record, n_features)
    for key, column, value in (
        ("lows", LOW, 0),
        ("highs", HIGH, 1),
        ("means", MEAN, 0),
        ("gains", GAIN, 1),
    ):
        record.require_field((encoder.settings[:, column] == value).all(), key, f"be {value}")
    return encoder


def write_embeddings(tables: EmbeddingTables, width: int) -> Fields:
    lookups = tables.lookups.astype(np.int64)
    return {
        "coordinates": lookups[:, COORDINATE],
        "sizes": lookups[:, SIZE],
        "n_intervals": lookups[:, N_INTERVALS],
        "is_stepwise": lookups[:, IS_STEPWISE] > 0,
        "vectors": tables.vectors[:, :width].astype(float),
        "relative_variances": tables.relative_variances,
    }


def read_embeddings(record: Record, n_coordinates: int) -> tuple[EmbeddingTables, Array]:
    """Return the tables, and for each unit a bound on the magnitude of their sum."""
    coordinates = record.read_indices("coordinates", None, n_coordinates)
    sizes = record.read_indices("sizes", len(coordinates), MAX_ROWS)
    n_intervals = record.read_indices("n_intervals", len(sizes), MAX_ROWS)
    is_valid = ((n_intervals >= 1) & (n_intervals <= sizes)).all()
    record.require_field(is_valid, "n_intervals", "lie between 1 and the sizes")
    is_stepwise = record.read_mask("is_stepwise", len(sizes))
    record.require_field(0 < sizes.sum() <= MAX_ROWS, "sizes", f"sum to between 1 and {MAX_ROWS}")
    values = record.read_floats("vectors", (int(sizes.sum()), None), STANDARDIZED)
    vectors = allocate_vectors(*values.shape)
    vectors[:, : values.shape[1]] = values
    variances = record.read_floats("relative_variances", (len(values),), STANDARDIZED_NON_NEGATIVE)
    lookups = np.column_stack(
        [coordinates, sizes.cumsum() - sizes, sizes, n_intervals, is_stepwise]
    )
    return EmbeddingTables(lookups, vectors, variances), len(sizes) * np.abs(values).max(axis=0)
