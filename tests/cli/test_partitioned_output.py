"""`partition_by=`: the table's contents, which partitions a job replaces, and interrupted jobs."""

import datetime
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import dask.dataframe
import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pytest
from PIL import Image

import dfcm
from dfcm.outputs import partition_commit, partition_writer
from dfcm.storage import local_files
from support.helpers import fit_estimator, hash_files, make_blobs
from support.s3_objects import read_objects

X = make_blobs(600, spread=4)[0]
DAYS = ["2027-01-01", "2027-01-02", "2027-01-03"]
FRAME = pd.DataFrame(X, columns=list("abc")).assign(id=range(600), dt=np.repeat(DAYS, 200))


@pytest.fixture(scope="module")
def model():
    return fit_estimator(FRAME, m=2)


@pytest.fixture
def orders(tmp_path):
    FRAME.to_parquet(tmp_path / "orders", partition_cols=["dt"], index=False, row_group_size=50)
    return tmp_path / "orders"


@pytest.fixture
def scored(tmp_path):
    return tmp_path / "scored"


@pytest.fixture
def predict(cli, model, orders, scored, tmp_path):
    model.save(tmp_path / "model.json")

    def run_predict(*options, keys="dt", code=0):
        arguments = tmp_path / "model.json", orders, "-o", scored, "--partition-by", keys, "--json"
        return json.loads(cli("predict", *arguments, *options, code=code).stdout)

    return run_predict


def read_table(directory, depth=1):
    return duckdb.sql(f"FROM '{directory}{'/*' * depth}/*.parquet' ORDER BY id").df()


def assert_holds_each_row_once(table, model, row_count=600):
    table = table.sort_values("id")
    assert table["id"].tolist() == list(range(row_count))
    np.testing.assert_array_equal(table["label"].astype(int), model.predict(X[:row_count]))
    np.testing.assert_allclose(table["membership_1"], model.predict_proba(X[:row_count])[:, 1])


def test_duckdb_pyarrow_and_dask_read_the_table(predict, model, scored, small_blocks):
    assert predict()["n_rows"] == 600
    assert sorted(os.listdir(scored)) == [f"dt={day}" for day in DAYS]
    assert sorted(os.listdir(scored.parent)) == ["model.json", "orders", "scored"]
    arrow = pyarrow.dataset.dataset(scored, partitioning="hive").to_table().to_pandas()
    for table in (read_table(scored), arrow, dask.dataframe.read_parquet(scored).compute()):
        assert_holds_each_row_once(table, model)
        assert table.sort_values("id")["dt"].astype(str).tolist() == FRAME["dt"].tolist()


def test_a_job_replaces_exactly_its_partitions(predict, orders, scored):
    predict()
    before = hash_files(scored)
    assert predict()["already_done"]
    for file in (orders / f"dt={DAYS[1]}").iterdir():
        pd.read_parquet(file)[:50].to_parquet(file)
    assert predict("--where", f"dt={DAYS[1]}")["n_rows"] == 50
    assert read_table(scored)["id"].tolist() == [*range(250), *range(400, 600)]
    changed = {path.partition("/")[0] for path, _ in before.items() ^ hash_files(scored).items()}
    assert changed == {f"dt={DAYS[1]}"}


@pytest.mark.parametrize("keys", ["label", "dt,label"])
def test_a_label_that_lost_all_rows_leaves_no_duplicates(predict, model, scored, keys):
    assert predict("--min-membership", 0.7, keys=keys)["n_rows_unlabelled"]
    predict(keys=keys)
    assert_holds_each_row_once(read_table(scored, keys.count(",") + 1), model)


def test_label_partitions_of_another_input_stay(model, scored, caplog):
    model.write(FRAME, scored, partition_by="label")
    model.write(
        FRAME[model.predict(X) == 0][:5].reset_index(drop=True), scored, partition_by="label"
    )
    expected = [5, *np.bincount(model.predict(X))[1:]]
    assert np.bincount(read_table(scored)["label"]).tolist() == expected
    assert "Replaced 'label=0', which held the rows of another input" in caplog.text


