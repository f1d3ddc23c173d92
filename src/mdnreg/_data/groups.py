"""Validation of the `groups` argument of `fit`."""

from typing import Any

import numpy as np

from mdnreg._data.chunked_dataset import ChunkedDataset
from mdnreg._data.table.columns import is_null
from mdnreg._utils.arrays import compute_if_dask
from mdnreg._utils.types import Indices


def encode_groups(groups: Any, dataset: ChunkedDataset) -> Indices | None:
    """Return a code from 0 for each active row of `dataset`, or None if `groups` is None.

    Codes are in the order of first appearance, so they do not depend on the type of the labels.
    """
    if groups is None:
        return None
    labels, row_count = _as_labels(groups), dataset.n_stored_rows
    if labels.shape not in ((row_count,), (row_count, 1)):
        raise ValueError(f"groups has shape {labels.shape}, but there are {row_count} rows.")
    labels = labels.ravel()
    if labels.dtype == object:
        is_missing = np.fromiter(map(is_null, labels), bool, row_count)
    else:
        is_missing = labels != labels
    if is_missing.any():
        raise ValueError(f"groups must not contain nulls; groups[{is_missing.argmax()}] is null.")
    codes = factorize_labels(labels[dataset.get_active_mask()])
    if not codes.any():
        raise ValueError(
            "groups must have at least 2 labels among the distinct rows of positive weight; got 1."
        )
    return codes


def _as_labels(groups: Any) -> np.ndarray:
    groups = compute_if_dask(groups)
    if isinstance(groups, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(groups), np.array(None), groups.data)
    if isinstance(groups, list | tuple) and not any(isinstance(label, list) for label in groups):
        # NumPy would convert a NaN among strings to "nan", and tuples to a second axis.
        return np.fromiter(groups, object, len(groups))
    try:
        return np.asarray(groups)
    except ValueError as error:
        raise ValueError(f"groups must have one label for each row: {error}") from None


def factorize_labels(labels: np.ndarray) -> Indices:
    """Return a code from 0 for each of `labels`, in the order of their first appearance."""
    if labels.dtype != object:
        _, first_rows, inverse = np.unique(labels, return_index=True, return_inverse=True)
        return first_rows.argsort().argsort()[inverse]
    codes: dict[Any, int] = {}
    try:
        return np.array([codes.setdefault(label, len(codes)) for label in labels], np.intp)
    except TypeError as error:
        raise TypeError(f"groups must contain hashable labels: {error}") from None
