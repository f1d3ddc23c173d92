"""Dispatch on Dask arrays. Dask and this package's submodules load only when one is passed."""

from collections.abc import Callable
from functools import wraps
from pkgutil import resolve_name
from typing import Any, cast

import numpy as np

from mdnreg._data.validation import compute_weighted_mean
lazy from mdnreg._data.dask.prediction import (
    compute_dask_sum_and_count,
    compute_dask_weighted_mean,
    load_into_memory,
    map_rows,
)


def is_dask(data: Any) -> bool:
    """Return whether `data` is a Dask collection, without importing Dask."""
    return type(data) is not np.ndarray and type(data).__module__.startswith("dask")


def collect_rows(X: Any) -> Any:
    """Compute `X` if it is a Dask array, for a result that cannot be lazy. Otherwise return it."""
    return load_into_memory(X) if is_dask(X) else X


def dispatch_to_chunks[Method: Callable[..., Any]](method: Method) -> Method:
    """Decorate a row-wise `method(self, X)`, so that it returns a lazy array for a Dask `X`."""

    @wraps(method)
    def dispatch_method(self: Any, X: Any) -> Any:
        if not is_dask(X):
            return method(self, X)
        # pickle requires the class attribute itself, which scikit-learn rewraps for `transform`.
        return map_rows(resolve_name(f"{method.__module__}:{method.__qualname__}"), self, X)

    return cast(Method, dispatch_method)


def compute_mean_score(log_densities: Any, sample_weight: Any) -> float:
    """Return the weighted mean of `log_densities`, which is a NumPy or Dask array."""
    if is_dask(log_densities):
        return compute_dask_weighted_mean(log_densities, sample_weight)
    return compute_weighted_mean(log_densities, sample_weight)


def compute_sum_and_count(values: Any) -> tuple[float, float]:
    """Return the sum and the length of a NumPy or Dask vector. Raise ValueError if it is empty."""
    if is_dask(values):
        return compute_dask_sum_and_count(values)
    return float(values.sum()), len(values)
