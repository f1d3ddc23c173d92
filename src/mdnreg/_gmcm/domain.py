"""The values that each column can take: its lattice, between its bounds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mdnreg._data.lattice import Lattice
from mdnreg._margins import Margin, create_margin_distribution
from mdnreg._margins.margin import get_period
from mdnreg._margins.transform import ColumnTransform
from mdnreg._utils.caching import PickleFieldsMixin
from mdnreg._utils.types import Array, Mask
from mdnreg.distributions._schema import LATTICE_TOLERANCE, ColumnSchema


@dataclass(frozen=True)
class ColumnDomain:
    """`low` and `high` are the ends of the support. `lattice` is that of a discrete column too."""

    schema: ColumnSchema
    lattice: Lattice
    low: float
    high: float

    @classmethod
    def from_margin(cls, margin: Margin, lattice: Lattice) -> ColumnDomain:
        if not isinstance(margin, ColumnTransform):
            low, high = np.ravel(create_margin_distribution(margin).support())
            return cls(ColumnSchema(), lattice, float(low), float(high))
        if (schema := margin.schema).is_discrete and not lattice.step:
            lattice = Lattice(1.0, schema.offset / schema.step, 1 / schema.step)
        return cls(schema, lattice, schema.low, schema.high)

    def is_within_bounds(self, values: Array) -> Mask:
        is_within = (values >= self.low) & (values <= self.high)
        return is_within | bool(self.schema.period)

    def is_on_lattice(self, values: Array) -> Mask:
        indices = self.lattice.to_indices(values)
        return np.abs(indices - np.rint(indices)) <= LATTICE_TOLERANCE

    def is_stationary(self, values: Array) -> Mask:
        """Mark the values on a bound or a point mass, which a small move would make atypical."""
        return np.isin(values, np.r_[self.low, self.high, self.schema.point_masses])

    def round_values(self, values: Array) -> Array:
        """Return the nearest values that the column can take."""
        schema, lattice = self.schema, self.lattice
        if not lattice.step:
            return values if schema.period else np.clip(values, self.low, self.high)
        indices = lattice.to_indices(values)
        if schema.period:
            return lattice.from_indices(np.rint(indices)) % schema.period
        # A bound of a density is a possible value only if it is a point mass, which rounding must
        # not enlarge.
        inset = LATTICE_TOLERANCE * (-1 if schema.is_discrete else 1)
        low, high = lattice.to_indices(np.array([self.low, self.high]))
        rounded = np.clip(np.rint(indices), np.ceil(low + inset), np.floor(high - inset))
        result = lattice.from_indices(rounded) + 0.0
        if not schema.is_discrete and len(masses := np.sort(schema.point_masses)):
            nearest = masses[(masses[:-1] / 2 + masses[1:] / 2).searchsorted(values)]
            is_mass = np.abs(values - nearest) <= LATTICE_TOLERANCE * lattice.resolution
            result[is_mass] = nearest[is_mass]
        return result


@dataclass(frozen=True)
class Domain(PickleFieldsMixin):
    """The domains of all columns. `lattices` holds the rounding that the margins do not apply."""

    margins: Sequence[Margin]
    lattices: Sequence[Lattice]

    @cached_property
    def columns(self) -> list[ColumnDomain]:
        return list(map(ColumnDomain.from_margin, self.margins, self.lattices, strict=True))

    @cached_property
    def periods(self) -> list[float | None]:
        return list(map(get_period, self.margins))

    @cached_property
    def resolutions(self) -> Array:
        """The distance between each column's values, or 0."""
        steps = [m.schema.step if isinstance(m, ColumnTransform) else 0 for m in self.margins]
        return np.maximum(steps, [lattice.resolution for lattice in self.lattices])

    def round_rows(self, rows: Array, is_free: Mask | None = None) -> None:
        """Round the cells of (n, d) `rows` that are in `is_free`, by default all, in place."""
        for j, lattice in enumerate(self.lattices):
            if lattice.step:
                index = slice(None) if is_free is None else is_free[:, j]
                rows[index, j] = self.columns[j].round_values(rows[index, j])
