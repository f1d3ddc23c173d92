"""The estimators under scikit-learn's estimator checks, and inside its meta-estimators."""

import pickle

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.base import clone
from sklearn.callback import FitCallback
from sklearn.feature_selection import SelectFromModel
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from mdnreg import GMCM, MDN, DiffusionKDE, FixedKernelMDN, GMCMImputer, metrics
from mdnreg._data import validation
from mdnreg._utils import arrays
from support.entry_points import (
    CALLS,
    CONDITIONALS,
    ESTIMATORS,
    NETWORKS,
    SMALL,
    TEST,
    TRAIN,
    parametrize_over,
)

EXPECTED_FAILURES = {
    FixedKernelMDN: {
        "check_regressor_multioutput": (
            "The check has five targets, and a grid of M kernels along each would have M**5."
        )
    },
}


class FirstColumnKDE(DiffusionKDE):
    """Fits the first column of a 2-D array, because scikit-learn skips univariate estimators."""

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.one_d_array, tags.input_tags.two_d_array = False, True
        return tags

    def _validate_values(self, X, *, reset=False):
        values, _ = validation.as_features(self, X, reset=reset)
        arrays.require_finite("X", X, values)
        return values[:, 0]


@parametrize_with_checks(
    [
        MDN(),
        FixedKernelMDN(),
        GMCM(),
        GMCMImputer(),
        FirstColumnKDE(),
        FirstColumnKDE(adaptive=True),
    ],
    expected_failed_checks=lambda estimator: EXPECTED_FAILURES.get(type(estimator), {}),
)
def test_estimator_checks(estimator, check):
    check(estimator)


@parametrize_over(ESTIMATORS)
def test_cross_validation_scores_the_log_density(entry):
    scores = cross_val_score(entry.make_estimator(), *entry.make_arguments(SMALL).values(), cv=2)
    folds = KFold(2).split(SMALL)
    assert_allclose(
        scores, [entry.score(entry.fit(SMALL[train]), SMALL[test]) for train, test in folds]
    )


@pytest.mark.parametrize(
    ("name", "grid"),
    [
        ("MDN", {"n_kernels": [1, 3]}),
        ("FixedKernelMDN", {"n_kernels": [3, 30]}),
        ("GMCM", {"n_components": [1, 4]}),
    ],
)
def test_grid_search_over_pipeline_selects_by_log_likelihood(name, grid):
    # The two modes have a mean of 0, so squared error could not distinguish the candidates.
    table, entry = TRAIN[:400].copy(), ESTIMATORS[name]
    table[:, 2] = (2 + table[:, 0] + 0.2 * table[:, 2]) * (-1) ** np.arange(400)
    ((parameter, values),) = grid.items()
    key = f"{name.lower()}__{parameter}"
    search = GridSearchCV(
        make_pipeline(StandardScaler(), entry.make_estimator()), {key: values}, cv=2
    )
    assert search.fit(*entry.make_arguments(table).values()).best_params_ == {key: values[-1]}


@parametrize_over(NETWORKS)
def test_pipeline_step_predicts_distributions(entry):
    X, y = entry.make_arguments(SMALL).values()
    pipeline = make_pipeline(StandardScaler(), entry.make_estimator()).fit(X, y)
    distribution = pipeline[-1].predict_distribution(pipeline[:-1].transform(X))
    assert distribution.logpdf(y).mean() == pytest.approx(pipeline.score(X, y))
    assert_allclose(distribution.mode(), pipeline.predict(X))


@parametrize_over(NETWORKS)
def test_censored_is_routed_to_fit_and_score(entry):
    X, y, censored = SMALL[:, :2], np.minimum(SMALL[:, 2], 0.8), SMALL[:, 2] > 0.8
    expected = [
        entry.make_estimator()
        .fit(X[train], y[train], censored=censored[train])
        .score(X[test], y[test], censored=censored[test])
        for train, test in KFold(2).split(X)
    ]
    with config_context(enable_metadata_routing=True):
        model = entry.make_estimator().set_fit_request(censored=True)
        model.set_score_request(censored=True)
        assert_allclose(cross_val_score(model, X, y, cv=2, params={"censored": censored}), expected)


@parametrize_over(CONDITIONALS)
@pytest.mark.parametrize("make_rng", [np.random.RandomState, np.random.default_rng])
def test_generator_seeds_fit_and_advances(entry, make_rng):
    rng = make_rng(0)
    first, second = (entry.fit(SMALL, random_state=seed) for seed in (rng, make_rng(0)))
    assert entry.score(first) == entry.score(second)
    assert rng.random() != make_rng(0).random()


@parametrize_over(ESTIMATORS)
def test_pickle_and_clone(entry):
    model = entry.fit(SMALL)
    for other in pickle.loads(pickle.dumps(model)), clone(model).fit(**entry.make_arguments(SMALL)):
        assert_array_equal(entry.log_density(other, TEST), entry.log_density(model, TEST))


