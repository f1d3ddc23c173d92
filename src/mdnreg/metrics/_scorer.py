"""The scikit-learn scorer interface to the metrics."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.metadata_routing import UNUSED

from mdnreg._data.validation import compute_weighted_mean
from mdnreg._utils.checks import check_choice, check_positive
from mdnreg.metrics._calibration import REGIONS, Region, calibration_error, coverage
from mdnreg.metrics._model_adapter import Column
from mdnreg.metrics._scores import crps, log_score

METRIC_NAMES = "log_score", "neg_crps", "neg_calibration_error", "neg_coverage_error"


class Scorer(BaseEstimator):
    """A metric for scikit-learn's ``scoring=`` parameter: a scalar, where higher is better.

    Calling it with ``(model, X, y, sample_weight=None)`` gives the mean over rows and targets.

    Parameters
    ----------
    metric : {"log_score", "neg_crps", "neg_calibration_error", "neg_coverage_error"}
        The last is the negated distance between `coverage` and `level`.
    level, region
        As in `coverage`.
    target, resolution
        As in `log_score`.

    Examples
    --------
    >>> from sklearn.model_selection import cross_val_score
    >>> from mdnreg import FixedKernelMDN
    >>> from mdnreg.datasets import make_inverse_sine
    >>> X, y = make_inverse_sine(600, rng=0)
    >>> model = FixedKernelMDN(random_state=0)
    >>> cross_val_score(model, X, y, scoring=Scorer("neg_crps"), cv=2).round(1)
    array([-0.1, -0.1])
    """

    # Weights are requested by default, so a search uses them with and without metadata routing.
    __metadata_request__score: ClassVar = {"model": UNUSED, "sample_weight": True}

    def __init__(
        self,
        metric: str = "log_score",
        *,
        level: float = 0.9,
        region: Region = "central",
        target: Column | None = None,
        resolution: Any = "auto",
    ) -> None:
        self.metric = metric
        self.level = level
        self.region = region
        self.target = target
        self.resolution = resolution
        # Validate here, because a search converts an error in `score` to NaN and continues fitting.
        self._check_parameters()

    def _check_parameters(self) -> None:
        check_choice("metric", self.metric, METRIC_NAMES)
        check_choice("region", self.region, REGIONS)
        check_positive("level", self.level, high=1)

    def score(
        self,
        model: Any,
        X: ArrayLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> float:
        """Compute the score, as a call does. scikit-learn routes metadata by this method's name."""
        self._check_parameters()
        options = {"target": self.target, "resolution": self.resolution}
        if self.metric == "log_score":
            return compute_weighted_mean(log_score(model, X, y, **options), sample_weight)
        if self.metric == "neg_crps":
            scores = crps(model, X, y, **options)
            return -compute_weighted_mean(
                scores.reshape(len(scores), -1).mean(axis=1), sample_weight
            )
        options["sample_weight"] = sample_weight
        if self.metric == "neg_calibration_error":
            return -float(np.mean(calibration_error(model, X, y, **options)))
        fractions = coverage(model, X, y, level=self.level, region=self.region, **options)
        return -float(np.mean(np.abs(fractions - self.level)))

    __call__ = score

    def _accept_sample_weight(self) -> bool:
        # scikit-learn calls this on each scorer of a multi-metric search with `sample_weight`.
        return True
