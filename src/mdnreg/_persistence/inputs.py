"""Serialization of an `InputEncoder`."""

import numpy as np

from mdnreg._mdn.inputs import COLUMN, ENCODING, TABLE_SIZE, Encoding, InputEncoder
from mdnreg._persistence.record import (
    FINITE,
    POSITIVE,
    STANDARDIZED,
    STANDARDIZED_NON_NEGATIVE,
    Fields,
    Record,
)

# The key and the bounds of each column of `InputEncoder.settings`, in order.
SETTING_BOUNDS = {
    "locations": FINITE,
    "scales": POSITIVE,
    "lows": (-1e8, 1e8),
    "highs": (-1e8, 1e8),
    "means": (-1e3, 1e3),
    "gains": (0.0, 1e3),
    "missing_variances": STANDARDIZED_NON_NEGATIVE,
}
# The same for `InputEncoder.tables`.
TABLE_BOUNDS = {
    "table_knots": FINITE,
    "table_values": STANDARDIZED,
    "table_variances": STANDARDIZED_NON_NEGATIVE,
}
# The core indexes a table with 32-bit integers.
MAX_TABLE_SIZE = 2**31 - 1


def write_inputs(inputs: InputEncoder) -> Fields:
    sources = inputs.sources[:, [COLUMN, ENCODING, TABLE_SIZE]].T.astype(np.int64)
    return (
        dict(zip(("columns", "encodings", "table_sizes"), sources, strict=True))
        | dict(zip(SETTING_BOUNDS, inputs.settings.T, strict=True))
        | dict(zip(TABLE_BOUNDS, inputs.tables.T, strict=True))
    )


def read_inputs(record: Record, n_features: int) -> InputEncoder:
    columns = record.read_indices("columns", None, n_features)
    encodings = record.read_indices("encodings", len(columns), len(Encoding))
    settings = {
        key: record.read_floats(key, columns.shape, bounds)
        for key, bounds in SETTING_BOUNDS.items()
    }
    record.require_field((settings["lows"] <= settings["highs"]).all(), "lows", "not exceed highs")
    sizes = record.read_indices("table_sizes", len(columns), MAX_TABLE_SIZE)
    record.require_field(
        np.where(encodings == Encoding.TABLE, sizes > 1, sizes == 0).all(),
        "table_sizes",
        "be 2 or more for a table, and otherwise 0",
    )
    n_knots = int(sizes.sum())
    tables = [record.read_floats(key, (n_knots,), ends) for key, ends in TABLE_BOUNDS.items()]
    starts, knots = np.cumsum(sizes) - sizes, tables[0]
    descents = 1 + np.flatnonzero(knots[1:] <= knots[:-1])
    record.require_field(np.isin(descents, starts).all(), "table_knots", "ascend within each table")
    return InputEncoder(
        np.column_stack([columns, encodings, starts, sizes]),
        np.column_stack(list(settings.values())),
        np.column_stack(tables),
    )
