"""The named tuples that distributions return."""

from typing import NamedTuple

from mdnreg._utils.types import Array


class Modes(NamedTuple):
    """The modes of each row's density, in order of decreasing mass, padded with NaN.

    Attributes
    ----------
    locations : ndarray of shape (n, n_modes) or (n, n_modes, c)
        The location of each mode.
    masses : ndarray of shape (n, n_modes)
        The probability of each mode's basin. A row's masses sum to 1.
    """

    locations: Array
    masses: Array


class Interval(NamedTuple):
    """The endpoints of one interval per row.

    Attributes
    ----------
    low, high : ndarray of shape (n,)
        For angles, ``low > high`` where the interval crosses 0.
    """

    low: Array
    high: Array
