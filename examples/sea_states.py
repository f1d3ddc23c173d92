"""Model wave height and period together: condition on one, simulate, and impute missing values.

The file is a CSV with year, hs (significant wave height, m) and tz (zero-up-crossing period, s).
The documented results use a sample of dataset A of the environmental-contour benchmark, from
github.com/virocon-organization/virocon. Hours are autocorrelated, so whole years are held out.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from mdnreg import GMCM, metrics, plot

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sea_states", type=Path, help="such as sea_state_hs_tz.csv.gz")
parser.add_argument("--output", type=Path, default=Path("output"))
options = parser.parse_args()

table = pd.read_csv(options.sea_states)
is_test = table["year"] % 3 == 0
X, X_test = table.loc[~is_test, ["hs", "tz"]], table.loc[is_test, ["hs", "tz"]]
model = GMCM(random_state=0).fit(X)
print(model.summary())

heights = pd.DataFrame({"hs": [0.5, 1.0, 2.0, 4.0], "tz": np.nan})
periods = model.conditional(heights, "tz")
print("\nThe period in s, with its 90% interval")
for row in zip(heights["hs"], periods.median(), *periods.interval(0.9), strict=True):
    print("At {} m: {:.2f} ({:.2f} to {:.2f})".format(*row))
coverage = metrics.coverage(model, X_test, target="tz")
print(f"Held-out periods inside their interval: {coverage:.3f}")


def compute_extreme_steepness(seas):
    """Return the 99% quantile of steepness, which tests the dependence as well as the margins."""
    return (2 * np.pi * seas["hs"] / (9.81 * seas["tz"] ** 2)).quantile(0.99)


simulated = pd.DataFrame(model.sample(100_000, rng=0), columns=X.columns)
independent = simulated.assign(tz=simulated["tz"].to_numpy()[::-1])
print("\nThe steepness that 1% of seas exceed")
print(f"Held out:             {compute_extreme_steepness(X_test):.4f}")
print(f"Simulated:            {compute_extreme_steepness(simulated):.4f}")
print(f"Independent margins:  {compute_extreme_steepness(independent):.4f}")

imputed = model.impute(X_test.assign(tz=np.nan))[:, 1]
is_storm = X_test["hs"] > 2
print("\nMean error in s of a missing period, in seas above 2 m")
print(f"Imputed:             {np.abs(imputed - X_test['tz'])[is_storm].mean():.2f}")
print(f"The column's median: {np.abs(X['tz'].median() - X_test['tz'])[is_storm].mean():.2f}")

figure = Figure(figsize=(13, 4), layout="constrained")
joint_ax, copula_ax, conditional_ax = figure.subplots(1, 3, width_ratios=[1, 1, 1.2])
plot.contours(model, X_test, ax=joint_ax)
plot.contours(model, X_test, scale="copula", ax=copula_ax)
plot.density_map(model, X_test, target="tz", ax=conditional_ax)
options.output.mkdir(parents=True, exist_ok=True)
figure.savefig(options.output / "sea_states.png", dpi=110)
print(f"Saved {options.output / 'sea_states.png'}")
