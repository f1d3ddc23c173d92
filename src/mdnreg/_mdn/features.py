"""The choice of the inputs that represent each column of X."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from mdnreg._data.column_statistics import count_unique_values, estimate_location_scale
from mdnreg._data.dataset import Batch
from mdnreg._mdn import defaults
from mdnreg._mdn.inputs import Encoding, InputDefinition
from mdnreg._utils.types import Array, Indices, Mask


@dataclass(frozen=True)
class FeatureDescription:
    """What is known about a column of X before its values are sampled."""

    period: float | None = None
    has_missing: bool = False
    # If positive, the values are the codes of levels, and `n_levels` is that of an unseen level.
    n_levels: int = 0
    # Whether the values are days since 1970-01-01, in local time.
    is_datetime: bool = False


@dataclass(frozen=True)
class Feature:
    """A column of X, with the sorted distinct `values` of a sample and their weighted `counts`."""

    column: int
    description: FeatureDescription
    values: Array
    counts: Array

    @classmethod
    def from_sample(cls, sample: Batch, column: int, description: FeatureDescription) -> Feature:
        is_observed, period = ~np.isnan(sample.X[:, column]), description.period
        values = sample.X[is_observed, column]
        values, counts = count_unique_values(
            values % period if period else values, sample.sample_weight[is_observed]
        )
        if _is_rounding_error(values):
            values, counts = values[:1], counts.sum(keepdims=True)
        return cls(column, description, values, counts)

    @property
    def is_linear(self) -> bool:
        """Whether the values vary, and are neither angles nor codes."""
        return len(self.values) > 1 and not (self.description.period or self.description.n_levels)

    @property
    def needs_level_table(self) -> bool:
        """Whether the column is a category whose levels are too many or too rare for indicators."""
        if not self.description.n_levels or len(self.values) <= 2:
            return False
        is_small = len(self.values) <= defaults.MAX_INDICATOR_LEVELS
        return not (is_small and self.counts.min() >= defaults.MIN_INDICATOR_COUNT)

    @cached_property
    def location_scale(self) -> tuple[float, float]:
        return estimate_location_scale(self.values, self.counts)

    @cached_property
    def ranks(self) -> Array:
        """The mid-rank of each value, between 0 and 1."""
        return (np.cumsum(self.counts) - self.counts / 2) / self.counts.sum()

    @cached_property
    def periods(self) -> list[float]:
        """The given period, or the calendar cycles that the dates both resolve and repeat."""
        if len(self.values) < 2:
            return []
        if period := self.description.period:
            return [period]
        if not self.description.is_datetime:
            return []
        spacing, span = np.diff(self.values).min(), self.values[-1] - self.values[0]
        return [
            period
            for period, min_span in defaults.CALENDAR_CYCLES.items()
            if span >= min_span and spacing < defaults.MAX_SPACING_PER_CYCLE * period
        ]

    def select_knots(self, scores: Array, n_intervals: int) -> Indices:
        """Return the indices of values whose ascending `scores` are about evenly spaced.

        Both ends of any spacing that fills most of an interval are included, so that interpolation
        does not flatten the values beside a sentinel or a distant group.
        """
        if len(scores) <= n_intervals + 1:
            return np.arange(len(scores))
        indices = np.unique(
            scores.searchsorted(np.linspace(scores[0], scores[-1], n_intervals + 1))
        )
        halves = self.values / 2
        widths = np.repeat(np.diff(halves[indices]), np.diff(indices))
        wide = np.flatnonzero(np.diff(halves) > defaults.MIN_WIDE_SPACING_FRACTION * widths)
        return np.unique(np.r_[indices, wide, wide + 1])

    def define_table(self, knots: Array, values: Array) -> InputDefinition:
        """Return an input that interpolates `values`, and reads NaN as the median."""
        table = np.column_stack([knots, values, np.zeros(len(knots))])
        return InputDefinition(self.column, Encoding.TABLE, self.location_scale[0], table=table)

    def define_inputs(self) -> list[InputDefinition]:
        """Return the dense inputs. A category that needs a table is left to each model."""
        inputs: list[InputDefinition] = []
        if self.needs_level_table:
            return inputs
        if n_levels := self.description.n_levels:
            codes = self.values if len(self.values) > 2 else self.values[1:]
            inputs += [InputDefinition(self.column, Encoding.LEVEL, k, n_levels) for k in codes]
        elif self.is_linear:
            inputs.append(InputDefinition(self.column, Encoding.LINEAR, *self.location_scale))
            inputs += self._define_normal_scores()
        for period in self.periods:
            inputs.append(InputDefinition(self.column, Encoding.COSINE, scale=period))
            inputs.append(InputDefinition(self.column, Encoding.SINE, scale=period))
        if self.description.has_missing and len(self.values):
            inputs.append(InputDefinition(self.column, Encoding.MISSING))
        return inputs

    def _define_normal_scores(self) -> list[InputDefinition]:
        """Return the normal scores, if skew or a distant group hides them in the linear input."""
        if len(self.values) < defaults.MIN_NORMAL_SCORE_VALUES:
            return []
        location, scale = self.location_scale
        bound, weights = defaults.MAX_ABS_COMPRESSED_INPUT, self.counts / self.counts.sum()
        # Beside a weight of 1e16, the rank of the last value would round to 1.
        scores = np.clip(ndtri(self.ranks), -bound, bound)
        with np.errstate(over="ignore"):
            linear = np.clip((self.values - location) / scale, -bound, bound)
        pair = np.array([linear - linear @ weights, scores - scores @ weights])
        (linear_variance, covariance), (_, score_variance) = pair * weights @ pair.T
        if covariance**2 >= defaults.MAX_NORMAL_SCORE_R2 * linear_variance * score_variance:
            return []
        indices = self.select_knots(scores, defaults.NORMAL_SCORE_INTERVALS)
        return [self.define_table(self.values[indices], scores[indices])]


def describe_features(
    sample: Batch, descriptions: Sequence[FeatureDescription], is_kept: Mask | None = None
) -> list[Feature]:
    """Describe each column. One that is not kept gets no values, and therefore has no inputs."""
    no_values = np.empty(0)
    return [
        Feature.from_sample(sample, column, description)
        if is_kept is None or is_kept[column]
        else Feature(column, description, no_values, no_values)
        for column, description in enumerate(descriptions)
    ]


def _is_rounding_error(values: Array) -> bool:
    """Return whether the sorted `values` differ only in the last bits of their precision."""
    if not 1 < len(values) <= defaults.MAX_ROUNDING_ERROR_ULPS or (values == values.round()).all():
        return False
    with np.errstate(over="ignore"):
        singles = values.astype(np.float32)
        ulp = np.spacing(np.abs(singles if (singles == values).all() else values).max())
        return bool(values[-1] - values[0] <= defaults.MAX_ROUNDING_ERROR_ULPS * ulp)
