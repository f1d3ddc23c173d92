import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.exceptions import ConvergenceWarning

from mdnreg import GMCM, MDN, DiffusionKDE, FixedKernelMDN


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"noise": rng.normal(size=200), "signal": rng.normal(size=200)})
    table["speed"] = np.exp(table["signal"] + rng.normal(0, 0.3, 200))
    table["heading"] = np.round(60 * table["signal"] + rng.normal(0, 20, 200), -1)
    return table


def parse_summary(model):
    """Return the title, and a dict from each label to its text."""
    title, *lines = model.summary().partition("\nCentres")[0].splitlines()
    return title, {line.split("  ")[1]: line.split("  ")[-1].strip() for line in lines}


def test_summary_with_integer_column_labels(table):
    X = table[["speed", "heading"]].set_axis([10, 20], axis=1)
    model = FixedKernelMDN(6, 3, period={20: 360}, random_state=0).fit(table[["signal"]], X)
    assert parse_summary(model)[1]["Period"] == "360 for y1"
    model = GMCM(1, marginals={10: stats.lognorm}, random_state=0).fit(X)
    assert parse_summary(model)[1]["Margins"] == "1 adaptive, 1 lognorm"


def test_mdn_summary(table):
    model = MDN(3, 8, n_networks=2, period={"heading": 360}, random_state=0)
    title, lines = parse_summary(model.fit(table[["noise", "signal"]], table[["speed", "heading"]]))
    assert title == "MDN of speed, heading given noise, signal"
    assert lines["Networks"] == "2, with 3 kernels and hidden layers of 8"
    assert (lines["Period"], lines["Rounding"]) == ("360 for heading", "10 for heading")
    assert lines["Relevance"].startswith("signal")
    assert lines["Weights"].endswith(f"the data determine {model.gamma_:.0f}")
    assert model.gamma_ < min(model.n_weights_)
    assert lines["Fit"].startswith("converged")
    assert repr(model.summary()) == str(model.summary())


def test_refit_on_arrays_resets_column_names(table):
    model = FixedKernelMDN(10, 5, kernel_smoothness=0, random_state=0)
    title, lines = parse_summary(model.fit(table[["signal"]], table["speed"]))
    assert title == "FixedKernelMDN of speed given signal"
    assert lines["Weights"].startswith(f"{10 * (5 + 1)}, of which")
    model.fit(table[["signal"]].to_numpy(), table["speed"].to_numpy())
    assert parse_summary(model)[0] == "FixedKernelMDN of y given x0"


def test_summary_reports_reaching_max_iter(table):
    model = FixedKernelMDN(10, 5, regularization="early_stopping", max_iter=2, random_state=0)
    with pytest.warns(ConvergenceWarning):
        model.fit(table[["signal"]], table["speed"])
    assert parse_summary(model)[1]["Fit"].startswith("NOT converged after 2 steps")
    assert "nan" not in model.summary()


def test_gmcm_summary_reports_selected_margins(table):
    rng = np.random.default_rng(0)
    clusters = rng.normal(size=(1000, 3)) + 4 * rng.integers(2, size=(1000, 1))
    assert (
        "plain Gaussian mixture" in parse_summary(GMCM(random_state=0).fit(clusters))[1]["Margins"]
    )
    model = GMCM(marginals={"speed": stats.lognorm}, random_state=0)
    assert (
        parse_summary(model.fit(table[["signal", "speed"]]))[1]["Margins"]
        == "1 adaptive, 1 lognorm"
    )


def test_diffusion_kde_summary(table):
    model = DiffusionKDE(bounds=(0, None)).fit(table[["speed"]])
    title, lines = parse_summary(model)
    assert title == "DiffusionKDE of speed"
    assert lines["Smoothing"] == f"one bandwidth, {model.bandwidth_:.3g}"
    assert lines["Support"] == "0 to inf"


def test_summary_lists_point_masses(table):
    rain = table["speed"].where(table["noise"] > 0, 0)
    model = FixedKernelMDN(10, 5, random_state=0).fit(table[["signal"]], rain)
    assert [values.tolist() for values in model.point_masses_] == [[0]]
    assert parse_summary(model)[1]["Point masses"] == "0"


def test_summary_describes_each_target(table):
    y = pd.DataFrame(
        {
            "visits": np.random.default_rng(0).poisson(table["speed"]),
            "rain": table["speed"].where(table["noise"] > 0, 0),
            "level": table["signal"] + table["noise"],
        }
    )
    model = MDN(2, 4, n_networks=1, bounds={"rain": (0, 100)}, random_state=0)
    lines = parse_summary(model.fit(table[["signal"]], y))[1]
    assert lines["Bounds"] == "0 to inf (inferred) for visits, 0 to 100 (given) for rain"
    assert lines["Discrete"] == "in steps of 1 for visits"
    assert lines["Point masses"] == "0 for rain"
    assert lines["Transform"] == "to a latent scale for visits, to a latent scale for rain"
    assert "Rounding" not in lines
    assert (
        parse_summary(model.set_params(bounds="auto").fit(table[["signal"]], y["level"]))[1][
            "Transform"
        ]
        == "none"
    )
