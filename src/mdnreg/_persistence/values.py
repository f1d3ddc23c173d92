"""Type-preserving serialization of parameters and diagnostic attributes."""

import math
import re
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np
from narwhals.dependencies import is_pandas_index

from mdnreg._persistence import generators
from mdnreg._persistence.archive import DTYPE_PATTERN
from mdnreg._persistence.record import Record, format_type_requirement
from mdnreg._persistence.scipy_families import create_family, find_family, get_family_name
from mdnreg._utils.scipy_distributions import is_scipy_distribution, is_scipy_family

# A range takes constant space in the file, so only a limit bounds the cost of iterating over it.
MAX_RANGE_LENGTH = 100


def write_value(value: Any, name: str) -> Any:
    """Encode `value` as JSON values and arrays. `name` identifies it in error messages."""
    try:
        return _encode_value(value)
    except (TypeError, RecursionError) as error:
        raise TypeError(f"{name} cannot be saved: {error}") from None


def read_value(record: Record, name: str, *types: type) -> Any:
    """Decode a field. If `types` are given, it must be an instance of one of them."""
    node = record.read_field(name)
    with record.attribute_errors_to(name):
        value = _decode_value(node)
    if types:
        if not isinstance(value, types):
            record.reject_field(name, format_type_requirement(types, value))
        record.require_field(type(value) is not int or abs(value) < 2**63, name, "fit in 64 bits")
    return value


def _encode_value(value: Any) -> Any:
    """Return a JSON value unchanged, and any other value as `{type tag: payload}`."""
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else {"float": str(value)}
    if isinstance(value, list) or is_pandas_index(value):
        return [_encode_value(item) for item in value]
    tag, payload = _get_tag_and_payload(value)
    return {tag: payload if isinstance(payload, np.ndarray) else _encode_value(payload)}


def _get_tag_and_payload(value: Any) -> tuple[str, Any]:
    if isinstance(value, tuple):
        return "tuple", list(value)
    if isinstance(value, Mapping):
        return "dict", [list(pair) for pair in value.items()]
    if isinstance(value, range):
        return "range", [value.start, value.stop, value.step]
    if type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic):
        if re.fullmatch(DTYPE_PATTERN, np.asarray(value).dtype.newbyteorder("<").str):
            return "scalar" if isinstance(value, np.generic) else "array", np.asarray(value)
        if value.dtype == object and value.ndim == 1:
            return "objects", list(value)
    if tag_and_payload := generators.get_tag_and_payload(value):
        return tag_and_payload
    if is_scipy_family(value):
        return "scipy_family", get_family_name(value)
    if is_scipy_distribution(value):
        name = get_family_name(getattr(value, "dist", value))
        return "scipy_frozen", [name, list(value.args), value.kwds]
    raise TypeError(f"cannot serialize a value of type {type(value).__name__}.")


def _decode_value(node: Any) -> Any:
    if isinstance(node, list):
        return [_decode_value(item) for item in node]
    if not isinstance(node, dict):
        return node
    [(tag, payload)] = node.items()
    if tag not in DECODERS:
        raise ValueError(f"{tag!r} is not a type that this version supports")
    payload_type, decode = DECODERS[tag]
    if type(payload) is not payload_type:
        requirement = format_type_requirement((payload_type,), payload)
        raise TypeError(f"the payload of {tag!r} must {requirement}")
    return decode(_decode_value(payload))


def _decode_frozen_distribution(payload: list[Any]) -> Any:
    name, args, kwargs = payload
    if type(args) is not list or type(kwargs) is not dict:
        raise TypeError("the arguments of 'scipy_frozen' must be a list and a dict")
    for value in *args, *kwargs.values():
        if not isinstance(value[()] if isinstance(value, np.ndarray) else value, Real):
            raise TypeError(
                f"the parameters of 'scipy_frozen' must be numbers, not {type(value).__name__}"
            )
    with np.errstate(all="ignore"):
        return create_family(name)(*args, **kwargs)


def _decode_range(payload: list[Any]) -> range:
    if len(value := range(*payload)) > MAX_RANGE_LENGTH:
        raise ValueError(
            f"a range must have at most {MAX_RANGE_LENGTH} items, not {len(value)}; use a list"
        )
    return value


def _decode_dict(pairs: list[Any]) -> dict[Any, Any]:
    if any(type(pair) is not list for pair in pairs):
        raise TypeError("the payload of 'dict' must be a list of [key, value] pairs")
    return dict(pairs)


# For each type tag: the type of its payload, and the function that decodes the payload.
DECODERS: dict[str, tuple[type, Callable[[Any], Any]]] = {
    "float": (str, float),
    "tuple": (list, tuple),
    "dict": (list, _decode_dict),
    "range": (list, _decode_range),
    "array": (np.ndarray, np.asarray),
    "scalar": (np.ndarray, lambda array: array.reshape(())[()]),
    "objects": (list, lambda items: np.fromiter(items, object, len(items))),
    "scipy_family": (str, find_family),
    "scipy_frozen": (list, _decode_frozen_distribution),
    **{tag: (list, decode) for tag, decode in generators.DECODERS.items()},
}
