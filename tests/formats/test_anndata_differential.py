"""Differential tests of the AnnData reader against anndata, over the format's options."""

import numpy as np
import pandas as pd
import pytest
import zarr
from numpy.testing import assert_allclose
from scipy import sparse

import dfcm
from dfcm.dataflow import memory
from support.helpers import fit_estimator

anndata = pytest.importorskip("anndata")
h5py = pytest.importorskip("h5py")

pytestmark = [
    pytest.mark.usefixtures("small_blocks"),
    pytest.mark.filterwarnings("ignore:Writing zarr v2", "ignore:Consolidated metadata"),
]

SHAPE = (200, 4)
LAYOUTS = (np.asarray, sparse.csr_matrix, sparse.csc_matrix, sparse.csr_array, sparse.csc_array)
MATRIX_GETTERS = {
    "X": lambda data: data.X,
    "raw/X": lambda data: data.raw.X,
    "layers/counts": lambda data: data.layers["counts"],
    "obsm/X_pca": lambda data: data.obsm["X_pca"],
    "obsm/scores": lambda data: data.obsm["scores"].to_numpy(),
}


@pytest.fixture(scope="module")
def model():
    """The distances to 5 centers in general position determine a row's 4 values."""
    return fit_estimator(np.random.default_rng(0).uniform(0, 9, (50, SHAPE[1])), 5, scale=None)


def choose_option(rng, *options):
    return options[rng.integers(len(options))]


def draw_matrix(rng, layout):
    values = rng.poisson(1.0, SHAPE).astype(choose_option(rng, "f4", "f8", "i4"))
    if values.dtype.kind == "f":
        values[rng.random(SHAPE) < 0.02] = np.nan
    return layout(values)


def draw_anndata(rng, layout):
    index = pd.Index(
        [f"cell{i}" for i in range(SHAPE[0])], name=choose_option(rng, None, "barcode")
    )
    columns = {
        "type": pd.Categorical(rng.choice(["b", "t", None], SHAPE[0])),
        "count": pd.array(rng.choice([1, 2, None], SHAPE[0]), "Int32"),
        "depth": rng.random(SHAPE[0]),
    }
    var = pd.DataFrame(index=[*"abcd"])
    scores = pd.DataFrame(rng.random(SHAPE), index, [*"pqrs"])
    data = anndata.AnnData(
        draw_matrix(rng, layout),
        pd.DataFrame(columns, index),
        var,
        layers={"counts": draw_matrix(rng, layout)},
        obsm={"X_pca": draw_matrix(rng, layout), "scores": scores},
    )
    data.raw = anndata.AnnData(draw_matrix(rng, layout), var=pd.DataFrame(index=[*"efgh"]))
    return data


def assert_same_matrix(model, data, expected, variable):
    source = dfcm.open_data(data, variable=variable)
    values = MATRIX_GETTERS[variable](expected)
    values = values.toarray() if sparse.issparse(values) else values
    assert_allclose(model.transform(source), model.transform(values.astype(float)), rtol=1e-4)
    if not variable.startswith("obsm"):
        owner = expected.raw if variable == "raw/X" else expected
        assert list(source.features) == owner.var_names.tolist()


def assert_same_obs(model, data, expected):
    assigned = model.assign(dfcm.open_data(data, keep="*"))
    assigned = assigned if isinstance(assigned, pd.DataFrame) else assigned.compute()
    actual, obs = assigned.reset_index(), expected.obs
    assert actual[obs.index.name or "obs_names"].tolist() == obs.index.tolist()
    for name in obs:
        assert actual[name].isna().tolist() == obs[name].isna().tolist()
        assert actual[name].dropna().tolist() == obs[name].dropna().tolist()


@pytest.mark.parametrize("seed", range(25))
def test_matrix_matches_anndata_reader(tmp_path, monkeypatch, model, seed):
    monkeypatch.setattr(memory, "MAX_BLOCK_BYTES", 4096)  # CSC gets several blocks
    rng, variable = np.random.default_rng(seed), [*MATRIX_GETTERS][seed // len(LAYOUTS)]
    data = draw_anndata(rng, LAYOUTS[seed % len(LAYOUTS)])
    compat = choose_option(rng, "0.13", "0.14")
    if choose_option(rng, "h5ad", "zarr") == "h5ad":
        compression = choose_option(rng, None, "gzip", "lzf")
        data.write_h5ad(path := tmp_path / "data.h5ad", compat=compat, compression=compression)
        expected, opened = anndata.read_h5ad(path), [anndata.read_h5ad(path, backed="r")]
    else:
        group = zarr.create_group(
            path := tmp_path / "data.zarr", zarr_format=choose_option(rng, 2, 3)
        )
        anndata.io.write_elem(group, "/", data, compat=compat)
        zarr.consolidate_metadata(path)
        expected, opened = anndata.read_zarr(path), []
    for source in (path, expected, anndata.experimental.read_lazy(path), *opened):
        assert_same_matrix(model, source, expected, variable)
        if variable == "X":
            assert_same_obs(model, source, expected)


@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_file_older_than_anndata_0_7_matches_anndata_reader(tmp_path, model, layout):
    values = sparse.random_array(SHAPE, density=0.5, format=layout, rng=0)
    with h5py.File(path := tmp_path / "old.h5ad", "w") as file:
        file.create_group("X").attrs.update(h5sparse_format=layout, h5sparse_shape=SHAPE)
        for part in ("data", "indices", "indptr"):
            file["X"][part] = getattr(values, part)
        rows = [(f"cell{index}", index / 2) for index in range(SHAPE[0])]
        file["obs"] = np.array(rows, [("index", "S8"), ("depth", "f8")])
        file["var"] = np.array([(name,) for name in "abcd"], [("index", "S8")])
    with pytest.warns(anndata.OldFormatWarning):
        expected = anndata.read_h5ad(path)
    assert_same_matrix(model, path, expected, "X")
    assert_same_obs(model, path, expected)


def test_lazy_csc_of_many_column_chunks_equals_the_matrix(tmp_path):
    values = sparse.random_array((30, 2500), density=0.05, format="csc", rng=0)
    anndata.AnnData(values).write_h5ad(path := tmp_path / "wide.h5ad")
    model = fit_estimator(values, 2)
    lazy = anndata.experimental.read_lazy(path)
    assert_allclose(model.transform(lazy), model.transform(values))
