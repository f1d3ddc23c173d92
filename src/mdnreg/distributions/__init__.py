"""Distributions that hold one mixture for each row of a data set."""

from mdnreg.distributions._categorical import Categorical
from mdnreg.distributions._joint import JointMixture
from mdnreg.distributions._joint_warped import JointWarped
from mdnreg.distributions._mixture import Mixture
from mdnreg.distributions._results import Interval, Modes
from mdnreg.distributions._warped import Warped

__all__ = ["Categorical", "Interval", "JointMixture", "JointWarped", "Mixture", "Modes", "Warped"]
