"""The search for linear equations between columns, exact or up to rounding.

A regression with no more residual than rounding explains is a candidate. It is refitted to all rows
in which its terms are observed, and accepted only if each of those rows satisfies it.
"""

import math
from collections.abc import Iterator
from fractions import Fraction

import numpy as np
from scipy.linalg import solve_triangular

from mdnreg._data.column_statistics import count_unique_values, estimate_location_scale
from mdnreg._data.lattice import get_relative_precision
from mdnreg._gmcm.constraints import defaults
from mdnreg._gmcm.constraints.relations import Equation
from mdnreg._utils.types import Array, Indices


def get_min_violation_count(n_candidates: int) -> float:
    """Return how many rows would have to violate a constraint if its columns were independent.

    With that Poisson mean, none does with a probability of exp(-mean).
    """
    return math.log(n_candidates) - math.log(defaults.FALSE_DETECTION_PROBABILITY)


class EquationSearch:
    """Searches the (n, d) rows `X`, which may contain NaN. A resolution of 0 means no rounding."""

    def __init__(self, X: Array, sample_weight: Array, resolutions: Array) -> None:
        self.X, self.sample_weight, self.resolutions = X, sample_weight, resolutions
        self.is_observed = ~np.isnan(X)
        self.locations, self.scales = np.transpose(list(map(_estimate_location_scale, X.T)))
        self.standardized = (X - self.locations) / self.scales

    def find_equations(self, columns: list[int]) -> Iterator[Equation]:
        """Yield equations among `columns`, none of which follows from the others."""
        is_complete = self.is_observed[:, columns].all(axis=1)
        if is_complete.sum() >= len(columns) + 2 * defaults.MIN_EXTRA_ROWS:
            return self._sweep_columns(np.array(columns))
        return self._select_terms(columns)

    def _get_design(self, columns: Indices) -> tuple[Array, Array]:
        """Return the weighted rows in which `columns` are observed, and their intercept column."""
        z = self.standardized[:, columns]
        z = z[~np.isnan(z).any(axis=1)]
        weights = 1 / np.maximum(np.abs(z).max(axis=1) / defaults.MAX_ABS_STANDARDIZED_VALUE, 1)
        return z * weights[:, None], weights

    def _sweep_columns(self, columns: Indices) -> Iterator[Equation]:
        """Regress each column on the earlier ones, by extending an inverse Cholesky factor."""
        z, intercept = self._get_design(columns)
        z -= np.outer(intercept, intercept @ z / (intercept @ intercept))
        gram, inverse_factor = z.T @ z, np.zeros((len(columns), len(columns)))
        for j in range(len(columns)):
            projections = inverse_factor[:j, :j] @ gram[:j, j]
            coefficients = np.r_[-projections @ inverse_factor[:j, :j], 1]
            residual_sum = gram[j, j] - projections @ projections
            if self._is_candidate(columns[: j + 1], coefficients, residual_sum / (len(z) - j)):
                is_term = coefficients != 0
                if equation := self._fit_equation(columns[: j + 1][is_term]):
                    yield equation
                    continue
            if residual_sum > defaults.EXACT_TOLERANCE**2 * len(z):
                inverse_factor[j, : j + 1] = coefficients / np.sqrt(residual_sum)

    def _is_candidate(self, columns: Indices, coefficients: Array, variance: float) -> bool:
        """Return whether rounding can explain the `variance` of a standardized combination."""
        if variance <= defaults.EXACT_TOLERANCE * (coefficients @ coefficients):
            return True
        steps = coefficients * self.resolutions[columns] / self.scales[columns]
        max_deviation = defaults.MAX_ROUNDING_PER_SCALE * np.abs(coefficients).max()
        max_variance = defaults.MAX_ROUNDING_VARIANCE_RATIO * (steps @ steps) / 12
        # A residual that is bounded by b has a variance of about b**2 / 3 or less.
        return bool(variance <= min(max_variance, max_deviation**2 / 3))

    def _select_terms(self, columns: list[int]) -> Iterator[Equation]:
        """Regress each column on the others by forward selection, which needs no complete rows."""
        candidates = np.array(columns)
        for target in columns:
            others = candidates[candidates != target]
            if len(others) and (equation := self._select_terms_of(target, others)):
                # Its other terms would lead to the same equation.
                last = target if target in equation.columns else equation.columns[-1]
                candidates = candidates[candidates != last]
                yield equation

    def _select_terms_of(self, target: int, candidates: Indices) -> Equation | None:
        limit, terms = defaults.MAX_ABS_STANDARDIZED_VALUE, [target]
        while len(terms) <= min(defaults.MAX_SELECTED_TERMS, len(candidates) + 1):
            is_usable = (np.abs(self.standardized[:, terms]) < limit).all(axis=1)
            z = self.standardized[np.flatnonzero(is_usable)[: defaults.MAX_SELECTION_ROWS]]
            if len(z) < len(terms) + defaults.MIN_EXTRA_ROWS:
                break
            basis, triangle = np.linalg.qr(np.c_[np.ones(len(z)), z[:, terms[1:]]])
            projections = basis.T @ z[:, target]
            residuals = z[:, target] - basis @ projections
            coefficients = np.r_[1, -np.linalg.lstsq(triangle, projections)[0][1:]]
            variance = residuals @ residuals / (len(z) - len(terms))
            if self._is_candidate(np.array(terms), coefficients, variance) and (
                equation := self._fit_equation(np.array(terms))
            ):
                return equation
            values = np.clip(z[:, candidates], -limit, limit)
            fractions, row_counts = _compute_explained_fractions(values, basis, residuals)
            fractions[np.isin(candidates, terms)] = 0
            gains = -np.log1p(-fractions) * np.maximum(row_counts - len(terms) - 1, 0) / 2
            best, n_remaining = gains.argmax(), defaults.MAX_SELECTED_TERMS + 1 - len(terms)
            # The largest of m independent terms explains at least 1/m of their sum.
            is_large = fractions[best] * n_remaining >= defaults.MIN_RELATIVE_EXPLAINED_FRACTION
            if not (is_large and gains[best] >= get_min_violation_count(len(candidates))):
                break
            terms.append(int(candidates[best]))
        return None

    def _fit_equation(self, columns: Indices) -> Equation | None:
        """Return the equation among some of `columns`, if there is one."""
        while len(columns) > 1:
            z, intercept = self._get_design(columns)
            if len(z) < len(columns) + defaults.MIN_EXTRA_ROWS:
                return None
            z -= np.outer(intercept, intercept @ z / (intercept @ intercept))
            # Rounding biases a regression least if the largest term is the response.
            null_vector = np.linalg.eigh(z.T @ z)[1][:, 0]
            order = np.argsort(np.abs(null_vector), kind="stable")
            columns, triangle = columns[order], np.linalg.qr(z[:, order], mode="r")
            if not triangle.diagonal()[:-1].all():
                return None
            inverse = solve_triangular(triangle[:-1, :-1], np.eye(len(columns) - 1))
            slopes = inverse @ triangle[:-1, -1]
            deviation = abs(triangle[-1, -1]) / np.sqrt(len(z) - len(columns))
            errors = np.linalg.norm(inverse, axis=1) * deviation + defaults.MIN_RELATIVE_NOISE
            margins = defaults.MAX_STANDARD_ERRORS * errors
            if not (n_negligible := np.count_nonzero(np.abs(slopes) <= margins)):
                units = self.scales[columns[-1]] / self.scales[columns[:-1]]
                return self._verify_equation(columns, slopes * units, margins * units)
            # Correlated terms can all seem negligible until some are dropped.
            dropped = np.argsort(np.abs(slopes) / margins)[: math.ceil(n_negligible / 2)]
            columns = np.delete(columns, dropped)
        return None

    def _verify_equation(self, columns: Indices, slopes: Array, margins: Array) -> Equation | None:
        """Return the equation "last column = slopes @ others + constant", if every row has it."""
        if not np.isfinite(slopes).all():
            return None
        is_used = self.is_observed[:, columns].all(axis=1)
        x, weights = self.X[is_used][:, columns], self.sample_weight[is_used]
        # The errors of float32 grow with the value, which the standard errors do not allow for.
        is_integer = np.isclose(slopes, np.rint(slopes), rtol=defaults.EXACT_TOLERANCE, atol=0)
        rounded = np.where(is_integer, np.rint(slopes), slopes)
        simple_slopes = list(map(_simplify_number, rounded, margins, strict=True))
        equation, estimate = (
            self._fit_constant(columns, np.r_[-np.array(candidate), 1], x)
            for candidate in (simple_slopes, slopes)
        )
        # Rounding makes the margins wide, so a simple coefficient can be wrong and still fit.
        if equation is None or (
            estimate
            and not equation.is_exact
            and defaults.SIMPLE_COEFFICIENT_PREFERENCE * estimate.tolerance < equation.tolerance
        ):
            equation = estimate
        return equation if equation and self._is_significant(equation, x, weights) else None

    def _fit_constant(self, columns: Indices, coefficients: Array, x: Array) -> Equation | None:
        """Return an equation if `x @ coefficients` is constant, exactly or up to rounding."""
        scales, magnitudes = self.scales[columns], np.abs(coefficients)
        sums, scale = x @ coefficients, float((magnitudes * scales).max())
        precisions = np.array(list(map(get_relative_precision, x.T)))
        limits = defaults.EXACT_TOLERANCE * (np.abs(x - self.locations[columns]) + scales)
        limits = (limits + len(columns) * precisions * np.abs(x)) @ magnitudes
        rounding_bound = magnitudes @ self.resolutions[columns] / 2
        for extra in 0.0, defaults.ROUNDING_TOLERANCE_FACTOR * rounding_bound:
            low, high = (sums - limits - extra).max(), (sums + limits + extra).min()
            if low <= high and np.median(limits) + extra <= defaults.MAX_ROUNDING_PER_SCALE * scale:
                estimate = float(np.clip(sums.mean() if extra else np.median(sums), low, high))
                error = sums.std() / np.sqrt(len(x)) + defaults.MIN_RELATIVE_NOISE * scale
                margin = min(estimate - low, high - estimate, defaults.MAX_STANDARD_ERRORS * error)
                constant = _simplify_number(estimate, margin)
                # Rows outside the sample can have somewhat larger floating-point errors.
                max_residual = np.abs(sums - constant).max() * (1 if extra else len(columns))
                limit = min(extra, defaults.RESIDUAL_TOLERANCE_FACTOR * max_residual)
                tolerance = max(limit, max_residual) + defaults.MIN_RELATIVE_NOISE * scale
                return Equation(columns, coefficients, constant, tolerance, scales, not extra)
        return None

    def _is_significant(self, equation: Equation, x: Array, weights: Array) -> bool:
        """Return whether enough rows violate `equation` once its last column is shuffled."""
        if weights.sum() < len(equation.columns) + defaults.MIN_EXTRA_ROWS:
            return False
        changes = x[:, -1] - np.random.default_rng(0).permutation(x[:, -1])
        n_candidates = math.comb(self.X.shape[1], len(equation.columns))
        n_violations = weights @ (np.abs(changes) > equation.tolerance)
        return bool(n_violations >= get_min_violation_count(n_candidates))


