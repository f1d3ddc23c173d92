"""The C interface, called through ctypes as `cython_special.pxd` declares it."""

import ctypes
import re
from importlib.resources import files

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mdnreg import cython_special, special
from tests import fixed_kernel_oracles as oracles

DECLARATIONS = {
    name: (return_type, [argument.split()[:-1] for argument in arguments.split(",")[:-1]])
    for return_type, name, arguments in re.findall(
        r"^cdef (\w+) (\w+)\((.*?)\) noexcept nogil$",
        files("mdnreg").joinpath("cython_special.pxd").read_text(),
        re.DOTALL | re.MULTILINE,
    )
}
CTYPES_BY_NAME = {
    "void": None,
    "bint": ctypes.c_int,
    "double": ctypes.c_double,
    "Py_ssize_t": ctypes.c_ssize_t,
}
get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def call_routine(name, *arguments):
    """Call `name` without the GIL. Inputs are made C-contiguous; outputs must already be so."""
    capsule, (return_type, parameters) = cython_special.__pyx_capi__[name], DECLARATIONS[name]
    argument_types = [CTYPES_BY_NAME.get(tokens[-1], ctypes.c_void_p) for tokens in parameters]
    routine = ctypes.CFUNCTYPE(CTYPES_BY_NAME[return_type], *argument_types)(
        get_capsule_pointer(capsule, get_capsule_name(capsule))
    )
    contiguous_arguments = [
        np.ascontiguousarray(a) if isinstance(a, np.ndarray) else a for a in arguments
    ]
    return routine(
        *(a.ctypes.data if isinstance(a, np.ndarray) else a for a in contiguous_arguments)
    )


def test_declarations_match_the_capsule_signatures():
    def format_c_type(tokens):
        text = re.sub(r"const (.*)\*", r"\1 const*", " ".join(tokens))
        return text.replace("*", " *").replace("bint", "int")

    assert DECLARATIONS.keys() == cython_special.__pyx_capi__.keys() == set(special.__all__)
    for name, (return_type, parameters) in DECLARATIONS.items():
        signature = f"{format_c_type([return_type])} ({', '.join(map(format_c_type, parameters))})"
        assert get_capsule_name(cython_special.__pyx_capi__[name]).decode() == signature


@pytest.mark.parametrize("n", [1, 17, 401])
def test_tables_and_posteriors_match_the_python_interface(n):
    rng = np.random.default_rng(0)
    y, means, widths = 1e4 * rng.normal(size=n), rng.normal(size=3), rng.random(3)
    logits, (table, posteriors), log_density = (
        rng.normal(size=(n, 3)),
        np.empty((2, 3, n)),
        np.empty(n),
    )
    call_routine("gaussian_log_kernels", n, 3, y, means, widths, table)
    assert_allclose(table.T, special.gaussian_log_kernels(y, means, widths))
    call_routine("circular_log_kernels", n, 3, y, means, widths, 360.0, table)
    assert_allclose(table.T, special.circular_log_kernels(y, means, widths, 360))
    call_routine("posteriors", n, 3, logits.T, table, posteriors, log_density)
    assert_allclose(posteriors.T, special.posteriors(logits, table.T)[0])
    assert_allclose(log_density, special.posteriors(logits, table.T)[1])


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("n", [0, 1, 17, 401])
def test_derivatives_match_dense_numpy(n, is_weighted):
    weights, basis, densities, sample_weight = oracles.make_random_problem(n, 5, 3)
    problem = weights, basis, densities, sample_weight if is_weighted else np.ones(n)
    arguments, optional_weight = (
        (n, 5, 3, weights, basis.T, densities.T),
        sample_weight if is_weighted else None,
    )
    loss, (gradient, product), hessian = np.empty(1), np.empty((2, 5, 3)), np.empty((15, 15))
    assert call_routine("loss_and_gradient", *arguments, optional_weight, loss, gradient)
    assert call_routine("block_hessian", *arguments, optional_weight, hessian)
    assert call_routine("hessian_product", *arguments, weights, optional_weight, product)
    assert_allclose(loss, oracles.compute_loss_and_gradient(*problem)[0])
    assert_allclose(gradient, oracles.compute_loss_and_gradient(*problem)[1], atol=1e-13)
    assert_allclose(hessian, oracles.compute_hessian(*problem), atol=1e-13)
    assert_allclose(product.ravel(), hessian @ weights.ravel(), atol=1e-12)


@pytest.mark.parametrize("is_bias", [None, np.arange(12) % 3 == 0, np.ones(12, bool)])
def test_gamma_matches_the_python_interface(is_bias):
    hessian = oracles.compute_hessian(*oracles.make_random_problem(50, 4, 3))
    gamma = call_routine("effective_parameters", 12, hessian, 0.3, is_bias, 0.01)
    assert gamma == pytest.approx(special.effective_parameters(hessian, 0.3, is_bias))


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("n", [1, 17, 10_001])
def test_mixture_cdf_inverts_mixture_icdf(n, is_shared):
    rng, n_mixtures = np.random.default_rng(0), 1 if is_shared else n
    mixture = (
        rng.dirichlet([1, 1, 1], n_mixtures),
        rng.normal(size=(n_mixtures, 3)),
        rng.random((n_mixtures, 3)),
    )
    u, (y, round_trip) = rng.random(n), np.empty((2, n))
    assert call_routine("mixture_icdf", n, 3, n_mixtures, u, *(table.T for table in mixture), y)
    assert call_routine(
        "mixture_cdf", n, 3, n_mixtures, y, *(table.T for table in mixture), round_trip
    )
    assert_allclose(y, special.mixture_icdf(u, *mixture), atol=1e-11)
    assert_allclose(round_trip, u, rtol=1e-10)


@pytest.mark.parametrize("n", [1, 17, 40_001])
def test_copula_density_with_missing_and_boundary_values(n):
    rng = np.random.default_rng(0)
    roots = rng.normal(size=(2, 3, 5))
    mixture = np.array([0.7, 0.3]), rng.normal(size=(2, 3)), roots @ roots.mT
    u, out = rng.random((n, 3)), np.empty(n)
    u[rng.random(u.shape) < 0.2] = np.nan
    u[1::50], u[2::50] = [0.0, 1.0, 0.5], np.nan
    assert call_routine("copula_log_density", n, 2, 3, u.T, *mixture, out)
    assert_allclose(out, special.copula_log_density(u, *mixture), rtol=1e-9, atol=1e-9)


def test_zero_samples_do_not_dereference_null_arrays():
    one = np.ones(1)
    call_routine("gaussian_log_kernels", 0, 1, None, one, one, None)
    call_routine("circular_log_kernels", 0, 1, None, one, one, 1.0, None)
    call_routine("posteriors", 0, 1, None, None, None, None)
    assert call_routine("mixture_cdf", 0, 1, 0, None, None, None, None, None)
    assert call_routine("mixture_icdf", 0, 1, 1, None, one, one, one, None)
    assert call_routine("copula_log_density", 0, 1, 1, None, one, one, one, None)
