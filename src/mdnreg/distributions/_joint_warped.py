"""Mixtures over several targets, each of which may have a transform."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from mdnreg._utils.arrays import Labels
from mdnreg._utils.parallel import map_row_blocks
from mdnreg._utils.types import Array, Seed
from mdnreg.distributions._base import VariancePart
from mdnreg.distributions._checks import (
    check_elements,
    check_merge_thresholds,
    check_target_indices,
)
from mdnreg.distributions._conditional import check_given
from mdnreg.distributions._defaults import MAX_PRODUCT_KERNELS, MIN_JOINT_MODE_DIP, MIN_MODE_MASS
from mdnreg.distributions._joint import (
    JointMixture,
    UnivariateMethodsMixin,
    multiply_joint_distributions,
    stack_supports,
)
from mdnreg.distributions._joint_covariance import N_NODES, compute_warped_covariance
from mdnreg.distributions._joint_modes import ModeSearch
from mdnreg.distributions._joint_transforms import invert_in_place, to_latent_intervals
from mdnreg.distributions._mixture import Mixture
from mdnreg.distributions._results import Interval, Modes
from mdnreg.distributions._transform import Transform
from mdnreg.distributions._warped import Warped
from mdnreg.distributions._warped_base import BaseWarped

# A block of this many draws stays in the CPU cache while each of its targets is transformed.
DRAWS_PER_BLOCK = 2**15


class JointWarped(UnivariateMethodsMixin, BaseWarped[JointMixture]):
    """One distribution over c targets for each row: a latent `JointMixture`, mapped to the targets.

    The MDNs return an instance for several targets if any of them is skewed, bounded or discrete,
    or has point masses. The methods and their shapes are those of `JointMixture`. Users do not need
    to call the constructor.

    Parameters
    ----------
    base : JointMixture
        The distribution on the latent scale.
    transforms : sequence of c transforms or Nones
        The map between each target and its latent scale. None leaves a target as it is in `base`,
        where it may be circular.

    Examples
    --------
    >>> from mdnreg import MDN
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(300, 1))
    >>> y = np.column_stack([rng.poisson(0.2, 300), X[:, 0] + rng.normal(size=300)])
    >>> dist = MDN(random_state=0).fit(X, y).predict_distribution(X[:3])
    >>> dist.mode()[:, 0]
    array([0., 0., 0.])
    """

    def __init__(self, base: JointMixture, transforms: Sequence[Transform | None]) -> None:
        if len(transforms) != len(base.period):
            raise ValueError(
                f"transforms must have one entry for each of the {len(base.period)} targets; "
                f"got {len(transforms)}."
            )
        self._base, self._transforms = base, tuple(transforms)

    def __repr__(self) -> str:
        _, n_kernels, n_targets = self._base._means.shape
        return f"<JointWarped: {len(self)} rows, {n_kernels} kernels, {n_targets} targets>"

    @property
    def period(self) -> tuple[float | None, ...]:
        """The period of each target, or None for one on the line."""
        return self._base.period

    @property
    def means(self) -> Array:
        """The kernels' latent means, mapped to the targets' units: read-only, (n, K, c)."""
        return self._stack_kernel_parameter("means")

    @property
    def scales(self) -> Array:
        """Half the distance between the images of each latent mean +- scale: shape (n, K, c)."""
        return self._stack_kernel_parameter("scales")

    @property
    def correlation_factors(self) -> Array | None:
        """The Cholesky factors of the kernels' latent correlations: read-only, (n, K, c, c)."""
        return self._base.correlation_factors

    @overload
    def marginal(self, j: int) -> Mixture | Warped: ...

    @overload
    def marginal(self, j: Sequence[int]) -> JointMixture | JointWarped: ...

    def marginal(self, j: Any) -> Mixture | Warped | JointMixture | JointWarped:
        """The distribution of target j, or the joint one of a sequence of targets, in that order.

        It is a `Warped` or a `JointWarped` if any of those targets has a transform.
        """
        if np.iterable(j):
            indices = check_target_indices("j", j, len(self._transforms))
            transforms = [self._transforms[index] for index in indices]
            return apply_transforms(self._base.marginal(indices), transforms)
        mixture = self._base.marginal(j)
        transform = self._transforms[j]
        return mixture if transform is None else Warped(mixture, transform)

    def conditional(
        self, given: Mapping[int, ArrayLike]
    ) -> Mixture | Warped | JointMixture | JointWarped:
        """The distribution of the other targets, given some. See `JointMixture.conditional`.

        A point mass or a discrete value is a latent interval. A kernel that is correlated with it
        is no longer Gaussian, and is approximated by several with the same mean and covariance.
        """
        indices, values = check_given(given, len(self), len(self._transforms))
        intervals = np.array([values, values, np.zeros_like(values)])
        for column, (key, j) in enumerate(zip(given, indices, strict=True)):
            if (transform := self._transforms[j]) is not None:
                intervals[..., column] = transform.to_intervals(values[:, column])
                is_possible = intervals[2, :, column] != -np.inf
                requirement = "be in the support of that target"
                check_elements(f"given[{key}]", values[:, column], is_possible, requirement)
        result = apply_transforms(
            self._base._condition_on_intervals(indices, intervals[0], intervals[1]),
            [entry for j, entry in enumerate(self._transforms) if j not in indices],
        )
        return result if len(result.period) > 1 else result.marginal(0)

    def multiply(
        self, other: JointMixture | JointWarped, *, max_kernels: int = MAX_PRODUCT_KERNELS
    ) -> JointWarped:
        """The normalized product of `pdf` and that of `other`. See `Mixture.multiply`.

        The product keeps the bounds, point masses and discrete values. Each pair of kernels is
        approximated by one or more latent Gaussians, which misplace about 1% of the probability.
        """
        return multiply_joint_distributions(self, other, max_kernels)

    def pdf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        """The exponential of `logpdf`."""
        with np.errstate(under="ignore"):
            return np.exp(self.logpdf(y, outer=outer))

    def logpdf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        """The log likelihood of y: a probability in the targets at a point mass, else a density.

        Within a kernel, each target is conditioned on the earlier ones. A point mass or a discrete
        value is a latent interval, for which one latent point stands in that conditioning. With
        correlated targets, this approximates the probability of the interval under `sample`.
        """
        lows, highs, log_factors = self._to_intervals(y)
        log_factors = log_factors.reshape(lows.shape[:-1])
        return self._base._compute_log_likelihood(lows, highs, outer) + log_factors

    def pmf(self, y: ArrayLike, *, outer: bool = False) -> Array:
        """The probability of exactly y: 0 unless each target is at a point mass or is discrete."""
        points = self._base._check_targets(y)
        probabilities = self.pdf(points, outer=outer)
        for j, marginal in enumerate(self._get_marginals()):
            has_no_mass = marginal.pmf(points[..., j], outer=outer) == 0
            probabilities[has_no_mass.reshape(probabilities.shape)] = 0
        return probabilities

    def support(self) -> Interval:
        """The minimum and the maximum of each target, each of shape (n, c)."""
        return stack_supports(self._get_marginals())

    def responsibilities(self, y: ArrayLike) -> Array:
        """The probability that each kernel produced y, of shape (n, K)."""
        lows, highs, _ = self._to_intervals(y)
        return self._base._compute_posterior(lows, highs, 1 + self.weights.shape[1])[:, 1:]

    def sample(self, shape: int | Sequence[int] = (), *, rng: Seed = None) -> Array:
        """Random draws from every row, of shape ``shape + (n, c)``."""
        samples = self._base.sample(shape, rng=rng)
        points = samples.reshape(-1, len(self._transforms))
        map_row_blocks(
            lambda rows: invert_in_place(self._transforms, points[rows]),
            len(points),
            DRAWS_PER_BLOCK,
            self.n_threads,
        )
        return samples

    def mean(self) -> Array:
        """The mean of each target, of shape (n, c). For angles it is the mean direction."""
        return np.column_stack([marginal.mean() for marginal in self._get_marginals()])

    def variance(self, part: VariancePart = "total") -> Array:
        """The variance of each target, of shape (n, c). See `Warped.variance` for `part`."""
        return np.column_stack([marginal.variance(part) for marginal in self._get_marginals()])

    def standard_deviation(self) -> Array:
        """The square root of `variance`."""
        return np.column_stack(
            [marginal.standard_deviation() for marginal in self._get_marginals()]
        )

    def covariance(self) -> Array:
        """The covariance of the targets, of shape (n, c, c), with `variance` on its diagonal.

        It is computed by quadrature, and is positive semi-definite. Angles enter as they do in
        `JointMixture.covariance`.
        """
        base, n_targets = self._base, len(self._transforms)
        moments = {"mixture_mean": self.mean(), "variances": self.variance()}
        return base._run_blocks(
            partial(compute_warped_covariance, self._transforms),
            base._get_joint_arguments() | moments,
            np.empty((len(self), n_targets, n_targets)),
            cost=4 * N_NODES * n_targets,
        )

    def mode(self) -> Array:
        """The most probable value of each row, of shape (n, c).

        Point masses are ranked by probability: the targets that are at a point mass are those of
        the heaviest of the `modes`. Among the modes that share them, this is the one of highest
        `logpdf`. A local maximum of negligible probability is ignored, however high its density.
        """
        return ModeSearch(self._transforms).find_global_mode(self._base)

    def modes(
        self, min_mass: float = MIN_MODE_MASS, *, min_dip: float = MIN_JOINT_MODE_DIP
    ) -> Modes:
        """The location and the probability of every mode. See `JointMixture.modes`.

        Each combination of point masses has its own modes in the other targets. The probability of
        the combinations below `min_mass` is divided among the others, in proportion to theirs.
        """
        thresholds = check_merge_thresholds(min_mass, min_dip)
        return ModeSearch(self._transforms).find_modes(self._base, **thresholds)

    @property
    def _target_labels(self) -> Labels:
        return self._base._target_labels

    def _set_target_labels(self, labels: Labels) -> None:
        self._base._set_target_labels(labels)

    def _check_target_order(self, name: str, y: Any) -> None:
        self._base._check_target_order(name, y)

    def _get_marginals(self) -> list[Mixture | Warped]:
        return [self.marginal(j) for j in range(len(self._transforms))]

    def _stack_kernel_parameter(self, name: str) -> Array:
        """Return the attribute `name` of every marginal, as a read-only (n, K, c) array."""
        result = np.stack([getattr(marginal, name) for marginal in self._get_marginals()], axis=-1)
        result.flags.writeable = False
        return result

    def _to_intervals(self, y: ArrayLike) -> tuple[Array, Array, Array]:
        return to_latent_intervals(self._transforms, self._base._check_targets(y))


def apply_transforms(
    base: JointMixture, transforms: Sequence[Transform | None]
) -> JointMixture | JointWarped:
    """Return `base` under `transforms`, or `base` itself if they are all None."""
    return base if all(entry is None for entry in transforms) else JointWarped(base, transforms)
