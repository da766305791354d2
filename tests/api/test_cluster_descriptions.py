"""Per-cluster statistics, compared with pandas and pyproj on the whole input."""

import decimal
import uuid

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyproj
import pytest
import rioxarray  # noqa: F401
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import dfcm
from dfcm import diagnostics
from dfcm.dataflow.map_reduce import sum_terms
from dfcm.diagnostics import cluster_profile, raster_summaries
from dfcm.diagnostics.raster_summaries import measure_cells
from support.helpers import build_profile, fit_estimator, make_blobs

pytestmark = pytest.mark.usefixtures("small_blocks")


def build_table(estimator, profile):
    return diagnostics.build_cluster_table(profile, estimator.model_)


@pytest.fixture(scope="module")
def customers(tmp_path_factory):
    (X, true_labels, _), rng = make_blobs(900, spread=3), np.random.default_rng(0)
    X[::50, 0] = np.nan
    plans = np.array(["gold", "tin", "lead"])[np.where(rng.random(900) < 0.7, true_labels, 0)]
    table = pa.table(
        {
            **dict(zip("abc", X.T, strict=True)),
            "key": pa.array(2**62 + np.arange(900), mask=np.arange(900) % 3 == 0),
            "name": pa.array([f"n{i}" for i in range(900)], pa.string_view()),
            "uuid": pa.array([uuid.UUID(int=i).bytes for i in range(900)], pa.uuid()),
            "plan": pa.array(plans, mask=np.arange(900) % 7 == 0).dictionary_encode(),
            "churned": pa.array(rng.random(900) < true_labels / 3, mask=np.arange(900) % 5 == 0),
            "share": [decimal.Decimal(i) / 4 for i in range(900)],
            "tags": [[i] for i in range(900)],
        }
    )
    pq.write_table(table, path := tmp_path_factory.mktemp("t") / "x.parquet", row_group_size=70)
    return table, path


@pytest.mark.parametrize("top", [None, 2])
def test_cluster_table_and_exemplars_match_pandas(customers, top):
    table, path = customers
    source = dfcm.open_data(path, columns=list("abc"), keep=table.column_names[2:])
    model = fit_estimator(source, m=2)
    profile = build_profile(model, source, top, exemplar_count=4)
    frame = table.select(["a", "b", "c", "plan", "churned", "share"]).to_pandas()
    memberships = np.asarray(model.predict_proba(source))
    frame = frame.assign(label=np.asarray(model.predict(source)), u=memberships.max(axis=1))
    groups = frame[frame.label >= 0].astype({"churned": float, "share": float}).groupby("label")

    actual = build_table(model, profile)
    assert profile.counts[0] == 18
    assert_array_equal(actual["rows"], groups.size())
    assert_allclose(actual["share"], groups.size() / 882)
    assert_allclose(actual[["a", "b", "centre_c"]], model.cluster_centers_)
    assert_allclose(
        actual[["mean_membership", "c", "churned", "input_share"]],
        groups[["u", "c", "churned", "share"]].mean(),
    )
    assert actual["plan"].tolist() == [group["plan"].mode()[0] for _, group in groups]
    assert_allclose(
        actual["plan_share"], [group["plan"].value_counts(True).max() for _, group in groups]
    )
    assert actual[["name", "tags"]].isna().all(axis=None)

    exemplars = diagnostics.build_exemplar_table(profile)
    rows = [
        i for _, group in groups for i in (*group.u.nlargest(4).index, *group.u.nsmallest(4).index)
    ]
    assert exemplars["name"].tolist() == [f"n{i}" for i in rows]
    assert exemplars["key"].tolist() == table["key"].take(rows).to_pylist()
    assert exemplars["kind"].tolist() == (["typical"] * 4 + ["ambiguous"] * 4) * 3
    assert_array_equal(exemplars["cluster"], frame.label[rows])
    assert_allclose(exemplars["membership"], frame.u[rows])
    assert_array_equal(cluster_profile.unravel_exemplar_indices(profile)["row"], rows)


