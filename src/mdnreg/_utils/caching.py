"""Support for fitted dataclasses that cache values derived from their fields."""

from dataclasses import fields
from typing import Any


class PickleFieldsMixin:
    """Pickle and copy only the dataclass fields.

    Cached properties are omitted. They may hold objects from one build of the core, and a
    prediction would otherwise change the pickle and the `joblib.hash` of its estimator.
    """

    def __getstate__(self: Any) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}
