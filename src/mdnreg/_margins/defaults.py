"""The tuned constants of the univariate density estimates.

Lengths "on the axis" are in the units of `AsinhAxis`, which are robust scales near the median.
"""

import numpy as np

# Input range

# The range of a column must lie between 1 / MAX_RANGE and MAX_RANGE. The grids extend past the
# data, and must neither overflow nor lose their spacing to underflow.
MAX_RANGE = 1e305

# Ties and binning (column.py)

# Ties are detected in a sample of this size. Rounding that ties none of these values is far finer
# than any bandwidth.
TIE_SAMPLE_SIZE = 2048
# Bounds are inferred from about this many exact rows in each tail, which is more than the tests of
# an edge read. The tails end at a rank of the tie sample, which is raised to allow for its noise.
EXACT_TAIL_ROWS = 300
MIN_TAIL_RANK = 2
# Between the tails, one in this many values of the tie sample gives the moments and the median.
CENTER_SAMPLE_STRIDE = 8
# A `BinnedSample` has this many cells, and serves bandwidths of at least that many cells, for
# which the binning error is negligible.
BINNED_SAMPLE_CELLS = 2**14
BINNED_SAMPLE_CELLS_PER_BANDWIDTH = 12
# One value in this many, at each end, is kept exactly, so that outliers do not widen the cells.
BINNED_SAMPLE_TAIL_DIVISOR = 50
# Above this many distinct values, runs of neighbors are merged to bound the cost of a fit. A run
# must span under MAX_MERGED_RUN_SPAN of the central 90% of the data, far less than any smoothing.
MAX_DISTINCT_VALUES = 2**17
MAX_MERGED_RUN_SPAN = 5e-4
MIN_MERGED_RUN_LENGTH = 8

# Bandwidth selection (bandwidth.py)

# The first grid is small because it resolves most data. The maximum bounds time and memory.
INITIAL_GRID_CELLS = 1024
MAX_REFINED_GRID_CELLS = 2**18
# A bandwidth of fewer cells is solved for again, on a grid at least MIN_REFINEMENT_FACTOR finer.
MIN_CELLS_PER_BANDWIDTH = 3.0
MIN_REFINEMENT_FACTOR = 8
# Refinement stops before the spacing becomes subnormal.
MIN_GRID_SPACING = 1e-305
# The grid extends past the data by this fraction of their range, since the cosine transform
# reflects at its ends.
GRID_PADDING_FRACTION = 0.1
# A cell is left out of a finer grid if no count in the window around it exceeds this fraction of
# the largest. Such cells add almost nothing to the roughness.
EMPTY_CELL_WINDOW = 25
EMPTY_CELL_FRACTION = 2e-3
# With fewer rows, a root of the fixed-point equation reflects only a random cluster.
MIN_PLUG_IN_ROWS = 10
# The search for a bracket advances by at least this much in log time, so that it terminates.
MIN_LOG_TIME_STEP = 0.2
# It stops at this fraction of the squared grid length, where the estimate is nearly flat.
MAX_RELATIVE_TIME = 0.1
# A bandwidth of this many rounding intervals leaves a ripple of 0.2% over a lattice.
MIN_BANDWIDTH_IN_RESOLUTIONS = 0.6
# A rounded value is replaced by this many equally spaced points in its interval.
N_DEQUANTIZATION_POINTS = 4
# With very few values even a robust scale can be set by an outlier, so it is limited to this
# many median absolute deviations.
MAX_SCALE_IN_MEDIAN_DEVIATIONS = 3
# A density diverges at a bound if the count within one bandwidth of it exceeds this multiple of the
# count in the next bandwidth, by this many standard errors. The ratio is 1.5 for x**-0.26.
MIN_DIVERGENCE_RATIO = 1.3
MIN_DIVERGENCE_STANDARD_ERRORS = 2.0
# The bandwidth is then at least this quantile of the distances between nearest neighbors.
NEIGHBOR_DISTANCE_QUANTILE = 0.99

# The estimate with one bandwidth (gaussian.py)

