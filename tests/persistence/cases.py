"""Small models that together use every record type of the format, and comparison functions."""

from collections.abc import Mapping
from functools import cache, cached_property
from io import BytesIO
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats
from sklearn import config_context

from mdnreg import (
    GMCM,
    MDN,
    DiffusionKDE,
    FixedKernelMDN,
    GaussianMixtureCopula,
    GMCMImputer,
    load,
    save,
)

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"
FIXTURE_PATHS = sorted(FIXTURE_DIRECTORY.glob("*/*.mdnreg"))
# Only training reads these attributes, so a file does not store them.
TRAINING_ONLY_ATTRIBUTES = {"cluster_centers", "skip_groups"}


def make_table():
    """Return the training data. The fixtures store these column names, so they must not change."""
    rng, n = np.random.default_rng(0), 300
    x, hour, noise = rng.normal(size=n), rng.uniform(0, 24, n), rng.normal(size=(5, n))
    columns = {
        "x": x,
        "hour": hour,
        "gappy": np.where(rng.random(n) < 0.1, np.nan, x + noise[0]),
        "constant": np.ones(n),
        "y": x + 0.3 * noise[1],
        "z": 100 * (noise[1] + noise[2]),
        "rain": np.where(rng.random(n) < 0.4, 0, np.exp(0.5 * (x + noise[3]))),
        "größe": np.exp(0.3 * (x + noise[3])),
        "direction": (15 * hour + 20 * noise[4]) % 360,
        "rating": np.rint(x + 0.2 * noise[2]),
        "visits": rng.poisson(np.exp(x)).astype(float),
        # It has a point mass on each bound, and one between them.
        "fraction": np.where(noise[4] > 0.7, 0.5, np.clip(0.5 + 0.3 * (x + noise[0]), 0, 1)),
        "linear": 2 * x + 1e-5 * noise[1],
    }
    return pd.DataFrame(columns)


def add_typed_columns(frame):
    """Derive a category, a date and a target that depends on both, from any finite `frame`."""
    codes, days = (1000 * frame["x"] % 12).astype(int), (10 * frame["hour"] % 240).astype(int)
    return frame.assign(
        shop=[f"shop {code}" for code in codes],
        day=pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"),
        sales=np.sin(5 * codes) + 2 * (days % 7 == 3) + np.sin(days / 10) + 1e-3 * frame["z"],
    )


def make_values_of_every_type():
    seed_sequence, random_state = (
        np.random.SeedSequence([2**100, 3]).spawn(2)[1],
        np.random.RandomState(1),
    )
    random_state.standard_normal()
    bit_generators = np.random.PCG64DXSM, np.random.Philox, np.random.SFC64
    return [
        (None, True, 2**70, -0.0, 1e-320, np.inf, np.nan, '\\"[{ é'),
        {0: 1.0, "0": [], (1, 2): (), "npy": "0.npy"},
        range(1, 9, 2),
        [np.float32(0.1), np.float64(2), np.uint8(3), np.True_, np.str_("auto")],
        [np.eye(2, dtype=np.int16), np.array(["a", "bc"]), np.array([None, 360]), np.empty(0)],
        [stats.t, stats.gamma(2, scale=np.float64(3))],
        [
            np.random.default_rng(seed_sequence),
            random_state,
            seed_sequence,
            *(cls(5) for cls in bit_generators),
        ],
    ]


FEATURES = ["x", "hour", "gappy", "constant"]
SMALL_MDN_OPTIONS = {"n_kernels": 2, "n_hidden": 3, "n_networks": 1, "random_state": 0}
MARGINS = {"x": "diffusion", "gappy": "adaptive", "y": stats.norm, "größe": stats.lognorm(0.4)}

