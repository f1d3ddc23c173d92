"""Smooth increasing curves that may make a column's noise normal, each tabulated at its knots."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.special import ndtri

from mdnreg._data.column_statistics import compute_quantiles
from mdnreg._margins import defaults
from mdnreg._utils.types import Array


class Curve(Protocol):
    """An increasing function, of which only the range between two given values is used."""

    @property
    def n_parameters(self) -> int: ...

    def evaluate(self, y: Array) -> tuple[Array, Array]:
        """Return the values and the derivatives at `y`."""

    def place_knots(self, low: float, high: float) -> Array:
        """Return points, in any order, at which a spline can follow the curve on this range."""


@dataclass(frozen=True)
class Identity:
    n_parameters = 0

    def evaluate(self, y: Array) -> tuple[Array, Array]:
        return y, np.ones(len(y))

    def place_knots(self, low: float, high: float) -> Array:
        return np.empty(0)


@dataclass(frozen=True)
class Power:
    """B(y - low) - B(high - y), where B is the Box-Cox function and an infinite pole is omitted.

    An exponent of 0 gives the logarithm with one pole and the logit with two. An exponent of 0.14
    with two poles is close to the probit.
    """

    exponent: float
    low: float = -np.inf
    high: float = np.inf
    n_parameters = 2

    @property
    def _poles(self) -> list[tuple[int, float]]:
        return [
            (sign, pole) for sign, pole in ((1, self.low), (-1, self.high)) if abs(pole) < np.inf
        ]

    def evaluate(self, y: Array) -> tuple[Array, Array]:
        values, slopes = np.zeros((2, len(y)))
        for sign, pole in self._poles:
            distances = np.maximum(sign * (y - pole), defaults.MIN_POLE_DISTANCE)
            powers = distances**self.exponent
            values += sign * (powers / self.exponent if self.exponent else np.log(distances))
            slopes += powers / distances
        return values, slopes

    def place_knots(self, low: float, high: float) -> Array:
        return np.concatenate(
            [
                pole + sign * _space_geometrically(*sorted([abs(low - pole), abs(high - pole)]))
                for sign, pole in self._poles
            ]
        )


@dataclass(frozen=True)
class SoftEdges:
    """The identity, except within about `width` of each pole, where it becomes a logarithm."""

    low: float
    high: float
    width: float
    n_parameters = 0

    def evaluate(self, y: Array) -> tuple[Array, Array]:
        distances = np.maximum([y - self.low, self.high - y], defaults.MIN_POLE_DISTANCE)
        factors = -np.expm1(-distances / self.width)
        return y + self.width * np.log(factors[0] / factors[1]), (1 / factors).sum(axis=0) - 1

    def place_knots(self, low: float, high: float) -> Array:
        return Power(0.0, self.low, self.high).place_knots(low, high)


@dataclass(frozen=True)
class Asinh:
    """asinh((y - center) / scale), linear near the centre and logarithmic in both tails."""

    center: float
    scale: float
    n_parameters = 2

    def evaluate(self, y: Array) -> tuple[Array, Array]:
        standard = (y - self.center) / self.scale
        return np.arcsinh(standard), 1 / (self.scale * np.hypot(1, standard))

    def place_knots(self, low: float, high: float) -> Array:
        radius = max(self.center - low, high - self.center, self.scale)
        offsets = _space_geometrically(self.scale, self.scale + radius) - self.scale
        return self.center + np.r_[-offsets, offsets]


class NormalScores:
    """Another curve, followed by a monotone cubic through the normal scores of its quantiles."""

    def __init__(self, inner: Curve, values: Array, counts: Array) -> None:
        self._inner, weight_sum = inner, counts.sum()
        extreme = -ndtri(min(defaults.NORMAL_SCORE_TAIL_ROWS / weight_sum, 0.1))
        scores = np.linspace(-extreme, extreme, defaults.NORMAL_SCORE_KNOTS)
        inner_values = inner.evaluate(values)[0]
        knots = np.interp(
            scores, ndtri((np.cumsum(counts) - counts / 2) / weight_sum), inner_values
        )
        is_distinct = np.r_[True, np.diff(knots) > 0]
        knots, scores = knots[is_distinct], scores[is_distinct]
        self._knots = np.interp(np.linspace(knots[:-1], knots[1:], 4).ravel(), inner_values, values)
        # Two more knots on each side continue the last secant, so the cubic extends as a line.
        distances = np.array([1, 2]) * np.ptp(knots)
        secants = np.diff(scores) / np.diff(knots)
        # A secant well below those on both sides of it crosses the antimode of a multimodal column.
        enclosing = np.minimum(
            np.maximum.accumulate(secants), np.maximum.accumulate(secants[::-1])[::-1]
        )
        self.is_unimodal = bool((secants >= defaults.MIN_SECANT_RATIO * enclosing).all())
        self._range = knots[0] - distances[1], knots[-1] + distances[1]
        self._cubic = PchipInterpolator(
            np.r_[knots[0] - distances[::-1], knots, knots[-1] + distances],
            np.r_[
                scores[0] - secants[0] * distances[::-1],
                scores,
                scores[-1] + secants[-1] * distances,
            ],
        )
        self.n_parameters = inner.n_parameters + len(knots) - 2

    def evaluate(self, y: Array) -> tuple[Array, Array]:
        values, inner_slopes = self._inner.evaluate(y)
        clipped = np.clip(values, *self._range)
        slopes = self._cubic(clipped, 1)
        return self._cubic(clipped) + slopes * (values - clipped), slopes * inner_slopes

    def place_knots(self, low: float, high: float) -> Array:
        return np.r_[self._inner.place_knots(low, high), self._knots]


def propose_curves(
    values: Array, counts: Array, low: float, high: float, step: float
) -> Iterator[Curve]:
    """Yield the identity and then the parametric curves for sorted values within bounds.

    The finite bounds `low` and `high` are poles. Poles are also placed beyond the extremes, at
    distances that the quantiles give, so that a shifted column fits as well. `step` is that of a
    discrete column, or 0.
    """
    yield Identity()
    quantiles = compute_quantiles(values, counts, [0.02, 0.25, 0.5, 0.75, 0.98])
    # At least a few spacings, since a new value can pass the extreme by that much.
    inner = min(defaults.MIN_POLE_SPACINGS, len(values) // 2)
    low_poles = [values[0] - step - (max(q, values[inner]) - values[0]) for q in quantiles[:2]]
    high_poles = [
        values[-1] + step + (values[-1] - min(q, values[-1 - inner])) for q in quantiles[:2:-1]
    ]
    low_poles = [low, *(pole for pole in low_poles if pole < low or low == -np.inf)]
    high_poles = [high, *(pole for pole in high_poles if pole > high or high == np.inf)]
    for exponent in defaults.POWER_EXPONENTS:
        yield from (Power(exponent, low=pole) for pole in low_poles if pole > -np.inf)
        yield from (Power(exponent, high=pole) for pole in high_poles if pole < np.inf)
    if low > -np.inf and high < np.inf:
        yield from (Power(0.0, low, high), make_folded_power(counts.sum(), low, high))
    if spread := quantiles[3] - quantiles[1]:
        yield from (Asinh(quantiles[2], spread * scale) for scale in defaults.ASINH_SCALES)


def make_folded_power(weight_sum: float, low: float, high: float) -> Power:
    """Return the mildest curve under which normal noise rarely passes the extremes of a sample.

    A folded power has a finite range, which must reach further in a larger sample.
    """
    extreme_score = -ndtri(1 / weight_sum)
    exponent = defaults.FOLDED_POWER_FACTOR / extreme_score**3
    return Power(float(np.clip(exponent, *defaults.FOLDED_POWER_RANGE)), low, high)


def _space_geometrically(start: float, stop: float) -> Array:
    start = max(start, defaults.MIN_POLE_DISTANCE)
    count = np.log(stop / start) / np.log(defaults.KNOT_RATIO)
    return np.geomspace(start, stop, int(np.clip(count + 2, 2, defaults.MAX_CURVE_KNOTS)))
