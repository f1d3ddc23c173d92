"""The estimator for Gaussian mixture copula models."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import DensityMixin, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from mdnreg._data.dask import (
    collect_rows,
    compute_mean_score,
    compute_sum_and_count,
    dispatch_to_chunks,
)
from mdnreg._gmcm.base import BaseGMCM
from mdnreg._gmcm.sampling import SamplingMixin
from mdnreg._gmcm.summary import build_summary
from mdnreg._gmcm.tails import TailsMixin
from mdnreg._utils.checks import (
    get_column_index,
)
from mdnreg._utils.errstate import default_errstate
from mdnreg._utils.summary import get_feature_names
from mdnreg._utils.types import Array
from mdnreg.distributions import Categorical, Warped


class GMCM(
    SamplingMixin,
    TailsMixin,
    OneToOneFeatureMixin,
    TransformerMixin,
    DensityMixin,
    BaseGMCM,
):
    """A joint density with arbitrary margins, coupled by the copula of a Gaussian mixture.

    NaN marks a missing value, and is marginalized in fitting and in every method.

    Parameters
    ----------
    n_components : int or "auto"
        The number of components of the latent mixture.
    marginals : {"auto", "diffusion", "adaptive", "ranks"}, SciPy distribution, or one per column
        "auto" adapts to each column, and also tries a Gaussian mixture of the data. "diffusion" is
        the kernel density estimate of Tewari et al. "adaptive" lets its bandwidth vary. "ranks"
        gives no density on the data's scale. A SciPy family is fitted, and a frozen distribution is
        used unchanged. A dict maps columns to any of these, and other columns default to "auto".
    bounds : "auto", (low, high), None, or one per column
        The ends of a column's support, either of which may be None. The density is zero outside
        given bounds. "auto" infers bounds where the data stop, and None sets no bounds.
    period : float, None, or one per column
        Makes a column an angle, such as 360 for degrees. Any value is wrapped, and results lie in
        [0, period).
    discrete : "auto", bool, or one per column
        Whether only multiples of a column's resolution can occur, as for counts and ratings. A
        continuous column can still have point masses. Nothing is inferred for a column whose
        margin is "ranks" or a SciPy distribution.
    categorical_features : "from_dtype", None, or a list of names, indices or booleans
        The columns whose values are levels. "from_dtype" takes text and category columns.
        `marginals`, `bounds`, `period` and `discrete` do not apply to them.
    weight_type : {"auto", "relative", "frequency"}
        "frequency" takes `sample_weight` and duplicate rows as counts of independent rows.
        "relative" ignores the scale of the weights. "auto" takes integer weights and duplicates as
        counts only if independent rows could tie that often.
    n_init : int or "auto"
        The number of initializations of the optimizer.
    max_iter : int
        The maximum number of optimizer steps from each initialization.
    tol : float
        The optimizer stops when five steps gain less than this, in nats per row. With
        ``n_components="auto"``, the tolerance is `tol` per 50 parameters.
    random_state : int, Generator, RandomState or None
        Seeds the initializations, and the draws that separate tied values.
    n_threads : int or None
        None uses every core available to the process, up to OMP_NUM_THREADS. Results do not
        depend on it.
    verbose : bool
        Show a progress bar.

    Attributes
    ----------
    effective_sample_size_ : float
        The number of independent rows that the data are worth, given their weights, duplicates,
        groups and order.
    copula_ : GaussianMixtureCopula
    marginals_ : list of mdnreg.distributions.Warped
        Each column's distribution.
    n_components_ : int
    n_parameters_ : float
        The number of copula parameters plus the effective number of margin parameters.
    is_gaussian_mixture_ : bool
        Whether "auto" selected a Gaussian mixture of the data over nonparametric margins. It is
        False if the margins of the mixture had to be truncated at bounds.
    converged_ : bool
    n_iter_ : int

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> height = rng.lognormal(0, 0.5, 2000)
    >>> period = 4 * np.sqrt(height) * rng.lognormal(0, 0.1, 2000)
    >>> model = GMCM(random_state=0).fit(np.c_[height, period])
    >>> model.impute([[2.25, np.nan]]).round()
    array([[2., 6.]])
    """

    def summary(self) -> str:
        """Return a description of the training data, the model, its fit and its components."""
        check_is_fitted(self)
        return build_summary(self)

    @dispatch_to_chunks
    @default_errstate
    def score_samples(self, X: ArrayLike) -> Array:
        """Return the log density of each row's observed values, in the units of the data.

        In a column whose value is discrete or a point mass, it is a log probability. That is exact
        for one such value in a row, and approximated by moment matching for several.
        """
        values = self._validate_for_density(X)
        return self._model.compute_log_density(values, self._get_n_threads())

    @default_errstate
    def score(
        self, X: ArrayLike, y: object = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return the mean of `score_samples`. Higher is better."""
        return compute_mean_score(self.score_samples(X), sample_weight)

    @default_errstate
    def bic(self, X: ArrayLike) -> float:
        """Return the Bayesian information criterion (the copula's, with ranks). Lower is better.

        The log-likelihood and the row count are divided by the design effect of the training data.
        """
        log_likelihood, n_rows = compute_sum_and_count(self._compute_log_likelihoods(X))
        design_effect = math.prod(self._design_effects.values())
        penalty = self.n_parameters_ * math.log(n_rows / design_effect)
        return float(penalty - 2 * log_likelihood / design_effect)

    @default_errstate
    def aic(self, X: ArrayLike) -> float:
        """Return Akaike's information criterion (the copula's, with ranks). Lower is better.

        The log-likelihood is divided by the design effect of the training data.
        """
        log_likelihood, _ = compute_sum_and_count(self._compute_log_likelihoods(X))
        design_effect = math.prod(self._design_effects.values())
        return float(2 * self.n_parameters_ - 2 * log_likelihood / design_effect)

    @dispatch_to_chunks
    def _compute_log_likelihoods(self, X: ArrayLike) -> Array:
        """Return each row's log density, or that of the copula if the model has no density."""
        values = self._validate_features(X)
        if self._model.has_density:
            return self._model.compute_log_density(values, self._get_n_threads())
        return self._model.compute_copula_log_density(values, self._get_n_threads())

    @dispatch_to_chunks
    @default_errstate
    def predict_proba(self, X: ArrayLike) -> Array:
        """Return the ``(n, n_components_)`` probability that each component produced each row."""
        return self._compute_responsibilities(self._validate_features(X))

    def _compute_responsibilities(self, values: Array) -> Array:
        responsibilities = self._model.compute_responsibilities(values, self._get_n_threads())
        if self._model.latent.n_scales == 1:
            return responsibilities
        return responsibilities.reshape(len(values), self.n_components_, -1).sum(axis=2)

    @dispatch_to_chunks
    @default_errstate
    def predict(self, X: ArrayLike) -> NDArray[np.intp]:
        """Return the most probable component of each row."""
        values = self._validate_features(X)
        if self._model.latent.n_scales > 1:
            return self._compute_responsibilities(values).argmax(axis=1)
        return self._model.predict_component(values, self._get_n_threads())

    def fit_predict(
        self,
        X: ArrayLike,
        y: object = None,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
    ) -> NDArray[np.intp]:
        """Fit the model to `X`, and return the most probable component of each row."""
        return self.fit(X, sample_weight=sample_weight, groups=groups).predict(X)

    @dispatch_to_chunks
    @default_errstate
    def transform(self, X: ArrayLike) -> Array:
        """Return the marginal distribution function at each value, which is uniform on (0, 1).

        At a point mass or a discrete value, return the midpoint of the function's jump.
        """
        values = self._validate_features(X)
        return self._model.to_uniforms(values, self._get_n_threads())

    @dispatch_to_chunks
    @default_errstate
    def inverse_transform(self, X: ArrayLike) -> Any:
        """Return the marginal quantiles at the probabilities in `X`."""
        u = self._validate_uniforms(X)
        return self._decode_rows(self._model.from_uniforms(u, self._get_n_threads()))

    @default_errstate
    def conditional(self, X: ArrayLike, target: int | str) -> Warped | Categorical:
        """Return the distribution of column `target`, given each row's other observed values.

        Parameters
        ----------
        X : array_like of shape (n, d)
            The values in the target column are ignored.
        target : int or str
            The index or name of the column.

        Returns
        -------
        Warped, or Categorical for a categorical column
            A date is in days since 1970, a duration in seconds, and a time of day in hours.
        """
        values = self._validate_features(collect_rows(X))
        column = get_column_index("target", target, get_feature_names(self))
        self._require_modelled_column("target", column)
        if levels := self._table_schema.features[column].levels.values:
            n_threads = self._get_n_threads()
            probabilities = self._model.compute_level_probabilities(values, column, n_threads)
            return Categorical(levels, probabilities)
        return self._conditionals.predict_distribution(values, column, self._get_n_threads())
