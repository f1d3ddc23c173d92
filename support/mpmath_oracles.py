"""Reference values from mpmath."""

import mpmath as mp
import numpy as np


def evaluate_with_mpmath(function, *arrays):
    """Apply `function` element-wise to `arrays` with 50 digits, and round to float64."""
    with mp.workdps(50):
        return np.vectorize(lambda *values: float(function(*map(mp.mpf, values))))(*arrays)
