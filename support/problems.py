"""Real and simulated problems for tests and benchmarks, split into training and test rows."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from mdnreg import metrics
from mdnreg.datasets import make_inverse_sine, make_scatterometer


@dataclass(frozen=True)
class Split:
    """Training and test rows. `resolution` is the spacing that y was rounded to, or 0."""

    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray
    period: float | None = None
    feature_period: list | None = None
    resolution: float = 0.0

    @property
    def period_options(self):
        return {"period": self.period, "feature_period": self.feature_period}

    @property
    def cell_width(self):
        """The resolution, else the median spacing of the targets if they have ties, else 0."""
        if self.resolution:
            return self.resolution
        values = np.unique(self.y)
        return float(np.median(np.diff(values))) if len(values) < len(self.y) else 0.0

    def dequantize(self, y):
        """Add uniform noise of width `cell_width`, so that a baseline cannot collapse on ties."""
        return y + np.random.default_rng(len(y)).uniform(-0.5, 0.5, len(y)) * self.cell_width

    def compute_test_nll(self, model):
        """Return the mean of -log(cell probability / cell_width), per radian if circular.

        Unlike a log density, it can compare models with and without point masses.
        """
        units_per_radian = self.period / (2 * np.pi) if self.period else 1
        distribution = model.predict_distribution(self.X_test)
        scores = metrics.log_score(distribution, self.y_test, resolution=self.cell_width)
        return -scores.mean() - np.log(units_per_radian)


@dataclass(frozen=True)
class TableSpec:
    """A CSV data set. `features` is a space-separated list of column names."""

    file: str
    features: str
    target: str
    resolution: float = 0.0
    period: float | None = None
    feature_period: list | None = None
    query: str | None = None
    splits_by_year: bool = False


# The directory of each UCI set, and the resolution that its target was recorded to.
UCI_SETS = {
    "boston": ("bostonHousing", 0.1),
    "concrete": ("concrete", 0.01),
    "energy": ("energy", 0.01),
    "kin8nm": ("kin8nm", 0.0),
    "naval": ("naval-propulsion-plant", 0.001),
    "power": ("power-plant", 0.01),
    "protein": ("protein-tertiary-structure", 0.001),
    "wine": ("wine-quality-red", 1.0),
    "yacht": ("yacht", 0.01),
}

TABLES = {
    "geyser": TableSpec("geyser", "waiting", "duration", 1 / 60),
    "london_wind": TableSpec(
        "london_wind",
        "doy hour ws nox no2 o3 pm10 so2 co",
        "wd",
        resolution=10,
        period=360,
        feature_period=[365.25, 24] + [None] * 7,
        splits_by_year=True,
    ),
    "mcycle": TableSpec("mcycle", "times", "accel", 0.1),
    "melbourne_maxtemp": TableSpec(
        "melbourne_maxtemp", "temp_yesterday doy", "temp_today", 0.1, feature_period=[None, 365]
    ),
    "protein_ile_angles": TableSpec(
        "protein_ile_angles", "phi psi", "chi1", period=2 * np.pi, feature_period=[2 * np.pi] * 2
    ),
    "sdss_quasar_photoz": TableSpec(
        "sdss_quasar_photoz", "u_mag g_mag r_mag i_mag z_mag", "redshift", 0.0001
    ),
    "speed_flow_2": TableSpec("speed_flow", "flow", "speed", 0.1, query="lane == 2"),
    "speed_flow_3": TableSpec("speed_flow", "flow", "speed", 0.1, query="lane == 3"),
}

# Tables with text, dates and missing values, whose last column is the target. No default was
# chosen with the held-out ones.
HELD_OUT_RAW_TABLES = ["developer_salaries", "food_share", "pass_rates", "rainfall"]
RAW_TABLES = [
    "company_values",
    "computer_prices",
    "doctor_visits",
    "earnings",
    "flight_delays",
    "home_runs",
    "hotel_rates",
    "house_sales",
    "lecture_ratings",
    "medical_costs",
    *HELD_OUT_RAW_TABLES,
]
RAW_TABLE_DATES = {"hotel_rates": ["arrival_date"]}


def make_inverse_sine_split(seed, n_rows=300, n_test=10_000):
    rng = np.random.default_rng(seed)
    return Split(*make_inverse_sine(n_rows, rng=rng), *make_inverse_sine(n_test, rng=rng))


def make_sine_split(seed, n_rows=200, n_features=2):
    """Return sin(3 x) with noise of standard deviation 0.2. Only the first feature is relevant."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (n_rows + 5000, n_features))
    y = np.sin(3 * X[:, 0]) + rng.normal(0, 0.2, len(X))
    return _make_split(X, y, slice(n_rows), slice(n_rows, None), 0.0)


