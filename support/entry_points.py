"""Tables of the public entry points, which parametrize the input and process isolation tests.

`FITS` wraps every fitting routine in one interface. Each takes a table whose last column depends on
the others. `CALLS` contains every public call, with valid arguments.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np
import pytest
from scipy import stats

from mdnreg import (
    GMCM,
    MDN,
    DiffusionKDE,
    FixedKernelMDN,
    GaussianMixtureCopula,
    GMCMImputer,
    datasets,
    idr,
    metrics,
    special,
)
from mdnreg.distributions import JointMixture, Mixture


def make_sine_table(n_rows, seed):
    """Return two uniform features and the target sin(2 x0) + 0.5 x1 + N(0, 0.2**2), as columns."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (n_rows, 2))
    return np.c_[X, np.sin(2 * X[:, 0]) + 0.5 * X[:, 1] + rng.normal(0, 0.2, n_rows)]


TRAIN, TEST = make_sine_table(1000, 0), make_sine_table(2000, 1)
SMALL = TRAIN[:120]

# Monotone maps from the target of a sine table to each kind of constrained target.
TARGET_KINDS = {
    "zero-inflated": lambda y: np.expm1(np.maximum(y, 0)),
    "counts": lambda y: np.floor(np.exp(y)),
}


def convert_target(kind, table):
    return np.c_[table[:, :-1], TARGET_KINDS[kind](table[:, -1])]


def to_uniforms(table):
    """Return each column's ranks, scaled into (0, 1). NaN remains NaN."""
    ranks = stats.rankdata(table, axis=0, nan_policy="omit")
    return ranks / (np.count_nonzero(~np.isnan(table), axis=0) + 1)


class FitEntry:
    """Adapts an estimator class or a fitting function, `factory`, to tables."""

    # The columns of a table whose density the model estimates.
    density_columns = slice(-1, None)

    def __init__(self, factory, **options):
        self.factory, self.options = factory, options

    def make_estimator(self, **options):
        return self.factory(**self.options | options)

    def fit(self, table, sample_weight=None, groups=None, **options):
        estimator = self.make_estimator(**options)
        arguments = self.make_arguments(table)
        return estimator.fit(**arguments, sample_weight=sample_weight, groups=groups)

    def log_density(self, model, table):
        return model.score_samples(**self.make_arguments(table))

    def score(self, model, table=TEST):
        return self.log_density(model, table).mean()

    @property
    def model(self):
        """The model fitted to `TRAIN`, which is shared by all tests."""
        return _get_fitted_model(self)

    @property
    def baseline_score(self):
        """The score of `model` on `TEST`."""
        return self.score(self.model)


@cache
def _get_fitted_model(entry):
    return entry.fit(TRAIN)


@cache
def get_constrained_model(entry, kind):
    """Return the shared model of one of `TARGET_KINDS`."""
    return entry.fit(convert_target(kind, TRAIN[:400]))


@cache
def get_mixed_model():
    """Return the shared model of a zero-inflated target and a count."""
    y = np.c_[TARGET_KINDS["zero-inflated"](SMALL[:, 2]), TARGET_KINDS["counts"](SMALL[:, 1])]
    return NETWORKS["MDN"].make_estimator().fit(SMALL[:, :1], y)


class NetworkEntry(FitEntry):
    def make_arguments(self, table):
        return {"X": table[:, :-1], "y": table[:, -1]}

    def log_density(self, model, table):
        return model.log_density(**self.make_arguments(table))

    def predict_last_column(self, model, table):
        return model.predict_distribution(table[:, :-1])

    def compute_scale_invariants(self, model, table):
        return self.predict_last_column(model, table).weights


class JointEntry(FitEntry):
    density_columns = slice(None)

    def make_arguments(self, table):
        return {"X": table}

    def predict_last_column(self, model, table):
        return model.conditional(table, -1)

    def compute_scale_invariants(self, model, table):
        return model.copula_.covariances


