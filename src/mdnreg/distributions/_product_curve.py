"""The restriction of Gaussian kernels to the curve on which two latent variables give one value.

The variables are one target's latent values in the two operands of a product. Along the curve, a
kernel is a function of the primary variable alone, which is integrated by quadrature.
"""

from dataclasses import dataclass

import numpy as np
lazy from scipy.special import log_ndtr

from mdnreg._utils.types import Array, Mask
from mdnreg.distributions._alignment import Alignment, fit_kernels_in_cells, to_finite
from mdnreg.distributions._kernel_list import Indices, KernelList, concatenate_kernels
from mdnreg.distributions._kernel_splitting import ScoreTable, match_moments, normalize_log_terms
from mdnreg.distributions._warp import LOG_SQRT_TWO_PI, check_log_derivatives

# Panels have edges at these scores of both variables, and at these fractions of the range.
EDGE_SCORES, EDGE_FRACTIONS = np.linspace(-6, 6, 7), np.linspace(0, 1, 13)
# A kernel that may be split needs several nodes in each of its parts.
FINE_EDGE_FRACTIONS = np.linspace(0, 1, 29)
# The two Gauss-Legendre nodes of a panel, as fractions of its width.
NODE_FRACTIONS = 0.5 + np.array([-0.5, 0.5]) / np.sqrt(3)
NODE_COUNT = len(NODE_FRACTIONS) * (2 * len(EDGE_SCORES) + len(FINE_EDGE_FRACTIONS))
# This Gauss-Hermite rule suffices where the secondary's log density has at most this range over the
# nodes, and this second difference across them, as a prior's has over a narrow kernel.
HERMITE_SCORES, HERMITE_WEIGHTS = np.polynomial.hermite_e.hermegauss(7)
MAX_SMOOTH_RANGE, MAX_SMOOTH_CURVATURE = 8.0, 3.0
# A value outside the primary's support has this score, beyond which the kernel underflows.
OUTSIDE_SCORE = 40.0
# The range ends at the first edges whose log density is this far below the greatest.
LOG_DENSITY_RANGE = 16.0
# A range with a wider gap between its edges than this fraction is searched again. Each search
# narrows it at most sixfold.
MAX_GAP_FRACTION, MAX_SEARCH_COUNT = 0.3, 10
# A kernel that spans at most this many discrete values is split into one part for each.
MAX_CELLS = 32
# The error, in units of skewness, if a bend of the curve causes all of a variable's variance.
QUADRATIC_ERROR = 8.0
# Scores are clipped to this, so that their fourth powers are finite.
MAX_ABS_SCORE = 1e50


@dataclass(frozen=True)
class Curve:
    """The curve in the scores z1 and z2 of each of P kernels. Every array is (P, 1).

    The primary variable is ``mean + scale * z1``, and the secondary variable is
    ``other_mean + slope * z1 + other_scale * z2``.
    """

    alignment: Alignment
    mean: Array
    scale: Array
    other_mean: Array
    slope: Array
    other_scale: Array

    def select(self, indices: Indices) -> Curve:
        arrays = self.mean, self.scale, self.other_mean, self.slope, self.other_scale
        return Curve(self.alignment, *(array[indices] for array in arrays))

    def to_values(self, scores: Array) -> Array:
        return to_finite(self.alignment.primary.inverse(self.mean + self.scale * scores))

    def to_scores(self, latent: Array) -> Array:
        scores = (latent - self.mean) / self.scale
        return np.nan_to_num(scores, posinf=OUTSIDE_SCORE, neginf=-OUTSIDE_SCORE)

    def evaluate(self, scores: Array) -> tuple[Array, Array]:
        """Return z2 and the log density of the secondary plus a constant, at (P, N) `scores` z1."""
        values, transform = self.to_values(scores), self.alignment.secondary
        centers = self.other_mean + self.slope * scores
        with np.errstate(over="ignore", divide="ignore"):
            if transform is None:
                residuals = (values - centers) / self.other_scale
                terms = -0.5 * residuals**2 - np.log(self.other_scale)
            else:
                intervals = transform.to_intervals(values.ravel()).reshape(3, *values.shape)
                lows, highs = (intervals[:2] - centers) / self.other_scale
                # The most probable point of a latent interval stands for all of it.
                residuals = np.clip(0.0, lows, highs)
                terms = -0.5 * residuals**2 - np.log(self.other_scale)
                is_interval = intervals[0] < intervals[1]
                log_masses = _integrate_normal(lows[is_interval], highs[is_interval])
                terms[is_interval] = log_masses + LOG_SQRT_TWO_PI
                terms += check_log_derivatives(intervals[2])
                terms += self.alignment.compute_log_corrections(values)
            return residuals.clip(-MAX_ABS_SCORE, MAX_ABS_SCORE), terms

    def compute_log_density(self, scores: Array) -> Array:
        """Return the log density of z1 along the curve, up to a constant."""
        return self.evaluate(scores)[1] - 0.5 * scores**2


