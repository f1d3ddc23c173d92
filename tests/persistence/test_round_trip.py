"""Every serialization method preserves a model's state and predictions."""

import copy
import pickle
import subprocess
import sys

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline

from mdnreg import GMCM, MDN, DiffusionKDE, FixedKernelMDN, load, save
from tests.persistence.cases import (
    CASE_NAMES,
    ESTIMATORS,
    SMALL_MDN_OPTIONS,
    assert_deep_equal,
    compute_predictions,
    get_fitted_model,
    make_fit_arguments,
    make_table,
    save_and_load,
    save_to_bytes,
)


@pytest.mark.parametrize("name", CASE_NAMES)
def test_save_and_load_preserve_all_state(name):
    """If this fails after a change to a fitted object, see docs/model-files.md."""
    assert_deep_equal(get_fitted_model(name), save_and_load(get_fitted_model(name)))


def round_trip_with_joblib(model, directory, **options):
    joblib.dump(model, directory / "model.joblib")
    return joblib.load(directory / "model.joblib", **options)


SERIALIZATION_METHODS = {
    "file": lambda model, directory: save_and_load(model),
    "file_then_pickle": lambda model, directory: pickle.loads(pickle.dumps(save_and_load(model))),
    "pickle_then_file": lambda model, directory: save_and_load(pickle.loads(pickle.dumps(model))),
    "pickle": lambda model, directory: pickle.loads(pickle.dumps(model)),
    "deepcopy": lambda model, directory: copy.deepcopy(model),
    "joblib": round_trip_with_joblib,
    "memory_map": lambda model, directory: round_trip_with_joblib(model, directory, mmap_mode="r"),
    "memory_map_then_file": lambda model, directory: save_and_load(
        SERIALIZATION_METHODS["memory_map"](model, directory)
    ),
}


@pytest.mark.parametrize("name", CASE_NAMES)
def test_predictions_are_identical_after_every_serialization_method(name, tmp_path_factory):
    expected = compute_predictions(name, get_fitted_model(name))
    for method, round_trip in SERIALIZATION_METHODS.items():
        model = round_trip(get_fitted_model(name), tmp_path_factory.mktemp(method))
        assert_deep_equal(compute_predictions(name, model), expected, method)


@pytest.mark.parametrize("name", [name for name in ESTIMATORS if name != "gmcm_ranks"])
def test_clone_of_loaded_model_fits_the_same_model(name):
    unfitted = clone(save_and_load(get_fitted_model(name)))
    assert not hasattr(unfitted, "n_features_in_")
    assert save_to_bytes(unfitted.fit(*make_fit_arguments(name, make_table()))) == save_to_bytes(
        get_fitted_model(name)
    )


def test_clone_of_copula_is_a_deep_copy():
    assert_deep_equal(clone(get_fitted_model("copula"), safe=False), get_fitted_model("copula"))


def test_column_names_missing_values_and_configuration_are_preserved():
    frame = make_table()
    [X] = make_fit_arguments("gmcm", frame)
    gmcm = save_and_load(get_fitted_model("gmcm"))
    pd.testing.assert_frame_equal(gmcm.transform(X), get_fitted_model("gmcm").transform(X))
    assert gmcm._get_metadata_request().fit.requests == {"sample_weight": "counts", "groups": False}
    network, (X, _) = (
        save_and_load(get_fitted_model("fixed_kernel")),
        make_fit_arguments("fixed_kernel", frame),
    )
    with pytest.raises(ValueError, match="feature names"):
        network.predict(X.iloc[:, ::-1])
    with pytest.warns(UserWarning, match="column 'x' has missing values"):
        network.predict(X.assign(x=np.nan))


@pytest.mark.parametrize("make_generator", [np.random.default_rng, np.random.RandomState])
def test_random_generator_resumes_from_its_saved_state(make_generator):
    model = copy.copy(get_fitted_model("mdn")).set_params(random_state=make_generator(3))
    model.random_state.standard_normal(3)
    draws = save_and_load(model).random_state.standard_normal(5)
    np.testing.assert_array_equal(draws, model.random_state.standard_normal(5))


EDGE_CASE_TRANSFORMS = {
    "tiny": lambda a: a * 1e-90,
    "huge": lambda a: a * 1e90,
    "offset": lambda a: a + 1e9,
    "outlier": lambda a: np.vstack([a[1:], np.full(2, 1e30)]),
    "heavy_tails": lambda a: a / a[::-1] ** 3,
    "binary": np.sign,
    "mostly_zero": lambda a: np.vstack([0 * a[10:], a[:10]]),
    "zero_inflated": lambda a: np.maximum(a, 0),
    "capped_with_offset": lambda a: np.minimum(a, 0.5) + 1e9,
    "interior_point_mass": lambda a: a * (abs(a[::-1]) < 1),
    "interior_point_mass_with_offset": lambda a: a * (abs(a[::-1]) < 1) + 1e12,
    "distant_point_mass": lambda a: np.where(a[::-1] > 0.5, -9999, a),
    "distant_cluster": lambda a: a + 1e6 * (a[::-1] > 1),
    "counts": lambda a: np.floor(np.exp(a)),
    "offset_lattice": lambda a: 0.1 * np.rint(2 * a) + 0.33,
    "float32_lattice": lambda a: (0.1 * np.rint(2 * a)).astype(np.float32),
    "five_rows": lambda a: a[:5],
}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("case", EDGE_CASE_TRANSFORMS)
def test_models_of_edge_case_data_pass_validation(case):
    data = EDGE_CASE_TRANSFORMS[case](make_table()[["x", "y"]].to_numpy()[:100])
    X, y = data[:, :1], data[:, 1]
    for model in (
        MDN(**SMALL_MDN_OPTIONS | {"n_hidden": (3,) * 7}).fit(X, y),
        FixedKernelMDN(6, 3, random_state=0).fit(X, y),
        GMCM(random_state=0).fit(data),
        GMCM(1, marginals=["ranks", "adaptive"], random_state=0).fit(data),
        DiffusionKDE().fit(y),
        DiffusionKDE((y.min(), y.max()), adaptive=True).fit(y),
    ):
        assert_deep_equal(model, save_and_load(model))


