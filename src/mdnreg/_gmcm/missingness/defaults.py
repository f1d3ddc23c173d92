"""The tuned constants of the correction of margins for missing values."""

# The correction is estimated from at most this many rows, which leaves an error of under 1%.
MAX_ROWS = 20_000
# A column is corrected only if at least this many rows lack it, and this many have it.
MIN_MISSING_ROWS = 5
MIN_OBSERVED_ROWS = 20
# The probability that a column whose values are missing completely at random is corrected.
SIGNIFICANCE_LEVEL = 1e-3
# A working model has one column for this many rows, within these limits. Its covariances are full.
ROWS_PER_MODEL_COLUMN = 20
MODEL_COLUMN_RANGE = 4, 24
# The scales converge within this many rounds under one Gaussian. A mixture then absorbs most of
# what is left, so it needs fewer.
N_GAUSSIAN_ROUNDS = 8
N_MIXTURE_ROUNDS = 3
# The EM steps of a round, and their tolerance in nats per row.
STEPS_PER_ROUND = 20
TOLERANCE = 1e-4
# This is added to the variances of the working model, which duplicate columns would make singular.
MIN_VARIANCE = 1e-5
# A value beyond this on the working scale is an outlier, and counts as missing.
MAX_ABS_WORKING_VALUE = 8.0
# A conditional distribution is averaged over at most this many rows.
MAX_AVERAGED_ROWS = 4000
# An inferred bound is an effect of the missingness if this much probability lies between it and the
# extreme observed value. At a true bound it is about 1 / 700 or less.
MAX_PROBABILITY_AT_BOUND = 0.01
