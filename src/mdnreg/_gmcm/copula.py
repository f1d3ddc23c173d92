"""The Gaussian mixture copula of Tewari, Shashanka and Giering."""

import warnings
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
lazy from sklearn.exceptions import ConvergenceWarning

from mdnreg._data.chunked_dataset import ChunkedDataset
from mdnreg._data.groups import encode_groups
from mdnreg._data.joint_dependence import apply_design_effects
from mdnreg._data.weighting import rescale_weights
from mdnreg._gmcm.fitting.copula import fit_copula
from mdnreg._gmcm.latent import LatentMixture
from mdnreg._gmcm.uniforms import (
    CLOSED_UNIT_INTERVAL,
    OPEN_UNIT_INTERVAL,
    UniformPredictor,
    uniforms_to_normal_scores,
)
from mdnreg._utils import arrays
from mdnreg._utils.checks import as_generator, check_auto, check_n_threads, check_number
from mdnreg._utils.errstate import default_errstate
from mdnreg._utils.limits import require_memory
from mdnreg._utils.parallel import start_workers
from mdnreg._utils.types import Array, Seed
from mdnreg.distributions import _checks as checks

# Further from 0, in standard deviations, a double cannot resolve positions within a component.
MAX_STANDARDIZED_MEAN = 1e12
# Within these standard deviations, products of variances neither overflow nor underflow.
MIN_SCALE, MAX_SCALE = 1e-25, 1e25


def warn_not_converged(message: str) -> None:
    """Issue a ConvergenceWarning at the caller of a public function that has one decorator."""
    warnings.warn(message, ConvergenceWarning, stacklevel=4)


