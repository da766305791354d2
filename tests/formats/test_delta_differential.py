"""Differential tests of the Delta reader's rows and types against deltalake's scan."""

import base64
import datetime
import decimal
import json
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, Field, WriterProperties, write_deltalake
from numpy.testing import assert_allclose, assert_array_equal

import dfcm
from dfcm.sources import file_listing
from dfcm.sources.options import ReadOptions
from dfcm.storage.location import Location
from support.helpers import fit_estimator, make_blobs

pytestmark = pytest.mark.usefixtures("small_blocks")

PARTITION_VALUES = [
    None,
    ["01", "1", "a b/c=%20é"],
    [-1, 7, None],
    [True, False],
    [datetime.date(2024, 1, 1), datetime.date(1999, 12, 31)],
    [datetime.datetime(2024, 1, 1, hour, 4, 5, 6, datetime.UTC) for hour in (3, 15)],
    [decimal.Decimal("1.50"), decimal.Decimal("20.25")],
    [0.5, 2.0],
]
DELETION_VECTORS = {"delta.enableDeletionVectors": "true"}
MODEL = fit_estimator(pa.table(list(make_blobs(d=2)[0].T), ["a", "b"]))


def generate_rows(rng, row_count=90, partition_values=None):
    columns = {
        "id": rng.integers(2**62, size=row_count),
        "a": rng.normal(0, 5, row_count),
        "b": pa.array(rng.normal(0, 5, row_count), mask=rng.random(row_count) < 0.1),
        "c": rng.integers(100, size=row_count, dtype=np.int16),
        "nested": [{"text": str(n), "items": [{"n": n}]} for n in range(row_count)],
    }
    if partition_values:
        indices = rng.integers(len(partition_values), size=row_count)
        columns["part"] = pa.array(partition_values).take(indices)
    return pa.table(columns)


def read_log_actions(directory, action_name):
    commits = sorted(Path(directory, "_delta_log").glob("*.json"))
    actions = (json.loads(line) for commit in commits for line in commit.read_text().splitlines())
    return [action[action_name] for action in actions if action_name in action]


def commit_actions(directory, *actions):
    commit = Path(directory, f"_delta_log/{DeltaTable(directory).version() + 1:020}.json")
    commit.write_text("\n".join(map(json.dumps, actions)))


def edit_schema(directory, edit_fields):
    metadata = read_log_actions(directory, "metaData")[-1]
    schema = json.loads(metadata["schemaString"])
    schema["fields"] = edit_fields(schema["fields"])
    commit_actions(directory, {"metaData": metadata | {"schemaString": json.dumps(schema)}})


def add_deletion_vector(directory, select_indices):
    """Delete rows of the largest file with an inline roaring bitmap, as Spark does."""
    files = pa.table(DeltaTable(directory).get_add_actions()).to_pylist()
    largest = max(files, key=lambda file: file["num_records"])
    add_actions = read_log_actions(directory, "add")
    added = [action for action in add_actions if action["path"] == largest["path"]][-1]
    indices = sorted(select_indices(largest["num_records"]))
    count = len(indices)
    bitmap = struct.pack(
        f"<IQIIIHHI{count}H", 1681511377, 1, 0, 12346, 1, 0, count - 1, 16, *indices
    )
    encoded = base64.z85encode(bitmap + bytes(-len(bitmap) % 4)).decode()
    vector = {
        "storageType": "i",
        "pathOrInlineDv": encoded,
        "sizeInBytes": len(bitmap),
        "cardinality": count,
    }
    removed = {
        "path": added["path"],
        "dataChange": True,
        "deletionVector": added.get("deletionVector"),
    }
    commit_actions(directory, {"remove": removed}, {"add": added | {"deletionVector": vector}})


def write_random_table(directory, seed):
    rng = np.random.default_rng(seed)
    partition_values = PARTITION_VALUES[seed % len(PARTITION_VALUES)]
    mapping_mode = [None, "name", "id"][seed % 3]
    properties = {"writer_properties": WriterProperties(max_row_group_size=8)}
    write_deltalake(
        directory,
        generate_rows(rng, 90, partition_values),
        partition_by="part" if partition_values else None,
        configuration=DELETION_VECTORS
        | ({"delta.columnMapping.mode": mapping_mode} if mapping_mode else {}),
        **properties,
    )
    for operation in rng.choice(["append", "append", "overwrite", "delete"], 3):
        if operation == "delete":
            DeltaTable(directory).delete(f"c % 5 = {rng.integers(5)}", **properties)
        else:
            rows = generate_rows(rng, 90, partition_values)
            write_deltalake(directory, rows, mode=operation, **properties)
    if rng.random() < 0.7:  # all of the second row group, and scattered rows
        add_deletion_vector(directory, lambda count: {*range(8, 16), *rng.integers(count, size=5)})
    if mapping_mode:  # the physical column names are unchanged
        swapped = {"a": "b", "b": "a"}
        edit_schema(
            directory,
            lambda fields: [f | {"name": swapped.get(f["name"], f["name"])} for f in fields],
        )
    elif rng.random() < 0.7:
        DeltaTable(directory).alter.add_columns(Field("added", "double"))
        rows = generate_rows(rng, 9, partition_values).append_column("added", [np.ones(9) / 2])
        write_deltalake(directory, rows, mode="append")
    if rng.random() < 0.5:
        edit_schema(directory, lambda fields: [field for field in fields if field["name"] != "c"])
    return partition_values


