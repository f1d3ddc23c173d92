"""The tuned constants that both mixture density networks share."""

import numpy as np

# Inputs and targets are described from a sample of at most `MAX_DESCRIPTION_VALUES` values, which
# bounds the memory for wide data. Its row count is clipped to the other two limits.
MAX_DESCRIPTION_ROWS = 50_000
MIN_DESCRIPTION_ROWS = 5000
MAX_DESCRIPTION_VALUES = 4_000_000

# Inputs

# Compressed features are clipped to this magnitude, which corresponds to over 20 robust standard
# deviations from the median.
MAX_ABS_COMPRESSED_INPUT = 6.0
# A compressed feature may leave its training range by this much before it is clipped, so that new
# rows from the training distribution are rarely clipped.
EXTRAPOLATION_MARGIN = 0.25
# The floor on the standard deviation that an input is divided by. Scaling a rare binary feature to
# unit variance would make its few nonzero rows outliers.
MIN_INPUT_STD = 0.3
# The gain of cosines, sines and missing-value indicators. It gives a uniform angle unit variance.
BOUNDED_INPUT_GAIN = np.sqrt(2)
# A feature is constant if its values are at most this many units in the last place apart.
MAX_ROUNDING_ERROR_ULPS = 32
# A feature also gets its normal scores if they explain less than this of its variance. A uniform
# feature has 0.95, and an exponential one 0.82. With fewer values, one input separates them all.
MAX_NORMAL_SCORE_R2 = 0.88
MIN_NORMAL_SCORE_VALUES = 4
# The normal scores are interpolated between knots, which smooths the noise of the ranks.
NORMAL_SCORE_INTERVALS = 24
# A spacing is wide if it exceeds this fraction of the interval between two knots.
MIN_WIDE_SPACING_FRACTION = 0.5
# A category of a few common levels gets an indicator for each, which the linear model can use too.
MAX_INDICATOR_LEVELS = 5
MIN_INDICATOR_COUNT = 5
# The cycles of a date, in days, each with the span of dates that tells it from the trend.
DAY, WEEK, YEAR = 1.0, 7.0, 365.2425
CALENDAR_CYCLES = {DAY: 2 * DAY, WEEK: 2 * WEEK, YEAR: YEAR}
# A cycle is resolved if two dates are closer than this fraction of it.
MAX_SPACING_PER_CYCLE = 0.55

# Targets

# The limit on a target's scale and its reciprocal. Kernels that are far wider or narrower than that
# scale must still be valid distributions in float64.
MAX_TARGET_SCALE = 1e95
# A target's quantile knots are this many rows apart, so that each interval is estimated from
# several rows. The interval count is clipped to the other two limits.
ROWS_PER_KNOT_INTERVAL = 25
MIN_KNOT_INTERVALS = 4
MAX_KNOT_INTERVALS = 32
# Standardized knots below this magnitude become 0. Values such as tiny p-values otherwise give
# knots whose spacing is far below the rounding error of the span.
MIN_ABS_KNOT = 1e-20
# Without a transform: the minimum scale of a point mass's kernel, as a fraction of the span. It
# bounds the density.
MIN_POINT_MASS_SCALE_FRACTION = 1e-3
# Undoing the standardization can turn a point mass at 0 into 1e-17. Values below this fraction of
# the target's location or scale are reported as 0.
POINT_MASS_ZERO_TOLERANCE = 1e-14
# With a transform, a point mass's kernel is at the middle of its interval, which spans this many of
# the kernel's scales. Under 1e-18 of the kernel then lies outside it.
SCALES_PER_INTERVAL = 18.0
# On the standard scale: the part of an open-ended interval that is used for that purpose.
OPEN_INTERVAL_DEPTH = 2.0
# A transform stretches the cells of a rounded target unevenly. The cell at this quantile of their
# widths sets the minimum scale of a kernel.
NARROW_CELL_QUANTILE = 0.05
# A cell that is this many times as wide is an interval in training, if it also exceeds the minimum
# on the standard scale. A narrower cell is a point with added variance, which is faster.
WIDE_CELL_RATIO = 2.0
MIN_WIDE_CELL = 0.02
# The resolution of a discrete target, in cells. A kernel of the minimum scale, which is 0.05 cells,
# can then put all its probability on one value.
DISCRETE_RESOLUTION_FACTOR = 0.17
# Within a kernel, a target is regressed on the earlier ones. An interval stands in for the latent
# value of a regressor only if it is short on the standard scale, and if few values are censored.
MAX_REGRESSOR_CELL = 0.3
MAX_REGRESSOR_CENSORING = 0.1
# The support extends this fraction of its length past the last censored value.
CENSORED_SUPPORT_MARGIN = 0.25
# The probability of a censored value whose tail lies wholly beyond an inferred bound.
EMPTY_TAIL_PROBABILITY = 1e-12
# The transform is chosen on at most this many rows, and this many inputs: those that correlate most
# with the target. That takes about a millisecond.
MAX_REGRESSION_ROWS = 1500
MAX_REGRESSION_INPUTS = 48
# Several targets may have a curved or multimodal density if a regression explains less than this of
# any one of them.
MAX_CURVED_EXPLAINED_VARIANCE = 0.4
# A rounded target is fitted again as discrete if its median predicted standard deviation, on this
# many rows, is below this many steps. Above that, 90% intervals cover under 93%.
ROUNDING_PROBE_ROWS = 100
MAX_COARSE_SCALE = 0.9

