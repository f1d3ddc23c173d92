"""Enforcement of constraints on generated rows.

A dependent column is recomputed, and two values in the wrong order are exchanged, since both change
the margins little. A draw that this does not repair is repeated. The last resort is a reflection.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from mdnreg._gmcm.constraints import defaults, repair
from mdnreg._gmcm.constraints.relations import Constraint, Equation, Ordering
from mdnreg._gmcm.domain import Domain
from mdnreg._utils.caching import PickleFieldsMixin
from mdnreg._utils.types import Array, Indices, Mask

# Returns a copy of the rows in which each NaN is replaced by a draw.
type Completion = Callable[[Array], Array]


@dataclass(frozen=True)
class FeasibleSet(PickleFieldsMixin):
    """The rows whose values lie in `domain`, and that satisfy `constraints`."""

    domain: Domain
    constraints: Sequence[Constraint] = ()

    @cached_property
    def _groups(self) -> list[ConstraintGroup]:
        components = DisjointSet(range(len(self.domain.margins)))
        for constraint in self.constraints:
            for column in constraint.columns[1:]:
                components.merge(constraint.columns[0], column)
        groups: dict[int, list[Constraint]] = {}
        for constraint in self.constraints:
            groups.setdefault(components[constraint.columns[0]], []).append(constraint)
        return [ConstraintGroup(group, self.domain) for group in groups.values()]

    def project_rows(
        self, rows: Array, is_free: Mask | None = None, complete: Completion | None = None
    ) -> None:
        """Move the cells of `rows` that are in `is_free`, by default all, into the set.

        `complete` redraws cells, and is None for rows that are not random. A row whose other cells
        contradict a constraint still violates it afterwards.
        """
        self.domain.round_rows(rows, is_free)
        if self.constraints and len(rows):
            is_free = np.broadcast_to(True if is_free is None else is_free, rows.shape)
            for group in self._groups:
                group.enforce_constraints(rows, is_free, complete)


class ConstraintGroup:
    """Constraints that are connected by the columns that they share."""

    def __init__(self, constraints: Sequence[Constraint], domain: Domain) -> None:
        self.constraints, self.domain = constraints, domain
        self.orderings = [entry for entry in constraints if isinstance(entry, Ordering)]
        self.equations = [entry for entry in constraints if isinstance(entry, Equation)]
        self.columns = np.unique(np.concatenate([entry.columns for entry in constraints]))

    def enforce_constraints(self, rows: Array, is_free: Mask, complete: Completion | None) -> None:
        indices = np.flatnonzero(is_free[:, self.columns].any(axis=1))
        if complete is not None:
            for _ in range(defaults.MAX_REDRAWS):
                if not len(indices := self._repair_rows(rows, is_free, indices, is_final=False)):
                    return
                is_redrawn = is_free[indices] & np.isin(np.arange(rows.shape[1]), self.columns)
                draws = complete(np.where(is_redrawn, np.nan, rows[indices]))
                self.domain.round_rows(draws, is_redrawn)
                rows[indices] = draws
        self._repair_rows(rows, is_free, indices, is_final=True)

    def _is_coarse(self, equation: Equation) -> bool:
        """Return whether every term varies by less than a step, as indicators do.

        Recomputing one term would then distort its margin, and a draw often satisfies the equation.
        """
        return bool((equation.scales < self.domain.resolutions[equation.columns]).all())

    def _repair_rows(
        self, rows: Array, is_free: Mask, indices: Indices, *, is_final: bool
    ) -> Indices:
        """Repair the rows at `indices`, and return the indices of those that are still invalid."""
        equations = [entry for entry in self.equations if is_final or not self._is_coarse(entry)]
        n_passes = defaults.N_FINAL_REPAIR_PASSES if is_final else defaults.N_REPAIR_PASSES
        # Exchanges of neighbors sort a chain of columns in as many passes as it has links.
        for pass_index in range(n_passes + len(self.orderings)):
            if not len(indices):
                break
            part, part_is_free = rows[indices], is_free[indices]
            if equations:
                self._repair_equations(equations, part, part_is_free, pass_index)
            for ordering in self.orderings:
                repair.swap_values(ordering, self.domain, part, part_is_free)
                if is_final:
                    repair.reflect_values(ordering, self.domain, part, part_is_free)
            has_changed = not np.array_equal(rows[indices], part, equal_nan=True)
            rows[indices] = part
            indices = indices[self._find_violations(part, part_is_free)]
            if not has_changed and pass_index >= defaults.N_REPAIR_PASSES:
                break
        return indices

    def _repair_equations(
        self, equations: list[Equation], rows: Array, is_free: Mask, pass_index: int
    ) -> None:
        keeps_point_masses = pass_index < defaults.N_REPAIR_PASSES
        for equation in equations:
            is_movable = is_free
            if not pass_index:
                # Where the dependent column is free, it takes the whole residual.
                is_movable = is_free & ~is_free[:, repair.rank_terms(equation, self.domain)[:1]]
            repair.project_rows(
                equation, self.domain, rows, is_movable, keeps_point_masses=keeps_point_masses
            )
        is_first = not pass_index and bool(is_free[:, self.columns].all())
        repair.solve_equations(equations, self.domain, rows, is_free, is_first=is_first)

    def _find_violations(self, rows: Array, is_free: Mask) -> Mask:
        """Mark the rows that violate a constraint in which they have a free cell."""
        is_invalid = np.zeros(len(rows), bool)
        for constraint in self.constraints:
            is_invalid |= constraint.find_violations(rows) & is_free[:, constraint.columns].any(1)
        return is_invalid
