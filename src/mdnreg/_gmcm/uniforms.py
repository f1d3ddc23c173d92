"""The copula on the unit hypercube, where every margin is uniform."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mdnreg._core import copula as core
from mdnreg._gmcm.latent import LatentMixture
from mdnreg._gmcm.prediction import BatchPredictor, for_each_block
from mdnreg._utils.types import Array


class UniformBounds(NamedTuple):
    """The range to which uniforms are clipped."""

    low: float
    high: float


CLOSED_UNIT_INTERVAL = UniformBounds(0.0, 1.0)
# The doubles that are adjacent to 0 and 1, whose normal scores are finite.
OPEN_UNIT_INTERVAL = UniformBounds(5e-324, 1 - 2.0**-53)


def uniforms_to_score_block(u: Array, bounds: UniformBounds = CLOSED_UNIT_INTERVAL) -> Array:
    """Return the (d, n) normal scores of (n, d) uniforms, after clipping them to `bounds`."""
    z = np.empty(u.shape[::-1])
    core.to_normal_scores(u.T, bounds.low, bounds.high, z)
    return z


def uniforms_to_normal_scores(u: Array, n_threads: int | None) -> Array:
    """Return the (n, d) normal scores of (n, d) uniforms, in column-major order."""
    z = np.empty(u.shape, order="F")

    def fill_block(block: slice) -> None:
        np.copyto(z[block].T, uniforms_to_score_block(u[block]))

    for_each_block(fill_block, u, n_threads)
    return z


@dataclass(frozen=True)
class UniformPredictor(BatchPredictor):
    """Predictions for rows of uniforms."""

    latent: LatentMixture
    bounds: UniformBounds

    @property
    def mixture(self) -> LatentMixture:
        return self.latent

    def to_normal_scores(self, rows: Array) -> Array:
        return uniforms_to_score_block(rows, self.bounds)

    def from_normal_scores(self, z: Array, rows: Array) -> None:
        core.to_uniforms(z, self.bounds.low, self.bounds.high, rows.T)
