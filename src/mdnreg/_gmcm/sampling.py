"""The GMCM's methods that generate values: samples and imputations."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from mdnreg._data.dask import collect_rows
from mdnreg._gmcm.base import BaseGMCM
from mdnreg._gmcm.conditions import encode_condition, require_constraints
from mdnreg._utils.checks import as_generator, check_number
from mdnreg._utils.errstate import default_errstate
from mdnreg._utils.limits import require_memory
from mdnreg._utils.types import Array, Seed


class SamplingMixin(BaseGMCM):
    @default_errstate
    def sample(self, n_samples: int = 1, *, given: Any = None, rng: Seed = None) -> Any:
        """Return random rows that satisfy the equations and orderings of the training data.

        Parameters
        ----------
        n_samples : int
        given : dict or row, optional
            The values to condition on, by column name or index. A row has NaN in the other columns.
        rng : int, Generator, RandomState or None

        Returns
        -------
        array or data frame of shape (n_samples, d)
            A frame with the training columns and dtypes, if `set_output` asks for one or a column
            is not numeric.
        """
        check_is_fitted(self)
        n_rows = check_number("n_samples", n_samples, 0, integer=True)
        n_bytes = 8.0 * n_rows * self.n_features_in_
        require_memory(n_bytes, f"Drawing n_samples={n_rows} rows", "Lower n_samples.")
        generator = as_generator("rng", rng)
        if given is None:
            return self._decode_rows(self._sample_rows(n_rows, generator))
        labels, feasible_set = self._get_column_labels(), self._feasible_set
        schema = self._table_schema
        has_labels = hasattr(self, "feature_names_in_") or bool(schema.column_labels)
        condition = encode_condition(given, schema, labels, feasible_set, has_labels=has_labels)
        values = np.repeat(condition, n_rows, axis=0)
        rows = self._draw_missing(values, generator)
        # Constraints can also contradict `given` together with each other, or with bounds.
        require_constraints(rows, feasible_set.constraints, labels)
        return self._decode_rows(rows, None, ~np.isnan(values))

    @default_errstate
    def impute(self, X: ArrayLike, *, n_draws: int | None = None, rng: Seed = None) -> Any:
        """Return a copy of `X` in which each missing value is filled in.

        Parameters
        ----------
        X : array_like or data frame of shape (n, d)
        n_draws : int, optional
            By default a number gets its median, and a category its most probable level, given the
            row's observed values. With `n_draws`, each copy has one joint draw of a row's missing
            values, as multiple imputation requires.
        rng : int, Generator, RandomState or None
            Seeds the draws.

        Returns
        -------
        array or data frame
            It has the type of the result of `sample`. With `n_draws`, it is an array of shape
            (n_draws, n, d) or a list of frames.
        """
        generator = as_generator("rng", rng)
        if n_draws is None:
            return self._impute_table(X)
        n_copies = check_number("n_draws", n_draws, 1, integer=True)
        values = self._validate_features(X := collect_rows(X))
        operation = f"Imputing n_draws={n_copies} copies of X"
        require_memory(8.0 * n_copies * values.size, operation, "Lower n_draws.")
        rows = self._draw_missing(np.tile(values, (n_copies, 1)), generator)
        draws = rows.reshape(n_copies, *values.shape)
        if self._get_output_format() is None:
            return draws
        tables = [self._decode_rows(draw, X, ~np.isnan(values)) for draw in draws]
        return np.array(tables) if isinstance(tables[0], np.ndarray) else tables

    def _sample_rows(self, n_rows: int, rng: np.random.Generator) -> Array:
        """Return encoded rows."""
        rows = self._model.sample(n_rows, rng, self._get_n_threads())
        self._feasible_set.project_rows(rows, None, lambda part: self._complete_rows(part, rng))
        return rows

    def _draw_missing(self, values: Array, rng: np.random.Generator) -> Array:
        """Return a copy of the encoded `values`, with a draw in place of each NaN."""
        rows, is_free = self._complete_rows(values, rng), np.isnan(values)
        self._feasible_set.project_rows(rows, is_free, lambda part: self._complete_rows(part, rng))
        return rows

    def _complete_rows(self, values: Array, rng: np.random.Generator) -> Array:
        return self._model.complete_rows(values, rng, self._get_n_threads())
