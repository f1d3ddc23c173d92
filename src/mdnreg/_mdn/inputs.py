"""The encoding of the user's features as network inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from mdnreg._core import mdn as core
from mdnreg._data.dataset import Batch
from mdnreg._mdn import defaults
from mdnreg._utils.types import Array, Indices, Mask

# The columns of `InputEncoder.sources`, and of its `settings`.
COLUMN, ENCODING, TABLE_START, TABLE_SIZE = range(4)
LOCATION, SCALE, LOW, HIGH, MEAN, GAIN, MISSING_VARIANCE = range(7)


class Encoding(IntEnum):
    """The function of a feature that an input takes. The core and model files use these values."""

    LINEAR = 0
    COSINE = 1
    SINE = 2
    MISSING = 3
    # Linear interpolation in a table, constant beyond its ends. NaN is read as `location`.
    TABLE = 4
    # The fractional part of (x - location) / scale.
    PHASE = 5
    # 1 if x is the code `location`, and otherwise 0. NaN and the code `scale`, which is that of an
    # unseen level, count as missing and give `mean`.
    LEVEL = 6


class InputDefinition(NamedTuple):
    """One input. `table` has a row (knot, value, relative variance) per knot, if it is a TABLE."""

    column: int
    encoding: Encoding
    location: float = 0.0
    scale: float = 1.0
    table: Array = np.empty((0, 3))


@dataclass(frozen=True)
class InputEncoder:
    """Computes each input from one column of X, with a row of `sources` and of `settings`.

    With v the encoding of the column, the input is (clip(v, low, high) - mean) * gain.

    Each row of X also gets a relative variance r, for values that training barely saw. It sums the
    variances in `tables`, and the missing variance of each input whose column is NaN. A model
    multiplies that row's variance by 1 + r.
    """

    sources: Indices
    settings: Array
    # The `InputDefinition.table` of all inputs, concatenated.
    tables: Array = field(default_factory=lambda: np.empty((0, 3)))

    @classmethod
    def from_definitions(
        cls, definitions: Sequence[InputDefinition], max_abs_value: float
    ) -> InputEncoder:
        """Return an encoder that clips to `max_abs_value`, and does not standardize."""
        sources = np.zeros((len(definitions), 4), np.intp)
        settings = np.zeros((len(definitions), 7))
        settings[:, [LOW, HIGH, GAIN]] = -max_abs_value, max_abs_value, 1
        for index, (column, encoding, location, scale, table) in enumerate(definitions):
            sources[index] = column, encoding, 0, len(table)
            settings[index, :LOW] = location, scale
        sources[1:, TABLE_START] = np.cumsum(sources[:-1, TABLE_SIZE])
        tables = [np.empty((0, 3)), *(definition.table for definition in definitions)]
        return cls(sources, settings, np.concatenate(tables))

    @classmethod
    def fit(cls, definitions: Sequence[InputDefinition], sample: Batch) -> InputEncoder:
        """Return an encoder whose clipping ranges, means and gains are estimated from `sample`."""
        encoder = cls.from_definitions(definitions, defaults.MAX_ABS_COMPRESSED_INPUT)
        inputs, _ = encoder.encode(sample.X)
        encodings, settings = encoder.sources[:, ENCODING], encoder.settings
        is_linear = encodings == Encoding.LINEAR
        normalized_weights = sample.sample_weight / sample.weight_sum
        mean = inputs @ normalized_weights
        std = np.sqrt((inputs - mean[:, None]) ** 2 @ normalized_weights)
        settings[is_linear, LOW] = inputs[is_linear].min(axis=1) - defaults.EXTRAPOLATION_MARGIN
        settings[is_linear, HIGH] = inputs[is_linear].max(axis=1) + defaults.EXTRAPOLATION_MARGIN
        settings[:, MEAN] = mean
        settings[:, GAIN] = np.where(
            np.isin(encodings, [Encoding.LINEAR, Encoding.TABLE, Encoding.LEVEL]),
            1 / np.maximum(std, defaults.MIN_INPUT_STD),
            defaults.BOUNDED_INPUT_GAIN,
        )
        return encoder

    def __len__(self) -> int:
        return len(self.sources)

    @property
    def columns(self) -> Indices:
        """For each input, the index of the column of X that it encodes."""
        return self.sources[:, COLUMN]

    def get_definitions(self) -> list[InputDefinition]:
        return [
            InputDefinition(
                column, Encoding(encoding), location, scale, self.tables[start : start + size]
            )
            for (column, encoding, start, size), (location, scale) in zip(
                self.sources.tolist(), self.settings[:, :LOW].tolist(), strict=True
            )
        ]

    def select_inputs(self, mask: Mask) -> InputEncoder:
        sources, sizes = self.sources[mask], self.sources[:, TABLE_SIZE]
        sources[:, TABLE_START] = np.cumsum(sizes[mask]) - sizes[mask]
        return InputEncoder(sources, self.settings[mask], self.tables[mask.repeat(sizes)])

    def replace_missing_variances(self, missing_variances: Array) -> InputEncoder:
        """Return a copy with these relative variances, one for each input."""
        settings = self.settings.copy()
        settings[:, MISSING_VARIANCE] = missing_variances
        return replace(self, settings=settings)

    def encode(self, X: Array, n_extra_rows: int = 0) -> tuple[Array, Array]:
        """Return the inputs, and each sample's squared distance from their clipping range.

        The inputs have shape (len(self) + n_extra_rows, n). The extra rows are uninitialized.
        """
        inputs = np.empty((len(self.sources) + n_extra_rows, len(X)))
        squared_distances = np.empty(len(X))
        core.encode_inputs(X, self, inputs, squared_distances)
        return inputs, squared_distances
