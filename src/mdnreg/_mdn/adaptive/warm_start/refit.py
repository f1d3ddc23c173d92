"""The preparation of a warm refit: its data, its encodings, and the start of each network."""

from dataclasses import dataclass, replace
from functools import partial
from zlib import crc32

import numpy as np

from mdnreg._data.chunked_dataset import ChunkedDataset
from mdnreg._data.design_effect import compute_group_design_effects
from mdnreg._mdn.adaptive.config import EnsembleConfig, Hyperparameters
from mdnreg._mdn.adaptive.evidence import train_by_evidence
from mdnreg._mdn.adaptive.result import TrainingResult
from mdnreg._mdn.adaptive.start import EnsembleStart
from mdnreg._mdn.adaptive.warm_start import defaults
from mdnreg._mdn.adaptive.warm_start.change import Change, classify_change
from mdnreg._mdn.adaptive.warm_start.columns import (
    PreviousCodes,
    find_previous_codes,
    recode_chunk,
    recode_features,
)
from mdnreg._mdn.adaptive.warm_start.encoding import ExtendedTables, extend_inputs
from mdnreg._mdn.adaptive.warm_start.networks import extend_whitening, resume_network
from mdnreg._mdn.adaptive.warm_start.state import Checksums, PreviousFit
from mdnreg._mdn.adaptive.warm_start.summary import DataSummary
from mdnreg._mdn.background import add_training_background
from mdnreg._mdn.base import compute_network_log_densities
from mdnreg._mdn.context import TrainingContext, TrainingData, get_description_size
from mdnreg._mdn.dependence import PilotFitter, temper_dependent_rows
from mdnreg._mdn.features import describe_features
from mdnreg._mdn.screening.wide_data import select_features
from mdnreg._utils.types import Array


def compute_checksums(data: TrainingData, hyperparameters: Hyperparameters) -> Checksums:
    model = (
        replace(hyperparameters, regularization="", max_iter=None, tol=None),
        [(options.column, options.may_transform) for options in data.target_options],
        [feature.period for feature in data.features],
    )
    training = hyperparameters.regularization, hyperparameters.tol, data.given_groups is None
    return Checksums(crc32(repr(model).encode()), crc32(repr(training).encode()))


@dataclass(frozen=True)
class Refit:
    """The data of a fit that continues from `previous`, in its extended encodings."""

    previous: PreviousFit
    codes: PreviousCodes
    # With the weights of dependent rows tempered, and with any trend still in its targets.
    dataset: ChunkedDataset
    context: TrainingContext
    is_short: bool
    # The previous networks' log densities on `context.sample`.
    log_densities: Array
    # See `DataState`.
    stale_fraction: float
    # Whether the previous gamma, relevance and missing variances still hold.
    reuses_estimates: bool

    def train_ensemble(self, hyperparameters: Hyperparameters) -> TrainingResult:
        context, ensemble = self.context, self.previous.ensemble
        state, regularization = self.previous.ensemble_state, hyperparameters.regularization
        sample_size = min(len(context.dataset), context.dataset.weight_sum)
        tables = ExtendedTables(ensemble, context.features, self.codes, sample_size)
        config = EnsembleConfig.from_context(context, hyperparameters)
        config = replace(config, embeddings=tables.candidates)
        whitening = extend_whitening(state.whitening, len(context.inputs))
        starts = []
        # A linear member follows the networks, and has no state.
        for index, network_state in enumerate(state.networks):
            network = ensemble.networks[index]
            network_start = resume_network(
                network,
                network_state,
                context,
                whitening if index % 2 else None,
                alpha=None if isinstance(regularization, str) else regularization,
                resets_pruning=not self.is_short and self.previous.converged,
            )
            starting_tables = tables.transfer_tables(network, network_state.table_variances)
            starts.append(replace(network_start, tables=starting_tables))
        rate_factor = defaults.SHORT_RATE_FACTOR if self.is_short else None
        correction = state.correction if self.reuses_estimates else None
        start = EnsembleStart(starts, whitening, rate_factor, correction)
        return train_by_evidence(context, config, hyperparameters, start)


