"""Find every pose that puts the hand of a two-link arm on a given point.

Each point has two poses, elbow up and elbow down. Least squares averages them, and so misses the
point. The data are simulated.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.neighbors import KNeighborsRegressor

from mdnreg import MDN, plot

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=10_000, help="poses to train on")
parser.add_argument("--output", type=Path, default=Path("output"))
options = parser.parse_args()

UPPER_ARM_LENGTH, FOREARM_LENGTH, NOISE_SCALE = 1.0, 0.7, 0.01
rng = np.random.default_rng(0)


def compute_joint_positions(poses):
    """Return the shoulder, elbow and hand as complex numbers, for (..., 2) angles in degrees."""
    links = [UPPER_ARM_LENGTH, FOREARM_LENGTH] * np.exp(1j * np.radians(np.cumsum(poses, axis=-1)))
    return np.cumsum(np.insert(links, 0, 0, axis=-1), axis=-1)


def simulate_poses(n_rows):
    poses = pd.DataFrame(rng.uniform(0, 360, (n_rows, 2)), columns=["shoulder", "elbow"])
    hand = compute_joint_positions(poses.to_numpy())[:, -1]
    measured = rng.normal([hand.real, hand.imag], NOISE_SCALE).T
    return pd.DataFrame(measured, columns=["x", "y"]), poses


X, poses = simulate_poses(options.rows)
model = MDN(period=360, random_state=0).fit(X, poses)
print(model.summary())

# Validate each predicted pose with the forward model, by the hand's distance from its goal.
points, _ = simulate_poses(1000)
goals = (points["x"] + 1j * points["y"]).to_numpy()
predicted_poses, masses = model.predict_distribution(points).modes(min_mass=0.1)
errors = np.abs(compute_joint_positions(predicted_poses)[..., -1] - goals[:, None])
regression_poses = KNeighborsRegressor(30).fit(X, poses).predict(points)
print(f"\nPoints with two poses:        {np.mean((masses > 0).sum(axis=1) == 2):.3f}")
print(f"Median error of the first:    {np.median(errors[:, 0]):.3f} (sensor noise {NOISE_SCALE})")
print(f"Median error of the second:   {np.nanmedian(errors[:, 1]):.3f}")
regression_errors = np.abs(compute_joint_positions(regression_poses)[:, -1] - goals)
print(f"Median error of a regression: {np.median(regression_errors):.3f}")

figure = Figure(figsize=(10, 4.4), layout="constrained")
pose_ax, elbow_ax = figure.subplots(1, 2)
example_points = pd.DataFrame({"x": [1.2, -0.9, -0.2], "y": [0.6, 0.7, -1.4]})
for index, pair in enumerate(
    compute_joint_positions(model.predict_distribution(example_points).modes(0.1).locations)
):
    for pose, style in zip(pair, ("o-", "o:"), strict=False):
        pose_ax.plot(pose.real, pose.imag, style, color=f"C{index}", linewidth=3)
pose_ax.plot(example_points["x"], example_points["y"], "k+", markersize=18)
pose_ax.set(aspect="equal", xlabel="x", ylabel="y", title="Both poses for three points")
line = pd.DataFrame(
    {"x": [UPPER_ARM_LENGTH - FOREARM_LENGTH, UPPER_ARM_LENGTH + FOREARM_LENGTH], "y": 0.0}
)
plot.density_map(model, line, feature="x", target="elbow", row=0, ax=elbow_ax)
elbow_ax.set_title("The elbow as the hand moves along y = 0")
options.output.mkdir(parents=True, exist_ok=True)
figure.savefig(options.output / "arm_kinematics.png", dpi=110)
print(f"Saved {options.output / 'arm_kinematics.png'}")