# For each fixture file: the estimator, the columns of X and of y, and whether they are passed as
# data frames.
ESTIMATORS = {
    "mdn": (
        MDN(**SMALL_MDN_OPTIONS | {"n_networks": 2}, feature_period={1: 24}),
        FEATURES,
        "rain",
        False,
    ),
    "mdn_coupled": (
        MDN(
            **SMALL_MDN_OPTIONS | {"n_hidden": (3, 2)}, period=[None, 360, None], prediction="mean"
        ),
        FEATURES,
        ["y", "direction", "z"],
        True,
    ),
    "mdn_spherical": (MDN(**SMALL_MDN_OPTIONS, covariance="spherical"), ["x"], ["y", "z"], False),
    "mdn_rounded": (MDN(**SMALL_MDN_OPTIONS, covariance="diag"), ["x"], "rating", False),
    "mdn_without_inputs": (
        MDN(**SMALL_MDN_OPTIONS, regularization="early_stopping"),
        ["constant"],
        "y",
        False,
    ),
    "fixed_kernel": (
        FixedKernelMDN(8, 4, feature_period={"hour": 24}, whiten=True, random_state=0),
        FEATURES,
        "rain",
        True,
    ),
    "fixed_kernel_two_targets": (
        FixedKernelMDN((4, 5), 3, period=(None, 360), random_state=0),
        ["x", "hour"],
        ["y", "direction"],
        False,
    ),
    "fixed_kernel_without_inputs": (
        FixedKernelMDN(6, period=360, random_state=0),
        ["constant"],
        "direction",
        False,
    ),
    "mdn_zero_inflated": (MDN(**SMALL_MDN_OPTIONS), ["x"], "rain", False),
    "mdn_mixed_targets": (
        MDN(**SMALL_MDN_OPTIONS, period={"direction": 360}, bounds={"fraction": (0, 1)}),
        ["x"],
        ["visits", "fraction", "direction", "y"],
        True,
    ),
    "mdn_trend": (MDN(**SMALL_MDN_OPTIONS), ["x", "gappy"], ["linear", "visits"], False),
    "mdn_embeddings": (
        MDN(**SMALL_MDN_OPTIONS | {"n_hidden": 5}),
        ["shop", "day", "gappy"],
        "sales",
        True,
    ),
    "mdn_linear_member": (MDN(random_state=0), ["x"], ["y", "z"], False),
    "fixed_kernel_counts": (
        FixedKernelMDN(8, 3, discrete=True, random_state=0),
        ["x"],
        "visits",
        False,
    ),
    "gmcm": (GMCM(2, marginals=MARGINS, random_state=0), list(MARGINS), None, True),
    "gmcm_plain": (GMCM(random_state=0), ["x", "y", "z"], None, False),
    "gmcm_ranks": (GMCM(2, marginals="ranks", random_state=0), ["rating", "y"], None, False),
    "gmcm_mixed_columns": (GMCM(2, random_state=0), ["y", "rain", "visits"], None, False),
    "gmcm_levels": (GMCM(2, random_state=0), ["y", "shop", "day", "direction"], None, True),
    "gmcm_circular": (GMCM(1, period={1: 360}, random_state=0), ["y", "direction"], None, False),
    "imputer": (GMCMImputer(1, random_state=0), ["x", "gappy"], None, False),
    "kde_point_masses": (DiffusionKDE(), ["fraction"], None, False),
    "kde": (DiffusionKDE(), ["y"], None, True),
    "kde_bounded": (DiffusionKDE((0, 24), adaptive=True), ["hour"], None, False),
}
CASE_NAMES = [*ESTIMATORS, "copula"]
# The cases that have a fixture in the current format. The others have one in an earlier format.
CURRENT_FIXTURE_NAMES = [
    "mdn_zero_inflated",
    "mdn_mixed_targets",
    "mdn_trend",
    "mdn_embeddings",
    "mdn_linear_member",
    "fixed_kernel_counts",
    "gmcm_mixed_columns",
    "gmcm_levels",
    "gmcm_circular",
    "imputer",
    "kde_point_masses",
]


def get_case_parameters(name):
    """Return the saved parameters. In "gmcm_ranks", `marginals` is replaced after the fit."""
    overrides = {"marginals": make_values_of_every_type()} if name == "gmcm_ranks" else {}
    return ESTIMATORS[name][0].get_params() | overrides


def make_fit_arguments(name, frame):
    """Return the positional arguments of the case's `fit` and `score`."""
    if name == "copula":
        return [stats.norm.cdf(frame[["x", "y", "gappy"]])]
    _, *column_sets, uses_frames = ESTIMATORS[name]
    if name in ("mdn_embeddings", "gmcm_levels"):
        frame = add_typed_columns(frame)
    return [
        frame[names] if uses_frames else frame[names].to_numpy() for names in column_sets if names
    ]


@cache
def get_fitted_model(name):
    if name == "copula":
        return GaussianMixtureCopula.fit(*make_fit_arguments(name, make_table()), 2, rng=0)
    template = ESTIMATORS[name][0]
    model = type(template)(**template.get_params()).fit(*make_fit_arguments(name, make_table()))
    if name == "gmcm":
        with config_context(enable_metadata_routing=True):
            model.set_output(transform="pandas").set_fit_request(sample_weight="counts")
    if name == "mdn_zero_inflated":
        with config_context(enable_metadata_routing=True):
            model.set_fit_request(censored=True).set_score_request(censored="is_capped")
    return model.set_params(**get_case_parameters(name))


