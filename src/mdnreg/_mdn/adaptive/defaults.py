"""The tuned constants of `MDN`, each with its reason. `docs/mdn.md` describes the method.

Below, n is the effective sample size and d the number of network inputs. Unless a comment derives
a value, it is empirical. Training amplifies small changes, so evaluate any change over many seeds.
"""

from math import inf
from typing import NamedTuple

# --- Ensemble size


class SizeRule(NamedTuple):
    """The ensemble for n < `max_rows`. A list of hidden sizes has one entry for each network."""

    max_rows: float
    hidden_sizes: list[tuple[int, ...]]
    # For several targets, whose head has many more outputs.
    joint_hidden_sizes: list[tuple[int, ...]]
    batch_size: int


# With its bias, each layer fills a whole number of SIMD vectors. The embeddings carry the detail of
# single features, so narrow layers suffice for one target. Eight networks would take twice the time
# of four, and gain about 0.01 nats.
SIZE_RULES = [
    SizeRule(2000, [(15, 15)] * 4, [(15, 15)] * 4, batch_size=128),
    SizeRule(4000, [(15, 15)] * 4, [(31, 15)] * 4, batch_size=128),
    SizeRule(
        30_000,
        # Alternate networks get whitened inputs, so each depth has both kinds.
        [(15, 15, 15), (15, 15), (15, 15), (15, 15, 15)],
        [(31, 31, 31), (31, 15, 15)] * 2,
        batch_size=192,
    ),
    SizeRule(200_000, [(47, 47, 47)] * 4, [(47, 47, 47)] * 4, batch_size=192),
    SizeRule(inf, [(63, 63, 63)] * 4, [(63, 63, 63)] * 4, batch_size=384),
]
# BFGS stores a dense inverse Hessian, so full-batch training defaults to one small layer.
FULL_BATCH_HIDDEN_SIZES = (15,)
# With more targets, covariance="auto" is "diag": the regression coefficients grow quadratically.
MAX_FULL_COVARIANCE_TARGETS = 64

# --- Kernel counts

# The first network has n**KERNEL_COUNT_EXPONENT * (1 + 1 / d) kernels. More rows resolve more
# modes, and so do fewer inputs, because the rows are then denser.
KERNEL_COUNT_EXPONENT = 0.19
# Bounds the cost of the head, which is quadratic in the kernel count.
MAX_KERNELS = 10
# Each kernel needs several rows to determine its weight, mean and scale.
MIN_ROWS_PER_KERNEL = 8
# With a full covariance, it needs this many more for each pair of targets.
MIN_ROWS_PER_TARGET_PAIR = 2
# Later networks step down to this count. Many kernels find every mode; a few keep each one smooth.
MIN_KERNELS = 3
# Below this n, one network in SINGLE_KERNEL_INTERVAL has a single kernel, which cannot split a
# unimodal regression curve into pieces.
MAX_SINGLE_KERNEL_ROWS = 4000
SINGLE_KERNEL_INTERVAL = 4

# --- Feature screening

# The last network's prior precision on an irrelevant input is multiplied by
# 1 + SCREENING_STRENGTH * d / n. With few rows per input, a network can otherwise fit the noise
# before alpha has risen, and stay in that optimum.
SCREENING_STRENGTH = 100
# The strength grows as this power of the position in the ensemble, so most networks get little.
SCREENING_POSITION_EXPONENT = 3
# Standardized linear targets are clipped to this, so that outliers do not dominate a correlation.
SCREENING_TARGET_BOUND = 3
# The tests use at most this many rows. With more, the strength above is negligible.
MAX_SCREENING_ROWS = 5000

# --- Initial weights

# The first layer is multiplied by 1 + FIRST_LAYER_SHARPNESS / d: fewer inputs resolve finer detail.
FIRST_LAYER_SHARPNESS = 1.4
# The standard deviation of a first-layer pre-activation on standardized inputs, before that factor.
FIRST_LAYER_GAIN = 1.2
# Small output weights make the initial mixture nearly independent of the inputs.
OUTPUT_LAYER_GAIN = 0.1
# In the head's units. Broad kernels give every kernel a responsibility for some rows.
INITIAL_KERNEL_SCALE = 0.6
# The second half of the ensemble multiplies its initial means by this. Kernels that start apart
# find separate modes, but can also split one curve into pieces.
CONTRACTED_MEAN_SPREAD = 0.1

