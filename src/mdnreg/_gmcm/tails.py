"""The GMCM's methods for tail probabilities, contours and anomalies."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr
from sklearn.utils.validation import check_is_fitted

from mdnreg._data.chunked_dataset import ChunkedDataset
from mdnreg._data.dask import collect_rows, dispatch_to_chunks
from mdnreg._data.table.columns import Kind
from mdnreg._gmcm.anomaly_calibration import calibrate_scores, to_anomaly_scores
from mdnreg._gmcm.base import BaseGMCM
from mdnreg._gmcm.circular_orthants import sum_over_arcs
from mdnreg._gmcm.contours import compute_density_contour, compute_iform_contour
from mdnreg._gmcm.entry_conditionals import compute_quantile_residuals
from mdnreg._gmcm.fitting.chunked import fit_dataset
from mdnreg._gmcm.model import JointModel
from mdnreg._gmcm.placeholders import insert_placeholders
from mdnreg._gmcm.rosenblatt import apply_rosenblatt, invert_rosenblatt
from mdnreg._gmcm.training_data import TrainingData, resolve_column_configs, resolve_fit_options
from mdnreg._margins import RankMargin
from mdnreg._utils.checks import as_generator, check_choice, check_positive, get_column_index
from mdnreg._utils.errstate import default_errstate
from mdnreg._utils.parallel import start_workers
from mdnreg._utils.summary import get_feature_names
from mdnreg._utils.types import Array, Indices, Seed

# Each contour method, and the exceedance at which its contour shrinks to a point.
CONTOUR_METHODS = {
    "highest_density": (compute_density_contour, 1.0),
    "iform": (compute_iform_contour, 0.5),
}


class TailsMixin(BaseGMCM):
    n_parameters_: float
    effective_sample_size_: float

    @dispatch_to_chunks
    @default_errstate
    def cdf(self, X: ArrayLike) -> Array:
        """Return the probability that every observed column is at most the row's value.

        The relative error is small even in the far tail. An unordered category must be missing.
        """
        return self._compute_orthant_probabilities(X, is_upper=False)

    @dispatch_to_chunks
    @default_errstate
    def ccdf(self, X: ArrayLike) -> Array:
        """Return the probability that every observed column exceeds the row's value.

        With several columns it is not ``1 - cdf(X)``, the probability that any of them does.
        """
        return self._compute_orthant_probabilities(X, is_upper=True)

    def _compute_orthant_probabilities(self, X: ArrayLike, *, is_upper: bool) -> Array:
        values, n_threads = self._validate_features(X), self._get_n_threads()
        for j in self._find_unordered_columns():
            if not np.isnan(values[:, j]).all():
                raise ValueError(
                    f"X column {self._get_column_labels()[j]!r} is categorical, so its values have "
                    "no order. Set it to NaN, or fit it as an ordered category."
                )

        def integrate(rows: Array) -> Array:
            rng = np.random.default_rng(0)
            return self._model.compute_cdf(rows, rng, n_threads, is_upper=is_upper)

        return sum_over_arcs(integrate, self._model.margins, values, is_upper=is_upper)

    def _find_unordered_columns(self) -> list[int]:
        pairs = zip(self._table_schema.features, self._table_format.columns, strict=True)
        return [
            j
            for j, (feature, form) in enumerate(pairs)
            if feature.kind is Kind.CATEGORY and not form.is_ordered
        ]

    @default_errstate
    def rosenblatt(self, X: ArrayLike, *, rng: Seed = 0) -> Array:
        """Return each column's distribution function, given the observed columns before it.

        For rows from the model, the (n, d) results are independent and uniform on (0, 1).

        Parameters
        ----------
        X : array_like of shape (n, d)
            A NaN stays NaN, and later columns are not conditioned on it.
        rng : int or numpy.random.Generator, optional
            Seeds the random position of a discrete value, a point mass or a category within the
            jump of the distribution function. Continuous rows do not depend on it.
        """
        values = self._validate_features(collect_rows(X))
        generator = as_generator("rng", rng)
        return apply_rosenblatt(self._model, values, generator, self._get_n_threads())

    @dispatch_to_chunks
    @default_errstate
    def inverse_rosenblatt(self, X: ArrayLike) -> Any:
        """Return the rows whose `rosenblatt` is `X`. Independent uniforms give random rows."""
        u = self._validate_uniforms(X)
        return self._decode_rows(invert_rosenblatt(self._model, u, self._get_n_threads()))

    @default_errstate
    def compute_contour(
        self, exceedance: float, columns: Any = (0, 1), *, method: str = "highest_density"
    ) -> list[Array]:
        """Return the contour of two columns for a probability of exceedance.

        Parameters
        ----------
        exceedance : float
            The probability for one row: the time between rows divided by the return period.
        columns : pair of int or str
            The indices or names of the columns. The others are marginalized.
        method : {"highest_density", "iform"}
            "highest_density" encloses the smallest area that leaves `exceedance` outside. "iform"
            is the inverse first-order reliability method: the inverse Rosenblatt transform of the
            circle of normal scores that has `exceedance` beyond each tangent.

        Returns
        -------
        list of ndarray of shape (m, 2)
            Closed polygons. A point is inside the contour if it is inside any of them.
        """
        check_is_fitted(self)
        check_choice("method", method, list(CONTOUR_METHODS))
        compute_polygons, max_exceedance = CONTOUR_METHODS[method]
        probability = check_positive("exceedance", exceedance, high=max_exceedance)
        indices = self._check_column_pair(columns)
        for j in indices if method == "highest_density" else ():
            if isinstance(self._model.margins[j], RankMargin):
                raise ValueError(
                    'marginals="ranks" gives no density for column '
                    f'{self._get_column_labels()[j]!r}. Use method="iform".'
                )
        return compute_polygons(self._model, indices, probability)

    def _check_column_pair(self, columns: Any) -> Indices:
        if np.shape(np.array(columns, object)) != (2,):
            raise ValueError(f"columns must be two column indices or names; got {columns!r}.")
        names = get_feature_names(self)
        indices = [get_column_index(f"columns[{i}]", key, names) for i, key in enumerate(columns)]
        if indices[0] == indices[1]:
            raise ValueError(f"columns must be two different columns; got {columns!r}.")
        for j in indices:
            self._require_modelled_column("columns", j)
            if j in self._find_unordered_columns():
                raise ValueError(
                    f"columns names the categorical column {self._get_column_labels()[j]!r}, whose "
                    "values have no order."
                )
        return np.array(indices)

    @dispatch_to_chunks
    @default_errstate
    def anomaly_score(self, X: ArrayLike) -> Array:
        """Return the probability that a new row has a higher density, near 1 for an anomaly.

        Unlike `score_samples` it has no units, and rows with different missing values can be
        compared. Above 1 - 1e-6 it only orders the rows. If the model has many parameters for its
        training rows, the first call refits it to its own samples to measure the optimism.
        """
        values, scorer = self._validate_for_density(X), self._model.anomaly_scorer
        scorer.calibration = scorer.calibration or calibrate_scores(
            scorer, self.n_parameters_, self.effective_sample_size_, self._fit_replicate
        )
        return to_anomaly_scores(
            scorer.compute_log_probabilities(values, scorer.calibration, self._get_n_threads())
        )

    def _fit_replicate(self, rows: Array, rng: np.random.Generator) -> JointModel:
        """Return a model of the encoded, independent `rows`, with this estimator's options."""
        ranges = np.array([rows.min(axis=0), rows.max(axis=0)])
        kinds = np.array([feature.kind for feature in self._table_schema.features])
        is_modelled = (ranges[0] < ranges[1]) & (kinds != Kind.IDENTIFIER)
        targets, weights = np.empty((len(rows), 0)), np.ones(len(rows))
        dataset = ChunkedDataset.from_arrays(rows[:, is_modelled], targets, weights)
        schema, table_format = self._table_schema, self._table_format
        data = TrainingData(dataset, ranges, schema, table_format, is_modelled, self._constants)
        names = list(getattr(self, "feature_names_in_", ()))
        configs, options = resolve_column_configs(self, names, data, 1), resolve_fit_options(self)
        with start_workers(self._get_n_threads()) as workers:
            options |= {"rng": rng, "workers": workers, "progress": lambda: None}
            fit = fit_dataset(dataset, configs, **options)
        return insert_placeholders(fit.model, is_modelled)

    @dispatch_to_chunks
    @default_errstate
    def quantile_residuals(self, X: ArrayLike) -> Array:
        """Return the (n, d) normal scores of `conditional_cdf`, which keep their order in a tail.

        The entry of largest magnitude is the one that the rest of its row explains least.
        """
        values, isolated_values = self._validate_features(X), self._model.isolated_values
        is_isolated = isolated_values.find_entries(values)
        ordinary = values if is_isolated is None else np.where(is_isolated, np.nan, values)
        residuals = compute_quantile_residuals(
            self._model, ordinary, self._find_unordered_columns(), self._get_n_threads()
        )
        if is_isolated is not None:
            np.copyto(residuals, isolated_values.compute_normal_scores(values), where=is_isolated)
        return residuals

    @dispatch_to_chunks
    @default_errstate
    def conditional_cdf(self, X: ArrayLike) -> Array:
        """Return each entry's distribution function, given the other observed entries of its row.

        An entry near 0 or 1 makes its row anomalous. At a discrete value or a point mass it is the
        midpoint of the jump, and categories are ordered from the least probable to the most.
        """
        return ndtr(self.quantile_residuals(X))
