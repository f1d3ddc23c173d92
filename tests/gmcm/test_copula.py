import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mdnreg import GaussianMixtureCopula
from support import copula_oracles as oracles

PARAMETERS = oracles.make_random_mixture(np.random.default_rng(0), 3, 2).parameters
COPULA = GaussianMixtureCopula(*PARAMETERS)
U = COPULA.sample(300, rng=0)


@pytest.mark.parametrize(
    "u", [[0.3, 0.6], [1e-10, 1e-10], [1e-300, 0.5], [1e-300, 1 - 1e-15], [1e-320, 1e-200]]
)
def test_tail_log_density_matches_mpmath(u):
    expected = oracles.compute_exact_log_density(*PARAMETERS, u, COPULA.latent(u))
    assert_allclose(COPULA.logpdf(u), expected, rtol=1e-11, atol=1e-11)


def test_the_density_is_the_derivative_of_the_cdf():
    corners = [
        COPULA.cdf(U[:20] + 1e-5 * np.array(c)) for c in ([1, 1], [1, -1], [-1, 1], [-1, -1])
    ]
    assert_allclose(np.dot([1, -1, -1, 1], corners) / 4e-10, COPULA.pdf(U[:20]), rtol=1e-3)


def test_boundary_and_missing_values():
    u = [[0, 0.3], [1, 0.3], [np.nan, 0.3], [1, 1], [np.nan, np.nan]]
    assert_allclose(COPULA.cdf(u), [0, 0.3, 0.3, 1, 1], atol=1e-14)
    assert np.isfinite(COPULA.logpdf(u)).all()
    assert_allclose(COPULA.posterior(u)[-1], COPULA.weights)
    assert_array_equal(COPULA.latent(u)[:3, 0], [-np.inf, np.inf, np.nan])


def test_zero_weight_component_is_ignored():
    weights, means, covariances = PARAMETERS
    padded = GaussianMixtureCopula([*weights, 0], [*means, [50, 0]], [*covariances, 99 * np.eye(2)])
    u = np.vstack([U, [1e-300, 1]])
    assert_allclose(padded.logpdf(u), COPULA.logpdf(u), atol=1e-10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: COPULA.logpdf([[0.5, 1.5]]), "u column 1 .* holds 1.5"),
        (lambda: COPULA.cdf([[0.5, -np.inf]]), "must lie in"),
        (lambda: COPULA.posterior(np.zeros((4, 3))), "shape"),
        (lambda: COPULA.sample(-1), "n must"),
        (lambda: COPULA.fit(U[:, 0]), "shape"),
        (lambda: COPULA.fit(U, 0), "n_components"),
        (lambda: COPULA.fit(U, 301), "only 300 rows"),
        (lambda: COPULA.fit(U, sample_weight=[1]), "300 rows"),
        (lambda: COPULA.fit(np.tile(U[:3], 20_000)), "memory"),
        (lambda: GaussianMixtureCopula([0.5], [[0, 0]], [np.eye(2)]), "sum to 1"),
        (lambda: GaussianMixtureCopula([1], [[0, np.nan]], [np.eye(2)]), "finite"),
        (lambda: GaussianMixtureCopula([1], [0, 0], [np.eye(2)]), "shapes"),
        (lambda: GaussianMixtureCopula([1], [[0, 0]], [[[1, 0.5], [0, 1]]]), "symmetric"),
    ],
)
def test_invalid_input_error_messages(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_values_match_the_r_reference(data):
    cases = json.loads((data / "reference" / "r_gmcm_reference.json").read_text())["cases"]
    for case in cases.values():
        copula = GaussianMixtureCopula(case["pie"], case["mu"], case["sigma"])
        methods = {"log_density": copula.logpdf, "y": copula.latent, "posterior": copula.posterior}
        for name, method in methods.items():
            assert_allclose(method(case["u"][:15]), case["exact"][name][:15], atol=1e-8, rtol=0)
        for u in case["u"][15:]:
            expected = oracles.compute_exact_log_density(
                *copula._latent.parameters, u, copula.latent(u)
            )
            assert_allclose(copula.logpdf(u), expected, atol=1e-10, rtol=0)
