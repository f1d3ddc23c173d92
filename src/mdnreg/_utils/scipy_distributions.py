"""SciPy's two kinds of univariate distribution: frozen ones, and random variables.

A frozen distribution is ``scipy.stats.gamma(2.0)``, and a random variable is ``stats.Normal()``,
the result of ``stats.make_distribution``, a transformation of those, or a ``stats.Mixture``.
"""

from functools import partial
from typing import Any

lazy from scipy import stats

# The methods of a random variable that have another name in a frozen distribution.
FROZEN_METHOD_NAMES = {"icdf": "ppf", "iccdf": "isf", "ccdf": "sf", "logccdf": "logsf"}


def is_random_variable(value: Any) -> bool:
    # SciPy does not export their base class.
    return _is_from_scipy(value) and hasattr(value, "iccdf")


def is_scipy_family(value: Any) -> bool:
    return _is_from_scipy(value) and isinstance(value, stats.rv_continuous | stats.rv_discrete)


def is_scipy_distribution(value: Any) -> bool:
    """Return whether `value` is a univariate distribution that has no free parameter."""
    if is_scipy_family(value):
        # These two are defined by their data, and need not be frozen.
        return isinstance(value, stats.rv_histogram) or hasattr(value, "xk")
    return is_random_variable(value) or is_scipy_family(getattr(value, "dist", None))


def is_discrete(distribution: Any) -> bool:
    if is_random_variable(distribution):
        return any(cls.__name__ == "DiscreteDistribution" for cls in type(distribution).__mro__)
    return isinstance(getattr(distribution, "dist", distribution), stats.rv_discrete)


def is_multivariate_normal(value: Any) -> bool:
    return _is_from_scipy(value) and isinstance(value, type(stats.multivariate_normal()))


def format_scipy_name(distribution: Any) -> str:
    """Return the name of the family of a family, a frozen distribution or a random variable."""
    family = getattr(distribution, "dist", distribution)
    name = getattr(family, "name", None)
    return type(family).__name__ if name in (None, "Distribution") else name


def get_method(distribution: Any, name: str, *parameters: float) -> Any:
    """Return the method that a random variable calls `name`. A family needs its `parameters`."""
    if is_random_variable(distribution):
        return getattr(distribution, name)
    method = getattr(distribution, FROZEN_METHOD_NAMES.get(name, name))
    return partial(_call_with_parameters, method, parameters)


def restore_normals(distribution: Any) -> Any:
    """Repair, in place, each ``stats.Normal(mu=, sigma=)`` in a copied or unpickled distribution.

    In SciPy 1.18, such a copy keeps its parameters but has the class of the standard normal, which
    ignores them. `sklearn.clone` copies every parameter of an estimator.
    """
    if is_random_variable(distribution):
        state = vars(distribution)
        if type(distribution) is type(stats.Normal()) and state.get("_parameters"):
            distribution.__class__ = stats.Normal
        for value in state.values():
            for component in value if isinstance(value, list | tuple) else [value]:
                restore_normals(component)
    return distribution


def _call_with_parameters(method: Any, parameters: tuple[float, ...], *arguments: Any) -> Any:
    return method(*arguments, *parameters)


def _is_from_scipy(value: Any) -> bool:
    """Return whether the class of `value` is or extends one of `scipy.stats`, without an import."""
    return any(cls.__module__.startswith("scipy.stats") for cls in type(value).__mro__)
