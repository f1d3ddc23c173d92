"""The levels of a categorical column, and the matching of labels to them."""

from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from mdnreg._data.table.columns import Level


class Levels:
    """Distinct levels. A level's code is its index, and any other label's is `len(self)`."""

    def __init__(self, values: Iterable[Level] = ()) -> None:
        self.values = tuple(values)

    def __len__(self) -> int:
        return len(self.values)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the values only. The lookup tables are rebuilt on demand."""
        return Levels, (self.values,)

    def find_codes(self, labels: Iterable[Level | None]) -> list[float]:
        """Return the code of each label, or NaN for None."""
        codes = self._exact_codes
        return [codes[label] if label in codes else self._match_label(label) for label in labels]

    @cached_property
    def _exact_codes(self) -> dict[Any, float]:
        return {None: np.nan} | {level: code for code, level in enumerate(self.values)}

    @cached_property
    def _approximate_codes(self) -> dict[Hashable, int]:
        """Maps a key that several levels share to the code of an unseen label."""
        codes: dict[Hashable, int] = {}
        for code, level in enumerate(self.values):
            for key in _generate_keys(level, isinstance(level, str)):
                codes[key] = len(self) if key in codes else code
        return codes

    def _match_label(self, label: Any) -> int:
        """Return the code of the only level that differs from `label` in case, spaces or type."""
        codes = self._approximate_codes
        keys = _generate_keys(label, not isinstance(label, str))
        return next((codes[key] for key in keys if key in codes), len(self))


def _generate_keys(label: Level, level_is_text: bool) -> Iterator[Hashable]:
    """Yield the keys under which `label` matches a level.

    The numeric key includes `level_is_text`, so that 7 matches "007" but "7" does not.
    """
    if isinstance(label, float):
        # A level may have passed through float32.
        yield f"{label:.6g}"
    else:
        yield " ".join(str(label).split()).casefold()
    try:
        number = float(label)
    except OverflowError, ValueError:
        return
    if abs(number) < 2**53:
        yield level_is_text, number
