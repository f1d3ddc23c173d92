"""Validation of the parameters and arguments of distributions."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mdnreg._utils.arrays import as_float_array
from mdnreg._utils.checks import check_number
from mdnreg._utils.types import Array

# The second derivative of a density is proportional to scale**-3, which must not overflow.
MIN_SCALE, MAX_SCALE = 1e-100, 1e100
# This tolerance accepts parameters that were computed in single precision.
INPUT_TOLERANCE = 1e-5


def check_elements(name: str, array: Array, is_valid: NDArray[np.bool_], requirement: str) -> None:
    """Raise ValueError, naming the first element of `array` for which `is_valid` is False."""
    # count_nonzero is several times faster than all() on small arrays.
    if np.count_nonzero(is_valid) != is_valid.size:
        index = np.unravel_index(np.argmin(is_valid), is_valid.shape)
        subscript = f"[{', '.join(map(str, index))}]" if index else ""
        value = np.broadcast_to(array, is_valid.shape)[index]
        formatted_value = "NaN" if np.isnan(value) else value
        raise ValueError(f"{name} must {requirement}, but {name}{subscript} is {formatted_value}.")


def check_non_empty(name: str, array: Array, n_rows: int) -> None:
    """Raise ValueError if `array` is empty, unless `n_rows` is 0."""
    if n_rows and not array.size:
        raise ValueError(f"{name} is empty: its shape is {array.shape}.")


def as_finite_array(name: str, values: ArrayLike) -> Array:
    array = as_float_array(name, values)
    check_elements(name, array, np.isfinite(array), "be finite")
    return array


def as_probabilities(name: str, values: ArrayLike, *, strict: bool = False) -> Array:
    """Convert `values` to an array in [0, 1], or in (0, 1) if `strict`."""
    array = as_float_array(name, values)
    if strict:
        check_elements(name, array, (array > 0) & (array < 1), "lie strictly between 0 and 1")
    else:
        check_elements(name, array, (array >= 0) & (array <= 1), "lie in [0, 1]")
    return array


def is_batch(values: NDArray[Any]) -> bool:
    """Return whether `values` has leading axes like a sample's. An (n, 1) column has none."""
    return values.ndim > 1 and values.shape[1:] != (1,)


def align_with_result(values: NDArray[Any]) -> NDArray[Any]:
    """Return the argument `values` of a univariate method, shaped to broadcast with its result."""
    return values if is_batch(values) else values.ravel()


def check_merge_thresholds(min_mass: Any, min_dip: Any) -> dict[str, float]:
    """Validate the thresholds for merging modes, and return them as keyword arguments."""
    return {
        "min_mass": check_number("min_mass", min_mass, 0, high=1),
        "min_dip": check_number("min_dip", min_dip, 0, high=1),
    }


def check_period(period: Any) -> float | None:
    """Validate `period`, which is None or a length with the same limits as a scale."""
    if period is None:
        return None
    return check_number("period", period, MIN_SCALE, high=MAX_SCALE)


def check_target_index(name: str, index: Any, n_targets: int) -> int:
    """Validate the index of a target, which may be negative, and return it as non-negative."""
    index = check_number(name, index, -np.inf, integer=True)
    if not -n_targets <= index < n_targets:
        raise ValueError(
            f"{name} must be the index of one of the {n_targets} targets, "
            f"but {index} is out of range."
        )
    return index % n_targets


def check_target_indices(name: str, indices: Iterable[Any], n_targets: int) -> list[int]:
    """Validate the indices of one or more distinct targets, and return them as non-negative."""
    entries = [indices] if isinstance(indices, str) else list(indices)
    result = [check_target_index(name, index, n_targets) for index in entries]
    if not result:
        raise ValueError(f"{name} must select at least one target, but is empty.")
    if len(set(result)) < len(result):
        repeated_index = max(result, key=result.count)
        raise ValueError(f"{name} must select distinct targets, but repeats {repeated_index}.")
    return result


