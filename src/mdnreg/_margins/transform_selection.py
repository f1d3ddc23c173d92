"""The choice of a target's transform, by the evidence of a quick regression on the features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from mdnreg._data.column_statistics import (
    compute_quantiles,
    estimate_location_scale,
    find_inlier_range,
)
from mdnreg._margins import defaults
from mdnreg._margins.clusters import find_distant_clusters
from mdnreg._margins.curves import (
    Curve,
    Identity,
    NormalScores,
    SoftEdges,
    make_folded_power,
    propose_curves,
)
from mdnreg._margins.regression_evidence import RegressionEvidence
from mdnreg._margins.table import TableMargin
from mdnreg._margins.tabulation import insert_jumps, tabulate_curve
from mdnreg._margins.transform import ColumnTransform
from mdnreg._utils.types import Array, Mask
from mdnreg.distributions._schema import ColumnSchema


@dataclass(frozen=True)
class RegressionSample:
    """Some uncensored rows: (m, n) basis functions of their features, and one target."""

    basis: Array
    y: Array
    sample_weight: Array

    def compute_explained_variance(self, low: float = -np.inf, high: float = np.inf) -> float:
        """Return the fraction of the variance of `y`, within bounds, that the basis explains."""
        weights = self.sample_weight / self.sample_weight.sum()
        rows = np.vstack([self.basis, np.clip(self.y, low, high)])
        rows -= (rows @ weights)[:, None]
        rows[-1] /= np.abs(rows[-1]).max() or 1.0
        gram = rows * weights @ rows.T
        ridge = defaults.EXPLAINED_VARIANCE_RIDGE * np.eye(len(self.basis))
        explained = gram[-1, :-1] @ np.linalg.solve(gram[:-1, :-1] + ridge, gram[-1, :-1])
        return float(explained / gram[-1, -1]) if gram[-1, -1] else 1.0


@dataclass(frozen=True)
class TransformFit:
    """A transform, and the values that a model should give kernels of their own."""

    transform: ColumnTransform | None
    # The point masses that the transform leaves to a fixed kernel. The others have a wide interval.
    kernel_point_masses: Array = field(default_factory=lambda: np.empty(0))
    # The first and last values that are neither point masses nor outliers, if they are known.
    inlier_range: tuple[float, float] | None = None
    # The medians of the distant clusters, except for the largest.
    minor_cluster_centers: Array = field(default_factory=lambda: np.empty(0))


def fit_transform(
    schema: ColumnSchema,
    values: Array,
    counts: Array,
    sample: RegressionSample,
    *,
    row_counts: Array | None = None,
    needs_soft_edges: bool = True,
    may_be_curved: Callable[[], bool] = lambda: False,
) -> TransformFit:
    """Return the transform of a linear column from its unique values, or None if it needs none.

    A model of a few wide kernels `needs_soft_edges`, since it cannot follow a jump at a bound.
    `may_be_curved` says whether the column is part of a joint density that may be thin and curved.
    """
    is_point_mass = np.isin(values, schema.point_masses)
    if np.count_nonzero(~is_point_mass) < 2:
        is_point_mass[:] = False
    masses, mass_fractions = values[is_point_mass], counts[is_point_mass] / counts.sum()
    row_counts = (counts if row_counts is None else row_counts)[~is_point_mass]
    values, counts = values[~is_point_mass], counts[~is_point_mass]
    # A power of two changes no digit, so a point mass is exactly on its knot.
    unit = 2.0 ** np.frexp(estimate_location_scale(values, counts)[1])[1]
    clusters = find_distant_clusters(values, row_counts, schema.resolution)
    column = _ScaledColumn(schema, values, counts, clusters, unit)
    curve = column.select_curve(sample, ~np.isin(sample.y, masses), needs_soft_edges, may_be_curved)
    inlier_range = tuple(unit * np.array(column.find_inlier_range(curve)))
    centers = _find_minor_cluster_centers(clusters, values, counts)
    is_plain = isinstance(curve, Identity) and schema.is_unconstrained
    if is_plain and not len(clusters):
        return TransformFit(None)
    table = column.tabulate(curve)
    if is_plain and len(table.standardized_knots) == clusters.size:
        # No gap was long enough to shorten.
        return TransformFit(None, inlier_range=inlier_range, minor_cluster_centers=centers)
    is_inside = (masses > schema.low) & (masses < schema.high)
    has_kernel = _select_kernel_point_masses(mass_fractions, is_inside)
    if len(masses):
        heights = _compute_jump_heights(table, values, counts, masses, mass_fractions, has_kernel)
        has_knot = is_inside | (not schema.is_discrete)
        table = insert_jumps(table, masses[has_knot], (heights * is_inside)[has_knot])
    return TransformFit(ColumnTransform(schema, table), masses[has_kernel], inlier_range, centers)


class _ScaledColumn:
    """The values that are not point masses, divided by `unit`."""

    def __init__(
        self, schema: ColumnSchema, values: Array, counts: Array, clusters: Array, unit: float
    ) -> None:
        self._schema, self._unit, self._counts = schema, unit, counts
        with np.errstate(over="ignore"):
            self._values = np.clip(
                values / unit, -defaults.MAX_ABS_AXIS_VALUE, defaults.MAX_ABS_AXIS_VALUE
            )
        self._clusters, self._step = clusters / unit, schema.step / unit
        self._poles = self._find_pole(schema.low, 1), self._find_pole(schema.high, -1)

    def _find_pole(self, bound: float, sign: int) -> float:
        """Return where a curve may diverge, below (`sign` 1) or above (-1) the values."""
        pole = bound / self._unit - sign * self._step
        distances, counts = sign * (self._values[::sign] - pole), self._counts[::sign]
        # A power of the distance from a remote bound is a straight line, less its digits.
        if distances[0] > defaults.MAX_POLE_DISTANCE:
            return -sign * np.inf
        if bound in self._schema.point_masses and not self._step:
            # A density that is level up to a point mass continues past it on the latent scale.
            near, far = compute_quantiles(distances, counts, defaults.LEVEL_EDGE_QUANTILES)
            if abs(near / far - 0.25) < defaults.LEVEL_EDGE_TOLERANCE:
                return -sign * np.inf
        return pole

    def select_curve(
        self,
        sample: RegressionSample,
        is_eligible: Mask,
        needs_soft_edges: bool,
        may_be_curved: Callable[[], bool],
    ) -> Curve:
        """Return the curve of the highest evidence. Any but the identity must gain a margin."""
        low, high = self.find_inlier_range(Identity())
        y = sample.y / self._unit
        is_used = is_eligible & (y >= low) & (y <= high)
        if sample.sample_weight[is_used].sum() < defaults.MIN_TRANSFORM_ROWS:
            return Identity()
        y = y[is_used]
        # Membership of a cluster is equally likely under every curve, so it is conditioned on.
        indicators = defaults.CLUSTER_INDICATOR_GAIN * (y >= self._clusters[1:, :1])
        basis = np.vstack([sample.basis[:, is_used], indicators])
        regression = RegressionEvidence(basis, sample.sample_weight[is_used])
        weights = sample.sample_weight[is_used] / regression.weight_sum

        def score_curves(curves: Sequence[Curve]) -> Array:
            latent, log_derivatives, variances = self._apply_curves(curves, y)
            evidences = regression.compute_log_evidence(latent, variances)
            penalties = np.array([curve.n_parameters for curve in curves]) * (
                defaults.MIN_GAIN_PER_PARAMETER
                + 0.5 * np.log(regression.weight_sum) / regression.weight_sum
            )
            log_jacobians = log_derivatives @ weights
            if np.isfinite(self._poles).all():
                excess = _compute_deviations(log_derivatives, weights)
                if mild:
                    excess -= _compute_deviations(self._apply_curves([mild], y)[1], weights)
                penalties += defaults.BOUNDED_DISTORTION_PENALTY * np.clip(excess, 0, 1)
            return evidences + log_jacobians - penalties

        is_inlier = (self._values >= low) & (self._values <= high)
        values, counts = self._values[is_inlier], self._counts[is_inlier]
        if len(values) < defaults.MIN_TRANSFORM_VALUES:
            return Identity()
        curves = list(propose_curves(values, counts, *self._poles, self._step))
        mild: Curve | None = None
        if needs_soft_edges and np.isfinite(self._poles).all():
            mild = make_folded_power(counts.sum(), *self._poles)
            if may_be_curved():
                mild = SoftEdges(
                    *self._poles, defaults.SOFT_EDGE_FRACTION * float(np.ptp(self._poles))
                )
                curves.append(mild)
        scores = score_curves(curves)
        scores[0] += defaults.MIN_GAIN_OVER_PLAIN * self._schema.is_unconstrained
        best = curves[int(scores.argmax())]
        if (isinstance(best, Identity) and self._schema.is_unconstrained) or len(self._clusters):
            return best
        flexible = NormalScores(best, values, counts)
        is_better = flexible.is_unimodal and score_curves([flexible])[0] > scores.max()
        return flexible if is_better else best

    def _apply_curves(self, curves: Sequence[Curve], y: Array) -> tuple[Array, Array, Array | None]:
        """Return (k, n) latent values, log derivatives, and variances within discrete cells."""
        if not self._step:
            latent, derivatives = np.stack([curve.evaluate(y) for curve in curves], axis=1)
            return latent, np.log(derivatives), None
        lows, highs = (
            np.array([curve.evaluate(y + offset)[0] for curve in curves])
            for offset in (-self._step / 2, self._step / 2)
        )
        widths = np.maximum(highs - lows, 1e-300)
        return (lows + highs) / 2, np.log(widths), widths**2 / 12

    def find_inlier_range(self, curve: Curve) -> tuple[float, float]:
        """Return the first and last values that are not outliers on the curve's scale."""
        if len(self._clusters):
            return self._clusters[0, 0], self._clusters[-1, 1]
        latent = curve.evaluate(self._values)[0]
        low, high = find_inlier_range(latent, self._counts)
        is_inlier = (latent >= low) & (latent <= high)
        first, last = self._values[is_inlier][[0, -1]]
        margin = defaults.MIN_INLIER_STEPS * self._step
        inliers = self._values[(self._values >= first - margin) & (self._values <= last + margin)]
        return inliers[0], inliers[-1]

    def tabulate(self, curve: Curve) -> TableMargin:
        """Return the spline of a curve. Past its knots it is linear, or logarithmic at a bound."""
        schema, median = self._schema, compute_quantiles(self._values, self._counts, 0.5)
        ends = np.add(self.find_inlier_range(curve), [-self._step / 2, self._step / 2])
        # A tail that the curve compresses is heavy, and continues some way past the data.
        extended = ends + defaults.TAIL_EXTENSION * (ends - median)
        is_heavy = curve.evaluate(extended)[1] < curve.evaluate(ends)[1]
        is_heavy &= (extended > self._poles[0]) & (extended < self._poles[1])
        low, high = np.where(is_heavy, extended, ends)
        knots, latent, derivatives = tabulate_curve(curve, (low, high), self._clusters)
        # An offset would take the digits of a short jump.
        latent -= np.interp(median, knots, latent)
        low, high = [
            sign * np.inf if schema.is_discrete or bound in schema.point_masses else bound
            for sign, bound in ((-1, schema.low), (1, schema.high))
        ]
        return TableMargin(
            0.0, self._unit, knots, latent, derivatives, low, high, has_linear_tails=True
        )


