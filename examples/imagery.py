"""From a scene's band files to a map that opens in QGIS.

The same as: dfcm fit scene_*.tif -k 4 --smooth 5 -o out/
"""

import numpy as np
import rasterio

import dfcm

# A noisy scene of square fields, in three bands of 10 m and one of 20 m.
rng = np.random.default_rng(0)
true_labels = np.kron(rng.integers(4, size=(8, 8)), np.ones((60, 60), int))
reflectances = {  # of water, forest, crops and soil
    "B02": [600, 500, 900, 1500],
    "B03": [700, 900, 1500, 1700],
    "B04": [500, 600, 1100, 2100],
    "B11": [500, 1500, 2100, 3000],
}
for band, class_means in reflectances.items():
    step = 2 if band == "B11" else 1
    means = np.take(class_means, true_labels[::step, ::step])
    values = rng.normal(means, 300).clip(1).astype("uint16")
    transform = rasterio.Affine(10 * step, 0, 500_000, 0, -10 * step, 5_200_000)
    with rasterio.open(
        f"scene_{band}.tif", "w", "GTiff", *values.shape, 1, "EPSG:32632", transform, "uint16", 0
    ) as file:
        file.write(values, 1)

scene = dfcm.open_data("scene_*.tif")
print(*scene.notes, sep="\n")
model = dfcm.FuzzyCMeans(4, random_state=0).fit(scene)
model.write(scene, "labels.tif", smooth=5, overwrite=True)
model.write(scene, "confidence.tif", smooth=5, field="confidence", overwrite=True)

with rasterio.open("labels.tif") as file:
    labels = file.read(1)
correct_count = sum(np.bincount(true_labels[labels == label]).max() for label in range(4))
print(f"{correct_count / true_labels.size:.1%} of the pixels are right.")