def _estimate_location_scale(x: Array) -> tuple[float, float]:
    observed = x[~np.isnan(x)]
    subset = observed[:: len(observed) // defaults.MAX_SCALE_ROWS + 1]
    # With the extremes, a sparse column varies in the subset too.
    subset = np.r_[subset, observed.min(), observed.max()] if len(observed) else observed
    values, counts = count_unique_values(subset, np.ones(len(subset)))
    if len(values) < 2:
        return 0.0, 1.0
    location, scale = estimate_location_scale(values, counts)
    # The robust scale ignores how rarely a sparse column differs from its median.
    return location, scale * np.sqrt(np.mean(observed != location))


def _compute_explained_fractions(
    candidates: Array, basis: Array, residuals: Array
) -> tuple[Array, Indices]:
    """Return the fraction of a regression's residuals that each candidate explains, and its rows.

    `basis` is orthonormal and spans the terms. A row in which a candidate is NaN does not count.
    """
    is_observed = ~np.isnan(candidates)
    filled = np.where(is_observed, candidates, 0)
    for _ in range(1 if is_observed.all() else defaults.N_FILL_ITERATIONS):
        fitted = basis @ (basis.T @ filled)
        filled = np.where(is_observed, candidates, fitted)
    novel = filled - fitted
    squares = np.einsum("ij,ij->j", novel, novel) * (residuals**2 @ is_observed)
    fractions = np.nan_to_num((residuals @ novel) ** 2 / squares, posinf=0)
    return np.minimum(fractions, 1 - defaults.EXACT_TOLERANCE), is_observed.sum(axis=0)


def _simplify_number(value: float, margin: float) -> float:
    """Return an integer, a simple fraction or a reciprocal within `margin` of `value`, if any."""
    fraction = Fraction(value)
    candidates = [Fraction(round(fraction)), fraction.limit_denominator(defaults.MAX_DENOMINATOR)]
    if 0 < abs(value) < 1:
        candidates.append(Fraction(1, round(1 / fraction)))
    return float(next((entry for entry in candidates if abs(entry - value) <= margin), value))