# --- Prior

# The initial alpha of a hidden layer, per input. It gives pre-activations a variance of 1/2.
HIDDEN_PRECISION_PER_INPUT = 2.0
# The initial inverse variance of the outputs, which are of order 1 on the standard scale.
OUTPUT_PRECISION = 0.3
# The same for the mean that all kernels share, which carries the regression and so varies more. It
# is divided by the kernel count K, since the orthonormal basis scales that output by sqrt(K).
SHARED_MEAN_PRECISION = 0.2
# The fixed, weak precision of the output biases. It keeps their Hessian nonsingular.
OUTPUT_BIAS_PRECISION = 0.1
# The hyperprior's pseudo-count for hidden weights, per unit of the first layer. Eq. 12 ignores that
# larger hidden weights also raise the curvature, so it keeps too many on noisy data.
PSEUDO_COUNT_PER_UNIT = 0.25
# The hyperprior's pseudo-sums of squares, times n. They cap alpha. To switch a feature off, its
# alpha must far exceed the curvature of the data, so the cap on features is much higher.
FEATURE_PSEUDO_SQUARE = 1e-5
PSEUDO_SQUARE = 0.1
# The lower bound on that n, so that alpha can still grow on very small data.
MIN_PSEUDO_SQUARE_ROWS = 100
# Lower bounds on alpha, relative to its initial value. Layers after the first must not amplify an
# input that the first has switched off. The other groups only need a positive alpha.
MIN_LATER_LAYER_ALPHA_RATIO = 0.3
MIN_ALPHA_RATIO = 1e-10
# Per round. One large increase would permanently prune a weight that is not yet in use.
MAX_ALPHA_GROWTH = 3

# --- Limits of single precision

# The range of a fixed alpha whose squared gradients stay finite.
ALPHA_RANGE = 1e-15, 1e15
# The largest ratio of target scales for which a shared kernel scale stays finite.
MAX_SPHERICAL_SCALE_RATIO = 1e6
# The narrowest kernel that is resolved, in the head's units.
MIN_KERNEL_SCALE = 1e-6
# A target beyond this has a zero gradient, and its square is still finite.
MAX_ABS_ENCODED_TARGET = 1e6
# In training, the log background of a row in a distant cluster. Kernels that have lost the cluster
# then still get a gradient from it, where an outlier would give none.
CLUSTER_LOG_BACKGROUND = -1e4

# --- Bounds on a kernel's scale, in spans of the target

# A few rows can lie close to a curve by chance, so the lower bound is CHANCE_FIT_SCALE / n**2. Many
# rows cannot, so it also decays by a factor of e for each CHANCE_FIT_ROWS.
CHANCE_FIT_SCALE = 2
CHANCE_FIT_ROWS = 50
# At prediction. A wider kernel would inflate the variance; the background kernels model the tails.
MAX_KERNEL_SCALE = 2

# --- Training samples

# The most encoded values held at once, so that memory does not grow with the data.
MAX_SAMPLED_VALUES = 3_000_000
# Even very wide data get enough rows for a round's batches and its Fisher matrix.
MIN_SAMPLED_ROWS = 4096
# Whitening adds WHITENING_RIDGE + WHITENING_SAMPLE_RIDGE * d / n to each eigenvalue, so that it
# does not amplify directions whose variance is small through rounding or by chance.
WHITENING_RIDGE = 1e-3
WHITENING_SAMPLE_RIDGE = 0.5
# A block of a full-batch gradient has this many rows times weights, to amortize the cost of a task.
FULL_BATCH_BLOCK_OPERATIONS = 2_000_000
MIN_FULL_BATCH_BLOCK_ROWS = 512

# --- Adam