def make_wind_split(seed, n_rows=5000):
    rng = np.random.default_rng(seed)
    return Split(*make_scatterometer(n_rows, rng=rng), *make_scatterometer(19_000, rng=rng), 360)


def simulate_two_moons(n_rows, rng):
    """Return data and parameters of the two moons task of Greenberg et al. (2019)."""
    parameters = rng.uniform(-1, 1, (n_rows, 2))
    along, across = parameters @ [1, 1] / np.sqrt(2), parameters @ [-1, 1] / np.sqrt(2)
    noise = rng.normal(0.1, 0.01, n_rows) * np.exp(1j * np.pi * rng.uniform(-0.5, 0.5, n_rows))
    return np.column_stack([noise.real + 0.25 - np.abs(along), noise.imag + across]), parameters


def simulate_slcp(n_rows, rng):
    """Return data and parameters of the SLCP task of Papamakarios et al. (2019).

    The data are four points from a bivariate normal, whose moments the five parameters set.
    """
    parameters = rng.uniform(-3, 3, (n_rows, 5))
    correlation = np.tanh(parameters[:, 4:])
    noise = rng.normal(size=(n_rows, 2, 4))
    noise[:, 1] = correlation * noise[:, 0] + np.sqrt(1 - correlation**2) * noise[:, 1]
    points = parameters[:, :2, None] + parameters[:, 2:4, None] ** 2 * noise
    return points.reshape(n_rows, 8), parameters


def make_simulated_split(simulate, seed, n_rows, n_test=20_000):
    rng = np.random.default_rng(seed)
    return Split(*simulate(n_rows, rng), *simulate(n_test, rng))


def load_real_split(data_directory: Path, name: str, index: int) -> Split:
    """Load split `index`: the published one for UCI, else a fifth of the rows or two years."""
    if name in UCI_SETS:
        return _load_uci_split(data_directory, name, index)
    return _load_table_split(data_directory, TABLES[name], index)


def _load_uci_split(data_directory, name, index):
    directory, resolution = UCI_SETS[name]

    def read_array(stem, dtype=int):
        return np.loadtxt(data_directory / "uci" / directory / "data" / f"{stem}.txt", dtype=dtype)

    values = read_array("data", float)
    X, y = values[:, read_array("index_features")], values[:, read_array("index_target")]
    return _make_split(
        X, y, read_array(f"index_train_{index}"), read_array(f"index_test_{index}"), resolution
    )


def _load_table_split(data_directory, spec, index):
    frame = pd.read_csv(data_directory / "conditional" / f"{spec.file}.csv.gz")
    frame = frame.query(spec.query) if spec.query else frame
    if spec.splits_by_year:
        years = frame["year"].unique()
        is_test = frame["year"].isin(years[index % 4 :: 4]).to_numpy()
    else:
        is_test = np.random.default_rng(index // 5).permutation(len(frame)) % 5 == index % 5
    X, y = frame[spec.features.split()].to_numpy(float), frame[spec.target].to_numpy(float)
    split = _make_split(X, y, ~is_test, is_test, spec.resolution)
    return replace(split, period=spec.period, feature_period=spec.feature_period)


def _make_split(X, y, train_rows, test_rows, resolution):
    return Split(X[train_rows], y[train_rows], X[test_rows], y[test_rows], resolution=resolution)


def load_raw_table(data_directory: Path, name: str) -> Split:
    """Load a table of RAW_TABLES, with frames as features. Its rows are already shuffled."""
    path = data_directory / "tables" / f"{name}.csv.gz"
    frame = pd.read_csv(path, parse_dates=RAW_TABLE_DATES.get(name))
    X, y, n_train = frame.iloc[:, :-1], frame.iloc[:, -1].to_numpy(float), int(0.7 * len(frame))
    return _make_split(X, y, slice(n_train), slice(n_train, None), 0.0)
