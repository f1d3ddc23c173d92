"""How much training a warm refit needs, given the change in the data and the parameters."""

from enum import Enum, auto

import numpy as np

from mdnreg._data.dataset import Batch
from mdnreg._data.schema import is_on_lattice
from mdnreg._mdn.adaptive.warm_start import defaults
from mdnreg._mdn.adaptive.warm_start.state import PreviousFit
from mdnreg._mdn.adaptive.warm_start.summary import DataSummary
from mdnreg._mdn.context import TrainingData


class Change(Enum):
    # One round suffices.
    SMALL = auto()
    # The weights are a useful start, and training runs until the evidence has converged.
    LARGE = auto()
    # The encodings or the weights no longer suit the data.
    INCOMPATIBLE = auto()


def classify_change(
    previous: PreviousFit, data: TrainingData, sample: Batch, summary: DataSummary
) -> Change:
    """`summary` has the previous model's log densities on `sample`, which is drawn from `data`."""
    changed_fraction = summary.estimate_changed_fraction(previous.state.summary)
    drop = _compute_excess_drop(previous, data, sample, summary, changed_fraction)
    max_outside = (
        defaults.MAX_UNEXPLAINED_OUTSIDE_FRACTION if drop > 0 else defaults.MAX_OUTSIDE_FRACTION
    )
    if (
        drop > defaults.MAX_LOG_DENSITY_DROP
        or _compute_outside_fraction(previous, data, sample) > max_outside
        or _has_new_target_schema(previous, sample, summary)
    ):
        return Change.INCOMPATIBLE
    stale_fraction = previous.state.stale_fraction + changed_fraction
    is_small = drop <= 0 and stale_fraction <= defaults.MAX_STALE_FRACTION
    return Change.SMALL if is_small and previous.converged else Change.LARGE


def _compute_excess_drop(
    previous: PreviousFit,
    data: TrainingData,
    sample: Batch,
    summary: DataSummary,
    changed_fraction: float,
) -> float:
    """Return the drop of the mean log density, less what new rows of the same source explain."""
    old = previous.state.summary
    # Two samples of a large dataset share few rows.
    resampled_fraction = 1 if len(sample) < len(data.dataset) else changed_fraction
    error = old.log_density_deviation * np.sqrt(resampled_fraction / sample.weight_sum)
    optimism = defaults.OPTIMISM_PER_GAMMA * previous.gamma_per_row
    expected = old.mean_log_density - changed_fraction * optimism
    tolerance = defaults.LOG_DENSITY_TOLERANCE + defaults.LOG_DENSITY_SIGNIFICANCE * error
    return float(expected - tolerance - summary.mean_log_density)


def _compute_outside_fraction(previous: PreviousFit, data: TrainingData, sample: Batch) -> float:
    """Return the largest fraction of rows outside the initial range of one linear feature."""
    lows, highs = previous.state.initial_ranges
    counts = sample.sample_weight @ ((lows > sample.X) | (highs < sample.X))
    is_linear = [not (feature.period or feature.n_levels) for feature in data.features]
    return float(counts[is_linear].max(initial=0) / sample.weight_sum)


def _has_new_target_schema(previous: PreviousFit, sample: Batch, summary: DataSummary) -> bool:
    """Return whether a target has reached a bound, left its lattice, or gained a point mass."""
    old = previous.state.summary
    if (summary.tie_fractions > old.tie_fractions + defaults.MAX_TIE_INCREASE).any():
        return True
    for j, target in enumerate(previous.ensemble.targets.columns):
        if target.transform is None:
            continue
        schema = target.transform.schema
        (low, high), (old_low, old_high) = summary.target_ranges[j], old.target_ranges[j]
        if (low < old_low and low <= schema.low) or (high > old_high and high >= schema.high):
            return True
        if schema.step and not is_on_lattice(sample.y[:, j], schema.step, schema.offset).all():
            return True
    return False