# The peak step size, in the eigenbasis of the curvature.
LEARNING_RATE = 0.018
# The decay rates of the moments. The second is short, because the moments restart in every round.
ADAM_BETA1 = 0.9
ADAM_BETA2 = 0.98
# After that restart the moments are noisy, so the step size rises linearly over this many steps.
WARMUP_STEPS = 5
# An input's steps shrink once its prior standard deviation is below 1 / INPUT_STEP_GAIN. Otherwise
# step noise alone would keep the weights of an irrelevant input too large for its alpha to rise.
INPUT_STEP_GAIN = 5.0

# --- Length of a round

# A round has ROUND_STEP_FACTOR * max(n, MIN_ROUND_ROWS)**ROUND_STEP_EXPONENT steps. More rows
# resolve finer structure, which takes more steps to fit.
ROUND_STEP_FACTOR = 15
ROUND_STEP_EXPONENT = 0.35
MIN_ROUND_ROWS = 125
# Few rows in many dimensions resolve no fine modes, so their rounds are shorter. On the UCI data
# sets this costs about 0.01 nats and saves an eighth of the time.
SPARSE_ROUND_STEP_FACTOR = 13
MAX_SPARSE_ROWS = 2000
MIN_SPARSE_INPUTS = 4
# A round ends sooner, after this many passes over the data or SHORT_ROUND_STEPS, whichever is more,
# since more steps under one prior fit mostly noise.
SHORT_ROUND_EPOCHS = 3
SHORT_ROUND_STEPS = 110
# With fewer inputs the rows are dense enough to resolve branches that need the long rounds.
MIN_SHORT_ROUND_INPUTS = 2
# A limit on steps * batch size * weights, so that Ctrl-C is handled within about a second. It never
# shortens a round below MIN_ROUND_STEPS.
MAX_ROUND_OPERATIONS = 3_000_000_000
MIN_ROUND_STEPS = 10
# Each BFGS step uses all the rows, so far fewer are needed between updates of alpha.
FULL_BATCH_ROUND_STEPS = 20

# --- Number of rounds

# The budget for max_iter="auto". The convergence test normally stops far earlier.
MAX_ROUNDS = 200
# A small max_iter shortens the rounds, so that alpha is still updated this many times.
MIN_ROUNDS = 8
# tol="auto", in nats per row and round, is
#     max(MIN_TOL, min(SMALL_DATA_TOL + STEP_NOISE_NATS / n, MAX_TOL_NATS / n)).
# A gain of a few nats in total is within the noise of the steps, and on small data a slow rise is
# mostly overfitting. The tolerance reaches MIN_TOL at n = 20,000.
MIN_TOL = 0.003
SMALL_DATA_TOL = 0.02
STEP_NOISE_NATS = 6
MAX_TOL_NATS = 60
# The gains of separate targets add up, so tol="auto", GAMMA_TOL and SLOW_DECAY_GAIN are multiplied
# by the number of targets. For a mixture over several targets, tol="auto" has this factor instead
# and the rounds are not shortened, since its kernels separate slowly.
JOINT_MIXTURE_TOL_FACTOR = 0.3
# Convergence also requires gamma / n to fall by less than this in a round. While features are being
# switched off, gamma falls before the evidence shows a gain.
GAMMA_TOL = 0.02
# The learning rate decays over this many rounds for each round before the maximum of the evidence.
# An early maximum indicates noisy data, which more steps would overfit.
DECAY_ROUND_RATIO = 1.0
MIN_DECAY_ROUNDS = 2
# After a round of the decay that gains more than this, in nats per row, the next one decays slower
# by DECAY_SLOWDOWN. The noise of the steps then limits the fit, as it does on precise data.
SLOW_DECAY_GAIN = 0.01
DECAY_SLOWDOWN = 2

# --- Early stopping

# BFGS steps between evaluations of the validation loss.
EARLY_STOPPING_INTERVAL = 10
# For max_iter="auto" and tol="auto" (nats per row). Both are loose, so that the validation loss
# normally decides when to stop.
EARLY_STOPPING_MAX_ITER = 5000
EARLY_STOPPING_TOL = 1e-6
# Early stopping ends before a network has fitted this many parameters for each observation.
EARLY_STOPPING_MAX_GAMMA_FRACTION = 0.2

# --- Curvature

