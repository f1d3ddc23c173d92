"""What `GMCM` and `GMCMImputer` share: the parameters, the fit, and tables in and out."""

import warnings
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.callback import CallbackSupportMixin
from sklearn.utils.validation import check_is_fitted

from mdnreg._data import validation
from mdnreg._data.dask import (
    dispatch_to_chunks,
    is_dask,
)
from mdnreg._data.groups import encode_groups
from mdnreg._data.joint_dependence import apply_design_effects
from mdnreg._data.table.columns import Kind
from mdnreg._data.table.decoding import decode_table
from mdnreg._data.table.formats import TableFormat
from mdnreg._data.table.readers import as_table
from mdnreg._data.table.schema import encode_table
from mdnreg._data.table.validation import INTERNAL_DIRECTORIES, describe_unseen_levels
from mdnreg._data.weighting import rescale_weights
from mdnreg._gmcm.copula import GaussianMixtureCopula
from mdnreg._gmcm.extrapolation import ConditionalPredictor
from mdnreg._gmcm.fitting.chunked import fit_dataset
from mdnreg._gmcm.fitting.copula import require_feasible_fit
from mdnreg._gmcm.fitting.feasible_set import fit_feasible_set
from mdnreg._gmcm.model import GaussianMixtureModel
from mdnreg._gmcm.placeholders import insert_placeholders, insert_values
from mdnreg._gmcm.training_data import (
    read_training_data,
    resolve_column_configs,
    resolve_fit_options,
)
from mdnreg._gmcm.training_statistics import compute_training_statistics
from mdnreg._margins import create_margin_distribution
from mdnreg._utils import arrays
from mdnreg._utils.checks import (
    as_generator,
    check_n_threads,
)
from mdnreg._utils.errstate import default_errstate
from mdnreg._utils.fitting import fit_atomically
from mdnreg._utils.parallel import start_workers
from mdnreg._utils.summary import get_feature_names
from mdnreg._utils.types import Array, Mask, Progress


