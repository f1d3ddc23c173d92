"""Repeated values, which a density alone would rank as the most ordinary of all.

A rare value far beyond the rest of its column, such as a code of -9999, is isolated. Any other
point mass has a probability, which must become a density to be compared with its neighbors.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import log_ndtr, ndtr, ndtri, ndtri_exp

from mdnreg._gmcm.prediction import MAX_ABS_NORMAL_SCORE
from mdnreg._margins.transform import ColumnTransform
from mdnreg._utils.types import Array, Mask
from mdnreg.distributions._schema import ColumnSchema
lazy from mdnreg._gmcm.model import JointModel

# A more frequent value is part of the column's distribution, however distant it is.
MAX_RARE_PROBABILITY = 0.025
# Gaps are sought between quantiles this far apart, and measured across two such steps.
QUANTILE_STEP = 0.001
# A gap isolates a value if it exceeds this fraction of the range of the next SHOULDER_PROBABILITY
# of the column. The spacings of a heavy tail can do so too, so the quantiles beyond the gap must
# also agree to within MAX_WIDTH_PER_GAP.
MIN_GAP_PER_SHOULDER = 0.5
SHOULDER_PROBABILITY = 0.1
MAX_WIDTH_PER_GAP = 0.05
# A margin can smooth a few repeats into a wide kernel. Whatever its width, it is isolated by a gap
# of this many times the distance from the median to the gap.
MAX_GAP_PER_SPREAD = 10.0
# A discrete column's gap must skip at least this many values.
MIN_SKIPPED_VALUES = 2
# An isolated value is always an anomaly: its probability is this times a normal tail.
ISOLATED_PROBABILITY = 1e-4
# The density around a point mass is averaged over this many scales on each side.
NEIGHBORHOOD_RADIUS = 0.1
# A component with more of its probability on one rare point mass only describes that value.
MAX_COMPONENT_FRACTION = 0.5


@dataclass(frozen=True)
class IsolatedValues:
    """The (2, d) `limits` at and beyond which values are isolated, low and then high.

    Distances are measured from the (d,) `medians`, in the (2, d) `scales` of each side.
    """

    limits: Array
    medians: Array
    scales: Array

    @classmethod
    def from_model(cls, model: JointModel) -> Self:
        n_levels = round((MAX_RARE_PROBABILITY + SHOULDER_PROBABILITY) / QUANTILE_STEP) + 2
        tail = np.r_[QUANTILE_STEP * (np.arange(n_levels) + 0.5), 0.5]
        u = np.tile(np.r_[tail, 1 - tail][:, None], len(model.margins))
        # The high side is negated, so that both sides increase towards the median.
        signs = np.array([[1.0], [-1.0]])
        quantiles = signs[:, None] * model.from_uniforms(u, 1).reshape(2, len(tail), -1)
        limits, scales = np.full((2, u.shape[1]), -np.inf), np.ones((2, u.shape[1]))
        for j in range(u.shape[1]):
            schema = model.get_latent_transform(j).schema
            if not schema.period:
                for side in range(2):
                    limits[side, j], scales[side, j] = _find_limit(quantiles[side, :, j], schema)
        return cls(signs * limits, quantiles[0, -1], scales)

    def find_entries(self, rows: Array) -> Mask | None:
        """Return which of the (n, d) entries are isolated, or None if none is."""
        if not np.isfinite(self.limits).any():
            return None
        is_isolated = (rows <= self.limits[0]) | (rows >= self.limits[1])
        return is_isolated if is_isolated.any() else None

    def compute_log_probabilities(self, rows: Array) -> Array:
        """Return the log tail probabilities that the (n, d) entries have if they are isolated."""
        with np.errstate(over="ignore"):
            distances = np.abs(rows - self.medians) / np.where(rows < self.medians, *self.scales)
        return np.log(ISOLATED_PROBABILITY) + log_ndtr(-np.minimum(distances, MAX_ABS_NORMAL_SCORE))

    def compute_normal_scores(self, rows: Array) -> Array:
        return np.copysign(ndtri_exp(self.compute_log_probabilities(rows)), rows - self.medians)


def _find_limit(quantiles: Array, schema: ColumnSchema) -> tuple[float, float]:
    """Return the innermost isolated value of a low tail, or -inf, and the scale of the rest."""
    shoulder_steps = round(SHOULDER_PROBABILITY / QUANTILE_STEP)
    for i in range(round(MAX_RARE_PROBABILITY / QUANTILE_STEP) - 1, 1, -1):
        outer, value, edge = quantiles[[i - 2, i, i + 2]]
        gap, shoulder = edge - value, quantiles[i + 2 + shoulder_steps] - edge
        min_gap = MIN_GAP_PER_SHOULDER * shoulder + (MIN_SKIPPED_VALUES + 0.5) * schema.step
        spread = quantiles[-1] - edge + schema.step
        is_repeated = value - outer <= MAX_WIDTH_PER_GAP * gap
        is_distant = gap > MAX_GAP_PER_SPREAD * spread
        is_wide = gap > max(min_gap, MAX_WIDTH_PER_GAP * spread)
        if spread > 0 and is_wide and (is_repeated or is_distant):
            limit = max(value + MAX_WIDTH_PER_GAP * gap, edge - MAX_GAP_PER_SPREAD * spread)
            return limit, spread / -ndtri(2 * QUANTILE_STEP)
    return -np.inf, 1.0


@dataclass(frozen=True)
class PointMassDensities:
    """Replaces the probability of each point mass by a density in the units of its column.

    A rare one gets the density of the values around it, and its components are left out. A frequent
    one also has its probability spread over one scale of the column. `log_factors` maps a column to
    its sorted point masses, and the logs of their densities divided by their probabilities.
    """

    log_factors: dict[int, tuple[Array, Array]]
    is_ordinary_component: Mask

    @classmethod
    def from_draws(cls, model: JointModel, draws: Array) -> Self:
        latent, probabilities = model.latent, {}
        is_ordinary = np.ones(len(latent.weights), bool)
        for j, margin in enumerate(model.margins):
            if isinstance(margin, ColumnTransform) and margin.point_mass_intervals.size:
                ends = latent.scores_to_latent(j, margin.point_mass_intervals[1:])[:, None]
                scales = latent.covariances[:, j, j, None] ** 0.5
                low, high = ndtr((ends - latent.means[:, j, None]) / scales)
                probabilities[j] = high - low
                is_rare = latent.weights @ probabilities[j] <= MAX_RARE_PROBABILITY
                is_ordinary &= (probabilities[j][:, is_rare] <= MAX_COMPONENT_FRACTION).all(axis=1)
        is_ordinary[latent.weights.argmax()] = True
        log_factors = {}
        for j, by_component in probabilities.items():
            values = model.get_latent_transform(j).schema.point_masses
            densities = _estimate_densities(values, latent.weights @ by_component, draws[:, j])
            ordinary = np.maximum(latent.weights * is_ordinary @ by_component, np.finfo(float).eps)
            log_factors[j] = values, np.log(densities / ordinary)
        return cls(log_factors, is_ordinary)

    def adjust_offsets(self, rows: Array, offsets: Array) -> None:
        """Subtract the log factors from `offsets`, which has d rows or one for their sum."""
        for j, (values, log_factors) in self.log_factors.items():
            indices = values[:-1].searchsorted(rows[:, j])
            terms = np.where(values[indices] == rows[:, j], log_factors[indices], 0.0)
            offsets[min(j, len(offsets) - 1)] -= terms


def _estimate_densities(values: Array, probabilities: Array, draws: Array) -> Array:
    """Return the densities that stand for the point masses at `values`."""
    continuous = np.sort(draws[~np.isin(draws, values)])
    spread_sample = continuous if len(continuous) > 1 else values
    scale = float(np.ptp(np.quantile(spread_sample, ndtr([-0.5, 0.5])))) or 1.0
    radius = NEIGHBORHOOD_RADIUS * scale
    counts = continuous.searchsorted(values + radius) - continuous.searchsorted(values - radius)
    frequent = np.where(probabilities > MAX_RARE_PROBABILITY, probabilities, 0.0)
    return (counts + 0.5) / (2 * radius * len(draws)) + frequent / scale
