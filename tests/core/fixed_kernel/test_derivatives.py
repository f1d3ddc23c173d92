import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from mdnreg._utils.block_derivatives import FactoredBlock
from tests import fixed_kernel_oracles as oracles

SIZES = [(1, 2, 1), (7, 3, 4), (193, 7, 5), (411, 13, 9)]


def to_core_layout(weights, basis, densities, sample_weight):
    return weights, basis.T.copy(), densities.T.copy(), sample_weight


def compute_dense_hessian(module, arguments, n_outputs, dtype, *projection):
    n_basis = arguments[0].shape[1]
    packed = np.zeros((n_outputs * (n_outputs + 1) // 2, n_basis * (n_basis + 1) // 2), dtype)
    module.add_packed_hessian(
        *arguments, packed, *(np.array(a, dtype, order="C") for a in projection)
    )
    return module.unpack_hessian(packed.astype(float), n_outputs, n_basis)


@pytest.mark.parametrize("size", SIZES)
def test_derivatives_match_dense_numpy(core, size):
    module, problem = core("fixed_kernel"), oracles.make_random_problem(*size)
    arguments = to_core_layout(*problem)
    loss, gradient = module.compute_loss_and_gradient(*arguments)
    expected_loss, expected_gradient = oracles.compute_loss_and_gradient(*problem)
    hessian = oracles.compute_hessian(*problem)
    direction = np.random.default_rng(1).normal(size=gradient.shape)
    assert loss == pytest.approx(expected_loss, rel=1e-13)
    assert_allclose(gradient, expected_gradient, atol=1e-13)
    assert_allclose(compute_dense_hessian(module, arguments, size[1], float), hessian, atol=1e-13)
    product = module.compute_hessian_product(*arguments, direction)
    assert_allclose(product.ravel(), hessian @ direction.ravel(), atol=1e-12)


def test_derivatives_match_finite_differences(core):
    module = core("fixed_kernel")
    weights, *arguments = to_core_layout(*oracles.make_random_problem(50, 4, 3))
    numerical_gradient = oracles.differentiate_numerically(
        lambda w: module.compute_loss_and_gradient(w, *arguments)[0], weights
    )
    numerical_hessian = oracles.differentiate_numerically(
        lambda w: module.compute_loss_and_gradient(w, *arguments)[1].ravel(), weights
    )
    assert_allclose(
        module.compute_loss_and_gradient(weights, *arguments)[1].ravel(),
        numerical_gradient,
        atol=1e-8,
    )
    assert_allclose(
        compute_dense_hessian(module, (weights, *arguments), 4, float), numerical_hessian, atol=1e-8
    )


def test_loss_and_gradient_match_mpmath(core):
    weights, basis, densities, sample_weight = problem = oracles.make_random_problem(19, 3, 2)
    loss, gradient = core("fixed_kernel").compute_loss_and_gradient(*to_core_layout(*problem))

    def compute_exact_loss(*flat_weights):
        exact_loss = 0
        for psi, phi, row_weight in zip(basis, densities, sample_weight, strict=True):
            exponentials = [mp.exp(mp.fdot(flat_weights[2 * i : 2 * i + 2], psi)) for i in range(3)]
            exact_loss -= row_weight * mp.log(mp.fdot(exponentials, phi) / mp.fsum(exponentials))
        return exact_loss

    with mp.workdps(40):
        exact_gradient = [
            mp.diff(compute_exact_loss, weights.ravel(), order)
            for order in np.eye(6, dtype=int).tolist()
        ]
        assert loss == pytest.approx(float(compute_exact_loss(*weights.ravel())), rel=2e-15)
    assert_allclose(gradient.ravel(), np.array(exact_gradient, float), atol=3e-15, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-4)])
def test_hessian_in_a_subspace_is_the_projected_hessian(core, dtype, tolerance):
    problem = oracles.make_random_problem(300, 9, 5)
    subspace = np.random.default_rng(1).normal(size=(9, 4))
    products = [subspace[:, p] * subspace[:, q] for p in range(4) for q in range(p, 4)]
    actual = compute_dense_hessian(
        core("fixed_kernel"), to_core_layout(*problem), 4, dtype, subspace, products
    )
    expansion = np.kron(subspace, np.eye(5))
    assert_allclose(
        actual, expansion.T @ oracles.compute_hessian(*problem) @ expansion, atol=tolerance
    )


def test_samples_whose_density_underflows_are_exact(core):
    weights, basis, densities, sample_weight = oracles.make_random_problem(40, 3, 1)
    weights[:, 0] = [2000, 0, 1]
    densities[::3, 0] = 0
    problem = weights, basis, densities, sample_weight
    loss, gradient = core("fixed_kernel").compute_loss_and_gradient(*to_core_layout(*problem))
    expected_loss, expected_gradient = oracles.compute_loss_and_gradient(*problem)
    assert loss == pytest.approx(expected_loss, rel=1e-13)
    assert_allclose(gradient, expected_gradient, atol=1e-13)


def test_gamma_matches_mpmath(core):
    module = core("fixed_kernel")
    matrix = oracles.compute_hessian(*oracles.make_random_problem(30, 3, 3))
    eigenvalues = mp.eigsy(mp.matrix((matrix + matrix.T) / 2), eigvals_only=True)
    assert min(eigenvalues) < -1e-3
    expected = float(sum(value / (value + 0.1) for value in eigenvalues if value > 0))
    _, eigenvalues = module.eliminate_biases(matrix, np.zeros(len(matrix), bool), 1.0)
    assert module.compute_gamma(eigenvalues, 0.1) == pytest.approx(expected)


@pytest.mark.parametrize("grid_shape", [(5, 1), (4, 3)])
@pytest.mark.parametrize("n_rows", [1, 411])
def test_factored_derivatives_match_dense_numpy(core, grid_shape, n_rows):
    module, rng, n_kernels = core("fixed_kernel"), np.random.default_rng(0), np.prod(grid_shape)
    _, basis, _, sample_weight = oracles.make_random_problem(n_rows, n_kernels, 3)
    first, second = (rng.random((size, n_rows)) ** 8 for size in grid_shape)
    background = np.full(n_rows, 1e-4)
    densities = np.einsum("in,jn->nij", first, second).reshape(n_rows, -1) + background[:, None]
    block = FactoredBlock.from_factors(basis.T, first, second, background, sample_weight)
    kernel_basis, weights = (rng.normal(size=shape) for shape in [(n_kernels, 4), (4, 3)])
    problem = kernel_basis @ weights, basis, densities, sample_weight
    expected_loss, expected_gradient = oracles.compute_loss_and_gradient(*problem)

    loss, gradient = module.compute_factored_gradient(
        np.float32(weights), block, np.float32(kernel_basis)
    )
    assert loss + block.loss_offset == pytest.approx(expected_loss, rel=1e-5)
    assert_allclose(gradient, kernel_basis.T @ expected_gradient, atol=1e-3)
    packed = np.zeros((n_kernels * (n_kernels + 1) // 2, 6), np.float32)
    module.add_factored_hessian(np.float32(problem[0]), block, packed)
    hessian = module.unpack_hessian(packed.astype(float), n_kernels, 3)
    assert_allclose(hessian, oracles.compute_hessian(*problem), atol=1e-3)
