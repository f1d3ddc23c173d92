"""The lattice on which a column was recorded, so that generated values can be rounded to it."""

from typing import NamedTuple

import numpy as np

from mdnreg._data.column_statistics import detect_resolution
from mdnreg._data.schema import is_on_lattice
from mdnreg._utils.types import Array

# A lattice is accepted if the probability that the values lie on it by chance is below exp(-this).
MIN_LOG_EVIDENCE = 10.0
# Arithmetic on recorded values moves them off their lattice by up to this many rounding errors.
ROUNDING_ERRORS = 2
# Those errors must be below this fraction of a step, or any values would seem to be on the lattice.
MAX_ERROR_PER_STEP = 0.1
# Each number of decimals is first tried on this many values, which rejects most columns at once.
PREFIX_LENGTH = 32
# Powers of ten are exact up to this exponent.
MAX_DECIMALS = 22
# `detect_resolution` is tried on at most this many steps, over which its error stays below a step.
MAX_DETECTED_STEPS = 1e6
# A candidate step comes from this many adjacent values, and is then tested on all of them.
MAX_DETECTION_VALUES = 256
# A column is rounded to a lattice that has this fraction of its rows and of its unique values.
MIN_TYPICAL_FRACTION = 0.95
DAYS_PER_MONTH = 365.2425 / 12
# Calendar arithmetic is clipped to this many days from 1970, far beyond the range of any dtype.
MAX_ABS_DAYS = 1e12


class Lattice(NamedTuple):
    """The values `(offset + k * step) / denominator`, which are exact for a decimal resolution.

    A `step` of 0 stands for all real numbers. If `is_monthly`, that formula counts calendar months,
    and the values are the dates `day_offset` days after the start of those months.
    """

    step: float = 0.0
    offset: float = 0.0
    denominator: float = 1.0
    is_monthly: bool = False
    day_offset: float = 0.0

    @property
    def resolution(self) -> float:
        return self.step / self.denominator * (DAYS_PER_MONTH if self.is_monthly else 1)

    def to_indices(self, values: Array) -> Array:
        """Return k for each value, without rounding it."""
        values = _count_months(values - self.day_offset) if self.is_monthly else values
        return (values * self.denominator - self.offset) / self.step

    def from_indices(self, indices: Array) -> Array:
        values = (self.offset + indices * self.step) / self.denominator
        return _count_days(values) + self.day_offset if self.is_monthly else values


def _count_days(months: Array) -> Array:
    """Return the first day of each whole month. Days and months are counted from 1970."""
    return np.asarray(months).astype(np.int64).astype("M8[M]").astype("M8[D]").astype(np.float64)


def _count_months(days: Array) -> Array:
    """Return the inverse of `_count_days`, interpolated within each month."""
    days = np.clip(days, -MAX_ABS_DAYS, MAX_ABS_DAYS)
    months = np.floor(days).astype(np.int64).astype("M8[D]").astype("M8[M]").astype(np.float64)
    starts = _count_days(months)
    return months + (days - starts) / (_count_days(months + 1) - starts)


def infer_monthly_lattice(days: Array) -> Lattice:
    """Return the lattice of sorted unique dates that share a day of the month, or its last day."""
    if (len(days) - 1) * np.log(DAYS_PER_MONTH) >= MIN_LOG_EVIDENCE:
        first_months = np.floor(_count_months(days[:1])) + np.arange(2)
        for day_offset in (days[0] - _count_days(first_months)).tolist():
            months = _count_months(days - day_offset)
            if (months == np.rint(months)).all():
                lattice = _coarsen_lattice(months, 1.0)
                return lattice._replace(is_monthly=True, day_offset=day_offset)
    return Lattice()


def drop_stray_values(values: Array, counts: Array) -> Array:
    """Return sorted unique `values` without the few that miss the lattice of all the others."""
    if len(values) < MIN_LOG_EVIDENCE or not (step := _detect_central_resolution(values)):
        return values
    is_typical = is_on_lattice(values, float(f"{step:.2g}"), 0.0)
    is_rounded = min(is_typical.mean(), counts @ is_typical / counts.sum()) >= MIN_TYPICAL_FRACTION
    return values[is_typical] if is_rounded else values


def get_relative_precision(values: Array) -> float:
    """Return the machine epsilon of float32 if that dtype holds all `values`, else of float64."""
    with np.errstate(over="ignore", under="ignore"):
        is_single = np.array_equal(values.astype(np.float32), values, equal_nan=True)
    is_integer = np.array_equal(np.rint(values), values, equal_nan=True)
    return float(np.finfo(np.float32 if is_single and not is_integer else np.float64).eps)


def infer_lattice(values: Array, unit: float = 1.0) -> Lattice:
    """Return the coarsest lattice of a column's sorted unique `values`.

    Decimals are counted in `values * unit`, such as the seconds of a date.
    """
    if len(values) < 2 or not np.isfinite(magnitude := float(np.abs(values).max()) * unit):
        return Lattice()
    error = ROUNDING_ERRORS * get_relative_precision(values) * magnitude
    decimal = Lattice()
    for decimals in range(MAX_DECIMALS + 1):
        factor = 10.0**decimals
        if error * factor > MAX_ERROR_PER_STEP:
            break
        if all(
            np.abs(part * (unit * factor) - np.rint(part * (unit * factor))).max() <= error * factor
            for part in (values[:PREFIX_LENGTH], values)
        ):
            if -len(values) * np.log(2 * error * factor) >= MIN_LOG_EVIDENCE:
                decimal = _coarsen_lattice(np.rint(values * (unit * factor)), unit * factor)
            break
    return decimal if decimal.step else _detect_lattice(values)


def _detect_central_resolution(values: Array) -> float:
    start = max(len(values) - MAX_DETECTION_VALUES, 0) // 2
    return detect_resolution(values[start : start + MAX_DETECTION_VALUES])


def _coarsen_lattice(integers: Array, denominator: float) -> Lattice:
    """Return the lattice of the greatest common divisor of the spacings, unless it is by chance."""
    step = max(int(np.gcd.reduce(np.diff(integers).astype(np.int64))), 1)
    if (len(integers) - 1) * np.log(step) < MIN_LOG_EVIDENCE:
        step = 1
    return Lattice(float(step), float(integers[0] % step), denominator)


def _detect_lattice(values: Array) -> Lattice:
    """Return a lattice that is not decimal, such as that of minutes in hours."""
    step, span = _detect_central_resolution(values), float(values[-1] - values[0])
    if not step or span > MAX_DETECTED_STEPS * step or len(values) < MIN_LOG_EVIDENCE:
        return Lattice()
    step = span / np.rint(span / step)
    if not is_on_lattice(values, step, values[0]).all():
        return Lattice()
    offset = 0.0 if is_on_lattice(values[0], step, 0.0) else values[0] / step
    return Lattice(1.0, float(offset), float(1 / step))
