"""Validation of the data passed to estimators. Lower layers assume that it has passed."""

from typing import Any

import narwhals as nw
import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils.validation import check_is_fitted, validate_data

from mdnreg._utils.arrays import (
    as_float_array,
    as_numeric_array,
    broadcast_sample_weight,
    find_columns_with_missing,
    get_column_names,
    require_finite,
    require_valid_sample_weight,
)
from mdnreg._utils.types import Array


def as_features(
    estimator: Any, X: Any, *, reset: bool = False, allow_1d: bool = False
) -> tuple[Array, list[int]]:
    """Return `X` as an (n, d) float64 array, and the indices of its columns that contain NaN.

    If `allow_1d`, shape (n,) is treated as one column. See `check_columns` for `reset`.
    """
    values = as_float_array("X", X)
    if allow_1d and values.ndim == 1:
        values = values[:, None]
    check_columns(estimator, X, values, reset=reset)
    return values, find_columns_with_missing("X", X, values)


def check_feature_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the shape of `X`, which must have two axes of positive length."""
    if len(shape) != 2:
        raise ValueError(
            f"X must have shape (n, d), not {shape}. Reshape your data with "
            "reshape(-1, 1) if it is one column, or reshape(1, -1) if it is one row."
        )
    if 0 in shape:
        raise ValueError(
            f"X has 0 {'feature' if shape[0] else 'sample'}(s) (shape={shape}) while a "
            "minimum of 1 is required."
        )
    return shape


def check_columns(estimator: Any, X: Any, values: Any, *, reset: bool = False) -> Any:
    """Check the shape of `values`, the array converted from `X`, and return it.

    If `reset`, record the column count and names on `estimator`. Otherwise require those recorded.
    """
    _, n_columns = check_feature_shape(values.shape)
    has_names = hasattr(X, "columns")
    expected_names = getattr(estimator, "feature_names_in_", None)
    # scikit-learn's checks take longer than a small prediction, so valid input skips them.
    if (
        reset
        or n_columns != getattr(estimator, "n_features_in_", None)
        or has_names != (expected_names is not None)
        or (expected_names is not None and get_column_names(X) != expected_names.tolist())
    ):
        if not reset:
            check_is_fitted(estimator)
        table = nw.to_native(X, pass_through=True) if has_names else values
        validate_data(estimator, table, reset=reset, skip_check_array=True)
    return values


def as_targets(y: Any, n_rows: int) -> Array:
    """Return `y` as a finite (n_rows, c) float64 array."""
    values = as_float_array("y", check_target_shape(y, n_rows))
    require_finite("y", y, values)
    return values


def check_target_shape(y: Any, n_rows: int) -> NDArray[Any]:
    """Return `y` with shape (n_rows, c) and its original dtype. Its values are not checked."""
    if y is None:
        raise ValueError("This call requires y to be passed, but the target y is None.")
    values = as_numeric_array("y", y)
    if values.ndim not in (1, 2) or not values.size:
        raise ValueError(f"y must be non-empty with shape (n,) or (n, c), not {values.shape}.")
    if len(values) != n_rows:
        raise ValueError(
            f"X and y have inconsistent numbers of samples: {n_rows} and {len(values)}."
        )
    return values if values.ndim == 2 else values[:, None]


def compute_weighted_sums(values: Any, weights: Any) -> tuple[Any, Any]:
    """Return the numerator and denominator of a weighted mean, for NumPy or Dask arrays.

    `weights` is None, or float64 with the shape of `values`. A value with weight 0 is ignored, even
    if it is infinite. For Dask arrays, the two sums are lazy.
    """
    if weights is None:
        weights = np.ones_like(values, dtype=np.float64)
    else:
        require_valid_sample_weight(weights)
        # The sum of weights near the largest float64 would overflow.
        weights = weights / float(weights.max())
    return (np.where(weights > 0, values, 0) * weights).sum(), weights.sum()


def compute_weighted_mean(values: Array, sample_weight: ArrayLike | None) -> float:
    """Return the mean of (n,) `values`, weighted by the user's `sample_weight`."""
    weights = None
    if sample_weight is not None:
        weights = broadcast_sample_weight(sample_weight, len(values)).astype(np.float64)
    weighted_sum, weight_sum = compute_weighted_sums(values, weights)
    return float(weighted_sum / weight_sum)
