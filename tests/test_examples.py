"""Run each example on simulated data with a known ground truth, and on real data if available."""

import re
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread

from mdnreg.datasets import cmod5n

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run_script(tmp_path, monkeypatch, capsys):
    """Return a function that runs a script on the input `table`, and returns its stdout."""

    def run_and_capture(script, *arguments, table=None, directory="examples"):
        if table is not None:
            arguments = (tmp_path / "input.csv.gz", *arguments)
            table.to_csv(arguments[0], index=False)
        monkeypatch.setattr("sys.argv", [script, *map(str, ("--output", tmp_path, *arguments))])
        runpy.run_path(str(ROOT / directory / f"{script}.py"), run_name="__main__")
        image_paths = list(tmp_path.glob("*.png"))
        assert image_paths
        assert all(imread(path).std() > 0.05 for path in image_paths)
        return capsys.readouterr().out

    return run_and_capture


def parse_numbers(output, label):
    """Return the numbers that follow `label` on the same line of `output`."""
    line = re.search(rf"{re.escape(label)}(.*)", output)[1]
    return [float(number) for number in re.findall(r"-?\d+\.?\d*", line)]


def parse_number(output, label):
    return parse_numbers(output, label)[0]


def test_arm_kinematics(run_script):
    output = run_script("arm_kinematics", "--rows", 2000)
    assert parse_number(output, "two poses:") > 0.85
    assert parse_number(output, "the first:") < 0.02
    assert parse_number(output, "the second:") < 0.02
    assert parse_number(output, "a regression:") > 0.5


def test_scatterometer_winds(run_script, tmp_path):
    rng = np.random.default_rng(0)
    speed, bearing, track, incidence = rng.uniform([5, 0, 0, 28], [20, 360, 360, 52], (400, 4)).T
    swath_sign = rng.choice([-1, 1], 400)
    table = pd.DataFrame({"lat": track / 9, "lon": swath_sign * incidence})
    for beam, angle, incidence_offset in ("fore", 45, 10), ("mid", 90, 0), ("aft", 135, 10):
        azimuth = track + swath_sign * angle
        noise_free = 10 * np.log10(cmod5n(speed, bearing - azimuth, incidence + incidence_offset))
        table[f"s0_{beam}"], table[f"inc_{beam}"] = (
            rng.normal(noise_free, 0.2),
            incidence + incidence_offset,
        )
        table[f"azi_{beam}"] = (azimuth + 180) % 360
    output = run_script("scatterometer_winds", "--rows", 4000, table=table)
    assert parse_number(output, "first alias:") < 0.4
    assert parse_number(output, "rotated by 90:") > 3
    assert parse_number(output, "the product:") > max(0.9, parse_number(output, "the retrieval:"))
    aliases = pd.read_csv(tmp_path / "scatterometer_winds.csv")
    is_correct = (np.abs((aliases["bearing"] - bearing[aliases["row"]] + 180) % 360 - 180) < 20) & (
        np.abs(aliases["speed"] - speed[aliases["row"]]) < 2
    )
    assert is_correct.groupby(aliases["row"]).any().mean() > 0.95
    assert is_correct[aliases["rank"] == 1].mean() > 0.6


def test_scatterometer_winds_on_ascat(run_script, data):
    path = data / "conditional" / "ascat_ocean_triplets.csv.gz"
    output = run_script("scatterometer_winds", path, "--rows", 10_000)
    # A search of CMOD5.n on a fine grid gives 0.25 dB and 7.1 m/s on a sample of these cells.
    assert parse_number(output, "first alias:") < 0.3
    assert parse_number(output, "speed in m/s:") == pytest.approx(7.1, abs=0.4)


def check_quasar_output(output):
    assert parse_number(output, "90% region:") == pytest.approx(0.9, abs=0.045)
    assert parse_number(output, "several intervals:") > 0.25
    assert parse_number(output, "of a region:") < 0.7 * parse_number(output, "central interval:")


