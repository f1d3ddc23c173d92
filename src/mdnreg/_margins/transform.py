"""The monotone map between a column's values and a latent scale on which it is unconstrained."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mdnreg._core import kde as core
from mdnreg._margins import defaults
from mdnreg._margins.table import TableMargin
from mdnreg._utils.caching import PickleFieldsMixin
from mdnreg._utils.types import Array
from mdnreg.distributions._domain import unwrap_angles, wrap_angles
from mdnreg.distributions._schema import LATTICE_TOLERANCE, ColumnSchema


@dataclass(frozen=True)
class ColumnTransform(PickleFieldsMixin):
    """A compiled `Transform`: a spline to the latent scale, and the schema of the values.

    The spline jumps where it repeats a knot, which it does at each point mass inside the bounds. A
    discrete value has the latent interval of the cell that rounds to it. A value on a bound has the
    whole tail beyond that bound.

    For a circular column, the spline spans one period from a cut, and so do the point masses.
    Angles are moved into that interval, and `inverse` wraps them to [0, period).
    """

    schema: ColumnSchema
    warp: TableMargin

    def to_intervals(self, y: Array) -> Array:
        return self._compiled.to_intervals(self._unwrap_angles(y))

    def to_upper_ends(self, y: Array) -> Array:
        latent = np.array(self._unwrap_angles(y), dtype=np.float64, order="C")
        self._compiled.find_upper_ends(latent.reshape(-1))
        return latent

    def inverse(self, latent: Array) -> Array:
        y = np.array(latent, dtype=np.float64, order="C")
        self._compiled.invert(y.reshape(-1))
        return wrap_angles(y, self.schema.period) if self.schema.period else y

    def _unwrap_angles(self, y: Array) -> Array:
        if not (period := self.schema.period):
            return y
        low, high, inset = self.warp.low, self.warp.high, defaults.CUT_INSET_TURNS * period
        return np.clip(
            unwrap_angles(np.asarray(y, np.float64), low, period), low + inset, high - inset
        )

    @cached_property
    def point_mass_intervals(self) -> Array:
        schema, table = self.schema, self.warp
        values = schema.point_masses[: 0 if schema.is_discrete else None]
        knots = (values - table.location) / table.scale
        lows = table.normal_scores[table.standardized_knots.searchsorted(knots, "left")]
        highs = table.normal_scores[table.standardized_knots.searchsorted(knots, "right") - 1]
        lows[values == schema.low], highs[values == schema.high] = -np.inf, np.inf
        return np.array([values, lows, highs])

    @cached_property
    def _compiled(self) -> core.Transform:
        schema = self.schema
        spread = self.warp.scale * float(np.ptp(self.warp.standardized_knots))
        log_outside_density = np.log(defaults.OUTSIDE_PROBABILITY) - np.log(spread)
        is_strict = schema.discrete_is_given
        return core.Transform(
            self.warp.splines,
            schema,
            self.point_mass_intervals,
            spread=spread,
            log_outside_density=log_outside_density,
            bounds_are_given=schema.bounds_are_given,
            log_off_lattice_factor=-np.inf if is_strict else -np.log(schema.step or 1),
            lattice_tolerance=LATTICE_TOLERANCE,
        )
