import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize
from scipy.integrate import trapezoid

from mdnreg import FixedKernelMDN
from mdnreg.datasets import make_scatterometer
from support import problems

INVERSE_SINE = problems.make_inverse_sine_split(0)


def fit_model(split, **options):
    return FixedKernelMDN(random_state=0, **split.period_options, **options).fit(split.X, split.y)


@pytest.fixture(scope="module")
def default_model():
    return fit_model(INVERSE_SINE)


def test_defaults_improve_on_the_published_inverse_sine_nll():
    assert (
        np.mean(
            [
                split.compute_test_nll(fit_model(split))
                for split in map(problems.make_inverse_sine_split, range(10))
            ]
        )
        < -1.03
    )


def test_nll_on_simulated_wind():
    wind = problems.make_wind_split(0)
    fixed_size_model = fit_model(wind, n_kernels=18, n_centers=36)
    assert (fixed_size_model.n_kernels_, fixed_size_model.n_centers_) == (18, 36)
    assert wind.compute_test_nll(fixed_size_model) < 0.55
    assert wind.compute_test_nll(fit_model(wind)) < 0.49


def test_nll_on_real_protein_angles(data):
    split = problems.load_real_split(data, "protein_ile_angles", 0)
    assert split.compute_test_nll(fit_model(split)) < -0.55


@pytest.mark.parametrize("solver", ["newton", "bfgs"])
@pytest.mark.parametrize("smoothness", [0, 3])
@pytest.mark.parametrize(
    "regularization", ["evidence", "evidence_bfgs", "evidence_approx", "early_stopping", 0.1]
)
def test_every_regularization_method_converges(regularization, smoothness, solver):
    split = problems.make_inverse_sine_split(0, n_rows=2000)
    model = fit_model(
        split,
        n_kernels=25,
        n_centers=6,
        basis_width=0.5,
        kernel_smoothness=smoothness,
        regularization=regularization,
        solver=solver,
    )
    assert model.converged_
    assert split.compute_test_nll(model) < -0.95
    assert len({len(values) for values in model.history_.values()}) == 1
    assert (model.alpha_ == 0.1) == (regularization == 0.1)


def test_both_solvers_find_the_alpha_that_maximizes_the_evidence():
    options = {"n_kernels": 30, "n_centers": 8, "basis_width": 0.7, "kernel_smoothness": 4}
    newton, bfgs = (
        fit_model(INVERSE_SINE, solver=solver, tol=1e-9, **options) for solver in ("newton", "bfgs")
    )
    assert newton.alpha_ == pytest.approx(bfgs.alpha_, rel=0.05)
    optimum = optimize.minimize_scalar(
        lambda a: -fit_model(INVERSE_SINE, regularization=np.exp(a), **options).log_evidence_,
        bounds=(-9, 2),
    )
    # Eq. 12 neglects the Hessian's dependence on alpha, so it ends slightly below the maximum.
    assert newton.log_evidence_ > -optimum.fun - 2


def test_history_is_in_the_units_of_y():
    model = FixedKernelMDN(random_state=0).fit(INVERSE_SINE.X, 1000 * INVERSE_SINE.y)
    assert model.history_["nll"][-1] == pytest.approx(
        -model.score(INVERSE_SINE.X, 1000 * INVERSE_SINE.y),
        # The background, of weight 1 / (2 n), is fitted again after training.
        abs=1 / len(INVERSE_SINE.y),
    )
    doubled = FixedKernelMDN(random_state=0).fit(INVERSE_SINE.X, 2000 * INVERSE_SINE.y)
    assert doubled.log_evidence_ + 300 * np.log(2) == pytest.approx(model.log_evidence_, abs=0.1)


def test_default_reestimation_intervals_match_the_paper():
    options = {
        "n_kernels": 30,
        "n_centers": 10,
        "kernel_smoothness": 0,
        "solver": "bfgs",
        "tol": 1e-9,
    }
    for name, interval in [
        ("evidence", 20),
        ("evidence_bfgs", 20),
        ("evidence_approx", 5),
        ("early_stopping", 25),
    ]:
        assert (
            fit_model(INVERSE_SINE, regularization=name, **options).history_["iteration"][0]
            == interval
        )
    assert fit_model(INVERSE_SINE, reestimate_every=4, **options).history_["iteration"][0] == 4


def test_each_prediction_statistic_matches_the_density():
    default_model = fit_model(INVERSE_SINE, target_transform=None)
    X, grid = INVERSE_SINE.X_test[:50], 0.5 + np.sinh(np.linspace(-7.5, 7.5, 100_001))
    distribution = default_model.predict_distribution(X)
    density = distribution.pdf(grid, outer=True)
    mean = trapezoid(density * grid, grid)

    def predict_statistic(prediction, **options):
        model = fit_model(INVERSE_SINE, prediction=prediction, target_transform=None)
        return model.predict(X, **options)

    assert_allclose(trapezoid(density, grid), 1, atol=1e-8)
    assert_allclose(default_model.predict(X), grid[density.argmax(axis=1)], atol=5e-4)
    assert_allclose(distribution.cdf(predict_statistic("median")), 0.5)
    assert_allclose(
        predict_statistic("kernel"), distribution.means[0, distribution.weights.argmax(axis=1)]
    )
    std = np.sqrt(trapezoid(density * grid**2, grid) - mean**2)
    assert_allclose(predict_statistic("mean", return_std=True), [mean, std], atol=1e-7)


def test_inverse_sine_has_three_modes_in_the_middle_and_one_at_the_ends(default_model):
    locations = default_model.predict_distribution([[0.1], [0.5], [0.9]]).modes().locations
    assert np.isfinite(locations).sum(axis=1).tolist() == [1, 3, 1]


def test_speed_and_direction_on_a_product_grid():
    X, y = make_scatterometer(3000, with_speed=True, rng=0)
    X_test, y_test = make_scatterometer(1000, with_speed=True, rng=1)
    model = FixedKernelMDN((24, 16), period=[None, 360], random_state=0).fit(X, y)
    uniform_log_density = -np.log(20 * 360)
    assert model.score(X_test, y_test) > uniform_log_density + 2.5
    assert np.median(abs(model.predict(X_test)[:, 0] - y_test[:, 0])) < 0.8
    assert model.set_params(prediction="median").predict(X_test[:3]).shape == (3, 2)
    speeds, directions = np.meshgrid(np.arange(-60, 90, 0.25), np.arange(0, 360, 4))
    grid = np.c_[speeds.ravel(), directions.ravel()]
    assert np.exp(model.log_density(X[[0] * len(grid)], grid)).sum() == pytest.approx(1, abs=1e-3)


def test_a_product_grid_learns_dependence_between_targets():
    rng = np.random.default_rng(0)
    y = rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 2000)
    model = FixedKernelMDN(random_state=0).fit(rng.normal(size=(2000, 1)), y)
    assert_allclose(model.predict_distribution([[0]]).covariance()[0], np.cov(y.T), atol=0.1)


def test_three_targets_raise_an_error_that_suggests_mdn():
    with pytest.raises(ValueError, match="Use MDN"):
        FixedKernelMDN().fit(INVERSE_SINE.X, np.c_[INVERSE_SINE.y, INVERSE_SINE.y, INVERSE_SINE.y])
