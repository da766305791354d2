"""One model for each group: it equals a separate fit, from passes that all groups share."""

import datetime
import json
import pickle
from pathlib import Path

import dask.dataframe
import duckdb
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import dfcm
from dfcm import GroupedFuzzyCMeans, InputError
from dfcm.dataflow import thread_executor
from dfcm.engine import driver, grouped_driver, statistics_pass
from dfcm.sources.table import grouping, parquet_reader
from support.helpers import fit_estimator, make_blobs, record_calls

FEATURES = ["a", "b"]


def make_frame(sizes, seed=0):
    """Interleaved groups with their own centers. The second group's `b` has another unit."""
    frames = [
        pd.DataFrame(make_blobs(size, 2, seed=index)[0], columns=FEATURES).assign(shop=value)
        for index, (value, size) in enumerate(sizes.items())
    ]
    frames[1]["b"] *= 1000
    return pd.concat(frames).sample(frac=1, random_state=seed).reset_index(drop=True)


FRAME = make_frame({"north": 900, "<b>o'k": 600, "tiny": 2, None: 5})


def fit_groups(X=FRAME, sample_weight=None, **parameters):
    defaults = {"n_clusters": 3, "group_by": "shop", "random_state": 0}
    return GroupedFuzzyCMeans(**defaults | parameters).fit(X, sample_weight=sample_weight)


def stack_centers(model):
    return np.array([member.cluster_centers_ for member in model.models_.values()])


@pytest.fixture(scope="module")
def model():
    return fit_groups()


@pytest.fixture
def small_samples(monkeypatch):
    """Every group of `FRAME` with a model then needs passes."""
    monkeypatch.setattr(statistics_pass, "SAMPLE_ROWS", 64)


def test_each_group_equals_a_separate_fit(model):
    assert list(model.models_) == ["<b>o'k", "north"]
    assert [member.scale_ for member in model.models_.values()] == ["standard", None]
    results = model.assign(FRAME, include="distance")
    for value, member in model.models_.items():
        rows = FRAME[FRAME.shop == value]
        alone = fit_estimator(rows[FEATURES])
        assert_allclose(member.cluster_centers_, alone.cluster_centers_, rtol=1e-9)
        assert_array_equal(model.labels_[rows.index], alone.labels_)
        assert_allclose(model.transform(FRAME)[rows.index], alone.transform(rows[FEATURES]))
        expected = alone.assign(rows[FEATURES], include="distance")
        assert_allclose(results.loc[rows.index, expected.columns], expected)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_groups_share_their_reads(is_sorted, tmp_path, monkeypatch, small_samples, small_blocks):
    frame = FRAME.assign(w=np.random.default_rng(0).uniform(1, 3, len(FRAME)))
    frame = frame.sort_values("shop", ignore_index=True) if is_sorted else frame
    frame.to_parquet(path := tmp_path / "x.parquet", row_group_size=50)
    reads = record_calls(monkeypatch, parquet_reader.ParquetChunk, "read")
    model = fit_groups(path, "w")
    row_count = sum(
        span.row_count
        for chunk, encoder, _ in reads
        if "a" in encoder.columns
        for span in chunk.spans
    )
    assert 2 <= model.n_passes_ <= 6
    assert len(frame) < row_count <= model.n_passes_ * len(frame)
    assert (row_count < model.n_passes_ * len(frame)) <= is_sorted  # finished blocks are skipped
    for value, member in model.models_.items():
        rows = frame[frame.shop == value]
        alone = fit_estimator(rows[FEATURES], sample_weight=rows.w)
        assert member.n_rows_ == len(rows)
        assert member.objective_ == pytest.approx(alone.objective_, rel=1e-6)
        assert not member.drift(rows)  # the baseline is unweighted


def test_each_group_chooses_its_own_m():
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 20)))
    blobs = pd.DataFrame(make_blobs(200, 20)[0])
    model = fit_groups(pd.concat([noise.assign(shop=0), blobs.assign(shop=1)]))
    assert model.models_[0].m_ == fit_estimator(noise).m_ < model.models_[1].m_ == 2


