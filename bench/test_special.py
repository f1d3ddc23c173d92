"""The core's routines at the paper's size, through their public entry points, all in float64."""

import numpy as np
import torch
from numpy.testing import assert_allclose
from scipy.linalg.blas import dgemm

from mdnreg import special

N_ROWS, N_KERNELS, N_BASIS = 10_000, 18, 37
RNG = np.random.default_rng(0)
WEIGHTS = RNG.normal(size=(N_KERNELS, N_BASIS)) / N_BASIS**0.5
BASIS, DENSITIES = RNG.random((N_BASIS, N_ROWS)).T, RNG.random((N_KERNELS, N_ROWS)).T


def compute_numpy_gradient(weights, basis, densities):
    """Use a kernel-major layout and in-place operations, the fastest of the forms tried."""
    eta = weights @ basis.T
    eta -= eta.max(axis=0)
    np.exp(eta, out=eta)
    pi = eta * densities.T
    normalizers, likelihoods = eta.sum(axis=0), pi.sum(axis=0)
    eta *= 1 / normalizers
    pi *= 1 / likelihoods
    eta -= pi
    return np.log(normalizers / likelihoods).sum(), eta @ basis


def compute_torch_gradient(weights, basis, densities):
    """Use the analytic gradient, which is faster than autograd."""
    eta = torch.softmax(weights @ basis.T, 0)
    pi = eta * densities.T
    likelihoods = pi.sum(0)
    return -likelihoods.log().sum(), eta.addcdiv_(pi, likelihoods, value=-1) @ basis


def test_loss_and_gradient(time_interleaved, report_result):
    arrays = WEIGHTS, BASIS, DENSITIES
    tensors = [torch.from_numpy(array) for array in arrays]
    for _, gradient in compute_numpy_gradient(*arrays), compute_torch_gradient(*tensors):
        assert_allclose(gradient, special.loss_and_gradient(*arrays)[1], atol=1e-9)
    mdnreg_seconds, numpy_seconds, torch_seconds = time_interleaved(
        lambda: special.loss_and_gradient(*arrays, n_threads=1),
        lambda: compute_numpy_gradient(*arrays),
        lambda: compute_torch_gradient(*tensors),
        rounds=30,
        calls=50,
    )
    report_result(
        f"Loss and gradient: {1e3 * mdnreg_seconds:.2f} ms, NumPy {1e3 * numpy_seconds:.2f}, "
        f"PyTorch {1e3 * torch_seconds:.2f}; times faster",
        min(numpy_seconds, torch_seconds) / mdnreg_seconds,
        ("at least", 3),
    )


def test_block_hessian(time_interleaved, report_result):
    left, right = (
        RNG.random((N_BASIS * (N_BASIS + 1) // 2, N_ROWS)),
        RNG.random((N_KERNELS * (N_KERNELS + 1) // 2, N_ROWS)),
    )
    mdnreg_seconds, *dgemm_seconds = time_interleaved(
        lambda: special.block_hessian(WEIGHTS, BASIS, DENSITIES, n_threads=1),
        lambda: dgemm(1.0, left.T, right.T, trans_a=True),
        lambda: dgemm(1.0, right.T, left.T, trans_a=True),
        rounds=20,
    )
    report_result(
        f"Block Hessian: {1e3 * mdnreg_seconds:.1f} ms, "
        f"dgemm alone {1e3 * min(dgemm_seconds):.1f}; ratio",
        mdnreg_seconds / min(dgemm_seconds),
        ("at most", 1.3),
    )
