"""From a partitioned parquet dataset to a scored one, with its keys.

The same as: dfcm fit wines/ -k 3 --scale standard --keep grower -o out/
"""

import pandas as pd
from sklearn.datasets import load_wine

import dfcm

wine = load_wine(as_frame=True)
table = wine.data.assign(bottle_id=wine.data.index + 1000, grower=wine.target)
table.to_parquet("wines", partition_cols=["grower"], existing_data_behavior="delete_matching")

data = dfcm.open_data("wines", keep="grower")
model = dfcm.FuzzyCMeans(3, scale="standard", random_state=0).fit(data)
model.write(data, "scored.parquet", overwrite=True)

scored = pd.read_parquet("scored.parquet")
print(*data.notes, scored.head(), pd.crosstab(scored["grower"], scored["label"]), sep="\n")
