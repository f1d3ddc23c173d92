"""Validated access to the fields of a model file. The core does not validate them again."""

import math
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from mdnreg._utils.types import Array, Indices, Mask

type Fields = dict[str, Any]
# None stands for any positive length.
type Shape = tuple[int | None, ...]
# The inclusive minimum and maximum.
type Bounds = tuple[float, float]

FINITE = -sys.float_info.max, sys.float_info.max
POSITIVE = math.ulp(0.0), sys.float_info.max
PROBABILITY = 0.0, 1.0
# Bounds on standardized values. No fit reaches them, and a product of several does not overflow.
STANDARDIZED = -1e30, 1e30
STANDARDIZED_NON_NEGATIVE = 0.0, 1e30
STANDARDIZED_POSITIVE = 1e-30, 1e30
# The largest difference from 1 that rounding may cause in a sum of probabilities.
PROBABILITY_SUM_TOLERANCE = 1e-9


class Record:
    """A JSON object whose fields are each read once. Errors give the field's path in the file.

    `prefix` is the path of the object itself, with a trailing dot.
    """

    def __init__(self, fields: Fields, prefix: str = "") -> None:
        self._unread_fields, self._prefix = fields, prefix
        self._children: list[Record] = []

    def __contains__(self, name: str) -> bool:
        return name in self._unread_fields

    def require_field(self, is_valid: Any, name: str, requirement: str) -> None:
        if not is_valid:
            self.reject_field(name, requirement)

    def reject_field(self, name: str, requirement: str) -> NoReturn:
        """Raise ValueError("{path of name} must {requirement}.")."""
        raise ValueError(f"{self._prefix}{name} must {requirement}.")

    @contextmanager
    def attribute_errors_to(self, name: str) -> Iterator[None]:
        """Reject the field `name` if the block, which uses its value, raises an error."""
        try:
            yield
        # NumPy and SciPy raise all of these types for an invalid state or argument.
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            if str(error).startswith(f"{self._prefix}{name} must"):
                raise
            self.reject_field(name, f"be a valid value ({error!s:.200})")

    def require_all_read(self) -> None:
        """Raise ValueError if this record or a nested one has an unread field."""
        for name in self._unread_fields:
            raise ValueError(f"{self._prefix}{name:.60} is not a field that this version supports.")
        for child in self._children:
            child.require_all_read()

    def read_field(self, name: str, *types: type) -> Any:
        """Remove and return a field. If `types` are given, its exact type must be among them."""
        self.require_field(name in self, name, "be present")
        value = self._unread_fields.pop(name)
        if types and type(value) not in types:
            self.reject_field(name, format_type_requirement(types, value))
        return value

    def read_choice(self, name: str, choices: Collection[str]) -> str:
        value = self.read_field(name, str)
        requirement = f"be one of {', '.join(choices)}, not {value!r:.60}"
        self.require_field(value in choices, name, requirement)
        return value

    def read_integer(self, name: str, low: int, high: int) -> int:
        value = self.read_field(name, int)
        requirement = f"lie between {low} and {high}; got {value!s:.60}"
        self.require_field(low <= value <= high, name, requirement)
        return value

    def read_number(self, name: str, bounds: Bounds = FINITE) -> float:
        value = self.read_field(name, float, int)
        if not bounds[0] <= value <= bounds[1]:
            self.reject_field(name, format_bounds_requirement(bounds, value))
        return float(value)

    def read_optional_number(self, name: str, bounds: Bounds = FINITE) -> float | None:
        if name in self and self._unread_fields[name] is None:
            return self.read_field(name)
        return self.read_number(name, bounds)

    def read_floats(
        self, name: str, shape: Shape, bounds: Bounds = FINITE, *, allow_empty: bool = False
    ) -> Array:
        """Read a float64 array. If `allow_empty`, a None in `shape` also matches a length of 0."""
        return self._read_array(name, np.float64, shape, bounds, allow_empty=allow_empty)

    def read_indices(self, name: str, length: int | None, n_items: int) -> Indices:
        """Read indices in `range(n_items)`. If `length` is None, the array may be empty."""
        indices = self._read_array(name, np.int64, (length,), (0, n_items - 1), allow_empty=True)
        return indices.astype(np.intp)

    def read_mask(self, name: str, length: int) -> Mask:
        return self._read_array(name, np.bool_, (length,), (0, 1), allow_empty=False)

    def read_sorted_floats(self, name: str, length: int | None, bounds: Bounds = FINITE) -> Array:
        """Read a non-decreasing vector of at least two numbers."""
        values = self.read_floats(name, (length,), bounds)
        is_sorted = len(values) > 1 and (values[1:] >= values[:-1]).all()
        self.require_field(is_sorted, name, "have two or more values, in ascending order")
        return values

    def read_probabilities(self, name: str, length: int | None) -> Array:
        """Read a vector of probabilities that sum to 1."""
        values = self.read_floats(name, (length,), PROBABILITY)
        is_normalized = abs(values.sum() - 1) < PROBABILITY_SUM_TOLERANCE
        self.require_field(is_normalized, name, f"sum to 1; got {values.sum()}")
        return values

    def read_record(self, name: str) -> Record:
        return self._add_child(self.read_field(name, dict), name)

    def read_optional_record(self, name: str) -> Record | None:
        fields = self.read_field(name, dict, type(None))
        return None if fields is None else self._add_child(fields, name)

    def read_records(self, name: str, max_length: int = sys.maxsize) -> list[Record]:
        """Read a non-empty list of JSON objects."""
        items = self.read_field(name, list)
        is_valid = items and all(type(item) is dict for item in items)
        self.require_field(is_valid, name, "list one or more objects")
        requirement = f"have at most {max_length} entries; got {len(items)}"
        self.require_field(len(items) <= max_length, name, requirement)
        return [self._add_child(item, f"{name}[{index}]") for index, item in enumerate(items)]

    def _add_child(self, fields: Fields, name: str) -> Record:
        self._children.append(Record(fields, f"{self._prefix}{name}."))
        return self._children[-1]

    def _read_array(
        self, name: str, dtype: type, shape: Shape, bounds: Bounds, *, allow_empty: bool
    ) -> NDArray[Any]:
        array = self.read_field(name, np.ndarray)
        if array.dtype != dtype:
            self.reject_field(name, f"have dtype {dtype.__name__}, not {array.dtype}")
        has_shape = array.ndim == len(shape) and all(
            (actual or allow_empty) if expected is None else actual == expected
            for actual, expected in zip(array.shape, shape, strict=True)
        )
        if not has_shape:
            self.reject_field(name, f"have shape {shape}, not {array.shape}".replace("None", "n"))
        is_in_bounds = (array >= bounds[0]) & (array <= bounds[1])
        if not is_in_bounds.all():
            first_invalid = array.flat[is_in_bounds.argmin()]
            self.reject_field(name, format_bounds_requirement(bounds, first_invalid))
        return array


def format_type_requirement(types: tuple[type, ...], value: Any) -> str:
    return f"be of type {' or '.join(cls.__name__ for cls in types)}, not {type(value).__name__}"


def format_bounds_requirement(bounds: Bounds, value: Any) -> str:
    named_bounds = {FINITE: "be finite", POSITIVE: "be positive and finite"}
    requirement = named_bounds.get(bounds, "lie between {:g} and {:g}".format(*bounds))
    return f"{requirement}; got {value!s:.60}"
