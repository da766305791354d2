"""From an MRI and its brain mask to three tissues and their volumes.

The same as: dfcm fit t1.nii.gz --mask brain.nii.gz -k 3 --smooth 3 -o out/
"""

import nibabel
import numpy as np

import dfcm

# A noisy sphere of white matter within grey matter within fluid, in voxels of 2 mm.
radius = np.linalg.norm(np.indices((80, 80, 80)) - 39.5, axis=0)
brightness = np.select([radius < 22, radius < 31, radius < 36], [900, 600, 250], 0)
t1 = np.random.default_rng(0).normal(brightness, 80).astype("int16")
affine = np.diag([2.0, 2.0, 2.0, 1.0])
nibabel.Nifti1Image(t1, affine).to_filename("t1.nii.gz")
nibabel.Nifti1Image((radius < 36).astype("uint8"), affine).to_filename("brain.nii.gz")

brain = dfcm.open_data("t1.nii.gz", mask="brain.nii.gz")
model = dfcm.FuzzyCMeans(3, random_state=0).fit(brain)
model.write(brain, "tissues.nii.gz", smooth=3, overwrite=True)

labels = np.asarray(nibabel.load("tissues.nii.gz").dataobj)
for label, (center,) in enumerate(model.cluster_centers_):
    print(f"Brightness {center:.0f}: {np.sum(labels == label) * 0.008:.0f} millilitres")
