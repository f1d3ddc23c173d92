"""The ranks of replicated scores, and the ties among them that rounding does not explain.

Rounding produces ties whose sizes change gradually from one value to the next, and jitter recovers
the underlying ranks. A point mass, such as p = 1 for every untested row, is a value that was
assigned and not measured. Jitter cannot neutralize it: k of n rows that share a point mass in two
replicates still fall in the same k / n of both rankings, which is worth about k log(n / k) nats.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import ndtri

from mdnreg._data.column_statistics import detect_point_masses
from mdnreg._gmcm.fitting import defaults
from mdnreg._utils.types import Array, Indices, Mask


class RankedColumn(NamedTuple):
    """One replicate's scores, as indices into its unique values from weakest to strongest.

    `counts` has the number of rows for each unique value. A missing score has index len(counts).
    """

    value_indices: Indices
    counts: Indices

    @classmethod
    def from_scores(cls, scores: Array) -> Self:
        unique_values, indices, counts = np.unique(scores, return_inverse=True, return_counts=True)
        return cls(indices, counts[:-1] if np.isnan(unique_values[-1]) else counts)

    def compute_normal_scores(self, is_reference: Mask) -> Array:
        """Return ndtri(average rank / (n + 1)) for every row, among n observed reference rows."""
        n_values = len(self.counts)
        counts = np.bincount(self.value_indices[is_reference], minlength=n_values)[:n_values]
        z = ndtri((np.cumsum(counts) - (counts - 1) / 2) / (counts.sum() + 1))
        return np.append(z, np.nan)[self.value_indices]

    def compute_point_mass_sizes(self) -> Indices:
        """Return, for each row, the size of the point mass that holds its score, or else 0."""
        if self.counts.max() == 1:
            return np.zeros_like(self.value_indices)
        # A tie at the weakest value can hide a point mass among rounded scores. It always counts,
        # since its rows cannot be discoveries, unless a single other value would remain.
        has_weakest_tie = self.counts[0] > 1 and len(self.counts) > 2
        radius = defaults.TIE_NEIGHBORHOOD_RADIUS
        padded_counts = np.pad(self.counts, radius, constant_values=1)
        if has_weakest_tie:
            padded_counts[radius] = 1
        windows = sliding_window_view(padded_counts, len(self.counts))
        neighbor_counts = np.delete(windows, radius, axis=0).max(axis=0)
        # The square flags any tie among untied values, yet allows the large tie at 0 that a real
        # signal gives to rounded p-values. Below the strongest value, a fixed ratio also suffices.
        is_point_mass = self.counts > neighbor_counts**2
        is_point_mass[:-1] |= detect_point_masses(self.counts.astype(float))[:-1]
        is_point_mass[0] |= has_weakest_tie
        return np.append(self.counts * is_point_mass, 0)[self.value_indices]


def find_point_mass_scores(columns: Sequence[RankedColumn]) -> Mask:
    """Return an (n, d) mask of the scores that lie in a point mass.

    A small tie can occur by chance, so it counts only for rows that also tie in another replicate.
    """
    sizes = np.array([column.compute_point_mass_sizes() for column in columns])
    is_point_mass = sizes > defaults.MAX_CHANCE_TIE_SIZE
    for i, j in combinations(np.flatnonzero(sizes.any(axis=1)).tolist(), 2):
        rows = np.flatnonzero((sizes[i] > 0) & (sizes[j] > 0))
        first, second = columns[i], columns[j]
        keys = first.value_indices[rows] * len(second.counts) + second.value_indices[rows]
        _, key_indices, key_counts = np.unique(keys, return_inverse=True, return_counts=True)
        tied_rows = rows[key_counts[key_indices] > 1]
        is_point_mass[i, tied_rows] = is_point_mass[j, tied_rows] = True
    return is_point_mass.T
