"""Detection of the constraints that every training row satisfies."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from mdnreg._data.chunked_dataset import Chunk, ChunkedDataset
from mdnreg._data.dataset import Batch
from mdnreg._data.table.columns import Kind
from mdnreg._data.table.schema import FeatureSchema
from mdnreg._gmcm.constraints import defaults
from mdnreg._gmcm.constraints.equation_search import EquationSearch, get_min_violation_count
from mdnreg._gmcm.constraints.relations import Constraint, Ordering
from mdnreg._gmcm.domain import Domain
from mdnreg._utils.types import Array, Indices


def detect_constraints(
    dataset: ChunkedDataset, sample: Batch, features: Sequence[FeatureSchema], domain: Domain
) -> list[Constraint]:
    """Return the constraints that `sample` suggests, and that all rows of `dataset` satisfy."""
    kinds = [Kind.NUMBER if entry.kind is Kind.BOOLEAN else entry.kind for entry in features]
    columns = [
        j for j, kind in enumerate(kinds) if kind is not Kind.CATEGORY and not domain.periods[j]
    ]
    if len(columns) < 2:
        return []
    # Extreme values can overflow, and a constraint with a NaN coefficient is then rejected.
    with np.errstate(all="ignore"):
        search = EquationSearch(sample.X, sample.sample_weight, domain.resolutions)
        constraints: list[Constraint] = [*search.find_equations(columns)]
        for kind in sorted({kinds[j] for j in columns}):
            group = np.array([j for j in columns if kinds[j] is kind])
            constraints += _find_orderings(sample, group)
    if constraints and len(sample.X) < len(dataset):
        results = dataset.map_chunks(partial(_check_constraints, constraints))
        is_valid = np.all(results, axis=0)
        constraints = [entry for entry, keep in zip(constraints, is_valid, strict=True) if keep]
    return _drop_implied_orderings(constraints, len(kinds))


def _check_constraints(constraints: Sequence[Constraint], chunk: Chunk) -> list[bool]:
    rows = chunk.to_batch().X
    return [not constraint.find_violations(rows).any() for constraint in constraints]


def _find_orderings(sample: Batch, columns: Indices) -> Iterator[Ordering]:
    """Yield the orderings among `columns` that independent columns would violate."""
    X = np.asfortranarray(sample.X[:, columns])
    prefix, lows, highs = X[: defaults.ORDERING_PREFIX_ROWS], np.fmin.reduce(X), np.fmax.reduce(X)
    for i, lower in enumerate(X.T):
        is_candidate = ~(prefix[:, i, None] > prefix).any(axis=0) & (highs[i] >= lows)
        for j in np.flatnonzero(is_candidate):
            upper = X[:, j]
            # Equal columns satisfy an equation instead.
            if (lower > upper).any() or not (lower < upper).any():
                continue
            is_strict, is_observed = not (lower == upper).any(), lower <= upper
            rate = _compute_violation_rate(lower[is_observed], upper[is_observed], is_strict)
            n_violations = rate * sample.sample_weight[is_observed].sum()
            if n_violations >= get_min_violation_count(len(columns) * (len(columns) - 1)):
                yield Ordering(int(columns[i]), int(columns[j]), is_strict)


def _compute_violation_rate(lower: Array, upper: Array, is_strict: bool) -> float:
    """Return the fraction of all pairs of values that violate the ordering."""
    counts = np.sort(upper).searchsorted(lower, "right" if is_strict else "left")
    return float(counts.mean() / len(upper))


def _drop_implied_orderings(constraints: list[Constraint], n_columns: int) -> list[Constraint]:
    """Drop each ordering that follows from two others."""
    orderings = [entry for entry in constraints if isinstance(entry, Ordering)]
    if len(orderings) < 3:
        return constraints
    weak, strict = np.zeros((2, n_columns, n_columns), np.float32)
    for lower, upper, is_strict in orderings:
        weak[lower, upper], strict[lower, upper] = 1, is_strict
    path_counts = {False: weak @ weak, True: weak @ strict + strict @ weak}
    return [
        entry
        for entry in constraints
        if not (isinstance(entry, Ordering) and path_counts[entry.is_strict][entry[:2]])
    ]
