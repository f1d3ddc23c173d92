"""The interface of a map between a column's values and an unconstrained latent scale."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from mdnreg._utils.types import Array
from mdnreg.distributions._schema import ColumnSchema
from mdnreg.distributions._warp import Warp


class Transform(Protocol):
    """A non-decreasing map from the latent line onto the values that `schema` allows.

    A point mass or a discrete value is the image of a latent interval, and any other value is the
    image of one latent point.
    """

    @property
    def schema(self) -> ColumnSchema: ...

    @property
    def warp(self) -> Warp:
        """The map before rounding and clipping. It jumps at each point mass inside the bounds."""

    @property
    def point_mass_intervals(self) -> Array:
        """The (3, m) point masses of a continuous column, and their latent low and high ends."""

    def to_intervals(self, y: Array) -> Array:
        """Return, for (n,) values, the (3, n) latent low ends, high ends and log factors.

        The log density of a value is its log factor, plus the latent log density if its ends are
        equal, and plus the log probability between them otherwise.
        """

    def to_upper_ends(self, y: Array) -> Array:
        """Return the latent t for which P(T <= t) = P(Y <= y)."""

    def inverse(self, latent: Array) -> Array:
        """Return the values of the column that latent values stand for."""


@dataclass(frozen=True)
class SmoothTransform:
    """The transform of a column that has no point masses."""

    warp: Warp
    schema: ColumnSchema = field(default_factory=ColumnSchema)

    @property
    def point_mass_intervals(self) -> Array:
        return np.empty((3, 0))

    def to_intervals(self, y: Array) -> Array:
        latent, log_derivatives = self.warp.forward(y)
        return np.array([latent, latent, log_derivatives])

    def to_upper_ends(self, y: Array) -> Array:
        return self.warp.forward(y)[0]

    def inverse(self, latent: Array) -> Array:
        return self.warp.inverse(latent)
