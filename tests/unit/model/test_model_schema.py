"""A model file has a fixed set of keys, and a corrupt file raises `InputError`."""

import contextlib
import copy
import json

import numpy as np
import pandas as pd
import pytest

import dfcm
from dfcm.jobs.evaluation import summarize_model
from support import STORED_DIRECTORY
from support.helpers import fit_estimator

VERSION_2_DIRECTORY = STORED_DIRECTORY / "v2"
VERSION_3_KEYS = {
    *("na_values", "weight_column", "masked", "mask_exclude_values", "mask_exclude_bits"),
    *("mask_band", "coincident", "fitted_inputs"),
}
TABLE = pd.read_parquet(VERSION_2_DIRECTORY / "inputs/mixed.parquet")
DOCUMENT = json.loads((VERSION_2_DIRECTORY / "models/log-categories-dates.json").read_text())


def load_document(document, directory):
    (directory / "model.json").write_text(json.dumps(document))
    return dfcm.load(directory)


def generate_key_paths(value, path=()):
    """Yield the path of every key, and of every list's first element."""
    is_container = isinstance(value, dict | list) and value
    for key in () if not is_container else value if isinstance(value, dict) else [0]:
        yield (*path, key)
        yield from generate_key_paths(value[key], (*path, key))


def test_version_3_has_exactly_these_keys(tmp_path):
    fit_estimator(TABLE[["a", "b"]]).save(tmp_path / "model.json")
    document = json.loads((tmp_path / "model.json").read_text())
    assert document.keys() == DOCUMENT.keys() | VERSION_3_KEYS
    for key in ("parameters", "space", "baseline"):
        assert document[key].keys() == DOCUMENT[key].keys()
    for key in VERSION_3_KEYS:
        with pytest.raises(dfcm.InputError, match=key):
            load_document({k: v for k, v in document.items() if k != key}, tmp_path)


@pytest.mark.parametrize("key", DOCUMENT)
def test_missing_key_raises_input_error(key, tmp_path):
    with pytest.raises(dfcm.InputError, match=key):
        load_document({k: v for k, v in DOCUMENT.items() if k != key}, tmp_path)


@pytest.mark.parametrize("replacement", [None, -1, "text", [], [[]], {}, True], ids=repr)
def test_wrongly_typed_value_raises_input_error_or_preserves_labels(replacement, tmp_path):
    expected = load_document(DOCUMENT, tmp_path).predict(TABLE)
    for *parents, key in generate_key_paths(DOCUMENT):
        container = document = copy.deepcopy(DOCUMENT)
        for parent in parents:
            container = container[parent]
        is_other_number = replacement == -1 and type(container[key]) is float
        container[key] = replacement
        with contextlib.suppress(dfcm.InputError):
            model = load_document(document, tmp_path)
            labels = model.predict(TABLE)
            summarize_model(model.model_)
            model.to_sql("customers")
            assert is_other_number or np.array_equal(labels, expected), (*parents, key)
