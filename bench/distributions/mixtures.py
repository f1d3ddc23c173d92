"""Benchmark distributions, from fitted models and from arrays, each with target values."""

from functools import cache

import numpy as np

from mdnreg import GMCM, MDN, FixedKernelMDN
from mdnreg.datasets import make_inverse_sine, make_scatterometer
from mdnreg.distributions import JointMixture, Mixture

OPTIONS = {"n_threads": 1, "random_state": 0}


def make_speed_and_direction(n_rows, rng):
    return make_scatterometer(n_rows, with_speed=True, rng=rng)


def make_speeds(n_rows, rng):
    X, y = make_speed_and_direction(n_rows, rng)
    return X, y[:, 0]


@cache
def fit_estimator(estimator_class, make_dataset, period):
    """Fit plain mixtures. bench/mdn/test_targets.py times the transformed ones against them."""
    estimator = estimator_class(period=period, target_transform=None, **OPTIONS)
    return estimator.fit(*make_dataset(1000, rng=0))


def make_prediction_factory(estimator_class, make_dataset, period=None):
    """Return a factory of the predictive distributions of a fitted estimator."""

    def build_case(n_rows):
        X, y = make_dataset(n_rows, rng=1)
        return fit_estimator(estimator_class, make_dataset, period).predict_distribution(X), y

    return build_case


@cache
def fit_gmcm():
    return GMCM(n_components=5, **OPTIONS).fit(np.column_stack(make_speeds(2000, 0)))


def make_conditional(n_rows):
    X, y = make_speeds(n_rows, 1)
    return fit_gmcm().conditional(np.column_stack([X, y]), 4), y


def make_mixture_factory(n_kernels, *target_shape):
    """Return a factory of mixtures with overlapping kernels, stored in row-major arrays."""

    def build_case(n_rows):
        rng, shape = np.random.default_rng(0), (n_rows, n_kernels, *target_shape)
        weights = rng.dirichlet(np.ones(n_kernels), n_rows)
        mixture_class = JointMixture if target_shape else Mixture
        dist = mixture_class(
            weights, rng.normal(0, 2, shape), rng.uniform(0.3, 1.5, shape), n_threads=1
        )
        return dist, rng.normal(0, 2, (n_rows, *target_shape))

    return build_case


ONE_TARGET = {
    "3 kernels": make_mixture_factory(3),
    "12 kernels": make_mixture_factory(12),
    "MDN": make_prediction_factory(MDN, make_inverse_sine),
    "FixedKernelMDN": make_prediction_factory(FixedKernelMDN, make_inverse_sine),
    "circular MDN": make_prediction_factory(MDN, make_scatterometer, 360),
    "circular FixedKernelMDN": make_prediction_factory(FixedKernelMDN, make_scatterometer, 360),
    "GMCM conditional": make_conditional,
}
SEVERAL_TARGETS = {
    "MDN of 2 targets": make_prediction_factory(MDN, make_speed_and_direction, (None, 360)),
    "5 kernels of 20 targets": make_mixture_factory(5, 20),
}
