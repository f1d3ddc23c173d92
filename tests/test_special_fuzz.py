"""Seeded random calls to every routine of `special`. `make sanitize` also checks memory access.

A call must either raise a ValueError or TypeError that names a parameter, or return a result
without NaN that does not depend on the memory layout of the arguments.
"""

import os
import re
from inspect import signature

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mdnreg import special

N_CALLS = int(os.environ.get("FUZZ", 200))
# These straddle the sizes of a vector, the lanes and a tile. The last two, which are drawn rarely,
# exceed the thresholds for a quantile table and for several blocks.
LENGTHS = [1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 191, 192, 193, 385] * 4 + [8193, 33_001]
WIDTHS = [1, 2, 3, 4, 5, 7, 9, 13]
EXTREME_VALUES = [
    np.nan,
    np.inf,
    -np.inf,
    0.0,
    -0.0,
    1.0,
    -1.0,
    5e-324,
    1e-300,
    1e-160,
    1e160,
    1e300,
]
EXTREME_VALUES += [1.7e308, -1.7e308, 1 - 2**-53, 1e18, -750.0, 750.0]


def make_valid_arguments(name, rng):
    n, m, r = rng.choice(LENGTHS), rng.choice(WIDTHS), rng.choice(WIDTHS)
    normal, uniform = rng.standard_normal, rng.random
    if name == "gaussian_log_kernels":
        return [normal(n), normal(m), uniform(m)]
    if name == "circular_log_kernels":
        return [normal(n), normal(m), 100 * uniform(m), np.array(10 * uniform())]
    if name == "posteriors":
        return [normal((n, m)), normal((n, m))]
    if name in ("loss_and_gradient", "block_hessian", "hessian_product"):
        direction = [normal((m, r))] if name == "hessian_product" else []
        return [normal((m, r)), normal((n, r)), uniform((n, m)), *direction, uniform(n)]
    if name == "effective_parameters":
        root = normal((m * r, m))
        return [root @ root.T, np.array(uniform()), uniform(m * r) < 0.3]
    if name in ("mixture_cdf", "mixture_icdf"):
        weights, means, scales = (rng.integers(2) * (n,) for _ in range(3))
        return [
            uniform(n),
            rng.dirichlet(np.ones(m), weights),
            normal((*means, m)),
            uniform((*scales, m)),
        ]
    assert name == "copula_log_density"
    roots = normal((m, r, r + 2))
    return [uniform((n, r)), rng.dirichlet(np.ones(m)), normal((m, r)), roots @ roots.mT]


def corrupt_array(array, rng):
    """Return `array` with extreme values, a different dtype or a different shape."""
    extreme, axis = rng.choice(EXTREME_VALUES), rng.integers(max(array.ndim, 1))
    is_first_slice = np.indices(array.shape)[axis] == 0 if array.ndim else True
    corruptions = [
        lambda: np.where(
            np.arange(array.size).reshape(array.shape) == rng.integers(array.size), extreme, array
        ),
        lambda: np.where(
            rng.random(array.shape) < 0.3, rng.choice(EXTREME_VALUES, array.shape), array
        ),
        lambda: np.where(is_first_slice, extreme, array),
        lambda: np.broadcast_to(extreme, array.shape),
        lambda: array * extreme,
        lambda: array * 10 ** rng.uniform(-60, 60),
        lambda: array + extreme,
        lambda: array.astype(rng.choice(["f2", "f4", "i8", "u1", "?", "c16", "U9", "O", "m8[s]"])),
        lambda: np.atleast_1d(array).take(range(rng.integers(2)), axis),
        lambda: np.delete(np.atleast_1d(array), 0, axis),
        lambda: rng.choice([np.transpose, np.ravel, np.atleast_3d, np.sum])(array),
    ]
    with np.errstate(all="ignore"):
        return np.asarray(rng.choice(corruptions)())


def change_memory_layout(array, rng):
    """Return the values of `array` in a random memory layout."""
    if array.ndim == 0:
        return array[()]
    if array.dtype.kind == "O":
        return array

    def make_unaligned_copy():
        return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)

    axis = rng.integers(array.ndim)
    alternate_elements = (slice(None),) * axis + (slice(None, None, 2),)
    layouts = [
        lambda: array,
        lambda: np.asfortranarray(array),
        lambda: np.flip(np.flip(array, axis).copy(rng.choice(["C", "F"])), axis),
        lambda: array.repeat(2, axis).copy(rng.choice(["C", "F"]))[alternate_elements],
        lambda: array.astype(array.dtype.newbyteorder()),
        lambda: np.broadcast_to(array, array.shape),
        make_unaligned_copy,
    ]
    return rng.choice(layouts)()


def call_routine(routine, arguments):
    """Return the result as a tuple, or None if the error raised names a parameter."""
    try:
        with np.errstate(all="raise"):
            result = routine(*arguments)
    except (ValueError, TypeError) as error:
        names = list(signature(routine).parameters)[: len(arguments)]
        if not set(names) & set(re.findall(r"\w+", str(error))):
            raise
        return None
    return result if isinstance(result, tuple) else (result,)


def check_random_call(name, rng):
    routine, arguments = getattr(special, name), make_valid_arguments(name, rng)
    corrupted_indices = rng.choice(len(arguments), rng.choice([0, 1, 1, 1, 2]), replace=False)
    for index in corrupted_indices:
        arguments[index] = corrupt_array(arguments[index], rng)
    expected = call_routine(routine, [array.copy()[()] for array in arguments])
    rearranged = [change_memory_layout(array, rng) for array in arguments]
    original_bytes = [np.asarray(array).tobytes() for array in rearranged]
    actual = call_routine(routine, rearranged)
    assert_array_equal([np.asarray(array).tobytes() for array in rearranged], original_bytes)
    assert (expected is None) == (actual is None)
    assert expected is not None or len(corrupted_indices)
    for expected_part, actual_part in zip(expected or (), actual or (), strict=True):
        assert not np.isnan(expected_part).any()
        assert_allclose(actual_part, expected_part, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", special.__all__)
def test_random_calls_raise_or_return_layout_independent_results(name):
    for seed in range(N_CALLS):
        try:
            check_random_call(name, np.random.default_rng(seed))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
