"""From a list column of float16 vectors to each row's three highest-membership clusters.

The same as: dfcm fit vectors.parquet -k 10 --metric cosine --top 3 -o out/
"""

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.datasets import load_digits

import dfcm

digits = load_digits().data.astype("f2")
vectors = pa.FixedSizeListArray.from_arrays(digits.ravel(), 64)
pq.write_table(pa.table({"id": range(len(digits)), "embedding": vectors}), "vectors.parquet")

model = dfcm.FuzzyCMeans(10, metric="cosine", random_state=0).fit("vectors.parquet")
model.write("vectors.parquet", "topics.parquet", top=3, overwrite=True)

print(pd.read_parquet("topics.parquet").head().to_string())