def test_rows_without_a_model_are_named_and_get_label_minus_one(caplog):
    frame = pd.concat([FRAME, pd.DataFrame({"a": np.nan, "b": [1.0] * 9, "shop": "empty"})])
    model = fit_groups(frame)
    assert "needs at least 3 distinct rows" in model.unfitted_["tiny"]
    assert "no usable rows" in model.unfitted_["empty"]
    assert "'empty', 'tiny'" in caplog.text and "'shop' is missing in 5 rows" in caplog.text
    assert_array_equal(model.labels_ == -1, ~frame.shop.isin(model.models_))
    new = FRAME[:4].assign(shop=["south", "north", None, "tiny"])
    assert (model.predict(new) == -1).tolist() == [True, False, True, True]
    assert np.isnan(model.predict_proba(new)[0]).all()
    assert "1 row whose 'shop' the model has not seen: 'south'." in caplog.text


def test_a_finding_names_its_group():
    frame = FRAME.copy()
    frame.loc[frame.shop.eq("north").argmax(), "a"] = 1e6
    with pytest.warns(
        dfcm.SuspectClustersWarning, match=r"1 group of 'shop' \('north'\)"
    ) as caught:
        fit_groups(frame, scale="robust", m=2)
    assert not any("data row" in str(warning.message) for warning in caught)


def test_a_group_whose_centers_coincide_restarts_at_a_lower_m(monkeypatch, small_samples):
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(1000, 20)))
    monkeypatch.setattr(driver, "_find_common_m", lambda problems, max_m: max_m)
    model = fit_groups(noise.assign(shop=0), tol=1e-4)
    assert model.models_[0].m_ < 2 and not model.models_[0].model_.has_coincident_centers


def test_rare_rows_outside_the_sample_count_as_distinct(small_samples):
    frame = pd.DataFrame({"a": 0.0, "b": 0.0, "shop": np.arange(4000) % 2, "w": 1.0})
    frame.loc[[0, 2], ["a", "w"]] = [[1, 1e-9], [2, 1e-9]]
    model = fit_groups(frame, "w")
    assert (list(model.models_), list(model.unfitted_)) == ([0], [1])


@pytest.mark.parametrize(
    "values",
    [
        (10, 9),
        (2**62 + 1, 2**62),
        (True, False),
        (1.5, 1.0),
        (datetime.date(2027, 1, 2), datetime.date(2027, 1, 1)),
    ],
)
def test_group_values_keep_their_type_in_the_saved_file(values, tmp_path):
    frame = make_frame(dict.fromkeys(values, 60))
    fit_groups(frame, init="k-means++").save(tmp_path / "model.json")
    loaded = dfcm.load(tmp_path)
    assert [(type(v), v) for v in loaded.models_] == [(type(v), v) for v in values[::-1]]
    frame.to_csv(tmp_path / "x.csv", index=False)
    assert_array_equal(loaded.predict(tmp_path / "x.csv"), loaded.predict(frame))
    assert (loaded.predict(frame) >= 0).all()


DATES = [datetime.date(2027, 1, 1), datetime.date(2027, 1, 2)]


@pytest.mark.parametrize(
    ("fitted", "scored"),
    [
        ([10**10, 10**15], [1e10, 1e15]),
        ([1e10, 1e15], [10**10, 10**15]),
        (["7", "8"], ["7.0", "8.00"]),
        (["7.0", "8.0"], [7, 8]),
        (["7", "7.0"], ["7", "7.0"]),
        (["False", "True"], [False, True]),
        (DATES, pd.to_datetime(DATES)),
        (pd.to_datetime(DATES), DATES),
        (list(map(str, DATES)), pd.to_datetime(DATES)),
    ],
)
def test_groups_match_in_another_type(fitted, scored, caplog):
    frame = make_frame({0: 30, 1: 30}).rename_axis("row").reset_index()
    old, new = (frame.assign(shop=pd.Series(v)[frame.shop].array) for v in (fitted, scored))
    model = fit_groups(old.drop(columns="row"), init="k-means++")
    assert len(model.models_) == 2 and (model.labels_ >= 0).all()
    assert_array_equal(model.predict(new), model.labels_)
    assert "not seen" not in caplog.text
    in_sql = duckdb.from_df(new).query("t", model.to_sql("t")).df().sort_values("row")
    assert_array_equal(in_sql.label, model.labels_)


