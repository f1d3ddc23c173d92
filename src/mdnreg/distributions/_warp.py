"""Increasing transforms of the real line, which map one distribution to another."""

from typing import Protocol

import numpy as np

from mdnreg._utils.types import Array

LOG_SQRT_TWO_PI = 0.9189385332046728


class Warp(Protocol):
    """A smooth, strictly increasing map from a support, on the data's scale, onto the real line.

    A margin is the warp to normal scores, z = ndtri(F(x)). Normal scores keep both tails accurate
    where F(x) would round to 0 or 1. Methods take float64 arrays of any shape and propagate NaN.
    """

    def forward(self, x: Array) -> tuple[Array, Array]:
        """Return z and log(dz / dx). Outside the support, z is infinite and the log is -inf."""

    def inverse(self, z: Array) -> Array:
        """Return x. An infinite z gives the corresponding endpoint of the support."""

    @property
    def knots(self) -> Array:
        """Increasing values of x, between which log(dz / dx) is nearly quadratic."""


def compute_margin_logpdf(z: Array, log_derivative: Array) -> Array:
    """Return the log density of a margin, given the results of its `forward` method."""
    with np.errstate(over="ignore"):
        return log_derivative - 0.5 * z * z - LOG_SQRT_TWO_PI


def check_log_derivatives(log_derivatives: Array) -> Array:
    """Return the log derivatives of a warp, or raise ValueError if NaN says that it has none."""
    if np.isnan(log_derivatives).any():
        raise ValueError('marginals="ranks" gives quantiles, but no density on the data\'s scale.')
    return log_derivatives
