"""Densities that a Gaussian cannot describe."""

# SciPy and joblib import these, which fails once the main thread has returned. Importing them now
# lets a thread that outlives it resolve the lazy imports below.
import concurrent.futures.process
import concurrent.futures.thread  # noqa: F401

# Importing scikit-learn takes most of a second, so each name loads when it is first used.
lazy from mdnreg import datasets, distributions, metrics, special
lazy from mdnreg import plot as plot
lazy from mdnreg._gmcm.copula import GaussianMixtureCopula
lazy from mdnreg._gmcm.estimator import GMCM
lazy from mdnreg._gmcm.idr import idr
lazy from mdnreg._gmcm.imputer import GMCMImputer
lazy from mdnreg._margins.diffusion_kde import DiffusionKDE
lazy from mdnreg._mdn.adaptive.estimator import MDN
lazy from mdnreg._mdn.fixed.estimator import FixedKernelMDN
lazy from mdnreg._persistence import load, save
lazy from mdnreg._utils.config import show_config

__version__ = "0.2.0"

# `plot` stays out of `__all__`, which must import without matplotlib.
__all__ = [
    "GMCM",
    "MDN",
    "DiffusionKDE",
    "FixedKernelMDN",
    "GMCMImputer",
    "GaussianMixtureCopula",
    "datasets",
    "distributions",
    "idr",
    "load",
    "metrics",
    "save",
    "show_config",
    "special",
]


def __dir__() -> list[str]:
    """Omit `plot`, so that `help(mdnreg)` does not import matplotlib."""
    return [*__all__, "__version__"]
