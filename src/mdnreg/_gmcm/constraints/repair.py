"""Small moves that make rows satisfy constraints. Only the cells in `is_free` are modified."""

from collections.abc import Sequence

import numpy as np

from mdnreg._gmcm.constraints import defaults
from mdnreg._gmcm.constraints.relations import Equation, Ordering
from mdnreg._gmcm.domain import Domain
from mdnreg._gmcm.extrapolation import move_within_bounds
from mdnreg._utils.types import Array, Indices, Mask

# How readily a cell absorbs a residual. One on a bound or a point mass moves only if no other can.
FIXED, STATIONARY, MOBILE = range(3)


def swap_values(ordering: Ordering, domain: Domain, rows: Array, is_free: Mask) -> None:
    """Exchange two free values that are in the wrong order, if each column can take the other's."""
    columns = ordering.columns
    is_swapped = ordering.find_violations(rows) & is_free[:, columns].all(axis=1)
    for column, other in columns, columns[::-1]:
        is_swapped &= domain.columns[column].is_within_bounds(rows[:, other])
    values = rows[is_swapped][:, columns[::-1]]
    for column, new_values in zip(columns, values.T, strict=True):
        rows[is_swapped, column] = domain.columns[column].round_values(new_values)


def reflect_values(ordering: Ordering, domain: Domain, rows: Array, is_free: Mask) -> None:
    """Reflect a free value that is in the wrong order about the other value."""
    for column, other, sign in (*ordering.columns, -1), (*ordering.columns[::-1], 1):
        is_moved = ordering.find_violations(rows) & is_free[:, column]
        limits, column_domain = rows[is_moved, other], domain.columns[column]
        bounds = np.array([column_domain.low, column_domain.high])
        moves = sign * np.abs(rows[is_moved, column] - limits)
        rows[is_moved, column] = column_domain.round_values(
            move_within_bounds(limits, moves, bounds)
        )
        # Rounding, or a tie, can leave a value one step short.
        is_moved &= ordering.find_violations(rows)
        values = rows[is_moved, column]
        steps = column_domain.lattice.resolution or np.spacing(np.abs(values))
        rows[is_moved, column] = column_domain.round_values(values + sign * steps)


def project_rows(
    equation: Equation, domain: Domain, rows: Array, is_free: Mask, *, keeps_point_masses: bool
) -> None:
    """Divide each row's residual among its free cells, in proportion to their distance to a bound.

    Amounts with a given total are therefore rescaled by about one factor.
    """
    residuals = np.where(equation.find_violations(rows), equation.compute_residuals(rows), 0)
    fractions = np.zeros((len(equation.columns), len(rows)))
    terms = list(zip(equation.columns, equation.coefficients, equation.scales, strict=True))
    for fraction, (column, coefficient, scale) in zip(fractions, terms, strict=True):
        values, column_domain = rows[:, column], domain.columns[column]
        gaps = values - column_domain.low, column_domain.high - values
        gap = np.where(residuals * coefficient > 0, *gaps)
        if keeps_point_masses:
            gap = np.minimum(*gaps) * ~np.isin(values, column_domain.schema.point_masses)
        mobility = np.clip(gap, 0, defaults.MAX_MOBILITY_SCALES * scale)
        fraction[:] = abs(coefficient) * mobility * is_free[:, column]
    totals = fractions.sum(axis=0)
    for fraction, (column, coefficient, _) in zip(fractions, terms, strict=True):
        is_moved = (fraction > 0) & (residuals != 0)
        moves = residuals[is_moved] * (fraction[is_moved] / totals[is_moved]) / coefficient
        rows[is_moved, column] = domain.columns[column].round_values(rows[is_moved, column] - moves)


def rank_terms(equation: Equation, domain: Domain) -> Indices:
    """Return the equation's columns, from the one that is best computed from the others."""
    resolutions = domain.resolutions[equation.columns]
    order = _rank_pivots(equation.coefficients, equation.scales, resolutions, equation.is_exact)
    return equation.columns[order]


def _rank_pivots(coefficients: Array, scales: Array, resolutions: Array, is_exact: bool) -> Indices:
    """Rank the largest term first. Only the finest lattice contains every exact solution."""
    magnitudes = np.abs(coefficients)
    sizes = magnitudes * (scales + defaults.ROUNDING_PRIORITY_STEPS * resolutions)
    steps = magnitudes * resolutions * is_exact
    return np.lexsort((-sizes, (steps / (steps.max() or 1)).astype(np.float32)))


def solve_equations(
    equations: Sequence[Equation], domain: Domain, rows: Array, is_free: Mask, *, is_first: bool
) -> None:
    """Compute one free cell of each row for each equation, by Gaussian elimination.

    Unless `is_first`, cells on a bound or a point mass are the last choice.
    """
    columns = np.unique(np.concatenate([equation.columns for equation in equations]))
    matrix, scales = np.zeros((len(equations), len(columns))), np.empty(len(columns))
    for coefficients, equation in zip(matrix, equations, strict=True):
        indices = columns.searchsorted(equation.columns)
        coefficients[indices], scales[indices] = equation.coefficients, equation.scales
    resolutions = domain.resolutions[columns]
    residuals = np.array([_compute_excess(equation, rows) for equation in equations])
    states = np.where(is_free[:, columns], MOBILE, FIXED).astype(np.uint8, order="C")
    for index, j in enumerate(() if is_first else columns):
        states[is_free[:, j] & domain.columns[j].is_stationary(rows[:, j]), index] = STATIONARY
    _, pattern_indices, counts = np.unique(
        states.view(f"V{len(columns)}").ravel(), return_inverse=True, return_counts=True
    )
    is_exact = all(equation.is_exact for equation in equations)
    moves = np.zeros(states.shape)
    for indices in np.split(np.argsort(pattern_indices, kind="stable"), counts.cumsum()[:-1]):
        used, pivots = _choose_pivots(matrix, states[indices[0]], scales, resolutions, is_exact)
        if used:
            solution = np.linalg.solve(matrix[used][:, pivots], residuals[used][:, indices])
            moves[np.ix_(indices, pivots)] = solution.T
    for j, column_moves in zip(columns, moves.T, strict=True):
        is_moved = column_moves != 0
        rows[is_moved, j] = domain.columns[j].round_values((rows[:, j] - column_moves)[is_moved])


def _compute_excess(equation: Equation, rows: Array) -> Array:
    """Return the residuals to remove. Those that rounding explains are left."""
    residuals = equation.compute_residuals(rows)
    return residuals if equation.is_exact else residuals * equation.find_violations(rows)


def _choose_pivots(
    matrix: Array, states: Array, scales: Array, resolutions: Array, is_exact: bool
) -> tuple[list[int], list[int]]:
    """Return the indices of independent equations, and of the column that each one determines."""
    reduced, used, pivots = matrix.copy(), [], []
    for index, (original, row) in enumerate(zip(matrix, reduced, strict=True)):
        is_term = np.abs(row) * scales > defaults.PIVOT_TOLERANCE * np.abs(original * scales).max()
        row_states = states * is_term
        if (best_state := row_states.max()) == FIXED:
            continue
        order = _rank_pivots(row, scales, resolutions, is_exact)
        pivot = int(order[row_states[order] == best_state][0])
        reduced[index + 1 :] -= np.outer(reduced[index + 1 :, pivot] / row[pivot], row)
        used.append(index)
        pivots.append(pivot)
    return used, pivots
