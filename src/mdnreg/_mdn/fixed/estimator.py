"""The estimator for the network of Hjorth and Nabney (1999)."""

from typing import Any, cast

import numpy as np

from mdnreg._mdn.background import add_edge_kernel
from mdnreg._mdn.base import BaseMDN
from mdnreg._mdn.context import FittedModel, TrainingContext
from mdnreg._mdn.fixed import defaults
from mdnreg._mdn.fixed.model import FixedKernelNetwork
from mdnreg._mdn.fixed.search_space import WHITENED_METRIC, Hyperparameters
from mdnreg._mdn.fixed.training import TrainingConfig, train_network
from mdnreg._mdn.targets import Targets
from mdnreg._utils.checks import (
    broadcast_to_columns,
    check_auto,
    check_choice,
    check_number,
    check_positive,
    is_auto,
)
from mdnreg._utils.summary import summarize_fixed_kernel_mdn
from mdnreg._utils.types import Array


class FixedKernelMDN(BaseMDN):
    """A conditional density on a grid of fixed kernels, regularised by the evidence.

    A radial basis function network gives the kernels' mixing coefficients. The density can take
    any shape that the grid resolves, with any number of modes, for one or two targets.

    Parameters
    ----------
    n_kernels : int, one int per target, or "auto"
        The number of kernels along each target. An explicit number is spaced uniformly; "auto"
        may also adapt the spacing to the density of the target.
    n_centers : int or "auto"
        The number of radial basis functions.
    period : float, one entry per target, or None
        The period of a circular target, such as 360.
    feature_period : one entry per feature, dict from column to period, or None
        The periods of circular features.
    categorical_features : "from_dtype", None, or a list of names, indices or booleans
        The columns whose values are labels. "from_dtype" selects those that hold strings or have a
        category dtype. A list of booleans has one entry per feature, and None selects no column.
    resolution : float, one entry per target, "auto" or None
        The spacing to which the target was rounded. It sets a minimum kernel scale, which prevents
        a spike on each rounded value.
    bounds : (low, high), one pair per target, "auto" or None
        The range of possible values. Either end may be None. "auto" infers bounds from the data.
    discrete : bool, one entry per target, or "auto"
        Whether only multiples of the resolution can occur, as for counts and ratings.
    target_transform : "auto" or None, or one entry per target
        "auto" fits on a latent scale, which respects bounds, point masses and discrete values, and
        whose shape the evidence chooses. None fits a plain mixture on the given scale.
    weight_type : {"auto", "relative", "frequency"}
        "frequency" takes `sample_weight` and duplicate rows as counts of independent rows.
        "relative" ignores the scale of the weights. "auto" takes integer weights and duplicates as
        counts only if independent rows could tie that often.
    regularization : {"evidence", "evidence_bfgs", "evidence_approx", "early_stopping"} or float
        How alpha is set: from the Hessian (eq. 12), from the quasi-Newton estimate of its inverse,
        from the number of weights (eq. 14), not at all, or to the given value.
    kernel_smoothness : float or "auto"
        The distance, in kernel spacings, over which the prior correlates the kernels' weights.
        0 is the paper's prior.
    basis_width : float or "auto"
        Width of the basis functions, relative to the spread of the inputs.
    whiten : bool or "auto"
        Whether the inputs are decorrelated before distances are computed. "auto" also tries
        supervised metrics, which ignore irrelevant features.
    solver : {"newton", "bfgs"}
        Damped Newton or quasi-Newton steps. "evidence_bfgs" and "early_stopping" are defined by
        quasi-Newton steps, and always use "bfgs".
    reestimate_every : int or "auto"
        Steps between updates of alpha, or between checks for early stopping. "auto" is 3 Newton
        steps, or the paper's quasi-Newton intervals.
    validation_fraction : float
        The fraction of rows that early stopping holds out.
    prediction : {"mode", "mean", "median", "kernel"}
        The statistic that `predict` returns. "kernel" is the mean of the kernel with the largest
        mixing coefficient.
    max_iter : int
        The maximum number of optimiser steps in the final fit.
    tol : float
        Training ends when neither a step nor a new alpha gains this many nats per row. Above
        20,000 rows it is multiplied by sqrt(n_samples / 100), except for "evidence_bfgs" and
        "early_stopping".
    random_state : int, Generator, RandomState or None
        Seeds the centres and any sampling of rows.
    n_threads : int or None
        None uses every core available to the process, up to OMP_NUM_THREADS. Results do not
        depend on the number of threads.
    verbose : bool
        Show a progress bar.

    Attributes
    ----------
    effective_sample_size_ : float
        The number of independent rows that the data are worth, given their weights, duplicates,
        groups and order.
    alpha_ : float
        The precision of the prior on the weights; 0 for early stopping.
    gamma_ : float
        The number of well-determined weights, as `regularization` estimates it; NaN for early
        stopping.
    log_evidence_ : float
        Laplace's approximation to log p(y | X); NaN for the methods that compute no Hessian.
    history_ : dict of arrays
        "iteration", "nll", "alpha", "gamma" and "log_evidence" at each round of the final fit.
        Early stopping has "validation_nll" in place of the last two.
    supervised_metric_ : bool
        Whether distances are measured in a metric that was fitted to the targets.
    converged_ : bool
    n_iter_, n_features_in_, n_targets_ : int
    point_masses_ : list of ndarray
        For each target, the values that have a dedicated narrow kernel.
    feature_names_in_, target_names_in_ : ndarray of str
        Only if the columns had names.
    n_kernels_, n_centers_, n_weights_, kernel_smoothness_, basis_width_, whiten_, resolution_
        The settings that were used. With two targets, those of the kernels have two entries.

    Examples
    --------
    >>> from mdnreg.datasets import make_inverse_sine
    >>> X, y = make_inverse_sine(1000, rng=0)
    >>> model = FixedKernelMDN(random_state=0).fit(X, y)
    >>> modes = model.predict_distribution([[0.5]]).modes().locations
    >>> np.sort(modes).round(1)
    array([[0.2, 0.5, 0.8]])
    """

    _has_adaptive_kernels = False

    def __init__(
        self,
        n_kernels: Any = "auto",
        n_centers: int | str = "auto",
        *,
        period: Any = None,
        feature_period: Any = None,
        categorical_features: Any = "from_dtype",
        resolution: Any = "auto",
        bounds: Any = "auto",
        discrete: Any = "auto",
        target_transform: Any = "auto",
        weight_type: str = "auto",
        regularization: str | float = "evidence",
        kernel_smoothness: float | str = "auto",
        basis_width: float | str = "auto",
        whiten: bool | str = "auto",
        solver: str = "newton",
        reestimate_every: int | str = "auto",
        validation_fraction: float = 0.2,
        prediction: str = "mode",
        max_iter: int = 2000,
        tol: float = 1e-6,
        random_state: Any = None,
        n_threads: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_kernels = n_kernels
        self.n_centers = n_centers
        self.period = period
        self.feature_period = feature_period
        self.categorical_features = categorical_features
        self.resolution = resolution
        self.bounds = bounds
        self.discrete = discrete
        self.target_transform = target_transform
        self.weight_type = weight_type
        self.regularization = regularization
        self.kernel_smoothness = kernel_smoothness
        self.basis_width = basis_width
        self.whiten = whiten
        self.solver = solver
        self.reestimate_every = reestimate_every
        self.validation_fraction = validation_fraction
        self.prediction = prediction
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.n_threads = n_threads
        self.verbose = verbose

    @property
    def supervised_metric_(self) -> bool:
        """Whether the basis measures distances in a metric that was fitted to the targets."""
        return cast(FixedKernelNetwork, self._predictor.model).basis.is_supervised

    def summary(self) -> str:
        """Describe the selected settings, the effective number of weights, and convergence."""
        return summarize_fixed_kernel_mdn(self)

    def _fit_model(self, context: TrainingContext) -> FittedModel:
        hyperparameters = self._check_hyperparameters(len(context.targets))
        config = self._check_training_config()
        network, settings, state = train_network(context, hyperparameters, config)
        history = self._build_history(state.history, context)
        self.history_ = {key: values.reshape(-1) for key, values in history.items()}
        self.alpha_, self.gamma_, self.log_evidence_ = (
            float(self.history_.get(key, [np.nan])[-1])
            for key in ("alpha", "gamma", "log_evidence")
        )
        self.converged_, self.n_iter_ = state.converged, state.n_iter
        self.n_kernels_ = np.squeeze(settings.n_kernels)[()]
        self.n_centers_, self.n_weights_ = len(network.basis.centers), len(state.point.weights)
        self.kernel_smoothness_ = np.squeeze(settings.smoothness) * self.n_kernels_
        self.basis_width_, self.whiten_ = settings.width, settings.metric_index == WHITENED_METRIC
        return network

    def _fit_background(self, context: TrainingContext, log_likelihoods: Array) -> Targets:
        targets = super()._fit_background(context, log_likelihoods)
        return add_edge_kernel(targets, context.dataset.weight_sum)

    def _check_hyperparameters(self, n_targets: int) -> Hyperparameters:
        if n_targets > defaults.MAX_TARGETS:
            raise ValueError(
                f"y has {n_targets} columns, but FixedKernelMDN supports at most "
                f"{defaults.MAX_TARGETS}, because its kernel grid grows exponentially with their "
                "number. Use MDN, whose kernels are adaptive."
            )
        n_kernels = None
        if not is_auto(self.n_kernels):
            counts = broadcast_to_columns(
                "n_kernels", self.n_kernels, n_targets, self._target_labels
            )
            n_kernels = tuple(check_number("n_kernels", count, 2, integer=True) for count in counts)
        if not is_auto(self.whiten) and not isinstance(self.whiten, bool | np.bool_):
            raise TypeError(f'whiten must be True, False or "auto", not {self.whiten!r}.')
        return Hyperparameters(
            n_kernels=n_kernels,
            n_centers=check_auto("n_centers", self.n_centers, 1, integer=True),
            width=check_auto("basis_width", self.basis_width, 1e-6),
            whiten=None if is_auto(self.whiten) else bool(self.whiten),
            smoothness=check_auto("kernel_smoothness", self.kernel_smoothness, 0),
        )

    def _check_training_config(self) -> TrainingConfig:
        return TrainingConfig(
            regularization=self._check_regularization(),
            solver=check_choice("solver", self.solver, ("newton", "bfgs")),
            interval=check_auto("reestimate_every", self.reestimate_every, 1, integer=True),
            max_iter=check_number("max_iter", self.max_iter, 1, integer=True),
            tol=check_number("tol", self.tol, 0),
            validation_fraction=check_positive(
                "validation_fraction", self.validation_fraction, high=1
            ),
        )
