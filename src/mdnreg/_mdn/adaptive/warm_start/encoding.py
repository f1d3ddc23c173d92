"""The previous encodings of the features, extended to new levels, missing values and ranges.

Whatever a weight reads keeps its meaning, so the extended networks start as the same functions.
"""

from collections.abc import Sequence

import numpy as np

from mdnreg._data.dataset import Batch
from mdnreg._mdn.adaptive.embeddings import (
    COORDINATE,
    SIZE,
    START,
    EmbeddingCandidates,
    TableShape,
    define_level_table,
    define_tables,
)
from mdnreg._mdn.adaptive.model import Ensemble, FittedNetwork
from mdnreg._mdn.adaptive.start import StartingTables
from mdnreg._mdn.adaptive.warm_start.columns import PreviousCodes
from mdnreg._mdn.features import Feature
from mdnreg._mdn.inputs import MEAN, Encoding, InputDefinition, InputEncoder
from mdnreg._utils.types import Array

type Key = tuple[int, Encoding, float]


def _make_key(definition: InputDefinition) -> Key:
    """Return what identifies an input or a coordinate in any fit: its level or period, if any."""
    column, encoding = definition.column, definition.encoding
    if encoding is Encoding.LEVEL:
        return column, encoding, definition.location
    is_periodic = encoding in (Encoding.COSINE, Encoding.SINE, Encoding.PHASE)
    return column, encoding, definition.scale * is_periodic


def extend_inputs(
    previous: InputEncoder, features: Sequence[Feature], codes: PreviousCodes, sample: Batch
) -> InputEncoder | None:
    """Return the `previous` inputs with the range of `sample`, followed by any new ones.

    Return None if a level that has an indicator no longer occurs.
    """
    definitions = previous.get_definitions()
    for index, definition in enumerate(definitions):
        if definition.encoding is Encoding.LEVEL:
            previous_codes = codes[definition.column]
            if not len(matches := np.flatnonzero(previous_codes == definition.location)):
                return None
            definitions[index] = definition._replace(
                location=float(matches[0]), scale=len(previous_codes)
            )
    keys = set(map(_make_key, definitions))
    for feature in features:
        # Normal scores only complement a linear input, and borderline columns would acquire them.
        if (feature.column, Encoding.LINEAR, 0) in keys:
            keys.add((feature.column, Encoding.TABLE, 0))
        definitions += [entry for entry in feature.define_inputs() if _make_key(entry) not in keys]
    inputs = InputEncoder.fit(definitions, sample)
    inputs.settings[: len(previous), MEAN:] = previous.settings[:, MEAN:]
    return inputs


class ExtendedTables:
    """The `candidates` of a new fit, with the coordinates and the tables that `ensemble` uses."""

    def __init__(
        self, ensemble: Ensemble, features: Sequence[Feature], codes: PreviousCodes, n_rows: float
    ) -> None:
        self._codes, self._previous = codes, ensemble.coordinates.get_definitions()
        tables = {
            _make_key(definition): (definition, shapes)
            for feature in features
            for definition, shapes in define_tables(feature, n_rows)
        }
        used_shapes = {
            (coordinate, TableShape(*shape))
            for network in ensemble.networks
            if network.embeddings
            for coordinate, _, *shape in network.embeddings.lookups.tolist()
        }
        for coordinate, shape in sorted(used_shapes):
            definition = self._previous[coordinate]
            key = _make_key(definition)
            if definition.column in codes:
                tables[key] = define_level_table(definition.column, len(codes[definition.column]))
            else:
                _, shapes = tables.get(key, (definition, []))
                tables[key] = definition, sorted({*shapes, shape})
        self.candidates = EmbeddingCandidates.from_tables(tables.values())
        keys = [key for key, (_, shapes) in tables.items() if shapes]
        self._indices = {
            (keys[coordinate], size): index
            for index, (coordinate, size) in enumerate(
                self.candidates.lookups[:, [COORDINATE, SIZE]].tolist()
            )
        }

    def transfer_tables(self, network: FittedNetwork, variances: Array) -> StartingTables:
        """Return the tables of `network`, which have these prior `variances`, as candidates."""
        lookups, width = self.candidates.lookups, network.architecture.hidden_sizes[0]
        result = StartingTables(
            np.zeros((self.candidates.n_rows, width), np.float32), np.zeros(len(lookups))
        )
        if network.embeddings is None:
            return result
        for lookup, variance in zip(network.embeddings.lookups.tolist(), variances, strict=True):
            definition, size = self._previous[lookup[COORDINATE]], lookup[SIZE]
            rows = np.arange(size)
            if definition.column in self._codes:
                # The rows of an unseen level and of NaN are the last two.
                rows = np.r_[self._codes[definition.column], size - 2, size - 1]
            index = self._indices[_make_key(definition), len(rows)]
            start = lookups[index, START]
            vectors = network.embeddings.vectors[lookup[START] + rows, :width]
            result.vectors[start : start + len(rows)], result.variances[index] = vectors, variance
        return result
