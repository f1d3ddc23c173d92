"""Repeat the experiments of Hjorth and Nabney (1999), and print the results beside theirs.

The networks are the paper's: its prior, its quasi-Newton optimiser and its re-estimation
intervals. It gives no basis width, so the evidence chooses one before any method is timed.
docs/mdn-paper.md discusses the results.
"""

import argparse
import itertools
import time
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mdnreg import MDN, FixedKernelMDN, plot
from mdnreg.datasets import make_inverse_sine, make_scatterometer

METHODS = {1: "evidence", 2: "evidence_bfgs", 3: "evidence_approx", 4: "early_stopping"}
PAPER_TABLE_1 = {
    "unregularised": (15, 3, 0.00458, 0.00548, -0.98),
    "regularised": (10, 30, 0.00073, 0.00096, -1.02),
}
# Training and test NLL, by training rows and method.
PAPER_TABLE_2 = {
    (5000, 1): (0.5914, 0.9204),
    (5000, 2): (0.7483, 0.9939),
    (5000, 3): (0.4791, 0.9622),
    (5000, 4): (0.5107, 0.9334),
    (10_000, 1): (0.5829, 0.8287),
    (10_000, 3): (0.5232, 0.8239),
}


def make_paper_network(X, y, n_kernels, n_centers, seed=0, **options):
    """Return a network with the paper's settings, which stops when the loss changes by 0.0001."""
    model = FixedKernelMDN(n_kernels, n_centers, kernel_smoothness=0, random_state=seed, **options)
    model.fit(X, y)
    return model.set_params(
        basis_width=model.basis_width_,
        whiten=model.whiten_,
        solver="bfgs",
        tol=1e-4 / len(y),
        max_iter=20_000,
    )


def time_fit(model, X, y):
    start = time.perf_counter()
    model.fit(X, y)
    return time.perf_counter() - start


def compute_inverse_error(model, X, prediction):
    """Return the mean squared difference between x and f(t*), where t* is the prediction."""
    t = model.set_params(prediction=prediction).predict(X)
    return np.mean((t + 0.3 * np.sin(2 * np.pi * t) - X[:, 0]) ** 2)


def make_standard_network(units, seed=0):
    """Return section 1.1's network, which uses half of its rows for early stopping."""
    settings = {"regularization": "early_stopping", "validation_fraction": 0.5, "max_iter": 2000}
    return MDN(3, units, random_state=seed, **settings)


def add_validation_rows(train):
    extra = make_inverse_sine(len(train[1]), rng=2)
    return [np.concatenate(pair) for pair in zip(train, extra, strict=True)]


def score_inverse_sine(model, train, test):
    seconds = time_fit(model, *train)
    return {
        "training error": compute_inverse_error(model, train[0], "mode"),
        "error, highest mode": compute_inverse_error(model, test[0], "mode"),
        "error, heaviest kernel": compute_inverse_error(model, test[0], "kernel"),
        "seconds": seconds,
        "test NLL": -model.score(*test),
    }


def run_inverse_sine_experiments(train, test, seeds):
    """Run section 3.1.1 for every size and seed, and with early stopping for fixed kernels too."""
    runs = []
    for units, kernels, seed in itertools.product((5, 10, 15), (10, 30, 50), seeds):
        model = make_paper_network(*train, kernels, units, seed)
        for name, settings in {
            "regularised": {"reestimate_every": 4},
            "early stopping": {"regularization": "early_stopping", "reestimate_every": "auto"},
        }.items():
            scores = score_inverse_sine(model.set_params(**settings), train, test)
            runs.append({"model": name, "units": units, "kernels": kernels} | scores)
    for units, seed in itertools.product((5, 10, 15), seeds):
        scores = score_inverse_sine(
            make_standard_network(units, seed), add_validation_rows(train), test
        )
        runs.append({"model": "unregularised", "units": units, "kernels": 3} | scores)
    return pd.DataFrame(runs).groupby(["model", "units", "kernels"])


def print_table_1(runs, train, test):
    averages = runs.mean()
    rows = ["units", "kernels", "error, highest mode", "error, heaviest kernel", "test NLL"]
    table = pd.DataFrame(index=[*rows, "seconds"])
    for name, paper in PAPER_TABLE_1.items():
        table[f"paper, {name}"] = pd.Series(paper, rows)
        # As in the paper, each model is represented by the size with the lowest training error.
        sizes = averages.loc[name].reset_index()
        table[f"mdnreg, {name}"] = sizes.loc[sizes["training error"].idxmin()]
    for model in FixedKernelMDN(random_state=0), MDN(random_state=0):
        table[f"{type(model).__name__}()"] = pd.Series(score_inverse_sine(model, train, test))
    print_table("Table 1. The toy problem; errors are mean squares of f(t*) - x", table)
    return table.loc[["kernels", "units"]]