def _compute_deviations(rows: Array, weights: Array) -> Array:
    return np.sqrt((rows - (rows @ weights)[:, None]) ** 2 @ weights)


def _find_minor_cluster_centers(clusters: Array, values: Array, counts: Array) -> Array:
    members = [(values >= first) & (values <= last) for first, last in clusters]
    members.sort(key=lambda is_member: counts[is_member].sum())
    return np.array([compute_quantiles(values[mask], counts[mask], 0.5) for mask in members[:-1]])


def _select_kernel_point_masses(fractions: Array, is_inside: Mask) -> Mask:
    """Return which point masses need a kernel, so that the features can set their probability.

    Many light masses are heaps on round numbers, whose probability follows the density around them.
    """
    has_kernel = fractions >= defaults.MIN_KERNEL_MASS_FRACTION
    has_kernel[np.argsort(-fractions, kind="stable")[defaults.MAX_POINT_MASS_KERNELS :]] = False
    if is_inside.sum() > defaults.MAX_ISOLATED_POINT_MASSES:
        has_kernel &= ~is_inside | (fractions > defaults.MAX_HEAP_FRACTION)
    return has_kernel


def _compute_jump_heights(
    table: TableMargin,
    values: Array,
    counts: Array,
    masses: Array,
    mass_fractions: Array,
    has_kernel: Mask,
) -> Array:
    """Return the latent length of each point mass's interval.

    A heap's interval is as long as one that holds as many other rows beside it. A mass with a
    kernel gets a very short one, which the other kernels hardly reach.
    """
    latent = table.forward(values)[0]
    levels = (np.cumsum(counts) - counts / 2) / counts.sum()
    radius = defaults.HEAP_DENSITY_WINDOW
    centers = np.clip(np.interp(masses, values, levels), 2 * radius, 1 - 2 * radius)
    lengths = np.interp(centers + radius, levels, latent) - np.interp(
        centers - radius, levels, latent
    )
    heap_heights = lengths / (2 * radius) * mass_fractions / (1 - mass_fractions.sum())
    short_height = defaults.KERNEL_JUMP_HEIGHT * estimate_location_scale(latent, counts)[1]
    return np.where(has_kernel, short_height, np.maximum(heap_heights, short_height))
