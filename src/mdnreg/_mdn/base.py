"""The scikit-learn estimator interface that both mixture density networks share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.callback import CallbackSupportMixin

from mdnreg._data import validation
from mdnreg._data.censoring import check_censored
from mdnreg._data.chunked_dataset import ChunkedDataset
from mdnreg._data.column_ranges import make_training_dataset, validate_training_data
from mdnreg._data.dask import collect_rows, compute_mean_score, is_dask
from mdnreg._data.dataset import Batch
from mdnreg._data.groups import encode_groups
from mdnreg._data.table.columns import Kind
from mdnreg._data.table.readers import as_table
from mdnreg._data.table.schema import TableSchema
from mdnreg._data.table.validation import (
    copy_for_encoded_input,
    encode_prediction_table,
    encode_training_table,
    find_expected_missing,
    require_numeric_schema,
)
from mdnreg._data.weighting import rescale_weights
from mdnreg._mdn.background import refit_background, remove_background
from mdnreg._mdn.context import FittedModel, TrainingContext, TrainingData
from mdnreg._mdn.dependence import temper_dependent_rows
from mdnreg._mdn.extrapolation import Extrapolation
from mdnreg._mdn.extrapolation_fitting import fit_extrapolation
from mdnreg._mdn.features import FeatureDescription
from mdnreg._mdn.marginal_correction import correct_marginals
from mdnreg._mdn.missing_variances import fit_missing_variances
from mdnreg._mdn.predictor import Distribution, Predictor
from mdnreg._mdn.rounding import mark_coarse_rounding
from mdnreg._mdn.target_options import TargetOptions, check_target_options, require_discrete_values
from mdnreg._mdn.targets import Targets
from mdnreg._optimize.state import History
from mdnreg._utils import arrays
from mdnreg._utils.checks import (
    as_generator,
    check_choice,
    check_n_threads,
    check_periods,
    check_positive,
)
from mdnreg._utils.errstate import default_errstate
from mdnreg._utils.fitting import fit_atomically
from mdnreg._utils.parallel import start_workers
from mdnreg._utils.types import Array, Progress
from mdnreg.distributions import JointMixture, JointWarped
from mdnreg.distributions._checks import as_probabilities
lazy from mdnreg._data.dask.prediction import count_rows, map_rows

REGULARIZATIONS = ("evidence", "evidence_bfgs", "evidence_approx", "early_stopping")

type Statistic = Callable[[Distribution], Array]


def _get_dominant_kernel_mean(distribution: Distribution) -> Array:
    """Return the mean of each row's kernel with the largest mixing weight."""
    weights = distribution.weights
    return distribution.means[np.arange(len(weights)), weights.argmax(axis=1)]


def _stack_marginals(distribution: Any, statistic: Callable[[Any], Array]) -> Array:
    """Apply a univariate `statistic` to the one target, or to each along a last axis."""
    if not hasattr(distribution, "marginal"):
        return statistic(distribution)
    marginals = map(distribution.marginal, range(len(distribution.period)))
    return np.stack(list(map(statistic, marginals)), axis=-1)


def _compute_marginal_medians(distribution: Distribution) -> Array:
    return _stack_marginals(distribution, lambda marginal: marginal.median())


def _compute_quantiles(distribution: Distribution, levels: Array) -> Array:
    return _stack_marginals(distribution, lambda marginal: marginal.icdf(levels, outer=True))


PREDICTIONS: dict[str, Statistic] = {
    "mode": lambda distribution: distribution.mode(),
    "mean": lambda distribution: distribution.mean(),
    "median": _compute_marginal_medians,
    "kernel": _get_dominant_kernel_mean,
}


def _describe_columns(
    X: Any, schema: TableSchema, feature_period: Any, columns_with_missing: list[int]
) -> list[FeatureDescription]:
    names = arrays.get_column_names(X)
    periods = check_periods("feature_period", feature_period, len(schema.features), names)
    descriptions = []
    for column, (feature, period) in enumerate(zip(schema.features, periods, strict=True)):
        if period and feature.levels:
            raise ValueError(
                f"feature_period is {period:g} for {arrays.format_column_label('X', X, column)}, "
                "which is categorical. Give periods only to numeric or temporal columns."
            )
        has_missing, is_datetime = column in columns_with_missing, feature.kind is Kind.DATETIME
        descriptions.append(
            FeatureDescription(period, has_missing, len(feature.levels), is_datetime)
        )
    return descriptions


