"""Starting points for the search: supervised metrics, and a term that the basis must resolve."""

from dataclasses import dataclass

import numpy as np

from mdnreg._data.dataset import Batch
from mdnreg._mdn.context import TrainingContext
from mdnreg._mdn.fixed import defaults
from mdnreg._mdn.fixed.metric import Metric, compute_information_root, make_supervised_metrics
from mdnreg._mdn.screening.defaults import MAX_SHAPE_DEGREE, SCALE_DEGREE
from mdnreg._mdn.screening.responses import compute_location_responses
from mdnreg._mdn.screening.surrogate import Surrogate, fit_surrogates
from mdnreg._mdn.screening.terms import SelectedTerm, TermScreener
from mdnreg._utils.limits import get_block_size
from mdnreg._utils.types import Array


@dataclass(frozen=True)
class Proposals:
    metrics: list[Metric]
    # The most informative term whose frequency is too high for the initial basis, if any.
    high_frequency_term: SelectedTerm | None = None


def screen_inputs(
    context: TrainingContext, sample: Batch, covariance: Array, seed: int, *, with_metrics: bool
) -> Proposals:
    """Return the proposals for the inputs of `context`, whose covariance is given."""
    rng, n_inputs = np.random.default_rng(seed), len(context.inputs)
    if not with_metrics or n_inputs <= defaults.MAX_PILOT_INPUTS:
        pilot_sample = sample.sample_batch(defaults.PILOT_ROWS, rng)
        surrogates = _fit_surrogates(context, pilot_sample, SCALE_DEGREE)
        root = compute_information_root(surrogates, context.inputs, covariance)
        eigenvalues = np.linalg.eigvalsh(root.T @ root)
        term = _find_high_frequency_term(surrogates)
        is_isotropic = eigenvalues[0] > defaults.MIN_ISOTROPY * eigenvalues[-1] and (
            term is None or term.frequency <= defaults.MAX_ISOTROPIC_FREQUENCY
        )
        if is_isotropic or not with_metrics:
            return Proposals([], term)
    max_rows = get_block_size(
        n_inputs, defaults.MAX_SCREENING_INPUT_VALUES, min_rows=defaults.BASIS_SAMPLE_ROWS
    )
    sample = sample.sample_batch(min(max_rows, defaults.MAX_SCREENING_ROWS), rng)
    surrogates = _fit_surrogates(context, sample, MAX_SHAPE_DEGREE)
    root = compute_information_root(surrogates, context.inputs, covariance)
    posteriors = [surrogate.linear for surrogate in surrogates]
    metrics = make_supervised_metrics(root, posteriors, covariance, sample.weight_sum, rng)
    return Proposals(metrics, _find_high_frequency_term(surrogates))


def _fit_surrogates(context: TrainingContext, sample: Batch, max_degree: int) -> list[Surrogate]:
    screener = TermScreener(context.inputs.encode(sample.X)[0], sample.sample_weight)
    return fit_surrogates(screener, compute_location_responses(context.targets, sample), max_degree)


def _find_high_frequency_term(surrogates: list[Surrogate]) -> SelectedTerm | None:
    """Return the term, unless the initial basis finds enough signal without resolving it."""
    total_information = sum(1 / surrogate.linear.noise_variance - 1 for surrogate in surrogates)
    best_term = None
    best_information = np.clip(
        defaults.MIN_RESTART_FRACTION * total_information, *defaults.RESTART_INFORMATION_BOUNDS
    )
    for surrogate in surrogates:
        for term in surrogate.nonlinear_terms:
            information = term.variance / surrogate.linear.noise_variance
            if term.frequency >= defaults.MIN_RESTART_FREQUENCY and information > best_information:
                best_term, best_information = term, information
    return best_term
