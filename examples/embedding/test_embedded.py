"""The compiled example gives what the Python interface gives."""

from concurrent.futures import ThreadPoolExecutor

import embedded
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mdnreg import GaussianMixtureCopula, special

SOURCE = np.array([[0.7, 0.3], [-2.0, 3.0], [0.5, 1.0]])
TARGET = np.array([[0.2, 0.3, 0.5], [0.0, 5.0, 9.0], [1.0, 0.1, 2.0]])


@pytest.mark.parametrize("period", [0, 360])
def test_network(period):
    rng = np.random.default_rng(0)
    weights, basis, y = rng.normal(size=(6, 4)), rng.random((500, 4)), 360 * rng.random(500)
    kernels = y, np.linspace(0, 300, 6), np.full(6, 40.0)
    result = embedded.assess_network(weights, basis.T.copy(), *kernels, 0.1, period)

    if period:
        table = special.circular_log_kernels(*kernels, period)
    else:
        table = special.gaussian_log_kernels(*kernels)
    network = weights, basis, np.exp(table)
    expected = {}
    expected["posteriors"], expected["log_density"] = special.posteriors(basis @ weights.T, table)
    expected["loss"], expected["gradient"] = special.loss_and_gradient(*network)
    expected["hessian_times_gradient"] = special.hessian_product(*network, expected["gradient"])
    expected["hessian"] = special.block_hessian(*network)
    expected["gamma"] = special.effective_parameters(expected["hessian"], 0.1)
    result["posteriors"] = result["posteriors"].T
    for name, value in result.items():
        assert_allclose(value, expected[name], rtol=1e-10, atol=1e-11, err_msg=name)


def test_quantile_mapping_on_threads():
    y = np.random.default_rng(0).normal(size=(8, 1000))
    with ThreadPoolExecutor(4) as pool:
        mapped = list(pool.map(lambda row: embedded.map_quantiles(row, SOURCE, TARGET), y))
    expected = [special.mixture_icdf(special.mixture_cdf(row, *SOURCE), *TARGET) for row in y]
    assert_allclose(mapped, expected, rtol=1e-10)
    assert_array_equal(mapped[0], embedded.map_quantiles(y[0], SOURCE, TARGET))


def test_copula():
    cross = [[[1, 0.9], [0.9, 1]], [[1, -0.9], [-0.9, 1]]]
    copula = GaussianMixtureCopula([0.6, 0.4], [[0, 0], [1, 0]], cross)
    u = copula.sample(1000, rng=0)
    actual = embedded.copula_log_likelihood(
        u.T.copy(), copula.weights, copula.means, copula.covariances
    )
    assert actual == pytest.approx(copula.logpdf(u).sum(), rel=1e-10)


def test_shapes_are_checked():
    with pytest.raises(ValueError, match="shapes"):
        embedded.map_quantiles(np.zeros(3), SOURCE[:2], TARGET)
