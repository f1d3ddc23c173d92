"""The tuned constants of the optimizers and of the evidence procedure."""

# Prior

# Biases are not regularized, but the softmax leaves their Hessian singular without a weak prior.
BIAS_PRECISION = 0.01
# These bounds keep log(alpha) and the posterior precision finite when a group of weights goes to
# zero or is unconstrained.
MIN_ALPHA = 1e-10
MAX_ALPHA = 1e10
# The floor of a group's sum of squared weights, which is the divisor in eq. 12.
MIN_SQUARED_NORM = 1e-100

# Gamma estimators

# Added to gamma in the tolerance for reusing a Hessian, so that it stays positive at gamma = 0.
HESSIAN_REFRESH_GAMMA_OFFSET = 10

# Cholesky factorization

# An indefinite matrix has its diagonal raised by a relative damping. The damping starts small, to
# change gamma little, and grows geometrically, to need few factorizations.
INITIAL_DAMPING = 1e-3
DAMPING_GROWTH = 6
# A matrix that is still indefinite at this damping is taken to contain NaN or infinity.
MAX_DAMPING = 1e30

# Newton's method

# Each conjugate-gradient iteration costs about one gradient, so the linear solve is truncated:
# after this many iterations, or when the preconditioned squared residual has fallen by this factor.
MAX_CG_ITERATIONS = 12
CG_RELATIVE_TOLERANCE = 0.05

# Limited-memory BFGS

# The number of stored steps. This is also the default of SciPy's L-BFGS-B.
LBFGS_HISTORY_SIZE = 10

# Line search

# The conventional constant of the Armijo condition for sufficient decrease.
ARMIJO_CONSTANT = 1e-4
# The conventional safeguards on the factor by which interpolation shortens a rejected step.
MIN_BACKTRACK_FACTOR = 0.1
MAX_BACKTRACK_FACTOR = 0.5
# A smaller relative decrease cannot be distinguished from rounding error in a sum over the rows.
MIN_RELATIVE_DECREASE = 1e-13

# Early stopping

# The validation loss is noisy, so training ends only after this many checks without a new minimum.
MAX_ROUNDS_WITHOUT_IMPROVEMENT = 4

# Cluster initialization

# Greedy k-means++ draws this many candidates for each center after the first, and keeps the best.
# Two is the cheapest number that lets it reject an outlier.
N_CENTER_CANDIDATES = 2
