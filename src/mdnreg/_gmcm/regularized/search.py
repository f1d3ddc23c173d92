"""The search for the number of clusters, their covariance structure and their tails."""

from dataclasses import dataclass, replace

import numpy as np

from mdnreg._gmcm.regularized import defaults
from mdnreg._gmcm.regularized.em import State, map_to_latent_scale, run_em_step
from mdnreg._gmcm.regularized.scale_mixture import fit_scale_mixture
from mdnreg._gmcm.regularized.splits import (
    Residuals,
    SplitRule,
    compute_split_gains,
    get_split_rules,
)
from mdnreg._utils.parallel import Workers
from mdnreg._utils.types import Array, Mask, Progress


def get_cluster_penalty(state: State) -> float:
    """Return the optimism, in nats, that each cluster adds to the cross-validated score.

    It arises because a row influences the clusters of the rows in other folds.
    """
    return defaults.CLUSTER_PENALTY + defaults.PENALTY_PER_PARAMETER * len(state.points)


def compute_criterion(state: State) -> float:
    return state.score - state.n_clusters * get_cluster_penalty(state)


def is_stationary(previous: State, state: State) -> bool:
    """Return whether a step drew nearly the same as the last, so that more would change nothing."""
    is_drawn = not state.table.is_complete or len(state.hyperparameters.scales.weights) > 1
    changed_fraction = np.mean(previous.clusters != state.clusters)
    return bool(not is_drawn and changed_fraction <= defaults.MAX_STATIONARY_CHANGE)


def _get_min_gain(state: State) -> float:
    """Return the gain in the criterion that a larger mixture needs to replace `state`."""
    has_heavy_tails = len(state.hyperparameters.scales.weights) > 1
    gain = defaults.MIN_ROUND_GAIN_OVER_HEAVY_TAILS if has_heavy_tails else defaults.MIN_ROUND_GAIN
    return gain * state.table.weight_sum


