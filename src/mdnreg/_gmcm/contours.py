"""Contours of two columns that correspond to a small probability of exceedance."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtr, ndtri
lazy import contourpy

from mdnreg._gmcm.latent import LatentMixture
from mdnreg._gmcm.model import JointModel
from mdnreg._gmcm.rosenblatt import invert_latent_rosenblatt
from mdnreg._utils.types import Array, Indices
from mdnreg.distributions._transform import Transform

# The vertices of an IFORM contour. A multiple of 4 includes the extremes of the first column.
N_IFORM_VERTICES = 720
# The grid omits this fraction of the exceedance in each tail of each column.
OMITTED_FRACTION = 1e-4
# An axis starts with this many edges, equally spaced in normal scores.
N_INITIAL_EDGES = 400
# A cell is split into N_SUBCELLS if their probabilities differ by more than MAX_SUBCELL_RATIO, as
# they do beside a gap between modes. The other two constants bound the work.
N_SUBCELLS = 4
MAX_SUBCELL_RATIO = 1.3
MAX_SPLIT_ROUNDS = 10
MAX_SPLITS_PER_ROUND = 32
# The midpoint rule gets at least this many latent cells for each scale of a component.
CELLS_PER_SCALE = 4


def compute_iform_contour(model: JointModel, columns: Indices, exceedance: float) -> list[Array]:
    """Return the inverse Rosenblatt transform of a circle of normal scores, as a closed polygon."""
    angles = 2 * np.pi / N_IFORM_VERTICES * (np.arange(N_IFORM_VERTICES + 1) % N_IFORM_VERTICES)
    z = -ndtri(exceedance) * np.array([np.cos(angles), np.sin(angles)])
    y = invert_latent_rosenblatt(model.latent.select_columns(columns), ndtr(-np.abs(z)), z > 0)
    transforms = [model.get_latent_transform(int(column)) for column in columns]
    return [np.column_stack(list(map(_to_unwrapped_values, transforms, y, strict=True)))]


def compute_density_contour(model: JointModel, columns: Indices, exceedance: float) -> list[Array]:
    """Return closed polygons around the densest cells, which hold all but `exceedance`."""
    latent = model.latent.select_columns(columns)
    first, second = (
        _GridAxis.from_margin(model.get_latent_transform(int(column)), latent, j, exceedance)
        for j, column in enumerate(columns)
    )
    masses = _integrate_cells(latent, first, second)
    log_densities = np.log(np.maximum(masses, np.finfo(float).tiny))
    log_densities -= np.log(np.diff(second.edges))[:, None] + np.log(np.diff(first.edges))
    order = np.argsort(log_densities, axis=None)
    index = min(int(masses.ravel()[order].cumsum().searchsorted(exceedance)), len(order) - 2)
    level = log_densities.ravel()[order[[max(index - 1, 0), index]]].mean()
    # The outermost cells keep their density up to their edges, which may be bounds.
    generator = contourpy.contour_generator(
        first.nodes, second.nodes, np.pad(log_densities, 1, "edge"), fill_type="OuterOffset"
    )
    return list(map(_join_holes, *generator.filled(level, np.inf), strict=True))


def _to_unwrapped_values(transform: Transform, y: Array) -> Array:
    """Return the values of latent points. Angles increase from the cut, without wrapping."""
    return transform.warp.inverse(y) if transform.schema.period else transform.inverse(y)


@dataclass(frozen=True)
class _GridAxis:
    """The cells of one column. Cell i consists of the latent cells from `starts[i]` to the next."""

    edges: Array
    latent_edges: Array
    starts: Indices

    @classmethod
    def from_margin(
        cls, transform: Transform, latent: LatentMixture, j: int, exceedance: float
    ) -> Self:
        min_mass = max(OMITTED_FRACTION * exceedance, np.finfo(float).tiny)
        max_score = -ndtri(min_mass)
        y = latent.scores_to_latent(j, np.linspace(-max_score, max_score, N_INITIAL_EDGES))
        values = np.unique(_to_unwrapped_values(transform, y))
        values, step = values[np.isfinite(values)], transform.schema.step
        to_latent = (
            (lambda x: transform.warp.forward(x)[0])
            if transform.schema.period
            else transform.to_upper_ends
        )
        edges = np.r_[values[0] - step, values] + step / 2 if step else values
        for _ in range(MAX_SPLIT_ROUNDS):
            subedges = np.linspace(edges[:-1], edges[1:], N_SUBCELLS + 1)
            if step:
                subedges = edges[0] + step * np.round((subedges - edges[0]) / step)
            z = latent.latent_to_scores(j, to_latent(subedges))
            masses = np.abs(np.diff(ndtr(np.where(z[0] > 0, -z, z)), axis=0))
            masses = np.where(np.diff(subedges, axis=0) > 0, masses + min_mass, np.nan)
            ratios = np.fmax.reduce(masses) / np.fmin.reduce(masses)
            cells = np.argsort(-ratios)[:MAX_SPLITS_PER_ROUND]
            edges = np.union1d(edges, subedges[1:-1, cells[ratios[cells] > MAX_SUBCELL_RATIO]])
        # The first cell includes any point mass on its low edge.
        cell_edges = np.maximum.accumulate(np.r_[y[0], np.clip(to_latent(edges[1:]), y[0], y[-1])])
        latent_edges = _resolve_components(latent, j, np.union1d(y, cell_edges), max_score)
        return cls(edges, latent_edges, latent_edges.searchsorted(cell_edges[:-1]))

    @property
    def nodes(self) -> Array:
        """The centers of the cells, between two points just outside the first and the last."""
        ends = np.nextafter(self.edges[[0, -1]], [-np.inf, np.inf])
        return np.r_[ends[0], self.edges[:-1] + np.diff(self.edges) / 2, ends[1]]

    def sum_cells(self, densities: Array) -> Array:
        """Integrate over each cell the `densities`, whose last axis runs over latent cells."""
        masses = np.pad(densities * np.diff(self.latent_edges), [(0, 0), (0, 1)])
        is_empty = np.diff(self.starts, append=len(self.latent_edges)) == 0
        return np.where(is_empty, 0.0, np.add.reduceat(masses, self.starts, axis=1))


def _resolve_components(latent: LatentMixture, j: int, edges: Array, max_score: float) -> Array:
    """Return `edges` with more points wherever a component is too narrow for their spacing."""
    offsets = np.arange(-max_score, max_score, 1 / CELLS_PER_SCALE)
    for mean, scale in zip(latent.means[:, j], latent.covariances[:, j, j] ** 0.5, strict=True):
        points = np.clip(mean + scale * offsets, edges[0], edges[-1])
        widths = np.diff(edges)[edges[1:-1].searchsorted(points)]
        edges = np.union1d(edges, points[widths > scale / CELLS_PER_SCALE])
    return edges


def _integrate_cells(latent: LatentMixture, first: _GridAxis, second: _GridAxis) -> Array:
    """Return the probability of each cell, with one row for each cell of `second`."""
    centers = [(axis.latent_edges[:-1] + axis.latent_edges[1:]) / 2 for axis in (first, second)]
    points = np.array(np.meshgrid(*centers))
    densities = np.empty(points.shape[1:])
    latent.evaluator.compute_log_density(points.reshape(2, -1), None, densities.reshape(-1))
    return second.sum_cells(first.sum_cells(np.exp(densities, out=densities)).T).T


def _join_holes(points: Array, offsets: Indices) -> Array:
    """Return one polygon, in which a cut of zero width joins each hole to the outer boundary."""
    polygon, *holes = np.split(points, offsets[1:-1])
    for hole in holes:
        nearest = np.hypot(*(polygon - hole[0]).T).argmin()
        polygon = np.vstack([polygon[: nearest + 1], hole, polygon[nearest:]])
    return polygon
