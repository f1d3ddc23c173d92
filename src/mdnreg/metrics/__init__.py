"""Scores and calibration metrics that account for angles, rounding and point masses.

Every function starts with ``(model, X, y)``. The model may be the last step of a `Pipeline`, or a
fitted search. A `GMCM` takes ``(model, X, target=column)``. A `DiffusionKDE` or a distribution
depends on no features, and takes the observed values as the second argument.
"""

from mdnreg.metrics._calibration import calibration_error, coverage, pit
from mdnreg.metrics._joint_coverage import joint_coverage
from mdnreg.metrics._scorer import Scorer
from mdnreg.metrics._scores import crps, log_score

__all__ = ["Scorer", "calibration_error", "coverage", "crps", "joint_coverage", "log_score", "pit"]