# A larger Kronecker factor is treated as diagonal, since its eigendecomposition has cubic cost.
MAX_DENSE_FACTOR_SIZE = 260
# The rows that estimate the Fisher matrix. The limit keeps its cost independent of n.
MAX_FISHER_ROWS = 1024
# Those rows are replaced if their mean sample weight is below this fraction of the overall mean.
MIN_FISHER_WEIGHT_RATIO = 0.01
# The fraction of gamma attributed to the kernel centres. Independent layers each count a function
# that any of them could represent, so the factored gamma is about twice the dense one, and part of
# the remainder belongs to the logits and scales.
CENTRE_GAMMA_FRACTION = 0.3
# That fraction rises to 1 as (gamma / n)**CENTRE_GAMMA_EXPONENT. Near n, gamma is limited by the
# number of data and is no longer overcounted.
CENTRE_GAMMA_EXPONENT = 4
# This fraction of the centres' gamma is divided evenly among the kernels, and the remainder by
# responsibility, so that a kernel with few rows keeps a large posterior variance.
UNIFORM_GAMMA_FRACTION = 0.35
# The prior precisions of a centre and of a log scale. They bound the posterior variances of a
# kernel that has no rows.
CENTRE_PRIOR_PRECISION = 1
LOG_SCALE_PRIOR_PRECISION = 4
# The posterior variance at a new row is multiplied by LEVERAGE_FACTOR * kappa**LEVERAGE_EXPONENT.
# Theory gives kappa, but the disagreement between networks already contains much of that variance,
# and a smaller fraction of it as kappa grows.
LEVERAGE_FACTOR = 0.25
LEVERAGE_EXPONENT = 1.4

# --- Splitting of kernels at prediction

# If rounding is more than this fraction of the noise variance, a kernel is split into three with a
# flat top. One Gaussian with the variance of rounding has 95% coverage in its 90% interval.
MIN_ROUNDING_VARIANCE_FRACTION = 0.4
# The three approximate the quantiles of the uniform rounding error, with the mode at its middle.
# The columns are those of `FittedNetwork.split_nodes`.
ROUNDING_NODES = (0.31, 0, -1.1, 0.8), (0.38, 0, 0, 0.8), (0.31, 0, 1.1, 0.8)
# A log scale with a smaller posterior standard deviation is not worth doubling the kernel count.
MIN_LOG_SCALE_DEVIATION = 0.1

# --- Combination of the networks

# The approximate evidence has an error that grows with gamma, so a deficit of up to this many nats
# per well-determined weight is ignored.
EVIDENCE_TOLERANCE_PER_GAMMA = 0.6
# A network's log weight falls by this much per further nat per row. Posterior odds would use n,
# and select a single network.
EVIDENCE_WEIGHT_SHARPNESS = 10
# Scales are shrunk only from this n on. On less data, the disagreement between the networks is
# needed to offset the overconfidence of each.
MIN_SHRINKAGE_ROWS = 30_000
# The rows that estimate J, the ensemble's gain in log density per row and target.
SHRINKAGE_SAMPLE_ROWS = 4096
# Bounds on each row's log density and gain, so that an outlier cannot dominate J.
MIN_SHRINKAGE_LOG_DENSITY = -1e6
MAX_SHRINKAGE_ROW_GAIN = 2
# On the training rows the log scales are too large by about 2 J. New rows need wider kernels, so
# they are reduced by a quarter of that, and by at most MAX_LOG_SHRINKAGE.
SHRINKAGE_PER_NAT = 0.5
MAX_LOG_SHRINKAGE = 0.1
# With v degrees of freedom, the 95% quantile of t exceeds the normal one by about this, over v.
T_QUANTILE_EXCESS = 1.0
# The floor on v, as a fraction of the rows, since a network's gamma can exceed their number.
MIN_RESIDUAL_ROW_FRACTION = 0.5

# --- Use of the kernels after training

