"""The types of a fitted margin, and the distribution that a margin defines."""

import numpy as np

from mdnreg._margins.transform import ColumnTransform
from mdnreg.distributions import Mixture, Warped
from mdnreg.distributions._circular_warped import create_warped
from mdnreg.distributions._transform import SmoothTransform
from mdnreg.distributions._warp import Warp

# A map to normal scores. A `ColumnTransform` maps a point mass or a discrete value to an interval.
type Margin = Warp | ColumnTransform


def create_margin_distribution(margin: Margin) -> Warped:
    """Return the distribution, of one row, whose normal scores are given by `margin`."""
    transform = margin if isinstance(margin, ColumnTransform) else SmoothTransform(margin)
    # Validating the parameters would take a tenth of the time of a small fit.
    standard_normal = Mixture._from_validated(np.ones((1, 1)), np.zeros((1, 1)), np.ones((1, 1)))
    return create_warped(standard_normal, transform)


def get_period(margin: Margin) -> float | None:
    """Return the period of a circular column's margin, and None for any other."""
    return margin.schema.period if isinstance(margin, ColumnTransform) else None
