"""Retrieve the wind over the sea, with ranked aliases, from real radar measurements.

The network trains on CMOD5.n simulations at the file's own geometry. The file has no true winds,
so the backscatter that CMOD5.n predicts for each retrieved wind is compared with the measurement.
Multiplying each retrieval by a forecast then resolves the 180 degree ambiguity. The file has no
forecast either, so that step uses new simulations, whose forecast is the true wind plus an error.

The file is a CSV of ocean cells with lat, lon and, for the fore, mid and aft beams, s0_* (dB),
inc_* and azi_* (degrees; from the cell towards the satellite). The documented results use ASCAT
measurements of EUMETSAT, from github.com/TUW-GEO/ascat-test-data.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from mdnreg import MDN, plot
from mdnreg.datasets import cmod5n
from mdnreg.distributions import JointMixture

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("triplets", type=Path, help="such as ascat_ocean_triplets.csv.gz")
parser.add_argument("--rows", type=int, default=30_000, help="simulations to train on")
parser.add_argument("--output", type=Path, default=Path("output"))
options = parser.parse_args()

cells = pd.read_csv(options.triplets)
measured, incidences, azimuths = (
    cells[[f"{name}_{beam}" for beam in ("fore", "mid", "aft")]].to_numpy()
    for name in ("s0", "inc", "azi")
)
look_azimuths, NOISE_DB = azimuths + 180, 0.2
# The left swath mirrors the right, so one network serves both: its direction is measured from the
# mid beam's azimuth, towards the aft beam.
swath_sign = np.sign(np.sin(np.radians(look_azimuths[:, 2] - look_azimuths[:, 1])))


def compute_backscatter(speed, bearing, rows=slice(None)):
    """Return the backscatter in dB at the cells `rows`, for winds from the compass `bearing`."""
    return 10 * np.log10(
        cmod5n(speed[:, None], bearing[:, None] - look_azimuths[rows], incidences[rows])
    )


def make_features(triplets, rows=slice(None)):
    """Return the mean level, which depends on speed, and differences, which depend on direction."""
    fore, mid, aft = triplets.T
    level = (fore + aft) / 2
    columns = {"level": level, "fore - aft": fore - aft, "mid - level": mid - level}
    return pd.DataFrame(columns | {"incidence": incidences[rows, 1]})


def simulate_cells(row_count, rng):
    """Return the features of random winds at random cells, and their speeds and directions."""
    rows = rng.integers(len(cells), size=row_count)
    speed, direction = rng.uniform([0.5, 0], [25, 360], (row_count, 2)).T
    bearing = look_azimuths[rows, 1] + swath_sign[rows] * direction
    features = make_features(rng.normal(compute_backscatter(speed, bearing, rows), NOISE_DB), rows)
    return features, pd.DataFrame({"speed": speed, "direction": direction})


rng = np.random.default_rng(0)
model = MDN(period={"direction": 360}, random_state=0).fit(*simulate_cells(options.rows, rng))
print(model.summary())

aliases, masses = model.predict_distribution(make_features(measured)).modes(min_mass=0.05)
speeds = aliases[..., 0].clip(min=0.1)
bearings = (look_azimuths[:, 1:2] + swath_sign[:, None] * aliases[..., 1]) % 360
cell, rank = np.nonzero(masses > 0)
alias_table = pd.DataFrame({"row": cell, "rank": rank + 1, "probability": masses[cell, rank]})
alias_table["speed"], alias_table["bearing"] = speeds[cell, rank], bearings[cell, rank]
predicted = compute_backscatter(speeds[cell, rank], bearings[cell, rank], cell)
alias_table["residual"] = np.linalg.norm(predicted - measured[cell], axis=1)
rotated_residuals = np.linalg.norm(
    compute_backscatter(speeds[:, 0], bearings[:, 0] + 90) - measured, axis=1
)
print(f"\nAliases per cell:                      {len(alias_table) / len(cells):.2f}")
print(f"Median speed in m/s:                   {np.median(speeds[:, 0]):.2f}")
for alias_rank, name in (1, "first"), (2, "second"):
    residual = alias_table["residual"][alias_table["rank"] == alias_rank].median()
    print(f"{f'Median residual in dB, {name} alias:':39}{residual:.2f}")
print(f"The same with the wind rotated by 90:  {np.median(rotated_residuals):.2f}")

# The network trained on uniform winds, so its product with a forecast is the Bayesian posterior.
FORECAST_ERRORS = [2.0, 30.0]  # m/s and degrees
features, true_winds = simulate_cells(1000, rng)
forecast_winds = rng.normal(true_winds, FORECAST_ERRORS)
forecast = JointMixture(1.0, forecast_winds[:, None], FORECAST_ERRORS, period=[None, 360])
retrieval = model.predict_distribution(features)
print("\nSimulated cells with a direction error below 20 degrees")
for name, distribution in {
    "retrieval": retrieval,
    "forecast": forecast,
    "product": retrieval.multiply(forecast),
}.items():
    errors = (distribution.marginal(1).mode() - true_winds["direction"] + 180) % 360 - 180
    print(f"{f'Fraction from the {name}:':39}{np.mean(np.abs(errors) < 20):.2f}")

figure = Figure(figsize=(12, 4.2), layout="constrained")
map_ax = figure.add_subplot(1, 3, (1, 2), xlabel="longitude", ylabel="latitude")
scatter = map_ax.scatter(cells["lon"], cells["lat"], 3, speeds[:, 0], linewidths=0, vmin=0, vmax=20)
figure.colorbar(scatter, label="speed of the first alias (m/s)")
polar_ax = figure.add_subplot(1, 3, 3, projection="polar")
polar_ax.set_title("One cell, relative to the mid beam")
plot.polar_density(
    model, make_features(measured), row=len(cells) // 2, target="direction", ax=polar_ax
)
options.output.mkdir(parents=True, exist_ok=True)
figure.savefig(options.output / "scatterometer_winds.png", dpi=110)
alias_table.to_csv(options.output / "scatterometer_winds.csv", index=False, float_format="%.3f")
print(f"Saved scatterometer_winds.png and .csv in {options.output}")
