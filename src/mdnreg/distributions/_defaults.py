"""The default arguments of every distribution's `modes` and `multiply`."""

MIN_MODE_MASS = 0.01
# A few Gaussian kernels overshoot at the sharp edges of a flat density, and oscillate between them
# with dips of up to 0.45. Two equal normals have this dip at 3.2 standard deviations apart.
MIN_MODE_DIP = 0.45
# The product of two mixtures of 32 kernels is never merged, and 10,000 such rows take 250 MB.
MAX_PRODUCT_KERNELS = 1024
# The ripples of several targets multiply, so a flat top or a curved ridge has deeper dips.
MIN_JOINT_MODE_DIP = 0.55
