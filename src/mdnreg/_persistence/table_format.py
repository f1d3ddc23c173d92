"""Serialization of the library and the dtypes in which a GMCM returns rows."""

from mdnreg._data.table.columns import Kind, to_level
from mdnreg._data.table.formats import LIBRARIES, ColumnFormat, TableFormat
from mdnreg._data.table.identifiers import IDENTIFIER_PATTERN
from mdnreg._data.table.schema import FeatureSchema, TableSchema
from mdnreg._persistence.record import Fields, Record
from mdnreg._persistence.table_schema import is_level


def write_table_format(table_format: TableFormat) -> Fields | None:
    """Return None for the format of a numeric array."""
    if table_format == TableFormat.from_column_count(len(table_format.columns)):
        return None
    columns = [
        {
            "dtype": form.dtype,
            "arguments": list(form.arguments),
            "categories": list(dict.fromkeys(map(to_level, form.categories))),
            "first_identifier": form.first_identifier,
        }
        for form in table_format.columns
    ]
    return {"library": table_format.library, "columns": columns}


def read_table_format(parent: Record, name: str, schema: TableSchema) -> TableFormat:
    n_columns = len(schema.features)
    if (record := parent.read_optional_record(name)) is None:
        has_identifiers = any(feature.kind is Kind.IDENTIFIER for feature in schema.features)
        parent.require_field(not has_identifiers, name, "describe the column of identifiers")
        return TableFormat.from_column_count(n_columns)
    columns = record.read_records("columns")
    requirement = f"have n_features={n_columns} entries; got {len(columns)}"
    record.require_field(len(columns) == n_columns, "columns", requirement)
    forms = tuple(map(_read_column_format, columns, schema.features, strict=True))
    return TableFormat(record.read_choice("library", LIBRARIES), forms)


def _read_column_format(record: Record, feature: FeatureSchema) -> ColumnFormat:
    arguments = record.read_field("arguments", list)
    is_valid = all(argument is None or is_level(argument) for argument in arguments)
    record.require_field(is_valid, "arguments", "list strings, booleans, finite numbers or nulls")
    categories = record.read_field("categories", list)
    is_valid = all(map(is_level, categories)) and len(set(categories)) == len(categories)
    record.require_field(is_valid, "categories", "list distinct strings, booleans or numbers")
    types = (int, str) if feature.kind is Kind.IDENTIFIER else (type(None),)
    first = record.read_field("first_identifier", *types)
    is_valid = not isinstance(first, str) or bool(IDENTIFIER_PATTERN.fullmatch(first))
    record.require_field(is_valid, "first_identifier", f"match {IDENTIFIER_PATTERN.pattern}")
    return ColumnFormat(record.read_field("dtype", str), tuple(arguments), tuple(categories), first)
