"""The tuned constants of the detection and the enforcement of constraints."""

# Detection

# The probability, over all candidates, of accepting a constraint between independent columns.
FALSE_DETECTION_PROBABILITY = 0.01
# An equation is fitted to at least this many more rows than it has terms.
MIN_EXTRA_ROWS = 8
# A term is dropped if its coefficient is within this many standard errors of 0, and a coefficient
# that is as close to a simple fraction is replaced by it.
MAX_STANDARD_ERRORS = 4.5
MAX_DENOMINATOR = 100
# Simple coefficients are kept unless they need a tolerance that is larger by this factor.
SIMPLE_COEFFICIENT_PREFERENCE = 1.02
# An equation is exact if its residuals are below this fraction of its terms' deviations, which
# allows for values that were written with seven digits.
EXACT_TOLERANCE = 2e-6
# The noise of least squares in float64, relative to the columns' scales.
MIN_RELATIVE_NOISE = 1e-10
# Rounding errors may exceed their bound by this factor, since the coefficients are estimates.
ROUNDING_TOLERANCE_FACTOR = 1.1
# Generated rows may exceed the largest residual in training by this factor, within that bound.
RESIDUAL_TOLERANCE_FACTOR = 1.2
# Rounding explains a residual only if its bound is below this fraction of the largest term's scale.
# Any two ratings agree to within their rounding more often than that.
MAX_ROUNDING_PER_SCALE = 0.5
# A regression is examined row by row if its residual variance is below this multiple of the
# variance of rounding.
MAX_ROUNDING_VARIANCE_RATIO = 3.0
# A row with a value beyond this many robust scales is weighted down, so that an outlier does not
# make the columns collinear.
MAX_ABS_STANDARDIZED_VALUE = 10.0
# With too few complete rows, terms are selected one at a time, up to this many, on this many rows.
MAX_SELECTED_TERMS = 12
MAX_SELECTION_ROWS = 1000
# Selection stops at a term that explains less than this fraction of what a term of a sum must.
MIN_RELATIVE_EXPLAINED_FRACTION = 0.7
# A column's scale only conditions the regressions, so this many rows estimate it well enough.
MAX_SCALE_ROWS = 500
# The missing values of a candidate term are filled in by this many alternating projections.
N_FILL_ITERATIONS = 3
# Orderings are first tested on this many rows, which rejects nearly all pairs of columns.
ORDERING_PREFIX_ROWS = 64

# Enforcement

# A row that still violates a constraint after this many draws is moved to satisfy it.
MAX_REDRAWS = 12
# Repairing one constraint can break another, so the repairs alternate this many times. The last
# attempt, after which no draw follows, takes the larger number.
N_REPAIR_PASSES = 4
N_FINAL_REPAIR_PASSES = 40
# A value moves in proportion to its distance from a bound, up to this many scales.
MAX_MOBILITY_SCALES = 3.0
# The coarser of two columns that are equal up to rounding must be computed from the finer. Its
# priority is raised by this many steps.
ROUNDING_PRIORITY_STEPS = 3.0
# After elimination, a coefficient below this fraction of the equation's largest term counts as 0.
PIVOT_TOLERANCE = 1e-9
