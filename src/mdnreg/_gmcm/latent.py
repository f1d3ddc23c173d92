"""The latent Gaussian mixture of a copula, evaluated at normal scores z = ndtri(u)."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from mdnreg._core import copula as core
from mdnreg._gmcm.level_evaluator import LevelEvaluator
from mdnreg._gmcm.levels import LevelColumn
from mdnreg._gmcm.missing_patterns import MixtureParameters, count_component_parameters
from mdnreg._gmcm.prediction import BatchPredictor, Evaluator
from mdnreg._utils.caching import PickleFieldsMixin
from mdnreg._utils.parallel import Workers
from mdnreg._utils.types import Array, Indices
from mdnreg.distributions import Mixture
from mdnreg.distributions._warp import compute_margin_logpdf

# The tolerance of the tables that predictions use, in normal scores. The actual error is about a
# tenth of this.
PREDICTION_TOLERANCE = 1e-12


def tabulate_margins(
    mixture: MixtureParameters, tolerance: float, workers: Workers, *, to_scores: bool = False
) -> core.MarginMap:
    """Tabulate each margin's map from normal scores to latent points, or its inverse."""
    scales = np.sqrt(mixture.covariances.diagonal(0, 1, 2).T, order="C")
    margin_map = core.MarginMap(mixture.weights, np.ascontiguousarray(mixture.means.T), scales)
    workers.run(lambda j: margin_map.build_table(j, to_scores, tolerance), range(len(scales)))
    return margin_map