class MarginEntry(FitEntry):
    def make_arguments(self, table):
        return {"X": table[:, -1]}

    def predict_last_column(self, model, table):
        return model.distribution_

    def compute_scale_invariants(self, model, table):
        return model.cdf(table[:, -1])


class CopulaEntry(FitEntry):
    def make_arguments(self, table):
        return {"u": to_uniforms(table)}

    def fit(self, table, sample_weight=None, **options):
        options = self.options | options
        return self.factory(to_uniforms(table), sample_weight=sample_weight, **options)

    def log_density(self, model, table):
        return model.logpdf(to_uniforms(table))


class IdrEntry(FitEntry):
    """`idr` returns no density, so `log_density` returns the local IDR of the training rows."""

    def make_arguments(self, table):
        return {"scores": table}

    def fit(self, table, **options):
        return self.factory(table, **self.options | options)

    def log_density(self, model, table):
        return model.local_idr


NETWORKS = {
    "MDN": NetworkEntry(MDN, random_state=0),
    "FixedKernelMDN": NetworkEntry(FixedKernelMDN, random_state=0),
}
JOINT = {"GMCM": JointEntry(GMCM, random_state=0)}
MARGINS = {
    "KDE": MarginEntry(DiffusionKDE),
    "adaptiveKDE": MarginEntry(DiffusionKDE, adaptive=True),
}
COPULA = {"copula": CopulaEntry(GaussianMixtureCopula.fit, rng=0)}
IDR = {"idr": IdrEntry(idr, higher_is_stronger=True)}
CONDITIONALS = NETWORKS | JOINT
ESTIMATORS = CONDITIONALS | MARGINS
DENSITIES = ESTIMATORS | COPULA
FITS = DENSITIES | IDR


@dataclass(frozen=True)
class Call:
    """A function and its array arguments, whose values are exactly representable in float32.

    `row_arguments` names the arguments that have one entry for each row of the result.
    `nullable_arguments` names those in which NaN is a valid missing value.
    """

    function: Callable
    arguments: dict = field(default_factory=dict)
    row_arguments: tuple = ()
    nullable_arguments: tuple = ()

    def __call__(self, **overrides):
        return self.function(**self.arguments | overrides)


N_ROWS = 12
INTEGER_TABLE = np.rint(40 * TRAIN[:60])
POINTS = np.rint(2 * TEST[:N_ROWS])
LEVELS = np.random.default_rng(0).integers(1, 64, (N_ROWS, 3)) / 64
WEIGHTS = {"sample_weight": LEVELS[:, 0]}
CENSORED = {"censored": np.arange(N_ROWS) % 3 - 1.0}
MIXTURE_PARAMETERS = {
    "weights": np.c_[LEVELS[:, 0], 1 - LEVELS[:, 0]],
    "means": np.tile([-30.0, 1], (N_ROWS, 1)),
    "scales": np.tile([1.0, 2], (N_ROWS, 1)),
}
JOINT_MIXTURE_PARAMETERS = MIXTURE_PARAMETERS | {
    key: np.dstack([MIXTURE_PARAMETERS[key]] * 2) for key in ("means", "scales")
}
COPULA_PARAMETERS = {
    "weights": np.array([0.25, 0.75]),
    "means": POINTS[:2],
    "covariances": np.stack([np.eye(3), np.eye(3) + 1]),
}


def _fit_and_evaluate(entry, **arguments):
    """Fit to `arguments`, which represent `INTEGER_TABLE`, and return its log densities."""
    options = {key: arguments.pop(key) for key in arguments.keys() & {"sample_weight", "censored"}}
    if entry in ESTIMATORS.values():
        model = entry.make_estimator().fit(*arguments.values(), **options)
        vars(model).pop("feature_names_in_", None)
    else:
        model = entry.factory(*arguments.values(), **entry.options, **options)
    return entry.log_density(model, INTEGER_TABLE)