def test_spellings_of_one_number_are_one_group(tmp_path):
    frame = make_frame(dict.fromkeys(["0.0", "-0.0", "7", "7.0", "1.50", "1.5"], 20))
    frame.to_csv(tmp_path / "x.csv", index=False)
    model = fit_groups(frame.astype({"shop": float}), init="k-means++")
    assert {value: m.n_rows_ for value, m in model.models_.items()} == {0: 40, 1.5: 40, 7: 40}
    assert_array_equal(model.predict(tmp_path / "x.csv"), model.labels_)


def test_a_group_without_a_model_does_not_match_a_similar_one():
    frame = make_frame({"7": 30, "7.0": 2})
    assert_array_equal(fit_groups(frame).labels_ == -1, frame.shop == "7.0")


def test_groups_on_threads_give_the_same_bits(monkeypatch, small_samples):
    expected = fit_groups()
    monkeypatch.setattr(grouped_driver, "_MIN_WORK_PER_THREAD", 1)
    calls = record_calls(monkeypatch, thread_executor, "map_in_order")
    with dask.config.set(num_workers=2):
        assert_array_equal(stack_centers(fit_groups()), stack_centers(expected))
    assert any(items == [0, 1] for _, items in calls)


def test_fitted_attributes_are_shared_or_refer_to_the_members(model):
    assert model.n_features_in_ == 2 and model.feature_names_in_.tolist() == FEATURES
    with pytest.raises(AttributeError, match="one of models_"):
        _ = model.m_
    extended = pickle.loads(pickle.dumps(model))
    extended.models_["south"] = extended.models_["north"]
    with pytest.raises(InputError, match="were not fitted: 'south'"):
        extended.predict(FRAME)


def test_other_containers_give_the_same_models(model, tmp_path):
    FRAME.to_csv(tmp_path / "x.csv", index=False)
    categorical = FRAME.astype({"shop": "category"})
    for data in tmp_path / "x.csv", categorical, dask.dataframe.from_pandas(FRAME, 3):
        other = fit_groups(dfcm.open_data(data, columns=FEATURES), init=model)
        assert_allclose(stack_centers(other), stack_centers(model), rtol=1e-4)
        assert_array_equal(np.asarray(other.labels_), model.labels_)
        assert_array_equal(np.asarray(model.assign(data)["label"]), model.labels_)


def test_init_continues_each_group_and_starts_new_ones(model):
    earlier = pickle.loads(pickle.dumps(model)).set_cluster_names(["x", "y", "z"])
    earlier.models_["north"].cluster_centers_ = earlier.models_["north"].cluster_centers_[::-1]
    frame = pd.concat([FRAME, FRAME[FRAME.shop == "north"].assign(shop="south")])
    refit = clone(GroupedFuzzyCMeans(group_by="shop", init=earlier)).fit(frame)
    assert_allclose(stack_centers(refit)[:2], stack_centers(earlier), rtol=1e-4)
    assert_allclose(stack_centers(refit)[2], stack_centers(model)[1], rtol=1e-4)
    assert set(refit.assign(frame).label_name.dropna()) == {"x", "y", "z"}
    shared = fit_groups(frame, init=earlier.models_["north"])
    assert_allclose(stack_centers(shared)[2], stack_centers(earlier)[1], rtol=1e-4)


def test_describe_exemplars_and_report_go_by_group(model):
    table, rows = model.describe(FRAME), FRAME[FRAME.shop == "north"]
    assert table.index.names == ["shop", "cluster"]
    expected = fit_estimator(rows[FEATURES].reset_index(drop=True)).describe(rows[FEATURES].values)
    pd.testing.assert_frame_equal(table.loc["north"], expected, check_index_type=False)
    exemplars = model.exemplars(FRAME, 1)
    assert len(exemplars) == 12
    assert_array_equal(FRAME.shop[exemplars.row], exemplars.shop)
    assert_array_equal(model.labels_[exemplars.row], exemplars.cluster)
    named = pickle.loads(pickle.dumps(model)).set_cluster_names(["<i>", "y", "z"])
    page = dfcm.report.render(named)
    assert all(text in page for text in ("north", "&lt;b&gt;o&#39;k", "tiny", "&lt;i&gt;"))
    page = dfcm.report.render(fit_estimator(rows[FEATURES]).set_cluster_names(["<i>", "y", "z"]))
    assert "&lt;i&gt;" in page and "<i>" not in page


