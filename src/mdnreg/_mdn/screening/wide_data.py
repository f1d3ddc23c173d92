"""The features that a network reads when there are many more of them than rows.

Such data can only reveal a few strong features, or factors that many features share. The former are
found by forward selection, at a threshold that noise rarely reaches among all the features. The
latter are represented by an evenly spaced subset. Taking the most correlated features instead would
select noise that fits the training rows, and give densities that are far too narrow.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from mdnreg._data.dataset import Batch
from mdnreg._mdn.features import FeatureDescription
from mdnreg._mdn.screening import defaults
from mdnreg._mdn.screening.irrelevance import normalize_rows
from mdnreg._mdn.screening.responses import compute_ranks
from mdnreg._utils.limits import get_block_size
from mdnreg._utils.parallel import split_rows
from mdnreg._utils.types import Array, Indices, Mask


def select_features(
    sample: Batch,
    descriptions: Sequence[FeatureDescription],
    periods: Sequence[float | None],
    n_rows: int,
) -> Mask:
    """Return which features to keep for a dataset of `n_rows`, whose targets have `periods`.

    Angles, dates and categories of more than two levels are always kept.
    """
    max_features = defaults.KEPT_FEATURES_PER_ROW * n_rows
    is_kept = np.array(
        [bool(entry.period or entry.is_datetime or entry.n_levels > 2) for entry in descriptions]
    )
    if np.count_nonzero(~is_kept) <= max(max_features, defaults.MAX_UNSCREENED_FEATURES):
        return np.ones(len(descriptions), bool)
    columns = np.flatnonzero(~is_kept & (np.fmin.reduce(sample.X) < np.fmax.reduce(sample.X)))
    if len(columns) > max_features:
        significant = _select_significant_columns(sample, columns, periods)
        spaced = np.linspace(0, len(columns) - 1, max_features).astype(np.intp)
        columns = columns[np.r_[significant, spaced]]
    is_kept[columns] = True
    return is_kept


def _select_significant_columns(
    sample: Batch, columns: Indices, periods: Sequence[float | None]
) -> Indices:
    """Return the indices in `columns` of those that explain the mean or the scale of a target."""
    weights = sample.sample_weight / sample.weight_sum
    n_rows = min(len(sample), sample.weight_sum)
    blocks = split_rows(len(columns), get_block_size(len(sample), defaults.WIDE_BLOCK_VALUES))
    functions = np.empty((len(columns), 2, len(sample)), np.float32)
    for block in blocks:
        functions[block] = _compute_basis_functions(sample.X[:, columns[block]].T, weights)
    residuals = normalize_rows(_compute_responses(sample, periods), weights)
    targets = residuals
    threshold = 2 * np.log(4 * len(columns) * len(targets)) + defaults.THRESHOLD_MARGIN
    selected = np.empty(0, np.intp)
    for _ in range(defaults.MAX_SCREENING_ROUNDS):
        signed = residuals / np.sqrt(weights)
        responses = normalize_rows(np.vstack([signed, np.abs(signed)]), weights).astype(np.float32)
        squares = np.concatenate(
            [((functions[block] @ responses.T) ** 2).max(axis=(1, 2)) for block in blocks]
        )
        squares[selected] = 0
        # This is the likelihood ratio test of a correlation.
        degrees_of_freedom = max(n_rows - 2 * len(selected) - 2, 1)
        candidates = np.flatnonzero(squares > -np.expm1(-threshold / degrees_of_freedom))
        if not len(candidates):
            break
        order = np.argsort(-squares[candidates], kind="stable")
        selected = np.r_[selected, candidates[order[: defaults.TERMS_PER_ROUND]]]
        design = functions[selected].reshape(-1, len(sample)).T.astype(np.float64)
        residuals = targets - (design @ np.linalg.lstsq(design, targets.T)[0]).T
    return selected


def _compute_basis_functions(values: Array, weights: Array) -> Array:
    """Return (D, 2, n) normalized functions of (D, n) `values`: a linear one and a symmetric one.

    Outliers are clipped to a multiple of the median absolute deviation, and NaN is the median.
    """
    is_missing = np.isnan(values)
    medians = (np.nanmedian if is_missing.any() else np.median)(values / 2, axis=1, keepdims=True)
    deviations = np.where(is_missing, 0, values / 2 - medians)
    scales = np.median(np.abs(deviations), axis=1, keepdims=True)
    scales = np.where(scales > 0, scales, np.abs(deviations).max(axis=1, keepdims=True))
    bound = defaults.MAX_MEDIAN_DEVIATIONS
    with np.errstate(over="ignore"):
        linear = np.clip(deviations / np.where(scales > 0, scales, 1), -bound, bound)
    return normalize_rows(np.stack([linear, np.abs(linear)], axis=1), weights)


def _compute_responses(sample: Batch, periods: Sequence[float | None]) -> Array:
    """Return the normal scores of each linear target, and the cosine and sine of each angle."""
    responses = []
    for values, period in zip(sample.y.T, periods, strict=False):
        if period:
            angles = 2 * np.pi * (values % period / period)
            responses += [np.cos(angles), np.sin(angles)]
        else:
            scores = ndtri(compute_ranks(values, sample.sample_weight))
            responses.append(np.clip(scores, -defaults.MAX_ABS_RESPONSE, defaults.MAX_ABS_RESPONSE))
    return np.array(responses)
