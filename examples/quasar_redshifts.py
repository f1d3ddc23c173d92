"""Estimate quasars' redshifts from five magnitudes, with credible regions of several intervals.

Quasars at quite different redshifts can have the same colours, so one interval has to include the
improbable redshifts between them, which a highest-density region excludes.

The file is a CSV with u_mag, g_mag, r_mag, i_mag, z_mag and redshift. The documented results use a
sample of the SDSS DR5 quasar catalogue (Schneider et al. 2007): SDSS_QSO in the R package
astrodatR.
"""

import argparse
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.model_selection import train_test_split

from mdnreg import MDN, metrics, plot

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("quasars", type=Path, help="such as sdss_quasar_photoz.csv.gz")
parser.add_argument("--output", type=Path, default=Path("output"))
options = parser.parse_args()

table = pd.read_csv(options.quasars)
colours = {f"{a} - {b}": table[f"{a}_mag"] - table[f"{b}_mag"] for a, b in pairwise("ugriz")}
features = pd.DataFrame(colours | {"i": table["i_mag"]})
X, X_test, z, z_test = train_test_split(features, table["redshift"], random_state=0)
model = MDN(random_state=0).fit(X, z)
print(model.summary())

distribution = model.predict_distribution(X_test)
intervals, (low, high) = distribution.hdr(0.9), distribution.interval(0.9)
lengths = intervals[..., 1] - intervals[..., 0]
n_intervals = (lengths > 0).sum(axis=1)
errors = np.abs(distribution.mode() - z_test) / (1 + z_test)
coverage = metrics.coverage(model, X_test, z_test, level=0.9, region="hdr")
print(f"\nOn {len(z_test):,} held-out quasars")
print(f"Mean log score:                    {metrics.log_score(model, X_test, z_test).mean():.3f}")
print(f"Median |error| / (1 + z):          {errors.median():.3f}")
print(f"Fraction with that above 0.15:     {np.mean(errors > 0.15):.3f}")
print(f"Inside their 90% region:           {coverage:.3f}")
print(f"Regions of several intervals:      {np.mean(n_intervals > 1):.3f}")
print(f"Mean length of a region:           {np.nansum(lengths, axis=1).mean():.3f}")
print(f"Mean length of a central interval: {np.mean(high - low):.3f}")

figure = Figure(figsize=(13, 4), layout="constrained")
map_ax, density_ax, coverage_ax = figure.subplots(1, 3, width_ratios=[1.2, 1, 1])
plot.density_map(model, X_test, z_test, feature="u - g", ax=map_ax)
# Select the quasar with the most probable second mode.
bimodal_row = np.nanargmax(distribution.modes().masses[:, 1])
plot.density(model, X_test, z_test, row=bimodal_row, ax=density_ax)
plot.coverage_curve(model, X_test, z_test, region="hdr", ax=coverage_ax)
options.output.mkdir(parents=True, exist_ok=True)
figure.savefig(options.output / "quasar_redshifts.png", dpi=110)
print(f"Saved {options.output / 'quasar_redshifts.png'}")
