"""Serialization of an `Extrapolation`."""

import numpy as np

from mdnreg._mdn.extrapolation import MAX_DIRECTIONS, Extrapolation
from mdnreg._persistence.record import FINITE, POSITIVE, Fields, Record

# The key and the bounds of each entry on the last axis of `Extrapolation.edges`, in order.
EDGE_BOUNDS = {"limits": FINITE, "units": POSITIVE, "max_distances": (0.0, 1e9)}
# The same for `Extrapolation.continuations`. At the largest distance, their sums are still finite.
CONTINUATION_BOUNDS = {"slopes": (-1e130, 1e130)} | dict.fromkeys(
    ("linear_variances", "quadratic_variances", "quartic_variances"), (0.0, 1e260)
)


def write_extrapolation(extrapolation: Extrapolation) -> Fields:
    continuations = np.moveaxis(extrapolation.continuations, -1, 0)
    return (
        {
            "columns": extrapolation.columns.astype(np.int64),
            "centers": extrapolation.centers,
            "scales": extrapolation.scales,
            "directions": extrapolation.directions.ravel(),
        }
        | dict(zip(EDGE_BOUNDS, np.moveaxis(extrapolation.edges, -1, 0), strict=True))
        | dict(zip(CONTINUATION_BOUNDS, continuations, strict=True))
    )


def read_extrapolation(record: Record, n_features: int, n_targets: int) -> Extrapolation:
    columns = record.read_indices("columns", None, n_features)
    is_valid = len(columns) and (columns[1:] > columns[:-1]).all()
    record.require_field(is_valid, "columns", "be strictly ascending, and not empty")
    directions = record.read_floats("directions", (None,), (-2.0, 2.0), allow_empty=True)
    n_directions, remainder = divmod(len(directions), len(columns))
    record.require_field(
        not remainder and n_directions <= MAX_DIRECTIONS,
        "directions",
        f"have {len(columns)} values for each of at most {MAX_DIRECTIONS} directions",
    )
    shape = len(columns) + n_directions, 2
    edges = [record.read_floats(key, shape, bounds) for key, bounds in EDGE_BOUNDS.items()]
    record.require_field((edges[0][:, 0] <= edges[0][:, 1]).all(), "limits", "ascend in each row")
    continuations = [
        record.read_floats(key, (*shape, n_targets), bounds)
        for key, bounds in CONTINUATION_BOUNDS.items()
    ]
    return Extrapolation(
        columns,
        record.read_floats("centers", columns.shape),
        record.read_floats("scales", columns.shape, POSITIVE),
        directions.reshape(n_directions, len(columns)),
        np.ascontiguousarray(np.stack(edges, axis=-1)),
        np.ascontiguousarray(np.stack(continuations, axis=-1)),
    )