class GaussianMixtureCopula:
    """The dependence of a Gaussian mixture, without its margins.

    With psi the mixture's density, and psi_j and Psi_j the density and distribution function of
    its margin j, the density is ``c(u) = psi(y) / prod_j psi_j(y_j)`` at ``Psi_j(y_j) = u_j``.

    Methods take `u` of shape (n, d), or (d,) for one point. A NaN entry is marginalized. Densities
    and posteriors replace an entry of 0 or 1 by the nearest double inside the interval.

    Parameters
    ----------
    weights : array_like of shape (K,)
        They must sum to 1.
    means : array_like of shape (K, d)
    covariances : array_like of shape (K, d, d)
        Symmetric and positive definite.

    Attributes
    ----------
    effective_sample_size_ : float
        The number of independent rows that the data of `fit` were worth. It is NaN for a copula
        that was constructed from its parameters.

    Examples
    --------
    >>> from mdnreg import GaussianMixtureCopula
    >>> cross = [[[1, 0.9], [0.9, 1]], [[1, -0.9], [-0.9, 1]]]
    >>> copula = GaussianMixtureCopula([0.5, 0.5], [[0, 0], [0, 0]], cross)
    >>> copula.pdf([[0.9, 0.9], [0.9, 0.5]]).round(2)
    array([2.5 , 0.07])
    >>> copula.cdf([[0.5, 0.5]]).round(3)
    array([0.25])
    """

    _latent: LatentMixture
    effective_sample_size_ = np.nan

    @default_errstate
    def __init__(self, weights: ArrayLike, means: ArrayLike, covariances: ArrayLike) -> None:
        weights = checks.as_finite_array("weights", weights)
        means = checks.as_finite_array("means", means)
        covariances = checks.as_finite_array("covariances", covariances)
        if not (
            means.ndim == 2
            and means.size
            and weights.shape == means.shape[:1]
            and covariances.shape == (*means.shape, means.shape[1])
        ):
            raise ValueError(
                "weights, means and covariances need shapes (K,), (K, d) and (K, d, d), but have "
                f"{weights.shape}, {means.shape} and {covariances.shape}."
            )
        checks.check_weights(weights, len(weights))
        covariances = _check_covariances(covariances)
        is_valid = np.abs(means) <= MAX_STANDARDIZED_MEAN * np.sqrt(covariances.diagonal(0, 1, 2))
        checks.check_elements("means", means, is_valid, "lie within 1e12 standard deviations of 0")
        self._latent = LatentMixture(weights / weights.sum(), means.copy(), covariances)

    @classmethod
    def _from_latent(cls, latent: LatentMixture, effective_sample_size: float = np.nan) -> Self:
        """Construct a copula from a valid mixture, without checking it."""
        self = cls.__new__(cls)
        self._latent, self.effective_sample_size_ = latent, effective_sample_size
        return self

    @classmethod
    @default_errstate
    def fit(
        cls,
        u: ArrayLike,
        n_components: int | str = "auto",
        *,
        sample_weight: ArrayLike | None = None,
        weight_type: str = "auto",
        groups: ArrayLike | None = None,
        n_init: int | str = "auto",
        max_iter: int = 1000,
        tol: float = 1e-5,
        rng: Seed = None,
        n_threads: int | None = None,
    ) -> Self:
        """Fit a copula by maximum likelihood, with a weak prior against degenerate components.

        Its latent margins have mean 0 and variance 1, and its components are sorted by
        decreasing weight.

        Parameters
        ----------
        u : array_like of shape (n, d)
            Values in [0, 1] with uniform margins, such as ranks over n + 1. NaN is missing.
        n_components : int or "auto"
            "auto" adds components while the estimated validation log-likelihood increases.
        sample_weight : array_like of shape (n,), optional
            Counts of the rows, or relative weights on any scale.
        weight_type : {"auto", "relative", "frequency"}
            How `sample_weight` and duplicate rows are read, as in `GMCM`.
        groups : array_like of shape (n,), optional
            Labels of any type. Rows with the same label, such as a subject's, may be dependent.
        n_init : int or "auto"
            The number of short fits from which the best is continued.
        max_iter : int
            The maximum number of quasi-Newton steps. Reaching it gives a warning.
        tol : float
            The fit ends when five steps gain less than this, in nats a row. With
            n_components="auto", it is multiplied by max(1, n_parameters / 50).
        rng : int or numpy.random.Generator, optional
        n_threads : int, optional
            The default is every available core. Results do not depend on it.

        Examples
        --------
        >>> truth = GaussianMixtureCopula([0.7, 0.3], [[0, 0], [4, 4]], [np.eye(2), np.eye(2)])
        >>> GaussianMixtureCopula.fit(truth.sample(5000, rng=0), 2, rng=0).weights.round(1)
        array([0.7, 0.3])
        """
        points = _as_uniforms(u)
        if points.ndim != 2 or not points.size:
            raise ValueError(
                f"u must have shape (n, d) with n > 0 and d > 0, but has shape {points.shape}."
            )
        row_weights = arrays.as_sample_weight(sample_weight, len(points))
        has_weight = row_weights > 0
        arrays.require_enough_rows("u", int(has_weight.sum()))
        arrays.require_variation("u", u, points if has_weight.all() else points[has_weight])
        component_count = check_auto("n_components", n_components, 1, integer=True)
        dataset = ChunkedDataset.from_arrays(points, np.empty((len(points), 0)), row_weights)
        dataset = rescale_weights(dataset, weight_type, "u")
        dataset = apply_design_effects(dataset, encode_groups(groups, dataset))
        if (component_count or 1) > (n_rows := len(dataset)):
            raise ValueError(f"n_components is {component_count}, but u has only {n_rows} rows.")
        with start_workers(check_n_threads(n_threads)) as workers:
            fit = fit_copula(
                uniforms_to_normal_scores(
                    points if n_rows == len(points) else points[dataset.get_active_mask()],
                    n_threads,
                ),
                dataset.get_active_weights(),
                n_components=component_count,
                n_init=check_auto("n_init", n_init, 1, integer=True),
                max_iter=check_number("max_iter", max_iter, 1, integer=True),
                tol=check_number("tol", tol, 0),
                rng=as_generator("rng", rng),
                workers=workers,
                progress=lambda: None,
            )
        if not fit.converged:
            warn_not_converged(f"The copula had not converged in {max_iter} steps. Raise max_iter.")
        return cls._from_latent(fit.latent, dataset.weight_sum)

    def __repr__(self) -> str:
        return "<GaussianMixtureCopula: {} components, {} columns>".format(*self.means.shape)

    @property
    def weights(self) -> Array:
        """The components' weights: a read-only array of shape (K,)."""
        return _make_read_only_view(self._latent.weights)

    @property
    def means(self) -> Array:
        """The components' means: a read-only array of shape (K, d)."""
        return _make_read_only_view(self._latent.means)

    @property
    def covariances(self) -> Array:
        """The components' covariances: a read-only array of shape (K, d, d)."""
        return _make_read_only_view(self._latent.covariances)

    @default_errstate
    def logpdf(self, u: ArrayLike, *, n_threads: int | None = None) -> Array:
        """The log of the density, of shape (n,)."""
        points, index = self._check_points(u)
        predictor = UniformPredictor(self._latent, OPEN_UNIT_INTERVAL)
        return predictor.compute_log_density(points, check_n_threads(n_threads))[index]

    def pdf(self, u: ArrayLike, *, n_threads: int | None = None) -> Array:
        """The density, of shape (n,)."""
        with np.errstate(over="ignore", under="ignore"):
            return np.exp(self.logpdf(u, n_threads=n_threads))

    @default_errstate
    def cdf(self, u: ArrayLike, *, rng: Seed = 0, n_threads: int | None = None) -> Array:
        """The probability that no coordinate exceeds its entry of u, of shape (n,).

        With more than two columns it is a quasi-Monte Carlo estimate, whose points come from `rng`.
        Its relative error is small even in the far tail.
        """
        return self._compute_orthant_probabilities(u, rng, n_threads, is_upper=False)

    @default_errstate
    def ccdf(self, u: ArrayLike, *, rng: Seed = 0, n_threads: int | None = None) -> Array:
        """The probability that every coordinate exceeds its entry of u, computed as `cdf` is."""
        return self._compute_orthant_probabilities(u, rng, n_threads, is_upper=True)

    def _compute_orthant_probabilities(
        self, u: ArrayLike, rng: Seed, n_threads: int | None, *, is_upper: bool
    ) -> Array:
        points, index = self._check_points(u)
        predictor = UniformPredictor(self._latent, CLOSED_UNIT_INTERVAL)
        generator, n_threads = as_generator("rng", rng), check_n_threads(n_threads)
        return predictor.compute_cdf(points, generator, n_threads, is_upper=is_upper)[index]

    @default_errstate
    def latent(self, u: ArrayLike, *, n_threads: int | None = None) -> Array:
        """The latent points y, of shape (n, d). They are infinite where u is 0 or 1."""
        points, index = self._check_points(u)
        predictor = UniformPredictor(self._latent, CLOSED_UNIT_INTERVAL)
        return predictor.compute_latent_rows(points, check_n_threads(n_threads))[index]

    @default_errstate
    def posterior(self, u: ArrayLike, *, n_threads: int | None = None) -> Array:
        """The probability that each component produced u, of shape (n, K)."""
        points, index = self._check_points(u)
        predictor = UniformPredictor(self._latent, OPEN_UNIT_INTERVAL)
        return predictor.compute_responsibilities(points, check_n_threads(n_threads))[index]

    @default_errstate
    def sample(self, n: int = 1, *, rng: Seed = None, n_threads: int | None = None) -> Array:
        """Random samples of shape (n, d), strictly between 0 and 1."""
        n = check_number("n", n, 0, integer=True)
        require_memory(8.0 * n * self.means.shape[1], "This sample", "Lower n.")
        predictor = UniformPredictor(self._latent, OPEN_UNIT_INTERVAL)
        return predictor.sample(n, as_generator("rng", rng), check_n_threads(n_threads))

    def _check_points(self, u: ArrayLike) -> tuple[Array, int | slice]:
        """Return (n, d) uniforms, and an index that drops a result's first axis if u is 1-D."""
        points, d = _as_uniforms(u), self.means.shape[1]
        if points.ndim not in (1, 2) or points.shape[-1] != d or not points.size:
            raise ValueError(
                f"u must have shape (n, {d}) with n > 0, or ({d},), but has shape {points.shape}."
            )
        return points.reshape(-1, d), slice(None) if points.ndim == 2 else 0