def test_distributed_profile_bytes_equal_threaded_profile_bytes(customers, cluster_client):
    source = dfcm.open_data(customers[1], columns=list("abc"), keep=["plan", "share"])
    model = fit_estimator(source)
    expected = build_profile(model, source).to_bytes()
    with cluster_client.as_current():
        assert build_profile(model, source).to_bytes() == expected


def test_high_cardinality_text_has_bounded_size_and_no_false_mode():
    profiler = diagnostics.ClusterProfiler(2, 5, False, {})
    rng, total = np.random.default_rng(0), None
    labels, sizes = np.arange(8000, dtype=np.int32) % 2, []
    for _ in range(6):
        words = rng.integers(10**9, size=8000).astype(str)
        mixed = np.where((labels == 0) & (rng.random(8000) < 0.2), "common", words)
        results = {"label": labels, "membership": np.eye(2)[labels]}
        total = sum_terms(total, profiler(results, pa.table({"mixed": mixed, "key": words})))
        sizes.append(len(total.to_bytes()))
    assert max(sizes) < 1.05 * sizes[0]
    assert total.columns["mixed"].find_modes()[0].to_pylist() == ["common", None]
    assert total.columns["key"].find_modes()[0].to_pylist() == [None, None]


def create_raster(shape, **coords):
    values = np.random.default_rng(0).normal(size=(*shape, 3))
    values[..., shape[-1] // 3 :, :] += 9
    values[..., 0, 0, :] = np.nan
    return xr.DataArray(values, coords, (*coords, "band"))


def test_raster_has_geodesic_areas_and_subsampled_thumbnails(monkeypatch):
    monkeypatch.setattr(raster_summaries, "_MAX_THUMBNAIL_SIDE", 14)
    raster = create_raster(
        (30, 40), lat=np.arange(30) * 2 + 11.0, lon=(np.arange(40) + 340.5) % 360
    )
    source = dfcm.open_data(raster.chunk(lat=7, lon=11), feature_dim="band")
    model = fit_estimator(source, 2)
    profile, labels = build_profile(model, source), np.asarray(model.predict(source))

    def compute_hectares(south):
        longitudes = np.linspace(0, 1, 50)
        ring = [*longitudes, *longitudes[::-1]], [south] * 50 + [south + 2] * 50
        return pyproj.Geod(ellps="WGS84").polygon_area_perimeter(*ring)[0] / 1e4

    cell_areas = np.array([compute_hectares(lat - 1) for lat in raster.lat.values])[:, None]
    expected = [(cell_areas * (labels == j)).sum() for j in range(2)]
    assert_allclose(build_table(model, profile)["hectares"], expected, rtol=1e-6)
    (thumbnails,) = profile.overview.assemble_thumbnails()
    max_memberships = np.asarray(model.predict_proba(source)).max(axis=-1)
    assert_array_equal(thumbnails.labels, labels[::3, ::3][::-1])
    assert_array_equal(thumbnails.source, raster[::3, ::3][::-1])
    assert_allclose(thumbnails.confidence, max_memberships[::3, ::3][::-1], atol=1e-3)
    exemplars = diagnostics.build_exemplar_table(profile)
    assert_allclose(exemplars["membership"], max_memberships[exemplars["lat"], exemplars["lon"]])


@pytest.mark.parametrize(
    ("crs", "north", "hectares"),
    [
        ("EPSG:32618", 4e6, 0.9947),  # x=0 is 500 km from the central meridian: scale 1.0027
        ("EPSG:2263", 2e5, 0.0929),
        ("EPSG:3857", 8_399_738, 0.2508),
    ],
)
def test_projected_pixel_area_is_corrected_for_scale_factor(crs, north, hectares):
    steps = 100.0 * np.arange(3)
    coords = xr.Dataset(coords={"y": north - steps, "x": steps}).rio.write_crs(crs)
    coords.encoding["grid_mapping"] = "spatial_ref"
    extents = measure_cells(coords, ("time", "y", "x"), (4, 3, 3))
    region = (slice(0, 4), slice(0, 3), slice(0, 3))
    total = extents.sum_by_cluster(np.zeros(36, int), np.array([36]), region)
    assert total == pytest.approx([9 * hectares], rel=1e-3)


def test_a_volume_has_millilitres_and_three_slices():
    axes = {"z": (6, -3.0), "y": (8, -2.0), "x": (10, 1.0)}
    coords = {d: (d, np.arange(n) * step, {"units": "mm"}) for d, (n, step) in axes.items()}
    with dask.config.set({"dfcm.block-size": "1KiB"}):
        source = dfcm.open_data(create_raster((6, 8, 10), **coords), feature_dim="band")
        model = fit_estimator(source, 2)
        profile, labels = build_profile(model, source), np.asarray(model.predict(source))
    frame = build_table(model, profile)
    assert isinstance(frame, pd.DataFrame)
    assert_allclose(frame["millilitres"], frame["rows"] * 0.006)
    expected = [labels[3], labels[:, 4], labels[:, :, 5]]
    for thumbnails, expected_slice in zip(
        profile.overview.assemble_thumbnails(), expected, strict=True
    ):
        assert_array_equal(thumbnails.labels, expected_slice)


TEXTS, NUMBERS = ["a", None, "a", "b"], [1, None, 1, 2]
COLUMNS = [
    *(pa.array(TEXTS, dtype) for dtype in (pa.large_string(), pa.binary_view(), pa.binary(1))),
    *(pa.array(NUMBERS, dtype) for dtype in (pa.uint64(), pa.decimal256(50, 2), pa.date32())),
    *(pa.array(NUMBERS, dtype) for dtype in (pa.timestamp("ns", "UTC"), pa.duration("s"))),
    pa.array(NUMBERS, pa.time64("us")),
    pa.array([253402214400, None, 1, 1], pa.timestamp("s")),
    pa.array(np.array([1, np.nan, np.inf, -np.inf], np.float16)),
    pa.array(NUMBERS).dictionary_encode(),
    pa.array(TEXTS).dictionary_encode("encode"),
    pa.array(TEXTS, pa.string_view()).dictionary_encode(),
    pa.array(['"a"', None, "1", "1"], pa.json_()),
    pa.array([[text] for text in TEXTS], pa.list_(pa.string_view())),
    pa.array([[text] for text in TEXTS], pa.list_view(pa.string())),
    pa.array([{"a": text} for text in TEXTS], pa.struct({"a": pa.string_view()})),
    pa.array([[("a", n)] for n in NUMBERS], pa.map_(pa.string_view(), pa.int8())),
    pa.array([None] * 4, pa.string()),
    pa.nulls(4),
]


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: str(column.type))
def test_passthrough_column_may_have_any_type(column):
    profiler, total = diagnostics.ClusterProfiler(3, 5, False, {}), None
    for parts in ([], [column], [column[:1], column[1:]] * 300):
        passthrough = pa.table({"x": pa.chunked_array(parts, column.type)})
        labels = np.arange(len(passthrough), dtype=np.int32) // 4 % 2
        part = profiler({"label": labels, "membership": np.eye(3)[labels]}, passthrough)
        total = sum_terms(total, diagnostics.ClusterProfile.from_bytes(part.to_bytes()))
    assert total.counts[1:].tolist() == [604, 600, 0]
    assert len(diagnostics.build_exemplar_table(total)) == 20
    assert str(total.exemplars.passthrough["x"].to_pylist()[:4]) == str(column.to_pylist())


def test_cli_report_includes_the_profile_computed_during_the_write(cli, tmp_path):
    X, true_labels, _ = make_blobs()
    frame = pd.DataFrame(X, columns=list("abc")).assign(gone=np.where(true_labels, "no", "yes"))
    frame.to_parquet(tmp_path / "x.parquet", row_group_size=100)
    cli("fit", tmp_path / "x.parquet", "-k", 3, "--keep", "gone", "-o", tmp_path / "table")
    assert "gone = yes" in (tmp_path / "table/report.html").read_text(encoding="utf-8")

    raster = create_raster((30, 40), lat=np.arange(30.0), lon=np.arange(40.0)).chunk(lat=7)
    raster.to_dataset(name="v").to_zarr(store := tmp_path / "x.zarr", zarr_format=2)
    cli("fit", store, "-k", 2, "--feature-dim", "band", "-o", tmp_path / "map")
    page = (tmp_path / "map/report.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("hectares", "map of the input", "map of the labels"))
