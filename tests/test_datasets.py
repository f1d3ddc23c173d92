"""The simulated data sets and the CMOD5.n forward model."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

from mdnreg import datasets


def test_cmod5n_matches_published_values():
    assert_allclose(
        datasets.cmod5n(10, [0, 90, 180], 40), [0.05073912, 0.01602638, 0.0424793], 1e-6
    )


def test_cmod5n_matches_reference_implementation_on_every_branch(data):
    speed, direction, incidence, expected, _ = (
        pd.read_csv(data / "reference" / "cmod5n_reference.csv").to_numpy().T
    )
    assert_allclose(datasets.cmod5n(speed, direction, incidence), expected, rtol=1e-8)


def test_inverse_sine_noise_is_uniform():
    X, y = datasets.make_inverse_sine(5000, rng=0)
    noise = X[:, 0] - y - 0.3 * np.sin(2 * np.pi * y)
    assert_allclose(np.quantile(noise, [0, 0.25, 1]), [-0.1, -0.05, 0.1], atol=0.004)


def test_simulated_backscatter_follows_the_forward_model():
    X, y = datasets.make_scatterometer(5000, with_speed=True, rng=0)
    residuals = X[:, :3] - datasets.scatterometer_triplet(*y.T, X[:, 3])
    rotated_residuals = X[:, :3] - datasets.scatterometer_triplet(y[:, 0], y[:, 1] + 90, X[:, 3])
    assert 0.2 < residuals.std() < 0.25 * rotated_residuals.std()
