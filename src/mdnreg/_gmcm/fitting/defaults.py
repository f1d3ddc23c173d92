"""Tuned constants of the copula's and the Gaussian mixture's fits, each with its reason."""

# Input scores

# Each step factorizes every covariance, so its time grows as the cube of the number of columns.
MAX_COLUMNS = 500
# Training scores are clipped to this magnitude, beyond which one row would dominate the rest.
MAX_ABS_TRAINING_SCORE = 8.5
# A repeated score is jittered if it holds this fraction of the rows. Smaller ties add little
# likelihood, and exempting them leaves finely rounded data unchanged.
MIN_TIE_FRACTION = 1e-3
# Duplicate columns are not detected in fewer rows, where ranks can agree by chance.
MIN_DUPLICATE_ROWS = 30
# Scores this close count as equal. Duplicate columns get a correlation this far from 1, which
# keeps their covariance positive definite.
DUPLICATE_TOLERANCE = 1e-6

# Stochastic EM for point masses and discrete values

# It is skipped if no interval has this probability. Draws that ignore the other columns then add a
# variance of under 1% to the normal scores.
MIN_INTERVAL_PROBABILITY = 0.05
# The first stage fits one Gaussian to at most this many rows. It ends when no correlation changes
# by the tolerance. Binary columns converge slowest, by a factor of about 0.85 a round.
MAX_GAUSSIAN_STAGE_ROWS = 10_000
MAX_GAUSSIAN_ROUNDS = 40
GAUSSIAN_ROUND_TOLERANCE = 2e-3
# The rounds after the search, and the optimizer steps in each. More rounds gain little on held-out
# rows, since the parameters that the intervals do not determine start to drift.
N_MIXTURE_ROUNDS = 6
STEPS_PER_ROUND = 10

# Likelihood

# The interpolation error of the margins, in nats and in scales of the narrowest component. It is a
# tenth of the default `tol`.
LIKELIHOOD_TOLERANCE = 1e-6
# Above both sizes, sorted columns no longer fit in the cache, and quantile tables are faster.
MAX_SORTED_ROWS = 50_000
MAX_SORTED_VALUES = 2**19
# Below this product of rows and components, a column takes less time than waking a thread.
MIN_THREADED_COLUMN_COST = 50_000
# Sorting a column costs about as much as one pass with this many components.
SORT_COST_IN_COMPONENTS = 5
# Blocks are sized for at most this many columns. Each block differentiates every cell of the
# quantile tables, so shorter blocks would spend their time on that.
MAX_BLOCK_SIZING_COLUMNS = 8

# Prior. `core.add_prior_gradient` gives the formula. Together these are worth about one row for
# each component.

WEIGHT_PRIOR_STRENGTH = 1.0
CORRELATION_PRIOR_STRENGTH = 0.05
SCALE_PRIOR_STRENGTH = 0.01
# Above this many rows the prior grows in proportion. That keeps the correlation of identical
# columns about 1e-6 from 1, where the arithmetic is accurate.
MAX_ROWS_WITH_FIXED_PRIOR = 1e5

# Optimization

# Convergence is tested over this many steps, since a single step can stall.
CONVERGENCE_INTERVAL = 5
# Above this many coordinates, L-BFGS replaces BFGS, whose step has a quadratic cost.
MAX_DENSE_COORDINATES = 1000
# The steps that L-BFGS stores. They cost little beside one evaluation of the likelihood.
LBFGS_HISTORY_SIZE = 40
# If the search chose the size, `tol` applies to every this many parameters. Large mixtures
# converge slowly, with little gain in validation log-likelihood.
PARAMETERS_PER_TOLERANCE = 50

# Initialization

# The value of n_init="auto". Split and merge moves then correct most poor local maxima.
DEFAULT_N_INIT = 4
# Squared distances are capped at this value for each column, so outliers cannot take every center.
MAX_SQUARED_DISTANCE_PER_COLUMN = 10.0
# Keeps the initial variance positive when every point coincides with a center.
MIN_INITIAL_VARIANCE = 1e-3
# A start gets a short run of EM and then a shorter trial fit, to a loose tolerance in nats a row.
# They only need to rank the candidates.
INITIAL_EM_STEPS = 25
TRIAL_STEPS = 10
TRIAL_TOLERANCE = 1e-3
# Starts and splits use this many rows for each parameter, within these bounds, so that their cost
# does not grow with the data.
TRIAL_ROWS_PER_PARAMETER = 25
MIN_TRIAL_ROWS = 1000
MAX_TRIAL_ROWS = 10_000
# Two EM runs have reached the same maximum, and only one is continued, if their means and their
# log-likelihoods a row are this close.
SAME_MEAN_TOLERANCE = 0.15
SAME_LOG_LIKELIHOOD_TOLERANCE = 3e-3

# Split and merge moves