@dataclass(frozen=True)
class Search:
    """Grows a mixture. If `n_components` is not None, it stops at that many Gaussians."""

    n_components: int | None
    rng: np.random.Generator
    workers: Workers
    progress: Progress

    def run_step(self, state: State, *, rescales: bool = False) -> State:
        """Take a step of EM.

        If it `rescales`, or has heavy tails, the rows first move to the mixture's own margins.
        """
        self.progress()
        parameters = state.fold_parameters
        if state.table.is_copula and (rescales or len(state.hyperparameters.scales.weights) > 1):
            scale = state.parameters.mixture
            observations, log_margins = map_to_latent_scale(state.table, scale)
            state = replace(state, scale=scale, observations=observations, log_margins=log_margins)
        return run_em_step(state, parameters, self.rng, self.workers)[0]

    def refit_state(self, state: State, n_steps: int) -> State:
        """Select the hyperparameters again, and take up to `n_steps` with them."""
        state = state.select_hyperparameters()
        for _ in range(n_steps):
            previous, state = state, self.run_step(state)
            if is_stationary(previous, state):
                break
        return state

    def adapt_scale(self, state: State) -> State:
        """Return `state` on a latent scale nearer its own margins, if that fits better.

        It can fit worse, since a step that moves the margins ignores how they move the rows.
        """
        if not (state.table.is_copula and 1 < state.n_clusters <= defaults.MAX_RESCALED_CLUSTERS):
            return state
        for _ in range(defaults.MAX_RESCALING_ROUNDS):
            candidate = state
            for _ in range(defaults.N_RESCALING_STEPS):
                candidate = self.run_step(candidate, rescales=True)
            gain = candidate.score - state.score
            state = candidate if gain > 0 else state
            if gain < defaults.MIN_ROUND_GAIN * state.table.weight_sum:
                break
        return state

    def converge_state(self, state: State) -> State:
        """Refit until the score stops rising, which takes long if many values are unobserved."""
        previous_score = -np.inf
        for _ in range(defaults.MAX_START_ROUNDS):
            previous, state = state, self.refit_state(state, defaults.N_START_STEPS)
            min_score = previous_score + defaults.MIN_ROUND_GAIN * state.table.weight_sum
            if state.score < min_score or is_stationary(previous, state):
                break
            previous_score = state.score
        return state

    def grow_mixture(self, state: State, *, grows: bool) -> State:
        """Split clusters, if it `grows`, until each rule has failed to raise the criterion."""
        state, rules = self.adapt_scale(self.converge_state(state)), get_split_rules(state)
        best, n_failures = self.add_heavy_tails(state), 0
        for _ in range(defaults.MAX_ROUNDS if grows else 0):
            is_slow = state.n_clusters > defaults.MAX_RETRIED_CLUSTERS
            is_slow |= len(state.points) > defaults.MAX_RETRIED_COLUMNS
            max_failures = 1 if is_slow else len(rules)
            if n_failures >= max_failures or state.n_clusters >= self._get_max_clusters(state):
                break
            candidate, n_failures = self.split_clusters(state, rules[0]), n_failures + 1
            if candidate.n_clusters < defaults.MIN_GROWTH_FACTOR * state.n_clusters:
                rules = [*rules[1:], rules[0]]
            if self.n_components:
                best, state, n_failures = candidate, candidate, 0
            elif compute_criterion(candidate) > compute_criterion(state):
                state, candidate = candidate, self.add_heavy_tails(candidate)
                if compute_criterion(candidate) > compute_criterion(best) + _get_min_gain(best):
                    best, n_failures = candidate, 0
        return best

    def split_clusters(self, state: State, rule: SplitRule) -> State:
        """Split every cluster, run EM, and undo the splits that gain too little."""
        state = state.assign_clusters(state.clusters)
        is_large = state.statistics.counts >= (0 if self.n_components else defaults.MIN_SPLIT_ROWS)
        is_second = (rule(Residuals(state), self.rng) > 0) & is_large[state.clusters]
        labels = 2 * state.clusters + is_second
        parents = np.unique(labels) // 2
        split = self.refit_state(state.assign_clusters(labels), defaults.N_SPLIT_STEPS)
        drawn, responsibilities = run_em_step(split, split.fold_parameters, self.rng, self.workers)
        merged = replace(split, n_clusters=state.n_clusters, clusters=parents[split.clusters])
        gains = compute_split_gains(drawn, responsibilities, merged, parents, self.workers)
        gains[np.bincount(parents) < 2] = -np.inf
        if not (is_kept := self._select_splits(gains, split)).any():
            return state
        labels = np.where(is_kept[parents], len(parents) + np.arange(len(parents)), parents)
        state = drawn.assign_clusters(labels[drawn.clusters])
        if state.n_clusters < (self.n_components or 0):
            # Only the last round's result is used, if the size is given.
            return state
        return self.adapt_scale(self.refit_state(state, defaults.N_MERGE_STEPS))

    def _select_splits(self, gains: Array, state: State) -> Mask:
        """Keep the best splits. A much smaller gain waits, since it may vanish after the others."""
        ranks = np.argsort(np.argsort(-gains))
        min_gain = defaults.MIN_RELATIVE_SPLIT_GAIN * gains.max()
        penalty = get_cluster_penalty(state)
        if len(gains) <= defaults.MAX_RESCALED_CLUSTERS:
            # A few clusters are read as groups, so a chance split does more harm than a missed one.
            structure, row_count = state.hyperparameters.structure, state.statistics.counts.mean()
            count = structure.count_own_correlations(len(state.points), row_count)
            penalty += defaults.PENALTY_PER_PARAMETER * count
        is_kept = gains >= max(penalty, min_gain)
        if self.n_components:
            is_kept |= ranks <= (defaults.MIN_GROWTH_FACTOR - 1) * len(gains)
        return is_kept & (ranks < self._get_max_clusters(state) - len(gains))

    def _get_max_clusters(self, state: State) -> int:
        max_clusters = defaults.MAX_COVARIANCE_ENTRIES // len(state.points) ** 2
        return self.n_components or min(max_clusters, defaults.MAX_CLUSTERS)

    def add_heavy_tails(self, state: State) -> State:
        """Return `state` with t distributions for clusters, if they fit better."""
        table = state.table
        if (
            self.n_components
            or state.n_clusters > defaults.MAX_RESCALED_CLUSTERS
            or len(state.points) > defaults.MAX_HEAVY_TAIL_COLUMNS
            or np.mean(np.less(*table.intervals)) > defaults.MAX_HEAVY_TAIL_INTERVAL_FRACTION
        ):
            return state
        candidate = state
        for _ in range(defaults.N_HEAVY_TAIL_STEPS):
            candidate = candidate.assign_clusters(candidate.clusters)
            distances = Residuals(candidate).distances
            scales, gain = fit_scale_mixture(distances, len(state.points), table.sample_weight)
            if not gain >= defaults.MIN_HEAVY_TAIL_GAIN:
                return state
            hyperparameters = replace(candidate.hyperparameters, scales=scales)
            candidate = self.run_step(replace(candidate, hyperparameters=hyperparameters))
        return candidate if candidate.score > state.score + defaults.MIN_HEAVY_TAIL_GAIN else state
