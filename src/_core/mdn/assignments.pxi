# Each sample's kernel, drawn from its responsibilities, for the moves that change the kernel count.
#
# `workspace.pxd` describes the arguments that the training routines have in common.

from libc.string cimport memcpy
from mdn.head cimport Observations, evaluate_loss, get_block, get_sample_weights, make_observations
from mdn.workspace cimport Workspace, allocate_workspace, attach_embeddings, run_forward_pass
from simd.products cimport add_outer_products
from simd.tiles cimport PITCH, TILE


def draw_kernel_assignments(
    layout, const float[::1] weights, const float[:, ::1] inputs, const float[:, ::1] observations,
    const double[:, ::1] added_variance, embeddings, *, const float[::1] uniforms,
    int[::1] assignments, float[:, ::1] parameters, float[:, ::1] overlaps,
):
    """Draw a kernel for the first samples, one for each of `uniforms`. K stands for the background.

    The (n_blocks, n) `parameters` receive those of each sample's kernel. The (K, K) `overlaps` gain
    the sum of the outer products of sample weight * responsibilities.
    """
    cdef Workspace workspace
    cdef Py_ssize_t n_kernels = overlaps.shape[0], n_blocks = parameters.shape[0]
    cdef Py_ssize_t n_bytes = n_blocks * n_kernels * PITCH * sizeof(float)
    _memory = allocate_workspace(&workspace, layout, sizeof(float), n_bytes)
    _embedding_memory = attach_embeddings(&workspace, embeddings)
    cdef Observations data = make_observations(observations, added_variance)
    cdef float* tile = <float*>workspace.parameters
    cdef float* saved = <float*>workspace.scratch
    cdef const float* responsibilities = get_block(&workspace.head, tile, n_blocks)
    cdef const float* sample_weights
    cdef float remainders[TILE]
    cdef int kernels[TILE]
    cdef Py_ssize_t start = 0, n, block, k, t
    with nogil:
        while start < uniforms.shape[0]:
            n = min(<Py_ssize_t>TILE, uniforms.shape[0] - start)
            run_forward_pass(&workspace, &weights[0], &inputs[0, 0], inputs.shape[1], start, n)
            memcpy(saved, tile, n_bytes)
            evaluate_loss(&workspace.head, &data, start, n, tile,
                          <float*>workspace.parameter_gradients)
            add_outer_products(n_kernels, n_kernels, n, responsibilities, PITCH, responsibilities,
                               PITCH, &overlaps[0, 0])
            sample_weights = get_sample_weights(&data, start, tile)
            for t in range(n):
                remainders[t], kernels[t] = uniforms[start + t] * sample_weights[t], 0
            for k in range(n_kernels):
                for t in range(n):
                    remainders[t] -= responsibilities[k * PITCH + t]
                    kernels[t] += remainders[t] >= 0
            for t in range(n):
                assignments[start + t], k = kernels[t], min(kernels[t], n_kernels - 1)
                for block in range(n_blocks):
                    parameters[block, start + t] = saved[(block * n_kernels + k) * PITCH + t]
            start += n
