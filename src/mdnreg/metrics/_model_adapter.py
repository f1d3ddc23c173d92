"""A common interface to every type of model that `metrics` and `plot` accept."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import check_is_fitted

from mdnreg._data.column_statistics import wrap_angles
from mdnreg._data.dask import collect_rows, is_dask
from mdnreg._data.table.readers import as_table
from mdnreg._data.table.schema import TableSchema
from mdnreg._data.table.validation import copy_for_encoded_input, encode_prediction_table
from mdnreg._data.validation import as_features, as_targets
from mdnreg._gmcm.estimator import GMCM
from mdnreg._margins.diffusion_kde import DiffusionKDE
from mdnreg._mdn.base import BaseMDN
from mdnreg._utils.arrays import require_finite
from mdnreg._utils.checks import broadcast_to_columns, check_number, get_column_index, is_auto
from mdnreg._utils.limits import require_memory
from mdnreg._utils.parallel import split_rows
from mdnreg._utils.summary import get_feature_names, get_target_names
from mdnreg._utils.types import Array
from mdnreg.distributions import Categorical, JointMixture, JointWarped, Mixture, Warped
from mdnreg.distributions._schema import ColumnSchema
from mdnreg.metrics._scipy_forecast import ScipyForecast, convert_scipy_distribution
lazy from mdnreg._data.dask.chunking import as_sized_array
lazy from mdnreg._data.dask.prediction import compute_row_parts

type Column = int | str
type Univariate = Mixture | Warped

# The maximum number of rows whose distributions are in memory at the same time.
MAX_BLOCK_ROWS = 8192
# A block has fewer rows if their kernels would exceed this size.
MAX_BLOCK_BYTES = 2**25
# Without distributions a row takes little memory, and this many are enough for several threads.
MAX_NETWORK_BLOCK_ROWS = 2**16
# The blocks of scores, their concatenation, and the weights.
BYTES_PER_SCORE = 24


def unwrap_model(model: Any) -> tuple[list[Any], Any]:
    """Return the transformers and the final estimator of nested pipelines and fitted searches."""
    if isinstance(model, FrozenEstimator):
        return unwrap_model(model.estimator)
    if hasattr(model, "best_estimator_"):
        return unwrap_model(model.best_estimator_)
    if not isinstance(model, Pipeline):
        return [], model
    transformers, estimator = unwrap_model(model[-1])
    return [model[:-1], *transformers] if len(model) > 1 else transformers, estimator


def get_input_names(model: Any) -> list[str]:
    """Return the final estimator's feature names, from a pipeline's transformers if necessary."""
    transformers, estimator = unwrap_model(model)
    if hasattr(estimator, "feature_names_in_") or not transformers:
        return get_feature_names(estimator)
    names = None
    try:
        for transformer in transformers:
            names = transformer.get_feature_names_out(names)
    except AttributeError:
        return get_feature_names(estimator)
    return list(map(str, np.asarray(names)))


def select_rows(distribution: Any, rows: Any) -> Any:
    """Return `distribution[rows]`. A distribution with one row is broadcast, so it is unchanged."""
    return distribution if len(distribution) == 1 else distribution[rows]


def get_marginals(distribution: Any) -> list[Univariate]:
    if isinstance(distribution, JointMixture | JointWarped):
        return [distribution.marginal(j) for j in range(len(distribution.period))]
    return [distribution]


def get_period(distribution: Univariate) -> float | None:
    return getattr(distribution, "period", None)


def get_schema(distribution: Univariate) -> ColumnSchema:
    """Return the schema of the transform. A plain mixture has no bounds and no point masses."""
    if isinstance(distribution, Warped):
        return distribution._transform.schema
    if isinstance(distribution, ScipyForecast):
        return distribution.schema
    return ColumnSchema(get_period(distribution))


def _get_periods(distribution: Any) -> Sequence[float | None]:
    is_joint = isinstance(distribution, JointMixture | JointWarped)
    return distribution.period if is_joint else [get_period(distribution)]


class ModelAdapter:
    """The predictive distributions and the metadata of a model's selected targets.

    Attributes
    ----------
    model
        The estimator without any enclosing pipeline or search, or a distribution.
    target_indices : list of int
        The indices of the selected targets. For a GMCM, they index the columns of X.
    """

    def __init__(self, model: Any, target: Column | None = None) -> None:
        self._transformers, estimator = unwrap_model(model)
        self.model = convert_scipy_distribution(estimator)
        self._output_names = _get_output_names(self.model)
        self.target_indices = list(range(len(self._output_names)))
        if target is not None:
            self.target_indices = [get_column_index("target", target, self._output_names)]
        elif isinstance(self.model, GMCM):
            raise ValueError("A GMCM needs target=, the column to predict from the others.")

    @property
    def target_names(self) -> list[str]:
        return [self._output_names[j] for j in self.target_indices]

    @property
    def is_conditional(self) -> bool:
        """Whether the distributions depend on X. If not, X contains the observed values."""
        return isinstance(self.model, BaseMDN | GMCM)

    @property
    def point_masses(self) -> list[Array]:
        """The locations of each selected target's point masses, if the model lists them."""
        locations = getattr(self.model, "point_masses_", None)
        return [locations[j] if locations else np.empty(0) for j in self.target_indices]

    def get_resolutions(self, resolution: Any) -> Array:
        """Resolve the `resolution` parameter for each selected target. 0 means not rounded."""
        n_outputs = len(self._output_names)
        fitted = self._get_fitted_resolutions()
        requested = broadcast_to_columns("resolution", resolution, n_outputs, self._output_names)
        resolutions = [
            fitted_value if is_auto(value) else check_number("resolution", value or 0, 0)
            for fitted_value, value in zip(fitted, requested, strict=True)
        ]
        return np.array(resolutions, dtype=float)[self.target_indices]

    def require_one_target(self) -> None:
        if len(self.target_indices) > 1:
            raise ValueError(
                f"The model has several targets. Pass target=, one of {self.target_names}."
            )

    def get_table_schema(self, X: Any) -> TableSchema | None:
        """Return the schema that `encode_features` applies to X, if it applies any."""
        is_direct = isinstance(self.model, BaseMDN) and not self._transformers and not is_dask(X)
        return self.model._table_schema if is_direct else None

    def encode_features(self, X: Any) -> tuple[Self, Any]:
        """Return an adapter and its X, so that repeated predictions encode and warn only once."""
        if self.get_table_schema(X) is None:
            return self, X
        adapter = copy.copy(self)
        adapter.model = copy_for_encoded_input(self.model)
        return adapter, encode_prediction_table(self.model, X)

    def predict_distribution(self, X: Any, rows: Any = None) -> Any:
        """Return the distribution of the selected targets at `rows` of X, by default all rows."""
        if not self.is_conditional:
            distribution = getattr(self.model, "distribution_", self.model)
            distribution = distribution if rows is None else select_rows(distribution, rows)
        else:
            if rows is not None:
                X = as_table(X)[rows] if self.get_table_schema(X) else _safe_indexing(X, rows)
            features = self._transform_features(X)
            if isinstance(self.model, GMCM):
                distribution = self.model.conditional(features, self.target_indices[0])
                if isinstance(distribution, Categorical):
                    raise TypeError(
                        f"target {self.target_names[0]!r} is categorical, and this call needs a "
                        "numeric column. Use the pmf of GMCM.conditional."
                    )
                return distribution
            distribution = self.model.predict_distribution(features)
        if len(self.target_indices) < len(self._output_names):
            return distribution.marginal(self.target_indices[0])
        return distribution

    def get_observations(self, X: Any, y: Any) -> Array:
        """Validate and return the (n, c) observed values of the selected targets."""
        if isinstance(self.model, BaseMDN):
            values = as_targets(y, count_rows(X))
            if values.shape[1] > 1:
                self.model._check_target_names(y)
        elif isinstance(self.model, GMCM):
            values = self.get_gmcm_target_column(X)
            require_finite(f"X column {self.target_names[0]!r}", values[:, 0], values)
        elif isinstance(self.model, DiffusionKDE):
            values = as_features(self.model, self._transform_features(X), allow_1d=True)[0]
            require_finite("X", X, values)
        elif y is not None:
            raise TypeError(
                "A distribution takes no X: pass the observed values as the second argument."
            )
        else:
            if isinstance(self.model, JointMixture | JointWarped):
                self.model._check_target_order("y", X)
            values = as_targets(X, count_rows(X, "y") if len(self.model) == 1 else len(self.model))
        if values.shape[1] == len(self._output_names):
            return values[:, self.target_indices]
        if values.shape[1] != len(self.target_indices):
            raise ValueError(
                f"y has {values.shape[1]} column(s), but the model has {len(self._output_names)}."
            )
        return values

    def get_gmcm_target_column(self, X: Any) -> Array:
        """Return the (n, 1) column of X that a GMCM predicts. It may have missing values."""
        values = self.model._validate_features(collect_rows(self._transform_features(X)))
        return values[:, self.target_indices]

    def count_observations(self, X: Any) -> int:
        """Return the length of X. Raise ValueError if a score for each row exceeds the memory."""
        n_rows = count_rows(X, "X" if isinstance(self.model, BaseEstimator) else "y")
        require_memory(
            BYTES_PER_SCORE * n_rows * len(self.target_indices),
            f"Scoring {n_rows:,} rows",
            "Pass fewer rows at a time.",
        )
        return n_rows

    def iterate_blocks(self, X: Any, y: Any) -> Iterator[tuple[Any, Array]]:
        """Yield distributions and observed values, for at most MAX_BLOCK_ROWS rows at a time."""
        max_rows = MAX_BLOCK_ROWS
        if isinstance(self.model, BaseMDN):
            max_rows = self.model._predictor.get_block_size(MAX_BLOCK_BYTES, max_rows)
        for adapter, features, observed in self._iterate_chunks(X, y):
            for rows in split_rows(len(observed), max_rows):
                distribution = adapter.predict_distribution(features, rows)
                yield distribution, wrap_angles(observed[rows], _get_periods(distribution))

    def iterate_network_blocks(self, X: Any, y: Any) -> Iterator[tuple[Array, Array]]:
        """Yield blocks of a network's encoded features and its observed targets."""
        for adapter, features, observed in self._iterate_chunks(X, y):
            encoded = encode_prediction_table(adapter.model, self._transform_features(features))
            for rows in split_rows(len(observed), MAX_NETWORK_BLOCK_ROWS):
                yield encoded[rows], wrap_angles(observed[rows], self.model._predictor.periods)

    def _iterate_chunks(self, X: Any, y: Any) -> Iterator[tuple[Self, Any, Array]]:
        """Yield an adapter, its X and the observed values. A Dask X is computed part by part."""
        parts: Iterable[tuple[Any, Any]] = [(X, y)]
        # A distribution with one row for each observation is larger than they are.
        if is_dask(X) and (isinstance(self.model, BaseEstimator) or len(self.model) == 1):
            X = _resolve_length(X)
            self.count_observations(X)
            if isinstance(self.model, BaseMDN):
                parts = compute_row_parts(X, y)
            else:
                parts = ((features, y) for features, _ in compute_row_parts(X, None))
        for features, targets in parts:
            observed = self.get_observations(_resolve_length(features), targets)
            yield *self.encode_features(features), observed

    def _get_fitted_resolutions(self) -> Array:
        """Return the resolution of every column that the model can predict."""
        if isinstance(self.model, BaseMDN):
            return np.atleast_1d(self.model.resolution_)
        marginals: Sequence[Univariate]
        if isinstance(self.model, GMCM):
            marginals = self.model.marginals_
        else:
            marginals = get_marginals(getattr(self.model, "distribution_", self.model))
        return np.array([get_schema(marginal).resolution for marginal in marginals])

    def _transform_features(self, X: Any) -> Any:
        for transformer in self._transformers:
            X = transformer.transform(X)
        return X


