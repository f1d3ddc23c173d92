"""The tuned constants of `FixedKernelMDN`.

Dictionaries with integer keys are indexed by the number of targets. The product grid of two targets
has many more kernels, so its limits are lower. n is the sum of the sample weights.
"""

import math

# Kernel grid

# A product grid grows exponentially with the number of targets.
MAX_TARGETS = 2
# The paper's optimal standard deviation of a kernel, as a multiple of the kernel spacing.
OPTIMAL_SCALE_PER_SPACING = math.sqrt((3 + math.sqrt(6)) / 12)
# Kernels with at least this scale, relative to the resolution, cannot spike on rounded values.
MIN_SCALE_PER_RESOLUTION = 0.45
# Eigenvectors of the prior with less than this fraction of the largest variance are dropped.
MIN_RELATIVE_PRIOR_VARIANCE = 1e-4
# The threshold before the kernel basis is centered. It is lower, because centering removes most of
# the largest variance.
MIN_RELATIVE_UNCENTERED_VARIANCE = 0.1 * MIN_RELATIVE_PRIOR_VARIANCE
# This floor avoids subnormal numbers, and is far below the density of the background kernels.
MIN_LOG_KERNEL_DENSITY = -150

# Radial basis

# Rows with an encoded input beyond this are omitted from the input covariance, because one outlier
# could hide a direction of low variance.
MAX_ABS_METRIC_INPUT = 4
# Input directions with less than this fraction of the largest variance count as collinear.
MIN_RELATIVE_INPUT_VARIANCE = 1e-5
# The k-means centers only initialize EM, so a loose tolerance on their distortion is enough.
KMEANS_TOLERANCE = 1e-3
# A few EM steps refine the k-means centers (section 2.2).
N_EM_STEPS = 3
# Below this variance, the points coincide with the centers, and EM would divide by zero.
MIN_EM_VARIANCE = 1e-12
# Combinations of basis functions with a lower variance, relative or absolute, are rounding error.
MIN_RELATIVE_BASIS_VARIANCE = 1e-12
MIN_BASIS_VARIANCE = 1e-20
# Smaller singular values of the fitted weights, relative to the largest, are rounding error.
MIN_RELATIVE_SINGULAR_VALUE = 1e-14

# Supervised metric

# Up to this many inputs, a pilot screening of this many rows comes first. If the information in its
# weakest direction exceeds this fraction of that in the strongest, a supervised metric would gain
# too little for its time.
MAX_PILOT_INPUTS = 6
PILOT_ROWS = 500
MIN_ISOTROPY = 0.01
# Screening also continues after a term of this frequency, which an isotropic basis resolves only
# with very many centers.
MAX_ISOTROPIC_FREQUENCY = 5.5
# Screening uses at most this many rows. With many inputs it uses fewer, to stay within this many
# values, but no fewer than BASIS_SAMPLE_ROWS.
MAX_SCREENING_ROWS = 4000
MAX_SCREENING_INPUT_VALUES = 200_000
# The exponents of the Fisher information that are tried. 1 measures distance by the change in the
# density, 0.5 leaves more resolution for the weaker directions, and 0 whitens the relevant ones.
METRIC_EXPONENTS = 1, 0.5, 0
# Directions with less than this fraction of the largest information are dropped.
MIN_RELATIVE_INFORMATION = 1e-4
# With less information in every direction, no input has an effect.
MIN_INFORMATION = 1e-6
# The floor on an input's variance, which is 0 if only outliers vary in it.
MIN_METRIC_INPUT_VARIANCE = 0.1
# Training uses a posterior draw of the coefficients if they outnumber the metric's axes by this
# factor. With fewer, the network would learn to correct the draw.
MIN_DRAWN_COEFFICIENTS_PER_AXIS = 2
# A term of at least this frequency, in half cycles, is invisible to a basis of INITIAL_WIDTH, so no
# single step improves the evidence. The search also starts from a basis that resolves the term,
# with this width, and with this many centers per width along each axis.
MIN_RESTART_FREQUENCY = 4
WIDTH_PER_HALF_CYCLE = 0.7
CENTERS_PER_WIDTH = 1.6
# The term must have this fraction of the explained variance of all responses, in noise variances.
# That threshold is clipped to the bounds, so a term that exceeds the noise always qualifies.
MIN_RESTART_FRACTION = 0.4
RESTART_INFORMATION_BOUNDS = 0.05, 1.0
# The line search reaches any wider basis.
MAX_RESTART_WIDTH = 0.5
# This limit keeps the start cheap. A product grid divides it by 4.
MAX_RESTART_CENTERS = 80