# At this resolution, the density is typically within 0.5% of the exact sum of kernels.
CELLS_PER_BANDWIDTH = 4
# Kernels are truncated at 6.5 bandwidths.
KERNEL_RADIUS_CELLS = 26
# A longer grid omits its empty intervals. A short range is still divided into the minimum.
MAX_DENSE_GRID_CELLS = 4096
MIN_DENSE_GRID_CELLS = 16
# Bounds the memory of a table, however scattered the values are.
MAX_TABLE_NODES = 2**20
# The table ends where the density falls to that of one kernel at this many bandwidths. Gaussian
# tails would give new outliers almost no density.
TABLE_CUTOFF_BANDWIDTHS = 3.5

# The asinh axis (axis.py)

# The axis is nearly linear within this many scales of the median, and logarithmic beyond.
AXIS_LINEAR_RANGE = 5.0
# Standardized values are clipped here, so that their squares are finite.
MAX_ABS_AXIS_VALUE = 1e100
# On the axis. The spacing next to a repeated outlier is no evidence of how it was rounded.
MAX_ROUNDING_WIDTH = 2.0
# The scale of the Student's t background, which is wider than the data so that it gives the tails.
BACKGROUND_SCALE = 1.5

# The pilot density (pilot.py)

# The radius of a group is its distance to this many neighbors. It sets the smallest kernel there.
RADIUS_NEIGHBOR_COUNT = 8
# On the axis. No kernel is wider than the maximum, and the minimum keeps scales positive.
MAX_RADIUS = 2.0
MIN_RADIUS = 1e-12
# Groups are split at this many equally spaced quantiles, and in the tails at quantiles with this
# step in log odds. That makes a few hundred groups, whatever the number of rows.
N_GROUP_QUANTILES = 128
MAX_GROUP_LOG_ODDS = 15
GROUP_LOG_ODDS_STEP = 0.4
# On the axis. The values of a group have the same responsibilities, so it must be narrow.
MAX_GROUP_WIDTH = 0.125
# A group is split at a spacing above this fraction of its span, which may separate two clusters.
MAX_GROUP_SPACING_FRACTION = 0.8
# `detect_boundaries` compares the spans of the outer k and 4 k rows, with k at least this.
MIN_EDGE_ROWS = 10.0
# Their ratio is 1/4 at a jump in the density, and 1/2 where it falls linearly to zero. The
# threshold is EDGE_RATIO_THRESHOLD - EDGE_RATIO_CORRECTION / k, since small k is noisy.
EDGE_RATIO_THRESHOLD = 0.4
EDGE_RATIO_CORRECTION = 0.9
# Below this ratio, an edge is a candidate that the likelihood accepts or rejects.
UNCERTAIN_EDGE_RATIO_THRESHOLD = 0.47
# An edge within this many mean spacings of a declared bound is taken to be that bound.
MIN_EDGE_SPACINGS_FROM_BOUND = 5
# The kernel pilot is oversmoothed, since the diffusion can add detail but cannot remove it.
PILOT_BANDWIDTH_FACTOR = 1.25

# The search over mixture pilots (pilot_search.py)

# Bounds the time of the search.
MAX_PILOT_KERNELS = 24
# The search stops after this many consecutive kernels that do not improve the best score.
MAX_KERNELS_WITHOUT_IMPROVEMENT = 2
# Penalties in nats: for each kernel, for each factor of e by which a kernel is narrow (it was
# selected among more positions), and for each uncertain boundary.
KERNEL_PENALTY = 2.0
NARROW_KERNEL_PENALTY = 2.5
UNCERTAIN_BOUNDARY_PENALTY = 4.0
# The difference in score that changes the weight of a mixture in the average by a factor of e.
AVERAGING_TEMPERATURE = 1.5
# Mixtures of lower weight are left out of the average, which makes it cheaper to evaluate.
MIN_AVERAGING_WEIGHT = 0.01
# Each kernel's sum of squares gains this many squared radii, so none fits a random cluster.
VARIANCE_PRIOR_ROWS = 12.0
# EM stops at a gain of max(EM_TOL, EM_TOL_PER_ROW * rows) nats, since the diffusion corrects what
# the pilot leaves.
EM_MAX_ITER = 200
EM_TOL = 0.01
EM_TOL_PER_ROW = 1e-7

# The adaptive diffusion (adaptive.py)

