"""Sparse input in every supported format gives the same results as dense input."""

import tracemalloc
import zipfile

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import dfcm
from dfcm import report
from dfcm.engine import statistics_pass
from dfcm.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:Writing zarr v2")


def make_counts(row_count=600, feature_count=40, cluster_count=4):
    rng = np.random.default_rng(0)
    topics = rng.integers(cluster_count, size=row_count)
    rates = np.where(np.arange(feature_count) % cluster_count == topics[:, None], 3.0, 0.05)
    return rng.poisson(rates) * rng.uniform(0.9, 1.1, (row_count, feature_count)), topics


X, TOPICS = make_counts()
CSR = sparse.csr_array(X)
WEIGHTS = np.random.default_rng(1).integers(0, 4, len(X)).astype(float)
CELLS, GENES = [f"cell{i}" for i in range(len(X))], [f"gene{j}" for j in range(X.shape[1])]


def make_fcm(**parameters):
    return dfcm.FuzzyCMeans(4, random_state=0, **parameters)


@pytest.fixture(scope="module")
def expected():
    return make_fcm().fit(X)


def make_anndata(values=CSR):
    anndata = pytest.importorskip("anndata")
    obs = pd.DataFrame({"type": pd.Categorical(np.array([*"abcd"])[TOPICS]), "w": WEIGHTS}, CELLS)
    layers, obsm = {"doubled": 2 * CSR}, {"X_pca": X[:, :8].copy()}
    return anndata.AnnData(values, obs, pd.DataFrame(index=GENES), layers=layers, obsm=obsm)


def write_h5ad(directory, values=CSR):
    make_anndata(values).write_h5ad(directory / "cells.h5ad")
    return directory / "cells.h5ad"


def write_zarr(directory, values=CSR):
    make_anndata(values).write_zarr(directory / "cells.zarr")
    return directory / "cells.zarr"


def write_npz(directory, values=CSR):
    sparse.save_npz(directory / "rows.npz", values)
    return directory / "rows.npz"


def assert_same_fit(model, expected):
    assert model.m_ == expected.m_
    assert_allclose(model.cluster_centers_, expected.cluster_centers_, rtol=0, atol=1e-7)
    assert model.objective_ == pytest.approx(expected.objective_, rel=1e-7)


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"m": 1},
        {"m": 1.3, "solver": "plain", "init": "random"},
        {"metric": "cosine"},
        {"scale": "standard"},
        {"scale": "robust"},
        {"scale": "minmax", "metric": "cosine"},
        {"log": "*"},
        {"log": [1, 7]},
        {"variant": "noise"},
        {"variant": "possibilistic"},
        {"variant": "entropy"},
    ],
    ids=str,
)
def test_sparse_equals_dense(parameters):
    model, dense = (make_fcm(**parameters).fit(rows, None, WEIGHTS) for rows in (CSR, X))
    assert_same_fit(model, dense)
    assert_allclose(model.predict_proba(CSR), dense.predict_proba(X), atol=1e-7)
    assert_allclose(model.transform(CSR), dense.transform(X), atol=1e-6)
    assert_array_equal(CSR.toarray(), X)


INPUT_FACTORIES = {
    "coo matrix": lambda _: sparse.coo_matrix(X),
    "csc": lambda _: CSR.tocsc(),
    "dask": lambda _: da.from_array(X, (250, 25)).map_blocks(sparse.csr_matrix),
    "npz": write_npz,
    "npz of coo": lambda directory: write_npz(directory, CSR.tocoo()),
    "AnnData": lambda _: make_anndata(),
    "AnnData, dense view": lambda _: make_anndata(X)[: len(X)],
    "AnnData, backed": lambda directory: pytest.importorskip("anndata").read_h5ad(
        write_h5ad(directory), backed="r"
    ),
    "h5ad": write_h5ad,
    "h5ad, dense": lambda directory: write_h5ad(directory, X),
    "h5ad, CSC": lambda directory: write_h5ad(directory, CSR.tocsc()),
    "zarr": write_zarr,
    "zarr, dense": lambda directory: write_zarr(directory, X),
}


@pytest.mark.parametrize("input_name", INPUT_FACTORIES)
def test_every_input_format_gives_the_same_model(input_name, expected, tmp_path):
    data = INPUT_FACTORIES[input_name](tmp_path)
    with dask.config.set({"dfcm.block-size": "20kB"}):
        model = make_fcm().fit(data)
        (assigned,) = dask.compute(model.assign(data))
        model.write(data, tmp_path / "out.parquet")
        assert_array_equal(model.predict(data), expected.labels_)
    assert_same_fit(model, expected)
    for frame in (assigned.reset_index(), pd.read_parquet(tmp_path / "out.parquet")):
        assert_array_equal(frame["label"], expected.labels_)
        if input_name.startswith(("AnnData", "h5ad", "zarr")):
            assert frame["obs_names"].tolist() == CELLS
            assert model.feature_names_in_.tolist() == GENES


