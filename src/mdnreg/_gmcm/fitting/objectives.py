"""The two optimization problems that the search solves, with one interface."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from mdnreg._gmcm.fitting import defaults
from mdnreg._gmcm.fitting.em import MixtureFit, run_em
from mdnreg._gmcm.fitting.likelihood import Likelihood, create_likelihood
from mdnreg._gmcm.fitting.maximization import maximize_posterior
from mdnreg._gmcm.latent import LatentMixture
from mdnreg._gmcm.missing_patterns import MissingPatternBatch
from mdnreg._utils.parallel import Workers
from mdnreg._utils.types import Array, Progress


@dataclass(frozen=True)
class MixtureProblem:
    """The fit of a Gaussian mixture to the points on their given scale."""

    points: MissingPatternBatch
    min_variances: Array
    workers: Workers
    progress: Progress
    max_penalty_factor: ClassVar[float] = defaults.MAX_MIXTURE_PENALTY_FACTOR

    def sample_rows(self, max_rows: int, rng: np.random.Generator) -> Self:
        """Return the same problem on at most `max_rows` of the points."""
        points = self.points.sample_batch(max_rows, rng)
        return self if points is self.points else replace(self, points=points)

    def compute_latent_points(self, mixture: LatentMixture) -> MissingPatternBatch:
        """Return the points on the scale where `mixture` is their density."""
        return self.points

    def optimize_mixture(self, start: LatentMixture, n_steps: int, tol: float) -> MixtureFit:
        self.progress()
        return run_em(self.points, start, self.min_variances, n_steps, tol, self.workers)

    def optimize_with_warm_up(
        self, subproblem: Self, start: LatentMixture, n_steps: int, tol: float
    ) -> MixtureFit:
        """Optimize on the sample in `subproblem` first, and then on all the points."""
        warm_start = subproblem.optimize_mixture(start, n_steps, tol).latent
        return self.optimize_mixture(warm_start, n_steps, tol)


class CopulaProblem(MixtureProblem):
    """The fit of a Gaussian mixture copula to points that are normal scores."""

    max_penalty_factor = defaults.MAX_COPULA_PENALTY_FACTOR

    @cached_property
    def _likelihood(self) -> Likelihood:
        return create_likelihood(self.points, self.workers)

    def compute_latent_points(self, mixture: LatentMixture) -> MissingPatternBatch:
        return self._likelihood.compute_latent_points(mixture.parameters)

    def optimize_mixture(self, start: LatentMixture, n_steps: int, tol: float) -> MixtureFit:
        return maximize_posterior(self._likelihood, start, n_steps, tol, self.progress)

    def optimize_with_warm_up(
        self, subproblem: Self, start: LatentMixture, n_steps: int, tol: float
    ) -> MixtureFit:
        return maximize_posterior(
            self._likelihood, start, n_steps, tol, self.progress, subproblem._likelihood
        )
