"""Conversion of an older format's tree to the current one, which is all that the readers know.

A step states its own constants. If it imported the package's defaults, a change to one of those
would change the predictions of old files.
"""

from typing import Any

import numpy as np

from mdnreg._persistence.record import STANDARDIZED, STANDARDIZED_NON_NEGATIVE, Fields, Record

FORMAT_1_BACKGROUND_WIDTHS = 1.0, 6.0, 36.0, 216.0
# The minimum scale of a point mass's kernel, as a fraction of the span of its target.
FORMAT_1_POINT_MASS_SCALE_FRACTION = 1e-3


def migrate_tree(tree: Fields, version: int) -> None:
    """Convert `tree` in place, from format `version` to the current format."""
    for migrate in MIGRATIONS[version - 1 :]:
        migrate(_Editor(tree))


class _Editor:
    """Modifies a JSON object that has not been validated. Errors give the field's path."""

    def __init__(self, fields: Fields, prefix: str = "") -> None:
        self._fields, self._prefix = fields, prefix

    def make_reader(self) -> Record:
        """Return a validating reader that leaves the fields in place."""
        return Record(dict(self._fields), self._prefix)

    def get_child(self, name: str) -> _Editor:
        return _Editor(self.make_reader().read_field(name, dict), f"{self._prefix}{name}.")

    def get_children(self, name: str) -> list[_Editor]:
        self.make_reader().read_records(name)
        items = enumerate(self._fields[name])
        return [_Editor(item, f"{self._prefix}{name}[{index}].") for index, item in items]

    def add_fields(self, **fields: Any) -> None:
        for name in fields.keys() & self._fields.keys():
            self.make_reader().reject_field(name, "be absent in this file's format version")
        self._fields.update(fields)

    def add_missing_fields(self, **fields: Any) -> None:
        self._fields.update(fields | self._fields)

    def rename_fields(self, **new_names: str) -> None:
        for old_name, new_name in new_names.items():
            self.add_fields(**{new_name: self.make_reader().read_field(old_name)})
            del self._fields[old_name]


def _migrate_format_1(document: _Editor) -> None:
    kind, model = document.make_reader().read_field("kind", str), document.get_child("model")
    if kind in ("MDN", "FixedKernelMDN", "GMCM", "DiffusionKDE"):
        model.get_child("parameters").add_fields(weight_type="frequency")
        model.get_child("reported").add_fields(effective_sample_size_={"float": "nan"})
        causes = "weights", "duplicates", "groups", "row order"
        model.add_fields(design_effects=dict.fromkeys(causes, 1.0))
    if kind == "MDN":
        _migrate_mdn(model)
        _migrate_ensemble(model.get_child("network"))
        model.get_child("parameters").add_fields(warm_start=False)
        model.add_fields(warm_state=None)
        model.get_child("reported").add_fields(information_gain_={"float": "nan"})
    elif kind == "FixedKernelMDN":
        _migrate_mdn(model)
        _migrate_fixed_kernel_network(model.get_child("network"))
    elif kind == "GaussianMixtureCopula":
        model.add_fields(effective_sample_size=None)
    elif kind == "GMCM":
        model.get_child("copula").add_fields(effective_sample_size=None)
        model.get_child("parameters").add_fields(bounds=None, discrete=False)
        model.get_child("parameters").add_fields(categorical_features=None, period=None)
        model.add_fields(domain=None, table=None, table_format=None, generated_rows=None)
        model.add_fields(statistics=None)
        for margin in model.get_children("margins"):
            _migrate_margin(margin)
    elif kind == "DiffusionKDE":
        model.get_child("parameters").add_missing_fields(bounds=None)
        model.get_child("parameters").add_fields(discrete=False, period=None)
        _migrate_margin(model.get_child("margin"))


def _migrate_mdn(model: _Editor) -> None:
    model.get_child("parameters").add_fields(bounds=None, discrete=False, target_transform=None)
    model.rename_fields(gappy="expects_missing")
    model.get_child("parameters").add_fields(categorical_features=None)
    model.add_fields(table=None)
    model.add_fields(extrapolation="quartic_odds", domain=None, trend=None)
    inputs = model.get_child("inputs")
    n_inputs = len(inputs.make_reader().read_floats("centres", (None,), allow_empty=True))
    inputs.rename_fields(centres="locations")
    inputs.add_fields(
        missing_variances=np.zeros(n_inputs),
        table_sizes=np.zeros(n_inputs, np.int64),
        **dict.fromkeys(("table_knots", "table_values", "table_variances"), np.empty(0)),
    )
    targets = model.get_child("targets")
    n_kernels = len(targets.make_reader().read_floats("background_weights", (None,)))
    targets.add_fields(background_widths=np.array(FORMAT_1_BACKGROUND_WIDTHS[:n_kernels]))
    for target in targets.get_children("each"):
        _migrate_target(target)
    targets.rename_fields(each="columns")


def _migrate_target(target: _Editor) -> None:
    reader = target.make_reader()
    knots = reader.read_floats("knots", (None,), STANDARDIZED)
    point_masses = reader.read_floats("atoms", (None,), allow_empty=True)
    scale = max(
        reader.read_number("step", STANDARDIZED_NON_NEGATIVE) / np.sqrt(12),
        FORMAT_1_POINT_MASS_SCALE_FRACTION * (knots[-1] - knots[0]),
    )
    target.rename_fields(origin="location", unit="scale", step="resolution", atoms="point_masses")
    target.add_fields(
        point_mass_scales=np.full(len(point_masses), scale), transform=None, is_coarse=False
    )


def _migrate_fixed_kernel_network(network: _Editor) -> None:
    network.rename_fields(centres="centers")
    # Format 1 widens no row, so the diffuse logits have no effect.
    n_kernels = len(network.make_reader().read_floats("weights", (None, None)))
    network.add_fields(diffuse_logits=np.zeros(n_kernels), is_supervised=False)


def _migrate_ensemble(ensemble: _Editor) -> None:
    for network in ensemble.get_children("members"):
        network.rename_fields(
            nodes="split_nodes",
            centre_variances="mean_variances",
            least_variances="min_variances",
            most_variances="max_variances",
        )
        network.add_fields(kernel_basis=None, skip=None, skip_variance=0.0, embeddings=None)
    indices = "columns", "encodings", "table_sizes"
    floats = "locations", "scales", "lows", "highs", "means", "gains", "missing_variances"
    floats_in_tables = "table_knots", "table_values", "table_variances"
    ensemble.add_fields(
        coordinates=dict.fromkeys(indices, np.empty(0, np.int64))
        | dict.fromkeys(floats + floats_in_tables, np.empty(0))
    )
    ensemble.rename_fields(members="networks", shares="network_weights")


def _migrate_margin(margin: _Editor) -> None:
    if margin.make_reader().read_field("kind", str) == "table":
        margin.rename_fields(
            origin="location", unit="scale", scores="latent_values", slopes="derivatives"
        )
        margin.add_fields(tails="power_law")


# The step at index i converts format i + 1 to format i + 2.
MIGRATIONS = (_migrate_format_1,)
