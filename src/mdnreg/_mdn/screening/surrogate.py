"""A regression of one response on the inputs: a Bayesian linear part, and selected other terms."""

from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from mdnreg._mdn.screening import defaults
from mdnreg._mdn.screening.responses import compute_shape_responses
from mdnreg._mdn.screening.ridge import maximize_ridge_evidence
from mdnreg._mdn.screening.terms import SelectedTerm, TermScreener
from mdnreg._utils.limits import decompose_symmetric
from mdnreg._utils.types import Array, Mask


@dataclass(frozen=True)
class LinearPosterior:
    """The Gaussian posterior of D coefficients."""

    mean: Array
    # The (D, m) matrix R such that R @ R.T is the covariance, and the orthonormal vectors that it
    # rescales.
    axes: Array
    eigenvectors: Array
    noise_variance: float
    # The number of well-determined coefficients.
    gamma: float
    # The Kullback-Leibler divergence from the prior, in nats.
    divergence: float
    # Relative to a model with no inputs.
    log_evidence: float

    def draw_deviation(self, rng: np.random.Generator) -> Array:
        """Return a draw less the mean. It does not depend on the signs of the eigenvectors."""
        return self.axes @ (rng.standard_normal(len(self.mean)) @ self.eigenvectors)


@dataclass(frozen=True)
class Surrogate:
    linear: LinearPosterior
    nonlinear_terms: list[SelectedTerm]
    residuals: Array


def fit_surrogates(
    screener: TermScreener, location_responses: Array, max_degree: int
) -> list[Surrogate]:
    """Regress the location responses, and then the shape responses of their residuals."""
    surrogates = [fit_surrogate(screener, response) for response in location_responses]
    residuals = np.array([surrogate.residuals for surrogate in surrogates])
    shapes = compute_shape_responses(residuals, screener.sample_weight, max_degree)
    return surrogates + [fit_surrogate(screener, response) for response in shapes]


def fit_surrogate(screener: TermScreener, response: Array) -> Surrogate:
    """Regress the standardized `response` on the inputs of `screener`."""
    terms = screener.select_terms(response)
    surrogate, is_dense = _fit_linear_part(screener, response, terms)
    if is_dense:
        # A dense linear signal acts as noise in the selection, so select again without it.
        terms = screener.select_terms(response - surrogate.linear.mean @ screener.inputs) + [
            entry for entry in terms if entry.term.is_linear
        ]
        surrogate, _ = _fit_linear_part(screener, response, terms)
    return surrogate


def _fit_linear_part(
    screener: TermScreener, response: Array, terms: list[SelectedTerm]
) -> tuple[Surrogate, bool]:
    """Return the surrogate with the best prior, and whether that includes unselected inputs."""
    nonlinear_terms = [entry for entry in terms if not entry.term.is_linear]
    roots = screener.root_weights
    span = np.vstack(
        [roots / np.sqrt(screener.weight_sum), *(entry.functions for entry in nonlinear_terms)]
    )
    rows = np.vstack([screener.inputs, response]) * roots
    rows -= rows @ span.T @ span
    gram = rows @ rows.T
    degrees_of_freedom = max(screener.weight_sum - np.vdot(span, span), 1)
    is_selected: Mask = np.zeros(len(screener.inputs), bool)
    is_selected[[index for entry in terms for index in entry.term.input_indices]] = True
    linear_terms = [entry.term for entry in terms if entry.term.is_linear]
    selection_cost = sum(map(screener.compute_selection_cost, linear_terms))

    options = []
    scales = defaults.UNSELECTED_PRIOR_SCALES if is_selected.any() else (0, 1)
    for scale in (0,) if is_selected.all() else scales:
        posterior = fit_ridge(gram, np.where(is_selected, 1.0, scale), degrees_of_freedom)
        # A scale of 1 makes no use of the selection, and a positive scale adds one term.
        cost = (scale < 1) * selection_cost + (scale > 0) * defaults.MIN_TERM_GAIN
        options.append((posterior.log_evidence - cost, scale, posterior))
    _, scale, linear = max(options, key=itemgetter(0))
    residuals = (rows[-1] - linear.mean @ rows[:-1]) / roots
    return Surrogate(linear, nonlinear_terms, residuals), scale > 0


def fit_ridge(gram: Array, prior_scales: Array, degrees_of_freedom: float) -> LinearPosterior:
    """Return the posterior under the prior N(0, t noise diag(prior_scales**2)), for the best t.

    `gram` is the Gram matrix of D inputs followed by the response.
    """
    sum_of_squares = gram[-1, -1] + defaults.MIN_NOISE_VARIANCE * degrees_of_freedom
    # An input whose prior scale is 0 has no effect on the posterior.
    active = np.flatnonzero(prior_scales)
    eigenvectors = np.zeros((len(prior_scales), len(active)))
    eigenvalues, eigenvectors[active] = decompose_symmetric(
        gram[np.ix_(active, active)] * np.outer(*[prior_scales[active]] * 2)
    )
    eigenvalues = np.maximum(eigenvalues, 0)
    projections = (prior_scales * gram[-1, :-1]) @ eigenvectors
    optimum = maximize_ridge_evidence(
        eigenvalues,
        projections[None],
        sum_of_squares,
        sum_of_squares - gram[-1, -1],
        degrees_of_freedom,
        defaults.PRIOR_VARIANCE_RATIOS,
    )
    ratio, noise, log_determinant, log_evidence = np.ravel(optimum)
    variances = ratio / (1 + ratio * eigenvalues)
    coefficients, gamma = variances * projections, variances @ eigenvalues
    prior_term = coefficients @ coefficients / (noise * ratio)
    scaled_vectors = prior_scales[:, None] * eigenvectors
    return LinearPosterior(
        mean=scaled_vectors @ coefficients,
        axes=scaled_vectors * np.sqrt(noise * variances),
        eigenvectors=eigenvectors,
        noise_variance=float(noise),
        gamma=float(gamma),
        divergence=float(log_determinant + prior_term - gamma) / 2,
        log_evidence=float(log_evidence),
    )