@parametrize_over(ESTIMATORS)
def test_groups_are_routed_to_the_splitter_and_to_fit_on_request(entry):
    arguments, groups = entry.make_arguments(SMALL[:40]).values(), np.arange(40) % 2
    options = {"cv": GroupKFold(2), "params": {"groups": groups}}
    with config_context(enable_metadata_routing=True):
        assert np.isfinite(cross_val_score(entry.make_estimator(), *arguments, **options)).all()
        # Each training fold has one group, which only `fit` rejects.
        estimator = entry.make_estimator().set_fit_request(groups=True)
        with pytest.raises(ValueError, match="groups must have at least 2"):
            cross_val_score(estimator, *arguments, **options, error_score="raise")


@parametrize_over(ESTIMATORS)
def test_no_public_call_changes_an_estimator(entry):
    # Unpickling empties the caches that other tests have filled.
    model = entry.model
    vars(model).update(vars(pickle.loads(pickle.dumps(model))))
    attributes, digest, content = dict(vars(model)), joblib.hash(model), pickle.dumps(model)
    (name,) = [name for name, other in ESTIMATORS.items() if other is entry]
    for label, call in CALLS.items():
        is_relevant = label.startswith((f"{name}.", f"{name}'s.")) or label.endswith(f" of {name}")
        if is_relevant and not label.endswith(".fit"):
            call()
    assert vars(model).keys() == attributes.keys()
    assert all(vars(model)[key] is value for key, value in attributes.items())
    assert joblib.hash(model) == digest
    assert pickle.dumps(model) == content


def test_metrics_accept_a_frozen_estimator():
    model, X, y = NETWORKS["MDN"].model, TEST[:50, :2], TEST[:50, 2]
    frozen_pipeline = FrozenEstimator(make_pipeline("passthrough", FrozenEstimator(model)))
    for wrapper in FrozenEstimator(model), frozen_pipeline:
        assert_array_equal(metrics.crps(wrapper, X, y), metrics.crps(model, X, y))


def test_feature_selection_drops_an_irrelevant_feature():
    selector = SelectFromModel(MDN(random_state=0)).fit(
        np.c_[SMALL[:, 0], TEST[:120, 0]], SMALL[:, 2]
    )
    assert selector.get_support().tolist() == [True, False]


def test_scorer_requests_weights_by_default():
    model, X, y = FrozenEstimator(NETWORKS["MDN"].model), SMALL[:, :2], SMALL[:, 2]
    weights, folds = 1.0 + (X[:, 0] > 0), [(np.arange(60), np.arange(60, 120))]
    with config_context(enable_metadata_routing=True):
        options = {"cv": folds, "params": {"sample_weight": weights}, "scoring": metrics.Scorer()}
        scores = cross_val_score(model, X, y, **options)
    assert_allclose(scores, np.average(model.log_density(X, y)[60:], weights=weights[60:]))


def test_scorer_checks_parameters_that_were_set_later():
    with pytest.raises(ValueError, match="metric must be one of"):
        metrics.Scorer().set_params(metric="crps")(NETWORKS["MDN"].model, SMALL[:, :2], SMALL[:, 2])


class TaskRecorder(FitCallback):
    """Records the end of each task, and raises an error at the end of `failing_task`."""

    def __init__(self, failing_task=None):
        self.failing_task, self.tasks = failing_task, []

    def _accept_sample_weight(self, hook_name):
        return hook_name == "on_fit_task_end"

    def setup(self, estimator, context):
        pass

    def teardown(self, estimator, context):
        pass

    def on_fit_task_begin(self, estimator, context):
        pass

    def on_fit_task_end(self, estimator, context, *, fitted_estimator=None, sample_weight=None):
        self.tasks.append((context.task_name, fitted_estimator, sample_weight))
        if context.task_name == self.failing_task:
            raise RuntimeError("The callback failed.")


@parametrize_over(ESTIMATORS)
def test_callback_receives_rounds_and_the_fitted_estimator(entry):
    recorder, weights = TaskRecorder(), np.ones(len(SMALL))
    model = entry.make_estimator().set_callbacks(recorder)
    model.fit(**entry.make_arguments(SMALL), sample_weight=weights)
    *rounds, (task_name, fitted, received_weights) = recorder.tasks
    assert {name for name, _, _ in rounds} == ({"round"} if hasattr(model, "n_iter_") else set())
    assert task_name == "fit"
    assert received_weights is weights
    assert entry.score(fitted) == entry.score(model) == entry.score(entry.fit(SMALL, weights))


def test_weights_are_routed_to_a_callback():
    with config_context(enable_metadata_routing=True):
        recorder = TaskRecorder().set_on_fit_task_end_request(sample_weight=True)
        DiffusionKDE().set_callbacks(recorder).fit(SMALL[:, 2], sample_weight=np.ones(120))
    assert_array_equal(recorder.tasks[-1][2], np.ones(120))


@pytest.mark.parametrize("failing_task", ["round", "fit"])
def test_failing_callback_leaves_the_previous_fit(failing_task):
    model = FixedKernelMDN(5, n_centers=3, random_state=0).fit(SMALL[:, :2], SMALL[:, 2])
    expected = model.predict(SMALL[:, :2])
    with pytest.raises(RuntimeError, match="callback failed"):
        model.set_callbacks(TaskRecorder(failing_task)).fit(SMALL[:, :1], SMALL[:, 2])
    assert_array_equal(model.predict(SMALL[:, :2]), expected)
