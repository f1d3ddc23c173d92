"""The estimator for mixture density networks with adaptive kernels."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from mdnreg._data.table.schema import TableSchema
from mdnreg._mdn.adaptive import defaults
from mdnreg._mdn.adaptive.architecture import MAX_HIDDEN_LAYERS
from mdnreg._mdn.adaptive.config import Hyperparameters
from mdnreg._mdn.adaptive.model import Ensemble
from mdnreg._mdn.adaptive.result import EnsembleState, TrainingResult
from mdnreg._mdn.adaptive.training import train_ensemble
from mdnreg._mdn.adaptive.warm_start.columns import require_same_columns, require_same_kinds
from mdnreg._mdn.adaptive.warm_start.refit import Refit, compute_checksums, prepare_refit
from mdnreg._mdn.adaptive.warm_start.state import DataState, PreviousFit
from mdnreg._mdn.adaptive.warm_start.summary import DataSummary
from mdnreg._mdn.base import BaseMDN, FitOutput, compute_network_log_densities
from mdnreg._mdn.context import FittedModel, TrainingContext, TrainingData
from mdnreg._mdn.missing_variances import fit_missing_variances
from mdnreg._mdn.relevance import compute_relevance
from mdnreg._mdn.target_options import require_discrete_values
from mdnreg._mdn.targets import Targets
from mdnreg._utils.checks import check_auto, check_choice, check_number, check_positive, is_auto
from mdnreg._utils.summary import summarize_mdn
from mdnreg._utils.types import Array


class MDN(BaseMDN):
    """An ensemble of mixture density networks, regularized by the evidence procedure.

    Each network outputs the mixing coefficients, means and variances of a few kernels. The evidence
    sets every weight decay, including one for each feature, and predictions include the
    uncertainty of the weights. The data need no scaling, and the parameters no tuning.

    Parameters
    ----------
    n_kernels : int or "auto"
        The number of adaptive kernels in each network. "auto" varies it between networks.
    n_hidden : int, sequence of int, or "auto"
        The width of a single hidden layer, or of each hidden layer.
    n_networks : int or "auto"
        The number of networks in the ensemble. They train on separate threads.
    period : float, one entry per target, or None
        The period of a circular target, such as 360.
    feature_period : one entry per feature, dict from column to period, or None
        The periods of circular features.
    categorical_features : "from_dtype", None, or a list of names, indices or booleans
        The columns whose values are labels. "from_dtype" selects those that hold strings or have a
        category dtype. A list of booleans has one entry per feature, and None selects no column.
    resolution : float, one entry per target, "auto" or None
        The spacing that the target was rounded to. It bounds the kernel scales from below, so that
        kernels cannot collapse onto tied values.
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
    covariance : {"auto", "full", "diag", "spherical"}
        The shape of a kernel over the linear targets. "auto" is "full" for up to 64 targets, and
        "diag" for more. "spherical" is one variance in the targets' own units.
    regularization : {"evidence", "evidence_bfgs", "evidence_approx", "early_stopping"} or float
        How the alphas are set: from the Fisher matrix (eq. 12), from the quasi-Newton estimate of
        the inverse Hessian, from the number of weights (eq. 14), not at all, or all to the given
        value. The second and fourth train by BFGS, and default to one small network.
    validation_fraction : float
        The fraction of rows that early stopping holds out.
    prediction : {"mode", "mean", "median", "kernel"}
        The statistic that `predict` returns. "kernel" is the mean of the kernel with the largest
        weight.
    max_iter : int or "auto"
        The maximum number of optimizer steps for each network.
    tol : float or "auto"
        The learning rate starts to decay when a round gains less log evidence than this, in nats
        per row. With early stopping it is the minimum gain of a step.
    warm_start : bool
        Whether `fit` continues from the current weights and priors. Pass all the rows, old and new,
        with the same columns. If the data or the parameters have changed so much that the networks
        no longer suit them, `fit` trains new ones.
    random_state : int, Generator, RandomState or None
        Seeds the initial weights and the order of the rows.
    n_threads : int or None
        None uses every core available to the process, up to OMP_NUM_THREADS. Results do not depend
        on it.
    verbose : bool
        Show a progress bar.

    Attributes
    ----------
    effective_sample_size_ : float
        The number of independent rows that the data are worth, given their weights, duplicates,
        groups and order.
    feature_relevance_ : ndarray of shape (d,)
        Proportional to the log density that a refit without each column would lose. The entries
        sum to 1, or are all 0 if `information_gain_` is.
    information_gain_ : float
        The expected log density of a new row, less that of the unconditional density, in nats. It
        is 0 if the gain is no more than noise would give.
    alpha_ : ndarray
        The prior precision of each group of weights, as a geometric mean over the ensemble.
    alpha_groups_ : list of str
        The name of the group of weights for each entry of `alpha_`.
    gamma_ : float
        The number of well-determined weights in a network; NaN for early stopping.
    log_evidence_ : float
        Laplace's approximation to log p(y | X) for a network; NaN for early stopping.
    history_ : dict of arrays
        "iteration", "nll", "alpha", "gamma" and "log_evidence" at each round. Early stopping has
        "validation_nll" in place of the last two.
    converged_ : bool
    n_iter_, n_features_in_, n_targets_ : int
    point_masses_ : list of ndarray
        For each target, the values that have a narrow kernel of their own.
    feature_names_in_, target_names_in_ : ndarray of str
        Only if the columns had names.
    n_kernels_, n_hidden_, n_weights_, n_networks_, covariance_, resolution_
        The settings that were used. The first three have an entry for each network.

    Examples
    --------
    >>> from mdnreg.datasets import make_inverse_sine
    >>> X, y = make_inverse_sine(2000, rng=0)
    >>> model = MDN(random_state=0).fit(X, y)
    >>> model.predict([[0.25], [0.75]]).round(1)
    array([0.1, 0.9])
    >>> model.predict_distribution([[0.5]]).modes().locations.shape  # three modes
    (1, 3)
    """

    # What a warm refit continues from. The first is None if the fit cannot be continued.
    _ensemble_state: EnsembleState | None = None
    _data_state: DataState

    def __init__(
        self,
        n_kernels: int | str = "auto",
        n_hidden: Any = "auto",
        *,
        n_networks: int | str = "auto",
        period: Any = None,
        feature_period: Any = None,
        categorical_features: Any = "from_dtype",
        resolution: Any = "auto",
        bounds: Any = "auto",
        discrete: Any = "auto",
        target_transform: Any = "auto",
        weight_type: str = "auto",
        covariance: str = "auto",
        regularization: str | float = "evidence",
        validation_fraction: float = 0.2,
        prediction: str = "mode",
        max_iter: int | str = "auto",
        tol: Any = "auto",
        warm_start: bool = False,
        random_state: Any = None,
        n_threads: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_kernels = n_kernels
        self.n_hidden = n_hidden
        self.n_networks = n_networks
        self.period = period
        self.feature_period = feature_period
        self.categorical_features = categorical_features
        self.resolution = resolution
        self.bounds = bounds
        self.discrete = discrete
        self.target_transform = target_transform
        self.weight_type = weight_type
        self.covariance = covariance
        self.regularization = regularization
        self.validation_fraction = validation_fraction
        self.prediction = prediction
        self.max_iter = max_iter
        self.tol = tol
        self.warm_start = warm_start
        self.random_state = random_state
        self.n_threads = n_threads
        self.verbose = verbose

    @property
    def feature_importances_(self) -> Array:
        """`feature_relevance_`, under the name that scikit-learn's feature selectors read."""
        return self.feature_relevance_

    def summary(self) -> str:
        """Describe the chosen settings, the number of well-determined weights, and convergence."""
        return summarize_mdn(self)

    def _check_previous_columns(self, X: Any, y: Any, schema: TableSchema) -> None:
        if not isinstance(self.warm_start, bool | np.bool_):
            raise TypeError(f"warm_start must be True or False; got {self.warm_start!r}.")
        if not (self.warm_start and hasattr(self, "_predictor")):
            return
        if n_features := len(schema.features):
            labels = tuple(getattr(self, "feature_names_in_", self._table_schema.column_labels))
            require_same_columns("X", X, n_features, labels, self.n_features_in_)
            require_same_kinds(X, schema, self._table_schema)
        require_same_columns("y", y, None, self._target_labels, self.n_targets_)

    def _fit_predictor(self, data: TrainingData) -> FitOutput:
        hyperparameters = self._check_hyperparameters()
        if hyperparameters.uses_full_batch:
            if self.warm_start:
                raise ValueError(
                    f"warm_start=True does not support regularization={self.regularization!r}."
                )
            output = super()._fit_predictor(data)
            self._ensemble_state = None
            if hasattr(self, "_data_state"):
                del self._data_state
            return output
        checksums, refit = compute_checksums(data, hyperparameters), None
        if previous := self._get_previous_fit(data):
            refit = prepare_refit(previous, data, checksums, self._fit_pilot)
        if refit:
            output = self._continue_training(refit, data, hyperparameters)
        else:
            output = super()._fit_predictor(data)
        summary = DataSummary.from_sample(
            data.dataset, data.target_options, output.context, output.log_densities
        )
        if refit:
            self._data_state = replace(
                refit.previous.state,
                summary=summary,
                checksums=checksums,
                stale_fraction=refit.stale_fraction,
            )
        else:
            X = output.context.sample.X
            ranges = np.nan_to_num([np.fmin.reduce(X), np.fmax.reduce(X)])
            self._data_state = DataState(summary, checksums, output.dataset.weight_sum, ranges)
        return output

    def _get_previous_fit(self, data: TrainingData) -> PreviousFit | None:
        if not (self.warm_start and hasattr(self, "_predictor")):
            return None
        require_same_columns("y", None, len(data.target_options), (), self.n_targets_)
        if self._ensemble_state is None:
            return None
        return PreviousFit(
            self._data_state,
            cast(Ensemble, self._predictor.model),
            self._ensemble_state,
            self._predictor.trend,
            self._table_schema,
            self._design_effects,
            self.converged_,
            gamma_per_row=self.gamma_ / self.effective_sample_size_,
        )

    def _continue_training(
        self, refit: Refit, data: TrainingData, hyperparameters: Hyperparameters
    ) -> FitOutput:
        context, log_densities = refit.context, refit.log_densities
        require_discrete_values(data.dataset, context.targets, data.target_options)
        ensemble = self._record_result(refit.train_ensemble(hyperparameters), context)
        model: FittedModel = ensemble
        if not refit.reuses_estimates:
            self._record_relevance(ensemble, context)
            inputs = context.inputs.replace_missing_variances(np.zeros(len(context.inputs)))
            model = fit_missing_variances(replace(ensemble, inputs=inputs), context)
            log_densities = compute_network_log_densities(model, context.sample)
        output = FitOutput(refit.dataset, context, log_densities)
        self._set_predictor(model, output, None if refit.is_short else data.target_options)
        return output

    def _fit_model(self, context: TrainingContext) -> FittedModel:
        hyperparameters = self._check_hyperparameters()
        if hyperparameters.covariance == "spherical":
            _check_spherical_scales(context.targets)
        ensemble = self._record_result(train_ensemble(context, hyperparameters), context)
        self._record_relevance(ensemble, context)
        return ensemble

    def _record_result(self, result: TrainingResult, context: TrainingContext) -> Ensemble:
        """Set the fitted attributes that describe `result`, and return its ensemble."""
        self._ensemble_state = result.state
        architectures = [network.architecture for network in result.ensemble.networks]
        self.history_ = history = self._build_history(result.history, context)
        self.alpha_, self.alpha_groups_ = history["alpha"][-1], result.group_names
        self.gamma_ = self.log_evidence_ = np.nan
        if evidence := result.evidence:
            n_trend_weights = np.count_nonzero(context.trend.coefficients) if context.trend else 0
            self.gamma_ = float(evidence.gamma + n_trend_weights)
            log_jacobian = context.dataset.weight_sum * context.mean_log_jacobian
            self.log_evidence_ = float(evidence.log_evidence + log_jacobian)
        self.converged_, self.n_iter_ = result.converged, int(history["iteration"][-1])
        heads = [architecture.head for architecture in architectures]
        self.n_kernels_ = tuple(head.n_adaptive_kernels for head in heads)
        self.n_hidden_ = tuple(architecture.hidden_sizes for architecture in architectures)
        self.n_weights_ = tuple(architecture.n_weights for architecture in architectures)
        self.n_networks_ = len(architectures)
        self.covariance_ = heads[0].covariance
        return result.ensemble

    def _record_relevance(self, model: FittedModel, context: TrainingContext) -> None:
        self.information_gain_, self.feature_relevance_ = compute_relevance(
            model, context, self._count_effective_parameters(context), self.n_iter_
        )

    def _fit_pilot(self, context: TrainingContext) -> FittedModel:
        return train_ensemble(
            context,
            replace(
                self._check_hyperparameters(),
                n_networks=defaults.N_PILOT_NETWORKS,
                regularization="evidence",
                tol=defaults.PILOT_TOL,
            ),
        ).ensemble

    def _count_effective_parameters(self, context: TrainingContext) -> float:
        """Return `gamma_`, or a bound for early stopping.

        That bound is doubled, since its predictions do not include the uncertainty of the weights.
        """
        if not np.isnan(self.gamma_):
            return self.gamma_
        n_observations = context.dataset.weight_sum * len(context.targets)
        return 2 * min(
            max(self.n_weights_), defaults.EARLY_STOPPING_MAX_GAMMA_FRACTION * n_observations
        )

    def _check_hyperparameters(self) -> Hyperparameters:
        hidden_sizes = None
        if not is_auto(self.n_hidden):
            widths = self.n_hidden if np.ndim(self.n_hidden) else [self.n_hidden]
            hidden_sizes = tuple(
                check_number("n_hidden", width, 1, integer=True) for width in widths
            )
            if not 1 <= len(hidden_sizes) <= MAX_HIDDEN_LAYERS:
                raise ValueError(
                    f"n_hidden must have 1 to {MAX_HIDDEN_LAYERS} entries; got {len(hidden_sizes)}."
                )
        check_choice("covariance", self.covariance, ("auto", "full", "diag", "spherical"))
        if not isinstance(regularization := self._check_regularization(), str):
            min_alpha, max_alpha = defaults.ALPHA_RANGE
            check_number("regularization", regularization, min_alpha, high=max_alpha)
        return Hyperparameters(
            n_kernels=check_auto("n_kernels", self.n_kernels, 1, integer=True),
            hidden_sizes=hidden_sizes,
            n_networks=check_auto("n_networks", self.n_networks, 1, integer=True),
            covariance=None if is_auto(self.covariance) else self.covariance,
            regularization=regularization,
            max_iter=check_auto("max_iter", self.max_iter, 1, integer=True),
            tol=check_auto("tol", self.tol, 0),
            validation_fraction=check_positive(
                "validation_fraction", self.validation_fraction, high=1
            ),
        )


def _check_spherical_scales(targets: Targets) -> None:
    scales = [target.scale for target in targets.columns if not target.family.is_circular]
    ratio = max(scales, default=1) / min(scales, default=1)
    if ratio > defaults.MAX_SPHERICAL_SCALE_RATIO:
        raise ValueError(
            f'covariance="spherical" uses one scale for all targets, but their scales differ by a '
            f"factor of {ratio:.2g}; the limit is {defaults.MAX_SPHERICAL_SCALE_RATIO:g}. "
            f'Rescale y, or use covariance="diag".'
        )
