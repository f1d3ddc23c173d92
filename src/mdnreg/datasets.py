"""Generators of simulated data sets with multimodal conditional distributions."""

import numpy as np
from numpy.polynomial.polynomial import polyval
from numpy.typing import ArrayLike
from scipy.special import expit

from mdnreg._utils.checks import as_generator, check_number
from mdnreg._utils.errstate import default_errstate
from mdnreg._utils.limits import require_memory
from mdnreg._utils.types import Array, Seed
from mdnreg.distributions._checks import as_finite_array, check_elements

__all__ = ["cmod5n", "make_inverse_sine", "make_scatterometer", "scatterometer_triplet"]

# The estimate of memory that is checked before a data set is generated.
_BYTES_PER_SAMPLE = 100.0


def make_inverse_sine(n_samples: int = 300, *, rng: Seed = None) -> tuple[Array, Array]:
    """Generate Bishop's inverse sine problem, where p(y | x) has up to three modes.

    y is uniform on [0, 1] and x = y + 0.3 sin(2 pi y) + noise, uniform on +-0.1.

    Returns
    -------
    X : array of shape (n_samples, 1)
    y : array of shape (n_samples,)

    Examples
    --------
    >>> X, y = make_inverse_sine(300, rng=0)
    >>> X.shape, y.shape
    ((300, 1), (300,))
    """
    _check_n_samples(n_samples)
    generator = as_generator("rng", rng)
    y = generator.uniform(size=n_samples)
    x = y + 0.3 * np.sin(2 * np.pi * y) + generator.uniform(-0.1, 0.1, n_samples)
    return x[:, None], y


def make_scatterometer(
    n_samples: int = 5000, *, with_speed: bool = False, rng: Seed = None
) -> tuple[Array, Array]:
    """Simulate radar backscatter from the sea, and the wind that caused it.

    Speed is uniform on 4 to 24 m/s, direction is uniform, and the mid beam's incidence is uniform
    on 18 to 45 degrees. Each beam has 0.2 dB of Gaussian noise, and the direction has 12 degrees.

    Returns
    -------
    X : array of shape (n_samples, 4)
        Fore, mid and aft backscatter in dB, and the mid beam's incidence in degrees.
    y : array of shape (n_samples,) or (n_samples, 2)
        The direction that the wind comes from, in degrees from the satellite's track. If
        `with_speed`, the speed in m/s comes before it.

    Examples
    --------
    >>> X, y = make_scatterometer(100, with_speed=True, rng=0)
    >>> X.shape, y.shape
    ((100, 4), (100, 2))
    """
    _check_n_samples(n_samples)
    generator = as_generator("rng", rng)
    speed, direction, incidence = generator.uniform([4, 0, 18], [24, 360, 45], (n_samples, 3)).T
    triplet = scatterometer_triplet(speed, direction, incidence)
    X = np.column_stack([generator.normal(triplet, 0.2), incidence])
    direction = generator.normal(direction, 12) % 360
    return X, np.column_stack([speed, direction]) if with_speed else direction


@default_errstate
def scatterometer_triplet(speed: ArrayLike, direction: ArrayLike, incidence: ArrayLike) -> Array:
    """Compute noise-free fore, mid and aft backscatter in dB, along a new last axis.

    The geometry is ERS-1's: beams at 45, 90 and 135 degrees from the track, with `incidence` that
    of the mid beam.

    Examples
    --------
    >>> scatterometer_triplet(10, 90, 40).round(1)
    array([-18.2, -12.9, -18.2])
    """
    speed, direction, incidence = _validate_wind_arguments(speed, direction, incidence)
    side_incidence = 25 + (incidence - 18) * 32 / 27
    beams = [(45, side_incidence), (90, incidence), (135, side_incidence)]
    sigma0 = [cmod5n(speed, direction - azimuth, angle) for azimuth, angle in beams]
    # The backscatter at speed 0 is 0, which is -inf dB.
    with np.errstate(divide="ignore"):
        return 10 * np.log10(np.stack(sigma0, axis=-1))