def compute_broadcast_shape(layout: str, arrays: dict[str, tuple[Array, int]]) -> tuple[int, ...]:
    """Return the broadcast shape of `arrays`, which maps each name to (array, max_ndim).

    An array with a smaller `max_ndim` than the others lacks the trailing dimensions. `layout` names
    the dimensions in the error message.
    """
    ndim = max(max_ndim for _, max_ndim in arrays.values())
    shapes = []
    for name, (array, max_ndim) in arrays.items():
        if array.ndim > max_ndim:
            raise ValueError(
                f"{name} has shape {array.shape}, but must have at most {max_ndim} dimensions."
            )
        if not array.size:
            raise ValueError(f"{name} is empty: its shape is {array.shape}.")
        shapes.append((1,) * (max_ndim - array.ndim) + array.shape + (1,) * (ndim - max_ndim))
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        description = ", ".join(f"{name} {array.shape}" for name, (array, _) in arrays.items())
        raise ValueError(f"The shapes do not broadcast to {layout}: {description}.") from None


def check_weights(weights: Array, n_kernels: int) -> Array:
    """Return `weights` with rows that sum to 1. They are copied only if they need rescaling."""
    check_elements("weights", weights, weights >= 0, "be non-negative")
    check_elements("weights", weights, weights <= 1 + INPUT_TOLERANCE, "sum to 1")
    sums = collapse_shared_rows(weights, (n_kernels,)).sum(axis=1, keepdims=True)
    errors = np.abs(sums - 1)
    if errors.max() > INPUT_TOLERANCE:
        row = errors.argmax()
        raise ValueError(f"weights must sum to 1, but row {row} sums to {sums[row, 0]}.")
    # The rounding error of a sum grows with the square root of the number of terms.
    return weights / sums if errors.max() > 1e-15 * math.sqrt(n_kernels + 4) else weights


def check_scales(scales: Array, periods: float | Array) -> None:
    """Validate `scales`. `periods` is 0 for a target on the line."""
    is_circular = periods > 0
    check_elements("scales", scales, scales > 0, "be positive")
    check_elements(
        "scales", scales, np.isfinite(scales) | is_circular, "be finite unless there is a period"
    )
    is_in_range = (scales >= MIN_SCALE) & ((scales <= MAX_SCALE) | is_circular)
    check_elements("scales", scales, is_in_range, f"lie between {MIN_SCALE} and {MAX_SCALE}")
    if np.any(is_circular):
        # The concentration must not overflow either.
        is_wide_enough = scales >= MIN_SCALE * periods
        check_elements("scales", scales, is_wide_enough, f"be at least {MIN_SCALE} of the period")


def check_model_variances(variances: Array, scales: Array) -> None:
    check_elements("model_variances", variances, variances >= 0, "be non-negative")
    is_bounded = np.sqrt(variances) <= scales * (1 + INPUT_TOLERANCE)
    check_elements("model_variances", variances, is_bounded, "not exceed scales**2")


def check_correlation_factors(factors: Array, is_circular: NDArray[np.bool_]) -> None:
    name, identity = "correlation_factors", np.eye(len(is_circular))
    check_elements(
        name, factors, (factors == 0) | (np.triu(1 - identity) == 0), "be lower triangular"
    )
    check_elements(name, factors, (factors > 0) | (identity == 0), "have a positive diagonal")
    is_linear = np.outer(~is_circular, ~is_circular)
    check_elements(
        name, factors, (factors == identity) | is_linear, "be the identity for circular targets"
    )
    squared_norms = np.einsum("...ij,...ij->...i", factors, factors)
    has_unit_norm = np.abs(squared_norms[..., None] - 1) <= INPUT_TOLERANCE
    check_elements(name, factors, has_unit_norm | (identity == 0), "have rows of length 1")


def collapse_shared_rows(array: Array, row_shape: tuple[int, ...]) -> Array:
    """Return a view of shape (n, *row_shape), or (1, *row_shape) if the row stride is 0."""
    if array.shape[1:] != row_shape:
        array = array.reshape((1,) * (len(row_shape) + 1 - array.ndim) + array.shape)
        if array.shape[1:] != row_shape:
            array = np.broadcast_to(array, (len(array), *row_shape))
    return array if array.strides[0] else array[:1]
