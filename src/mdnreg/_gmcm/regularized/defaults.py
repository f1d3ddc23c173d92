"""Tuned constants of the regularized fit, each with its reason."""

# Rows

# Each fold is evaluated under parameters from the other 80% of the rows. More folds cost more.
N_FOLDS = 5
# The search uses at most this many rows, which bounds its time.
MAX_SEARCH_ROWS = 10_000
# Dependent rows would leak between folds, so the search then uses about one row for each unit of
# weight, and at least this many.
MIN_THINNED_ROWS = 50
MAX_ROWS_PER_WEIGHT = 1.5
# The final steps use all the rows, up to this product of rows and components.
MAX_FINAL_COST = 6_000_000
# A component whose points alone are this many nats below a row's own is skipped for that row.
MAX_LOG_TERM_DEFICIT = 5.0

# Level columns

# A number needs this many rows to be a level, as one row says nothing about the next.
MIN_LEVEL_ROWS = 4
# Edges that are closer differ only by rounding error.
MIN_LEVEL_PROBABILITY = 1e-9
# This many bins capture nearly all of a smooth dependence.
N_COARSE_BINS = 8
# In nats a row. Smooth dependence leaves exact values a gain of under 0.05 over those bins.
MIN_LEVEL_GAIN = 0.1
# An empty cell is no chance if independent columns would put this many rows in it.
MIN_EXCLUDED_COUNT = 8.0
# Bounds the time of the comparison of pairs.
MAX_COMPARED_COLUMNS = 50
# The candidate strengths of a Dirichlet prior, in rows.
LEVEL_CONCENTRATIONS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 10_000)

# Covariance structures

# Keeps the weight of a cluster positive when a fold holds all its rows.
WEIGHT_PSEUDO_COUNT = 0.1
# These keep covariances positive definite, even for identical columns.
CORRELATION_RIDGE = 1e-6
MIN_VARIANCE = 1e-8
MIN_UNIQUENESS = 1e-4
# Strengths change by this factor, within these limits. The score is flat over smaller steps.
STRENGTH_STEP = 4.0
MIN_STRENGTH = 1e-3
MAX_STRENGTH = 1e6
# Without any pull towards the pooled variances, a cluster of one row would have none.
MIN_VARIANCE_STRENGTH = 0.25
# A change must gain this many nats, so that the climb stops on a plateau.
MIN_STRUCTURE_GAIN = 0.5
# The structure is selected on about this many of the clusters.
MAX_STRUCTURE_CLUSTERS = 24
# The candidate ranks. From a third of the columns, a factor model saves few parameters.
RANKS = (0, 1, 2, 3, 4, 6, 8, 11, 16, 22, 32)
COLUMNS_PER_FACTOR = 3
# The steps of factor analysis, and the vectors beyond the rank that speed up its convergence.
N_FACTOR_STEPS = 4
EXTRA_SUBSPACE_VECTORS = 3
# More clusters are too small for factors of their own, and share one factor model.
MAX_FACTORED_CLUSTERS = 16

# Search

# These bound the time and the memory of a fit and of its predictions.
MAX_CLUSTERS = 200
MAX_COVARIANCE_ENTRIES = 2_000_000
MAX_ROUNDS = 24
# A smaller cluster is not split, since each half would describe a few particular rows.
MIN_SPLIT_ROWS = 16
# A split's direction need only be roughly right, since EM follows.
N_POWER_ITERATIONS = 12
# The steps of EM between selections of the first structure, and the most such rounds.
N_START_STEPS = 3
MAX_START_ROUNDS = 8
# The steps after all clusters are split, and after the poor splits are undone.
N_SPLIT_STEPS = 4
N_MERGE_STEPS = 2
# Steps end early if they move no more than this fraction of the rows, and draw nothing else.
MAX_STATIONARY_CHANGE = 0.002
# The final parameters are the mean of this many draws, which leaves a tenth of the draws' noise.
N_FINAL_STEPS = 10
# The nats that a cluster must gain, and those for each of its means. Chance splits gain less.
CLUSTER_PENALTY = 2.0
PENALTY_PER_PARAMETER = 0.4
# A split waits for a later round if it gains less than this fraction of the best one's gain.
MIN_RELATIVE_SPLIT_GAIN = 0.05
# A rule is used again if it multiplied the number of clusters by this much.
MIN_GROWTH_FACTOR = 1.3
# A round that gains fewer nats a row has failed.
MIN_ROUND_GAIN = 0.004
# The latent scale of heavy tails moves at each step, which makes their score this noisy.
MIN_ROUND_GAIN_OVER_HEAVY_TAILS = 0.04
# Above this many clusters or columns a round is slow, and the search ends at the first failure.
MAX_RETRIED_CLUSTERS = 32
MAX_RETRIED_COLUMNS = 100
# A bound on the density ratio of a merge at one row, so that one outlier cannot decide it.
MIN_MERGE_DENSITY_RATIO = 1e-4

# Latent scale and heavy tails

# Both are tried for up to this many clusters. More clusters can fit either on a fixed scale.
MAX_RESCALED_CLUSTERS = 8
# The rounds and steps that adapt the latent scale to the mixture's margins, and their tolerance.
MAX_RESCALING_ROUNDS = 4
N_RESCALING_STEPS = 4
RESCALING_TOLERANCE = 1e-4
# A t distribution becomes this many Gaussians, whose scales leave out these probabilities at the
# narrow and the wide end. For 4 degrees of freedom, adjacent variances differ by a factor of 2.
N_SCALES = 10
SCALE_TAIL_PROBABILITIES = (0.01, 1e-4)
DEGREES_OF_FREEDOM = (2, 2.5, 3, 3.5, 4, 5, 6, 8, 10, 14, 20, 30, 50)
# The fixed-point steps for the scale of each candidate, and the steps of EM with a t.
N_T_SCALE_STEPS = 4
N_HEAVY_TAIL_STEPS = 8
# The nats that heavy tails must gain. Gaussian data gain this once in 500 fits.
MIN_HEAVY_TAIL_GAIN = 4.0
# Intervals say little about the tails, so a table with more than this fraction of them has none.
MAX_HEAVY_TAIL_INTERVAL_FRACTION = 0.25
# With more columns, factorizing the covariance of each scale would take most of the fit.
MAX_HEAVY_TAIL_COLUMNS = 100