def test_partitions_with_other_columns_cause_a_warning(predict, caplog):
    predict("--where", f"dt={DAYS[0]}")
    predict("--where", f"dt={DAYS[1]}")
    assert "differ" not in caplog.text
    predict("--where", f"dt={DAYS[2]}", "--include", "distance")
    assert "differ in the columns 'distance'" in caplog.text


def test_a_text_table_is_partitioned_by_a_column_that_is_not_kept(model, scored, tmp_path):
    FRAME.assign(key=["01", "1"] * 300).to_csv(tmp_path / "in.csv", index=False)
    model.write(tmp_path / "in.csv", scored, partition_by="key")
    assert sorted(os.listdir(scored)) == ["key=01", "key=1"]
    assert_holds_each_row_once(read_table(scored), model)


def test_an_empty_day_is_no_error(predict, model, orders, scored):
    (orders / "dt=2027-01-04").mkdir()
    FRAME[:0].drop(columns="dt").to_parquet(orders / "dt=2027-01-04" / "0.parquet", index=False)
    for day in ("2027-01-04", "2027-01-05"):
        summary = predict("--where", f"dt={day}", "--fail-on-drift")
        assert (summary["n_rows"], summary["drifted"], summary["status"]) == (0, False, "done")
    model.write(dfcm.open_data(orders, where="dt=2027-01-04"), scored, partition_by="dt")
    assert sorted(os.listdir(scored.parent)) == ["model.json", "orders"]
    predict("--where", "day=2027-01-05", code=2)


def test_partition_values_are_escaped(model, scored):
    values = ["../x", "a/b", "a\\b", "=", "%", "%2F", "", " ", "Zürich 東京", "a", "A", "a+b", "*"]
    values += ["..", "x.csv", "NULL", "line\n", None]
    frame = FRAME[: len(values)].assign(key=values)
    model.write(frame, scored, partition_by="key")
    assert os.listdir(scored.parent) == ["scored"]
    assert len(os.listdir(scored)) == len(values)
    arrow = pyarrow.dataset.dataset(scored, partitioning="hive").to_table().sort_by("id")
    assert arrow["key"].to_pylist() == values
    rows = duckdb.sql(f"SELECT key FROM '{scored}/*/*.parquet' ORDER BY id").fetchall()
    assert [key for (key,) in rows] == values
    assert dfcm.open_data(scored, ["membership_0"], where={"key": "a/b"}).shape == (1,)


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array([1.0, np.nan, None]), ["1", "__HIVE_DEFAULT_PARTITION__"]),
        (pa.array([True, False, True]), ["false", "true"]),
        (pa.array([datetime.date(2027, 1, 2)] * 3), ["2027-01-02"]),
        (pa.array(["b", None, "b"]).dictionary_encode(), ["__HIVE_DEFAULT_PARTITION__", "b"]),
    ],
)
def test_partition_values_of_each_type(model, scored, column, expected):
    model.write(pa.table(FRAME[:3]).append_column("key", column), scored, partition_by="key")
    assert sorted(os.listdir(scored)) == [f"key={text}" for text in expected]
    assert_holds_each_row_once(read_table(scored), model, 3)


def test_rows_without_a_key_get_their_index(model, scored, small_blocks):
    named = fit_estimator(X, m=2).set_cluster_names(["a", "b/c", "d"])
    named.write(X, scored, partition_by="label_name")
    table = pd.read_parquet(scored).rename(columns={"row": "id"})
    assert_holds_each_row_once(table, model)
    assert table["label_name"].tolist() == [named.cluster_names_[j] for j in table["label"]]