def test_quasar_redshifts(run_script):
    rng = np.random.default_rng(0)
    z = rng.uniform(0.2, 3.4, 2000)
    # The colours are periodic in redshift, with period 2.
    colours = rng.normal(0.3 * np.sin(np.pi * z[:, None] + np.arange(4)), 0.05)
    magnitudes = np.c_[rng.normal(19, 0.7, 2000), colours].cumsum(axis=1)
    table = pd.DataFrame(magnitudes, columns=[f"{band}_mag" for band in "ugriz"])
    check_quasar_output(run_script("quasar_redshifts", table=table.assign(redshift=z)))


def test_quasar_redshifts_on_sdss(run_script, data):
    output = run_script("quasar_redshifts", data / "conditional" / "sdss_quasar_photoz.csv.gz")
    check_quasar_output(output)
    assert parse_number(output, "(1 + z):") < 0.03


def check_sea_state_output(output):
    assert parse_number(output, "inside their interval:") == pytest.approx(0.9, abs=0.045)
    steepness = parse_number(output, "Held out:")
    assert parse_number(output, "Simulated:") == pytest.approx(steepness, rel=0.1)
    assert parse_number(output, "Independent margins:") > 1.5 * steepness
    assert parse_number(output, "Imputed:") < 0.7 * parse_number(output, "median:")


def test_sea_states(run_script):
    rng = np.random.default_rng(0)
    hs = rng.lognormal(0, 0.6, 3000)
    tz = 5 * np.sqrt(hs) * rng.lognormal(0, 0.1, 3000)
    output = run_script(
        "sea_states", table=pd.DataFrame({"year": np.arange(3000), "hs": hs, "tz": tz})
    )
    check_sea_state_output(output)
    expected = 5 * np.sqrt(2) * np.exp([0, -0.1645, 0.1645])
    assert parse_numbers(output, "At 2.0 m:") == pytest.approx(expected, rel=0.04)


def test_sea_states_on_buoy_data(run_script, data):
    check_sea_state_output(run_script("sea_states", data / "joint" / "sea_state_hs_tz.csv.gz"))


def test_reproducibility(run_script, tmp_path):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(5000, 2))
    scores[:1500] = 2.5 + 0.5 * scores[:1500] + rng.normal(size=(1500, 1))
    table = pd.DataFrame(1 / (1 + np.exp(scores)), columns=["first", "second"]).reset_index()
    output = run_script("reproducibility", table=table)
    assert parse_number(output, "is reproducible:") == pytest.approx(0.3, abs=0.03)
    assert parse_number(output, "that fraction:") == pytest.approx(0.8, abs=0.04)
    selected = pd.read_csv(tmp_path / "reproducibility.csv")["index"]
    assert len(selected) == parse_number(output, "rate of 5%:") > 1200
    assert np.mean(selected >= 1500) == pytest.approx(0.05, abs=0.025)


def test_reproducibility_of_microarrays(run_script, data):
    output = run_script("reproducibility", data / "joint" / "u133VsExon.csv.gz")
    assert parse_number(output, "rate of 5%:") == pytest.approx(3539, abs=10)


def test_wind_direction(run_script):
    assert parse_number(run_script("wind_direction"), "19,000 rows:") < 0.49


def test_wind_direction_on_london_data(run_script, data):
    output = run_script("wind_direction", data / "conditional" / "london_wind.csv.gz")
    assert parse_number(output[output.index("Held-out") :], "rows:") < 1.4


def test_reproduce_mdn_paper(run_script, tmp_path):
    assert run_script("reproduce_mdn_paper", "--quick").count("Claim:") == 2
    assert {path.stem[-1] for path in tmp_path.glob("*.png")} >= set("2345")


def test_reproduce_copula_paper(run_script, tmp_path):
    output = run_script("reproduce_copula_paper")
    assert parse_numbers(output, "GMCM ")[-1] > parse_numbers(output, "GMM ")[-1] + 500
    assert len(list(tmp_path.glob("*.png"))) == 2


def test_draw_images_writes_every_manual_image(run_script, tmp_path):
    run_script("draw_images", directory="docs")
    expected_names = {path.name for path in ROOT.glob("docs/images/*.png")}
    assert {path.name for path in tmp_path.glob("*.png")} == expected_names
