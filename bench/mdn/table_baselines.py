"""Baselines for raw tables, each with the preprocessing that it needs.

Each has `fit(frame, y)` and `predict_quantiles(frame, levels)`.
"""

import lightgbm
import numpy as np
import pandas as pd
from quantile_forest import RandomForestQuantileRegressor
from scipy.special import ndtr, ndtri
from sklearn.compose import make_column_transformer
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.model_selection import KFold, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, QuantileTransformer, TargetEncoder

from bench.mdn.torch_baseline import TorchMDN

MAX_ONE_HOT_LEVELS = 12
# A column with more levels than this also gets a cross-fitted target mean.
MAX_LEVELS_WITHOUT_TARGET_MEAN = 8


def expand_dates(frame):
    """Replace each date column by the day number, the day of the year and the day of the week."""
    for name in frame.select_dtypes("datetime"):
        dates = frame[name]
        frame = frame.assign(
            **{
                name: (dates - pd.Timestamp(0)).dt.days,
                f"{name}_day_of_year": dates.dt.day_of_year,
                f"{name}_day_of_week": dates.dt.day_of_week,
            }
        )
    return frame


def get_text_columns(frame):
    return [name for name in frame if not pd.api.types.is_numeric_dtype(frame[name])]


def make_preprocessor(frame):
    """Return the transformer from a frame without dates to a dense matrix without NaN."""
    text = get_text_columns(frame)
    numeric = [name for name in frame if name not in text]
    high_cardinality = [
        name for name in text if frame[name].nunique() > MAX_LEVELS_WITHOUT_TARGET_MEAN
    ]
    normal_scores = QuantileTransformer(n_quantiles=200, output_distribution="normal")
    # One of the categories stands for all the infrequent levels.
    one_hot = OneHotEncoder(
        max_categories=MAX_ONE_HOT_LEVELS + 1,
        handle_unknown="infrequent_if_exist",
        sparse_output=False,
    )
    folds = KFold(5, shuffle=True, random_state=0)
    return make_column_transformer(
        (make_pipeline(SimpleImputer(strategy="median"), normal_scores), numeric),
        (MissingIndicator(error_on_new=False), numeric),
        (one_hot, text),
        (TargetEncoder(target_type="continuous", cv=folds), high_cardinality),
    )


class PreprocessedEnsemble:
    """Five PyTorch MDNs on preprocessed features and on the normal scores of the target."""

    def fit(self, frame, y):
        # Each distinct value owns the interval of ranks of its ties, and they are jittered in it.
        self.values, counts = np.unique(y, return_counts=True)
        self.rank_edges = np.r_[0, np.cumsum(counts)] / len(y)
        order = np.lexsort([np.random.default_rng(0).random(len(y)), y])
        scores = ndtri((order.argsort() + 0.5) / len(y))
        frame = expand_dates(frame)
        self.preprocessor = make_preprocessor(frame)
        features = self.preprocessor.fit_transform(frame, scores).astype(float)
        self.ensemble = TorchMDN(n_networks=5).fit(features, scores)
        return self

    def predict_cdf(self, frame, y):
        """Return P(Y <= y) for each row, with the mass of each value spread over its cell."""
        midpoints = (self.values[1:] + self.values[:-1]) / 2
        ranks = np.interp(y, midpoints, self.rank_edges[1:-1])
        return self._predict_scores(frame).cdf(ndtri(ranks))

    def predict_quantiles(self, frame, levels):
        ranks = ndtr(self._predict_scores(frame).icdf(levels, outer=True))
        return self.values[self.rank_edges[1:-1].searchsorted(ranks)]

    def _predict_scores(self, frame):
        features = self.preprocessor.transform(expand_dates(frame)).astype(float)
        return self.ensemble.predict_distribution(features)


class QuantileLightGBM:
    """One model for each of `levels`, with native categories, and early stopping on 15% of rows."""

    def __init__(self, levels):
        self.levels = levels

    def fit(self, frame, y):
        frame = expand_dates(frame)
        self.dtypes = {
            name: frame[name].astype("category").dtype for name in get_text_columns(frame)
        }
        X, X_validation, y, y_validation = train_test_split(
            self._encode(frame), y, test_size=0.15, shuffle=False
        )
        options = {"num_leaves": 20, "learning_rate": 0.07, "num_threads": 1, "verbose": -1}
        self.models = {}
        for level in self.levels:
            training = lightgbm.Dataset(X, y)
            self.models[level] = lightgbm.train(
                {"objective": "quantile", "alpha": level, **options},
                training,
                num_boost_round=1000,
                valid_sets=[training.create_valid(X_validation, y_validation)],
                callbacks=[lightgbm.early_stopping(30, verbose=False)],
            )
        return self

    def predict_quantiles(self, frame, levels):
        """Sorting removes the crossings between the separate models."""
        X = self._encode(expand_dates(frame))
        return np.sort([self.models[level].predict(X, num_threads=1) for level in levels], axis=0).T

    def _encode(self, frame):
        """Convert text to the training categories. An unseen level becomes a missing value."""
        known = {
            name: frame[name].where(frame[name].isin(dtype.categories))
            for name, dtype in self.dtypes.items()
        }
        return frame.assign(**known).astype(self.dtypes)


class QuantileForest:
    """100 trees on the ensemble's features."""

    def fit(self, frame, y):
        frame = expand_dates(frame)
        forest = RandomForestQuantileRegressor(
            100, min_samples_leaf=5, max_samples_leaf=None, max_features=1 / 3, random_state=0
        )
        self.pipeline = make_pipeline(make_preprocessor(frame), forest).fit(frame, y)
        return self

    def predict_quantiles(self, frame, levels):
        features = self.pipeline[0].transform(expand_dates(frame))
        return self.pipeline[-1].predict(features, quantiles=list(levels), weighted_leaves=True)
