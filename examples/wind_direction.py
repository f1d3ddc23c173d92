"""Predict wind direction with its aliases, from simulated radar or from London air quality data.

With no argument the data are a CMOD5.n simulation of a satellite scatterometer. Given the path of
london_wind.csv.gz they are hourly measurements from Marylebone Road (London Air Quality Archive,
londonair.org.uk, as packaged in the R package openair).
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from mdnreg import FixedKernelMDN, plot
from mdnreg.datasets import make_scatterometer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("london_wind", nargs="?", type=Path)
parser.add_argument("--output", type=Path, default=Path("output"))
options = parser.parse_args()

if options.london_wind:
    title = "Wind at Marylebone Road, from the time, wind speed and pollutants"
    table = pd.read_csv(options.london_wind)
    is_test = table.pop("year") % 4 == 0
    direction = table.pop("wd").rename("direction")
    X, y = table[~is_test], direction[~is_test]
    X_test, y_test = table[is_test], direction[is_test].to_numpy()
    feature_period = {"doy": 365.25, "hour": 24}
else:
    title = "Wind from radar backscatter (CMOD5.n simulation)"
    X, y = make_scatterometer(5000, rng=0)
    X_test, y_test = make_scatterometer(19_000, rng=1)
    feature_period = None

model = FixedKernelMDN(period=360, feature_period=feature_period, random_state=0)
start = time.perf_counter()
model.fit(X, y)
print(f"{title}\nFitted {len(y):,} rows in {time.perf_counter() - start:.1f} s.")
print(model.summary())
nll = -model.score(X_test, y_test) - np.log(180 / np.pi)
print(
    f"Held-out negative log-likelihood on {len(y_test):,} rows: {nll:.3f} (radians; "
    f"a uniform density scores {np.log(2 * np.pi):.3f}).\n"
)

example_rows = np.linspace(0, len(y_test) - 1, 6).astype(int)
locations, masses = model.predict_distribution(X_test)[example_rows].modes()

figure = Figure(figsize=(9, 7), layout="constrained")
figure.suptitle(title)
panels = figure.subplots(2, 3, subplot_kw={"projection": "polar"})
print("Observed   Aliases (probability)")
for row, angles, row_masses, ax in zip(example_rows, locations, masses, panels.flat, strict=True):
    aliases = [(angle, mass) for angle, mass in zip(angles, row_masses, strict=True) if mass > 0]
    alias_text = "  ".join(f"{angle:3.0f} ({mass:.2f})" for angle, mass in aliases)
    print(f"{y_test[row]:8.0f}   {alias_text}")
    plot.polar_density(model, X_test, y_test, row=row, ax=ax).get_legend().remove()
    ax.set_xlabel("")
figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=2)
options.output.mkdir(parents=True, exist_ok=True)
figure.savefig(options.output / "wind_direction.png", dpi=110)
print(f"\nSaved {options.output / 'wind_direction.png'}")
