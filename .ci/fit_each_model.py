"""Fit and query each model on little data, to check an installation outside the checkout."""

import numpy as np
import pandas as pd

from mdnreg import GMCM, MDN, FixedKernelMDN
from mdnreg.datasets import make_inverse_sine

X, y = make_inverse_sine(200, rng=0)
for network in MDN(n_networks=1, random_state=0), FixedKernelMDN(12, 6, random_state=0):
    assert network.fit(X, y).score(X, y) > 0

levels = np.array(["low", "middle", "high"])[np.digitize(y, [0.3, 0.7])]
frame = pd.DataFrame({"x": X[:, 0], "count": np.rint(5 * y), "level": levels})
assert GMCM(random_state=0).fit(frame).sample(10, rng=0).dtypes.equals(frame.dtypes)
