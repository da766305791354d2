"""Drift limits: those learned from the fitted partitions, `thresholds=`, and the findings."""

import json
import math

import numpy as np
import pandas as pd
import pytest

import dfcm
from dfcm.engine import statistics_pass
from dfcm.errors import InputError
from support.helpers import fit_estimator

COLUMNS = ["size", "delay", "site"]
KINDS = ["share", "mean", "spread", "distance", "missing", "category"]


def create_day(seed, n=1200):
    """Three clusters by size. Each day has its own level of delay, and of missing delays."""
    rng = np.random.default_rng(seed)
    delay = rng.normal(rng.normal(0, 0.6), 1, n)
    return pd.DataFrame(
        {
            "size": rng.normal(10.0 * rng.choice(3, n), 1),
            "delay": np.where(rng.random(n) < rng.uniform(0, 0.15), np.nan, delay),
            "site": rng.choice(["a", "b"], n),
        }
    )


def fit_days(directory, keys, day_count=20, **params):
    days = [create_day(day).assign(**keys(day)) for day in range(day_count)]
    pd.concat(days).to_parquet(directory, partition_cols=list(keys(0)), index=False)
    return fit_estimator(dfcm.open_data(directory, COLUMNS), scale=None, **params)


def count_flagged_days(model, **options):
    return sum(bool(model.drift(create_day(seed), **options)) for seed in range(100, 120))


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("days")
    model = fit_days(directory / "table", lambda day: {"dt": f"2027-01-{day + 1:02}"})
    model.save(directory / "model.json")
    return directory / "model.json"


@pytest.fixture(scope="module")
def model(model_path):
    return dfcm.load(model_path)


def test_unseen_days_pass_only_under_the_learned_limits(model, model_path):
    assert count_flagged_days(model) <= 2
    assert count_flagged_days(model, thresholds={"mean": 0.2}) >= 10
    assert "between partitions by dt" in repr(model.drift(create_day(100)))
    rows = pd.read_parquet(model_path.parent / "table")[COLUMNS]
    flat_model = fit_estimator(dfcm.open_data(rows, COLUMNS), scale=None)
    assert count_flagged_days(flat_model) >= 10
    assert flat_model.n_passes_ == model.n_passes_


@pytest.mark.parametrize("missing", ["skip", "partial"])
def test_limits_are_learned_from_a_sample_of_the_rows(tmp_path, monkeypatch, missing):
    monkeypatch.setattr(statistics_pass, "SAMPLE_ROWS", 6000)
    model = fit_days(tmp_path, lambda day: {"month": 1, "day": day}, missing=missing)
    assert count_flagged_days(model) <= 2
    day = create_day(100)
    drift = model.drift(day[(day["size"] > 5) | (day.index % 2 == 0)])
    assert drift.partition_keys == ["month", "day"] and drift.shares["drifted"][0]


@pytest.mark.parametrize(
    ("change", "kind", "feature", "expected", "actual"),
    [
        (lambda day: day.eval("size = 1.6 * size"), "mean", "size", 10, 16),
        (lambda day: day.eval("delay = delay / 60"), "spread", "delay", 0.9, 0.1),
        (lambda day: day.assign(delay=day["delay"][::2]), "missing", "delay", 0.07, 0.55),
        (lambda day: day.replace({"site": {"b": "c"}}), "category", "site", 0, 0.5),
        (lambda day: day.query("size > 5 or index % 2 == 0"), "share", "cluster 0", 0.33, 0.2),
        (lambda day: day.eval("size = size + 4"), "distance", None, 3.3, 5),
    ],
    ids=["mean", "spread", "missing", "category", "share", "distance"],
)
def test_fault_has_a_finding_that_its_threshold_disables(
    model, change, kind, feature, expected, actual
):
    drift = model.drift(rows := change(create_day(100)))
    (finding,) = [found for found in drift.findings if found[:2] == (kind, feature)]
    assert finding[2:] == pytest.approx((expected, actual), rel=0.15, abs=0.08)
    assert len(drift.findings) == len(drift.reasons)
    assert kind not in {found.kind for found in model.drift(rows, {kind: math.inf}).findings}
    assert not model.drift(rows, dict.fromkeys(KINDS, math.inf))


def test_tolerated_shift_of_the_mean_is_not_a_change_of_spread(model):
    rows = create_day(100).eval("delay = delay - delay.mean() + 1")
    assert not model.drift(rows, {"mean": 2, "spread": 0.3, "distance": 1})


def test_variation_between_regions_applies_only_to_one_region(tmp_path):
    model = fit_days(tmp_path, lambda day: {"region": f"r{day}"}, day_count=8)
    assert model.drift(dfcm.open_data(tmp_path, where={"region": "r3"})).partition_keys == [
        "region"
    ]
    assert model.drift(tmp_path).partition_keys == model.drift(create_day(3)).partition_keys == []


def test_limits_are_learned_from_partitioned_csv_files(tmp_path):
    for day in range(8):
        (directory := tmp_path / f"dt=2027-01-0{day + 1}").mkdir()
        create_day(day).to_csv(directory / "rows.csv", index=False)
    model = fit_estimator(dfcm.open_data(tmp_path, COLUMNS), scale=None)
    assert model.drift(create_day(100)).partition_keys == ["dt"]
    assert count_flagged_days(model) <= 2


def test_limits_come_from_the_partitions_nearest_in_size(tmp_path):
    model = fit_days(tmp_path, lambda day: {"day": day // 4, "hour": day % 4})
    assert model.drift(create_day(100)).partition_keys == ["day", "hour"]
    assert model.drift(create_day(100, 5000)).partition_keys == ["day"]


@pytest.mark.parametrize("thresholds", [0.5, {"means": 1}, {"mean": -1}, {"mean": math.nan}])
def test_invalid_thresholds_raise_input_error(model, thresholds):
    with pytest.raises(InputError, match="thresholds"):
        model.drift(create_day(100), thresholds)


def test_command_line_takes_thresholds_and_reports_findings(model_path, tmp_path, cli):
    create_day(100).replace({"site": {"b": "c"}}).to_parquet(path := tmp_path / "day.parquet")
    command = ["predict", model_path, path, "-o", tmp_path / "out.parquet"]
    assert "--fail-on-drift" in cli(*command, "--thresholds", "mean=1", code=2).stderr
    command.append("--fail-on-drift")
    for invalid in ("mean", "means=1"):
        assert "thresholds" in cli(*command, "--thresholds", invalid, code=2).stderr
    assert not (tmp_path / "out.parquet").exists()
    finding = json.loads(cli(*command, "--json", code=6).stdout)["findings"][0]
    actual = pytest.approx(0.5, abs=0.05)
    assert finding == {"kind": "category", "feature": "site", "expected": 0, "actual": actual}
    assert "No drift" in cli(*command, "--thresholds", "category=0.9,mean=inf,spread=inf").stdout