@pytest.mark.parametrize("cls", [MDN, FixedKernelMDN])
@pytest.mark.parametrize(
    ("column", "options"),
    [
        ("rain", {"bounds": None}),
        ("rain", {"bounds": (-1, np.inf)}),
        ("rain", {"target_transform": None}),
        ("größe", {"bounds": (0, None)}),
        ("visits", {"bounds": [(-0.5, 99.5)], "discrete": np.True_}),
        ("visits", {"discrete": False}),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_censored", [False, True])
def test_target_options_and_censored_fits_are_preserved(cls, column, options, is_censored):
    frame = make_table()[:100]
    X, y, censored = frame[["x"]], frame[column], is_censored & (frame["hour"] > 18)
    size = SMALL_MDN_OPTIONS if cls is MDN else {"n_kernels": 6, "n_centers": 3, "random_state": 0}
    model = cls(**size, **options).fit(X, y, censored=censored)
    loaded = save_and_load(model)
    assert_deep_equal(model, loaded)
    assert loaded.score(X, y, censored=censored) == model.score(X, y, censored=censored)


def test_censored_metadata_requests_are_preserved():
    routing = save_and_load(get_fitted_model("mdn_zero_inflated"))._get_metadata_request()
    assert routing.fit.requests == {"censored": True, "sample_weight": None, "groups": False}
    assert routing.score.requests == {"censored": "is_capped", "sample_weight": None}


def test_scipy_families_are_restored_by_name():
    families = [value for value in vars(stats).values() if isinstance(value, stats.rv_continuous)]
    model = copy_with_attributes("gmcm", marginals=copy.deepcopy(families))
    assert len(families) > 100
    assert save_and_load(model).marginals == families


class Subclass(DiffusionKDE):
    pass


def copy_with_attributes(name, **attributes):
    model = copy.copy(get_fitted_model(name))
    vars(model).update(attributes)
    return model


def make_nested_list(depth):
    return [make_nested_list(depth - 1)] if depth else []


def make_circular_list():
    items = []
    items.append(items)
    return items


UNSUPPORTED_MODELS = {
    "unfitted": (MDN, NotFittedError, "not fitted"),
    "subclass": (lambda: Subclass().fit([1, 2, 4]), TypeError, "Subclass"),
    "subclass_with_same_name": (type("MDN", (MDN,), {}), TypeError, "subclass"),
    "pipeline": (lambda: make_pipeline(get_fitted_model("mdn")), TypeError, "Pipeline"),
    "function": (
        lambda: copy_with_attributes("mdn", period=[print]),
        TypeError,
        "period cannot be saved",
    ),
    "complex": (
        lambda: copy_with_attributes("mdn", tol=np.complex64(1)),
        TypeError,
        "tol cannot be saved",
    ),
    "circular": (
        lambda: copy_with_attributes("mdn", period=make_circular_list()),
        TypeError,
        "period cannot be saved",
    ),
    "deep": (
        lambda: copy_with_attributes("mdn", period=make_nested_list(40)),
        ValueError,
        "cannot be saved.*nested",
    ),
    "discrete": (
        lambda: copy_with_attributes("gmcm", marginals=stats.poisson(1)),
        TypeError,
        "marginals",
    ),
    "user_attribute": (lambda: copy_with_attributes("kde", owner="me"), TypeError, "'owner'"),
    "inconsistent": (
        lambda: copy_with_attributes("kde", n_features_in_=2),
        ValueError,
        "cannot be saved",
    ),
}


@pytest.mark.parametrize("case", UNSUPPORTED_MODELS)
def test_unsupported_model_raises_and_writes_no_file(case, tmp_path):
    make_model, error, message = UNSUPPORTED_MODELS[case]
    with pytest.raises(error, match=message):
        save(make_model(), tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_copula_serialization_does_not_import_scikit_learn(tmp_path):
    save(get_fitted_model("copula"), path := tmp_path / "copula")
    script = (
        "import sys; from mdnreg import load, save; save(load(sys.argv[1]), sys.argv[1]); "
        "assert 'sklearn' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)
    assert_deep_equal(load(path), get_fitted_model("copula"))
