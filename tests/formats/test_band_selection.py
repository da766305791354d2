"""Selection of features from the bands and variables of a grid."""

from dataclasses import replace

import dask
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import dfcm
from dfcm.sources.grid import feature_selection, grid_source
from dfcm.sources.options import ReadOptions
from dfcm.sources.registry import describe_input
from support.helpers import fit_estimator

NAMES = ["B1", "B2", "B*", "QA"]
VALUES = np.random.default_rng(0).normal(size=(4, 6, 7)) + 10 * np.arange(4)[:, None, None]
CUBE = xr.DataArray(VALUES, {"band": NAMES}, ("band", "y", "x"))


@pytest.mark.parametrize("data", [CUBE, CUBE.to_dataset("band")], ids=["bands", "variables"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"columns": ["QA", "B[12]"]}, ["QA", "B1", "B2"]),
        ({"columns": ["B*", "B1"]}, ["B*", "B1"]),
        ({"exclude_columns": "Q*"}, ["B1", "B2", "B*"]),
        ({"columns": "B?", "exclude_columns": "B2"}, ["B1", "B*"]),
    ],
)
def test_patterns_select_features(data, options, expected):
    model = fit_estimator(dfcm.open_data(data, **options), 1)
    assert list(model.feature_names_in_) == expected
    assert_allclose(model.cluster_centers_[0], CUBE.sel(band=expected).mean(("y", "x")))
    assert model.predict(data).shape == (6, 7)


@pytest.mark.parametrize("data", [CUBE, CUBE.to_dataset("band")], ids=["bands", "variables"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": "C*"}, r"no feature 'C\*'"),
        ({"exclude_columns": "C*"}, r"no feature 'C\*'"),
        ({"exclude_columns": "*"}, "no feature left"),
        ({"reference_grid": "grid.tif"}, "reference_grid= has no meaning"),
        ({"combine": "features"}, "combine= has no meaning"),
    ],
)
def test_inapplicable_option_raises_input_error(data, options, message):
    with pytest.raises(dfcm.InputError, match=message):
        dfcm.open_data(data, **options)


def test_excluded_feature_is_read_only_on_request():
    schema = describe_input(CUBE, ReadOptions())
    ((name, variable),) = schema.variables.items()
    schema = replace(schema, variables={name: replace(variable, excluded_features={1: "noisy"})})
    default_source = grid_source.create_grid_source(
        feature_selection.select_features(schema, ReadOptions(), None)
    )
    assert default_source.features == ["B1", "B*", "QA"]
    assert "Left out, noisy: 'B2'." in default_source.notes
    requested = feature_selection.select_features(
        schema, ReadOptions(columns=("B2", "QA")), None
    ).signature
    assert requested.features == ["B2", "QA"]
    assert feature_selection.select_features(
        schema, ReadOptions(), requested
    ).signature.features == ["B2", "QA"]


def test_temporary_copy_is_not_shared_between_na_values(tmp_path):
    image = np.resize(np.float32([100, 200, -9999]), (10, 600, 600))
    for index in range(4):
        steps = {"time": 10 * index + np.arange(10)}
        encoding = {"value": {"chunksizes": (1, 600, 600), "zlib": True, "complevel": 1}}
        dataset = xr.Dataset({"value": (("time", "y", "x"), image)}, steps)
        dataset.to_netcdf(tmp_path / f"part_{index}.nc", encoding=encoding)
    minimums = []
    with dask.config.set({"dfcm.memory-limit": "100MB"}):
        for na_values in (None, -9999):
            source = dfcm.open_data(tmp_path, feature_dim="time", na_values=na_values)
            tile = source.plan_layout().blocks.nodes[0]
            assert tile.stack is not source.stack, "The cube was not restacked"
            minimums.append(np.nanmin(next(iter(tile))))
    assert minimums == [-9999, 100]


def test_univariate_series_require_feature_dim():
    series = VALUES.reshape(24, 7, 1)
    with pytest.raises(dfcm.InputError, match="24 series of 7 steps"):
        dfcm.open_data(series)
    for feature_dim, expected_row_count in ((1, 24), (-1, 24 * 7)):
        model = fit_estimator(dfcm.open_data(series, feature_dim=feature_dim), 2)
        assert model.n_rows_ == model.predict(series).size == expected_row_count
