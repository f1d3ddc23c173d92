# The loss and gradient of a network with adaptive kernels. `workspace.pxd` describes the arguments.

from mdn.head cimport Observations, make_observations
from mdn.workspace cimport Workspace, allocate_workspace, compute_batch_gradient


def compute_loss_and_gradient(
    layout, const double[::1] weights, const double[:, ::1] inputs,
    const double[:, ::1] observations, const double[:, ::1] added_variance, double[::1] gradient,
):
    """Return the negative log-likelihood E (eq. 5), and write its `gradient`."""
    cdef Workspace workspace
    _memory = allocate_workspace(&workspace, layout, sizeof(double), 0)
    cdef Observations data = make_observations(observations, added_variance)
    cdef double loss
    with nogil:
        loss = compute_batch_gradient(&workspace, &weights[0], &inputs[0, 0], inputs.shape[1],
                                      &data, 0, inputs.shape[1], &gradient[0])
    return loss