def _generate_fit_calls():
    for name, entry in FITS.items():
        arguments = entry.make_arguments(INTEGER_TABLE)
        if name in COPULA:
            arguments = {"u": np.rint(1024 * arguments["u"]) / 1024}
        nullable = () if name in MARGINS else tuple(arguments)[:1]
        if name not in IDR:
            arguments["sample_weight"] = 1 + np.arange(len(INTEGER_TABLE)) % 2.0
        function = partial(_fit_and_evaluate, entry)
        yield f"{name}.fit", Call(function, arguments, nullable_arguments=nullable)
    # Both networks validate `censored` in their base class, so the faster one stands for both.
    entry, flags = NETWORKS["FixedKernelMDN"], np.resize([0.0, 1, 0, 0, -1, 0], len(INTEGER_TABLE))
    arguments = entry.make_arguments(INTEGER_TABLE) | {"censored": flags}
    function = partial(_fit_and_evaluate, entry)
    yield "censored FixedKernelMDN.fit", Call(function, arguments, nullable_arguments=("X",))


def _generate_method_calls(
    label, get_instance, method_names, arguments=None, *, by_row=True, nullable=(), **options
):
    """Yield a call of each method. `get_instance` runs only when a call is made, as it may fit."""

    def call_method(method_name, **arrays):
        keywords = {key: arrays.pop(key) for key in arrays.keys() & {"censored"}}
        return getattr(get_instance(), method_name)(*arrays.values(), **keywords, **options)

    arguments = arguments or {}
    row_arguments = tuple(arguments) if by_row else ()
    nullable = nullable if arguments else ()
    for name in method_names.split():
        call = Call(partial(call_method, name), arguments, row_arguments, nullable)
        yield f"{label}.{name}", call


def _call_gmcm(method_name, *arguments, **keywords):
    return getattr(JOINT["GMCM"].model, method_name)(*arguments, **keywords)


@cache
def get_imputer():
    return GMCMImputer(1, random_state=0).fit(TRAIN)


def _generate_estimator_calls():
    X, y = POINTS[:, :2], POINTS[:, 2]
    for name, entry in NETWORKS.items():
        make_calls = partial(_generate_method_calls, name, partial(_get_fitted_model, entry))
        yield from make_calls("predict", {"X": X})
        yield from make_calls("log_density", {"X": X, "y": y})
        yield from make_calls("score", {"X": X, "y": y} | WEIGHTS, by_row=False)
        yield from make_calls("predict_quantiles", {"X": X}, levels=[0.1, 0.9])
        for kind in TARGET_KINDS:
            get_model = partial(get_constrained_model, entry, kind)
            make_calls = partial(_generate_method_calls, f"{kind} {name}", get_model)
            yield from make_calls("predict", {"X": X})
            yield from make_calls("predict_quantiles", {"X": X}, levels=[0.1, 0.9])
            yield from make_calls("log_density", {"X": X, "y": y})
        get_model = partial(get_constrained_model, entry, "zero-inflated")
        make_calls = partial(_generate_method_calls, f"censored {name}", get_model)
        yield from make_calls("log_density", {"X": X, "y": y} | CENSORED)
        yield from make_calls("score", {"X": X, "y": y} | WEIGHTS | CENSORED, by_row=False)
    make_calls = partial(_generate_method_calls, "mixed MDN", get_mixed_model)
    yield from make_calls("predict", {"X": X[:, :1]})
    yield from make_calls("predict_quantiles", {"X": X[:, :1]}, levels=[0.1, 0.9])
    yield from make_calls("log_density", {"X": X[:, :1], "y": POINTS[:, 1:]})
    for kind in TARGET_KINDS:
        get_model = partial(get_constrained_model, JOINT["GMCM"], kind)
        make_calls = partial(_generate_method_calls, f"{kind} GMCM", get_model, nullable=("X",))
        yield from make_calls("score_samples predict_proba transform cdf impute", {"X": POINTS})
        yield from make_calls("ccdf anomaly_score quantile_residuals", {"X": POINTS})
        yield from make_calls("inverse_transform inverse_rosenblatt", {"X": LEVELS})
        yield from make_calls("sample", n_samples=50, rng=0)
    make_calls = partial(
        _generate_method_calls, "GMCM", lambda: JOINT["GMCM"].model, nullable=("X",)
    )
    yield from make_calls("score_samples predict predict_proba transform cdf impute", {"X": POINTS})
    yield from make_calls("anomaly_score conditional_cdf quantile_residuals", {"X": POINTS})
    yield from make_calls("ccdf rosenblatt", {"X": POINTS})
    yield from make_calls("inverse_rosenblatt", {"X": LEVELS})
    yield from make_calls("score bic aic", {"X": POINTS}, by_row=False)
    yield from make_calls("inverse_transform", {"X": LEVELS})
    yield from make_calls("sample", n_samples=50, rng=0)
    sample_given = partial(_call_gmcm, "sample", 50, rng=0)
    yield (
        "GMCM.sample(given)",
        Call(sample_given, {"given": np.clip(POINTS[:1], -1, 1)}, (), ("given",)),
    )
    impute_draws = partial(_call_gmcm, "impute", n_draws=2, rng=0)
    yield "GMCM.impute(n_draws)", Call(impute_draws, {"X": POINTS}, (), ("X",))
    yield from _generate_method_calls(
        "GMCMImputer", get_imputer, "transform", {"X": POINTS}, nullable=("X",)
    )
    for name, entry in MARGINS.items():
        make_calls = partial(_generate_method_calls, name, partial(_get_fitted_model, entry))
        yield from make_calls("score_samples", {"X": y})
        yield from make_calls("score", {"X": y}, by_row=False)
        yield from make_calls("sample", n=50, rng=0)
    make_calls = partial(
        _generate_method_calls, "copula", lambda: COPULA["copula"].model, nullable=("u",)
    )
    yield from make_calls("logpdf pdf cdf ccdf latent posterior", {"u": LEVELS})
    yield from make_calls("sample", n=50, rng=0)