def concatenate_blocks(blocks: Iterable[list[Array]]) -> Array:
    """Concatenate blocks that have one vector per target, to shape (n, c), or (n,) if c is 1."""
    return squeeze_target_axis(np.concatenate([np.column_stack(block) for block in blocks]))


def squeeze_target_axis(values: Array) -> Array:
    """Remove the last axis of `values` if it has length 1."""
    return values[..., 0] if values.shape[-1] == 1 else values


def _resolve_length(X: Any) -> Any:
    """Compute the chunk sizes of a Dask array if they are unknown, as they are after a filter."""
    return as_sized_array("X", X) if is_dask(X) else X


def count_rows(X: Any, name: str = "X") -> int:
    X = _resolve_length(X)
    shape = X.shape if hasattr(X, "shape") else np.shape(np.asarray(X, dtype=object))
    if not shape:
        raise TypeError(f"{name} must be an array with a row for each observation, not {X!r}.")
    if not shape[0]:
        raise ValueError(f"{name} is empty: its shape is {shape}.")
    return shape[0]


def _get_output_names(model: Any) -> list[str]:
    """Return the names of all the columns that `model` can predict, and validate its type."""
    if isinstance(model, JointMixture | JointWarped):
        return [f"y{j}" for j in range(len(model.period))]
    if isinstance(model, Mixture | Warped | ScipyForecast):
        return ["y"]
    if not isinstance(model, BaseMDN | GMCM | DiffusionKDE):
        raise TypeError(
            "model must be an estimator or a distribution of mdnreg, a Pipeline or fitted search "
            "that ends in such an estimator, or a SciPy distribution with given parameters, not "
            f"{type(model).__name__}."
        )
    check_is_fitted(model)
    return get_target_names(model) if isinstance(model, BaseMDN) else get_feature_names(model)
