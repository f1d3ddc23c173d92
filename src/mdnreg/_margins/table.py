"""A tabulated margin: a spline from values to normal scores, with power-law tails."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.special import ndtri

from mdnreg._core import kde as core
from mdnreg._margins import defaults
from mdnreg._margins.defaults import N_EDGE_CELLS
from mdnreg._utils.caching import PickleFieldsMixin
from mdnreg._utils.types import Array, Mask
from mdnreg.distributions._warp import LOG_SQRT_TWO_PI

EDGE_NODE_FRACTIONS = np.geomspace(defaults.MIN_EDGE_NODE_FRACTION, 1, defaults.N_EDGE_NODES)


@dataclass(frozen=True)
class TableMargin(PickleFieldsMixin):
    """`normal_scores` and their `derivatives` at knots in (x - location) / scale.

    The support is from `low` to `high`, which may be infinite. Past the knots, the probability
    follows a power law. A table with `has_linear_tails` maps to a latent scale in place of normal
    scores: it continues as a line, or as a logarithm towards a finite bound.
    `from_density` makes `scale` a power of two, which is therefore not a measure of spread.
    """

    location: float
    scale: float
    standardized_knots: Array
    normal_scores: Array
    derivatives: Array
    low: float
    high: float
    has_linear_tails: bool = False

    @classmethod
    def from_density(
        cls,
        location: float,
        scale: float,
        nodes: Array,
        density: Array,
        masses: Array,
        *,
        bounds: tuple[float, float],
        reaches_bounds: tuple[bool, bool],
        is_usable: Mask,
    ) -> Self:
        """Build a table from the `density` at standardized `nodes` and the `masses` between them.

        `density` and `masses` need only have the same normalization. `reaches_bounds` says whether
        each end node is on its bound. Only interior nodes where `is_usable` is True become knots.
        """
        if reaches_bounds[0] and _can_refine_edge(nodes, is_usable):
            nodes, density, masses, is_usable = _refine_edge(nodes, density, masses, is_usable)
        if reaches_bounds[1] and _can_refine_edge(nodes[::-1], is_usable[::-1]):
            mirrored = _refine_edge(*_mirror_grid(nodes, density, masses, is_usable))
            nodes, density, masses, is_usable = _mirror_grid(*mirrored)
        mass_below, mass_above = masses.cumsum()[:-1], masses[::-1].cumsum()[-2::-1]
        mass_sum = mass_below[0] + mass_above[0]
        is_usable = is_usable[1:-1] & (mass_below > 0) & (mass_above > 0)
        knots, density = nodes[1:-1][is_usable], density[1:-1][is_usable]
        mass_below, mass_above = mass_below[is_usable], mass_above[is_usable]
        tail = np.minimum(mass_below, mass_above) / mass_sum
        z = np.copysign(ndtri(tail), mass_below - mass_above)
        # With a power of two as the scale, standardizing and its inverse are exact. Any other scale
        # rounds in both directions, so that inverse(forward(x)) can be a neighbor of x. Where the
        # kernels are narrow relative to |x|, that neighbor has a measurably different normal score.
        mantissa, exponent = math.frexp(scale)
        scale, knots, density = math.ldexp(1.0, exponent), knots * mantissa, density / mantissa
        # Rounding can break the order of knots that are very far out or very close together.
        is_increasing = (z[1:] - z[:-1] > defaults.MIN_NORMAL_SCORE_STEP) & (knots[1:] > knots[:-1])
        if not is_increasing.all():
            is_distinct = np.r_[True, is_increasing] & np.r_[is_increasing, True]
            knots, density, z = knots[is_distinct], density[is_distinct], z[is_distinct]
        derivatives = density / mass_sum * np.exp(0.5 * z * z + LOG_SQRT_TWO_PI)
        return cls(location, scale, knots, z, derivatives, *bounds)

    def forward(self, x: Array) -> tuple[Array, Array]:
        x = np.asarray(x)
        z, log_derivative = np.empty(x.shape), np.empty(x.shape)
        self.splines.forward(x.reshape(1, -1), z.reshape(1, -1), log_derivative.reshape(1, -1))
        return z, log_derivative

    def inverse(self, z: Array) -> Array:
        x = np.empty(np.shape(z))
        self.splines.inverse(np.ravel(z)[None], x.reshape(1, -1))
        return x

    @cached_property
    def knots(self) -> Array:
        values = self.location + self.scale * self.standardized_knots
        return np.unique(np.clip(values, self.low, self.high))

    @cached_property
    def splines(self) -> core.Splines:
        return build_splines({0: self})


def build_splines(tables: dict[int, TableMargin]) -> core.Splines:
    """Return one compiled evaluator for `tables`, which are keyed by column index."""
    return core.Splines(tables, defaults.TAIL_INDEX)


def integrate_simpson(nodes: Array, density: Array, midpoint_density: Array) -> Array:
    """Return the mass between each pair of adjacent `nodes`, by Simpson's rule."""
    return np.diff(nodes) * (density[:-1] + 4 * midpoint_density + density[1:]) / 6


def _mirror_grid(
    nodes: Array, density: Array, masses: Array, is_usable: Mask
) -> tuple[Array, Array, Array, Mask]:
    """Reflect a grid about 0, so that its upper end can be refined as a lower end."""
    return -nodes[::-1], density[::-1], masses[::-1], is_usable[::-1]


def _can_refine_edge(nodes: Array, is_usable: Mask) -> bool:
    """Return whether the nodes of the first N_EDGE_CELLS cells are all usable and distinct."""
    return bool(is_usable[: N_EDGE_CELLS + 1].all() and np.diff(nodes[: N_EDGE_CELLS + 1]).all())


def _refine_edge(
    nodes: Array, density: Array, masses: Array, is_usable: Mask
) -> tuple[Array, Array, Array, Mask]:
    """Replace the first N_EDGE_CELLS cells by cells that shrink geometrically towards nodes[0]."""
    edge, interior = slice(N_EDGE_CELLS + 1), slice(N_EDGE_CELLS + 1, None)
    log_density = PchipInterpolator(nodes[edge] - nodes[0], np.log(density[edge]))
    offsets = np.r_[0, EDGE_NODE_FRACTIONS * (nodes[N_EDGE_CELLS] - nodes[0])]
    edge_density = np.exp(log_density(offsets))
    midpoint_density = np.exp(log_density((offsets[:-1] + offsets[1:]) / 2))
    return (
        np.r_[nodes[0] + offsets, nodes[interior]],
        np.r_[edge_density, density[interior]],
        np.r_[integrate_simpson(offsets, edge_density, midpoint_density), masses[N_EDGE_CELLS:]],
        np.r_[np.ones(len(offsets), bool), is_usable[interior]],
    )