# A factory for each kind of univariate distribution.
DISTRIBUTIONS = {
    "Mixture": lambda: Mixture(**MIXTURE_PARAMETERS),
    "circular": lambda: Mixture(**MIXTURE_PARAMETERS, period=360),
    **{
        f"{name}'s": lambda entry=entry: entry.predict_last_column(entry.model, TEST[:N_ROWS])
        for name, entry in ESTIMATORS.items()
    },
}


def _predict_constrained_target(entry, kind):
    table = convert_target(kind, TEST[:N_ROWS])
    return entry.predict_last_column(get_constrained_model(entry, kind), table)


# The same for distributions that have bounds, and point masses or discrete values.
CONSTRAINED_DISTRIBUTIONS = {
    f"{kind} {name}'s": partial(_predict_constrained_target, entry, kind)
    for kind in TARGET_KINDS
    for name, entry in (CONDITIONALS | {"KDE": MARGINS["KDE"]}).items()
}


def _compute_conditional_mean(get_distribution, given):
    return get_distribution().conditional({0: given}).mean()


def _compute_product_mean(get_distribution):
    """Return the mean of the distribution's product with a prior of one kernel."""
    distribution = get_distribution()
    prior_class = JointMixture if isinstance(distribution.period, tuple) else Mixture
    means = np.ones(distribution.means.shape[2:])
    return distribution.multiply(prior_class(1, means, 2, period=distribution.period)).mean()