# The linear trend

# A trend is removed if its residuals are below this fraction of the target's standard deviation.
# Above it, a network's own error and the compression of extreme inputs add little to the noise.
MAX_TREND_RESIDUAL = 0.01
# As a fraction of the target's magnitude: smaller residuals are errors of double precision.
MIN_TREND_RESIDUAL = 1e-13
# With fewer rows, least squares can fit closely by chance, and its own error is not negligible.
MIN_TREND_ROWS_PER_FEATURE = 20
# Directions in which the features vary less than this are rounding errors of collinear features.
TREND_CONDITION = 1e-9
# Features are clipped to this magnitude, so that the trend is finite.
MAX_TREND_FEATURE = 1e100

# Background kernels

# Each background kernel's width relative to the first. Geometric widths approximate a heavy tail.
BACKGROUND_WIDTHS = np.array([1.0, 6.0, 36.0, 216.0])
# A target outside the support counts towards the narrowest background kernel that contains it
# within this many standard deviations.
BACKGROUND_RADIUS = 2.5
# The distance, in half spans from the midpoint, beyond which a target is outside the support. The
# excess over 1 allows for rounding at the end knots.
SUPPORT_RADIUS = 1 + 1e-9
# The first background kernel gets this pseudo-count of rows, for values that were not observed.
BACKGROUND_PSEUDO_COUNT = 0.5
# Each wider kernel's pseudo-count adds this fraction of the variance that the first one adds. That
# is negligible, yet a new outlier then costs tens of nats instead of thousands.
WIDE_BACKGROUND_VARIANCE_FRACTION = 0.01
# The floor on a background weight, which keeps its logarithm finite.
MIN_BACKGROUND_WEIGHT = 1e-300
# The floor on a background kernel's log density in training. An outlier then adds a bounded loss,
# which is the same for every model.
MIN_BACKGROUND_LOG_DENSITY = -50
# After training, the first kernel keeps at least this weight, and the others less by the square of
# their widths. A new outlier then costs about 30 nats, and the variance gains under 1e-12 of the
# target's.
MIN_PREDICTIVE_BACKGROUND = 1e-13
# A kernel keeps weight if it explains this many rows. Fewer occur by chance in a normal tail.
MIN_BACKGROUND_COUNT = 1.9
# Enough for the weight of a kernel that explains no row to fall far below that count.
BACKGROUND_EM_STEPS = 20
# A row that the background explains this much better, in nats, belongs to it at any weight.
MAX_BACKGROUND_LOG_RATIO = 600.0
# The relative width of the kernel that serves values just past the ends of a fixed grid. Those ends
# are 2 of its standard deviations from its mean.
EDGE_KERNEL_WIDTH = 0.5

# Perturbed rows, for relevance and missing values

# Perturbed rows and their kernels are held in blocks of this many values, which fit in the cache.
MAX_BLOCK_VALUES = 2**18
# An angle's mean resultant length is clipped to this range. At the lower end its variance is about
# that of a uniform angle, and at the upper end its logarithm is still accurate.
RESULTANT_LENGTH_RANGE = 0.15, 1 - 1e-15

# Relevance

