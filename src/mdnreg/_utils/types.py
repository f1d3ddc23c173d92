"""Type aliases that every layer shares."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[np.float64]
type Float32Array = NDArray[np.float32]
type Indices = NDArray[np.intp]
type Mask = NDArray[np.bool_]
type Seed = int | np.random.Generator | np.random.RandomState | None
# A callback that is called once after each round of training.
type Progress = Callable[[], object]