def _generate_distribution_calls():
    for name, get_distribution in (DISTRIBUTIONS | CONSTRAINED_DISTRIBUTIONS).items():
        by_row = name.endswith("KDE's")
        make_calls = partial(_generate_method_calls, name, get_distribution, by_row=by_row)
        yield from make_calls("pdf logpdf cdf ccdf logcdf logccdf crps", {"y": 30 * POINTS[:, 2]})
        yield from make_calls("pmf", {"y": POINTS[:, 2]})
        if name != "circular":
            yield from make_calls("tail_mean", {"u": LEVELS[:, 0]})
        yield from make_calls("support")
        yield from make_calls("icdf iccdf", {"u": LEVELS[:, 0]})
        yield from make_calls("interval", {"coverage": LEVELS[:, 0]}, by_row=False)
        yield from make_calls("hdr", coverage=0.9)
        yield from make_calls("mean median mode modes variance standard_deviation entropy")
        yield from make_calls("sample", shape=5, rng=0)
    make_joint_mixture = partial(JointMixture, **JOINT_MIXTURE_PARAMETERS, period=[None, 360])
    make_calls = partial(_generate_method_calls, "JointMixture", make_joint_mixture)
    yield from make_calls("pdf logpdf responsibilities", {"y": 30 * POINTS[:, :2]}, by_row=False)
    yield from make_calls("mean mode modes covariance variance")
    yield from make_calls("sample", shape=5, rng=0)
    make_calls = partial(
        _generate_method_calls,
        "JointWarped",
        lambda: get_mixed_model().predict_distribution(TEST[:N_ROWS, :1]),
    )
    yield from make_calls("pdf logpdf responsibilities", {"y": POINTS[:, :2]}, by_row=False)
    yield from make_calls("mean mode modes covariance variance")
    yield from make_calls("sample", shape=5, rng=0)
    for name, get_distribution in {
        "JointMixture": make_joint_mixture,
        "JointWarped": lambda: get_mixed_model().predict_distribution(TEST[:N_ROWS, :1]),
    }.items():
        yield f"{name}.marginal", Call(lambda get=get_distribution: get().marginal([1, 0]).mean())
        function = partial(_compute_conditional_mean, get_distribution)
        yield f"{name}.conditional", Call(function, {"given": np.abs(POINTS[:, 2])})
        yield f"{name}.multiply", Call(partial(_compute_product_mean, get_distribution))
    for name in "Mixture", "circular", "zero-inflated MDN's", "counts MDN's":
        get_distribution = (DISTRIBUTIONS | CONSTRAINED_DISTRIBUTIONS)[name]
        yield f"{name}.multiply", Call(partial(_compute_product_mean, get_distribution))
    yield (
        "Mixture.average",
        Call(
            lambda sample_weight: DISTRIBUTIONS["Mixture"]().average(sample_weight).mean(), WEIGHTS
        ),
    )
    for name, function, parameters in [
        ("Mixture", lambda **arrays: Mixture(**arrays).median(), MIXTURE_PARAMETERS),
        ("JointMixture", lambda **arrays: JointMixture(**arrays).mode(), JOINT_MIXTURE_PARAMETERS),
    ]:
        yield name, Call(function, parameters, tuple(parameters))
    yield (
        "copula",
        Call(lambda **arrays: GaussianMixtureCopula(**arrays).logpdf(LEVELS), COPULA_PARAMETERS),
    )


def _generate_function_calls():
    y, values = POINTS[:, 2], np.array([1.0, 2, 3])
    network = {"weights": POINTS[:3, :2], "basis": POINTS[:, :2], "densities": LEVELS}
    wind = {"speed": 10 + y, "direction": 100 * y, "incidence": 30 + y}
    # `row_arguments` of None stands for all the arguments.
    for function, arguments, row_arguments in [
        (special.gaussian_log_kernels, {"y": y, "means": values, "scales": values}, ["y"]),
        (special.circular_log_kernels, {"y": y, "means": values, "concentrations": values}, ["y"]),
        (special.posteriors, {"logits": 400 * POINTS, "log_kernels": -POINTS}, None),
        (special.loss_and_gradient, network | WEIGHTS, []),
        (special.block_hessian, network | WEIGHTS, []),
        (special.hessian_product, network | {"direction": POINTS[3:6, :2]}, []),
        (partial(special.effective_parameters, alpha=1), {"hessian": np.eye(3) + 1}, []),
        (special.mixture_cdf, {"y": y} | MIXTURE_PARAMETERS, None),
        (special.mixture_icdf, {"u": LEVELS[:, 0]} | MIXTURE_PARAMETERS, None),
        (special.copula_log_density, {"u": LEVELS} | COPULA_PARAMETERS, ["u"]),
        (datasets.cmod5n, wind, None),
        (datasets.scatterometer_triplet, wind, None),
        (partial(datasets.make_inverse_sine, rng=0), {}, []),
        (partial(datasets.make_scatterometer, rng=0), {}, []),
    ]:
        name = getattr(function, "func", function).__name__
        nullable = ("u",) if function is special.copula_log_density else ()
        row_arguments = tuple(arguments if row_arguments is None else row_arguments)
        yield name, Call(function, arguments, row_arguments, nullable)