@dataclass(frozen=True)
class CurveRestriction:
    """Kernels, weighted by their integrals along the curve, and the tables of their scores there.

    `variables` holds the indices of the primary and the secondary variable.
    """

    kernels: KernelList
    variables: tuple[int, int]
    curve: Curve
    table: ScoreTable

    def estimate_errors(self) -> Array:
        """Return the error of one Gaussian for each kernel, in units of skewness."""
        errors = self.table.measure_non_normality()
        if self.curve.alignment.primary.schema.is_discrete:
            return np.maximum(errors, 1.0)
        # A bend of the curve also distorts the variables that are correlated with the secondary.
        masses, scores = self.table.masses[:, None], self.table.scores
        offsets = scores - np.vecdot(masses, scores)[..., None]
        covariances = (masses * offsets) @ offsets.mT
        explained = covariances[:, 0, 1] ** 2 / np.maximum(covariances[:, 0, 0], 1e-100)
        slopes = np.vecdot(self.kernels.get_factors(), self.table.directions[:, 1:])
        squared_slopes = (np.delete(slopes, self.variables, axis=1) ** 2).max(axis=1, initial=0)
        added_variances = np.maximum(covariances[:, 1, 1] - explained, 0) * squared_slopes
        fractions = added_variances / np.maximum(added_variances + 1 - squared_slopes, 1e-15)
        return errors + QUADRATIC_ERROR * fractions

    def approximate(self) -> KernelList:
        """Return one Gaussian for each kernel."""
        return match_moments(self.kernels, self.table, self.table.masses[:, None])

    def split(self, is_split: Mask) -> KernelList:
        """Return several Gaussians for each kernel where `is_split`, and one for each other."""
        whole = self.table.select(~is_split)
        results = [match_moments(self.kernels.select(~is_split), whole, whole.masses[:, None])]
        indices = np.flatnonzero(is_split)
        if step := self.curve.alignment.primary.schema.step:
            values = self.curve.select(indices).to_values(self.table.scores[indices, 0])
            cells = np.rint((values - values[:, :1]) / step)
            is_listed = cells[:, -1] < MAX_CELLS
            results.append(self._split_into_cells(indices[is_listed], cells[is_listed]))
            indices = indices[~is_listed]
        table = self.table.select(indices)
        results.append(match_moments(self.kernels.select(indices), table, table.fit_parts()))
        return concatenate_kernels(results)

    def _split_into_cells(self, indices: Indices, cells: Array) -> KernelList:
        """Return a kernel for each discrete value. `cells` numbers the values of the nodes."""
        table, j = self.table.select(indices), self.variables[0]
        parts = table.masses[:, None] * (cells[:, None] == np.arange(MAX_CELLS)[:, None])
        kernels = match_moments(self.kernels.select(indices), table, parts)
        transform = self.curve.alignment.primary
        values = transform.inverse(kernels.means[:, j])
        kernels.means[:, j], kernels.scales[:, j] = fit_kernels_in_cells(transform, values)
        # The position within a cell means nothing, so it gets a source of variation of its own.
        factors = kernels.get_factors()
        factors[:, j] = np.arange(factors.shape[2]) == factors.shape[1] + j
        return kernels