# Widening of uncertain rows

# Their density tends to this power of the marginal density. With 1, intervals for an unseen level
# cover 78% instead of 90%; with 0, about 95%.
WIDENING_MARGINAL_EXPONENT = 0.25

# Objective

# Added to each kernel's count of targets, so that every base rate has a finite logarithm.
BASE_RATE_PSEUDO_COUNT = 0.5

# Initial settings of the search. They are heuristics, which the evidence then corrects.

# Each target starts with KERNEL_COUNT_FACTOR * n**KERNEL_COUNT_EXPONENT kernels, within limits.
KERNEL_COUNT_FACTOR = 3
KERNEL_COUNT_EXPONENT = 0.4
MIN_INITIAL_KERNELS = 6
MAX_INITIAL_KERNELS = {1: 36, 2: 18}
# The basis starts with n**CENTER_COUNT_EXPONENT * sqrt(n_inputs) centers, within limits.
CENTER_COUNT_EXPONENT = 1 / 3
MAX_INITIAL_CENTERS = {1: 36, 2: 12}
# In lengths of the grid. A smoother prior has fewer weights, which a product grid needs.
INITIAL_SMOOTHNESS = {1: 0.2, 2: 0.3}
# The metric gives the inputs a total variance of 1, so this width equals their spread.
INITIAL_WIDTH = 1.0
# A weak prior, from which the evidence procedure starts.
INITIAL_ALPHA = 0.03

# Range of the search

# The search fits dozens of candidates, so it uses a sample of at most this many rows.
MAX_SEARCH_ROWS = 10_000
# A smaller sample is enough to select centers and to transfer logits between designs. It grows if
# the user requests many centers.
BASIS_SAMPLE_ROWS = 2000
BASIS_SAMPLE_ROWS_PER_CENTER = 10
# Each setting is multiplied or divided by its ratio, at most MAX_LINE_SEARCH_STEPS times in a row.
# The ratios are coarse, because each step costs a fit.
KERNEL_COUNT_RATIO = 1.45
CENTER_COUNT_RATIO = 1.7
WIDTH_RATIO = 1.45
SMOOTHNESS_RATIO = 1.5
MAX_LINE_SEARCH_STEPS = 8
# Settings are rounded, so that the search recognizes one that it has already evaluated.
SETTING_DECIMALS = 4
# Fewer kernels or centers cannot represent a density that varies with the inputs.
MIN_KERNELS = 4
MIN_CENTERS = 2
# k-means needs several rows for each center.
MIN_ROWS_PER_CENTER = 4
# Beyond these widths, the basis functions are nearly disjoint or nearly collinear.
MIN_WIDTH = 0.04
MAX_WIDTH = 5
# Beyond these, adjacent kernels are nearly independent, or the whole grid is nearly constant. The
# first is in kernel spacings, and the second in lengths of the grid.
MIN_SMOOTHNESS_SPACINGS = 0.5
MAX_SMOOTHNESS = 0.7
# The search grows no design past these. Time is quadratic in the number of weights.
MAX_WEIGHTS = 1200
MAX_KERNELS = {1: 200, 2: 40}
# Nor does it grow one past BASE_WEIGHT_LIMIT + WEIGHTS_PER_ROW * n weights, which few rows could
# not determine.
BASE_WEIGHT_LIMIT = 200
WEIGHTS_PER_ROW = 0.5

# Termination of the search. Gains are in nats of log evidence.

# The penalty for each quantile knot of a density-adapted grid: half the log of the 25 or more rows
# that determine the knot, as in the BIC.
KNOT_PENALTY = 1.6
# Settings interact, but only a large change in one moves the optimum of another. A sweep over the
# settings is repeated only if it gained MIN_SWEEP_GAIN + MIN_SWEEP_GAIN_PER_ROW * n.
MAX_SWEEPS = 3
MIN_SWEEP_GAIN = 10
MIN_SWEEP_GAIN_PER_ROW = 0.05
# A sweep over the centers costs more, so repeating it requires this many times that gain.
CENTER_SWEEP_GAIN_FACTOR = 2
# A line search continues only after a gain of MIN_STEP_GAIN + MIN_STEP_GAIN_PER_ROW * n. The second
# term is scaled by any growth in the number of weights, which makes later candidates slower.
MIN_STEP_GAIN = 1
MIN_STEP_GAIN_PER_ROW = 0.005

