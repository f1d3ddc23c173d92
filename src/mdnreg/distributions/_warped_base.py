"""The base class of transformed distributions over one target and over several targets."""

import copy
from collections.abc import Iterator
from typing import Self

from numpy.typing import ArrayLike

from mdnreg._utils.checks import check_n_threads
from mdnreg._utils.types import Array
from mdnreg.distributions._base import BaseMixture


class BaseWarped[Latent: BaseMixture]:
    """A distribution whose rows, weights and thread count are those of a latent mixture."""

    _base: Latent

    def __len__(self) -> int:
        return len(self._base)

    def __getitem__(self, rows: int | slice | ArrayLike) -> Self:
        """Return the distribution of the selected rows. An integer selects one row."""
        subset = copy.copy(self)
        subset._base = self._base[rows]
        return subset

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

    @property
    def n_threads(self) -> int | None:
        """The number of threads, or None for every available core."""
        return self._base.n_threads

    @n_threads.setter
    def n_threads(self, n_threads: int | None) -> None:
        self._base = copy.copy(self._base)
        self._base.n_threads = check_n_threads(n_threads)

    @property
    def weights(self) -> Array:
        """The mixing coefficients: a read-only view of shape (n, K)."""
        return self._base.weights

    def average(self, sample_weight: ArrayLike | None = None) -> Self:
        """The distribution of one row that averages the rows' densities. See `Mixture.average`."""
        result = copy.copy(self)
        result._base = self._base.average(sample_weight)
        return result
