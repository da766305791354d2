"""Cluster Iris with min-max scaling, and plot the species beside the clusters."""

import matplotlib.pyplot as plt
from sklearn.datasets import load_iris

import dfcm

iris = load_iris(as_frame=True)
model = dfcm.FuzzyCMeans(3, scale="minmax", random_state=0).fit(iris.data)
confidence = model.predict_proba(iris.data).max(axis=1)
print("Centers, in cm:", model.cluster_centers_.round(2), sep="\n")
print(f"{(confidence < 0.6).sum()} of 150 flowers lie between clusters.")

x, y = iris.data.columns[2:]
figure, (species_axes, cluster_axes) = plt.subplots(1, 2, figsize=(10, 4), sharex=True, sharey=True)
species_axes.scatter(iris.data[x], iris.data[y], c=iris.target)
species_axes.set(title="Species", xlabel=x, ylabel=y)
cluster_axes.scatter(iris.data[x], iris.data[y], c=model.labels_, alpha=confidence**2)
cluster_axes.scatter(*model.cluster_centers_[:, 2:].T, marker="X", s=120, color="red")
cluster_axes.set(title="Clusters, paler where less certain", xlabel=x)
figure.savefig("iris.png", bbox_inches="tight")
