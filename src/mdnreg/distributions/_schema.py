"""The schema of a column: which values it can take, and which of them have a probability."""

from dataclasses import dataclass, field

import numpy as np

from mdnreg._utils.types import Array

# A value is on the lattice within this fraction of a step, which single precision can hold.
LATTICE_TOLERANCE = 1e-4


@dataclass(frozen=True)
class ColumnSchema:
    """A continuous, discrete or circular column.

    A discrete column takes the values `offset + k * resolution` from `low` to `high`. Otherwise the
    resolution is the step of any rounding, or 0, and a bound is a possible value only if it is a
    point mass. What was inferred can be wrong, so a value that contradicts it keeps a finite log
    density; one that contradicts a given option has density 0.
    """

    period: float | None = None
    resolution: float = 0.0
    is_discrete: bool = False
    offset: float = 0.0
    low: float = -np.inf
    high: float = np.inf
    point_masses: Array = field(default_factory=lambda: np.empty(0))
    bounds_are_given: bool = False
    discrete_is_given: bool = False

    @property
    def step(self) -> float:
        """The distance between the values of a discrete column, and 0 for any other."""
        return self.resolution if self.is_discrete else 0.0

    @property
    def is_unconstrained(self) -> bool:
        """Whether every real number is possible, and none has a probability of its own."""
        is_bounded = self.low > -np.inf or self.high < np.inf
        return not (is_bounded or self.is_discrete or len(self.point_masses))