# The node spacing is this fraction of the distance to the nearest kernel, or of its scale.
RELATIVE_NODE_SPACING = 1 / 8
# On the axis: how far the nodes extend past the data, and their largest spacing.
NODE_PADDING = 15.0
MAX_NODE_SPACING = 1.0
# There are at least NODE_DENSITY_FACTOR * rows**(1/3) nodes per unit of probability, the rate at
# which a histogram can be refined, and at least MIN_NODES in all.
NODE_DENSITY_FACTOR = 12
MIN_NODES = 32
# More rows than this do not refine the nodes or shorten the times, which bounds the cost.
MAX_RESOLVED_ROWS = 1e7
# The candidate times are those at which a typical kernel spans a fraction of the data from
# MIN_KERNEL_SPAN_FACTOR * rows**(-1/3) to MAX_KERNEL_SPAN, in geometric progression.
N_DIFFUSION_TIMES = 8
MIN_KERNEL_SPAN_FACTOR = 0.12
MAX_KERNEL_SPAN = 0.3
# Each diffused estimate is tried with these weights, and the pilot has the remainder. All are
# below 1, so that the leave-one-out likelihood of an isolated value is finite.
BLEND_WEIGHTS = (0.25, 0.5, 0.75, 0.95)
# Rounded values diffuse by at least this many of their widths, which smooths out the steps.
MIN_DIFFUSION_WIDTHS = 0.4

# Point masses and discrete values (point_masses.py)

# The candidates for the concentration of the Dirichlet prior, from 1 to this multiple of the rows.
# At the maximum, the observed frequencies have almost no weight.
N_CONCENTRATIONS = 24
MAX_CONCENTRATION_PER_ROW = 100
# A lower concentration needs this much more evidence than the maximum, in nats. Otherwise the
# sampling noise of the counts would add modes to a smooth distribution.
MIN_OVERDISPERSION_LOG_ODDS = 3.0
# With fewer rows, a discrete value's frequency is too noisy to replace the smooth estimate.
MIN_EXACT_ROWS = 20
# A count that exceeds the smooth estimate by this many standard errors is a heap. One concentration
# for all values would shrink it too far.
MIN_EXCESS_STANDARD_ERRORS = 2.5
# A tail that contains a point mass gets this many knots, at distances in the normal score that grow
# geometrically from the first.
N_TAIL_KNOTS = 48
FIRST_TAIL_KNOT_DISTANCE = 0.05
# Keeps the derivative positive at a point mass that is far from all other values.
MIN_LOG_DERIVATIVE = -200.0

# The spline table (table.py)

# Without a bound, the probability beyond x decreases as x**-TAIL_INDEX, so the variance is finite.
TAIL_INDEX = 4.0
# A smaller increase in the normal score between knots would be mostly rounding error.
MIN_NORMAL_SCORE_STEP = 1e-10
# Normal scores are singular at a bound. The cells next to it are replaced by nodes in geometric
# progression, of which the nearest is at MIN_EDGE_NODE_FRACTION of their combined width.
N_EDGE_CELLS = 5
N_EDGE_NODES = 64
MIN_EDGE_NODE_FRACTION = 1e-5

# SciPy families (parametric.py)

# SciPy's `fit` takes no weights, so integer weights up to this sum are expanded into repeats.
MAX_REPEATED_ROWS = 10**6
# Other weights are fitted numerically, starting from SciPy's fit to this many quantiles.
N_INITIAL_FIT_QUANTILES = 2000

# Transforms of a target (curves.py, clusters.py, tabulation.py, transform_selection.py)

