"""The core's routines for compiled callers. ``cython_special.pxd`` declares and describes them.

A module that cimports them looks each one up in ``__pyx_capi__`` when it is imported, and so calls
the build for this processor directly.
"""

from mdnreg import _core

_ROUTINES_BY_MODULE = {
    "fixed_kernel": [
        "gaussian_log_kernels",
        "circular_log_kernels",
        "posteriors",
        "loss_and_gradient",
        "block_hessian",
        "hessian_product",
        "effective_parameters",
    ],
    "mixture1d": ["mixture_cdf", "mixture_icdf"],
    "copula": ["copula_log_density"],
}

__pyx_capi__ = {
    name: getattr(_core, module).__pyx_capi__[f"c_{name}"]
    for module, names in _ROUTINES_BY_MODULE.items()
    for name in names
}