# Training of one candidate

# Candidates only need to be ranked, so their tolerance, CANDIDATE_TOL + CANDIDATE_TOL_PER_ROW * n
# nats, is far looser than the final fit's, but well below the minimum gain of a step.
CANDIDATE_TOL = 0.02
CANDIDATE_TOL_PER_ROW = 3e-5
CANDIDATE_MAX_ITER = 200
# The cost of a Hessian, in gradients, is modelled as HESSIAN_BASE_COST + n_weights**2 /
# (HESSIAN_COST_DIVISOR * n_kernels * (n_basis + SOFTMAX_COST)). The last term is the cost of one
# kernel's softmax, in basis functions.
HESSIAN_BASE_COST = 3
HESSIAN_COST_DIVISOR = 20
SOFTMAX_COST = 8
# A round's steps cost twice as much as its Hessian, so cheap Hessians are recomputed often.
STEPS_PER_HESSIAN_COST = 2
MAX_CANDIDATE_INTERVAL = 25
# Likewise, `hessian_refresh_tol` is the number of steps in a round divided by this.
HESSIAN_REFRESH_DIVISOR = 100
# Before the first candidate computes a Hessian, these rounds bring alpha near its optimum. They
# approximate the Hessian by this fraction of the diagonal for independent logistic outputs.
N_WARMUP_ROUNDS = 3
WARMUP_INTERVAL = 12
WARMUP_CURVATURE_FRACTION = 0.1
# A candidate is pruned if it would remain PRUNING_MARGIN nats below the best even after
# PRUNING_GAIN_FACTOR times its expected gain. The factor allows for an underestimated gain.
PRUNING_GAIN_FACTOR = 5
PRUNING_MARGIN = 2

# The metric takes a few eigendecompositions of this order, which is minutes for this many inputs.
MAX_INPUTS = 4000

# Memory estimate, in float64 values

# Training holds about this many square matrices, and this many copies of each other large array.
N_SQUARE_MATRICES = 5
N_ARRAY_COPIES = 10
# The approximate number of rows in one block's table of kernel densities.
TABLE_ROWS = 1000

# Final fit

# Steps between re-estimations. The quasi-Newton intervals are the paper's (section 3.2.2), and a
# fixed alpha uses that of "evidence". Newton steps converge in far fewer iterations.
NEWTON_INTERVAL = 3
QUASI_NEWTON_INTERVALS = {
    "evidence": 20,
    "evidence_bfgs": 20,
    "evidence_approx": 5,
    "early_stopping": 25,
}
# Newton's rounds are short, so they reuse a Hessian until the loss has changed by this many nats
# per determined weight. Quasi-Newton rounds compute one each, as in the paper.
NEWTON_HESSIAN_REFRESH_TOL = 0.03
# Early stopping has no prior, but its initial weights are a ridge fit with this precision.
EARLY_STOPPING_INITIAL_ALPHA = 1.0

# Large datasets

# Past this many rows, the solver runs on the search's sample, and L-BFGS refines the result.
MAX_DIRECT_FIT_ROWS = 2 * MAX_SEARCH_ROWS
# A sample of intermediate size takes most of the refinement steps. It has fewer rows if they have
# many features, which bounds its memory.
INTERMEDIATE_SAMPLE_ROWS = 100_000
INTERMEDIATE_SAMPLE_VALUES = 4_000_000
# Each refinement step is a pass over the data, so rounds are short.
REFINEMENT_INTERVAL = 8
# A Hessian of many rows is expensive, so `hessian_refresh_tol` is proportional to n.
REFINEMENT_REFRESH_TOL_PER_ROW = 1e-5
# More rows let alpha fall, and steps can then gain 1e-4 nats per row for thousands of passes. So
# `tol` is multiplied by sqrt(n_rows / REFINEMENT_TOL_ROWS): a more expensive pass must gain more.
REFINEMENT_TOL_ROWS = 100
