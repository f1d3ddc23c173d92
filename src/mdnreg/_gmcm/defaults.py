"""The tuned constants of the joint model. Those of the copula fit are in `fitting.defaults`."""

# Large data

# A larger dataset is read in chunks on every pass, since its normal scores would double the memory.
MAX_IN_MEMORY_VALUES = 16_000_000
# Margins and the component search use a sample of such data. It has MAX_SAMPLE_VALUES values,
# which bounds its memory, unless that gives a row count outside these limits.
MAX_SAMPLE_VALUES = 4_000_000
MIN_SAMPLE_ROWS = 20_000
MAX_SAMPLE_ROWS = 250_000
# Blocks are sized as if there were at most this many columns wherever the overhead of the calls
# on each block matters more than the cache. The factor lengthens those blocks further.
MAX_BLOCK_SIZING_COLUMNS = 8
CHUNKED_BLOCK_FACTOR = 4

# Selection between nonparametric margins and a Gaussian mixture

# A kernel estimate of a smooth density spans about this factor times rows**(1/5) bandwidths,
# which is taken as its effective number of parameters.
KDE_PARAMETER_FACTOR = 2
# The mixture is not fitted to all rows if it is worse on a sample by this many nats per row, which
# is more than sampling noise explains.
MAX_SAMPLE_LOG_LIKELIHOOD_DEFICIT = 0.01
# AIC underestimates the bias unless every component has more than this factor times
# (n_features + 1) rows.
MIN_COMPONENT_ROWS_FACTOR = 3
# The limits on one row's log-likelihood difference in favor of the mixture, in nats. An outlier
# can have a component to itself, and must not decide the selection. The minimum keeps sums finite.
MAX_ROW_LOG_LIKELIHOOD_DIFFERENCE = 5
MIN_ROW_LOG_LIKELIHOOD_DIFFERENCE = -1e6
# In robust scales of each column. Outliers are clipped here, so that covariances stay well
# conditioned, and the variance floor keeps a component from collapsing onto tied values.
MAX_ABS_STANDARDIZED_VALUE = 1e4
MIN_STANDARDIZED_VARIANCE = 1e-6
# A margin of the mixture is truncated at an inferred bound if it has more probability than this
# beyond it. Otherwise a million draws rarely contain an impossible value.
MAX_PROBABILITY_BEYOND_BOUND = 1e-7
# In scales of the narrowest kernel: the smallest cell in the table of a truncated margin.
MIN_RELATIVE_NODE_SPACING = 0.01

# Generated rows

# Lattices and constraints are detected in this many rows, which determine them beyond doubt.
MAX_DOMAIN_ROWS = 20_000
# The centres in a summary come from this many samples, so that a large component's are within 2% of
# its spread. A wide table has fewer, and only the largest components are listed.
MAX_CENTRE_ROWS = 20_000
MAX_CENTRE_VALUES = 1_000_000
MAX_LISTED_CENTRES = 20

# Prediction

# This many scales away from every kernel, the nearest kernel's standardized value is a more
# accurate normal score than the mixture's, whose log derivative is a difference of large squares.
ASYMPTOTIC_NORMAL_SCORE = 1e4

# Extrapolation of conditional distributions

# The narrow directions of the domain are found in this many draws from the model.
EXTRAPOLATION_SAMPLE_ROWS = 4000
# A row beyond an edge is evaluated up to this fraction of the way from that edge to the median,
# which excludes 2% of a uniform column. It moves inwards at this multiple of its distance.
EDGE_INSET = 0.04
EDGE_INSET_RATE = 10.0
# A distribution's width is that between the quantiles of this normal score: a 90% interval.
EXTRAPOLATION_NORMAL_SCORE = 1.645
# Squares of a target with a larger range, or one below its reciprocal, could leave float64.
MAX_EXTRAPOLATED_SPAN = 1e100
# The floor on a conditional deviation, which is 0 within a point mass, relative to the range.
MIN_DEVIATION_PER_SPAN = 1e-9
# The limit on the factor by which a row's values are stretched, and on its reciprocal.
MAX_STRETCH = 1e12
# A stretched row may have this much probability beyond a natural bound.
MAX_OUT_OF_BOUNDS_PROBABILITY = 1e-9
# Latent quantiles are infinite on a bound. This limit is far beyond every component.
MAX_EXTRAPOLATED_LATENT = 30.0
# Both quantiles can reach that limit, so the latent kernels shrink by no more than this factor.
MIN_STRETCH = 0.01
