"""Made the files in `v1`, with dfcm 0.1.0 on the path: python make_v1.py DIRECTORY"""

import os
import sys
from unittest import mock

import numpy as np
import pandas as pd
import xarray as xr

import dfcm
from dfcm.cli.commands import app

os.makedirs(sys.argv[1])
os.chdir(sys.argv[1])
random = np.random.default_rng(0)
rows = (np.tile([[0, 0], [6, 1], [2, 7]], (40, 1)) + random.normal(size=(120, 2))).round(2)
pd.DataFrame(rows, columns=["a", "b"]).to_parquet("in.parquet", row_group_size=60)
coords = {"band": ["a", "b"], "x": np.arange(12), "height": ("y", np.arange(10.0))}
image = xr.DataArray(rows.T.reshape(2, 10, 12), dims=["band", "y", "x"], coords=coords)

expected = {}
for name, params in {
    "plain": {},
    "scaled": {"scale": "standard", "metric": "cosine"},
    **{name: {"variant": name} for name in ("noise", "possibilistic", "gustafson-kessel")},
}.items():
    model = dfcm.FuzzyCMeans(3, random_state=0, **params).fit("in.parquet")
    model.save(f"models/{name}.json")
    expected[name] = model.predict_proba(rows)[:12]
np.savez("memberships.npz", **expected)

model = dfcm.load("models/plain.json")
model.write("in.parquet", "out.parquet")
dfcm.FuzzyCMeans(3, random_state=0).fit(image).write(image, "out.zarr")
slow = {"random_state": 0, "solver": "plain", "max_iter": 2}
dfcm.FuzzyCMeans(3, checkpoint="checkpoint", **slow).fit("in.parquet")

blank = mock.patch("dfcm.report.cluster_sections.pictures", lambda *_: "")  # to keep it small
with blank, mock.patch("dfcm.report.cluster_sections.ambiguity", lambda *_: ""):
    app(["fit", "in.parquet", "-k", "3", "-o", "finished"], standalone_mode=False)
stop = mock.patch("dfcm.model.Model.save", side_effect=KeyboardInterrupt)
with stop:
    command = "fit in.parquet -k 3 -o unfinished --solver plain --max-iter 2"
    app(command.split(), standalone_mode=False)
