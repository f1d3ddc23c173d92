"""The gradient of a Gaussian mixture's quantile y, Psi(y) = Phi(z), by the kernel parameters.

Psi and psi are the distribution function and the density of the mixture, which every lane of the
tile holds. `mixture1d.probit` solves for y.
"""

from libc.math cimport fabs

from mixture1d.density cimport compute_log_density
from mixture1d.lanes cimport LANES, Kernel, Lanes, Tile
from mixture1d.normal_scores cimport SQRT_TWO_PI
from simd.inlining cimport noinline_void
from simd.normal cimport scaled_normal_tail
from simd.tiles cimport sum_array
from simd.vecmath cimport exp_negative, minimum


cdef struct KernelGradient:
    # The derivatives by one kernel's parameters. `log_weight` is correct up to a multiple of the
    # weight, which the softmax Jacobian removes.
    Lanes log_weight
    Lanes mean
    Lanes scale


cdef inline noinline_void accumulate_kernel_gradients(
    Tile* tile, const double* z, const double* y, const double* y_adjoint,
    const double* log_density_adjoint, KernelGradient* gradients,
) noexcept nogil:
    """Add the gradient of y_adjoint * y + log_density_adjoint * log psi(y), at fixed z.

    Implicit differentiation gives dy = -dPsi / psi, with Psi evaluated on the smaller tail.
    """
    cdef Lanes log_density, adjoint, inverse_density, weight_term, mean_term, scale_term
    cdef Kernel* kernel
    cdef double responsibility, residual, side, outer_tail, tail
    cdef Py_ssize_t k, t
    compute_log_density(tile, y, log_density)
    for t in range(LANES):
        adjoint[t] = y_adjoint[t]
        # Between kernels, where the density is below exp(-40), rounding error determines y. In the
        # far tails the cap only prevents overflow.
        inverse_density[t] = exp_negative(
            minimum(-log_density[t], 460.0 if fabs(z[t]) > 8.0 else 40.0))
    for k in range(tile.n_kernels):
        kernel = &tile.kernels[k]
        for t in range(LANES):
            kernel.term[t] = exp_negative(kernel.term[t] - log_density[t])
            residual = (y[t] - kernel.mean[t]) * kernel.inverse_scale[t]
            adjoint[t] -= (
                log_density_adjoint[t] * kernel.term[t] * residual * kernel.inverse_scale[t])
    for k in range(tile.n_kernels):
        kernel = &tile.kernels[k]
        for t in range(LANES):
            responsibility, side = kernel.term[t], -1.0 if z[t] > 0.0 else 1.0
            residual = (y[t] - kernel.mean[t]) * kernel.inverse_scale[t]
            # Both tails are weighted, and divided by psi(y).
            outer_tail = (
                SQRT_TWO_PI * responsibility * kernel.scale[t] * scaled_normal_tail(fabs(residual)))
            tail = (
                kernel.weight[t] * inverse_density[t] - outer_tail if side * residual > 0.0
                else outer_tail)
            weight_term[t] = log_density_adjoint[t] * responsibility - adjoint[t] * side * tail
            mean_term[t] = responsibility * (
                adjoint[t] + log_density_adjoint[t] * residual * kernel.inverse_scale[t])
            scale_term[t] = (
                mean_term[t] * residual
                - responsibility * log_density_adjoint[t] * kernel.inverse_scale[t])
        for t in range(LANES):
            gradients[k].log_weight[t] += weight_term[t]
            gradients[k].mean[t] += mean_term[t]
            gradients[k].scale[t] += scale_term[t]


cdef inline void sum_kernel_gradients(
    Tile* tile, const KernelGradient* gradients, double* out,
) noexcept nogil:
    """Sum over the lanes, and write (n_kernels, 3) derivatives by log weight, mean and variance."""
    cdef Py_ssize_t k
    for k in range(tile.n_kernels):
        out[3 * k] = sum_array(gradients[k].log_weight, LANES)
        out[3 * k + 1] = sum_array(gradients[k].mean, LANES)
        out[3 * k + 2] = sum_array(gradients[k].scale, LANES) / (2 * tile.kernels[k].scale[0])
