"""A scikit-learn transformer that imputes with a GMCM."""

from typing import Any

from numpy.typing import ArrayLike
from sklearn.base import OneToOneFeatureMixin, TransformerMixin

from mdnreg._gmcm.base import BaseGMCM


class GMCMImputer(OneToOneFeatureMixin, TransformerMixin, BaseGMCM):
    """Fills in missing values from a Gaussian mixture copula model of all the columns.

    `transform` is `GMCM.impute`, and the parameters and attributes are those of `GMCM`. A column
    may be constant, as one can be in a fold of cross-validation, and is then filled with its value.

    Examples
    --------
    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> height = rng.lognormal(0, 0.5, 2000)
    >>> period = 4 * np.sqrt(height) * rng.lognormal(0, 0.1, 2000)
    >>> imputer = GMCMImputer(random_state=0).fit(np.c_[height, period])
    >>> imputer.transform([[2.25, np.nan]]).round()
    array([[2., 6.]])
    """

    _allows_constant_columns = True

    def transform(self, X: ArrayLike) -> Any:
        """Return `X` with each missing number's median, or category's most probable level."""
        return self._impute_table(X)
