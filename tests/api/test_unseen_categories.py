import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import dfcm
from dfcm.jobs.reading import open_for_model
from support.helpers import fit_estimator

pytestmark = pytest.mark.usefixtures("small_blocks")

TRAINING_ROWS = pd.DataFrame({"spend": np.arange(1200) % 7 + 0.5, "plan": ["free", "pro"] * 600})
NEW_ROWS = TRAINING_ROWS.assign(plan=["free", "team", " team", None, "007", "pro"] * 200)


@pytest.fixture(scope="module")
def model():
    return fit_estimator(dfcm.open_data(TRAINING_ROWS, columns=["spend", "plan"]), 2)


@pytest.fixture(params=["pandas", "categorical", "dask", "parquet", "csv"])
def new_rows(request, tmp_path):
    NEW_ROWS.to_parquet(tmp_path / "rows.parquet", row_group_size=100)
    NEW_ROWS.to_csv(tmp_path / "rows.csv", index=False)
    in_memory = {
        "pandas": NEW_ROWS,
        "categorical": NEW_ROWS.astype(
            {"plan": pd.CategoricalDtype([*{*NEW_ROWS["plan"].dropna()}, "unused"])}
        ),
        "dask": dd.from_pandas(NEW_ROWS, npartitions=3),
    }
    return in_memory.get(request.param, tmp_path / f"rows.{request.param}")


def get_warnings(caplog):
    return [message for message in caplog.messages if "has not seen" in message]


def test_unseen_values_are_counted_by_name(model, new_rows):
    counts = open_for_model(model.model_, new_rows).count_unseen_categories()
    assert counts == {"plan": {"team": 400, "007": 200}}


def test_numeric_csv_cells_are_counted_as_written(model, tmp_path):
    TRAINING_ROWS.assign(plan="007").to_csv(tmp_path / "rows.csv", index=False)
    counts = open_for_model(model.model_, tmp_path / "rows.csv").count_unseen_categories()
    assert counts == {"plan": {"007": 1200}}


def test_counts_are_capped_and_keep_the_most_frequent_value(model):
    rows = TRAINING_ROWS.assign(plan=[f"plan {index}" for index in range(1100)] + ["team"] * 100)
    counts = open_for_model(model.model_, rows).count_unseen_categories()["plan"]
    assert (len(counts), counts["team"]) == (1000, 100)


@pytest.mark.parametrize("method", ["predict", "assign"])
def test_scoring_logs_one_warning(model, new_rows, method, caplog):
    result = getattr(model, method)(new_rows)
    is_lazy = hasattr(result, "compute")
    if is_lazy:
        result.compute()
    (warning,) = get_warnings(caplog)
    assert ("plan=team" if is_lazy else "plan=team (400 rows)") in warning


def test_only_unseen_values_are_logged(model, caplog):
    model.predict(TRAINING_ROWS)
    model.predict({"spend": 1.0, "plan": " pro"})
    assert not get_warnings(caplog)
    model.predict({"spend": 1.0, "plan": "team"})
    (warning,) = get_warnings(caplog)
    assert "plan=team" in warning


def test_write_logs_one_warning_with_counts(model, tmp_path, caplog):
    NEW_ROWS.to_parquet(tmp_path / "rows.parquet", row_group_size=100)
    model.write(tmp_path / "rows.parquet", tmp_path / "scored.parquet")
    (warning,) = get_warnings(caplog)
    assert "plan=team (400 rows)" in warning
