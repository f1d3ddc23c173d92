"""Time marginals, conditionals, products and batched arguments, on 1 row and on 10,000."""

import time
import timeit
from functools import partial

import numpy as np

from mdnreg import DiffusionKDE
from mdnreg.distributions import JointMixture, JointWarped, Mixture

KERNEL_COUNT, DRAW_COUNT = 16, 100


def make_calls(row_count):
    """Return each call by its label, for random kernels and a zero-inflated transform."""
    rng, shape = np.random.default_rng(0), (row_count, KERNEL_COUNT, 2)
    factors = np.broadcast_to([[1, 0], [0.6, 0.8]], (*shape, 2)).copy()
    weights = rng.dirichlet(np.ones(KERNEL_COUNT), row_count)
    means, scales = rng.normal(0, 0.5, shape), rng.uniform(0.05, 0.3, shape)
    joint = JointMixture(weights, means, scales, correlation_factors=factors, n_threads=1)
    amounts = np.random.default_rng(0).lognormal(0, 0.5, 1000)
    positive, zero_inflated = (
        DiffusionKDE().fit(values).distribution_._transform
        for values in (amounts, np.r_[amounts, np.zeros(500)])
    )
    warped, single = JointWarped(joint, [positive, positive]), joint.marginal(0)
    prior, joint_prior = Mixture(1, 1, 1), JointMixture(1, [1, 1], 1)
    uniforms = rng.random((DRAW_COUNT, row_count))
    return {
        "`marginal([1, 0])`": partial(joint.marginal, [1, 0]),
        "`conditional` on a continuous value": partial(joint.conditional, {0: 0.3}),
        "`conditional` on a point mass": partial(
            JointWarped(joint, [zero_inflated, positive]).conditional, {0: 0}
        ),
        "`Mixture.multiply`": partial(single.multiply, prior),
        "`JointMixture.multiply`": partial(joint.multiply, joint_prior),
        "`Warped.multiply`": partial(warped.marginal(0).multiply, prior),
        "`JointWarped.multiply`": partial(warped.multiply, joint_prior),
        "`Mixture.logpdf` of 100 draws a row": partial(single.logpdf, uniforms),
        "`Mixture.cdf` of 100 draws a row": partial(single.cdf, uniforms),
        "`Mixture.icdf` of 100 draws a row": partial(single.icdf, uniforms),
        "`JointMixture.logpdf` of 100 draws a row": partial(
            joint.logpdf, joint.sample(DRAW_COUNT, rng=0)
        ),
    }


def format_time(call, repeat_count):
    seconds = min(timeit.repeat(call, timer=time.thread_time, number=1, repeat=repeat_count))
    return f"{seconds:.1f} s" if seconds >= 1 else f"{float(f'{1e3 * seconds:.2g}'):g} ms"


if __name__ == "__main__":
    large_calls = make_calls(10_000)
    for label, call in make_calls(1).items():
        print(f"| {label} | {format_time(call, 5)} | {format_time(large_calls[label], 1)} |")
