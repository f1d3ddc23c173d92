"""The tempering of rows whose residuals are correlated, in time or within groups.

A network that is fitted to such rows learns their common noise, which hides it in its own
residuals. So the rows are cut into blocks or groups, and small pilot models predict each half from
the other. Their residuals give the design effect, and their log densities confirm that dividing the
weights by it predicts new blocks better.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter1d

from mdnreg._data import design_effect
from mdnreg._data.chunked_dataset import ChunkedDataset
from mdnreg._data.dataset import Batch
from mdnreg._mdn import defaults
from mdnreg._mdn.context import FittedModel, TrainingContext
from mdnreg._mdn.moments import wrap_differences
from mdnreg._mdn.predictor import Predictor
from mdnreg._mdn.screening.responses import compute_location_responses
from mdnreg._utils.types import Array, Indices, Mask

type PilotFitter = Callable[[TrainingContext], FittedModel]


class PilotPredictions(NamedTuple):
    """For each row: its (c, n) standardized residuals, and its log density."""

    residuals: Array
    log_densities: Array


@dataclass(frozen=True)
class CrossValidation:
    """Predicts the rows in `is_first_fold` from the others, and the reverse."""

    context: TrainingContext
    fit_pilot: PilotFitter
    batch: Batch
    is_first_fold: Mask

    def predict_all_rows(
        self, training_rows: Mask, design_effects: Array | float
    ) -> PilotPredictions:
        """Fit a pilot to `training_rows`, with their weights divided by `design_effects`."""
        batch, targets = self.batch, self.context.targets
        training = replace(batch, sample_weight=batch.sample_weight / design_effects)[training_rows]
        # A fixed seed leaves the user's generator, and so the final fit, as it would be without.
        rng = np.random.default_rng(0)
        context = replace(self.context, dataset=training, sample=training, rng=rng)
        predictor = Predictor(self.fit_pilot(context))
        means, variances, _ = predictor.predict_moments(batch.X)
        locations, scales = np.array([[t.location, t.scale] for t in targets.columns]).T[..., None]
        errors = locations + scales * targets.standardize(batch.y).values - means
        log_densities = predictor.compute_log_density(batch.X, *targets.split_censored(batch.y), 1)
        residuals = wrap_differences(errors, predictor.periods) / np.sqrt(variances)
        return PilotPredictions(residuals, log_densities)

    @cached_property
    def first_pilot(self) -> PilotPredictions:
        return self.predict_all_rows(self.is_first_fold, 1.0)

    @cached_property
    def untempered(self) -> PilotPredictions:
        return self._merge(self.first_pilot, self.predict_all_rows(~self.is_first_fold, 1.0))

    def _merge(self, first: PilotPredictions, second: PilotPredictions) -> PilotPredictions:
        """Take each row from the pilot that was not fitted to it."""
        pairs = zip(second, first, strict=True)
        return PilotPredictions(*(np.where(self.is_first_fold, *pair) for pair in pairs))

    def choose_exponent(self, design_effects: Array | float) -> float:
        """Return the power of `design_effects` that predicts the other fold best.

        The gain is not monotonic: a partly tempered pilot can still memorize the groups.
        """
        weights = self.batch.sample_weight
        ratio = (weights / design_effects).sum() / weights.sum()
        if ratio > 1 / defaults.MIN_DESIGN_EFFECT:
            return 0.0
        baseline, gains = self.untempered.log_densities, [0.0]
        for exponent in defaults.TEMPERING_EXPONENTS[1:]:
            folds = self.is_first_fold, ~self.is_first_fold
            pilots = (self.predict_all_rows(fold, design_effects**exponent) for fold in folds)
            differences = np.nan_to_num(self._merge(*pilots).log_densities - baseline)
            bound = defaults.MAX_PILOT_ROW_GAIN
            gains.append(float(np.average(differences.clip(-bound, bound), weights=weights)))
        return defaults.TEMPERING_EXPONENTS[int(np.argmax(gains))]


def temper_dependent_rows(
    dataset: ChunkedDataset,
    groups: Indices | None,
    context: TrainingContext,
    fit_pilot: PilotFitter,
) -> ChunkedDataset:
    """Return `dataset` with weights that sum to its effective sample size, or itself.

    `groups` has a code for each row. The row order is used if they show no dependence.
    """
    rows = dataset.transform_chunks(context.trend.remove_from_chunk) if context.trend else dataset
    if groups is not None:
        effects = _estimate_group_effects(rows, groups, context, fit_pilot)
        if np.any(effects > 1):
            return dataset.temper(1 / effects, "groups")
    return dataset.temper(1 / _estimate_serial_effect(rows, context, fit_pilot), "row order")


def _estimate_serial_effect(
    dataset: ChunkedDataset, context: TrainingContext, fit_pilot: PilotFitter
) -> float:
    """Return the number of consecutive rows of `dataset` that are worth one independent row."""
    if len(dataset) < defaults.MIN_SERIES_ROWS:
        return 1.0
    if not _is_autocorrelated(_read_last_rows(dataset, defaults.SERIES_TEST_ROWS), context):
        return 1.0
    batch = _read_last_rows(dataset, defaults.MAX_PILOT_ROWS)
    blocks = np.arange(len(batch)) * defaults.N_PILOT_BLOCKS // len(batch)
    validation = CrossValidation(context, fit_pilot, batch, blocks % 2 == 0)
    # A pilot's own errors are correlated on new blocks, but only noise is so on its training rows.
    fitted = np.where(validation.is_first_fold, validation.first_pilot.residuals, np.nan)
    correlation = design_effect.compute_autocorrelations(fitted, 1).mean()
    if not design_effect.is_significant(correlation - defaults.MIN_CORRELATION, len(batch) / 2):
        return 1.0
    effect = design_effect.compute_serial_design_effect(
        design_effect.compute_autocorrelations(validation.untempered.residuals).mean(axis=0),
        design_effect.compute_autocorrelations(_get_series_features(batch, context)).mean(axis=0),
    )
    effect = min(effect, batch.weight_sum / defaults.MIN_PILOT_SAMPLE_SIZE)
    return float(effect ** validation.choose_exponent(effect)) if effect > 1 else 1.0


def _estimate_group_effects(
    dataset: ChunkedDataset, groups: Indices, context: TrainingContext, fit_pilot: PilotFitter
) -> Array | float:
    """Return each row's design effect, or 1, from the codes of the `groups` of the rows."""
    sizes = np.bincount(groups)
    if sizes.max() == 1:
        return 1.0
    ranks = np.random.default_rng(0).permutation(len(sizes))
    n_groups = max(len(sizes) * defaults.MAX_PILOT_ROWS // len(groups), defaults.MIN_PILOT_GROUPS)
    indices = np.flatnonzero(ranks[groups] < n_groups)
    indices = indices[:: -(-len(indices) // (2 * defaults.MAX_PILOT_ROWS))]
    batch, codes = dataset.read_rows(indices), ranks[groups[indices]]
    validation = CrossValidation(context, fit_pilot, batch, codes % 2 == 0)
    if min(np.bincount(codes % 2, minlength=2)) < defaults.MIN_PILOT_SAMPLE_SIZE:
        return 1.0
    residuals = validation.untempered.residuals
    correlations, n_pairs = design_effect.compute_intraclass_correlations(residuals, codes)
    if not design_effect.is_significant(correlations.mean(), n_pairs):
        return 1.0
    features = batch.X.T[[len(feature.values) > 1 for feature in context.features]]
    feature_correlations = design_effect.compute_intraclass_correlations(features, codes)[0]
    correlation = correlations.mean() * (feature_correlations.mean() if len(features) else 1)
    effects = design_effect.compute_group_design_effects(groups, correlation)
    effects = np.minimum(effects, max(batch.weight_sum / defaults.MIN_PILOT_SAMPLE_SIZE, 1))
    exponent = validation.choose_exponent(effects[indices])
    return effects**exponent if exponent else 1.0


def _read_last_rows(dataset: ChunkedDataset, max_rows: int) -> Batch:
    return dataset.read_rows(np.arange(max(len(dataset) - max_rows, 0), len(dataset)))


def _is_autocorrelated(batch: Batch, context: TrainingContext) -> bool:
    """Return whether adjacent rows have similar targets and features, other than by sorting."""
    if design_effect.find_sorted(batch.y[:, : len(context.targets)].T).any():
        return False
    responses = compute_location_responses(context.targets, batch)
    correlation = design_effect.compute_autocorrelations(responses, 1).mean()
    if not design_effect.is_significant(correlation, len(batch)):
        return False
    correlations = design_effect.compute_autocorrelations(_get_series_features(batch, context), 1)
    return bool(len(correlations) and correlations.mean() > defaults.MIN_CORRELATION)


def _get_series_features(batch: Batch, context: TrainingContext) -> Array:
    """Return the features that vary, less any trend that is due to sorting by one of them."""
    features = [feature for feature in context.features if len(feature.values) > 1]
    values = batch.X.T[[feature.column for feature in features]]
    is_datetime = np.array([feature.description.is_datetime for feature in features], bool)
    is_key = design_effect.find_sorted(values) & ~is_datetime
    if not is_key.any():
        return values
    values = design_effect.standardize_robustly(values[~is_key])
    window = len(batch) // defaults.N_PILOT_BLOCKS
    return values - uniform_filter1d(values, window, axis=1)
