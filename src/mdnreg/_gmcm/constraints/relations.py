"""The two kinds of constraint on (n, d) encoded rows. A row with NaN in a term violates neither."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mdnreg._utils.types import Array, Indices, Mask

# The floating-point error of a sum of a few terms, relative to the sum of their magnitudes.
SUM_PRECISION = 16 * np.finfo(np.float64).eps


class Equation(NamedTuple):
    """`rows[:, columns] @ coefficients` is within `tolerance` of `constant`.

    `scales` are the columns' spreads. Unless `is_exact`, the tolerance is that of their rounding.
    """

    columns: Indices
    coefficients: Array
    constant: float
    tolerance: float
    scales: Array
    is_exact: bool

    def compute_residuals(self, rows: Array) -> Array:
        return (rows[:, self.columns] * self.coefficients).sum(axis=1) - self.constant

    def find_violations(self, rows: Array) -> Mask:
        magnitudes = np.abs(rows[:, self.columns] * self.coefficients).sum(axis=1)
        return np.abs(self.compute_residuals(rows)) > self.tolerance + SUM_PRECISION * magnitudes

    def map_columns(self, indices: Indices) -> Equation:
        return self._replace(columns=indices[self.columns])

    def format_formula(self, labels: Sequence[Any]) -> str:
        """Return the equation, solved for its last column."""
        factors = -np.r_[self.coefficients[:-1], -self.constant] / self.coefficients[-1]
        names = [*(str(labels[j]) for j in self.columns[:-1]), ""]
        terms = []
        for index in [*np.argsort(self.columns[:-1]), -1]:
            if factor := factors[index]:
                number = "" if abs(factor) == 1 and names[index] else f"{abs(factor):.6g}"
                terms += ["-" if factor < 0 else "+", f"{number} {names[index]}".strip()]
        suffix = "" if self.is_exact else " up to rounding"
        return f"{labels[self.columns[-1]]} = {' '.join(terms).removeprefix('+ ')}{suffix}"


class Ordering(NamedTuple):
    """Column `lower` is at most column `upper`, or below it if `is_strict`."""

    lower: int
    upper: int
    is_strict: bool

    @property
    def columns(self) -> Indices:
        return np.array([self.lower, self.upper])

    def find_violations(self, rows: Array) -> Mask:
        compare = np.greater_equal if self.is_strict else np.greater
        return compare(rows[:, self.lower], rows[:, self.upper])

    def map_columns(self, indices: Indices) -> Ordering:
        return Ordering(int(indices[self.lower]), int(indices[self.upper]), self.is_strict)

    def format_formula(self, labels: Sequence[Any]) -> str:
        return f"{labels[self.lower]} {'<' if self.is_strict else '<='} {labels[self.upper]}"


type Constraint = Equation | Ordering
