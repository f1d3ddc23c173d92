import numpy as np
import pytest

from mdnreg._data.column_statistics import detect_resolution

NORMAL = np.random.default_rng(0).normal(size=1000)


@pytest.mark.parametrize("resolution", [1, 0.1, 1 / 60, 0.001])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_resolution_of_rounded_values_is_detected(resolution, dtype):
    values = (np.rint(NORMAL * 2 / resolution) * resolution + 17.25).astype(dtype).astype(float)
    assert detect_resolution(np.unique(values)) == pytest.approx(resolution, rel=0.01)


def test_continuous_values_have_zero_resolution():
    samples = np.random.default_rng(0).normal(size=(200, 1000))
    assert not any(detect_resolution(np.unique(values)) for values in samples)


def test_resolution_ignores_floating_point_error_of_sums():
    terms = np.random.default_rng(0).exponential(2, (3, 5000)).round(1)
    assert detect_resolution(np.unique(terms.sum(axis=0))) == pytest.approx(0.1)