class FitOutput(NamedTuple):
    """The tempered dataset, its context, and the networks' log densities on that one's sample."""

    dataset: ChunkedDataset
    context: TrainingContext
    log_densities: Array


def compute_network_log_densities(model: FittedModel, sample: Batch) -> Array:
    """Return the log densities of training rows, without the background."""
    network = Predictor(model.replace_targets(remove_background(model.targets)))
    return network.compute_log_density(sample.X, *model.targets.split_censored(sample.y), 1)


def _fit_extrapolation(model: FittedModel, context: TrainingContext) -> Extrapolation | None:
    network = Predictor(model.replace_targets(remove_background(model.targets)))
    return fit_extrapolation(
        context.sample.X,
        [feature.column for feature in context.features if feature.is_linear],
        lambda rows, probes: network.predict_moments(rows, probes)[:2],
        network.periods,
        context.dataset.weight_sum,
    )


class BaseMDN(CallbackSupportMixin, RegressorMixin, BaseEstimator, ABC):
    """Validates input once, and computes predictions from a fitted model."""

    period: Any
    feature_period: Any
    categorical_features: Any
    resolution: Any
    bounds: Any
    discrete: Any
    target_transform: Any
    weight_type: str
    regularization: Any
    prediction: str
    max_iter: Any
    tol: float
    random_state: Any
    n_threads: int | None
    verbose: bool
    converged_: bool
    n_iter_: int
    _has_adaptive_kernels = True
    # The column labels of y, if it was a frame of several columns.
    _target_labels: arrays.Labels = ()
    # Without a default, routing `groups` to a splitter would be an error.
    __metadata_request__fit: ClassVar = {"groups": False}

    @abstractmethod
    def _fit_model(self, context: TrainingContext) -> FittedModel:
        """Train the model, and set the fitted attributes that describe it."""

    def _fit_pilot(self, context: TrainingContext) -> FittedModel:
        """Train a model that may be less accurate, if that is much faster."""
        return self._fit_model(context)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.target_tags.multi_output = True
        tags.regressor_tags.poor_score = True
        return tags

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        censored: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Fit the density of `y` given `X`.

        Parameters
        ----------
        X : array_like or data frame of shape (n, d)
            Numbers in any units, categories, booleans, dates, times and durations. NaN or a null
            marks a missing value.
        y : array_like of shape (n,) or (n, c)
            Targets in any units.
        sample_weight : array_like of shape (n,), optional
            Counts of the rows, or relative weights on any scale. See `weight_type`.
        censored : array_like of the shape of `y`, optional
            True or 1 where the true value is above `y`, and -1 where it is below.
        groups : array_like of shape (n,), optional
            Labels of any type. Rows with the same label, such as a subject's, may be dependent.
        """
        fit_atomically(
            self, X=X, y=y, sample_weight=sample_weight, censored=censored, groups=groups
        )
        return self

    def _fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
        censored: ArrayLike | None,
        groups: ArrayLike | None,
        progress: Progress,
    ) -> None:
        check_choice("prediction", self.prediction, list(PREDICTIONS))
        X = X if is_dask(X) else as_table(X)
        encoded, schema = encode_training_table(X, self.categorical_features, sample_weight)
        self._check_previous_columns(X, y, schema)
        dataset = make_training_dataset(self, encoded, y, sample_weight)
        if arrays.get_column_names(X):
            validation.check_columns(self, X, encoded, reset=True)
        n_targets, target_names = dataset.n_targets, arrays.get_column_names(y)
        self._target_labels = arrays.normalize_labels(target_names if n_targets > 1 else ())
        periods = check_periods("period", self.period, n_targets, target_names)
        ranges = validate_training_data(dataset, X, y, periods)
        arrays.require_enough_rows("X", len(dataset))
        arrays.require_variation("y", y, ranges.y)
        columns_with_missing = arrays.find_columns_with_missing("X", X, ranges.X)
        target_options = check_target_options(self, n_targets, y, ranges.y)
        if censored is not None:
            flags = check_censored(censored, y, (dataset.n_stored_rows, n_targets), periods)
            dataset = dataset if flags is None else dataset.append_to_targets(flags)
        dataset = rescale_weights(dataset, self.weight_type, "X")
        group_codes = None if groups is None else encode_groups(groups, dataset)
        features = _describe_columns(X, schema, self.feature_period, columns_with_missing)
        rng = as_generator("random_state", self.random_state)
        with start_workers(check_n_threads(self.n_threads)) as workers:
            data = TrainingData(
                dataset, schema, features, target_options, group_codes, rng, workers, progress
            )
            dataset = self._fit_predictor(data).dataset
        self.effective_sample_size_ = dataset.weight_sum
        self._design_effects = dataset.design_effects
        self._table_schema = schema
        self._expected_missing = find_expected_missing(dataset, columns_with_missing)
        self.n_targets_ = n_targets
        self.__dict__.pop("target_names_in_", None)
        labels = target_names or [None if is_dask(y) else getattr(y, "name", None)]
        if all(label and isinstance(label, str) for label in labels):
            self.target_names_in_ = np.array(labels, dtype=object)
        resolutions = [
            target.recorded_resolution for target in self._predictor.model.targets.columns
        ]
        self.resolution_ = np.squeeze(resolutions)[()]

    def _check_previous_columns(self, X: Any, y: Any, schema: TableSchema) -> None:
        """Compare the arguments with those of a fit that this one continues, if there is any."""

    def _fit_predictor(self, data: TrainingData) -> FitOutput:
        """Choose the encodings, train a new model, and set `_predictor`."""
        dataset, target_options = data.dataset, data.target_options
        describe_data = partial(
            TrainingContext.from_dataset,
            features=data.features,
            rng=data.rng,
            workers=data.workers,
            progress=data.progress,
        )
        context = describe_data(dataset, target_options=target_options)
        require_discrete_values(dataset, context.targets, target_options)
        tempered = temper_dependent_rows(dataset, data.find_groups(), context, self._fit_pilot)
        if tempered is not dataset:
            dataset, context = tempered, describe_data(tempered, target_options=target_options)
        model = self._fit_model(context)
        if coarse_options := mark_coarse_rounding(model, context, target_options):
            context = describe_data(dataset, target_options=coarse_options)
            model = self._fit_model(context)
        model = fit_missing_variances(model, context)
        output = FitOutput(dataset, context, compute_network_log_densities(model, context.sample))
        self._set_predictor(model, output, target_options)
        return output

    def _set_predictor(
        self, model: FittedModel, output: FitOutput, target_options: list[TargetOptions] | None
    ) -> None:
        """Add the background and the extrapolation. With `target_options`, correct the margins."""
        _, context, log_densities = output
        targets = self._fit_background(context, log_densities - context.log_jacobians)
        extrapolation = _fit_extrapolation(model, context)
        model = model.replace_targets(targets)
        if target_options:
            model = correct_marginals(model, context, target_options)
        self._predictor = Predictor(model, context.trend, extrapolation)

    def _fit_background(self, context: TrainingContext, log_likelihoods: Array) -> Targets:
        """Return the targets with a background for the rows that have low `log_likelihoods`."""
        return refit_background(context.targets, context.sample, log_likelihoods)

    @property
    def point_masses_(self) -> list[Array]:
        """For each target, the values that are frequent enough to have their own probability."""
        return [target.point_mass_values for target in self._predictor.model.targets.columns]

    def _check_regularization(self) -> str | float:
        if isinstance(self.regularization, str):
            return check_choice("regularization", self.regularization, REGULARIZATIONS)
        return check_positive("regularization", self.regularization)

    @staticmethod
    def _build_history(rounds: History, context: TrainingContext) -> dict[str, Array]:
        """Return one array for each recorded quantity, with likelihoods in the user's units."""
        history = {key: np.array([record[key] for record in rounds]) for key in rounds[0]}
        log_jacobian = context.mean_log_jacobian
        for key in history.keys() & {"nll", "validation_nll"}:
            history[key] -= log_jacobian
        if "log_evidence" in history:
            history["log_evidence"] += context.dataset.weight_sum * log_jacobian
        return history

    @default_errstate
    def predict_distribution(self, X: ArrayLike) -> Distribution:
        """Return the conditional distribution of the target for each row.

        Returns
        -------
        Mixture or Warped; for several targets, JointMixture or JointWarped
            The second of each pair is for a target that has a transform.
            See `mdnreg.distributions`. It is in memory, even if `X` is a Dask array.
        """
        features = encode_prediction_table(self, collect_rows(X))
        distribution = self._predictor.predict_distribution(
            features, check_n_threads(self.n_threads)
        )
        if hasattr(self, "target_names_in_"):
            # `plot.corner` labels its axes with these.
            vars(distribution)["_target_names"] = self.target_names_in_
        if isinstance(distribution, JointMixture | JointWarped):
            distribution._set_target_labels(self._target_labels)
        return distribution

    @default_errstate
    def predict(self, X: ArrayLike, return_std: bool = False) -> Array | tuple[Array, Array]:
        """Return one value for each row and target: by default the global mode. See `prediction`.

        With `return_std`, which requires ``prediction="mean"``, also return the standard deviation.
        """
        statistic = PREDICTIONS[check_choice("prediction", self.prediction, list(PREDICTIONS))]
        if return_std and self.prediction != "mean":
            raise ValueError(
                f'return_std=True needs prediction="mean"; got prediction={self.prediction!r}. A '
                "standard deviation is defined about the mean. See also predict_distribution."
            )
        result = self._predict_statistic(X, statistic, return_std)
        return (result[:, 0], result[:, 1]) if return_std else result

    @default_errstate
    def predict_quantiles(self, X: ArrayLike, levels: ArrayLike) -> Array:
        """Return the quantiles at the m `levels`: shape (n, m), or (n, m, c) for c targets.

        They are values that the target can take. Each target's are those of its marginal.
        """
        levels = np.atleast_1d(as_probabilities("levels", levels))
        if levels.ndim != 1 or not levels.size:
            raise ValueError(
                f"levels must be a scalar, or 1-D and not empty; got shape {levels.shape}."
            )
        statistic = partial(_compute_quantiles, levels=levels)
        return self._predict_statistic(X, statistic, with_std=False)

    def _predict_statistic(self, X: Any, statistic: Statistic, with_std: bool) -> Array:
        """Return `statistic` for each row. `with_std` stacks the standard deviation on axis 1."""
        if is_dask(X):
            require_numeric_schema(self)
            method = partial(BaseMDN._predict_statistic, statistic=statistic, with_std=with_std)
            return map_rows(method, self, X)
        features = encode_prediction_table(self, X)

        def compute_outputs(distribution: Distribution) -> Array:
            values = statistic(distribution)
            if with_std:
                return np.stack([values, distribution.standard_deviation()], axis=1)
            return values

        n_threads = check_n_threads(self.n_threads)
        return self._predictor.predict_statistic(compute_outputs, features, n_threads)

    def log_density(self, X: ArrayLike, y: ArrayLike, censored: ArrayLike | None = None) -> Array:
        """Return log p(y | x) for each row, in the units of `y`.

        It is the log probability at a point mass or a discrete value. Where `censored` is True or 1
        it is the log probability above `y`, and where it is -1, below.
        """
        if is_dask(X) or is_dask(y):
            model = self
            if not is_dask(X):
                X, model = encode_prediction_table(self, X), copy_for_encoded_input(self)
            require_numeric_schema(model)
            flags = []
            if censored is not None:
                shape = count_rows(X), self.n_targets_
                censored = check_censored(censored, y, shape, self._predictor.periods)
                flags = [] if censored is None else [censored]
            result = map_rows(BaseMDN.log_density, model, X, y, *flags)
            self._check_target_names(y)
            return result
        features = encode_prediction_table(self, X)
        targets = validation.check_target_shape(y, len(features))
        arrays.require_finite("y", y, targets)
        if targets.shape[1] != self.n_targets_:
            raise ValueError(
                f"y has {targets.shape[1]} column(s), but training had {self.n_targets_}."
            )
        self._check_target_names(y)
        n_threads = check_n_threads(self.n_threads)
        if censored is not None:
            censored = check_censored(censored, y, targets.shape, self._predictor.periods)
        return self._predictor.compute_log_density(features, targets, censored, n_threads)

    def _check_target_names(self, y: Any) -> None:
        if self.n_targets_ > 1 and (names := arrays.get_column_names(y)):
            arrays.require_column_order("y", arrays.normalize_labels(names), self._target_labels)
            expected = list(getattr(self, "target_names_in_", names))
            if names != expected:
                raise ValueError(f"y has the columns {names}, but training had {expected}.")

    @default_errstate
    def score(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        censored: ArrayLike | None = None,
    ) -> float:
        """Return the weighted mean of `log_density`. Higher is better."""
        return compute_mean_score(self.log_density(X, y, censored), sample_weight)