# The probability that an inferred bound leaves beyond it. It is below any that the distribution
# function resolves, and gives a later value there a log density of about -30.
OUTSIDE_PROBABILITY = 1e-12
# The square root suits counts and gamma noise, and the logarithm suits proportional noise.
POWER_EXPONENTS = (0.0, 0.25, 0.5)
# Between two bounds, the exponent beside the logit's is this over the cube of the sample's extreme
# normal score. Its limits are nearly the probit and the arcsine square root.
FOLDED_POWER_FACTOR = 8.0
FOLDED_POWER_RANGE = 0.14, 0.41
# In interquartile ranges: where asinh turns from linear to logarithmic.
ASINH_SCALES = (1.0, 0.25)
# A pole that is not a bound lies beyond the extreme by at least this many spacings.
MIN_POLE_SPACINGS = 5
# In scales of the column. It keeps the derivatives of a logarithm finite.
MIN_POLE_DISTANCE = 1e-100
# In scales of the column: a bound that is further from the data is not a pole.
MAX_POLE_DISTANCE = 1e4
# The density is level at a bound if the distances to these quantiles have a ratio of 1/4, within
# the tolerance. It is 0.45 for a standard lognormal, and 1/16 for a density like 1 / sqrt(y).
LEVEL_EDGE_QUANTILES = 0.05, 0.2
LEVEL_EDGE_TOLERANCE = 0.12
# Each knot is this many times as far from a pole as the last. The spline's derivative is then
# within about 0.1% of the curve's.
KNOT_RATIO = 1.3
MAX_CURVE_KNOTS = 400
# Knots that are closer than this fraction of the latent range differ mostly by rounding.
MIN_LATENT_STEP = 1e-9
# The nonparametric curve has this many knots, at equal steps in the normal score. The outermost
# leave this many rows in each tail.
NORMAL_SCORE_KNOTS = 9
NORMAL_SCORE_TAIL_ROWS = 5.0
# That curve is not used if a secant is below this fraction of those on both sides. Flattening the
# modes of a column only distorts kernels that would have fitted them.
MIN_SECANT_RATIO = 0.7
# A column with two bounds has no heavy tail to compress, and stretching its ends bends the branches
# of a multi-valued target, which the quick regression cannot see. There, a curve pays in nats per
# row for the standard deviation of its log derivative, beyond that of the mildest folded power.
BOUNDED_DISTORTION_PENALTY = 0.7
# That curve still bends a thin, curved density of several targets. For those, only this fraction of
# the range is stretched at no cost.
SOFT_EDGE_FRACTION = 0.025
# It only keeps the normal equations of that regression regular.
EXPLAINED_VARIANCE_RIDGE = 1e-6
# A curve follows a heavy tail past the extreme, by this multiple of its distance from the median.
# The transform is linear from there on, so that a wide kernel cannot make a moment explode.
TAIL_EXTENSION = 2.0
# Fewer rows, or fewer distinct values, are no evidence for any curve.
MIN_TRANSFORM_ROWS = 30
MIN_TRANSFORM_VALUES = 4
# In nats per row. A network's mixture makes up for most of the shape that the quick regression
# cannot, so each parameter of a curve must gain this much there, beside its BIC penalty.
MIN_GAIN_PER_PARAMETER = 0.01
# The further gain that replaces a plain mixture, whose methods are exact and faster.
MIN_GAIN_OVER_PLAIN = 0.02

# The quick regression (regression_evidence.py). Its basis must follow a smooth trend in a few
# milliseconds, and no more.
REGRESSION_HIDDEN_UNITS = 24
REGRESSION_UNIT_GAIN = 1.2
HINGE_POSITIONS = (-0.6, 0.6)
MAX_HINGED_INPUTS = 16
# The candidates for the ratio of the noise variance to the prior variance of a coefficient.
REGRESSION_WEIGHT_DECAYS = np.geomspace(1e-4, 1e4, 9)
# The fraction of the gain from a varying noise scale that a network makes without a transform.
SCALE_CREDIT = 0.9
# That scale is regressed on log(|residual| + offset), in mean absolute residuals, with this decay.
SCALE_REGRESSION_OFFSET = 0.1
SCALE_WEIGHT_DECAY = 30.0
# The fraction of the residuals' negentropy that a mixture is expected to recover without a
# transform. At 0 a multimodal target is transformed for no gain, and at 1 skewed noise never is.
NEGENTROPY_CREDIT = 0.7
# Its histogram: the number of bins, and in standard deviations, how far they stay even and reach.
NEGENTROPY_BINS = 40
NEGENTROPY_LINEAR_RANGE = 0.5
NEGENTROPY_RANGE = 12.0
# Makes the prior on a cluster's offset vague.
CLUSTER_INDICATOR_GAIN = 1e3

