"""Forward selection of the main effects and pairwise interactions that explain one response.

A term is a block of k basis functions. If they explain S noise variances, a Gaussian prior on their
coefficients raises the log evidence by at most (S - k - k log(S / k)) / 2. A term is selected if
that exceeds the log of the number of terms of its kind, by a margin.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.polynomial.chebyshev import chebvander

from mdnreg._mdn.screening import defaults
from mdnreg._mdn.screening.responses import compute_ranks, standardize_rows
from mdnreg._utils.limits import run_native_call
from mdnreg._utils.types import Array


class Term(NamedTuple):
    """The basis functions 0 to `order` of one input, or their products for a pair of inputs.

    A main effect of order 0 is linear. One of a higher order omits the linear function.
    """

    input_indices: tuple[int, ...]
    order: int

    @property
    def is_linear(self) -> bool:
        return self.order == 0 and len(self.input_indices) == 1


class SelectedTerm(NamedTuple):
    term: Term
    # Its (k, n) basis functions, orthonormal to those of the terms selected before it.
    functions: Array
    # The variance of the response that it explains, less the part that is expected by chance.
    variance: float
    # The mean number of half cycles over an input's range, weighted by explained variance.
    frequency: float


def compute_evidence_gain(explained: Array | float, size: Array | int) -> Array:
    """Return the gain in nats of `size` functions that explain `explained` noise variances."""
    ratio = np.maximum(explained / size, 1)
    return np.asarray(size * (ratio - 1 - np.log(ratio)) / 2)


class TermScreener:
    """Selects terms of the (D, n) `inputs`.

    Function 0 of an input is the input, and function k is cos(k pi rank), orthonormalized against
    the earlier ones. Functions and residuals are multiplied by the roots of the sample weights.
    """

    def __init__(self, inputs: Array, sample_weight: Array) -> None:
        self.inputs, self.sample_weight = inputs, sample_weight
        self.root_weights, self.weight_sum = np.sqrt(sample_weight), float(sample_weight.sum())
        n_inputs, n_rows = inputs.shape
        max_order = min(
            defaults.MAX_SCREENING_VALUES // inputs.size,
            int(self.weight_sum // defaults.ROWS_PER_SCREENING_FUNCTION),
        )
        self._max_order = int(np.clip(max_order, 1, defaults.MAX_SCREENING_ORDER))
        self._functions = np.empty((n_inputs, self._max_order + 1, n_rows))
        self._cosines = np.cos(np.pi * np.array([compute_ranks(x, sample_weight) for x in inputs]))
        for index, standardized in enumerate(standardize_rows(inputs, sample_weight)):
            functions = chebvander(self._cosines[index], self._max_order).T
            functions -= (functions @ sample_weight / self.weight_sum)[:, None]
            functions[0] = standardized
            self._functions[index] = self._orthonormalize(functions * self.root_weights)
        self._sizes = np.cumsum(np.einsum("dkn,dkn->dk", *[self._functions[:, 1:]] * 2), axis=1)

    def compute_selection_cost(self, term: Term) -> float:
        """Return the negative log prior probability of `term`."""
        n_inputs = len(self.inputs)
        n_choices = n_inputs if len(term.input_indices) == 1 else n_inputs * (n_inputs - 1) / 2
        return float(np.log(n_choices * (term.order + 1)))

    def select_terms(self, response: Array) -> list[SelectedTerm]:
        """Select terms for the centered `response`, in rounds of a few candidates each."""
        residuals = response * self.root_weights
        span = (self.root_weights / np.sqrt(self.weight_sum))[None]
        max_size = min(defaults.MAX_SELECTED_FUNCTIONS, self.weight_sum / 2)
        selected: list[SelectedTerm] = []
        visited: set[Term] = set()
        used_inputs: set[int] = set()
        for _ in range(defaults.MAX_SCREENING_ROUNDS):
            n_selected = len(selected)
            for term in self._list_candidates(residuals, visited):
                functions = self._evaluate_term(term)
                functions = self._orthonormalize(functions - functions @ span.T @ span)
                size = round(float(np.vdot(functions, functions)))
                if not size or len(span) + size > max_size:
                    visited.add(term)
                    continue
                coefficients = functions @ residuals
                remainder = residuals - coefficients @ functions
                noise = remainder @ remainder / (self.weight_sum - len(span) - size)
                noise += defaults.MIN_NOISE_VARIANCE
                squares = coefficients**2
                gain = compute_evidence_gain(squares.sum() / noise, size)
                variance = (squares.sum() - size * noise) / self.weight_sum
                if gain < self.compute_selection_cost(term) + defaults.MIN_TERM_GAIN or (
                    used_inputs.issuperset(term.input_indices)
                    and variance < defaults.MIN_REFINEMENT_VARIANCE * noise
                ):
                    continue
                visited.add(term)
                used_inputs.update(term.input_indices)
                frequency = np.average(self._get_frequencies(term), weights=squares)
                selected.append(SelectedTerm(term, functions, variance, float(frequency)))
                residuals, span = remainder, np.vstack([span, functions])
            if len(selected) == n_selected:
                break
        return selected

    def _list_candidates(self, residuals: Array, visited: set[Term]) -> list[Term]:
        """Return the terms that are significant if they are orthogonal to the selected ones."""
        noise = residuals @ residuals / self.weight_sum + defaults.MIN_NOISE_VARIANCE
        squares = (self._functions @ residuals) ** 2 / noise
        n_inputs = len(squares)
        gains = {Term((j,), 0): g for j, g in enumerate(compute_evidence_gain(squares[:, 0], 1))}
        main_gains = compute_evidence_gain(
            np.cumsum(squares[:, 1:], axis=1), np.maximum(self._sizes, 1)
        )
        for index, order in enumerate(main_gains.argmax(axis=1)):
            gains[Term((index,), int(order) + 1)] = main_gains[index, order]
        if n_inputs > 1:
            gains |= self._compute_pair_gains(residuals)
        min_gain = max(np.log(n_inputs), defaults.MIN_RELATIVE_TERM_GAIN * max(gains.values()))
        terms = [term for term, gain in gains.items() if gain > min_gain and term not in visited]
        return sorted(terms, key=gains.__getitem__, reverse=True)[: defaults.TERMS_PER_ROUND]

    def _compute_pair_gains(self, residuals: Array) -> dict[Term, float]:
        """Return the gains of the best interactions, by a heteroscedasticity-robust score test."""
        n_inputs, size, n_rows = self._pair_factors.shape
        return run_native_call((n_inputs * size) ** 2 * n_rows, lambda: self._test_pairs(residuals))

    def _test_pairs(self, residuals: Array) -> dict[Term, float]:
        n_inputs, size, n_rows = self._pair_factors.shape
        factors = self._pair_factors.reshape(-1, n_rows)
        weighted = factors * (residuals * self.root_weights).astype(np.float32)
        variances = weighted**2 @ (factors**2 / self.sample_weight.astype(np.float32)).T
        squares = (weighted @ factors.T) ** 2 / (variances + defaults.MIN_RESPONSE_VARIANCE)
        blocks = squares.reshape(n_inputs, size, n_inputs, size).cumsum(axis=1).cumsum(axis=3)
        first, second = np.triu_indices(n_inputs, 1)
        explained = blocks.diagonal(axis1=1, axis2=3)[first, second]
        gains = compute_evidence_gain(explained, np.arange(1, size + 1) ** 2)
        orders, max_gains = gains.argmax(axis=1), gains.max(axis=1)
        best_pairs = np.argsort(-max_gains, kind="stable")[: defaults.TERMS_PER_ROUND]
        return {
            Term((int(first[pair]), int(second[pair])), int(orders[pair])): max_gains[pair]
            for pair in best_pairs
        }

    @cached_property
    def _pair_factors(self) -> Array:
        """The (D, m, n) centered cosines whose products are interactions. They are bounded."""
        size = np.clip(defaults.MAX_PAIR_FACTORS // len(self.inputs), 1, defaults.MAX_PAIR_ORDER)
        factors = chebvander(self._cosines, size).transpose(0, 2, 1)[:, 1:]
        factors = factors - (factors @ self.sample_weight / self.weight_sum)[..., None]
        return np.ascontiguousarray(factors, np.float32)

    def _evaluate_term(self, term: Term) -> Array:
        if len(term.input_indices) == 1:
            functions = self._functions[term.input_indices[0], min(term.order, 1) : term.order + 1]
            return functions * np.sqrt(self.weight_sum)
        first, second = self._pair_factors[list(term.input_indices), : term.order + 1]
        return (first[:, None] * second).reshape(-1, first.shape[1]) * self.root_weights

    @staticmethod
    def _get_frequencies(term: Term) -> Array:
        if len(term.input_indices) == 1:
            return np.arange(1.0, max(term.order, 1) + 1)
        orders = np.arange(1.0, term.order + 2)
        return np.add.outer(orders, orders).ravel()

    def _orthonormalize(self, functions: Array) -> Array:
        """Apply Gram-Schmidt to rows of unit scale. A linearly dependent row becomes nearly 0."""
        gram = functions @ functions.T
        gram.flat[:: len(gram) + 1] += defaults.GRAM_SCHMIDT_JITTER * self.weight_sum
        return np.linalg.inv(np.linalg.cholesky(gram)) @ functions