def check_seed_claim(runs):
    standard_deviations = runs[["test NLL", "error, highest mode"]].std().groupby("model").mean()
    print_table(
        "Claim: regularised fits vary less across seeds (standard deviation, mean over sizes)",
        standard_deviations,
    )
    is_confirmed = (standard_deviations.idxmin() == "regularised").all()
    print("It holds here." if is_confirmed else "It does not hold here on both measures.")


def fit_wind_networks(n_rows, methods):
    """Yield (method, network, training NLL, seconds), with 18 kernels and 36 centres."""
    X, y = make_scatterometer(n_rows, rng=n_rows)
    y = np.radians(y)
    template = make_paper_network(X, y, 18, 36, period=2 * np.pi)
    for method in methods:
        model = FixedKernelMDN(**template.get_params() | {"regularization": METHODS[method]})
        seconds = time_fit(model, X, y)
        yield method, model, -model.score(X, y), seconds


def print_table_2(sizes):
    X_test, y_test = make_scatterometer(19_000, rng=0)
    rows, models = {}, {}
    for n_rows in sizes:
        for method, model, training_nll, seconds in fit_wind_networks(n_rows, METHODS):
            test_nll = -model.score(X_test, np.radians(y_test))
            paper = PAPER_TABLE_2.get((n_rows, method), (np.nan, np.nan))
            rows[n_rows, f"{method} {METHODS[method]}"] = [*paper, training_nll, test_nll, seconds]
            models[n_rows, method] = model
    columns = ["paper training", "paper test", "mdnreg training", "mdnreg test", "seconds"]
    print_table(
        "Table 2. Wind direction NLL. The paper used ERS-1 measurements; this is a CMOD5.n "
        "SIMULATION,\nso compare the methods and not the levels",
        pd.DataFrame(rows, index=columns).T,
    )
    return models[sizes[0], 1]


def check_alpha_claim(sizes):
    alphas = pd.DataFrame(
        {
            n: {METHODS[m]: model.alpha_ for m, model, *_ in fit_wind_networks(n, (1, 2, 3))}
            for n in sizes
        }
    )
    print_table(
        "Claim: eq. 14 lets alpha decay on small sets (final alpha by training rows)", alphas
    )
    ratio = alphas.loc["evidence_approx", sizes[0]] / alphas.loc["evidence", sizes[0]]
    conclusion = "It holds here" if ratio < 0.1 else "It does not hold here"
    print(f"{conclusion}: on {sizes[0]} rows, eq. 14 gives {ratio:.3g} times the alpha of eq. 12.")


def print_table(title, table):
    print(f"\n{title}\n{table.to_string(float_format='{:.4g}'.format, na_rep='-')}")


def create_axes(title, **labels):
    return Figure(figsize=(5, 4.2), layout="constrained").add_subplot(title=title, **labels)


def draw_density_map(title, model, X, y):
    axes = plot.density_map(model, X, y, branches=False, ax=create_axes(title))
    axes.set(xlabel="x", ylabel="t")
    axes.images[0].colorbar.set_label("p(t | x)")
    return axes


def draw_figures(output_directory, train, unregularised, regularised, wind):
    data_ax = create_axes("Figure 2. The toy data", xlabel="x", ylabel="t")
    data_ax.plot(*train, "o", markersize=3, fillstyle="none")
    x = np.linspace(0, 1, 200)[:, None]
    mlp = MLPRegressor(
        hidden_layer_sizes=10, activation="tanh", solver="lbfgs", max_iter=5000, random_state=0
    )
    data_ax.plot(
        x,
        make_pipeline(StandardScaler(), mlp).fit(*train).predict(x),
        "k",
        label="an MLP's regression",
    )
    data_ax.legend()
    figures = {
        2: data_ax,
        3: draw_density_map("Figure 3. The unregularised network", unregularised, *train),
        4: draw_density_map("Figure 4. The regularised network", regularised, *train),
        5: plot.history(wind, "alpha", ax=create_axes("Figure 5. Alpha on simulated wind")),
    }
    output_directory.mkdir(parents=True, exist_ok=True)
    for number, axes in figures.items():
        axes.figure.savefig(output_directory / f"mdn_figure_{number}.png", dpi=110)
    print(f"\nSaved figures {', '.join(map(str, figures))} in {output_directory}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output"))
    parser.add_argument("--quick", action="store_true", help="fewer seeds and rows")
    options = parser.parse_args()
    train, test = make_inverse_sine(300, rng=0), make_inverse_sine(900, rng=1)
    runs = run_inverse_sine_experiments(train, test, range(2 if options.quick else 3))
    sizes = print_table_1(runs, train, test)
    wind = print_table_2([1000] if options.quick else [5000, 10_000])
    check_seed_claim(runs)
    check_alpha_claim([200] if options.quick else [100, 300, 1000, 5000])
    unregularised = make_standard_network(int(sizes["mdnreg, unregularised"]["units"]))
    unregularised.fit(*add_validation_rows(train))
    regularised = make_paper_network(*train, *sizes["mdnreg, regularised"].astype(int))
    regularised.set_params(reestimate_every=4).fit(*train)
    draw_figures(options.output, train, unregularised, regularised, wind)


if __name__ == "__main__":
    main()