def _as_uniforms(u: ArrayLike) -> Array:
    points = arrays.as_float_array("u", u)
    is_outside = (points < 0) | (points > 1)
    if np.count_nonzero(is_outside):
        label = arrays.format_column_label(
            "u", u, int(np.nonzero(np.atleast_1d(is_outside))[-1][0])
        )
        raise ValueError(f"{label} must lie in [0, 1], but holds {points[is_outside][0]}.")
    return points


def _check_covariances(covariances: Array) -> Array:
    """Validate the covariances, and return a copy without asymmetry from rounding."""
    for k, matrix in enumerate(covariances):
        try:
            np.linalg.cholesky(matrix)
        except np.linalg.LinAlgError:
            raise ValueError(f"covariances[{k}] is not positive definite.") from None
        scales = np.sqrt(matrix.diagonal())
        if (np.abs(matrix - matrix.T) > checks.INPUT_TOLERANCE * np.outer(scales, scales)).any():
            raise ValueError(f"covariances[{k}] is not symmetric.")
        if scales.min() < MIN_SCALE or scales.max() > MAX_SCALE:
            raise ValueError(
                f"The variances in covariances[{k}] must lie between 1e-50 and 1e50; got "
                f"{matrix.diagonal()}."
            )
    return np.tril(covariances) + np.tril(covariances, -1).mT


def _make_read_only_view(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
