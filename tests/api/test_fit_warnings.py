"""Warnings for clusters caused by feature units, sentinels or outliers, and the suggested fixes."""

import re

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits, load_iris, load_sample_image, load_wine

import dfcm
from support.helpers import fit_estimator, make_blobs

X = make_blobs(2000, 3, 3)[0]


def copy_with_value(index, value, dtype=float):
    rows = X.astype(dtype)
    rows[index] = value
    return rows


TABLE_WITH_TIME_ROW = pd.DataFrame(
    np.vstack([[0, 300, 900], X]), ["TIME", *map(str, range(2000))], list("abc")
)
SKEWED_TABLE = pd.DataFrame(
    np.random.default_rng(0).lognormal(3, 1.5, (3000, 2)), columns=["a", "b"]
)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (load_wine().data, r"Feature 12 alone decides.*scale='standard'"),
        (
            copy_with_value(np.s_[:500], -9999),
            r"one repeated value.*25\.0%.*nodata.*na_values=-9999 ",
        ),
        (copy_with_value(np.s_[:100, 1], -9999), r"Feature 1 is -9999 in 5\.0%"),
        (
            copy_with_value(np.s_[:900], np.finfo("f4").min, "f4"),
            r"na_values=-3\.4028234663852886e\+38",
        ),
        (np.vstack([X + 25, np.zeros((700, 3))]), r"one repeated row.*na_values=0 "),
        (
            copy_with_value(np.s_[7, 2], 1e5),
            r"only 1 row.*Feature 2 is 100000 in data row 8.*noise",
        ),
        (TABLE_WITH_TIME_ROW, r"only 1 row.*'c' is 900 in data row 1 \('TIME'\)"),
        (SKEWED_TABLE, r"so skewed.*log='[ab]'"),
    ],
)
def test_suspect_clusters_emit_a_warning_with_the_cause(data, message):
    with pytest.warns(dfcm.SuspectClustersWarning, match=message):
        model = fit_estimator(data, 4)
    assert re.search(message, model.model_.findings[0])


@pytest.mark.parametrize(
    ("data", "k"),
    [
        (load_iris().data, 3),
        (load_wine(as_frame=True).data, 3),
        (load_digits().data, 10),
        (load_sample_image("china.jpg")[::3, ::3], 6),
        (make_blobs(1000, 2, 2)[0] + np.repeat([[0, 0], [500, 0]], 500, axis=0), 4),
        (np.column_stack([X, (np.arange(2000) < 40) * np.linspace(1, 2, 2000) / 1e6]), 3),
        (np.repeat(np.eye(3), 50, axis=0), 3),
        (pd.DataFrame(X).assign(flag=X[:, 0] > 3), 3),
    ],
)
def test_valid_clusters_have_no_findings(data, k):
    assert fit_estimator(data, k).model_.findings == []


def test_suggested_options_remove_the_findings():
    assert fit_estimator(SKEWED_TABLE, 4, log="*").model_.findings == []
    model = fit_estimator(dfcm.open_data(copy_with_value(np.s_[:500], -9999), na_values=-9999))
    assert (model.model_.findings, model.n_rows_skipped_) == ([], 500)


def test_finding_precedes_the_report_sections():
    page = dfcm.report.render(fit_estimator(copy_with_value(np.s_[:500], -9999), 4))
    assert page.index("one repeated value") < page.index("<h2")


def create_sentinel_table():
    table = pd.DataFrame(make_blobs(1918, 4, 2)[0], columns=list("abcd"))
    table.loc[[5, 700, 1500], "a"] = -999
    return table


def create_intensities():
    rng = np.random.default_rng(0)
    values = np.exp(rng.normal(20, 2, (1000, 1)) + rng.normal(0, 0.5, (1000, 4)))
    return pd.DataFrame(values * (rng.random(values.shape) > 0.2), columns=list("abcd"))


def create_long_table(key):
    steps = np.tile(np.arange(8.0), 40)
    return pd.DataFrame({"hour": steps, "value": X[:320, 0], key: np.repeat(range(40), 8)})


UNEQUAL_SPREADS = pd.DataFrame(
    make_blobs(400, 4)[0] * [1, 1, 200, 200], columns=["V1", "V2", "V3", "V4"]
)


@pytest.mark.parametrize(
    ("data", "parameters", "message"),
    [
        (create_sentinel_table(), {}, r"'a' is -999 in 0\.16%.*na_values=-999 "),
        (create_intensities(), {"log": "*"}, r"'a' is 0 in \d+% .*na_values=0 "),
        (create_long_table("id"), {}, r"one row for each 'id' and 'hour'.*pivot"),
        (create_long_table("gene").astype({"gene": str}), {}, r"each 'gene' and 'hour'.*pivot"),
        (UNEQUAL_SPREADS, {}, r"'V[34]' has \d+ times the spread.*scale='standard'"),
    ],
)
def test_table_that_misleads_the_fit_gives_a_warning(data, parameters, message):
    with pytest.warns(dfcm.SuspectClustersWarning, match=message):
        fit_estimator(data, 2, **parameters)


@pytest.mark.parametrize(
    ("data", "parameters"),
    [
        (dfcm.open_data(create_sentinel_table(), na_values=-999), {}),
        (dfcm.open_data(create_intensities(), na_values=0), {"log": "*"}),
        (SKEWED_TABLE.round() * (X[:1500, :1].repeat(2, 0) > -5), {"log": "*"}),
        (UNEQUAL_SPREADS, {"scale": "standard"}),
        (load_digits(as_frame=True).data, {}),
        (pd.DataFrame(X, columns=list("abc")).assign(id=np.arange(2000) // 5), {}),
    ],
)
def test_ordinary_or_corrected_table_gives_no_warning(data, parameters):
    assert fit_estimator(data, 2, **parameters).model_.findings == []


def test_headerless_csv_is_scaled_as_with_a_header(tmp_path):
    UNEQUAL_SPREADS.to_csv(tmp_path / "bare.csv", header=False, index=False)
    expected = fit_estimator(UNEQUAL_SPREADS.set_axis(list("abcd"), axis=1))
    model = fit_estimator(tmp_path / "bare.csv")
    assert model.scale_ == expected.scale_ == "standard"
    np.testing.assert_allclose(model.cluster_centers_, expected.cluster_centers_)
