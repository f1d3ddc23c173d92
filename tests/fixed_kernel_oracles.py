"""Dense NumPy versions of the paper's equations, and finite differences."""

import numpy as np
from scipy.special import logsumexp, softmax


def compute_loss_and_gradient(weights, basis, densities, sample_weight):
    logits = basis @ weights.T
    with np.errstate(divide="ignore"):
        log_joint = logits + np.log(densities)
    loss = sample_weight @ (logsumexp(logits, axis=1) - logsumexp(log_joint, axis=1))
    return loss, (softmax(logits, axis=1) - softmax(log_joint, axis=1)).T * sample_weight @ basis


def compute_hessian(weights, basis, densities, sample_weight):
    result = 0
    for psi, phi, row_weight in zip(basis, densities, sample_weight, strict=True):
        eta = softmax(weights @ psi)
        pi = eta * phi / (eta @ phi)
        logit_hessian = np.diag(eta - pi) - np.outer(eta, eta) + np.outer(pi, pi)
        result = result + row_weight * np.kron(logit_hessian, np.outer(psi, psi))
    return result


def differentiate_numerically(function, point, step=1e-5):
    """Return central differences, whose first axis indexes the elements of `point`."""
    offsets = step * np.eye(point.size).reshape(-1, *point.shape)
    return np.array(
        [(function(point + offset) - function(point - offset)) / (2 * step) for offset in offsets]
    )


def make_random_problem(n, n_kernels, n_basis, seed=0):
    """Return random weights, basis functions, kernel densities and sample weights."""
    rng = np.random.default_rng(seed)
    shapes = (n, n_basis), (n, n_kernels), n
    return rng.normal(size=(n_kernels, n_basis)) / n_basis**0.5, *map(rng.random, shapes)
