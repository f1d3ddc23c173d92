"""Training contexts whose targets are on their given scale."""

import numpy as np

from mdnreg._data.chunked_dataset import ChunkedDataset
from mdnreg._data.column_options import UNBOUNDED, ColumnOptions
from mdnreg._mdn.context import TrainingContext
from mdnreg._mdn.features import FeatureDescription
from mdnreg._mdn.target_options import TargetOptions
from mdnreg._utils.parallel import Workers


def make_plain_context(batch, periods, rng=None):
    options = [ColumnOptions(period, None, UNBOUNDED, False) for period in periods]
    return TrainingContext.from_dataset(
        ChunkedDataset.from_arrays(batch.X, batch.y, batch.sample_weight),
        features=[FeatureDescription()] * batch.n_features,
        target_options=[TargetOptions(column, False, False, "y", None) for column in options],
        rng=rng or np.random.default_rng(0),
        workers=Workers(),
        progress=lambda: None,
    )
