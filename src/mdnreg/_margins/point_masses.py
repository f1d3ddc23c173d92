"""The probabilities of point masses and discrete values, as jumps in a table of normal scores."""

from dataclasses import replace

import numpy as np
from scipy.special import gammaln, log_ndtr, ndtr, ndtri_exp

from mdnreg._margins import defaults
from mdnreg._margins.table import TableMargin
from mdnreg._utils.types import Array
from mdnreg.distributions._schema import ColumnSchema

# The probability of a very distant cell rounds to 0, and is raised to this.
MIN_CELL_PROBABILITY = 1e-300


def estimate_discrete_jumps(
    table: TableMargin, schema: ColumnSchema, values: Array, counts: Array
) -> tuple[Array, float]:
    """Return the probability to add at each of the discrete `values`, and the weight of `table`.

    `table` is a smooth estimate without the point masses. They get their observed frequencies, and
    so does a frequent value that is 0, is on a bound, or is clearly underestimated. For the others,
    `table` is the mean of a Dirichlet prior whose concentration has the highest evidence.
    """
    lows, highs = table.forward(values + schema.step * np.array([[-0.5], [0.5]]))[0]
    cells = np.where(lows > 0, ndtr(-lows) - ndtr(-highs), ndtr(highs) - ndtr(lows))
    is_mass, frequencies = np.isin(values, schema.point_masses), counts / counts.sum()
    expected = cells * counts[~is_mass].sum() / max(1 - cells[is_mass].sum(), cells[~is_mass].sum())
    thresholds = expected + defaults.MIN_EXCESS_STANDARD_ERRORS * np.sqrt(expected)
    is_special = (counts > thresholds) | np.isin(values, [0, schema.low, schema.high])
    is_exact = is_mass | (is_special & (counts > max(defaults.MIN_EXACT_ROWS, counts.min())))
    other_probability = max(1 - cells[is_exact].sum(), cells[~is_exact].sum())
    other_frequency = frequencies[~is_exact].sum()
    prior_weight = _estimate_prior_weight(cells[~is_exact] / other_probability, counts[~is_exact])
    # A jump cannot be negative, so `table` must not give an exact value more than its frequency.
    limits = frequencies[is_exact] / np.maximum(cells[is_exact], MIN_CELL_PROBABILITY)
    table_weight = limits.min(initial=prior_weight * other_frequency / other_probability)
    jumps = np.where(
        is_exact,
        frequencies - table_weight * cells,
        frequencies * (1 - table_weight * other_probability / other_frequency),
    )
    return np.maximum(jumps, 0), table_weight


def _estimate_prior_weight(probabilities: Array, counts: Array) -> float:
    """Return the weight of the prior mean `probabilities` in the Dirichlet posterior mean."""
    row_count = counts.sum()
    concentrations = np.geomspace(
        1, defaults.MAX_CONCENTRATION_PER_ROW * max(row_count, 1), defaults.N_CONCENTRATIONS
    )
    priors = np.outer(concentrations, np.maximum(probabilities, MIN_CELL_PROBABILITY))
    evidences = (gammaln(priors + counts) - gammaln(priors)).sum(axis=1)
    evidences += gammaln(concentrations) - gammaln(concentrations + row_count)
    evidences[-1] += defaults.MIN_OVERDISPERSION_LOG_ODDS
    concentration = concentrations[evidences.argmax()]
    return concentration / (concentration + row_count)


def add_point_masses(
    table: TableMargin, values: Array, weights: Array, table_weight: float
) -> TableMargin:
    """Return the table of a mixture of `table` and of point masses at the sorted `values`.

    It repeats the knot of a point mass, unless that is on a bound. The table then ends at that
    knot and has no bound on that side, so that the whole tail of normal scores is the point mass's.
    """
    mass_knots, indices = np.unique((values - table.location) / table.scale, return_inverse=True)
    weight_sum = weights.sum() + table_weight
    weights = np.bincount(indices, weights) / weight_sum
    log_table_weight = np.log(table_weight) - np.log(weight_sum)
    knots, z, log_derivatives = _extend_table(table, values)
    # The first copy of a point mass's knot is below its jump, and the second is above it.
    mass_indices = knots.searchsorted(mass_knots)
    n_copies = 1 + np.bincount(mass_indices, minlength=len(knots))
    knots, z, log_derivatives = np.repeat([knots, z, log_derivatives], n_copies, axis=1)
    jumps = np.zeros(len(knots) + 1)
    jumps[mass_indices + np.arange(len(mass_knots)) + 1] = weights
    with np.errstate(divide="ignore"):
        log_below = np.logaddexp(log_table_weight + log_ndtr(z), np.log(jumps.cumsum()[:-1]))
        log_above = np.logaddexp(
            log_table_weight + log_ndtr(-z), np.log(jumps[::-1].cumsum()[-2::-1])
        )
    scores = np.copysign(ndtri_exp(np.minimum(log_below, log_above)), log_below - log_above)
    log_derivatives += log_table_weight + 0.5 * (scores - z) * (scores + z)
    derivatives = np.exp(np.maximum(log_derivatives, defaults.MIN_LOG_DERIVATIVE))

    # Beside a heavy point mass, the far tail of `table` hardly changes the normal score.
    step = defaults.MIN_NORMAL_SCORE_STEP
    is_increasing = np.diff(scores) > step
    is_kept = np.r_[True, is_increasing] & np.r_[is_increasing, True] | np.isin(knots, mass_knots)
    low, high = table.low, table.high
    if values[0] == low:
        is_kept[0], low = False, -np.inf
    if values[-1] == high:
        is_kept[-1], high = False, np.inf
    ramp = step * np.arange(is_kept.sum())
    return replace(
        table,
        standardized_knots=knots[is_kept],
        normal_scores=np.maximum.accumulate(scores[is_kept] - ramp) + ramp,
        derivatives=derivatives[is_kept],
        low=low,
        high=high,
    )


def _extend_table(table: TableMargin, values: Array) -> Array:
    """Return (3, n) knots, normal scores and log derivatives, with knots at and around `values`."""
    end_scores = table.normal_scores[[0, -1]]
    extreme_scores = table.forward(values[[0, -1]])[0]
    points = [values]
    for side, end, extreme in zip((-1, 1), end_scores, extreme_scores, strict=True):
        if (distance := side * (extreme - end)) >= 0:
            first = defaults.FIRST_TAIL_KNOT_DISTANCE
            distances = np.geomspace(first, distance + 2 * first, defaults.N_TAIL_KNOTS)
            tail = table.inverse(end + side * distances)
            points.append(tail[(tail > table.low) & (tail < table.high)])
    x = np.concatenate(points)
    z, log_derivatives = table.forward(x)
    added = [(x - table.location) / table.scale, z, log_derivatives + np.log(table.scale)]
    existing = [table.standardized_knots, table.normal_scores, np.log(table.derivatives)]
    merged = np.hstack([added, existing])
    bounds = (np.array([table.low, table.high]) - table.location) / table.scale
    merged = merged[:, (merged[0] >= bounds[0]) & (merged[0] <= bounds[1])]
    return merged[:, np.unique(merged[0], return_index=True)[1]]