# The largest spacings that are tested as gaps between clusters.
MAX_CLUSTER_GAPS = 8
# A smaller group of distant values is a set of outliers.
MIN_CLUSTER_ROWS = 3
# Values beyond the inlier range that no gap separates are a cluster if there are this many, within
# this fraction of that range's length. A heavy tail is more spread out.
MIN_OUTLIER_GROUP_ROWS = 8
MAX_OUTLIER_GROUP_LENGTH = 0.5
# A cluster with less weight than this falls outside the robust scale of the column, and one that
# is this many cluster lengths away needs more precision than training reaches.
RARE_CLUSTER_FRACTION = 0.1
FAR_CLUSTER_LENGTHS = 20.0
# Beside a cluster, the transform keeps its slope for this fraction of the longest cluster, which is
# over 2 standard deviations. A kernel's tail then ends before the gap is shortened.
CLUSTER_MARGIN = 0.35
# A discrete value within this many steps of the central range is never an outlier.
MIN_INLIER_STEPS = 5

# Each kernel of a point mass adds outputs to a network, so only the heaviest get one.
MAX_POINT_MASS_KERNELS = 8
# A lighter point mass is too rare for the features to determine its probability.
MIN_KERNEL_MASS_FRACTION = 0.005
# More point masses than this inside the bounds are heaps, of which only those above the fraction
# get a kernel.
MAX_ISOLATED_POINT_MASSES = 3
MAX_HEAP_FRACTION = 0.05
# In latent ranges: a point mass that is further outside, such as a sentinel, is brought closer.
MAX_POINT_MASS_DISTANCE = 5.0
# In latent ranges: the cell that follows a jump at the last knot.
LAST_CELL_RISE = 0.01
# The density around a heap is measured over this much probability on each side.
HEAP_DENSITY_WINDOW = 0.02
# In latent standard deviations: the interval of a point mass that has a kernel.
KERNEL_JUMP_HEIGHT = 2e-5

# The correction of a transform after the fit.

# The histogram of u has eight bins for each half wave of the highest frequency that is kept.
N_RATIO_BINS = 2048
# The cost of estimating a band's prior variance, in nats, as in AIC.
BAND_PENALTY = 1.0
# A cosine series can be negative beside a spike. This floor keeps the transform increasing.
MIN_DENSITY_RATIO = 0.1
# A density that this many knots describe has no structure that a mixture's kernels would miss.
N_SMOOTH_KNOTS = 7

# Circular columns

# Angles are repeated this many periods beyond the cut, which is several bandwidths.
CIRCULAR_PADDING_TURNS = 0.25
# The estimates from the two sides of the cut are blended within this many periods of it. That stays
# clear of the ends of the padding.
CIRCULAR_BLEND_TURNS = 0.125
# A uniform grid of this many cells resolves the blend.
N_CIRCULAR_CELLS = 256
# Nodes at these normal scores resolve the tails of angles that are concentrated in a short arc.
CIRCULAR_TAIL_SCORES = np.outer([-1, 1], np.arange(2.03, 9, 0.1)).ravel()
# An angle on the cut would have an infinite normal score, so it moves by this many periods.
CUT_INSET_TURNS = 1e-12

# Completion of a margin by its missing values

# The working scale is extrapolated beyond this many observed rows from each end, within these
# fractions of them. With 25 rows, the noise of the estimate's tail still shows in imputations.
EDGE_ROWS = 70
EDGE_FRACTION_RANGE = 0.015, 0.1
# The curve is fitted to the first of these depths below that edge, on the working scale, at which
# its relative error is within the tolerance. A fit across the gap between two clusters fails that.
TAIL_FIT_DEPTHS = 1.8, 0.9, 0.45
TAIL_FIT_TOLERANCE = 0.05
N_TAIL_FIT_POINTS = 16
# The candidate curvatures cover both tails of a lognormal with a sigma of up to 2. None is 0.
TAIL_CURVATURES = np.linspace(-2, 2, 80)
# The curve's slope falls to at most this fraction of that at the edge.
MIN_TAIL_SLOPE_RATIO = 0.02
# Knots are added at these multiples of a column's central range beyond its table.
TAIL_KNOT_DISTANCES = np.geomspace(0.01, 300, 60)
# The distribution of the missing values is evaluated on this grid of the working scale.
WORKING_SCALE_GRID = 2 * np.sinh(np.linspace(-2.1, 2.1, 65))
# Their normal scores are clipped to this, far beyond where the observed tail dominates.
MAX_MISSING_SCORE = 1e3