# The training rows that are perturbed, and that supply the replacement values.
RELEVANCE_ROWS = 512
# The model is evaluated on this many rows for each training step and each row, which adds a few
# percent to a fit. The count is clipped to the range.
EVALUATIONS_PER_STEP = 0.5
EVALUATION_RANGE = 512, 32_768
# A row is compared with this many values of a column. Two-valued columns then rarely have a group
# in which a value is unique, which would overstate their information.
GROUP_SIZE = 8
MIN_GROUP_COUNT = 8
# The gain is estimated from this many groups of rows. Its bounds are close up to about 3 nats.
TOTAL_GROUP_SIZE = 32
TOTAL_GROUP_COUNT = 8
# A gain counts if it exceeds this many standard errors of the gain that noise would give.
GAIN_SIGNIFICANCE = 2.0
# The limit, in nats, on the information in exp(-information), which must not underflow.
MAX_INFORMATION_EXPONENT = 700
# All columns are screened, with this fraction of the evaluations and at least this many rows each.
SCREENING_FRACTION = 0.5
MIN_SCREENING_ROWS = 8
# A larger change of log density, in nats, only says that the two densities do not overlap.
MAX_LOG_DENSITY_CHANGE = 30.0
# At most this many columns pass the screening, and are replaced by their values in similar rows.
MAX_MATCHED_COLUMNS = 24
# A column with less than this fraction of the largest screening estimate does not pass.
MIN_MATCHED_FRACTION = 1e-3
# Dropping one of two identical columns loses nothing. This much of the screening estimate ranks
# such a column above one that the model ignores.
MARGINAL_RELEVANCE_WEIGHT = 0.02
# Residuals are clipped to this many standard deviations, so that no outlier sets a correlation.
MAX_STANDARDIZED_RESIDUAL = 4.0
# Similar rows are found by regressing a column on at most this many others.
MAX_PREDICTORS = 8
# An independent column gains a predictor with a probability of about exp(-this).
PREDICTOR_SIGNIFICANCE = 1.0
# A predictor's groups are its distinct values if they have this many rows each, on average, and
# otherwise quantile bins of the second size.
MIN_ROWS_PER_VALUE = 3
ROWS_PER_BIN = 16
# A smaller variance of unit-norm normal scores is rounding error.
MIN_RESIDUAL_VARIANCE = 1e-12

# Missing variances

# A model has learned the density of a column's NaN from this many rows.
MAX_RARE_MISSING_COUNT = 256
# With this many real NaN in a column, they and the simulated ones have equal weight. Fewer rows
# are overfitted, and understate the error.
SIMULATED_MISSING_COUNT = 32.0
# With this many, half of the mean offset that the model gives a NaN is trusted.
MISSING_OFFSET_COUNT = 8.0
# Both weights are logistic in the log of the count with this slope, so a few NaN change little.
MISSING_COUNT_EXPONENT = 3
# The rows that are evaluated in each of two passes. A column's count is clipped to the two limits,
# of which the upper gives its variance a relative error of a tenth.
DELETION_EVALUATIONS = 256, 768
MIN_DELETION_ROWS = 8
MAX_DELETION_ROWS = 192
# A smaller relative variance changes the coverage of a 90% interval by under half a point.
MIN_MISSING_VARIANCE = 0.02
# A kernel of any width has reached its maximum variance at this relative variance.
MAX_MISSING_VARIANCE = 1e24
# If less of a mixture's variance is within its kernels, it may have several modes.
MIN_UNIMODAL_FRACTION = 0.5
# The likelihood chooses among these multiples of the moment estimate. The first must be 0, and the
# largest serve fixed kernels whose modes are far narrower than the whole density.
MISSING_VARIANCE_FACTORS = np.array([0, 1 / 16, 1 / 4, 1, 2, 4, 16, 128, 1024])
# At most this many real NaN rows are scored, and widening must gain this many nats on them.
MAX_OBSERVED_MISSING_ROWS = 48
MIN_WIDENING_GAIN = 1.0

# Dependent rows

# A shorter series cannot show an autocorrelation. Only the last rows are tested for one.
MIN_SERIES_ROWS = 60
SERIES_TEST_ROWS = 2000
# A smaller correlation between adjacent rows changes no interval visibly.
MIN_CORRELATION = 0.05
# The pilots use at most this many rows, cut into blocks that alternate between the two folds.
MAX_PILOT_ROWS = 12_000
N_PILOT_BLOCKS = 16
# They use at least this many groups, with a fraction of each group's rows if necessary.
MIN_PILOT_GROUPS = 40
# Tempering leaves the pilots at least this effective sample size.
MIN_PILOT_SAMPLE_SIZE = 16
# A smaller design effect is not worth a second fit.
MIN_DESIGN_EFFECT = 1.3
# The powers of the design effect that are compared. The effect is that of a linear coefficient, and
# a network's finer structure is less affected.
TEMPERING_EXPONENTS = 0.0, 0.5, 1.0
# In nats. It keeps a few rows from deciding the comparison.
MAX_PILOT_ROW_GAIN = 10.0

# Extrapolation

