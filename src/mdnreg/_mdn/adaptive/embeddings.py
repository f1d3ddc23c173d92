"""The tables that may embed each feature, and the ones that a fitted network uses.

`src/_core/mdn/embeddings.pxd` defines a lookup. A category has one table, with a row per level. A
numeric feature has piecewise-linear tables over its ranks at several resolutions, and a cycle has
them over its phase. Each table has a prior of its own, so the evidence chooses among them.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mdnreg._mdn import defaults as shared_defaults
from mdnreg._mdn.adaptive import defaults
from mdnreg._mdn.features import Feature
from mdnreg._mdn.inputs import LOW, Encoding, InputDefinition, InputEncoder
from mdnreg._utils.types import Array, Float32Array, Indices

# The columns of an array of lookups: the core's `Lookup`.
COORDINATE, START, SIZE, N_INTERVALS, IS_STEPWISE = range(5)
# MAX_VECTOR_FLOATS of the core.
VECTOR_FLOATS = 16


class TableShape(NamedTuple):
    size: int
    n_intervals: int
    is_stepwise: bool


# A coordinate, with the tables that read it.
type CoordinateTables = tuple[InputDefinition, list[TableShape]]


@dataclass(frozen=True)
class EmbeddingCandidates:
    """Every table that training may use. `coordinates` maps the columns of X to [0, 1]."""

    coordinates: InputEncoder
    lookups: Indices

    @classmethod
    def from_features(cls, features: Sequence[Feature], n_rows: float) -> EmbeddingCandidates:
        return cls.from_tables(
            entry for feature in features for entry in define_tables(feature, n_rows)
        )

    @classmethod
    def from_tables(cls, tables: Iterable[CoordinateTables]) -> EmbeddingCandidates:
        definitions: list[InputDefinition] = []
        lookups, start = [], 0
        for definition, shapes in tables:
            for shape in shapes:
                lookups.append((len(definitions), start, *shape))
                start += shape.size
            if shapes:
                definitions.append(definition)
        coordinates = InputEncoder.from_definitions(definitions, max_abs_value=1)
        coordinates.settings[:, LOW] = 0
        return cls(coordinates, np.array(lookups, np.intp).reshape(-1, 5))

    @property
    def n_rows(self) -> int:
        return int(self.lookups[:, SIZE].sum())


@dataclass(frozen=True)
class EmbeddingTables:
    """The tables of a fitted network, one after another."""

    lookups: Indices
    # Shape (n_rows, pitch): a vector for each row, padded with zeros to `get_pitch` entries.
    vectors: Float32Array
    # The posterior variance that each row adds to a prediction, relative to the noise variance.
    relative_variances: Array

    def renumber_coordinates(self, new_indices: Indices) -> EmbeddingTables:
        lookups = self.lookups.copy()
        lookups[:, COORDINATE] = new_indices[lookups[:, COORDINATE]]
        return replace(self, lookups=lookups)


def get_pitch(width: int) -> int:
    """Return `width` rounded up to whole SIMD vectors."""
    return -(-width // VECTOR_FLOATS) * VECTOR_FLOATS


def allocate_vectors(n_rows: int, width: int) -> Float32Array:
    """Return zeros whose rows start on cache lines. Otherwise each access would touch two."""
    size = n_rows * get_pitch(width)
    values = np.zeros(size + VECTOR_FLOATS, np.float32)
    start = -values.ctypes.data // values.itemsize % VECTOR_FLOATS
    return values[start : start + size].reshape(n_rows, -1)


def pack_lookups(lookups: Indices) -> tuple[Indices, Indices]:
    """Return `lookups` with consecutive tables, and the former index of each of their rows."""
    packed, sizes = lookups.copy(), lookups[:, SIZE]
    packed[:, START] = np.cumsum(sizes) - sizes
    return packed, np.arange(sizes.sum()) + np.repeat(lookups[:, START] - packed[:, START], sizes)


def define_level_table(column: int, n_levels: int) -> CoordinateTables:
    """The two last rows are for an unseen level and for NaN. A code is the middle of its row."""
    size = n_levels + 2
    table = np.array([[0, 0.5 / size, 0], [size - 1, 1 - 0.5 / size, 0]])
    definition = InputDefinition(column, Encoding.TABLE, size - 1, table=table)
    return definition, [TableShape(size, size, is_stepwise=True)]


def define_tables(feature: Feature, n_rows: float) -> Iterator[CoordinateTables]:
    """Yield each coordinate of `feature`, with the tables that read it."""
    resolutions = [
        count
        for count in defaults.EMBEDDING_INTERVALS
        if count * defaults.MIN_ROWS_PER_EMBEDDING_INTERVAL <= n_rows
    ]
    if feature.needs_level_table:
        yield define_level_table(feature.column, feature.description.n_levels)
    elif feature.is_linear and len(feature.values) > 2 and resolutions:
        indices = np.arange(len(feature.values))
        if len(indices) > resolutions[-1] + 1:
            indices = feature.select_knots(feature.ranks, resolutions[-1])
        definition = feature.define_table(feature.values[indices], np.linspace(0, 1, len(indices)))
        counts = sorted({min(count, len(indices) - 1) for count in resolutions})
        yield definition, [TableShape(count + 1, count, is_stepwise=False) for count in counts]
    for period in feature.periods:
        shapes = [TableShape(count, count, is_stepwise=False) for count in resolutions]
        location = 0.0
        if feature.description.is_datetime and period == shared_defaults.WEEK:
            shapes, location = [TableShape(7, 7, is_stepwise=True)], -defaults.MIDNIGHT_TOLERANCE
        yield InputDefinition(feature.column, Encoding.PHASE, location, period), shapes