class BaseGMCM(CallbackSupportMixin, BaseEstimator):
    """`_model` describes encoded rows, which have one float64 for each cell of a table."""

    n_features_in_: int
    _allows_constant_columns: ClassVar = False
    # Without a default, routing `groups` to a splitter would be an error.
    __metadata_request__fit: ClassVar = {"groups": False}

    def __init__(
        self,
        n_components: int | str = "auto",
        *,
        marginals: Any = "auto",
        bounds: Any = "auto",
        period: Any = None,
        discrete: Any = "auto",
        categorical_features: Any = "from_dtype",
        weight_type: str = "auto",
        n_init: int | str = "auto",
        max_iter: int = 1000,
        tol: float = 1e-5,
        random_state: Any = None,
        n_threads: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_components = n_components
        self.marginals = marginals
        self.bounds = bounds
        self.period = period
        self.discrete = discrete
        self.categorical_features = categorical_features
        self.weight_type = weight_type
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.n_threads = n_threads
        self.verbose = verbose

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(
        self,
        X: ArrayLike,
        y: object = None,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Fit the joint density.

        Parameters
        ----------
        X : array_like of shape (n, d)
        y : None
            Ignored.
        sample_weight : array_like of shape (n,), optional
            Counts of the rows, or relative weights on any scale. See `weight_type`.
        groups : array_like of shape (n,), optional
            Labels of any type. Rows with the same label, such as a subject's, may be dependent.
        """
        fit_atomically(self, X=X, sample_weight=sample_weight, groups=groups)
        return self

    def _fit(
        self,
        X: ArrayLike,
        sample_weight: ArrayLike | None,
        groups: ArrayLike | None,
        progress: Progress,
    ) -> None:
        data = read_training_data(self, X, sample_weight, self._allows_constant_columns)
        dataset = rescale_weights(data.dataset, self.weight_type, "X")
        dataset = apply_design_effects(dataset, encode_groups(groups, dataset))
        names = arrays.get_column_names(X)
        configs = resolve_column_configs(self, names, data, dataset.rows_per_weight)
        options = resolve_fit_options(self)
        n_components = options["n_components"]
        # Check this before fitting the margins, which is slow for very many columns.
        require_feasible_fit(len(configs), n_components)
        if n_components and n_components > len(data.dataset):
            raise ValueError(
                f"n_components={n_components} exceeds the {len(data.dataset)} rows of X that have "
                "a positive weight. Lower n_components."
            )
        with start_workers(check_n_threads(self.n_threads)) as workers:
            fit = fit_dataset(
                dataset,
                configs,
                **options,
                rng=as_generator("random_state", self.random_state),
                workers=workers,
                progress=progress,
            )
        self._model = model = insert_placeholders(fit.model, data.is_modelled)
        self._table_schema, self._table_format = data.schema, data.table_format
        self._constants = data.constants
        self._feasible_set = fit_feasible_set(data, dataset, configs, model.margins)
        # A Dask worker evaluates each chunk on one thread.
        n_threads = 1 if is_dask(X) else self._get_n_threads()
        statistics = compute_training_statistics(fit.model, dataset, len(data.dataset), n_threads)
        fractions = insert_values(statistics.missing_fractions.tolist(), data.is_modelled, 0.0)
        self._statistics = statistics._replace(missing_fractions=np.array(fractions))
        ranges = np.array([np.nanmin(data.ranges, axis=0), np.nanmax(data.ranges, axis=0)], float)
        self._conditionals = ConditionalPredictor(model, ranges, dataset.weight_sum)
        self.effective_sample_size_ = dataset.weight_sum
        self._design_effects = dataset.design_effects
        self.copula_ = GaussianMixtureCopula._from_latent(model.latent, dataset.weight_sum)
        self.marginals_ = [create_margin_distribution(margin) for margin in model.margins]
        self.n_components_, self.n_parameters_ = model.latent.n_clusters, fit.n_parameters
        self.is_gaussian_mixture_ = isinstance(fit.model, GaussianMixtureModel)
        self.converged_, self.n_iter_ = fit.mixture_fit.converged, fit.mixture_fit.n_iter

    def _get_n_threads(self) -> int | None:
        return check_n_threads(self.n_threads)

    def _validate_features(self, X: ArrayLike) -> Array:
        """Return the encoded rows of `X`. Identifiers and unseen levels become NaN."""
        schema = getattr(self, "_table_schema", None)
        if schema is None or (schema.is_numeric and not hasattr(X, "columns")):
            return validation.as_features(self, X)[0]
        table = as_table(X)
        validation.check_columns(self, table, table)
        values = arrays.as_float_array("X", encode_table(table, schema))
        arrays.find_columns_with_missing("X", table, values)
        if findings := describe_unseen_levels(table, schema, values):
            message = f"{' '.join(findings)} They are treated as missing."
            warnings.warn(message, UserWarning, skip_file_prefixes=INTERNAL_DIRECTORIES)
            n_levels = [len(feature.levels) or np.nan for feature in schema.features]
            values[values == n_levels] = np.nan
        return values

    def _validate_uniforms(self, X: ArrayLike) -> Array:
        """Return rows of probabilities, which may be NaN."""
        # `transform` drops the names, so they are checked only if `X` is a data frame.
        check_is_fitted(self)
        has_names = hasattr(X, "columns")
        u = validation.as_features(self, X)[0] if has_names else arrays.as_float_array("X", X)
        labels = arrays.normalize_labels(arrays.get_column_names(X))
        arrays.require_column_order("X", labels, self._table_schema.column_labels)
        requirement = f"X must have rows of {self.n_features_in_} values in [0, 1]"
        if u.shape[1:] != (self.n_features_in_,) or not len(u):
            raise ValueError(f"{requirement}; got shape {u.shape}.")
        if (is_outside := (u < 0) | (u > 1)).any():
            row, column = np.argwhere(is_outside)[0]
            raise ValueError(f"{requirement}; got X[{row}, {column}]={u[row, column]}.")
        return u

    def _validate_for_density(self, X: ArrayLike) -> Array:
        """Validate `X`, and check that the model has a density on the scale of the data."""
        values = self._validate_features(X)
        if not self._model.has_density:
            raise ValueError(
                'marginals="ranks" gives no density on the data\'s scale. For that of the copula, '
                "call copula_.logpdf(transform(X))."
            )
        return values

    def _get_column_labels(self) -> list[Any]:
        return list(self._table_schema.column_labels) or get_feature_names(self)

    def _get_output_format(self) -> TableFormat | None:
        """Return the format of generated rows, or None if they are returned as they are encoded."""
        library = getattr(self, "_sklearn_output_config", {}).get("transform")
        library = library or get_config()["transform_output"]
        if library == "default":
            return None if self._table_schema.is_numeric else self._table_format
        if library == self._table_format.library:
            return self._table_format
        return TableFormat.from_column_count(self.n_features_in_, library)

    def _decode_rows(self, rows: Array, X: Any = None, is_observed: Mask | None = None) -> Any:
        """Return encoded `rows` as an array or a frame. `X` is the source of observed cells."""
        if (table_format := self._get_output_format()) is None:
            return rows
        source = None if X is None else as_table(X)
        labels = self._get_column_labels()
        return decode_table(rows, self._table_schema, table_format, labels, source, is_observed)

    @dispatch_to_chunks
    @default_errstate
    def _impute_table(self, X: ArrayLike) -> Any:
        """Return `X` with each missing number's median, or category's most probable level."""
        values, features = self._validate_features(X), self._table_schema.features
        is_missing, is_constant = np.isnan(values), ~np.isnan(self._constants)
        has_constants = is_constant.any()
        modelled = np.where(is_constant, np.nan, values) if has_constants else values
        categorical = [j for j, entry in enumerate(features) if entry.levels and not is_constant[j]]
        rows = self._model.impute_missing(modelled, self._get_n_threads(), categorical)
        self._feasible_set.project_rows(rows, is_missing)
        if has_constants:
            rows[:, is_constant] = np.where(is_missing, self._constants, values)[:, is_constant]
        return self._decode_rows(rows, X, ~is_missing)

    def _require_modelled_column(self, name: str, column: int) -> None:
        if self._table_schema.features[column].kind is Kind.IDENTIFIER:
            raise ValueError(
                f"{name} names the column {self._get_column_labels()[column]!r}, which holds "
                "identifiers and is not modelled."
            )