# The limits of the domain are clipped to this magnitude, so that their differences are finite.
MAX_EDGE_VALUE = 1e307
# The medians and the directions of the domain need few rows. This many values bound their cost.
MAX_DOMAIN_VALUES = 20_000
MIN_DOMAIN_ROWS = 500
# The distances of the probes from an edge, as fractions of the median's. The slope is the secant
# to the third, since a network flattens over its last few rows. The others give its error.
PROBE_DEPTHS = np.array([0, 1 / 12, 1 / 4, 1 / 2, 1])
# Each edge is probed at rows from this outermost fraction. The columns share the budget of rows,
# which keeps the cost near 1% of a fit.
PROBE_ROW_FRACTION = 0.25
PROBE_ROW_BUDGET = 80
PROBE_ROW_RANGE = 3, 16
# The errors of a slope that no probe shows: a fraction of the slope itself, a fraction of the
# noise, and the standard error of a regression, in units of noise / sqrt(n).
RELATIVE_SLOPE_ERROR = 0.15
MIN_SLOPE_ERROR = 0.1
SAMPLING_SLOPE_ERROR = 1.5
# The limits of a slope's error and of the curvature, over the largest change between the probes.
# They admit exponential growth by a factor of about 10 from the median to the edge.
MAX_SLOPE_ERROR_PER_EFFECT = 4.0
MAX_CURVATURE_PER_EFFECT = 2.0
# A slope that equals its error is multiplied by 1 / (1 + this), since it may be noise.
SLOPE_SHRINKAGE = 0.5
# Networks give an irrelevant feature effects of up to this fraction of the noise. Its distance is
# limited to the first value. The limit grows with a larger effect, up to one at which the squared
# distance is still far from overflow.
MAX_IRRELEVANT_EFFECT = 0.25
MAX_DISTANCE_RANGE = 2.0, 1e6
# The limit grows as this power of the effect, so it hardly restricts a relevant feature.
MAX_DISTANCE_EXPONENT = 4
# A principal axis bounds the domain if its variance is below this, as for a correlation above 0.8.
MAX_DIRECTION_VARIANCE = 0.2
# With fewer rows, in all or for each column, the principal axes are mostly noise.
MIN_DIRECTION_ROWS = 20
MIN_DIRECTION_ROWS_PER_COLUMN = 2
# Smaller loadings, relative to the largest, become 0, so that a NaN in their column is ignored.
MIN_LOADING = 0.03
# A direction's limits are this many of its standard deviations beyond the training rows, and at
# least the second value, which covers the rounding error of exactly collinear columns.
DIRECTION_MARGIN = 0.5
MIN_DIRECTION_MARGIN = 1e-4
# Probes that are closer together would measure the rounding error of single precision.
MIN_DIRECTION_UNIT = 0.02
# The error of a slope across a direction that remains with any number of rows, relative to the
# slopes of its columns. Correlated columns hide their curvature and interactions.
DIRECTION_SLOPE_ERROR = 1.0
# The spread of a target, which bounds those slopes, is measured on this many rows.
SPREAD_SAMPLE_ROWS = 128
# The probes can raise that error by this factor, apart from any change that they measure.
MAX_DIRECTION_ERROR_RATIO = 2.0
# Bounds of amounts, proportions and percentages, which a trend does not pass.
NATURAL_BOUNDS = 0.0, 1.0, 100.0
# Any other inferred bound is dropped if the features explain this fraction of the variance.
MIN_EXPLAINED_VARIANCE = 0.9

# The correction of the targets' transforms after the fit

# With fewer rows between two point masses, a histogram shows nothing that the kernels miss.
MIN_CORRECTION_ROWS = 1000
# The search for a misfit compares the targets with this many draws from each row. With two, they
# add half of the targets' own sampling variance.
N_SCREENING_DRAWS = 2
# Chance rarely exceeds this log evidence, in nats, of a misfit.
MIN_CORRECTION_LOG_EVIDENCE = 6.0
# A smaller expected gain, in nats per row, is not worth the slower predictions of a finer spline.
MIN_CORRECTION_GAIN = 1e-3
# The spline has about two knots for each half wave of the highest frequency.
N_CORRECTION_NODES = 512
# This weight of rows at each end keeps its transform, so that outliers and tails are unchanged.
CORRECTION_TAIL_ROWS = 5
# Nodes are at least this far apart in average probability, so that the spline keeps its digits.
MIN_CORRECTION_NODE_MASS = 1e-7
# The kernels of a block of rows take at most this much memory.
CORRECTION_BLOCK_BYTES = 2**23