def restrict_to_curve(
    kernels: KernelList, variables: tuple[int, int], alignment: Alignment, *, is_coarse: bool
) -> list[CurveRestriction]:
    """Restrict `kernels`, in one group for each quadrature rule.

    With `is_coarse`, smooth kernels get a rule that has too few nodes for splitting them.
    """
    first, second = (kernels.get_factors()[:, j] for j in variables)
    mean, other_mean = (kernels.means[:, j, None] for j in variables)
    scale, other_scale = (kernels.scales[:, j, None] for j in variables)
    correlations = np.vecdot(first, second)[:, None]
    second = second - correlations * first
    norms = np.linalg.norm(second, axis=1, keepdims=True)
    directions = np.stack([first, second / norms], axis=1)
    slope = other_scale * correlations
    curve = Curve(alignment, mean, scale, other_mean, slope, other_scale * norms)

    def tabulate(indices: Indices, scores: Array, log_masses: Array) -> CurveRestriction:
        masses, log_integrals = normalize_log_terms(log_masses)
        subset = kernels.select(indices)
        subset.log_weights += log_integrals
        table = ScoreTable(directions[indices], scores, masses)
        return CurveRestriction(subset, variables, curve.select(indices), table)

    groups, indices = [], np.arange(len(kernels))
    if is_coarse and not alignment.primary.schema.is_discrete:
        scores = np.broadcast_to(HERMITE_SCORES, (len(kernels), len(HERMITE_SCORES)))
        residuals, terms = curve.evaluate(scores)
        is_smooth = terms.min(axis=1) > terms.max(axis=1) - MAX_SMOOTH_RANGE
        with np.errstate(invalid="ignore"):
            curvatures = terms[:, 0] + terms[:, -1] - 2 * terms[:, len(HERMITE_SCORES) // 2]
        is_smooth &= np.abs(curvatures) < MAX_SMOOTH_CURVATURE
        breakpoints = curve.to_scores(alignment.get_breakpoints())
        is_smooth &= (np.abs(breakpoints) > EDGE_SCORES[-1]).all(axis=1)
        pairs = np.stack([scores, residuals], axis=1)[is_smooth]
        log_masses = terms[is_smooth] + np.log(HERMITE_WEIGHTS)
        groups, indices = [tabulate(indices[is_smooth], pairs, log_masses)], indices[~is_smooth]
    remainder = curve.select(indices)
    edges = _find_edges(remainder, EDGE_FRACTIONS if is_coarse else FINE_EDGE_FRACTIONS)
    widths = np.diff(edges).repeat(len(NODE_FRACTIONS), axis=1)
    fractions = np.resize(NODE_FRACTIONS, widths.shape[1])
    scores = edges[:, :-1].repeat(len(NODE_FRACTIONS), axis=1) + widths * fractions
    residuals, terms = remainder.evaluate(scores)
    with np.errstate(divide="ignore"):
        log_masses = terms - 0.5 * scores**2 + np.log(widths / len(NODE_FRACTIONS))
    return [*groups, tabulate(indices, np.stack([scores, residuals], axis=1), log_masses)]


def _find_edges(curve: Curve, fractions: Array) -> Array:
    """Return the sorted edges of each kernel's panels, as scores of the primary variable."""
    alignment = curve.alignment
    other_latent = curve.other_mean + np.hypot(curve.slope, curve.other_scale) * EDGE_SCORES
    other_scores = curve.to_scores(alignment.to_primary_latent(other_latent))
    breakpoints = curve.to_scores(alignment.get_breakpoints())
    own_scores = np.broadcast_to(EDGE_SCORES, other_scores.shape)
    edges = np.sort(np.hstack([own_scores, other_scores, breakpoints]))
    edges = edges.clip(-MAX_ABS_SCORE, MAX_ABS_SCORE)
    lows, highs, needs_search = _find_range(edges, curve.compute_log_density(edges))
    indices = np.flatnonzero(needs_search)
    for _ in range(MAX_SEARCH_COUNT):
        if not len(indices):
            break
        points = _add_uniform_edges(edges[indices], lows[indices], highs[indices], EDGE_FRACTIONS)
        log_densities = curve.select(indices).compute_log_density(points)
        lows[indices], highs[indices], needs_search = _find_range(points, log_densities)
        indices = indices[needs_search]
    if step := alignment.primary.schema.step:
        values = curve.to_values(lows) + step * np.arange(MAX_CELLS)
        edges = np.hstack([edges, curve.to_scores(alignment.primary.to_upper_ends(values))])
    return _add_uniform_edges(edges, lows, highs, fractions)


def _add_uniform_edges(edges: Array, lows: Array, highs: Array, fractions: Array) -> Array:
    return np.sort(np.hstack([edges.clip(lows, highs), lows + (highs - lows) * fractions]))


def _find_range(points: Array, log_densities: Array) -> tuple[Array, Array, Mask]:
    """Return the points that enclose the high densities, and whether the range is still coarse."""
    is_high = log_densities >= log_densities.max(axis=1, keepdims=True) - LOG_DENSITY_RANGE
    firsts = np.where(is_high, points, np.inf).min(axis=1, keepdims=True)
    lasts = np.where(is_high, points, -np.inf).max(axis=1, keepdims=True)
    lows = np.where(points < firsts, points, points[:, :1]).max(axis=1, keepdims=True)
    highs = np.where(points > lasts, points, points[:, -1:]).min(axis=1, keepdims=True)
    gaps = np.maximum(firsts - lows, highs - lasts)
    return lows, highs, (gaps > MAX_GAP_FRACTION * (highs - lows))[:, 0]


def _integrate_normal(lows: Array, highs: Array) -> Array:
    """Return the log probability of a standard normal between `lows` and `highs`."""
    log_near, log_far = log_ndtr(np.minimum(highs, -lows)), log_ndtr(np.minimum(lows, -highs))
    with np.errstate(invalid="ignore"):
        return log_near + np.log(-np.expm1(np.fmin(log_far - log_near, 0)))
