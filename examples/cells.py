"""From sparse counts in an .h5ad file to clusters of cells. It needs the `anndata` extra.

The same as: dfcm fit cells.h5ad -k 3 --log '*' --metric cosine --keep tissue -o out/
"""

import anndata
import numpy as np
import pandas as pd
from scipy import sparse

import dfcm

rng = np.random.default_rng(0)
cell_types = rng.integers(3, size=2000)
rates = np.where(np.arange(900) // 30 == cell_types[:, None], 2.0, 0.02)  # 30 markers per type
cells = anndata.AnnData(sparse.csr_matrix(rng.poisson(rates)))
cells.obs_names = [f"cell{i}" for i in range(cells.n_obs)]
cells.var_names = [f"gene{j}" for j in range(cells.n_vars)]
cells.obs["tissue"] = pd.Categorical.from_codes(cell_types, ["blood", "liver", "skin"])
cells.write_h5ad("cells.h5ad")

data = dfcm.open_data("cells.h5ad", keep="tissue")  # variable="obsm/X_pca" would read an embedding
model = dfcm.FuzzyCMeans(3, log="*", metric="cosine", random_state=0).fit(data)
scored = model.assign(data).compute()

print("The top marker genes are", *model.feature_names_in_[model.cluster_centers_.argmax(axis=1)])
print(pd.crosstab(scored["tissue"], scored["label"]))
print(scored.head().to_string())
