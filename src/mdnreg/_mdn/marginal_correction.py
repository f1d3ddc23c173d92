"""The correction of each target's transform for fine structure that the kernels do not follow.

A few smooth kernels cannot form narrow features that all rows share, such as those that a survey's
selection leaves in redshift. See `mdnreg._margins.correction` for the method.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from scipy.interpolate import PchipInterpolator

from mdnreg._data.column_statistics import compute_quantiles
from mdnreg._data.dataset import Batch
from mdnreg._margins.correction import correct_table, estimate_density_ratio, measure_roughness
from mdnreg._margins.table import TableMargin
from mdnreg._margins.transform import ColumnTransform
from mdnreg._mdn import defaults
from mdnreg._mdn.context import FittedModel, TrainingContext
from mdnreg._mdn.predictor import Predictor
from mdnreg._mdn.target_options import TargetOptions
from mdnreg._mdn.targets import Target
from mdnreg._utils.limits import get_block_size
from mdnreg._utils.parallel import split_rows
from mdnreg._utils.types import Array, Indices
from mdnreg.distributions._schema import ColumnSchema


def correct_marginals(
    model: FittedModel, context: TrainingContext, options: Sequence[TargetOptions]
) -> FittedModel:
    """Return `model` with each correction that is expected to raise the likelihood of new rows."""
    sample, targets = context.sample, model.targets
    y, censored = targets.split_censored(sample.y)
    columns = [
        j
        for j, target in enumerate(targets.columns)
        if options[j].may_transform
        and _is_continuous(target)
        and (censored is None or not censored[:, j].any())
    ]
    if context.trend or not columns or sample.weight_sum < defaults.MIN_CORRECTION_ROWS:
        return model
    # A fixed seed leaves the correction to the data alone.
    rng, predictor = np.random.default_rng(0), Predictor(model)
    get_draws = cache(partial(_draw_targets, predictor, sample, rng))
    for j in columns:
        target, values = targets.columns[j], y[:, j]
        transform = target.transform or _make_identity_transform(target)
        for rows in _split_at_point_masses(transform.schema, values, sample.sample_weight):
            # Without dequantization, the rounding would be the finest structure.
            dequantized = y.copy()
            dequantized[rows, j] += transform.schema.resolution * rng.uniform(-0.5, 0.5, len(rows))
            ends = values[rows[[0, -1]]]
            rows = rows[(dequantized[rows, j] > ends[0]) & (dequantized[rows, j] < ends[1])]
            rows = rows[np.argsort(dequantized[rows, j])]
            segment = dequantized[rows, j], sample.sample_weight[rows]
            # The first test needs no predictions, so that a smooth target costs almost nothing.
            if not _is_rough(transform.warp, *segment):
                continue
            if not _detect_misfit(*segment, ends, get_draws()[..., j], sample.sample_weight):
                continue
            table, optimism = _fit_table(predictor, sample, j, transform.warp, *segment)
            corrected = replace(transform, warp=table)
            candidate = _replace_transform(predictor.model, j, corrected)
            batch = sample.X[rows], dequantized[rows], None if censored is None else censored[rows]
            gains = Predictor(candidate).compute_log_density(*batch, 1)
            gains -= predictor.compute_log_density(*batch, 1)
            if segment[1] @ gains - optimism > defaults.MIN_CORRECTION_GAIN * segment[1].sum():
                predictor, transform = Predictor(candidate), corrected
    return predictor.model


def _is_continuous(target: Target) -> bool:
    if target.transform is None:
        return not len(target.point_masses)
    return not target.transform.schema.is_discrete


def _make_identity_transform(target: Target) -> ColumnTransform:
    # A power of two changes no digit.
    unit = 2.0 ** np.frexp(target.scale)[1]
    ends = target.location + target.scale * target.knots[[0, -1]]
    table = TableMargin(
        0.0, unit, ends / unit, ends, np.full(2, unit), -np.inf, np.inf, has_linear_tails=True
    )
    return ColumnTransform(ColumnSchema(resolution=target.recorded_resolution), table)


def _replace_transform(model: FittedModel, j: int, transform: ColumnTransform) -> FittedModel:
    columns = list(model.targets.columns)
    columns[j] = replace(columns[j], transform=transform)
    return model.replace_targets(replace(model.targets, columns=tuple(columns)))


def _iterate_blocks(predictor: Predictor, sample: Batch) -> Iterator[tuple[Any, Array]]:
    """Yield the distribution and the weights of each block of rows."""
    max_rows = get_block_size(predictor.bytes_per_row, defaults.CORRECTION_BLOCK_BYTES)
    for rows in split_rows(len(sample), max_rows):
        distribution = predictor.predict_distribution(sample.X[rows], 1, with_model_variances=False)
        yield distribution, sample.sample_weight[rows]


def _split_at_point_masses(schema: ColumnSchema, y: Array, weights: Array) -> Iterator[Indices]:
    """Yield the rows between adjacent point masses, in the order of `y` and without the tails."""
    is_continuous = (y > schema.low) & (y < schema.high) & ~np.isin(y, schema.point_masses)
    order = np.flatnonzero(is_continuous & (weights > 0))
    order = order[np.argsort(y[order])]
    for rows in np.split(order, y[order].searchsorted(schema.point_masses)):
        cumulative, tail = weights[rows].cumsum(), defaults.CORRECTION_TAIL_ROWS
        if len(rows) and cumulative[-1] >= defaults.MIN_CORRECTION_ROWS:
            first, last = cumulative.searchsorted([tail, cumulative[-1] - tail])
            yield rows[first : last + 1]


def _is_rough(table: TableMargin, values: Array, weights: Array) -> bool:
    if len(values) < 2:
        return False
    roughness = measure_roughness(table.forward(values)[0], weights, defaults.CORRECTION_TAIL_ROWS)
    return roughness > defaults.MIN_CORRECTION_LOG_EVIDENCE


def _draw_targets(predictor: Predictor, sample: Batch, rng: np.random.Generator) -> Array:
    """Return (m, n, c) draws from the distributions of the n rows of `sample`."""
    blocks = _iterate_blocks(predictor, sample)
    draws = [distribution.sample(defaults.N_SCREENING_DRAWS, rng=rng) for distribution, _ in blocks]
    return np.atleast_3d(np.concatenate(draws, axis=1))


def _detect_misfit(
    values: Array, weights: Array, ends: Array, draws: Array, row_weights: Array
) -> bool:
    """Return whether sorted `values` differ from the (m, n) `draws` that lie between `ends`."""
    is_inside = (draws > ends[0]) & (draws < ends[1])
    if np.count_nonzero(is_inside) < 2:
        return False
    order = np.argsort(draws[is_inside])
    levels = np.broadcast_to(row_weights, draws.shape)[is_inside][order].cumsum()
    u = np.interp(values, draws[is_inside][order], levels / levels[-1])
    ratio = estimate_density_ratio(u, weights, noise_factor=1 + 1 / len(draws))
    return ratio.log_evidence > defaults.MIN_CORRECTION_LOG_EVIDENCE


def _fit_table(
    predictor: Predictor, sample: Batch, j: int, table: TableMargin, values: Array, weights: Array
) -> tuple[TableMargin, float]:
    """Return target j's corrected `table` over the sorted `values`, and the optimism of its fit."""
    nodes = compute_quantiles(values, weights, np.linspace(0, 1, defaults.N_CORRECTION_NODES))
    nodes = np.unique(np.r_[nodes, table.knots.clip(values[0], values[-1])])
    u = np.zeros(len(nodes))
    for distribution, row_weights in _iterate_blocks(predictor, sample):
        marginal = distribution.marginal(j) if len(predictor.periods) > 1 else distribution
        u += row_weights.sum() * marginal.average(row_weights).cdf(nodes)
    u = (u - u[0]) / (u[-1] - u[0])
    # The first node of each cell is kept, so the last one replaces any other of its cell.
    indices = np.unique(np.rint(u / defaults.MIN_CORRECTION_NODE_MASS), return_index=True)[1]
    indices[-1] = len(u) - 1
    nodes, u = nodes[indices], u[indices]
    levels = PchipInterpolator(table.forward(nodes)[0], u)(table.forward(values)[0])
    ratio = estimate_density_ratio(levels, weights)
    return correct_table(table, nodes, u, ratio), ratio.optimism
