"""The signatures, attributes and `--json` keys that users' programs depend on."""

import inspect
import json
import operator
from pathlib import Path

import numpy as np
import pytest

import dfcm
from support.helpers import fit_estimator, make_blobs

SIGNATURES = Path(__file__).with_name("public_signatures.txt").read_text().splitlines()
STATUS_KEYS = {"status", "exit_code"}
MODEL_KEYS = {
    *("n_rows", "n_rows_skipped", "missing_values", "n_features", "features", "m", "m_reason"),
    *("objective", "n_iter", "n_passes", "converged", "scale", "findings", "unpinned"),
    *("approximate", "centres_in_words", "n_clusters", "cluster_centers"),
}
JOB_KEYS = {"input", "cluster_sizes", "n_rows_unlabelled", "already_done", "outputs", "seconds"}
JSON_KEYS = {
    "fit x.npy -k 3 -o out": MODEL_KEYS | JOB_KEYS,
    "fit x.npy --init model.json --stability -o out": MODEL_KEYS
    | JOB_KEYS
    | {"moved", "stability"},
    "select x.npy -k 2:3 -o out": MODEL_KEYS
    | JOB_KEYS
    | {"indices", "verdict", "runners_up", "near_ties", "stands_out"},
    "predict model.json x.npy -o out.csv --fail-on-drift": JOB_KEYS
    | {"n_rows", "drift", "drifted", "findings"},
    "inspect model.json": MODEL_KEYS | {"model", "parameters"},
    "inspect x.npy": {
        *("input", "format", "n_files", "n_rows", "shape", "n_features", "features", "kept"),
        *("dtype", "n_blocks", "data_bytes", "bytes_per_thread", "cached", "memory_bytes", "notes"),
    },
}
X = make_blobs(200)[0]


@pytest.mark.parametrize("expected", SIGNATURES, ids=lambda line: line.partition("(")[0])
def test_signature_is_unchanged(expected):
    name = expected.partition("(")[0]
    parameters = inspect.signature(operator.attrgetter(name)(dfcm)).parameters.values()
    unannotated = [
        parameter.replace(annotation=parameter.empty)
        for parameter in parameters
        if parameter.name != "self"
    ]
    assert f"{name}{inspect.Signature(unannotated)}" == expected


@pytest.mark.parametrize("command", JSON_KEYS)
def test_json_keys_are_unchanged(command, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    fit_estimator(X).save("model.json")
    summary = json.loads(cli(*command.split(), "--json").stdout)
    assert summary.keys() == STATUS_KEYS | JSON_KEYS[command]


def test_documented_attributes_exist():
    selection = dfcm.select(X, [2, 3], random_state=0)
    model = selection.best
    assert (model.model_.findings, model.model_.unpinned) == ([], [])
    documented = [
        (selection, "table best runners_up near_ties stands_out verdict"),
        (model, "cluster_centers_ m_ scale_ notes_ objective_ objective_history_ n_iter_ labels_"),
        (model, "converged_ n_passes_ n_rows_ n_rows_skipped_"),
        (model.drift(X), "drifted shares features unseen_categories"),
        (dfcm.open_data(X), "notes"),
        (dfcm.reference.fcm(X, 2), "centers memberships objective n_iter"),
        (dfcm, "InputError OutputExistsError ClusterError CoincidentCentresWarning"),
        (dfcm, "SuspectClustersWarning"),
    ]
    missing = [
        name for owner, names in documented for name in names.split() if not hasattr(owner, name)
    ]
    assert missing == []
