"""Categorical columns whose levels identify rows, and new identifiers for generated rows."""

import re
from collections.abc import Sequence

import numpy as np

from mdnreg._data.table.columns import Level
from mdnreg._utils.types import Array

# A column holds identifiers if most rows have a level of their own, so that a new row probably has
# an unseen one. Categories can be that sparse in a few rows, so this many such rows are required.
MIN_SINGLETON_ROWS = 50
# Fewer rows suffice if no level repeats.
MIN_UNIQUE_ROWS = 8
IDENTIFIER_PREFIX = "synthetic-"
IDENTIFIER_PATTERN = re.compile(rf"{IDENTIFIER_PREFIX}(\d{{1,18}})")


def are_identifiers(codes: Array) -> bool:
    """Return whether a column's level `codes`, with NaN for a null, identify its rows."""
    counts = np.bincount(codes[~np.isnan(codes)].astype(np.intp))
    n_singletons, n_rows = np.count_nonzero(counts == 1), counts.sum()
    if n_singletons == n_rows:
        return bool(n_rows >= MIN_UNIQUE_ROWS)
    return bool(n_singletons >= MIN_SINGLETON_ROWS and 2 * n_singletons > n_rows)


def find_first_identifier(levels: Sequence[Level]) -> Level:
    """Return an identifier of the type of `levels`, from which counting up reaches none of them."""
    if not any(isinstance(level, str) for level in levels):
        return int(max(levels)) + 1
    matches = filter(None, map(IDENTIFIER_PATTERN.fullmatch, map(str, levels)))
    return f"{IDENTIFIER_PREFIX}{max((int(match[1]) + 1 for match in matches), default=0)}"


def generate_identifiers(first: Level, count: int) -> Sequence[Level]:
    """Return `count` consecutive identifiers from `first`."""
    if not isinstance(first, str):
        return range(int(first), int(first) + count)
    start = int(first.removeprefix(IDENTIFIER_PREFIX))
    return [f"{IDENTIFIER_PREFIX}{number}" for number in range(start, start + count)]
