"""Detection of numbers and dates that were read as text, which must not become categories."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import compress

import numpy as np

from mdnreg._data.table.columns import Level
from mdnreg._utils.types import Indices, Mask

# Up to this many levels, a label among integers makes the column a scale such as "1", "2", "3+".
MAX_SCALE_LEVELS = 10
# This many distinct numbers or dates are a measurement, even if one label fills most of the rows.
MIN_MEASUREMENT_LEVELS = 20
# Fewer numbers with one unit are plausible labels, such as "16 GB" and "32 GB".
MIN_QUANTITY_LEVELS = 50
# Only this many characters are matched, which bounds the time of a match.
MAX_VALUE_LENGTH = 64
# Common spellings of a missing or infinite value, which count neither as labels nor as numbers.
NULL_MARKERS = frozenset(
    ("", "-", "--", ".", "?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "none")
) | {"missing", "unknown", "inf", "-inf"}

_DIGITS = r"(?:\d{1,3}(?:[,.'\s_]\d{2,3})*[,.'\s_]\d{3}(?:[.,]\d+)?|\d+(?:[.,]\d*)?|[.,]\d+)"
_SIGN, _CURRENCY = r"[-+\N{MINUS SIGN}]?", r"[$€£¥₹]"
_NUMBER = rf"{_SIGN}(?:{_CURRENCY}\s?{_SIGN})?{_DIGITS}(?:e[-+]?\d+)?(?:\s?(?:%|{_CURRENCY}))?"
_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_DAY, _YEAR = r"[0-3]?\d(?:st|nd|rd|th)?", r"(?:1[6-9]|2[01])\d\d"
_DATE = "|".join(
    [
        rf"{_YEAR}[-/.](?:[0-3]?\d|{_MONTH})[-/.][0-3]?\d",
        rf"[0-3]?\d[-/.][0-3]?\d[-/.]{_YEAR}",
        r"[0-3]?\d/[0-3]?\d/\d\d|[0-3]\d[-.][0-3]\d[-.]\d\d",
        rf"{_YEAR}[-/](?:0[1-9]|1[0-2])|(?:0?[1-9]|1[0-2])[-/]{_YEAR}",
        rf"{_DAY}[-/.\s]*{_MONTH}[-/,\s]*(?:{_YEAR}|\d\d)",
        rf"{_MONTH}[-/\s]*(?:{_DAY}[-/,\s]+)?{_YEAR}",
        rf"{_YEAR}[01]\d[0-3]\dt\d{{4,6}}z?",
    ]
)
_WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s"
_TIME = (
    r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?(?:\s?[ap]m)?(?:\s?(?:z|[a-z]{3,4}|[-+]\d\d(?::?\d\d)?))?"
)

INTEGER_PATTERN = re.compile(rf"{_SIGN}\d+")
NUMBER_PATTERN = re.compile(rf"{_NUMBER}|\({_NUMBER}\)")
QUANTITY_PATTERN = re.compile(rf"{_NUMBER}\s?(?!st$|nd$|rd$|th$)([a-z°µ²³/]{{1,5}})")
DATE_PATTERN = re.compile(
    rf"(?:{_WEEKDAY})?(?:{_DATE})(?:(?:t|,?\s+){_TIME})?|(?:-?\d+ days?,? \+?)?{_TIME}"
)

NUMBER_REMEDY = "pandas.to_numeric, or the decimal, thousands and na_values options of read_csv"
DATE_REMEDY = "pandas.to_datetime or pandas.to_timedelta, or polars' str.to_datetime"


def reject_unparsed_text(label: str, levels: Sequence[Level], row_counts: Indices) -> None:
    """Raise ValueError if the `levels` of a text column are mostly numbers or dates."""
    texts = [str(level).strip().lower()[:MAX_VALUE_LENGTH] for level in levels]
    is_marker = np.array([text in NULL_MARKERS for text in texts])
    is_number = np.array([bool(NUMBER_PATTERN.fullmatch(text)) for text in texts])
    is_number |= _find_quantities(texts)
    is_date = np.array([bool(DATE_PATTERN.fullmatch(text)) for text in texts])
    is_value = is_number | is_date
    is_label = ~is_value & ~is_marker
    is_scale = len(levels) <= MAX_SCALE_LEVELS and is_label.any()
    if is_scale and all(map(INTEGER_PATTERN.fullmatch, compress(texts, is_value))):
        return
    has_most_rows = row_counts[is_value].sum() > row_counts[is_label].sum()
    has_most_levels = is_value.sum() >= max(MIN_MEASUREMENT_LEVELS, int(is_label.sum()))
    if not (has_most_rows or has_most_levels):
        return
    content, remedy, is_example = "numbers", NUMBER_REMEDY, is_number
    if is_date.sum() > is_number.sum():
        content, remedy, is_example = "dates or times", DATE_REMEDY, is_date
    # Strings sort last, so this shows one even if the column also holds real numbers.
    examples = f"{levels[int(np.flatnonzero(is_example)[-1])]!r:.80}"
    if not is_value.all():
        examples += f" (and also {levels[int(is_value.argmin())]!r:.80})"
    raise ValueError(
        f"{label} is text, but holds mostly {content}, such as {examples}. Convert it with "
        f"{remedy}. If the values are categories, give the column a category dtype, or list it in "
        "categorical_features."
    )


def _find_quantities(texts: Sequence[str]) -> Mask:
    """Mark numbers with a unit, such as "1.5 kg", if many distinct ones share that unit."""
    units = [match and match[1] for match in map(QUANTITY_PATTERN.fullmatch, texts)]
    counts = Counter(filter(None, units))
    min_count = max(MIN_QUANTITY_LEVELS, len(texts) / 2)
    return np.array([counts[unit] >= min_count for unit in units])