def prepare_refit(
    previous: PreviousFit, data: TrainingData, checksums: Checksums, fit_pilot: PilotFitter
) -> Refit | None:
    """Return None if the previous networks cannot be continued on `data`."""
    state, codes = previous.state, find_previous_codes(data.schema, previous.schema)
    trend_columns: list[int] = previous.trend.columns.tolist() if previous.trend else []
    if (
        codes is None
        or checksums.model != state.checksums.model
        or any(data.features[column].has_missing for column in trend_columns)
    ):
        return None
    if (context := _extend_context(previous, data, data.dataset, codes)) is None:
        return None
    recoded = data.dataset.transform_chunks(partial(recode_chunk, codes)) if codes else data.dataset
    log_densities = _evaluate_previous_model(previous, context, codes)
    summary = DataSummary.from_sample(recoded, data.target_options, context, log_densities)
    change = classify_change(previous, data, context.sample, summary)
    if change is Change.INCOMPATIBLE:
        return None
    is_short = change is Change.SMALL and checksums == state.checksums
    if is_short:
        dataset = _repeat_tempering(previous, data)
    else:
        dataset = temper_dependent_rows(data.dataset, data.find_groups(), context, fit_pilot)
    if abs(np.log(dataset.weight_sum / state.initial_size)) > np.log(defaults.MAX_SIZE_RATIO):
        return None
    if dataset is not data.dataset:
        context = _extend_context(previous, data, dataset, codes) or context
        # The sample of a large dataset depends on the weights.
        log_densities = _evaluate_previous_model(previous, context, codes)

    stale_fraction = state.stale_fraction + summary.estimate_changed_fraction(state.summary)
    max_missing = defaults.MISSING_COUNT_FACTOR * state.summary.missing_counts
    reuses_estimates = bool(
        is_short
        and (summary.missing_counts <= max_missing + defaults.MISSING_COUNT_MARGIN).all()
        and np.isin(context.inputs.columns, previous.ensemble.inputs.columns).all()
    )
    return Refit(
        previous,
        codes,
        dataset,
        context,
        is_short,
        log_densities,
        stale_fraction * is_short,
        reuses_estimates,
    )


def _extend_context(
    previous: PreviousFit, data: TrainingData, dataset: ChunkedDataset, codes: PreviousCodes
) -> TrainingContext | None:
    if previous.trend:
        dataset = dataset.transform_chunks(previous.trend.remove_from_chunk)
    max_rows = get_description_size(dataset)
    # A fixed seed leaves the user's generator as it was, in case a new fit follows.
    sample = dataset.sample_batch(max_rows, np.random.default_rng(0))
    periods = [options.column.period for options in data.target_options]
    is_kept = select_features(sample, data.features, periods, len(dataset))
    is_kept[previous.ensemble.inputs.columns] = True
    features = describe_features(sample, data.features, is_kept)
    if (inputs := extend_inputs(previous.ensemble.inputs, features, codes, sample)) is None:
        return None
    targets = add_training_background(previous.ensemble.targets.columns, sample, dataset.weight_sum)
    return TrainingContext(
        sample if len(dataset) <= max_rows else dataset,
        sample,
        features,
        inputs,
        previous.trend,
        targets,
        data.rng,
        data.workers,
        data.progress,
    )


def _evaluate_previous_model(
    previous: PreviousFit, context: TrainingContext, codes: PreviousCodes
) -> Array:
    sample = replace(context.sample, X=recode_features(codes, context.sample.X))
    return compute_network_log_densities(previous.ensemble, sample)


def _repeat_tempering(previous: PreviousFit, data: TrainingData) -> ChunkedDataset:
    """Apply the previous design effects, since pilot fits would take longer than the refit."""
    group_effect = previous.design_effects["groups"]
    if group_effect > 1 and (groups := data.find_groups()) is not None:
        sizes = np.bincount(groups)
        correlation = (group_effect - 1) / max(len(groups) / np.count_nonzero(sizes) - 1, 1)
        factors = 1 / compute_group_design_effects(groups, correlation)
        return data.dataset.temper(factors / (factors.mean() * group_effect), "groups")
    return data.dataset.temper(1 / previous.design_effects["row order"], "row order")