# For each kind of model that `metrics` and `plot` accept: its factory, its data and its options.
METRIC_MODELS = {
    **{
        name: (partial(_get_fitted_model, entry), {"X": POINTS[:, :2], "y": POINTS[:, 2]}, {})
        for name, entry in NETWORKS.items()
    },
    **{
        kind: (
            partial(get_constrained_model, NETWORKS["MDN"], kind),
            {"X": POINTS[:, :2], "y": POINTS[:, 2]},
            {},
        )
        for kind in TARGET_KINDS
    },
    "GMCM": (lambda: JOINT["GMCM"].model, {"X": POINTS}, {"target": 0}),
    "KDE": (lambda: MARGINS["KDE"].model, {"X": POINTS[:, 2]}, {}),
    "circular": (DISTRIBUTIONS["circular"], {"y": 30 * POINTS[:, 2]}, {}),
}
JOINT_METRIC_MODELS = {
    "two targets": (get_mixed_model, {"X": POINTS[:, :1], "y": np.abs(POINTS[:, 1:])}, {})
}


def make_metric_call(
    function, model_name, extra_arrays=None, *, by_row=False, nullable=(), **options
):
    """Return the `Call` of `function(model, X, y, ...)` on one of `METRIC_MODELS`."""
    get_model, data, model_options = (METRIC_MODELS | JOINT_METRIC_MODELS)[model_name]

    def call_function(**arrays):
        positional = [arrays.pop(key) for key in data]
        return function(get_model(), *positional, **arrays, **model_options, **options)

    return Call(call_function, data | (extra_arrays or {}), tuple(data) if by_row else (), nullable)


def _generate_metric_calls():
    for model in METRIC_MODELS:
        by_row = model != "circular"
        for name, call in {
            "log_score": make_metric_call(metrics.log_score, model, by_row=by_row, resolution=0.5),
            "crps": make_metric_call(metrics.crps, model, by_row=by_row, resolution=0.5),
            "pit": make_metric_call(metrics.pit, model, rng=0),
            "coverage": make_metric_call(metrics.coverage, model, WEIGHTS, region="hdr"),
        }.items():
            yield f"metrics.{name} of {model}", call
    yield "metrics.joint_coverage", make_metric_call(metrics.joint_coverage, "two targets", WEIGHTS)
    yield "metrics.calibration_error", make_metric_call(metrics.calibration_error, "MDN", WEIGHTS)
    yield "metrics.Scorer", make_metric_call(metrics.Scorer("neg_crps"), "MDN", WEIGHTS)
    for name, entry in ESTIMATORS.items():
        yield f"{name}.summary", Call(lambda entry=entry: entry.model.summary())


CALLS = dict(
    [
        *_generate_fit_calls(),
        *_generate_estimator_calls(),
        *_generate_distribution_calls(),
        *_generate_function_calls(),
        *_generate_metric_calls(),
    ]
)


def parametrize_over(cases, argument_name="entry"):
    """Parametrize a test over the values of the dict `cases`, with its keys as test IDs."""
    return pytest.mark.parametrize(argument_name, cases.values(), ids=cases)


def flatten_result(result):
    """Concatenate an array, or a tuple of arrays, into one vector."""
    parts = result if isinstance(result, tuple) else [result]
    return np.concatenate([np.ravel(part) for part in parts])
