"""The query from `to_sql` matches `predict`, in DuckDB and in a PostgreSQL server."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import psycopg
import pytest

import dfcm
from dfcm.errors import InputError
from dfcm.model.sql import quote_identifier
from support.helpers import fit_estimator, make_blobs

UNSAFE_NAME = 'a "b"; --%s'
UNSAFE_STRINGS = ["it's", "back\\", "'); DROP TABLE t; --", "é\n1"]
SQL_TYPES = {"f": "DOUBLE PRECISION", "i": "BIGINT", "b": "BOOLEAN", "M": "TIMESTAMP", "O": "TEXT"}


@pytest.fixture(scope="module")
def postgresql():
    candidates = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    initdb = candidates[-1] if candidates else shutil.which("initdb")
    if not initdb:
        pytest.skip("PostgreSQL is not installed")
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL does not run as root
    with tempfile.TemporaryDirectory(prefix="dfcm-pg-") as directory:

        def run_program(program, *arguments):
            command = [Path(initdb).with_name(program), "-D", f"{directory}/data", *arguments]
            subprocess.run(command, user=user, cwd=directory, check=True, stdout=subprocess.DEVNULL)

        if user:
            shutil.chown(directory, user)
        run_program("initdb", "-U", "dfcm", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        run_program("pg_ctl", "-l", f"{directory}/log", "-o", f"-h '' -k {directory} -F", "start")
        try:
            with psycopg.connect(host=directory, user="dfcm", dbname="postgres") as connection:
                connection.autocommit, connection.cursor_factory = True, psycopg.RawCursor
                connection.execute("SET standard_conforming_strings = off")
                connection.execute("SET TIME ZONE 'Asia/Tokyo'")
                yield connection
        finally:
            run_program("pg_ctl", "-m", "immediate", "stop")


@pytest.fixture(scope="module", params=["duckdb", "postgresql"])
def database(request):
    is_duckdb = request.param == "duckdb"
    connection = duckdb.connect() if is_duckdb else request.getfixturevalue("postgresql")
    connection.execute('CREATE SCHEMA "My data"')
    return connection


def score_in_database(database, model, frame, types=None, **options):
    types = {name: SQL_TYPES[column.dtype.kind] for name, column in frame.items()} | (types or {})
    columns = ", ".join(f"{quote_identifier(name)} {sql_type}" for name, sql_type in types.items())
    database.execute('DROP TABLE IF EXISTS "My data"."t""1"')
    database.execute(f'CREATE TABLE "My data"."t""1" ({columns})')
    rows = frame.astype(object).to_numpy()
    rows[::2][frame.isna().to_numpy()[::2]] = None  # odd rows keep NaN instead of NULL
    rows[frame.isna().to_numpy() & (frame.dtypes != "float64").to_numpy()] = None
    parameter_indices = np.arange(1, rows.size + 1).reshape(rows.shape)
    placeholders = ", ".join(f"({', '.join(f'${i}' for i in row)})" for row in parameter_indices)
    database.execute(f'INSERT INTO "My data"."t""1" VALUES {placeholders}', rows.ravel().tolist())
    cursor = database.execute(model.to_sql('My data.t"1', **options) + " ORDER BY id")
    return pd.DataFrame(cursor.fetchall(), columns=[column[0] for column in cursor.description])


def assert_sql_matches_predict(database, model, frame, types=None):
    result, column_count = score_in_database(database, model, frame, types), frame.shape[1]
    expected = model.predict_proba(frame)
    names = [f"membership_{j}" for j in range(expected.shape[1])]
    assert list(result) == [*frame, "label", *names]
    np.testing.assert_array_equal(result.iloc[:, column_count], model.predict(frame))
    np.testing.assert_allclose(result[names].to_numpy(float), expected, atol=1e-9)


def make_numeric_frame(row_count):
    frame = pd.DataFrame(
        np.abs(make_blobs(row_count, 4)[0]) * [1, 30, 1, 1],
        columns=[UNSAFE_NAME, "n", "label", "z0"],
    )
    return frame.assign(id=range(row_count))


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"scale": None, "m": 1},
        {"scale": "minmax", "m": 1.001},
        {"scale": "robust", "log": [UNSAFE_NAME, "n"]},
        {"scale": "standard", "metric": "cosine"},
        {"scale": "row", "missing": "partial"},
        {"missing": "partial", "max_missing": 0.25},
        {"metric": "manhattan"},
        {"variant": "noise"},
        {"variant": "entropy"},
        {"variant": "possibilistic"},
    ],
    ids=str,
)
def test_numeric_rows_with_missing_values_and_zero_distances(database, parameters):
    model, frame = fit_estimator(make_numeric_frame(300), **parameters), make_numeric_frame(30)
    frame.iloc[:2, 0] = frame.iloc[2:4, :2] = frame.iloc[4, :4] = np.nan
    frame.iloc[5, :4], frame.iloc[6, 0], frame.iloc[7, 1] = 0, 1e-200, 1e6
    frame.iloc[8:11, :4] = model.cluster_centers_
    assert_sql_matches_predict(database, model, frame)


@pytest.mark.parametrize("date_type", ["TIMESTAMP", "DATE", "TEXT"])
def test_category_date_and_boolean_columns(database, date_type):
    rng = np.random.default_rng(0)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(900, size=40), "D")
    frame = make_numeric_frame(40).assign(
        plan=UNSAFE_STRINGS * 10, day=days, flag=rng.random(40) < 0.5
    )
    frame["day"] = days.strftime("%Y-%m-%d") if date_type == "TEXT" else days
    model = fit_estimator(
        dfcm.open_data(frame, columns=["n", "plan", "day", "flag"]), missing="partial"
    )
    frame.loc[:3, "plan"] = ["unseen", " ", None, "\u00a0it's\t"]
    frame.loc[4, "day"] = None
    assert_sql_matches_predict(database, model, frame, {"day": date_type})


def test_list_column(database):
    frame = pd.DataFrame({"id": range(20), "v": make_blobs(20, 40)[0].tolist()})
    assert_sql_matches_predict(database, fit_estimator(frame), frame, {"v": "DOUBLE PRECISION[]"})


@pytest.mark.parametrize("m", [1, 2])
def test_tie_selects_first_cluster_and_prefix_avoids_name_collision(database, m):
    model = fit_estimator(pd.DataFrame({"label": [-2.0, 2.0] * 5}), 2, m=m)
    model.cluster_centers_ = np.array([[-2.0], [2.0]])
    frame = pd.DataFrame({"id": [0, 1], "label": [0.0, 2.0]})
    assert_sql_matches_predict(database, model, frame)
    assert score_in_database(database, model, frame, prefix="my ")["my label"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("parameters", "value"), [({"missing": "error"}, np.nan), ({"log": "n"}, -0.5)]
)
def test_row_that_predict_rejects_fails_query(database, parameters, value):
    model, frame = fit_estimator(make_numeric_frame(50), **parameters), make_numeric_frame(5)
    assert_sql_matches_predict(database, model, frame)
    frame.loc[1, "n"] = value
    with pytest.raises((duckdb.Error, psycopg.Error), match=r"missing=error|negative"):
        score_in_database(database, model, frame)


def test_unsupported_model_or_table_name_raises_input_error():
    with pytest.raises(InputError, match="gustafson-kessel"):
        fit_estimator(make_numeric_frame(100), variant="gustafson-kessel").to_sql("t")
    with pytest.raises(InputError, match="bare array"):
        fit_estimator(make_blobs()[0]).to_sql("t")
    with pytest.raises(InputError, match="cannot be a name"):
        fit_estimator(make_numeric_frame(100)).to_sql("a\0b")


NUMERIC_FRAME = pd.DataFrame(make_blobs(48, 2)[0], columns=["a", "b"]).assign(id=range(48))


def test_float_categories_match_regardless_of_database_formatting(database):
    frame = NUMERIC_FRAME.assign(grade=pd.Categorical([1.0, 2.5, 1e20] * 16))
    model = fit_estimator(dfcm.open_data(frame, ["a", "b", "grade"]))
    new_rows = frame.assign(grade=[1.0, 2.5, 1e20, 7.0, np.nan, 1.0] * 8)
    assert_sql_matches_predict(database, model, new_rows)


def test_vectors_stored_as_text_match(database):
    frame = pd.DataFrame(
        {"id": range(48), "vector": map(str, NUMERIC_FRAME[["a", "b"]].values.tolist())}
    )
    assert_sql_matches_predict(database, fit_estimator(frame), frame)


def test_stored_na_values_are_missing(database):
    frame = NUMERIC_FRAME.assign(a=NUMERIC_FRAME["a"].mask(NUMERIC_FRAME.index < 5, -9999))
    model = fit_estimator(dfcm.open_data(frame, na_values=-9999))
    assert (model.predict(frame)[:5] == -1).all()
    assert_sql_matches_predict(database, model, frame)


@pytest.mark.parametrize("timezone", [None, "UTC"])
def test_dates_match_under_a_non_iso_date_style(postgresql, timezone):
    frame = NUMERIC_FRAME.assign(
        time=pd.date_range("2024-01-01", periods=48, freq="h", tz=timezone)
    )
    model = fit_estimator(dfcm.open_data(frame, "time"))
    query = model.to_sql("dates") + " ORDER BY id"
    with postgresql.transaction(force_rollback=True):
        postgresql.execute(f"CREATE TABLE dates (id INT, time TIMESTAMP{'TZ' if timezone else ''})")
        for row in frame[["id", "time"]].itertuples(index=False):
            postgresql.execute("INSERT INTO dates VALUES ($1, $2)", row)
        postgresql.execute("SET LOCAL DateStyle = 'SQL, DMY'")
        rows = postgresql.execute(f"SELECT membership_0 FROM ({query}) AS q").fetchall()
    np.testing.assert_allclose(np.ravel(rows), model.predict_proba(frame)[:, 0], atol=1e-9)


def test_query_runs_on_a_latin1_database(postgresql):
    frame = NUMERIC_FRAME.assign(plan=["frée", "\xa0pro "] * 24)
    model = fit_estimator(dfcm.open_data(frame, ["a", "b", "plan"]))
    postgresql.execute("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0")
    options = {"host": postgresql.info.host, "user": "dfcm", "cursor_factory": psycopg.RawCursor}
    with psycopg.connect(dbname="latin", **options) as connection:
        connection.execute('CREATE SCHEMA "My data"')
        assert_sql_matches_predict(connection, model, frame)


def test_grouped_model_with_cluster_names(database):
    frame = pd.DataFrame(make_blobs(90, 2)[0], columns=["a", "b"]).assign(id=range(90))
    frame["g"] = np.resize(UNSAFE_STRINGS[:3], 90)
    model = dfcm.GroupedFuzzyCMeans(3, group_by="g", random_state=0).fit(frame)
    model.models_["it's"] = fit_estimator(dfcm.open_data(frame, columns=["a", "b"]), m=1)
    frame.loc[:1, "g"] = [None, "new"]
    assert_sql_matches_predict(database, model, frame)
    result = score_in_database(database, model.set_cluster_names(UNSAFE_STRINGS[:3]), frame)
    assert result.label_name[2:].tolist() == model.assign(frame).label_name[2:].tolist()