# Moves stop after this many, or after one that gains under this many nats a row.
MAX_MOVES = 4
MIN_MOVE_GAIN = 0.01
# A move changes one more component for every this many, so large mixtures need no more moves.
COMPONENTS_PER_EXTRA_MOVE = 8
# EM steps that separate the halves of split components, and that then adapt the whole mixture.
SPLIT_EM_STEPS = 15
POST_SPLIT_EM_STEPS = 5
# Halves start this many standard deviations from the mean. Below 1, their covariance is positive.
SPLIT_OFFSET = 0.7
# Points with a smaller responsibility are skipped when choosing a split direction, to save time.
MIN_SPLIT_RESPONSIBILITY = 0.02
# Noise that gives a perfectly symmetric component a direction of skewness.
SPLIT_DIRECTION_NOISE = 1e-6
# Bounds on the density ratio of a merge at one point, so that one outlier cannot decide it.
MIN_MERGE_DENSITY_RATIO = 1e-4
MAX_MERGE_LOG_DENSITY_RATIO = 20.0

# Number of components

# The number is chosen on at most this many rows, which bounds the time of the search.
MAX_SEARCH_ROWS = 50_000
# With more rows, a sample is fitted first. With fewer, the sample would save under half the time.
MAX_ROWS_WITHOUT_SAMPLING = 2 * MAX_SEARCH_ROWS
# Bounds the time and memory of a fit, which grow with the number of components.
MAX_COMPONENTS = 64
# A round adds one component for every this many, so the number of rounds grows logarithmically.
COMPONENTS_PER_SPLIT = 3
# The steps of each round. Only the selected mixture is optimized to convergence.
GROWTH_STEPS = 25
# The first round's tolerance, in nats a row. Later rounds stop at a gain of this many nats for
# each new parameter, which is small beside the penalty for that parameter.
FIRST_ROUND_TOLERANCE = 1e-4
GROWTH_TOLERANCE_PER_PARAMETER = 0.1
# The search ends after this many consecutive rounds without improvement. One can be a poor split.
MAX_FAILED_ROUNDS = 2
# The optimistic bias of the training log-likelihood, in nats a parameter. Akaike's value of 1
# holds for regular models, and a mixture is not regular.
OPTIMISM_PER_PARAMETER = 1.3
# The largest factor on that penalty for a component with few rows. EM already widens such
# components. For the copula, a larger factor would exclude small components on outliers, which do
# improve the validation log-likelihood.
MAX_MIXTURE_PENALTY_FACTOR = 1.0
MAX_COPULA_PENALTY_FACTOR = 1.5
# A mixture is abandoned if it would be this many nats a row below the baseline, even after
# repeating the gain of its last two rounds.
MAX_BASELINE_DEFICIT = 0.05

# Regularization and heavy tails

# From this many columns, and below this many rows for each parameter of one component, the
# regularized fit is the more accurate. Otherwise the copula's exact likelihood is.
MIN_REGULARIZED_COLUMNS = 8
MIN_ROWS_PER_FULL_PARAMETER = 25
# A t distribution is tried if there are at most this many components, and the variance between
# their means is below this multiple of that within them. Distinct clusters give more.
MAX_CONCENTRIC_COMPONENTS = 6
MAX_CONCENTRIC_SEPARATION = 0.5

# With a circular column, each component has a copy of this weight and relative variance. It costs
# other rows 0.003 nats, and limits the loss near a cut to a few.
WIDE_COMPONENT_WEIGHT = 0.003
WIDE_COMPONENT_VARIANCE_FACTOR = 16.0

# Clusters that a margin separates

# A margin is examined in this many cells of equal probability.
N_MARGIN_CELLS = 400
# The density must rise by this factor on both sides of a minimum, as it does between two equal
# Gaussians that are 4.5 standard deviations apart.
MIN_ANTIMODE_DEPTH = 6.0
# A smaller group is a few outliers.
MIN_CLUSTER_PROBABILITY = 0.02
MIN_CLUSTER_ROWS = 15
# Each combination of the columns' groups needs a component, so their numbers are limited.
MAX_INITIAL_CLUSTERS = 8
MAX_CLUSTER_COLUMNS = 6
# In standard deviations. The initial clusters then share under 0.1% of their rows.
CLUSTER_SEPARATION = 7.0

# Irreproducible discovery rate

# The null weight, mean, standard deviation and correlation of each start: for few, some and mostly
# reproducible rows.
IDR_STARTS = ((0.95, 2.5, 1.0, 0.7), (0.7, 2.0, 1.0, 0.7), (0.3, 1.5, 1.0, 0.7))
# The model has only four parameters, and they are reported, so they are fitted to tight tolerances.
IDR_MAX_ITER = 300
IDR_TOLERANCE = 1e-9
IDR_LIKELIHOOD_TOLERANCE = 1e-8
# The fewest rows that can be fitted: one more than the number of parameters.
IDR_MIN_ROWS = 5
# A tie is compared with this many unique values on each side. With fewer, the random sizes of ties
# among finely rounded scores would often pass for point masses.
TIE_NEIGHBORHOOD_RADIUS = 3
# Among finely rounded scores, ties up to this size occur by chance beside ties of at most 2.
MAX_CHANCE_TIE_SIZE = 8