def assert_rows_equal(source, expected, output, **options):
    data = dfcm.open_data(source, keep="*", **options)
    MODEL.write(data, output)
    actual, expected = pq.read_table(output).sort_by("id"), expected.sort_by("id")
    assert set(actual.column_names) == {
        *expected.column_names,
        "label",
        "membership_0",
        "membership_1",
        "membership_2",
    }
    assert actual.select(expected.column_names).to_pylist() == expected.to_pylist()
    assert [actual[name].type for name in expected.column_names] == expected.schema.types
    assert_array_equal(actual["label"], MODEL.predict(expected))
    assert_allclose(actual["membership_0"], MODEL.predict_proba(expected)[:, 0])


def scan_table(table):
    return pa.table(table.scan()).cast(pa.schema(table.schema().to_arrow()))


@pytest.mark.parametrize("seed", range(12))
def test_rows_and_types_equal_the_deltalake_scan(tmp_path, seed):
    directory = tmp_path / "my table"
    partition_values = write_random_table(directory, seed)
    table = DeltaTable(directory)
    expected = scan_table(table)
    assert_rows_equal(directory, expected, tmp_path / "path.parquet")
    older_version = DeltaTable(directory, version=seed % (table.version() + 1))
    assert_rows_equal(older_version, scan_table(older_version), tmp_path / "opened.parquet")
    if partition_values:
        selected = expected.filter([v == partition_values[0] for v in expected["part"].to_pylist()])
        where = {"part": partition_values[0]}
        assert_rows_equal(table, selected, tmp_path / "where.parquet", where=where)


def test_dropped_column_is_not_a_feature(tmp_path):
    write_deltalake(tmp_path, generate_rows(np.random.default_rng(0)))
    edit_schema(tmp_path, lambda fields: [field for field in fields if field["name"] != "c"])
    assert dfcm.open_data(tmp_path).features == ["a", "b"]


def test_deletion_vector_invalidates_completed_output(tmp_path):
    directory, output = tmp_path / "table", tmp_path / "scored.parquet"
    write_deltalake(
        directory, generate_rows(np.random.default_rng(0)), configuration=DELETION_VECTORS
    )
    MODEL.write(directory, output)
    add_deletion_vector(directory, lambda count: range(4))
    MODEL.write(directory, output, overwrite=True)
    assert pq.read_table(output).num_rows == 86


def test_table_with_all_rows_deleted_raises_input_error(tmp_path):
    write_deltalake(tmp_path, generate_rows(np.random.default_rng(0)))
    DeltaTable(tmp_path).delete()
    with pytest.raises(dfcm.InputError, match="has no rows"):
        fit_estimator(tmp_path)


def test_unknown_reader_feature_raises_input_error(tmp_path):
    write_deltalake(tmp_path, generate_rows(np.random.default_rng(0)))
    features = {"readerFeatures": ["futureFeature"], "writerFeatures": ["futureFeature"]}
    commit_actions(
        tmp_path, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7} | features}
    )
    with pytest.raises(dfcm.InputError, match="futureFeature"):
        dfcm.open_data(tmp_path)


def test_s3_table_uses_endpoint_from_client_kwargs(tmp_path, s3):
    endpoint = s3.options["endpoint_url"]
    client_kwargs = {"endpoint_url": endpoint, "region_name": "eu-west-3"}
    storage_options = {"key": "k", "secret": "s", "token": None, "client_kwargs": client_kwargs}
    root = Location.from_path(f"{s3.url}/table", storage_options)
    # Checked before any read, so that a missing endpoint cannot cause a request to AWS.
    assert file_listing._get_delta_storage_options(
        root, ReadOptions(storage_options=storage_options)
    ) == {
        "AWS_ACCESS_KEY_ID": "k",
        "AWS_SECRET_ACCESS_KEY": "s",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_REGION": "eu-west-3",
        "AWS_ALLOW_HTTP": "true",
    }
    write_random_table(tmp_path / "table", 1)
    s3.fs.put(str(tmp_path / "table"), root.path, recursive=True)
    expected, output = scan_table(DeltaTable(tmp_path / "table")), tmp_path / "scored.parquet"
    assert_rows_equal(repr(root), expected, output, storage_options=storage_options)


def test_workers_read_the_table(tmp_path, cluster):
    write_random_table(tmp_path / "table", 1)
    expected = scan_table(DeltaTable(tmp_path / "table"))
    assert_rows_equal(tmp_path / "table", expected, tmp_path / "scored.parquet")
