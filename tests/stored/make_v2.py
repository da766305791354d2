"""Made the files in `v2`, with dfcm 0.2.0 and `tests/` on the path: python make_v2.py DIRECTORY"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import dask
import nibabel
import numpy as np
import pandas as pd
import portable_filesystem  # noqa: F401
import rasterio
import xarray as xr
from scipy import sparse

import dfcm
from dfcm import variants
from dfcm.cli.commands import app
from dfcm.outputs.staging import _BlockWriter

assert dfcm.__version__ == "0.2.0"
os.makedirs(f"{sys.argv[1]}/inputs")
os.chdir(sys.argv[1])

random = np.random.default_rng(0)
centers = np.tile([[5, 5, 8], [11, 6, 4], [7, 12, 5]], (40, 1))
rows = (centers + random.normal(size=(120, 3))).round(2)
table = pd.DataFrame(rows, columns=["a", "b", "c"])
table.to_parquet("inputs/table.parquet", row_group_size=30)
table.assign(
    user_id=np.arange(1000, 1120),
    spend=np.exp(rows[:, 0] / 2).round(),
    plan=np.tile(["free", "basic", "pro"], 40),
    joined=pd.Timestamp("2020-01-01") + pd.to_timedelta((rows[:, 1] * 100).round(), "D"),
    weight=np.resize([1.0, 2.0, 0.5, 3.0], 120),
).to_parquet("inputs/mixed.parquet")
table.mask(random.random(rows.shape) < 0.1).to_parquet("inputs/missing.parquet")
pd.DataFrame({"vector": list(rows)}).to_parquet("inputs/vectors.parquet")
table.to_csv("inputs/table.csv", index=False)
np.save("inputs/rows.npy", rows)
sparse.save_npz("inputs/sparse.npz", sparse.csr_array(rows * (rows > 6)))
image = rows.T.reshape(3, 10, 12)
profile = {
    "dtype": "float64",
    "crs": "EPSG:32633",
    "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 4e6),
}
with rasterio.open("inputs/image.tif", "w", "GTiff", 12, 10, 3, **profile) as file:
    file.write(image)
    file.descriptions = ["red", "green", "blue"]
coordinates = {"time": [0, 1, 2], "y": np.arange(10.0), "x": np.arange(12.0)}
xr.Dataset({"value": (("time", "y", "x"), image)}, coordinates).to_netcdf("inputs/cube.nc")
nibabel.Nifti1Image(rows[:, 0].reshape(4, 5, 6), np.eye(4)).to_filename("inputs/volume.nii.gz")

MIXED_COLUMNS = {"columns": ["a", "spend", "plan", "joined"]}
MODELS = {  # name: input, `open_data` options, estimator parameters
    "plain": ("table.parquet", {}, {}),
    **{
        name: ("table.parquet", {}, {"variant": name})
        for name in ("entropy", "gath-geva", "gustafson-kessel", "noise", "possibilistic")
    },
    "noise-delta": ("table.parquet", {}, {"variant": variants.Noise(delta=2.5)}),
    "entropy-temperature": ("table.parquet", {}, {"variant": variants.Entropy(temperature=4.0)}),
    "possibilistic-eta": ("table.parquet", {}, {"variant": variants.Possibilistic(2, 1, 3, 4)}),
    "gustafson-kessel-capped": ("table.parquet", {}, {"variant": variants.GustafsonKessel(2)}),
    "spatial": ("image.tif", {}, {"variant": variants.Spatial(3, 0.5), "scale": "standard"}),
    **{name: ("table.parquet", {}, {"metric": name}) for name in ("cosine", "manhattan")},
    **{
        f"scale-{name}": ("table.parquet", {}, {"scale": name})
        for name in ("standard", "minmax", "robust", "row")
    },
    "scale-auto": ("mixed.parquet", {"columns": ["a", "spend"]}, {}),
    "log-categories-dates": ("mixed.parquet", MIXED_COLUMNS, {"log": ["spend"]}),
    "missing-partial": ("missing.parquet", {}, {"missing": "partial", "max_missing": 0.4}),
    "missing-skip": ("missing.parquet", {}, {}),
    "given-centers": ("table.parquet", {}, {"init": rows[:3], "m": 1.5, "solver": "plain"}),
    "vectors": ("vectors.parquet", {}, {}),
    "array": ("rows.npy", {}, {"m": 1}),
    "sparse": ("sparse.npz", {}, {"log": "*"}),
    "bands": ("image.tif", {"columns": ["blue", "red"]}, {}),
    "cube": ("cube.nc", {"feature_dim": "time"}, {}),
    "volume": ("volume.nii.gz", {}, {}),
}
memberships = {}
for name, (input_name, options, parameters) in MODELS.items():
    data = dfcm.open_data(f"inputs/{input_name}", **options)
    model = dfcm.FuzzyCMeans(3, random_state=0, **parameters).fit(data)
    model.save(f"models/{name}.json")
    memberships[name] = np.asarray(model.predict_proba(f"inputs/{input_name}"))
np.savez_compressed("memberships.npz", **memberships)

TABLE, IMAGE = "portable://inputs/table.parquet", "portable://inputs/image.tif"
FINISHED = [
    f"fit {TABLE} -k 3 -o finished/fit --stability",
    f"fit {TABLE} --init models/plain.json -o finished/refit --format csv",
    f"select {TABLE} -k 2:4 -o finished/select",
    f"fit {IMAGE} -k 3 -o finished/image --smooth 3",
    "fit portable://inputs/mixed.parquet -k 3 -o finished/options --columns a,spend,plan --log "
    "spend --keep c --sample-weight weight --na-values=-9999 --variant noise:delta=3 --top 2",
    "fit portable://inputs/table.csv -k 3 -o finished/text --separator , --scale none",
    *(f"predict models/plain.json {TABLE} -o finished/out.{end}" for end in ("parquet", "csv")),
    *(f"predict models/bands.json {IMAGE} -o finished/out.{end}" for end in ("zarr", "nc", "tif")),
    "predict models/volume.json portable://inputs/volume.nii.gz -o finished/out.nii.gz",
    f"predict models/spatial.json {IMAGE} -o finished/spatial.tif --field confidence",
    "predict models/log-categories-dates.json portable://inputs/mixed.parquet -o finished/log.csv",
    f"predict models/noise-delta.json {TABLE} -o finished/noise.csv --top 2",
    f"predict models/manhattan.json {TABLE} -o finished/manhattan.csv",
]
INTERRUPTED = [
    f"fit {TABLE} -k 3 -o interrupted/fit --solver plain",
    f"predict models/plain.json {TABLE} -o interrupted/out.parquet",
]
UNCONVERGED = f"fit {TABLE} -k 3 -o unconverged --solver plain --init random --max-iter 2"
write_block = _BlockWriter._write


def write_two_blocks(writer, index, block):
    if index >= 2:
        raise KeyboardInterrupt
    return write_block(writer, index, block)


def run_command(command):
    return app(command.split(), standalone_mode=False)


with mock.patch("dfcm.report.render", lambda *_, **__: "<!doctype html><title>dfcm: </title>"):
    assert {run_command(command) for command in FINISHED} == {0}
    assert run_command(UNCONVERGED) == 3
    with (
        dask.config.set({"scheduler": "synchronous", "dfcm.block-size": "720B"}),
        mock.patch.object(_BlockWriter, "_write", write_two_blocks),
    ):
        assert {run_command(command) for command in INTERRUPTED} == {130}

parameters = {"random_state": 0, "solver": "plain", "init": "random", "max_iter": 3}
dfcm.FuzzyCMeans(3, checkpoint="checkpoint", **parameters).fit(TABLE)

index = {
    "model_inputs": {name: f"inputs/{input_name}" for name, (input_name, *_) in MODELS.items()},
    "finished": FINISHED,
    "interrupted": INTERRUPTED,
    "unconverged": UNCONVERGED,
}
Path("index.json").write_text(json.dumps(index, indent=1) + "\n")
