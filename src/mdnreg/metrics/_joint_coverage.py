"""The coverage of joint highest-density regions, from the rank of each observation's density.

An observation is inside the region of probability `level` if a draw has a higher density with less
than that probability. Among m draws, its rank is uniform on 0 to m if the model is calibrated, so
the estimate needs no large m to be unbiased then.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtr, bdtrc

from mdnreg._gmcm.estimator import GMCM
from mdnreg._utils.arrays import as_sample_weight
from mdnreg._utils.checks import as_generator
from mdnreg._utils.errstate import default_errstate
from mdnreg._utils.parallel import split_rows
from mdnreg._utils.types import Array, Mask, Seed
from mdnreg.distributions._checks import as_probabilities
from mdnreg.metrics._calibration import coverage
from mdnreg.metrics._model_adapter import ModelAdapter, select_rows, unwrap_model

# Every row starts with this many draws, which are doubled while its rank is close to a level.
N_INITIAL_DRAWS = 32
# A rank is close unless its binomial tail probability at that level is below this.
RANK_SIGNIFICANCE = 1e-3
# The doubling stops at this many draws, or when this many are expected on each side of every level.
DRAW_LIMIT, MIN_TAIL_DRAWS = 512, 25
# This bounds the time for levels that are extremely close to 0 or 1.
MAX_DRAWS = 2**16
# This limits the draws that are in memory to a few MB for each target.
DRAWS_PER_BLOCK = 2**18
# Log densities this close are tied, as those of equal discrete values are up to rounding.
TIE_TOLERANCE = 1e-9


@default_errstate
def joint_coverage(
    model: Any,
    X: ArrayLike,
    y: ArrayLike | None = None,
    *,
    level: ArrayLike = 0.9,
    sample_weight: ArrayLike | None = None,
    rng: Seed = 0,
) -> Any:
    """Compute the fraction of rows inside the joint highest-density region of all the targets.

    It is about `level` if the model is calibrated. Unlike `coverage`, it detects a wrong dependence
    between targets whose marginals are right. For one target it is `coverage` with
    ``region="hdr"``.

    Parameters
    ----------
    model : MDN, FixedKernelMDN, a pipeline or search that ends in one, or a distribution
    X : array_like of shape (n, d)
        For a distribution, the observed values instead.
    y : array_like of shape (n, c)
    level : float or array_like
        The probability of each region.
    sample_weight : array_like of shape (n,), optional
    rng : numpy.random.Generator, int or None
        The source of the draws that locate the regions. The default is a fixed seed.

    Returns
    -------
    float, or ndarray of the shape of `level`

    Examples
    --------
    >>> from mdnreg.distributions import JointMixture
    >>> dist = JointMixture([1.0], means=[[0.0, 0.0]], scales=1.0)
    >>> joint_coverage(dist, [[0.0, 0.5], [1.0, 1.0], [2.0, 2.0], [0.0, 4.0]], level=[0.5, 0.9])
    array([0.25, 0.5 ])
    """
    levels, generator = as_probabilities("level", level, strict=True), as_generator("rng", rng)
    if isinstance(unwrap_model(model)[1], GMCM):
        raise TypeError(
            "model must be an MDN or a distribution; got a GMCM, which has no targets. "
            'For one column given the others, call coverage with target= and region="hdr".'
        )
    adapter = ModelAdapter(model)
    if len(adapter.target_indices) == 1:
        return coverage(model, X, y, level=levels, region="hdr", sample_weight=sample_weight)
    n_rows = adapter.count_observations(X)
    fractions = np.concatenate(
        [
            _compute_fractions_inside(distribution, observed, levels.ravel(), generator)
            for distribution, observed in adapter.iterate_blocks(X, y)
        ]
    )
    weights = as_sample_weight(sample_weight, n_rows)
    weights /= weights.max()
    result = (weights @ fractions / weights.sum()).reshape(levels.shape)
    return result if result.ndim else float(result)


def _compute_fractions_inside(
    distribution: Any, observed: Array, levels: Array, rng: np.random.Generator
) -> Array:
    """Return the (n, n_levels) fraction of each observation's range of ranks below each level."""
    log_densities = distribution.logpdf(observed)
    min_tail = np.minimum(levels, 1 - levels).min(initial=0.5)
    max_draws = np.clip(MIN_TAIL_DRAWS / min_tail, DRAW_LIMIT, MAX_DRAWS)
    n_higher, n_tied, n_draws = np.zeros((3, len(observed), 1), np.intp)
    active, draw_count = np.arange(len(observed)), 0
    while len(active) and draw_count < max_draws:
        n_new = max(draw_count, N_INITIAL_DRAWS)
        for block in split_rows(len(active), DRAWS_PER_BLOCK // n_new):
            rows = active[block]
            drawn = _draw_log_densities(distribution, rows, n_new, rng)
            is_higher = drawn > log_densities[rows] + TIE_TOLERANCE
            is_tied = ~is_higher & (drawn >= log_densities[rows] - TIE_TOLERANCE)
            n_higher[rows, 0] += is_higher.sum(axis=0)
            n_tied[rows, 0] += is_tied.sum(axis=0)
        draw_count += n_new
        n_draws[active] = draw_count
        active = active[_is_near_level(n_higher[active], n_tied[active], draw_count, levels)]
    return np.clip((levels * (n_draws + 1) - n_higher) / (n_tied + 1), 0, 1)


def _draw_log_densities(
    distribution: Any, rows: Any, n_draws: int, rng: np.random.Generator
) -> Array:
    """Return the (n_draws, len(rows)) log densities of independent draws from `rows`."""
    subset = select_rows(distribution, rows)
    if len(subset) == 1:
        draws = subset.sample(n_draws * len(rows), rng=rng)[:, 0]
        return subset.logpdf(draws).reshape(n_draws, len(rows))
    return subset.logpdf(subset.sample(n_draws, rng=rng))


def _is_near_level(n_higher: Any, n_tied: Any, n_draws: int, levels: Array) -> Mask:
    """Return which rows, with (n, 1) counts, could still be on either side of some level."""
    counts = np.arange(n_draws + 1)[:, None]
    may_be_inside = bdtrc(counts - 1, n_draws, levels) > RANK_SIGNIFICANCE
    may_be_outside = bdtr(counts, n_draws, levels) > RANK_SIGNIFICANCE
    return (may_be_inside[n_higher] & may_be_outside[n_higher + n_tied]).any(axis=(1, 2))