def test_interleaved_partitions_are_merged_on_a_cluster(
    model, scored, tmp_path, small_blocks, cluster
):
    FRAME.assign(key=FRAME["id"] % 20).to_parquet(tmp_path / "in.parquet", row_group_size=60)
    model.write(tmp_path / "in.parquet", scored, partition_by="key")
    assert len(list(scored.glob("*/*.parquet"))) == 20
    assert_holds_each_row_once(table := read_table(scored), model)
    assert (table["key"] == table["id"] % 20).all()


def test_runs_and_merges_are_limited_in_size(model, scored, monkeypatch, small_blocks):
    monkeypatch.setattr(partition_writer, "_RUN_BYTES", 2000)
    model.write(FRAME.assign(key=FRAME["id"] % 3), scored, partition_by="key")
    assert len(list(scored.glob("*/*.parquet"))) > 3
    assert_holds_each_row_once(read_table(scored), model)


def test_a_grouped_model_writes_partitions(orders, scored):
    grouped = dfcm.GroupedFuzzyCMeans(3, group_by="dt", m=2, random_state=0).fit(orders)
    grouped.write(orders, scored, partition_by=["dt", "label"])
    assert read_table(scored, 2)["label"].tolist() == grouped.predict(FRAME).tolist()


def test_unsupported_requests_are_refused(model, scored, monkeypatch):
    frame = FRAME.assign(long="x" * 300, lists=[["x"]] * 600, _hidden="x")
    monkeypatch.setattr(partition_writer, "MAX_PARTITIONS", 100)
    messages = {"id": "over 100", "long": "255 bytes", "lists": "needs text", "_hidden": "Rename"}
    for key in (*messages, "membership_0", "label_name", "absent"):
        with pytest.raises(dfcm.InputError, match=messages.get(key, "Choose from")):
            model.write(frame, scored, partition_by=key)
    for data, target in ((X.reshape(20, 30, 3), scored), (X, scored.with_suffix(".csv"))):
        with pytest.raises(dfcm.InputError, match="cannot take"):
            model.write(data, target, partition_by="label")
    assert not os.listdir(scored.parent)


def test_a_collection_of_images_is_refused(scored, tmp_path):
    for name in ("a.png", "b.png"):
        Image.new("RGB", (4, 4)).save(tmp_path / name)
    images = dfcm.open_data(tmp_path / "*.png", combine="samples")
    with pytest.raises(dfcm.InputError, match="partition_by"):
        fit_estimator(X).write(images, scored, partition_by="label")


def test_other_keys_foreign_data_and_edits_are_refused(predict, cli, orders, scored, tmp_path):
    predict()
    for keys in ("label", "dt,label"):
        assert "not part of a table" in predict("--overwrite", keys=keys, code=2)["error"]
    edited = scored / f"dt={DAYS[2]}" / "part-00000.parquet"
    pd.read_parquet(edited)[:5].to_parquet(edited)
    before = hash_files(scored)
    assert "has changed" in predict("--top", 1, code=2)["error"]
    assert hash_files(scored) == before
    predict("--overwrite")
    edited.write_bytes(b"")
    assert not predict()["already_done"]
    FRAME.to_parquet(edited.with_name("spark.parquet"))
    assert "even --overwrite" in predict("--overwrite", code=2)["error"]
    options = "-o", orders, "--partition-by", "dt", "--overwrite"
    assert "the input" in cli("predict", tmp_path / "model.json", orders, *options, code=2).output


def test_case_insensitive_file_system_is_refused(model, scored, monkeypatch):
    model.write(FRAME.assign(key="a"), scored, partition_by="key")
    exists = dfcm.storage.location.Location.exists
    monkeypatch.setattr(
        "dfcm.storage.location.Location.exists", lambda self: self.name == "PLAN" or exists(self)
    )
    with pytest.raises(dfcm.InputError, match="ignores case"):
        model.write(FRAME.assign(key="A"), scored, partition_by="key")


