"""The storage keys of weight metadata, which are part of the file format."""

import json
from dataclasses import dataclass, field

import pytest

from wamcli.network.architecture import PUBLISHED_ARCHITECTURE
from wamcli.network.checkpoint import WeightSettings
from wamcli.network.stored_fields import deserialize_fields, serialize_fields


@dataclass(frozen=True)
class ExampleRecord:
    row_count: int = field(default=1, metadata={"key": "rows"})


def test_stored_fields_use_key_instead_of_field_name():
    assert serialize_fields(ExampleRecord(row_count=3)) == {"rows": 3}
    assert deserialize_fields(ExampleRecord, {"rows": 3}) == ExampleRecord(row_count=3)
    assert deserialize_fields(ExampleRecord, {}) == ExampleRecord()
    with pytest.raises(KeyError):
        deserialize_fields(ExampleRecord, {"row_count": 3})


def test_weight_metadata_keys_are_stable():
    assert json.dumps(serialize_fields(WeightSettings())) == (
        '{"coarse_threshold": 0.2, "fine_threshold": 0.1, "cosine_scale": null, "no_match_score": null, '
        '"encoder_matches": false, "stage_core_hours": {}, "pairs_seen": 0, "stage_gpu_hours": {}}'
    )
    assert json.dumps(serialize_fields(PUBLISHED_ARCHITECTURE)) == (
        '{"woven_mamba": true, "cross_attention": true, "separators": true, "geometry": true, '
        '"fixed_assignments": false, "equal_overlap": false, "summed_scans": false, '
        '"anchors": 4, "window": 8, "stages": 2}'
    )
