"""The tuned constants of screening and of level effects. Responses have variance 1."""

import numpy as np

# Selection of terms. Gains are in nats of log evidence.

# A response with less variance is constant up to rounding.
MIN_RESPONSE_VARIANCE = 1e-20
# The floor on a regression's noise variance. The kernel grid resolves no less.
MIN_NOISE_VARIANCE = 1e-5
# Polynomials of the residuals' ranks up to this degree measure scale, skewness and bimodality.
MAX_SHAPE_DEGREE = 4
# This degree measures the scale alone, which is enough for a quick look.
SCALE_DEGREE = 2
# An input has up to this many cosines, which resolve 20 cycles. It has fewer if the rows could not
# determine them, or if all inputs together would exceed MAX_SCREENING_VALUES.
MAX_SCREENING_ORDER = 40
ROWS_PER_SCREENING_FUNCTION = 8
MAX_SCREENING_VALUES = 3_000_000
# Interactions multiply this many cosines of each input. The time to test all pairs is quadratic in
# the total number of these factors, so many inputs get fewer.
MAX_PAIR_ORDER = 4
MAX_PAIR_FACTORS = 200
# The gain that a term needs beyond the cost of selecting it. Noise rarely reaches it.
MIN_TERM_GAIN = 3
# A term of inputs that are already in use must also explain this fraction of the noise variance.
# Many rows make weaker ones significant, but they change no metric.
MIN_REFINEMENT_VARIANCE = 0.02
# A round tests this many terms, if they have this fraction of the best gain. Weaker ones may only
# be correlated with the best, so they wait for the next round.
TERMS_PER_ROUND = 8
MIN_RELATIVE_TERM_GAIN = 0.2
# These bound the time. Later terms explain too little to change the metric.
MAX_SCREENING_ROUNDS = 8
MAX_SELECTED_FUNCTIONS = 120
# A function with less than this variance outside the span of earlier ones counts as dependent.
GRAM_SCHMIDT_JITTER = 1e-8
# The prior scales of unselected inputs' coefficients, relative to those of selected ones, among
# which the evidence chooses: from a sparse linear model to ridge regression.
UNSELECTED_PRIOR_SCALES = 0, 0.03, 0.2, 1
# The ratios of prior variance to noise variance among which the evidence chooses. The evidence is
# nearly flat over a step.
PRIOR_VARIANCE_RATIOS = np.geomspace(1e-6, 1e5, 64)

# Categorical features

# Of a large dataset, the effects use this many rows for each level, up to a limit on memory.
ROWS_PER_LEVEL = 100
MAX_EFFECT_ROWS = 1_000_000
# A feature is an identifier, and is ignored, if more than this fraction of the rows are alone in
# their level. A few duplicated rows would otherwise attribute all the noise to the levels.
MAX_SINGLETON_FRACTION = 0.8
# A level with this fraction of the rows gets an indicator, so a feature has fewer than 10.
MIN_INDICATOR_FRACTION = 0.1
# Only levels with less than this fraction of the rows are trained on a posterior draw.
MAX_DRAWN_FRACTION = 0.05
# The terms of the other inputs are selected without the effects, and then again with them.
N_EFFECT_SELECTIONS = 2
# Backfitting ends when no effect moves by more than this fraction of the residuals' spread.
BACKFITTING_TOLERANCE = 0.01
MAX_BACKFITTING_SWEEPS = 15
# The tolerance on the log of the ratio of prior variance to noise variance.
LOG_RATIO_TOLERANCE = 0.02

# Tests of each input on its own

# Added to 2 log m, the expected maximum of m chi-square statistics on noise.
THRESHOLD_MARGIN = 2
# The irrelevance score falls from 1 to 0 around that threshold; this power makes it nearly binary.
IRRELEVANCE_SHARPNESS = 8
# Keeps the correlation of a constant column at 0.
NORM_EPSILON = 1e-6
# A standardized input is cut into this many bins within +-BIN_BOUND, which resolve three cycles.
N_BINS = 12
BIN_BOUND = 2.0
# Interactions are tested only if the pairs of inputs, times the responses, are at most this many.
MAX_TESTED_PAIRS = 250_000

# Many more features than rows

# A network reads this many features for each row. With more, a regression on independent features
# could explain at most a third of their signal.
KEPT_FEATURES_PER_ROW = 3
# This many features take little time, however few the rows are.
MAX_UNSCREENED_FEATURES = 500
# The temporary arrays of a block of features take a few MB.
WIDE_BLOCK_VALUES = 2**18
# These bounds, about 3 standard deviations of a Gaussian, keep one row from deciding a test.
MAX_MEDIAN_DEVIATIONS = 4.5
MAX_ABS_RESPONSE = 3.0
