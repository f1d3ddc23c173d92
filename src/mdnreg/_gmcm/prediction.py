"""Predictions for any number of rows, computed one block at a time.

A block has shape (d, n) and is small enough to stay in cache. Each step on it releases the GIL.
"""

from collections.abc import Callable

import numpy as np

from mdnreg._core import copula as core
from mdnreg._gmcm.orthants import OrthantIntegrator
from mdnreg._utils.limits import get_block_size
from mdnreg._utils.parallel import map_row_blocks
from mdnreg._utils.types import Array, Indices
lazy from mdnreg._gmcm.intervals import IntervalEvaluator
lazy from mdnreg._gmcm.latent import LatentMixture
lazy from mdnreg._gmcm.level_evaluator import LevelEvaluator

# A block has about this many values, which fit in the L2 cache, and at least this many rows, which
# amortize the overhead of its calls.
BLOCK_VALUES = 2**16
MIN_BLOCK_ROWS = 1024
# Normal scores are clipped to this magnitude, at which their squares are still finite.
MAX_ABS_NORMAL_SCORE = 1e100

type Evaluator = core.MixtureEvaluator | IntervalEvaluator | LevelEvaluator


def get_block_row_count(n_columns: int) -> int:
    return get_block_size(n_columns, BLOCK_VALUES, min_rows=MIN_BLOCK_ROWS)


def for_each_block(task: Callable[[slice], object], rows: Array, n_threads: int | None) -> None:
    """Call `task` with the slice of each block of the (n, d) `rows`."""
    if len(rows):
        map_row_blocks(task, len(rows), get_block_row_count(rows.shape[1]), n_threads)


class BatchPredictor:
    """Predictions of a latent mixture for (n, d) rows, in which NaN is marginalized.

    Rows are normal scores, unless a subclass overrides the conversions to and from its own scale.
    """

    @property
    def mixture(self) -> LatentMixture:
        raise NotImplementedError

    @property
    def evaluator(self) -> Evaluator:
        """The evaluator of the blocks that `to_observations` returns."""
        return self.create_evaluator(self.mixture)

    def create_evaluator(self, mixture: LatentMixture) -> Evaluator:
        return mixture.evaluator

    def to_normal_scores(self, rows: Array) -> Array:
        """Return a new block with the normal scores of `rows`."""
        limit = MAX_ABS_NORMAL_SCORE
        return np.clip(rows.T, -limit, limit, dtype=np.float64, order="C")

    def from_normal_scores(self, z: Array, rows: Array) -> None:
        """Fill `rows` from a block of normal scores, which may be overwritten."""
        rows[:] = z.T

    def to_latent_points(self, rows: Array, offsets: Array | None = None) -> Array:
        """Return a new block with the latent points of `rows`.

        If `offsets` is given, add to it the mixture's log density minus that of the rows. It has
        one row for each column, or one row for their sum.
        """
        block = self.to_normal_scores(rows)
        self.mixture.score_to_latent_map.apply(block, offsets, 0)
        return block

    def to_observations(self, rows: Array, offsets: Array | None = None) -> Array:
        """Return what `rows` determine on the latent scale, with the last two axes (d, n)."""
        return self.to_latent_points(rows, offsets)

    def to_upper_limits(self, rows: Array) -> Array:
        """Return the block of latent points that have the same distribution function as `rows`."""
        return self.to_latent_points(rows)

    def from_latent_points(self, y: Array, rows: Array) -> None:
        """Fill `rows` from a block of latent points, which may be overwritten."""
        self.mixture.latent_to_score_map.apply(y, None, 0)
        self.from_normal_scores(y, rows)

    def fill_log_density(self, rows: Array, out: Array) -> None:
        offsets = np.zeros((1, len(rows)))
        y = self.to_latent_points(rows, offsets)
        self.mixture.evaluator.compute_log_density(y, offsets[0], out)

    def compute_log_density(self, rows: Array, n_threads: int | None = None) -> Array:
        """Return (n,) log densities. For normal scores or uniforms, the copula's (eq. 1)."""
        out = np.empty(len(rows))
        for_each_block(
            lambda block: self.fill_log_density(rows[block], out[block]), rows, n_threads
        )
        return out

    def compute_responsibilities(self, rows: Array, n_threads: int | None = None) -> Array:
        """Return the (n, K) posterior probabilities of the components."""
        out, evaluator = np.empty((len(self.mixture.weights), len(rows))), self.evaluator

        def fill_block(block: slice) -> None:
            y = self.to_observations(rows[block])
            evaluator.compute_responsibilities(y, out[:, block], None)

        for_each_block(fill_block, rows, n_threads)
        return out.T

    def predict_component(self, rows: Array, n_threads: int | None = None) -> Indices:
        """Return the index of each row's most probable component."""
        out, evaluator = np.empty(len(rows), np.intp), self.evaluator

        def fill_block(block: slice) -> None:
            evaluator.predict_component(self.to_observations(rows[block]), out[block])

        for_each_block(fill_block, rows, n_threads)
        return out

    def compute_latent_rows(self, rows: Array, n_threads: int | None = None) -> Array:
        """Return the (n, d) latent points."""
        out = np.empty(rows.shape, order="F")

        def fill_block(block: slice) -> None:
            np.copyto(out[block].T, self.to_latent_points(rows[block]))

        for_each_block(fill_block, rows, n_threads)
        return out

    def compute_cdf(
        self,
        rows: Array,
        rng: np.random.Generator,
        n_threads: int | None = None,
        *,
        is_upper: bool = False,
    ) -> Array:
        """Return the probability that no variable exceeds its entry, or all do if `is_upper`."""
        out = np.empty(len(rows))
        integrator = OrthantIntegrator(self.mixture, rng, is_upper=is_upper)

        def fill_block(block: slice) -> None:
            out[block] = integrator.compute_probabilities(self.to_upper_limits(rows[block]))

        map_row_blocks(fill_block, len(rows), integrator.block_row_count, n_threads)
        return out

    def sample(self, n: int, rng: np.random.Generator, n_threads: int | None = None) -> Array:
        """Return (n, d) random rows, which do not depend on `n_threads`."""
        out, key = np.empty((n, self.mixture.means.shape[1])), int(rng.integers(2**63))

        def fill_block(block: slice) -> None:
            self.from_latent_points(self.mixture.sample_latent_points(key, block), out[block])

        for_each_block(fill_block, out, n_threads)
        return out
