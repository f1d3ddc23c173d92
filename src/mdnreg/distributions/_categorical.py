"""Distributions over the levels of a categorical column."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import entr

from mdnreg._utils.checks import as_generator
from mdnreg._utils.types import Array, Seed
from mdnreg.distributions._base import _check_sample_shape

# The largest difference from 1 that rounding may cause in a row's sum, as from float32.
SUM_TOLERANCE = 1e-6


class Categorical:
    """One distribution over the same unordered levels for each of n rows.

    `GMCM.conditional` returns it for a categorical column.

    Parameters
    ----------
    levels : sequence of length L
        Distinct, hashable values.
    probabilities : array_like of shape (n, L)
        Each row sums to 1.

    Examples
    --------
    >>> distribution = Categorical(["east", "west"], [[0.25, 0.75], [0.9, 0.1]])
    >>> distribution.mode().tolist()
    ['west', 'east']
    >>> distribution.pmf("east")
    array([0.25, 0.9 ])
    """

    def __init__(self, levels: Any, probabilities: ArrayLike) -> None:
        self.levels: NDArray[Any] = np.fromiter(levels, object)
        self.probabilities: Array = np.array(probabilities, np.float64, ndmin=2)
        if len(set(self.levels)) != len(self.levels):
            raise ValueError("levels must be distinct.")
        if (shape := self.probabilities.shape)[1:] != self.levels.shape:
            raise ValueError(f"probabilities must have shape (n, {len(self.levels)}); got {shape}.")
        errors = np.abs(self.probabilities.sum(axis=1) - 1)
        if not ((self.probabilities >= 0).all() and (errors <= SUM_TOLERANCE).all()):
            raise ValueError("probabilities must be non-negative, and each row must sum to 1.")

    def __len__(self) -> int:
        return len(self.probabilities)

    def __getitem__(self, rows: Any) -> Categorical:
        return Categorical(self.levels, self.probabilities[rows])

    def __repr__(self) -> str:
        return f"<Categorical: {len(self)} rows, {len(self.levels)} levels>"

    def pmf(self, y: Any) -> Array:
        """Return the probability of `y`, which is one level or has one for each row.

        A value that is not in `levels` has probability 0.
        """
        labels, code_by_level = np.asarray(y, object), {v: k for k, v in enumerate(self.levels)}
        if labels.ndim > 1 or (len(self) > 1 and labels.size not in (1, len(self))):
            raise ValueError(f"y must be a level or have shape ({len(self)},); got {labels.shape}.")
        codes = np.array([code_by_level.get(label, -1) for label in labels.flat], np.intp)
        return np.where(codes < 0, 0, self.probabilities[np.arange(len(self)), codes])

    def logpdf(self, y: Any) -> Array:
        """Return the logarithm of `pmf`."""
        with np.errstate(divide="ignore"):
            return np.log(self.pmf(y))

    def mode(self) -> NDArray[Any]:
        """Return each row's most probable level."""
        return self.levels[self.probabilities.argmax(axis=1)]

    def entropy(self) -> Array:
        """Return each row's entropy, in nats."""
        return entr(self.probabilities).sum(axis=1)

    def sample(self, shape: int | Sequence[int] = (), *, rng: Seed = None) -> NDArray[Any]:
        """Return random levels from every row, with shape ``shape + (n,)``."""
        sizes = _check_sample_shape(shape)
        uniforms = as_generator("rng", rng).random((len(self), math.prod(sizes)))
        codes = np.empty(uniforms.shape, np.intp)
        for row, edges in enumerate(self.probabilities.cumsum(axis=1)):
            codes[row] = edges.searchsorted(uniforms[row] * edges[-1], "right")
        return self.levels[codes.T].reshape(*sizes, len(self))