# The rows on which the use is measured. A kernel that serves none of them serves under 1e-4 of all.
MAX_USAGE_ROWS = 20_000
# A kernel with less responsibility than this, in rows, is unused. The prior on the biases leaves it
# a weight of about 1 / n, which is reduced until it adds this fraction to the noise variance.
MIN_KERNEL_ROWS = 0.5
UNUSED_VARIANCE_FRACTION = 0.01
# So is a kernel with under this fraction of the typical precision that holds only a few outliers.
WIDE_KERNEL_PRECISION = 2e-3
MIN_WIDE_KERNEL_ROWS = 3.0
# A network may leave this many more rows to the background than the best one does. Each further
# row costs it a factor of e in weight, since it has missed a regime that the features explain.
UNEXPLAINED_ROW_TOLERANCE = 4.0
# This keeps every weight positive.
MAX_UNEXPLAINED_ROWS = 40.0

# --- The linear start

# With more inputs, all new rows have about the same leverage, and its quadratic cost is avoided.
MAX_LEVERAGE_INPUTS = 64
# Keeps the covariance of duplicated targets positive definite.
MIN_CORRELATION_SHRINKAGE = 1e-6
# The initial kernels shrink with the linear residuals, down to this factor. Narrower ones would
# leave rows to the background, since the first steps move the means by about this much.
MIN_INITIAL_SPREAD = 0.4
# The initial prior variance of the skip connection's weights is their mean square, plus this
# variance of the output divided among the inputs.
MIN_SKIP_VARIANCE = 0.01
# With fewer rows, a skip connection can interpolate them before its alpha has risen. The linear
# member, whose evidence is exact, then carries the linear signal alone.
MIN_ROWS_PER_SKIP_INPUT = 2
# An input has this irrelevance score when its best statistic equals the threshold of chance.
MAX_RELEVANT_SCORE = 0.5

# --- The linear member of the ensemble

# Its log odds are the difference in log evidence, divided by the error of a network's evidence.
EVIDENCE_ERROR = 3
EVIDENCE_ERROR_PER_GAMMA = 0.2
# Beyond this gamma, that error grows only as its square root.
MAX_PROPORTIONAL_GAMMA = 200
# Akaike's criterion adds to that difference, by a factor that falls to 0 at this gamma / n.
MAX_AKAIKE_SATURATION = 1 / 3
# A lighter linear member is omitted, since it would only inflate the variance. The networks always
# keep some weight, for structure that the evidence has missed.
MIN_LINEAR_WEIGHT = 0.1
MAX_LINEAR_WEIGHT = 0.98

# --- Embeddings

# The resolutions of a numeric feature's tables. A table has at most the core's PITCH of 208 rows.
EMBEDDING_INTERVALS = 8, 32, 128
# Finer tables than this overfit small data.
MIN_ROWS_PER_EMBEDDING_INTERVAL = 32
# In days. It keeps a midnight on its own day of the week in single precision.
MIDNIGHT_TOLERANCE = 1e-5
# A row averages its gradient over this many steps, or one pass over the data if that is shorter,
# and over at least MIN_EMBEDDING_WINDOW samples, so that correlated tables do not overshoot.
EMBEDDING_WINDOW_STEPS = 30
MIN_EMBEDDING_WINDOW = 4.0
# Per step. The curvature can grow a hundredfold in the first round, as the kernels narrow.
EMBEDDING_CURVATURE_DECAY = 0.05
# The largest prior variance of an entry, for a level and for a knot. Larger vectors move the units
# across their nonlinearity, where the quadratic evidence fails and the network memorizes rows.
MAX_LEVEL_VARIANCE = 0.15
MAX_KNOT_VARIANCE = 0.01
# The variances of the coordinates add up, so with few of them each may have its part of this sum.
KNOT_VARIANCE_SUM = 0.03
# Those limits rise, by at most MAX_VARIANCE_BOOST, where the trace of the curvature is below this.
MIN_SENSITIVITY = 0.5
MAX_VARIANCE_BOOST = 10
# In nats: the gain in log evidence that adds a table. An interpolated one needs more for each row,
# since it also fits what the layers have yet to learn. A fraction of that gain keeps a table.
MIN_EMBEDDING_GAIN = 4.0
EMBEDDING_GAIN_PER_ROW = 0.001
EMBEDDING_RETENTION = 0.25
# The tables are tested in each of these first rounds, and then at this interval.
EMBEDDING_SEARCH_ROUNDS = 3
EMBEDDING_SEARCH_INTERVAL = 2
# The test uses this many rows, or more if the largest table would have too few for each level.
EMBEDDING_SAMPLE_ROWS = 10_000
EMBEDDING_SAMPLE_ROWS_PER_LEVEL = 8
# Bounds the correction of the curvature for a table that nearly interpolates the rows.
MAX_EMBEDDING_LEVERAGE = 0.7
# The fraction of a level's posterior variance that moves the centres, not the scales or weights.
LEVEL_VARIANCE_FRACTION = 0.9
# Each interpolated table counts functions that the layers and the other tables represent too. In
# training, these fractions of their gamma and of their log determinant are used.
TABLE_CENTRE_FRACTION = 0.3
TABLE_DETERMINANT_FRACTION = 0.4