def test_drift_names_the_group(model):
    assert not model.drift(FRAME)
    shifted = FRAME.assign(a=FRAME.a + 5 * (FRAME.shop == "north"))
    drift = model.drift(shifted)
    assert {finding.group for finding in drift.findings} == {"north"}
    assert drift.features.loc[("north", "a"), "drifted"] and not drift.by_group["<b>o'k"]
    assert "shop 'north': 'a' averages" in repr(drift)
    for value, kind in ("south", "category"), (None, "missing"):
        drift = model.drift(FRAME.assign(shop=value))
        assert [finding[:2] for finding in drift.findings] == [(kind, "shop")]
        assert repr(drift).startswith("Drift in 1,507 rows")
        assert not model.drift(FRAME.assign(shop=value), {kind: np.inf})


@pytest.mark.parametrize("keys", [["day"], ["shop", "day"]])
def test_each_group_learns_the_variation_between_its_own_days(keys, tmp_path):
    frame = FRAME[FRAME.shop.isin(["north", "<b>o'k"])].assign(day=lambda f: f.index % 6)
    frame["a"] += (frame.shop == "north") * frame.day
    frame.to_parquet(tmp_path / "all", partition_cols=keys, index=False)
    model = fit_groups(tmp_path / "all")
    for index, (value, member) in enumerate(model.models_.items()):
        rows = frame[frame.shop == value].drop(columns="shop")
        rows.to_parquet(tmp_path / str(index), partition_cols=["day"], index=False)
        (expected,) = fit_estimator(tmp_path / str(index)).model_.baseline.variations
        (actual,) = member.model_.baseline.variations
        # A day's weight is its row count, which includes other groups unless they are partitions.
        tolerance = 1e-7 if "shop" in keys else 0.05
        assert_allclose(actual.margins, expected.margins, rtol=tolerance, atol=1e-6)


def test_checkpoint_resumes_to_the_same_bits(tmp_path, caplog, small_samples):
    expected = fit_groups(tol=1e-9)
    with pytest.warns(ConvergenceWarning, match="2 groups of 'shop'"):
        fit_groups(tol=1e-9, max_iter=1, checkpoint=tmp_path)
    caplog.set_level("INFO", "dfcm")
    resumed = fit_groups(tol=1e-9, checkpoint=tmp_path)
    assert "Pass 2: 2 group(s), taken from the checkpoint" in caplog.text
    assert_array_equal(stack_centers(resumed), stack_centers(expected))
    with pytest.raises(InputError, match="from other data"):
        fit_groups(FRAME.assign(a=FRAME.a + 1), tol=1e-9, checkpoint=tmp_path)


def test_cluster_gives_the_same_bits(tmp_path, cluster_client, small_samples):
    FRAME.to_parquet(path := tmp_path / "x.parquet", row_group_size=100)
    with dask.config.set({"dfcm.block-size": "2KiB"}):
        expected = fit_groups(path)
        with cluster_client.as_current():
            model = fit_groups(path)
            model.write(path, tmp_path / "out.parquet")
    assert model.n_passes_ > 1
    assert_array_equal(stack_centers(model), stack_centers(expected))
    assert_array_equal(pd.read_parquet(tmp_path / "out.parquet").label, expected.predict(FRAME))


