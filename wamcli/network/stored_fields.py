"""Serialization of dataclasses by the `metadata["key"]` of their fields, so that a rename cannot change a format."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any


def _get_field_names(record: Any) -> dict[str, str]:
    """Return the field name of each storage key of a dataclass or its instance."""
    return {record_field.metadata["key"]: record_field.name for record_field in fields(record)}


def serialize_fields(record: Any) -> dict[str, Any]:
    """Return the field values of `record` by storage key, in declaration order."""
    return {key: getattr(record, name) for key, name in _get_field_names(record).items()}


def deserialize_fields[Record](record_type: type[Record], values: Mapping[str, Any]) -> Record:
    """Build a record from `values` by storage key. Missing keys take the default; an unknown key raises KeyError."""
    field_names = _get_field_names(record_type)
    return record_type(**{field_names[key]: value for key, value in values.items()})