def test_select_validity_and_report_accept_sparse_input(expected):
    selection = dfcm.select(CSR, [3, 4, 5], random_state=0)
    assert selection.best.n_clusters == 4
    assert expected.validity(CSR) == pytest.approx(expected.validity(X), rel=1e-7)
    assert "could not be drawn" not in report.render(selection.best, selection)


def test_row_with_missing_value_is_skipped():
    rows = X.copy()
    rows[3, 5] = np.nan
    model = make_fcm().fit(sparse.csr_array(rows))
    assert_same_fit(model, make_fcm().fit(rows))
    assert model.labels_[3] == -1
    with pytest.raises(InputError, match="missing values"):
        make_fcm(missing="error").fit(CSR).predict(sparse.csr_array(rows))


def test_input_larger_than_sample_fits_and_resumes_from_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(statistics_pass, "SAMPLE_BYTES", 1)
    monkeypatch.setattr(statistics_pass, "SAMPLE_ROWS", 1)
    rows = make_counts(4000)[0]
    path = write_npz(tmp_path, sparse.csr_array(rows))
    parameters = {"m": 1.3, "init": np.eye(4, 40), "tol": 1e-14}
    first, resumed = (make_fcm(**parameters, checkpoint=tmp_path / "c").fit(path) for _ in range(2))
    assert first.n_passes_ > 2
    assert_array_equal(resumed.cluster_centers_, first.cluster_centers_)
    assert_allclose(
        first.cluster_centers_, make_fcm(**parameters).fit(rows).cluster_centers_, atol=1e-5
    )


@pytest.mark.parametrize("input_name", ["h5ad", "zarr", "dask"])
def test_distributed_fit_equals_local_fit(cluster, expected, tmp_path, input_name):
    model = make_fcm().fit(data := INPUT_FACTORIES[input_name](tmp_path))
    assert_same_fit(model, expected)
    assert_array_equal(model.assign(data).compute()["label"], expected.labels_)


def test_genes_are_matched_by_name(tmp_path):
    model = make_fcm().fit(dfcm.open_data(write_h5ad(tmp_path), columns=GENES[:30]))
    assert_same_fit(model, make_fcm().fit(X[:, :30]))
    assert_array_equal(model.predict(make_anndata()[:, ::-1]), model.predict(X[:, :30]))
    with pytest.raises(InputError, match="has no feature 'gene0'"):
        model.predict(make_anndata()[:, 1:])


def test_predict_reuses_selected_embedding_columns():
    source = dfcm.open_data(make_anndata(), variable="X_pca", columns=["X_pca[3]", "X_pca[1]"])
    model = make_fcm().fit(source)
    assert_array_equal(model.predict(make_anndata()), model.predict(X[:, [3, 1]]))


def test_predict_reuses_selected_matrix_columns():
    model = make_fcm().fit(dfcm.open_data(CSR, columns=[3, 1, 2]))
    assert_array_equal(model.predict(CSR), model.predict(X[:, [3, 1, 2]]))


def test_describe_drift_and_partial_fit_equal_dense(expected):
    pd.testing.assert_frame_equal(expected.describe(CSR), expected.describe(X))
    assert str(expected.drift(2 * CSR)) == str(expected.drift(2 * X))
    assert_same_fit(*(make_fcm().partial_fit(r[:300]).partial_fit(r[300:]) for r in (CSR, X)))


def test_layer_is_weighted_by_obs_column(tmp_path):
    data = dfcm.open_data(write_zarr(tmp_path), variable="layers/doubled")
    model = make_fcm().fit(data, sample_weight="w")
    assert_same_fit(model, make_fcm().fit(2 * X, sample_weight=WEIGHTS))
    assert_allclose(model.predict_proba(make_anndata()), model.predict_proba(2 * X), atol=1e-7)


@pytest.mark.parametrize("variable", ["X", "obsm/X_pca"])
def test_cli_fit_writes_all_outputs_for_h5ad(variable, cli, tmp_path):
    output = tmp_path / "out"
    cli(
        "fit", write_h5ad(tmp_path), "--variable", variable, "-k", 4, "--keep", "type", "-o", output
    )
    scored = pd.read_parquet(output / "memberships.parquet")
    assert scored["obs_names"].tolist() == CELLS
    assert_array_equal(scored["label"], dfcm.load(output).predict(make_anndata()))
    assert sorted(pd.read_csv(output / "clusters.csv")["type"]) == [*"abcd"]
    page = (output / "report.html").read_text()
    assert "could not be drawn" not in page
    assert pd.read_csv(output / "exemplars.csv")["obs_names"][0] in page


@pytest.mark.parametrize(
    "parameters",
    [
        {"missing": "partial"},
        {"scale": "row"},
        {"variant": "gustafson-kessel"},
        {"variant": "gath-geva"},
        {"metric": "manhattan"},
        {"metric": "cosine", "scale": "standard"},
    ],
    ids=str,
)
def test_parameters_that_require_dense_rows_raise_input_error(parameters):
    name, value = next(iter(parameters.items()))
    with pytest.raises(InputError, match=f"{name}={value!r}.* cannot be used with sparse rows"):
        make_fcm(**parameters).fit(CSR)


