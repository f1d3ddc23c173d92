"""Univariate density estimation by diffusion."""

import functools
import inspect
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.callback import CallbackSupportMixin
from sklearn.utils.validation import check_is_fitted

from mdnreg._data import validation
from mdnreg._data.angles import find_cut
from mdnreg._data.chunked_dataset import CAUSES, Cause, ChunkedDataset
from mdnreg._data.column_options import UNBOUNDED, check_column_options
from mdnreg._data.column_ranges import make_training_dataset, validate_training_data
from mdnreg._data.dask import is_dask
from mdnreg._data.dataset import Batch
from mdnreg._data.excess_ties import may_have_excess_ties
from mdnreg._data.extreme_rows import add_extreme_rows
from mdnreg._data.groups import encode_groups
from mdnreg._data.joint_dependence import apply_design_effects, estimate_serial_effect
from mdnreg._data.weighting import WEIGHT_TYPES, rescale_weights
from mdnreg._margins.column import Column
from mdnreg._margins.defaults import MAX_RANGE
from mdnreg._margins.estimate import MarginEstimator
from mdnreg._margins.margin import Margin, create_margin_distribution
from mdnreg._utils import arrays
from mdnreg._utils.checks import check_choice, check_number
from mdnreg._utils.errstate import default_errstate
from mdnreg._utils.fitting import fit_atomically
from mdnreg._utils.summary import summarize_diffusion_kde
from mdnreg._utils.types import Array, Progress, Seed
from mdnreg.distributions import Warped
from mdnreg.distributions._domain import unwrap_angles
lazy from mdnreg._data.dask.chunking import as_sized_array

# A Dask array of up to this many values, which take 128 MB, is collected.
MAX_COLLECTED_VALUES = 2**24
# A larger one is represented by a sample of this size, whose cdf has an error below 0.1%.
MAX_SAMPLED_VALUES = 2**21


def _delegate_to_distribution(name: str) -> Any:
    """Return an estimator method that calls the method `name` of its `distribution_`.

    An elementwise method, which is one that takes `outer`, maps a scalar to a scalar, as in SciPy.
    """
    method = getattr(Warped, name)
    parameter_names = list(inspect.signature(method).parameters)

    @functools.wraps(method, assigned=("__name__", "__doc__"))
    def call_distribution(self: DiffusionKDE, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self._get_distribution(), name)(*args, **kwargs)
        if "outer" in parameter_names and result.shape == (1,):
            argument = args[0] if args else kwargs[parameter_names[1]]
            return result if np.ndim(argument) else result[0]
        return result

    call_distribution.__qualname__ = f"DiffusionKDE.{name}"
    return call_distribution


