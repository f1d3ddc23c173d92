"""A pilot density that averages Gaussian mixtures of increasing size, fitted greedily."""

import math
from functools import partial

import numpy as np
from scipy.special import ndtr, softmax

from mdnreg._core import kde as core
from mdnreg._margins import defaults
from mdnreg._margins.axis import AsinhAxis
from mdnreg._margins.pilot import Boundary, Pilot, ValueGroups, detect_boundaries, reflect_points
from mdnreg._utils.types import Array

# `core.fit_mixture` requires the number of groups to be a multiple of this.
GROUP_COUNT_MULTIPLE = 8


def fit_mixture_pilot(axis: AsinhAxis) -> Pilot:
    """Return an average of mixtures, which predicts better than the best single mixture."""
    groups = ValueGroups.from_axis(axis)
    certain = detect_boundaries(axis)
    candidates = detect_boundaries(axis, include_uncertain=True)
    score, pilot = _fit_mixture_sequence(axis, groups, certain)
    if n_uncertain := len(set(candidates) - set(certain)):
        candidate_score, candidate_pilot = _fit_mixture_sequence(axis, groups, candidates)
        if candidate_score > score + defaults.UNCERTAIN_BOUNDARY_PENALTY * n_uncertain:
            return candidate_pilot
    return pilot


def _fit_mixture_sequence(
    axis: AsinhAxis, groups: ValueGroups, boundaries: list[Boundary]
) -> tuple[float, Pilot]:
    """Fit mixtures of 1, 2, ... kernels, and return the best score and their weighted average.

    A score is a penalized log-likelihood. Each row of a mixture is (weight, mean, variance).
    """
    means = _pad_groups(groups.means, groups.means[-1])
    run_em = partial(
        core.fit_mixture,
        images=reflect_points(means, boundaries),
        counts=_pad_groups(groups.counts, 0.0),
        variances=_pad_groups(groups.variances, 0.0),
        penalties=_pad_groups(defaults.VARIANCE_PRIOR_ROWS * groups.radii**2, 0.0),
        background=axis.compute_background_density(means),
        max_iter=defaults.EM_MAX_ITER,
        tol=max(defaults.EM_TOL, defaults.EM_TOL_PER_ROW * axis.weight_sum),
    )
    windows = _CandidateWindows(groups, boundaries)
    kernels, mixtures, scores = np.array([[1.0, 0.0, 1.0]]), [], []
    while True:
        log_likelihood = run_em(kernels=kernels)
        mixtures.append(kernels)
        scores.append(log_likelihood - _compute_penalty(kernels))
        has_stalled = len(mixtures) > np.argmax(scores) + defaults.MAX_KERNELS_WITHOUT_IMPROVEMENT
        if has_stalled or len(mixtures) == defaults.MAX_PILOT_KERNELS:
            break
        kernels = windows.add_kernel(kernels)
    return max(scores), _average_mixtures(mixtures, scores, boundaries)


def _pad_groups(values: Array, fill_value: float) -> Array:
    """Append `fill_value` until the length is a multiple of GROUP_COUNT_MULTIPLE."""
    return np.r_[values, np.full(-len(values) % GROUP_COUNT_MULTIPLE, fill_value)]


def _average_mixtures(
    mixtures: list[Array], scores: list[float], boundaries: list[Boundary]
) -> Pilot:
    """Combine `mixtures` into one, weighted by the softmax of their `scores`."""
    mixture_weights = softmax(np.array(scores) / defaults.AVERAGING_TEMPERATURE)
    weights, means, variances = np.concatenate(
        [
            kernels * [weight, 1, 1]
            for kernels, weight in zip(mixtures, mixture_weights, strict=True)
            if weight > defaults.MIN_AVERAGING_WEIGHT
        ]
    ).T
    return Pilot(weights / weights.sum(), means, np.sqrt(variances), boundaries)


def _compute_penalty(kernels: Array) -> float:
    """Return the complexity penalty of a mixture, in nats.

    A kernel that spans a small fraction of the data costs more, since there were more positions
    at which sampling noise could have produced it.
    """
    weights, means, variances = kernels.T
    overlaps = np.exp(-0.5 * (means[:, None] - means) ** 2 / variances)
    spans = np.sqrt(variances) * (overlaps @ (weights / np.sqrt(variances)))
    clipped_spans = np.minimum(spans, 1)
    log_span_sum = np.log(clipped_spans).sum()
    return defaults.KERNEL_PENALTY * len(kernels) - defaults.NARROW_KERNEL_PENALTY * log_span_sum


class _CandidateWindows:
    """Overlapping runs of 1, 2, 4, ... groups, from which new kernels are initialized."""

    def __init__(self, groups: ValueGroups, boundaries: list[Boundary]) -> None:
        n_groups = len(groups.counts)
        runs = [
            (np.r_[0 : n_groups - length : max(1, length // 4), n_groups - length], length)
            for length in 2 ** np.arange(int(math.log2(n_groups)) + 1)
        ]
        self.starts = np.concatenate([starts for starts, _ in runs])
        self.stops = np.concatenate([starts + length for starts, length in runs])
        cumulative = np.r_[0, np.cumsum(groups.counts)]
        self.groups, self.weight_sum = groups, cumulative[-1]
        self.observed = np.maximum(cumulative[self.stops] - cumulative[self.starts], 1e-100)
        edges = groups.edges.copy()
        for boundary in boundaries:
            edges[-1 if boundary.side > 0 else 0] = boundary.position
        self.edges = reflect_points(edges, boundaries)
        self.is_used = np.zeros(len(self.starts), bool)

    def add_kernel(self, kernels: Array) -> Array:
        """Return `kernels` plus one in the unused window whose count they underpredict most."""
        weights, means, variances = kernels.T
        kernel_cdfs = ndtr((self.edges[:, :, None] - means) / np.sqrt(variances))
        cdfs = np.einsum("mnk,k->mn", kernel_cdfs, weights)
        cumulative = self.weight_sum * (cdfs[0] - cdfs[1:].sum(axis=0))
        expected = np.maximum(cumulative[self.stops] - cumulative[self.starts], 1e-12)
        excess = self.observed - expected
        # Half the Poisson deviance. Only windows with more rows than expected are candidates.
        deviance = self.observed * np.log(self.observed / expected) - excess
        best = np.argmax(np.where((excess > 0) & ~self.is_used, deviance, 0))
        self.is_used[best] = True
        run, groups = slice(self.starts[best], self.stops[best]), self.groups
        fractions = groups.counts[run] / groups.counts[run].sum()
        mean = fractions @ groups.means[run]
        squares = (groups.means[run] - mean) ** 2 + groups.variances[run] + groups.radii[run] ** 2
        weight = np.clip(excess[best] / self.weight_sum, 1e-9, 0.5)
        return np.vstack([kernels * [1 - weight, 1, 1], [weight, mean, fractions @ squares]])