@default_errstate
def cmod5n(speed: ArrayLike, direction: ArrayLike, incidence: ArrayLike) -> Array:
    """Compute the C-band backscatter of the sea, in linear units, by CMOD5.n (Hersbach 2008, 2010).

    Parameters
    ----------
    speed : array_like
        Equivalent-neutral wind speed at 10 m, in m/s.
    direction : array_like
        The wind's direction of origin minus the beam's azimuth, in degrees. 0 is upwind.
    incidence : array_like
        Incidence angle in degrees.

    Examples
    --------
    >>> cmod5n(10, [0, 90, 180], 40).round(5)
    array([0.05074, 0.01603, 0.04248])
    """
    v, direction, incidence = _validate_wind_arguments(speed, direction, incidence)
    x = (incidence - 40) / 25
    phi = np.radians(direction)
    harmonics = (
        1
        + _compute_upwind_term(v, x) * np.cos(phi)
        + _compute_crosswind_term(v, x) * np.cos(2 * phi)
    )
    return _compute_isotropic_term(v, x) * np.maximum(harmonics, 0) ** 1.6


def _check_n_samples(n_samples: int) -> None:
    n_rows = check_number("n_samples", n_samples, 1, integer=True)
    require_memory(
        _BYTES_PER_SAMPLE * n_rows, f"Generating n_samples={n_rows} rows", "Lower n_samples."
    )


def _validate_wind_arguments(
    speed: ArrayLike, direction: ArrayLike, incidence: ArrayLike
) -> list[Array]:
    arguments = {"speed": speed, "direction": direction, "incidence": incidence}
    arrays = {name: as_finite_array(name, values) for name, values in arguments.items()}
    for name, array in arrays.items():
        if not array.size:
            raise ValueError(f"{name} is empty: its shape is {array.shape}.")
    try:
        np.broadcast(*arrays.values())
    except ValueError as error:
        raise ValueError(f"speed, direction and incidence must broadcast: {error}") from None
    speeds, angles = arrays["speed"], arrays["incidence"]
    check_elements("speed", speeds, (speeds >= 0) & (speeds <= 200), "lie between 0 and 200 m/s")
    check_elements(
        "incidence", angles, (angles >= 10) & (angles <= 90), "lie between 10 and 90 degrees"
    )
    return list(arrays.values())


def _compute_isotropic_term(v: Array, x: Array) -> Array:
    """Return the term B0 of CMOD5.n, for speed `v` and scaled incidence `x`."""
    s = polyval(x, [0.1103, 0.0159]) * v
    s0 = polyval(x, [0.4971, -0.7250])
    # A power law continues the logistic below s0. Above it the ratio is 1.
    clipped_s = np.maximum(s, s0)
    saturation = expit(clipped_s) * np.divide(
        s, clipped_s, out=np.ones_like(clipped_s), where=s < s0
    ) ** (s0 * expit(-s0))
    exponent = polyval(x, [-0.6878, -0.7957, 0.3380, -0.1728]) + 0.0040 * x * v
    return 10**exponent * saturation ** polyval(x, [6.7329, 2.7713, -2.2885])


def _compute_upwind_term(v: Array, x: Array) -> Array:
    """Return the coefficient B1 of cos(phi), for speed `v` and scaled incidence `x`."""
    speed_factor = 0.5 + x - np.tanh(4 * (x + 0.3222 + 0.0120 * v))
    return (0.0450 * (1 + x) - 0.0066 * v * speed_factor) * expit(0.34 * (22.7 - v))


def _compute_crosswind_term(v: Array, x: Array) -> Array:
    """Return the coefficient B2 of cos(2 phi), for speed `v` and scaled incidence `x`."""
    y, y0 = 1 + v / polyval(x, [8.3659, -3.3428, 1.3236]), 2.0813
    w = np.where(y >= y0, y, y0 - (y0 - 1) / 3 + (y - 1) ** 3 / (3 * (y0 - 1) ** 2))
    return (polyval(x, [4.1590, 1.6930]) * w - polyval(x, [6.2437, 2.3893, 0.3249])) * np.exp(-w)
