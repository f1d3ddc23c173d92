"""Serialization of the schema of an estimator's features."""

import math

from mdnreg._data.table.columns import Kind, parse_time_zone
from mdnreg._data.table.levels import Levels
from mdnreg._data.table.schema import FeatureSchema, TableSchema
from mdnreg._persistence.record import Fields, Record
from mdnreg._utils.arrays import Labels


def write_table_schema(schema: TableSchema) -> Fields | None:
    """Return None for the schema of a numeric array."""
    if not schema.column_labels and all(entry.kind is Kind.NUMBER for entry in schema.features):
        return None
    return {
        "features": [_write_feature(feature) for feature in schema.features],
        "column_labels": list(schema.column_labels),
    }


def _write_feature(feature: FeatureSchema) -> Fields:
    fields: Fields = {"kind": feature.kind.value}
    if feature.kind is Kind.CATEGORY:
        fields["levels"] = list(feature.levels.values)
    elif feature.kind is Kind.DATETIME:
        fields["time_zone"] = feature.time_zone
    return fields


def read_table_schema(record: Record | None, n_features: int) -> TableSchema:
    if record is None:
        return TableSchema.from_column_count(n_features)
    features = record.read_records("features")
    requirement = f"have n_features={n_features} entries; got {len(features)}"
    record.require_field(len(features) == n_features, "features", requirement)
    labels = read_labels(record, "column_labels", n_features)
    return TableSchema(tuple(map(_read_feature, features)), labels)


def read_labels(record: Record, name: str, n_columns: int) -> Labels:
    labels = record.read_field(name, list)
    is_valid = len(labels) in (0, n_columns) and all(map(is_level, labels))
    record.require_field(is_valid, name, f"be empty, or list {n_columns} numbers or strings")
    return tuple(labels)


def _read_feature(record: Record) -> FeatureSchema:
    kind = Kind(record.read_choice("kind", list(Kind)))
    if kind is Kind.CATEGORY:
        levels = record.read_field("levels", list)
        is_valid = levels and all(map(is_level, levels)) and len(set(levels)) == len(levels)
        requirement = "list one or more distinct strings, booleans or finite numbers"
        record.require_field(is_valid, "levels", requirement)
        return FeatureSchema(kind, Levels(levels))
    if kind is Kind.DATETIME:
        time_zone = record.read_field("time_zone", str, type(None))
        requirement = f"be null, a UTC offset or a known IANA time zone, not {time_zone!r:.60}"
        record.require_field(
            time_zone is None or parse_time_zone(time_zone), "time_zone", requirement
        )
        return FeatureSchema(kind, time_zone=time_zone)
    return FeatureSchema(kind)


def is_level(value: object) -> bool:
    return type(value) in (str, bool, int) or (type(value) is float and math.isfinite(value))
