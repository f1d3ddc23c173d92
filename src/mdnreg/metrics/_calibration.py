"""Calibration metrics: the probability integral transform, coverage and calibration error."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from mdnreg._utils.arrays import as_sample_weight
from mdnreg._utils.checks import as_generator, check_choice
from mdnreg._utils.errstate import default_errstate
from mdnreg._utils.types import Array, Seed
from mdnreg.distributions._checks import as_probabilities
from mdnreg.metrics._model_adapter import (
    Column,
    ModelAdapter,
    Univariate,
    concatenate_blocks,
    get_marginals,
    squeeze_target_axis,
)
from mdnreg.metrics._probability_cells import ProbabilityCells

type Region = Literal["central", "hdr"]

REGIONS = get_args(Region.__value__)
# The nodes of a 100-point midpoint rule on [0, 1].
CALIBRATION_LEVELS = np.arange(0.005, 1, 0.01)


@default_errstate
def pit(
    model: Any,
    X: ArrayLike,
    y: ArrayLike | None = None,
    *,
    target: Column | None = None,
    resolution: Any = "auto",
    rng: Seed = None,
) -> Array:
    """Compute the probability integral transform, which is uniform if the model is calibrated.

    It is the probability below each observation. For a rounded value, a discrete value or a point
    mass it is drawn by `rng` from the range of probability that the value covers. For an angle it
    is measured from the point opposite the row's mean direction. The other parameters are those of
    `log_score`.

    Returns
    -------
    ndarray of shape (n,), or (n, c) with c targets

    Examples
    --------
    >>> from mdnreg.distributions import Mixture
    >>> pit(Mixture(1.0, means=0.0, scales=10.0, period=360), [350.0, 0.0, 10.0]).round(2)
    array([0.16, 0.5 , 0.84])
    """
    generator = as_generator("rng", rng)
    return concatenate_blocks(
        [cells.interpolate_cdf(generator.random(len(cells))) for _, cells in block]
        for block in _iterate_cells(ModelAdapter(model, target), X, y, resolution)
    )


@default_errstate
def coverage(
    model: Any,
    X: ArrayLike,
    y: ArrayLike | None = None,
    *,
    level: ArrayLike = 0.9,
    region: Region = "central",
    sample_weight: ArrayLike | None = None,
    target: Column | None = None,
    resolution: Any = "auto",
) -> Any:
    """Compute the fraction of observations inside their predicted regions.

    It is about `level` if the model is calibrated. A rounded value, a discrete value or a point
    mass contributes the fraction of its probability that is inside a region of exactly `level`.
    Parameters that are not listed are those of `log_score`.

    Parameters
    ----------
    level : float or array_like
        The probability of each region.
    region : {"central", "hdr"}
        The distribution's `interval`, or its highest-density region.
    sample_weight : array_like of shape (n,), optional

    Returns
    -------
    float, or ndarray of the shape of `level`
        With c targets there is a last axis of length c.

    Examples
    --------
    >>> from mdnreg.distributions import Mixture
    >>> coverage(Mixture(1.0, means=0.0, scales=1.0), [-3.0, -1.0, 0.0, 0.5], level=[0.5, 0.9])
    array([0.5 , 0.75])
    """
    levels = as_probabilities("level", level, strict=True)
    check_choice("region", region, REGIONS)

    def compute_fraction_inside(
        distribution: Univariate, cells: ProbabilityCells, level: float
    ) -> Array:
        if region == "hdr":
            return cells.compute_fraction_in_hdr(distribution, level)
        return cells.compute_fraction_between((1 - level) / 2, (1 + level) / 2)

    adapter = ModelAdapter(model, target)
    fractions = _average_fractions(
        compute_fraction_inside, levels, adapter, X, y, resolution, sample_weight
    )
    return fractions[()] if fractions.ndim else float(fractions)


@default_errstate
def calibration_error(
    model: Any,
    X: ArrayLike,
    y: ArrayLike | None = None,
    *,
    sample_weight: ArrayLike | None = None,
    target: Column | None = None,
    resolution: Any = "auto",
) -> Any:
    """Compute the mean distance between a quantile's level and its empirical level.

    The empirical level is the fraction of observations below the quantile. The result is the area
    between the cdf of `pit` and the diagonal, computed without sampling: at most 0.5, and about
    ``0.3 / sqrt(n)`` for a calibrated model. The parameters are those of `coverage`.

    Returns
    -------
    float, or ndarray of shape (c,) with c targets

    Examples
    --------
    >>> from mdnreg.distributions import Mixture
    >>> y = np.random.default_rng(0).normal(size=100_000)
    >>> [round(calibration_error(Mixture(1.0, 0.0, scale), y), 2) for scale in (1.0, 0.5)]
    [0.0, 0.1]
    """

    def compute_fraction_below(
        distribution: Univariate, cells: ProbabilityCells, level: float
    ) -> Array:
        return cells.compute_fraction_between(0.0, level)

    adapter = ModelAdapter(model, target)
    fractions = _average_fractions(
        compute_fraction_below, CALIBRATION_LEVELS, adapter, X, y, resolution, sample_weight
    )
    errors = np.abs(fractions.T - CALIBRATION_LEVELS).mean(axis=-1)
    return errors if errors.ndim else float(errors)


def _iterate_cells(
    adapter: ModelAdapter, X: Any, y: Any, resolution: Any
) -> Iterator[list[tuple[Univariate, ProbabilityCells]]]:
    """For each block of rows, yield the distribution and the observed cells of every target."""
    resolutions = adapter.get_resolutions(resolution)
    for distribution, observed in adapter.iterate_blocks(X, y):
        marginals = get_marginals(distribution)
        cells = map(
            ProbabilityCells.from_observations,
            marginals,
            observed.T,
            resolutions,
            adapter.point_masses,
            strict=True,
        )
        yield list(zip(marginals, cells, strict=True))


def _average_fractions(
    compute_fraction: Callable[[Univariate, ProbabilityCells, float], Array],
    levels: Array,
    adapter: ModelAdapter,
    X: Any,
    y: Any,
    resolution: Any,
    sample_weight: ArrayLike | None,
) -> Array:
    """Return the weighted mean of `compute_fraction(distribution, cells, level)` over rows.

    The result has the shape of `levels`, with an extra last axis if there are several targets.
    """
    n_rows, blocks = adapter.count_observations(X), _iterate_cells(adapter, X, y, resolution)
    # The first block validates X, whose errors come before those of the weights.
    blocks = chain([next(blocks)], blocks)
    weights = as_sample_weight(sample_weight, n_rows)
    weights /= weights.max()
    weighted_sums, row_offset = np.zeros((*levels.shape, len(adapter.target_indices))), 0
    for block in blocks:
        _, first_cells = block[0]
        block_weights = weights[row_offset : row_offset + len(first_cells)]
        row_offset += len(first_cells)
        for index, level in np.ndenumerate(levels):
            weighted_sums[index] += [
                block_weights @ compute_fraction(distribution, cells, level)
                for distribution, cells in block
            ]
    return squeeze_target_axis(weighted_sums / weights.sum())
