"""Repeat figures 1 and 2 of Tewari, Shashanka and Giering: a GMCM beside a Gaussian mixture.

The paper's points are not public. These are simulated to be similar: 5,000 points in two modes,
made non-elliptical by skewed margins. Both models have two components, and the GMCM has the paper's
diffusion margins.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import stats
from sklearn.mixture import GaussianMixture

from mdnreg import GMCM, GaussianMixtureCopula

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", type=Path, default=Path("output"))
options = parser.parse_args()

true_copula = GaussianMixtureCopula(
    weights=[0.5, 0.5],
    means=[[0.0, 3.5], [4.5, 0.0]],
    covariances=[[[1.0, 0.8], [0.8, 1.0]], [[1.0, -0.7], [-0.7, 1.0]]],
)
u = true_copula.sample(10_000, rng=0)
X, X_test = np.split(np.c_[stats.gamma(2).ppf(u[:, 0]), stats.beta(6, 2).ppf(u[:, 1])], 2)

gmcm = GMCM(2, marginals="diffusion", random_state=0).fit(X)
gmm = GaussianMixture(2, n_init=5, random_state=0).fit(X)
grid = np.stack(np.meshgrid(*np.linspace(X.min(axis=0), X.max(axis=0), 200).T), axis=-1)
options.output.mkdir(parents=True, exist_ok=True)
print("Log-likelihood       paper    mdnreg  held out")
for number, name, model, samples, paper_result in [
    (1, "GMCM", gmcm, gmcm.sample(len(X), rng=0), -13768.5),
    (2, "GMM", gmm, gmm.sample(len(X))[0], -16524.6),
]:
    log_densities = model.score_samples(X)
    print(
        f"{name:16}{paper_result:10.1f}"
        f"{log_densities.sum():10.1f}{len(X) * model.score(X_test):10.1f}"
    )
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    data_ax, contour_ax, sample_ax = figure.subplots(1, 3, sharex=True, sharey=True)
    for axes, points, title in [
        (data_ax, X, "(a) Simulated data"),
        (contour_ax, X, f"(b) {name}: log-likelihood {log_densities.sum():.1f}"),
        (sample_ax, samples, f"(c) Samples from the {name}"),
    ]:
        axes.plot(*points.T, ".", markersize=1.5, color="grey" if axes is contour_ax else None)
        axes.set_title(title)
    grid_log_densities = model.score_samples(grid.reshape(-1, 2)).reshape(grid.shape[:2])
    levels = np.quantile(log_densities, [0.02, 0.1, 0.3, 0.5, 0.7, 0.9])
    contour_ax.contour(grid[..., 0], grid[..., 1], grid_log_densities, levels, zorder=3)
    figure.savefig(options.output / f"copula_figure_{number}.png", dpi=110)
print("The paper's data differ, so compare the differences between the models.")
print(f"Saved figures 1 and 2 in {options.output}")