def test_invalid_sparse_input_raises_input_error(tmp_path):
    np.savez(tmp_path / "dense.npz", X)
    corrupt = CSR.copy()
    corrupt.indices[7] = 40
    for data, message in [
        (tmp_path / "dense.npz", "not from scipy.sparse.save_npz"),
        (corrupt, "damaged"),
        (sparse.coo_array(X[0]), "rows of real numbers"),
    ]:
        with pytest.raises(InputError, match=message):
            make_fcm().fit(data)
    with pytest.raises(InputError, match="log needs values ≥ 0"):
        make_fcm(log="*").fit(-CSR)


def test_invalid_anndata_raises_input_error(tmp_path):
    (tmp_path / "cut.h5ad").write_bytes(write_h5ad(tmp_path).read_bytes()[:5000])
    with pytest.raises(InputError, match=" truncated"):
        make_fcm().fit(tmp_path / "cut.h5ad")
    next((write_zarr(tmp_path) / "X/data").glob("[0c]")).rename(tmp_path / "lost")
    lazy = pytest.importorskip("anndata.experimental").read_lazy(tmp_path / "cells.zarr")
    for data in (tmp_path / "cells.zarr", lazy):
        with pytest.raises(InputError, match="is absent"):
            make_fcm().fit(data)
    with pytest.raises(InputError, match="'obsm/X_pca'"):
        dfcm.open_data(make_anndata(), variable="obsm/X_umap")


def test_columns_and_keep_accept_patterns():
    source = dfcm.open_data(
        make_anndata(), columns="gene1*", exclude_columns="gene1[2-9]", keep="t*"
    )
    model = make_fcm().fit(source)
    assert model.feature_names_in_.tolist() == ["gene1", "gene10", "gene11"]
    assert_same_fit(model, make_fcm().fit(X[:, [1, 10, 11]]))
    assigned = model.assign(source)
    assert "type" in assigned and "w" not in assigned


def test_predict_reuses_matrix_column_exclusions():
    model = make_fcm().fit(dfcm.open_data(CSR, exclude_columns=["?", "[12]?"]))
    assert_same_fit(model, make_fcm().fit(X[:, 30:]))
    assert_array_equal(model.predict(CSR), model.predict(X[:, 30:]))
    with pytest.raises(InputError, match="has no feature 'gene'"):
        dfcm.open_data(CSR, exclude_columns="gene")
    with pytest.raises(InputError, match="leaves no feature"):
        dfcm.open_data(CSR, exclude_columns="*")


def assert_refused_without_allocating(path, pattern):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=pattern):
            dfcm.open_data(path)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("shape", [(10**10, 4), (10**8, 4), (4, 10**10)], ids=str)
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "dia", "bsr"])
def test_npz_that_declares_a_huge_shape_is_refused(tmp_path, layout, shape):
    with np.load(write_npz(tmp_path, sparse.eye_array(4).asformat(layout))) as arrays:
        np.savez(tmp_path / "huge.npz", **{**arrays, "shape": shape})
    assert_refused_without_allocating(tmp_path / "huge.npz", r"huge\.npz declares shape")


def test_npz_whose_array_header_declares_a_huge_shape_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        for name, values in {"format": b"coo", "shape": (4, 4), "row": [0], "col": [0]}.items():
            with archive.open(f"{name}.npy", "w") as file:
                np.save(file, values)
        with archive.open("data.npy", "w") as file:
            header = {"descr": "<f8", "fortran_order": False, "shape": (10**10,)}
            np.lib.format.write_array_header_1_0(file, header)
    assert_refused_without_allocating(tmp_path / "huge.npz", r"huge\.npz is corrupt")


@pytest.mark.parametrize("key", ["X", "obs/_index"])
def test_h5ad_that_declares_a_huge_shape_is_refused(tmp_path, key):
    with pytest.importorskip("h5py").File(path := write_h5ad(tmp_path, X), "r+") as file:
        del file[key]
        file.create_dataset(key, (10**10, 40) if key == "X" else (10**10,), "f8", chunks=True)
    assert_refused_without_allocating(path, f"{key} of .* declares shape")


def test_outlier_warning_names_feature_and_row():
    rows = sparse.vstack([CSR, 1000 * sparse.eye_array(1, 40, k=9)])
    with pytest.warns(dfcm.SuspectClustersWarning, match="Feature 9 is 1000 in data row 601"):
        make_fcm().fit(rows)


def test_rows_are_never_densified():
    row_count, feature_count = 4000, 20_000
    rows = sparse.hstack(
        [sparse.csr_array(make_counts(row_count)[0]), sparse.csr_array((row_count, feature_count))],
        "csr",
    )
    report.render(make_fcm().fit(CSR))  # warm-up: `peak` excludes compilation and imports
    tracemalloc.start()
    report.render(model := make_fcm().fit(rows))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < row_count * feature_count * 8 / 10
    description = model.describe(rows)
    assert description.shape[1] < 1010
    assert {f"feature_{f}" for f in range(40)} <= set(description)