def fail_at_call(monkeypatch, owner, name, call_number):
    """Make the `call_number`th and later calls raise. Returns the list of all calls."""
    function, calls = getattr(owner, name), []

    def call_or_fail(*arguments):
        calls.append(arguments)
        if len(calls) >= call_number:
            raise OSError("injected failure")
        return function(*arguments)

    monkeypatch.setattr(owner, name, call_or_fail)
    return calls


def test_an_interrupted_job_resumes(predict, model, scored, monkeypatch, small_blocks):
    writer = partition_writer.PartitionWriter
    with monkeypatch.context() as patch:
        fail_at_call(patch, writer, "open_block", 3)
        predict("--threads", 1, code=5)
    assert not scored.exists()
    calls = fail_at_call(monkeypatch, writer, "open_block", np.inf)
    assert sum(predict()["cluster_sizes"]) == 600
    assert min(index for _, index, _ in calls) == 2
    assert_holds_each_row_once(read_table(scored), model)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_an_interrupted_commit_leaves_whole_partitions(
    predict, model, scored, monkeypatch, small_blocks, can_exchange
):
    if not can_exchange:
        monkeypatch.setattr(local_files, "try_exchange_paths", lambda *_: False)
    predict("--min-membership", 1)
    with monkeypatch.context() as patch:
        fail_at_call(patch, partition_commit.PartitionReplacement, "run", 2)
        predict(code=5)
    is_new = read_table(scored).assign(is_new=lambda table: table["label"] >= 0)
    assert sorted(is_new.groupby("dt")["is_new"].sum()) == [0, 0, 200]
    predict()
    assert_holds_each_row_once(read_table(scored), model)


def test_two_jobs_write_at_once(model, orders, scored, monkeypatch):
    barrier, merge = threading.Barrier(2), partition_writer.PartitionWriter.merge_spills

    def merge_together(*arguments):
        barrier.wait(timeout=60)
        return merge(*arguments)

    monkeypatch.setattr(partition_writer.PartitionWriter, "merge_spills", merge_together)
    sources = [dfcm.open_data(orders, where=f"dt{sign}{DAYS[1]}") for sign in ("<=", ">=")]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda source: model.write(source, scored, partition_by="dt"), sources))
    assert_holds_each_row_once(read_table(scored), model)


def test_an_interrupted_copy_on_s3_is_repaired_by_any_job(model, s3, tmp_path, monkeypatch):
    url, frame = f"{s3.url}/scored", FRAME.assign(key=["a/b", "c", "d"] * 200)
    model.write(frame, url, storage_options=s3.options, partition_by="key", min_membership=1)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="injected"):
        fail_at_call(patch, partition_commit, "move_file", 1)
        model.write(frame[::3], url, storage_options=s3.options, partition_by="key")
    assert s3.fs.exists(f"{url}/key=a%2Fb/_PENDING")
    assert not s3.fs.exists(f"{url}/key=a%2Fb/_SUCCESS")
    model.write(frame, url, storage_options=s3.options, partition_by="key")
    names = {path.rpartition("/")[2] for path in read_objects(s3.url.removeprefix("s3://"))}
    assert names == {"_SUCCESS", "part-00000.parquet"}
    assert_holds_each_row_once(pd.read_parquet(url, storage_options=s3.options), model)


def test_two_jobs_on_one_partition_without_locks_leave_no_marker(model, tmp_path, monkeypatch):
    url, move_file = f"memory://{tmp_path.name}/scored", partition_commit.move_file

    def move_after_another_job(*arguments):
        monkeypatch.undo()
        model.write(FRAME[:10], url, partition_by="dt")
        move_file(*arguments)

    monkeypatch.setattr(partition_commit, "move_file", move_after_another_job)
    with pytest.raises(dfcm.OutputExistsError, match="at the same time"):
        model.write(FRAME[:20], url, partition_by="dt")
    assert not dfcm.storage.location.Location.from_path(f"{url}/dt={DAYS[0]}/_SUCCESS").exists()
    model.write(FRAME[:30], url, partition_by="dt")
    assert_holds_each_row_once(pd.read_parquet(url), model, 30)
