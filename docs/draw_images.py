"""Regenerate the manual's images from simulated data."""

import argparse
import io
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

from mdnreg import GMCM, MDN, FixedKernelMDN, idr, plot
from mdnreg.datasets import make_inverse_sine, make_scatterometer
from mdnreg.distributions import JointMixture

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", type=Path, default=Path(__file__).parent / "images")
options = parser.parse_args()
options.output.mkdir(parents=True, exist_ok=True)
rng = np.random.default_rng(0)


def create_panels(*projections, size=(4.2, 3.3)):
    figure = Figure(figsize=(size[0] * len(projections), size[1]), layout="constrained")
    n_panels = len(projections)
    return [figure.add_subplot(1, n_panels, 1 + i, projection=p) for i, p in enumerate(projections)]


def save_image(name, ax, n_colors=256):
    """Save the figure of `ax` as a palette PNG, which is a third of the size of an RGB one."""
    ax.figure.savefig(buffer := io.BytesIO(), dpi=90)
    quantized = Image.open(buffer).convert("RGB").quantize(n_colors, Image.Quantize.MAXCOVERAGE)
    quantized.save(options.output / f"{name}.png", optimize=True)


readings, causes = make_inverse_sine(600, rng=0)
sine_data = pd.DataFrame({"reading": readings[:, 0]}), pd.Series(causes, name="cause")
sine_model = FixedKernelMDN(random_state=0).fit(*sine_data)

radar, bearings = make_scatterometer(3000, rng=0)
radar = pd.DataFrame(radar, columns=["fore", "mid", "aft", "incidence"]).assign(
    noise=rng.normal(size=3000)
)
bearings = pd.Series(bearings, name="wind direction")
wind_model, wind_test = MDN(period=360, random_state=0), (radar[2000:], bearings[2000:])
wind_model.fit(radar[:2000], bearings[:2000])

height, is_swell = rng.gamma(4, 0.4, 1500), rng.random(1500) < 0.3
period = np.where(is_swell, 10 + height, 4 * np.sqrt(height)) * rng.lognormal(0, 0.09, 1500)
speed = np.where(is_swell, 4, 7 * np.sqrt(height)) * rng.lognormal(0, 0.2, 1500)
seas = pd.DataFrame({"wave height": height, "wave period": period, "wind speed": speed})
gmcm = GMCM(random_state=0).fit(seas)

scores = rng.normal(size=(5000, 2))
scores[:1500] = 2 + 0.6 * scores[:1500] + rng.normal(size=(1500, 1))

aliased_row = np.nanargmax(wind_model.predict_distribution(wind_test[0]).modes().masses[:, 2])
bimodal_row = int((sine_data[0]["reading"] - 0.37).abs().argmin())
save_image(
    "density_map",
    plot.density_map(sine_model, *sine_data, ax=create_panels(None, size=(5.6, 3.8))[0]),
)

left, right = create_panels(None, "polar")
plot.density(sine_model, *sine_data, row=bimodal_row, ax=left)
save_image("density", plot.polar_density(wind_model, *wind_test, row=aliased_row, ax=right))

left, right = create_panels(None, None)
plot.pit_histogram(wind_model, *wind_test, bins=10, ax=left)
save_image("calibration", plot.coverage_curve(wind_model, *wind_test, region="hdr", ax=right))

*history_axes, relevance_ax = Figure(figsize=(8.4, 6.2), layout="constrained").subplots(2, 2).flat
for quantity, ax in zip(("log_evidence", "gamma", "alpha"), history_axes, strict=True):
    plot.history(wind_model, quantity, ax=ax)
save_image("training", plot.relevance(wind_model, ax=relevance_ax))

left, right = create_panels(None, None)
plot.contours(gmcm, seas, ax=left)
save_image("contours", plot.contours(gmcm, seas, scale="copula", ax=right), n_colors=64)
save_image("pairs", plot.pairs(gmcm, seas, ax=create_panels(None, size=(5.6, 5.2))[0]), n_colors=64)
save_image(
    "idr_curve", plot.idr_curve(idr(scores, higher_is_stronger=True), ax=create_panels(None)[0])
)

weather_rng = np.random.default_rng(1)
humidity = pd.DataFrame({"humidity": weather_rng.uniform(0, 1, 1500)})
is_wet = weather_rng.random(1500) < humidity["humidity"]
rain = (is_wet * weather_rng.gamma(4, 0.3 + humidity["humidity"])).rename("rain")
showers = pd.Series(weather_rng.poisson(0.3 + 5 * humidity["humidity"] ** 2), name="showers")
typical_row = int((humidity["humidity"] - 0.7).abs().argmin())
panels = Figure(figsize=(8.4, 6.2), layout="constrained").subplots(2, 2)
for target, (left, right) in zip((rain, showers), panels, strict=True):
    weather_model = FixedKernelMDN(random_state=0).fit(humidity, target)
    plot.density_map(weather_model, humidity, target, branches=False, ax=left)
    plot.density(weather_model, humidity, row=typical_row, ax=right)
save_image("point_masses", right)

angles = 4.5 * np.pi * np.sqrt(rng.uniform(0.01, 1, 2500))
x, y = rng.normal(angles * [np.cos(angles), np.sin(angles)], 0.5)
spiral_model = FixedKernelMDN(random_state=0).fit(pd.DataFrame({"x": x}), y)
map_ax, polar_ax, contour_ax = create_panels(None, "polar", None, size=(3.6, 3.6))
plot.density_map(
    spiral_model, pd.DataFrame({"x": x}), branches=False, cmap="magma", colorbar=False, ax=map_ax
)
plot.polar_density(wind_model, *wind_test, row=aliased_row, ax=polar_ax)
plot.contours(gmcm, seas, ax=contour_ax)
map_ax.set_title("p(y | x) with every mode")
polar_ax.set_title("Angles and their aliases")
contour_ax.set_title("Joint densities")
map_ax.figure.align_titles()
save_image("readme", map_ax)

arc = 0.1 * np.exp(1j * np.linspace(-0.8, 2.3, 40))
centers = np.r_[0.08 + 0.08j + arc, -0.08 - 0.08j - arc]
crescents = JointMixture(np.full(80, 1 / 80), np.c_[centers.real, centers.imag], 0.01)
corner_figure = Figure(figsize=(5.2, 5.2), layout="constrained")
plot.corner(crescents, names=["first parameter", "second parameter"], figure=corner_figure)
save_image("corner", corner_figure.axes[0], n_colors=64)

survey_rng = np.random.default_rng(2)
redshift = survey_rng.gamma(5, 0.3, 30_000)
redshift = pd.Series(
    redshift[survey_rng.random(30_000) < 0.7 + 0.3 * np.sin(12 * redshift)], name="redshift"
)
colour = pd.DataFrame({"colour": survey_rng.normal(redshift, 0.4)})
survey_model = MDN(random_state=0).fit(colour[::2], redshift[::2])
save_image(
    "average_density",
    plot.average_density(survey_model, colour[1::2], redshift[1::2], ax=create_panels(None)[0]),
    n_colors=64,
)
