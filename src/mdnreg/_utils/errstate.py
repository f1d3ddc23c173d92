"""The floating-point error state of public calls."""

import numpy as np

# A decorator for public calls. Densities underflow by design, so underflow is ignored regardless of
# the caller's `np.seterr` settings.
default_errstate = np.errstate(all="warn", under="ignore")