def test_command_line_on_a_partition_key(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = make_frame({7: 300, 11: 300, 12: 2}).assign(day=lambda f: f.index % 6)
    frame.to_parquet("orders", partition_cols=["shop", "day"], index=False)
    fit = ["fit", "orders", "-k", 3, "--group-by", "shop", "-o", "out"]
    assert "No model: '12'" in cli(*fit).stdout
    summary = json.loads(cli(*fit, "--json").stdout)
    assert summary["already_done"] and list(summary["unfitted_groups"]) == ["12"]
    assert [sum(group["cluster_sizes"]) for group in summary["groups"]] == [300, 300]
    written, table = pd.read_parquet("out/memberships.parquet"), pd.read_csv("out/clusters.csv")
    sizes = written[written.label >= 0].groupby(["shop", "label"]).size()
    assert_array_equal(table[["shop", "cluster", "rows"]], sizes.reset_index())
    assert "in each of 2 groups" in Path("out/report.html").read_text()
    assert dfcm.load("out").drift("orders").partition_keys == ["day"]

    cli("predict", "out", "orders", "-o", "scored.csv", "--fail-on-drift")
    assert_array_equal(pd.read_csv("scored.csv").label, written.label)
    frame.assign(shop=5).to_parquet("new.parquet")
    result = cli("predict", "out", "new.parquet", "-o", "new.csv", "--fail-on-drift", code=6)
    assert "'shop' has values that the model was not fitted on: '5'" in result.stdout
    cli("fit", "orders", "--init", "out", "-o", "refit")
    assert json.loads(cli("inspect", "refit", "--json").stdout)["group_by"] == "shop"
    assert "--stability" in cli(*fit, "--stability", code=2).stderr
    assert "group_by" in cli("select", "orders", "--group-by", "shop", "-o", "k", code=2).stderr


def test_too_many_groups_are_refused_before_the_features_are_read(tmp_path, monkeypatch):
    frame = pd.DataFrame({"a": 0.5, "shop": np.arange(grouping.MAX_GROUPS + 1)})
    frame.to_parquet(tmp_path / "x.parquet")
    reads = record_calls(monkeypatch, parquet_reader.ParquetChunk, "read")
    with pytest.raises(InputError, match="over 10,000 different values"):
        fit_groups(tmp_path / "x.parquet")
    assert not reads


@pytest.mark.parametrize(
    ("data", "parameters", "message"),
    [
        (FRAME, {"group_by": "input"}, "no column 'input' for group_by"),
        (FRAME, {"group_by": ["shop", "a"]}, "one column"),
        (FRAME[FEATURES].to_numpy(), {}, "needs a table"),
        (FRAME.assign(shop=pd.Timestamp(0, tz="UTC")), {}, "holds timestamp"),
        (FRAME.assign(shop=pd.Timestamp("2027-01-01 08:00")), {}, "without a time of day"),
        (FRAME.assign(shop=np.nan), {}, "has no values"),
        (FRAME, {"missing": "error"}, "'shop' is missing in 5 rows"),
        (FRAME, {"n_clusters": 1000}, "No group of 'shop' can be fitted"),
        (FRAME, {"variant": "multi-center"}, "'multi-center' cannot be used with group_by"),
        (FRAME, {"variant": "spatial"}, "variant='spatial'"),
    ],
)
def test_unusable_input_is_refused(data, parameters, message):
    with pytest.raises(InputError, match=message):
        fit_groups(data, **parameters)


def test_unsupported_calls_and_damaged_files_are_refused(model, tmp_path):
    for name in "partial_fit", "score", "validity", "stability":
        with pytest.raises(InputError, match=f"{name} cannot be used with group_by"):
            getattr(model, name)(FRAME)
    with pytest.raises(InputError, match="known_labels cannot be used with group_by"):
        clone(model).fit(FRAME, known_labels="a")
    for plot in dfcm.report.plot_centres, dfcm.report.plot_sizes, dfcm.report.plot_convergence:
        with pytest.raises(InputError, match="one of models_"):
            plot(model)
    with pytest.raises(InputError, match="init is a grouped model"):
        fit_estimator(FRAME, init=model)
    model.save(path := tmp_path / "model.json")
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content, indent=8, sort_keys=True))
    assert_array_equal(dfcm.load(path).predict(FRAME), model.labels_)
    for damaged in {"groups": {}}, {"group_type": "int64"}, {"groups": {"north": {}}}:
        path.write_text(json.dumps(content | damaged))
        with pytest.raises(InputError, match="damaged"):
            dfcm.load(path)