def make_queries(name, model, frame):
    """Return a dict of calls that are continuous in rounding errors, and a list of other calls.

    The keys of the dict are those of the stored results.
    """
    X, *y = make_fit_arguments(name, frame)
    if name == "copula":
        continuous = {"density": lambda: model.logpdf(X), "posterior": lambda: model.posterior(X)}
        return continuous, [lambda: model.sample(5, rng=0), lambda: model.cdf(X[:1])]
    if name == "imputer":
        return {"imputations": lambda: model.transform(X)}, []
    if name.startswith("kde"):
        continuous = {"density": lambda: model.score_samples(X), "tail": lambda: model.icdf(1e-9)}
        return continuous, _make_summary_queries(lambda: model.distribution_)
    if name.startswith("gmcm"):
        continuous = {
            "uniforms": lambda: model.transform(X),
            "bic": lambda: model.bic(X),
            "posterior": lambda: model.predict_proba(X),
            "median": lambda: model.conditional(X, 0).median(),
        }
        discontinuous = [lambda: model.sample(5, rng=0), lambda: model.impute(X)]
        if name != "gmcm_ranks":
            continuous["density"] = lambda: model.score_samples(X)
            discontinuous += _make_summary_queries(lambda: model.conditional(X[:1], 0))
        return continuous, discontinuous

    def predict_first_target():
        distribution = model.predict_distribution(X)
        return distribution if model.n_targets_ == 1 else distribution.marginal(0)

    distant_X, _ = make_fit_arguments(name, 10 * frame)
    continuous = {
        "density": lambda: model.log_density(X, *y),
        # Many of these values are off the lattice, outside the bounds, or far in a tail.
        "shifted_density": lambda: model.log_density(X, 30 * y[0] - 2.25),
        "extrapolated_density": lambda: model.log_density(distant_X, *y),
        "cdf": lambda: predict_first_target().cdf(0.5),
        "model_variance": lambda: predict_first_target().variance(part="model"),
    }
    return continuous, [
        lambda: model.predict(X),
        lambda: model.predict_quantiles(X, [0.1, 0.9]),
        lambda: model.predict_distribution(X).sample(2, rng=0),
        lambda: model.predict_distribution(X).modes().masses,
        *_make_summary_queries(predict_first_target),
    ]


def _make_summary_queries(get_distribution):
    return [
        lambda: get_distribution().icdf(0.1),
        lambda: get_distribution().mode(),
        lambda: get_distribution().hdr(0.9),
        lambda: get_distribution().crps(0.5),
        lambda: get_distribution().entropy(),
    ]


def compute_predictions(name, model):
    continuous, discontinuous = make_queries(name, model, make_table()[:20])
    return [np.asarray(call()) for call in [*continuous.values(), *discontinuous]]


def save_to_bytes(model):
    save(model, file := BytesIO())
    return file.getvalue()


def save_and_load(model):
    return load(BytesIO(save_to_bytes(model)))


def assert_deep_equal(actual, expected, path="model", *, strict=True):
    """Compare two objects recursively, except for caches. Public values must have equal types."""
    assert not strict or type(actual) is type(expected), path
    if isinstance(actual, np.random.Generator):
        actual, expected = actual.bit_generator, expected.bit_generator
    if isinstance(actual, np.random.BitGenerator):
        actual, expected = [(value.state, value.seed_seq) for value in (actual, expected)]
    elif isinstance(actual, np.random.RandomState):
        actual, expected = actual.get_state(legacy=False), expected.get_state(legacy=False)
    elif isinstance(actual, np.random.SeedSequence):
        actual, expected = actual.state, expected.state
    elif isinstance(actual, stats.rv_continuous):
        actual, expected = actual.name, expected.name
    elif hasattr(actual, "_asdict"):
        actual, expected = actual._asdict(), expected._asdict()
    elif hasattr(actual, "get_metadata_routing") or type(actual).__module__.startswith("mdnreg"):
        actual, expected = _get_uncached_state(actual), _get_uncached_state(expected)
        assert actual.keys() == expected.keys(), path
        for key in actual:
            assert_deep_equal(
                actual[key], expected[key], f"{path}.{key}", strict=strict and key[0] != "_"
            )
        return
    elif hasattr(actual, "dist"):
        actual, expected = [
            (frozen.dist, frozen.args, frozen.kwds) for frozen in (actual, expected)
        ]

    if isinstance(actual, Mapping):
        assert_deep_equal(list(actual.items()), list(expected.items()), path, strict=strict)
    elif isinstance(actual, list | tuple):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_deep_equal(*pair, f"{path}[{index}]", strict=strict)
    elif isinstance(actual, np.ndarray):
        np.testing.assert_array_equal(actual, expected, path, strict=True)
    else:
        assert repr(actual) == repr(expected) or (not strict and actual == expected), path


def _get_uncached_state(instance):
    cls = type(instance)
    attributes = vars(instance).items()
    return {
        name: value
        for name, value in attributes
        if name not in TRAINING_ONLY_ATTRIBUTES
        and not isinstance(getattr(cls, name, None), cached_property)
    }
