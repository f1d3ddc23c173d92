"""Select the genes whose evidence is strong in both of two experiments.

The file is a CSV with a name in its first column, and then each experiment's p-values. The
documented results use u133VsExon of the R package GMCM (Bilgrau et al. 2016), in which two kinds of
microarray test the same genes.
"""

import argparse
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from mdnreg import idr, plot

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("p_values", type=Path, help="such as u133VsExon.csv.gz")
parser.add_argument("--output", type=Path, default=Path("output"))
options = parser.parse_args()

p_values = pd.read_csv(options.p_values, index_col=0)
result = idr(p_values, higher_is_stronger=False)
is_selected = result.idr < 0.05
print(f"Genes:                             {len(p_values)}")
print(f"Fraction that is reproducible:     {1 - result.null_weight:.3f}")
print(f"Correlation within that fraction:  {result.correlation:.3f}")
print(f"Selected at a rate of 5%:          {is_selected.sum()}")
print(f"Of those, expected to be spurious: {result.local_idr[is_selected].sum():.0f}")

ranks = p_values.rank(pct=True)
# As a model-free check, compare the overlap of the top deciles with that under independence.
overlap, expected_overlap = (ranks <= 0.1).all(axis=1).sum(), len(ranks) * 0.1 ** ranks.shape[1]
print(f"In the top tenth of each:          {overlap} (by chance, {expected_overlap:.0f})")

figure = Figure(figsize=(10, 4.2), layout="constrained")
rank_ax, curve_ax = figure.subplots(1, 2, width_ratios=[1.15, 1])
first, second = ranks.columns[:2]
scatter = rank_ax.scatter(
    ranks[first], ranks[second], 3, result.local_idr, linewidths=0, vmin=0, vmax=1
)
rank_ax.set(xlabel=f"rank in {first}", ylabel=f"rank in {second}", xlim=(0, 1), ylim=(0, 1))
figure.colorbar(scatter, label="probability of being irreproducible")
plot.idr_curve(result, ax=curve_ax)
options.output.mkdir(parents=True, exist_ok=True)
figure.savefig(options.output / "reproducibility.png", dpi=110)
selected_genes = p_values.assign(local_idr=result.local_idr, idr=result.idr)[is_selected]
selected_genes.sort_values("local_idr").to_csv(options.output / "reproducibility.csv")
print(f"Saved reproducibility.png and .csv in {options.output}")
