"""Refits with `warm_start=True`, against new fits and the densities that generated the data."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.exceptions import ConvergenceWarning

import mdnreg
from mdnreg import MDN

NOISE = 0.2
SHOP_EFFECTS = dict(zip("bdfhjlnpc", np.r_[np.linspace(-1, 1, 8), 0.6], strict=True))
REGION_EFFECTS = {"north": 0.0, "south": 0.5, "west": -0.5, "east": 0.3}
N_ROWS = 600


def make_table(n_rows, seed, *, shops="bdfhjlnp", regions=("north", "south", "west"), x=(-2, 2)):
    """Return X, y and the true mean."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "x": rng.uniform(*x, n_rows),
            "unused": rng.normal(size=n_rows),
            "shop": rng.choice(list(shops), n_rows),
            "region": rng.choice(regions, n_rows),
        }
    )
    mean = np.sin(2 * X.x) + X.shop.map(SHOP_EFFECTS) + X.region.map(REGION_EFFECTS)
    return X, (mean + rng.normal(0, NOISE, n_rows)).to_numpy(), mean.to_numpy()


def append_rows(X_new, y_new):
    X, y, _ = make_table(N_ROWS, 0)
    return pd.concat([X, X_new], ignore_index=True), np.r_[y, y_new]


def compute_regret(model, X, y, mean):
    """Return the mean log density that `model` loses against the true one."""
    return stats.norm(mean, NOISE).logpdf(y).mean() - model.score(X, y)


def make_model(**parameters):
    return MDN(n_networks=2, random_state=0, n_threads=1, **{"warm_start": True} | parameters)


@pytest.fixture(scope="module")
def first_fit():
    return make_model().fit(*make_table(N_ROWS, 0)[:2])


@pytest.fixture
def model(first_fit):
    return copy.deepcopy(first_fit)


def test_first_fit_is_a_new_fit(first_fit):
    X, y, _ = make_table(N_ROWS, 0)
    expected = make_model(warm_start=False).fit(X, y)
    np.testing.assert_array_equal(first_fit.log_density(X, y), expected.log_density(X, y))


def test_few_new_rows_take_one_round_and_keep_the_score(model, first_fit):
    X, y, _ = make_table(300, 1)
    test_data = make_table(2000, 2)
    round_counts = []
    for n_new_rows in range(30, 301, 30):
        model.fit(*append_rows(X[:n_new_rows], y[:n_new_rows]))
        round_counts.append(len(model.history_["nll"]))
        assert compute_regret(model, *test_data) < compute_regret(first_fit, *test_data) + 0.03
    # Training runs to convergence again once a quarter of the rows are new.
    assert round_counts[:3] == [1, 1, 1]
    assert round_counts.count(1) == 9
    assert model.converged_
    assert model.effective_sample_size_ == N_ROWS + 300


@pytest.mark.parametrize("new_level", [{"shops": "c"}, {"regions": ["east"]}], ids=str)
def test_new_level_is_learned(model, new_level):
    """Both new levels sort before old ones, whose codes therefore change."""
    model.fit(*append_rows(*make_table(30, 1, **new_level)[:2]))
    assert compute_regret(model, *make_table(1000, 2, **new_level)) < 0.3
    assert compute_regret(model, *make_table(1000, 3)) < 0.2


def test_extended_networks_start_as_the_same_functions(model, first_fit):
    X, y, _ = make_table(4, 1, shops="c", regions=["east"])
    X.loc[0, "unused"] = np.nan
    model.set_params(max_iter=1).fit(*append_rows(X, y))
    assert model.n_weights_[0] > first_fit.n_weights_[0]
    X_test, y_test, _ = make_table(1000, 2)
    assert model.score(X_test, y_test) == pytest.approx(first_fit.score(X_test, y_test), abs=0.03)


@pytest.mark.parametrize("n_new_rows", [30, 300])
def test_wider_feature_range_is_learned(model, n_new_rows):
    high = 2 + 4 * n_new_rows / N_ROWS
    model.fit(*append_rows(*make_table(n_new_rows, 1, x=(2, high))[:2]))
    assert compute_regret(model, *make_table(1000, 2, x=(2, high))) < 0.3


