"""From a TSV of time courses with missing values to clusters of their shapes.

The same as: dfcm fit genes.tsv -k 4 --scale row --missing partial -o out/
"""

import numpy as np
import pandas as pd

import dfcm

rng, hours = np.random.default_rng(0), np.arange(0, 24, 2)
peaks = rng.choice([0, 6, 12, 18], (2000, 1))
expression = rng.uniform(1, 5, (2000, 1)) * np.cos((hours - peaks) * np.pi / 12)
expression += rng.normal(8, 0.7, expression.shape)
expression[rng.random(expression.shape) < 0.1] = np.nan
genes = pd.Index([f"gene{i}" for i in range(2000)], name="gene")
columns = [f"{hour}h" for hour in hours]
pd.DataFrame(expression, genes, columns).to_csv("genes.tsv", sep="\t", na_rep="NA")

model = dfcm.FuzzyCMeans(4, scale="row", missing="partial", random_state=0).fit("genes.tsv")
scored = model.assign("genes.tsv").compute()

print("The clusters peak at", *model.feature_names_in_[model.cluster_centers_.argmax(axis=1)])
print(scored.head().to_string())