# --- The reported evidence

# The factored log evidence is too low by about this many nats for each unit of its gamma.
FACTORED_EVIDENCE_BIAS = 0.3
# The rows of the Fisher matrix's sketch, for each unit of the factored gamma, and their range. The
# cost is cubic in them.
SKETCH_ROWS_PER_GAMMA = 2
SKETCH_ROWS = 128, 384
# Above this gamma, the sketch would miss many levels, so their tables are counted apart from it.
MAX_SKETCHED_LEVEL_GAMMA = 160
# The smallest and largest factor on the prior at which the sketch is evaluated, and their number.
SKETCH_PRECISION_GRID = 0.1, 1e9, 81
# The sketch's correction is too noisy where gamma exceeds this fraction of its rows.
MAX_SKETCH_SATURATION = 0.7

# --- Pilot fits

# Two networks train in parallel, and the looser tolerance, in nats per row, saves half their steps.
N_PILOT_NETWORKS = 2
PILOT_TOL = 0.02

# --- Changes of the kernel count

# Kernels are tested after every round that changed them, and otherwise after this many rounds.
RESIZE_INTERVAL = 3
# Kernels that start together need a few rounds to separate, so none is removed before this round.
FIRST_MERGE_ROUND = 3
# Later in the decay of the learning rate, new kernels could not adapt.
MIN_RESIZE_RATE_FACTOR = 0.4
# The third cumulants have a cubic cost in the targets, and a kernel has a quadratic size.
MAX_RESIZED_TARGETS = 12
# Splits stop at this count, since the cost of the head is quadratic in it.
MAX_SPLIT_KERNELS = 24
# A kernel with less responsibility than this, in rows, is removed.
MIN_KEPT_KERNEL_ROWS = 1.0
# Two kernels are merged if the cosine between their responsibilities exceeds this.
MIN_MERGE_SIMILARITY = 0.99
# The rows of a kernel that test its shape: at most, and at least for each of its parameters.
MAX_SPLIT_ROWS = 1000
MIN_SPLIT_ROWS_PER_PARAMETER = 5
# A child with fewer rows would fit a few outliers.
MIN_CHILD_ROWS = 8
# A new parameter costs this times the log of the kernel's rows. BIC has 1/2, but a child's prior is
# as narrow as its parent, and the ensemble averages the children's errors.
SPLIT_COST = 0.25
# In nats for each row of the data. A smaller gain is not worth the time that a kernel takes.
MIN_SPLIT_GAIN_PER_ROW = 0.002
# For one target, a flat top gains up to this much, and more kernels on it ring into false modes.
MIN_UNIVARIATE_SPLIT_GAIN_PER_ROW = 0.1
# EM is skipped if this multiple of the cumulants' estimate of the gain is below the cost.
NEGENTROPY_MARGIN = 3
# In radians. The residuals of a wider circular kernel wrap around, and are not Gaussian.
MAX_SPLIT_ANGLE_SCALE = 0.9
# Standardized residuals are clipped to this, and a child's variance has this floor.
MAX_ABS_SPLIT_RESIDUAL = 5.0
SPLIT_VARIANCE_FLOOR = 1e-3
# EM starts from log odds of this multiple of a whitened residual, and takes this many steps.
INITIAL_SPLIT_SHARPNESS = 3
SPLIT_EM_STEPS = 8
# The first alpha of a new group, relative to that of other outputs. Children start nearly tied.
SPLIT_PRECISION_FACTOR = 30
