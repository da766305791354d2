"""The model applies log transforms and encodes categories and dates, so it scores raw rows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dfcm
from support.helpers import fit_estimator

RNG = np.random.default_rng(0)
TRUE_LABELS = RNG.integers(3, size=600)
CUSTOMERS = pd.DataFrame(
    {
        "spend": RNG.lognormal(2 + 2.5 * TRUE_LABELS, 0.5).round(2),
        "plan": np.array(["basic", "o'neill", "pro"])[(TRUE_LABELS + (RNG.random(600) < 0.1)) % 3],
        "joined": pd.Timestamp("2020")
        + pd.to_timedelta(RNG.integers(200, size=600) + 300 * TRUE_LABELS, "D"),
    }
)
COLUMNS = list(CUSTOMERS)


def preprocess_with_numpy(frame):
    numeric = np.column_stack(
        [np.log1p(frame["spend"]), (frame["joined"] - pd.Timestamp("1970")).dt.days]
    )
    indicators = pd.get_dummies(frame["plan"]).to_numpy() / np.sqrt(2)
    return np.column_stack(
        [numeric[:, 0] / numeric[:, 0].std(), indicators, numeric[:, 1] / numeric[:, 1].std()]
    )


@pytest.mark.parametrize("name", ["frame", "x.parquet", "x.csv"])
def test_fit_equals_fit_on_numpy_preprocessed_rows(name, tmp_path, small_blocks):
    CUSTOMERS.astype({"plan": "category"}).to_parquet(tmp_path / "x.parquet", row_group_size=100)
    CUSTOMERS.to_csv(tmp_path / "x.csv", index=False)
    data = CUSTOMERS if name == "frame" else tmp_path / name
    fit_estimator(dfcm.open_data(data, COLUMNS), log="spend", tol=1e-12).save(
        tmp_path / "model.json"
    )
    model = dfcm.load(tmp_path / "model.json")
    expected = fit_estimator(preprocess_with_numpy(CUSTOMERS), tol=1e-12)
    assert model.feature_names_in_[1:4].tolist() == ["plan=basic", "plan=o'neill", "plan=pro"]
    for rows in (data, CUSTOMERS[COLUMNS[::-1]]):
        assert_allclose(
            model.predict_proba(rows),
            expected.predict_proba(preprocess_with_numpy(CUSTOMERS)),
            atol=1e-5,
        )
    median_spend = CUSTOMERS.groupby(TRUE_LABELS)["spend"].median()
    assert_allclose(model.cluster_centers_[:, 0], median_spend, rtol=0.15)
    row = CUSTOMERS.iloc[0].to_dict()
    assert_array_equal(model.predict(row), expected.labels_[:1])


def test_unseen_category_is_equidistant_and_blank_is_missing():
    model = fit_estimator(dfcm.open_data(CUSTOMERS, "plan"))
    distances = model.transform(pd.DataFrame({"plan": ["gold", "pro", " ", None]}))
    assert_allclose(distances[0], np.sqrt(0.5), rtol=1e-6)
    assert_allclose(np.sort(distances[1]), [0, 1, 1], atol=1e-6)
    assert np.isnan(distances[2:]).all()


def test_log_does_not_modify_input_array():
    rows = CUSTOMERS[["spend"]].to_numpy(copy=True)
    assert_array_equal(fit_estimator(rows, log=[0]).labels_, fit_estimator(np.log1p(rows)).labels_)
    assert_array_equal(rows[:, 0], CUSTOMERS["spend"])


@pytest.mark.parametrize(
    ("overrides", "log", "message"),
    [
        ({"spend": -2.5}, "spend", "'spend' holds -2.5, and log needs values ≥ 0"),
        ({}, "spent", "log names 'spent'"),
        ({"plan": [f"plan {i}" for i in range(600)]}, None, "over 500 different values"),
        ({"plan": CUSTOMERS["spend"].astype(str)}, None, "numbers as text"),
        ({"joined": "01/02/2024"}, None, "order of day and month is ambiguous"),
    ],
)
def test_invalid_preprocessing_input_raises_input_error(overrides, log, message):
    with pytest.raises(dfcm.InputError, match=message):
        fit_estimator(dfcm.open_data(CUSTOMERS.assign(**overrides), COLUMNS), log=log)


@pytest.mark.parametrize("partition_columns", [None, ["plan"]])
def test_parquet_and_data_frame_categories_encode_equally(tmp_path, partition_columns):
    frame = CUSTOMERS.sort_values("plan", kind="stable")
    frame.to_parquet(
        path := tmp_path / "x.parquet", partition_cols=partition_columns, row_group_size=70
    )
    model = fit_estimator(dfcm.open_data(frame, columns=COLUMNS))
    assert_allclose(model.predict_proba(path), model.predict_proba(frame))