class DiffusionKDE(CallbackSupportMixin, DensityMixin, BaseEstimator):
    """The density of one variable, by the diffusion estimator of Botev, Grotowski and Kroese.

    The methods of `distribution_`, such as `pdf`, `icdf` and `modes`, can be called on the
    estimator as well. There, the densities, tails and quantiles of a scalar are scalars.

    Parameters
    ----------
    bounds : "auto", (low, high) or None
        The ends of the support, either of which may be None. The density is zero outside given
        bounds. "auto" infers bounds where the data stop, and None sets no bounds.
    adaptive : bool
        False gives Gaussian kernels of one bandwidth. True adapts the smoothing to the density,
        and detects sharp edges. It takes longer to fit, and predicts better on skewed or
        heavy-tailed data.
    period : float, optional
        Makes the variable an angle, such as 360 for degrees. Any value is wrapped, the density is
        periodic, and results lie in [0, period).
    discrete : "auto" or bool
        Whether only multiples of the resolution can occur, as for counts and ratings. A continuous
        variable can still have point masses, which get their observed frequencies.
    weight_type : {"auto", "relative", "frequency"}
        "frequency" takes `sample_weight` and duplicate rows as counts of independent rows.
        "relative" ignores the scale of the weights. "auto" takes integer weights and duplicates as
        counts only if independent rows could tie that often.

    Attributes
    ----------
    effective_sample_size_ : float
        The number of independent rows that the data are worth, given their weights, duplicates,
        groups and order.
    bandwidth_ : float
        The improved Sheather-Jones bandwidth, as a standard deviation in the data's units. It
        excludes the point masses. With ``adaptive=True`` it is given for reference.
    distribution_ : mdnreg.distributions.Warped
        The estimate, as a distribution of one row that broadcasts over any number of values.

    Examples
    --------
    >>> from mdnreg import DiffusionKDE
    >>> rng = np.random.default_rng(0)
    >>> x = np.r_[rng.normal(0, 1, 7000), rng.normal(8, 0.5, 3000)]
    >>> kde = DiffusionKDE().fit(x)
    >>> kde.modes().masses.round(2)
    array([[0.7, 0.3]])
    >>> DiffusionKDE(bounds=(0, None), adaptive=True).fit(np.abs(x)).cdf([-1.0, 5.0]).round(2)
    array([0. , 0.7])
    >>> DiffusionKDE().fit(np.maximum(x, 0)).pmf([0.0]).round(2)
    array([0.36])
    """

    # Without a default, routing `groups` to a splitter would be an error.
    __metadata_request__fit: ClassVar = {"groups": False}

    def __init__(
        self,
        bounds: tuple[float | None, float | None] | str | None = "auto",
        adaptive: bool = False,
        *,
        period: float | None = None,
        discrete: bool | str = "auto",
        weight_type: str = "auto",
    ) -> None:
        self.bounds = bounds
        self.adaptive = adaptive
        self.period = period
        self.discrete = discrete
        self.weight_type = weight_type

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.one_d_array = True
        tags.input_tags.two_d_array = False
        return tags

    def fit(
        self,
        X: ArrayLike,
        y: None = None,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Estimate the density.

        Parameters
        ----------
        X : array_like of shape (n,) or (n, 1)
            Values in any unit.
        y : None
            Ignored.
        sample_weight : array_like of shape (n,), optional
            Counts of the values, or relative weights on any scale. See `weight_type`.
        groups : array_like of shape (n,), optional
            Labels of any type. Rows with the same label, such as a subject's, may be dependent.
        """
        fit_atomically(self, X=X, sample_weight=sample_weight, groups=groups)
        return self

    def _fit(
        self,
        X: ArrayLike,
        sample_weight: ArrayLike | None,
        groups: ArrayLike | None,
        progress: Progress,
    ) -> None:
        if not isinstance(self.adaptive, bool | np.bool_):
            raise TypeError(f"adaptive must be True or False; got {self.adaptive!r}.")
        check_choice("weight_type", self.weight_type, WEIGHT_TYPES)
        sampled = None
        if is_dask(X) and (X := as_sized_array("X", X)).size > MAX_COLLECTED_VALUES:
            sampled, dataset = self._sample_dask_array(X, sample_weight, groups)
        values = self._validate_values(sampled.X if sampled else X, reset=True)
        (options,) = check_column_options(
            1, period=[self.period], bounds=[self.bounds], discrete=[self.discrete]
        )
        if period := options.period:
            # Ties and serial correlations must not depend on the direction that is 0.
            values = unwrap_angles(values, find_cut(values, None, period), period)
        label = arrays.format_column_label("X", X, 0)
        if sampled:
            column = Column(values, sampled.sample_weight, dataset.rows_per_weight)
            self._design_effects = dataset.design_effects
        else:
            column, self._design_effects = _weight_values(
                values, sample_weight, self.weight_type, groups
            )
        _check_range(label, column, options.bounds or UNBOUNDED)
        estimator = MarginEstimator.from_options(column, options, label)
        self.effective_sample_size_ = column.weight_sum
        self.bandwidth_ = estimator.bandwidth
        self._margin = estimator.estimate_margin("auto" if self.adaptive else "diffusion")
        self.distribution_ = create_margin_distribution(self._margin)

    def _sample_dask_array(
        self, X: Any, sample_weight: ArrayLike | None, groups: ArrayLike | None
    ) -> tuple[Batch, ChunkedDataset]:
        """Validate `X` chunk by chunk, and return a weighted sample that spans its range."""
        _require_one_column(table := X[:, None] if X.ndim == 1 else X)
        dataset = make_training_dataset(self, table, None, sample_weight)
        self._validate_values(validate_training_data(dataset, X, None, []).stored_X)
        dataset = rescale_weights(dataset, self.weight_type, "X")
        dataset = apply_design_effects(dataset, encode_groups(groups, dataset))
        rng = np.random.default_rng(0)
        sample = dataset.sample_batch(MAX_SAMPLED_VALUES, rng)
        return add_extreme_rows(sample, dataset, MAX_SAMPLED_VALUES, rng), dataset

    def summary(self) -> str:
        """Return a description of the selected smoothing, the support and the modes."""
        return summarize_diffusion_kde(self)

    def _get_distribution(self) -> Warped:
        # `check_is_fitted` takes longer than evaluating a few values, so it runs only on failure.
        if not hasattr(self, "distribution_"):
            check_is_fitted(self, "distribution_")
        return self.distribution_

    def _validate_values(self, X: ArrayLike, *, reset: bool = False) -> Array:
        """Return `X` as a 1-D array of finite floats."""
        values, columns_with_missing = validation.as_features(self, X, reset=reset, allow_1d=True)
        _require_one_column(values)
        if columns_with_missing:
            raise ValueError(f"{arrays.format_column_label('X', X, 0)} contains NaN.")
        return values[:, 0]

    def score_samples(self, X: ArrayLike) -> Array:
        """Return the log density at each value of `X`, which has shape (n,) or (n, 1).

        At a point mass or a discrete value, it is the log probability.
        """
        values = self._validate_values(X)
        return self.distribution_.logpdf(values)

    @default_errstate
    def score(self, X: ArrayLike, y: None = None, sample_weight: ArrayLike | None = None) -> float:
        """Return the mean of `score_samples`. Higher is better."""
        return validation.compute_weighted_mean(self.score_samples(X), sample_weight)

    def sample(self, n: int = 1, *, rng: Seed = None) -> Array:
        """Return `n` random draws, of shape (n,). `rng` is a NumPy generator or its seed."""
        return self._get_distribution().sample(check_number("n", n, 0, integer=True), rng=rng)[:, 0]

    bandwidth_: float
    distribution_: Warped
    n_features_in_: int
    _margin: Margin

    pdf = _delegate_to_distribution("pdf")
    logpdf = _delegate_to_distribution("logpdf")
    pmf = _delegate_to_distribution("pmf")
    cdf = _delegate_to_distribution("cdf")
    ccdf = _delegate_to_distribution("ccdf")
    logcdf = _delegate_to_distribution("logcdf")
    logccdf = _delegate_to_distribution("logccdf")
    icdf = _delegate_to_distribution("icdf")
    iccdf = _delegate_to_distribution("iccdf")
    support = _delegate_to_distribution("support")
    tail_mean = _delegate_to_distribution("tail_mean")
    mean = _delegate_to_distribution("mean")
    median = _delegate_to_distribution("median")
    mode = _delegate_to_distribution("mode")
    modes = _delegate_to_distribution("modes")
    hdr = _delegate_to_distribution("hdr")
    interval = _delegate_to_distribution("interval")
    variance = _delegate_to_distribution("variance")
    standard_deviation = _delegate_to_distribution("standard_deviation")
    entropy = _delegate_to_distribution("entropy")
    crps = _delegate_to_distribution("crps")


def _require_one_column(values: Array) -> None:
    if values.shape[1:] != (1,):
        raise ValueError(
            f"X must have shape (n,) or (n, 1); got {values.shape}. Use GMCM for several columns."
        )


def _weight_values(
    values: Array, sample_weight: ArrayLike | None, weight_type: str, groups: ArrayLike | None
) -> tuple[Column, dict[Cause, float]]:
    """Return a column whose weights sum to the effective sample size, and the design effects."""
    # A pass over a dataset takes longer than the estimate, so independent values avoid it.
    if sample_weight is None and groups is None and estimate_serial_effect(values[None]) == 1:
        arrays.require_enough_rows("X", len(values))
        column = Column(values, None)
        if not (column.may_have_ties and may_have_excess_ties(*column.value_counts)):
            return column, dict.fromkeys(CAUSES, 1.0)
    weights = arrays.as_sample_weight(sample_weight, len(values))
    dataset = ChunkedDataset.from_arrays(values[:, None], np.empty((len(values), 0)), weights)
    dataset = rescale_weights(dataset, weight_type, "X")
    dataset = apply_design_effects(dataset, encode_groups(groups, dataset))
    active_values = values[dataset.get_active_mask()]
    column = Column(active_values, dataset.get_active_weights(), dataset.rows_per_weight)
    return column, dataset.design_effects


def _check_range(label: str, column: Column, bounds: tuple[float, float]) -> None:
    """Validate the extreme values of `column`, which `label` names in errors."""
    low, high = bounds
    if column.min_value == column.max_value:
        raise ValueError(f"{label} is constant, so it has no density.")
    arrays.require_scale_in_range(label, column.max_value - column.min_value, MAX_RANGE)
    if column.min_value < low or column.max_value > high:
        raise ValueError(
            f"{label} has the range [{column.min_value:.15g}, {column.max_value:.15g}], "
            f"which is outside bounds=({low:g}, {high:g})."
        )
