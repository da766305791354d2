"""As m decreases to 1, fuzzy c-means becomes k-means."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs

import dfcm

X, _ = make_blobs(1500, centers=[[0, 0], [4, 1], [1.5, 4]], cluster_std=1.2, random_state=0)
kmeans = KMeans(3, n_init=10, tol=0, random_state=0).fit(X)

figure, axes = plt.subplots(1, 5, figsize=(16, 3.2), sharex=True, sharey=True)
for ax, m in zip(axes, [3, 2, 1.3, 1], strict=False):
    model = dfcm.FuzzyCMeans(3, m=m, init=kmeans.cluster_centers_).fit(X)
    max_difference = np.abs(model.cluster_centers_ - kmeans.cluster_centers_).max()
    print(f"m={m}: centers within {max_difference:.4f} of k-means'")
    ax.scatter(*X.T, c=model.predict_proba(X).clip(0, 1), s=6)  # memberships as red, green, blue
    ax.set_title(f"m = {m}")
axes[-1].scatter(*X.T, c=np.eye(3)[kmeans.labels_], s=6)
axes[-1].set_title("k-means")
figure.savefig("towards_kmeans.png", bbox_inches="tight")