def test_target_beyond_an_inferred_bound_is_learned():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(420, 1))
    y = np.r_[rng.exponential(size=400), -rng.exponential(0.2, size=20)]
    model = make_model().fit(X[:400], y[:400])
    assert model.predict_distribution(X).cdf(-0.01).mean() < 1e-3
    assert model.fit(X, y).predict_distribution(X).cdf(-0.01).mean() == pytest.approx(
        0.05, abs=0.03
    )


def test_new_point_mass_is_learned(model):
    X, _, _ = make_table(60, 1)
    model.fit(*append_rows(X, np.zeros(60)))
    np.testing.assert_array_equal(model.point_masses_[0], [0])


def test_pruned_feature_is_learned():
    """The previous model has the same score on both datasets, and so detects no change."""
    rng = np.random.default_rng(0)
    X, noise = rng.normal(size=(1500, 3)), rng.normal(size=1500)
    mean = np.sqrt(1 - NOISE**2) * np.sqrt(2) * np.sin(2 * X[:, 0])
    y = mean + NOISE * noise
    model = make_model().fit(X[:500], noise[:500]).fit(X[:500], y[:500])
    assert compute_regret(model, X[500:], y[500:], mean[500:]) < 0.2
    assert model.feature_relevance_[0] > 0.9


def test_changed_relation_is_learned(model):
    X, y, _ = make_table(N_ROWS, 0)
    X_test, y_test, mean = make_table(1000, 1)
    assert compute_regret(model.fit(X, -y), X_test, -y_test, -mean) < 0.2


def test_other_rows_start_from_the_current_weights(model):
    with pytest.warns(ConvergenceWarning):
        model.set_params(max_iter=2).fit(*make_table(N_ROWS, 1)[:2])
    assert compute_regret(model, *make_table(1000, 2)) < 0.3


def test_other_sizes_give_a_new_fit(model):
    X, y, _ = make_table(N_ROWS, 0)
    expected = make_model(n_hidden=5).fit(X, y)
    model.set_params(n_hidden=5).fit(X, y)
    np.testing.assert_array_equal(model.log_density(X, y), expected.log_density(X, y))


def test_refit_is_the_same_after_serialization(model, tmp_path):
    X, y = append_rows(*make_table(30, 1)[:2])
    mdnreg.save(model, tmp_path / "model.mdnreg")
    copies = pickle.loads(pickle.dumps(model)), mdnreg.load(tmp_path / "model.mdnreg")
    expected = model.fit(X, y).log_density(X, y)
    for restored in copies:
        np.testing.assert_array_equal(restored.fit(X, y).log_density(X, y), expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda X, y: (X.assign(extra=1.0), y), ValueError, r"new columns \['extra'\]"),
        (lambda X, y: (X.drop(columns="shop"), y), ValueError, r"lacks the columns \['shop'\]"),
        (lambda X, y: (X.iloc[:, ::-1], y), ValueError, "but had the order"),
        (lambda X, y: (np.zeros((len(y), 3)), y), ValueError, r"X has 3 column\(s\), but had 4"),
        (lambda X, y: (X.assign(shop=1.5), y), TypeError, "'shop'.* holds number"),
        (lambda X, y: (X, np.c_[y, y**2]), ValueError, r"y has 2 column\(s\), but had 1"),
    ],
)
def test_other_columns_are_an_error(model, change, error, message):
    with pytest.raises(error, match=message):
        model.fit(*change(*make_table(50, 1)[:2]))


def test_failed_refit_leaves_the_previous_fit(model, monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("mdnreg._mdn.base.fit_extrapolation", raise_interrupt)
    expected = pickle.dumps(model)
    with pytest.raises(KeyboardInterrupt):
        model.fit(*append_rows(*make_table(30, 1)[:2]))
    assert pickle.dumps(model) == expected


@pytest.mark.parametrize(
    ("parameters", "error"),
    [({"warm_start": "yes"}, TypeError), ({"regularization": "early_stopping"}, ValueError)],
)
def test_invalid_parameters(parameters, error):
    with pytest.raises(error, match="warm_start"):
        make_model(**parameters).fit(*make_table(50, 0)[:2])