@dataclass(frozen=True, eq=False)
class LatentMixture(BatchPredictor, PickleFieldsMixin):
    """Weights (K,), means (K, d) and covariances (K, d, d). NaN marks a missing score.

    `level_probabilities` has a (K, L) array for each level column, which levels.py describes.
    Each cluster is `n_scales` consecutive components, which differ only in scale.
    """

    weights: Array
    means: Array
    covariances: Array
    level_probabilities: dict[int, Array] = field(default_factory=dict)
    n_scales: int = 1

    def __post_init__(self) -> None:
        for name in MixtureParameters._fields:
            object.__setattr__(self, name, np.ascontiguousarray(getattr(self, name), np.float64))

    @staticmethod
    def create_standard_normal(d: int) -> LatentMixture:
        return LatentMixture(np.ones(1), np.zeros((1, d)), np.eye(d)[None])

    @cached_property
    def level_columns(self) -> dict[int, LevelColumn]:
        return {j: LevelColumn(self.weights, p) for j, p in self.level_probabilities.items()}

    @property
    def n_clusters(self) -> int:
        return len(self.weights) // self.n_scales

    @cached_property
    def gaussian_columns(self) -> Indices:
        """The columns that are not level columns, or else the first.

        The core needs a column, and the latent variable of a level column does no harm there.
        """
        columns = [j for j in range(self.means.shape[1]) if j not in self.level_probabilities]
        return np.array(columns or [0])

    @cached_property
    def gaussian_mixture(self) -> LatentMixture:
        """The mixture of `gaussian_columns`, in which no column has levels."""
        return self.select_columns(self.gaussian_columns).drop_levels()

    def drop_levels(self) -> LatentMixture:
        """Return the same mixture, with every level column independent of the others."""
        return replace(self, level_probabilities={})

    def select_columns(self, columns: Indices) -> LatentMixture:
        """Return the marginal mixture of `columns`."""
        levels = self.level_probabilities
        return LatentMixture(
            self.weights,
            self.means[:, columns],
            self.covariances[:, columns[:, None], columns],
            {i: levels[j] for i, j in enumerate(columns) if j in levels},
            self.n_scales,
        )

    @property
    def parameters(self) -> MixtureParameters:
        return MixtureParameters(self.weights, self.means, self.covariances)

    @property
    def mixture(self) -> LatentMixture:
        return self

    @cached_property
    def evaluator(self) -> Evaluator:
        if self.level_probabilities:
            return LevelEvaluator(self, lambda gaussian: gaussian.evaluator)
        return core.MixtureEvaluator(self.weights, self.means, self.covariances)

    @cached_property
    def score_to_latent_map(self) -> core.MarginMap:
        return tabulate_margins(self.parameters, PREDICTION_TOLERANCE, Workers())

    @cached_property
    def latent_to_score_map(self) -> core.MarginMap:
        return tabulate_margins(self.parameters, PREDICTION_TOLERANCE, Workers(), to_scores=True)

    @cached_property
    def cholesky_factors(self) -> Array:
        """The lower Cholesky factors of the covariances."""
        return np.asarray(np.linalg.cholesky(self.covariances), np.float64)

    @property
    def n_parameters(self) -> int:
        """The copula's free parameters, which exclude the location and scale of each margin."""
        n_components, d = self.means.shape
        return n_components * count_component_parameters(d) - 1 - 2 * d if d > 1 else 0

    def get_margin(self, j: int) -> Mixture:
        scales = np.sqrt(self.covariances[None, :, j, j])
        return Mixture._from_validated(self.weights[None], self.means[None, :, j], scales)

    def standardize_margins(self) -> LatentMixture:
        """Return a mixture with the same copula, whose margins have mean 0 and variance 1."""
        deviations = self.means - self.weights @ self.means
        scales = np.sqrt(self.weights @ (deviations**2 + self.covariances.diagonal(0, 1, 2)))
        covariances = self.covariances / np.outer(scales, scales)
        return replace(self, means=deviations / scales, covariances=covariances)

    def sort_by_weight(self) -> LatentMixture:
        """Return the same mixture, with its components in decreasing order of weight."""
        order = np.argsort(-self.weights, kind="stable")
        levels = {j: p[order] for j, p in self.level_probabilities.items()}
        return LatentMixture(
            self.weights[order], self.means[order], self.covariances[order], levels
        )

    def map_margin(self, j: int, values: Array, *, to_scores: bool = False) -> tuple[Array, Array]:
        """Map normal scores to latent points of margin j, or the reverse if `to_scores`.

        Also return the margin's log density at the latent points.
        """
        mapped, log_densities = np.array(values, np.float64, order="C"), np.zeros(np.shape(values))
        if j in self.level_probabilities:
            return mapped, compute_margin_logpdf(mapped, log_densities)
        margin_map = self.latent_to_score_map if to_scores else self.score_to_latent_map
        margin_map.apply(mapped.reshape(1, -1), log_densities.reshape(1, -1), j)
        return mapped, log_densities

    def scores_to_latent(self, j: int, z: Array) -> Array:
        return self.map_margin(j, z)[0]

    def latent_to_scores(self, j: int, y: Array) -> Array:
        return self.map_margin(j, y, to_scores=True)[0]

    def evaluate_mixture(self, y: Array) -> tuple[Array, Array]:
        """Return the (K, n) responsibilities and (n,) log densities at (d, n) latent points."""
        out = np.empty((len(self.weights) + 1, y.shape[1]))
        self.evaluator.compute_responsibilities(np.ascontiguousarray(y), out[1:], out[0])
        return out[1:], out[0]

    def sample_latent_points(self, key: int, rows: slice) -> Array:
        """Return `rows` of the random sequence that `key` selects, as (d, n) latent points."""
        y = np.empty((self.means.shape[1], rows.stop - rows.start))
        components = np.empty(y.shape[1], np.intp)
        core.sample_mixture(
            self.weights, self.means, self.cholesky_factors, key, rows.start, y, components
        )
        return self.apply_level_probabilities(y, components)

    def apply_level_probabilities(self, y: Array, components: Indices) -> Array:
        """Make the standard normal draws in the level columns of `y` follow `components`."""
        for j, column in self.level_columns.items():
            y[j] = column.from_standard_normal(y[j], components)
        return y
