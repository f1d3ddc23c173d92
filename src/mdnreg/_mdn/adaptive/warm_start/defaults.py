"""The tuned constants of a warm refit, each with its reason."""

# The sketch estimates a fraction of new rows of 5% to within about 1.4%.
SKETCH_SIZE = 256
# One round suffices until this fraction of the rows are newer than the last training to
# convergence. Up to it, gamma, relevance and missing variances change less than their Monte Carlo
# errors.
MAX_STALE_FRACTION = 0.25
# The first learning rate factor of that round. At 0.3, precise targets do not recover in one round.
SHORT_RATE_FACTOR = 0.1
# The missing variance of a column is refitted if its number of NaN exceeds factor * old + margin.
MISSING_COUNT_FACTOR, MISSING_COUNT_MARGIN = 1.5, 3

# The sizes of the networks, and their encodings, suit this factor more or fewer rows.
MAX_SIZE_RATIO = 2.0
# Embeddings are constant outside the range that they were defined on. They are redefined if more
# than this fraction of the rows lie outside it.
MAX_OUTSIDE_FRACTION = 0.1
# The same, if the previous model also predicts the data worse than expected.
MAX_UNEXPLAINED_OUTSIDE_FRACTION = 0.005
# A value whose fraction of the rows rises by this much may have become a point mass.
MAX_TIE_INCREASE = 0.02

# Per target, on the standard scale. It bounds the effect of an outlier on the mean.
MIN_LOG_LIKELIHOOD = -10.0
# The loss of a new row exceeds that of a training row by this multiple of gamma / n. Akaike's
# criterion has 1, which is too little where gamma approaches n.
OPTIMISM_PER_GAMMA = 3.0
# A further drop of the mean log density is ignored up to these nats, plus these standard errors.
LOG_DENSITY_TOLERANCE = 0.01
LOG_DENSITY_SIGNIFICANCE = 3.0
# After a further drop of this many nats, the weights are no better a start than random ones.
MAX_LOG_DENSITY_DROP = 0.3
