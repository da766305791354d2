"""Generated data sets with known classes: rings, spirals, moons and unequal blobs."""

import numpy as np

FAMILIES = ("rings", "spirals", "moons", "blobs")


def _make_rings(n, rng):
    k = rng.integers(2, 4)
    labels, angles = rng.integers(k, size=n), rng.uniform(0, 2 * np.pi, n)
    return (1 + labels) * np.exp(1j * angles), labels, 1.0


def _make_spirals(n, rng):
    k, turns = rng.integers(2, 4), rng.uniform(1, 2)
    labels, radii = rng.integers(k, size=n), 0.4 + turns * rng.random(n) ** 0.7
    return radii * np.exp(2j * np.pi * (radii + labels / k)), labels, 0.9 / k


def _make_moons(n, rng):
    labels = (rng.random(n) < rng.uniform(0.25, 0.5)).astype(int)
    arcs = np.exp(1j * rng.uniform(0, np.pi, n))
    return np.where(labels, 1 + 0.5j - arcs, arcs), labels, 0.6


def make_shapes(family, n, d, seed):
    """Return (n, d) rows and their classes. Curves are rotated, with noise in every dimension."""
    rng = np.random.default_rng([FAMILIES.index(family), d, seed])
    if family == "blobs":  # sizes differ up to tenfold, and standard deviations up to fourfold
        k = rng.integers(2, 9)
        sizes, deviations = 10 ** rng.random(k), 0.4 * 4 ** rng.random(k)
        centers = rng.standard_normal((k, d)) * rng.uniform(4, 12) / np.sqrt(d)
        labels = rng.choice(k, n, p=sizes / sizes.sum())
        return centers[labels] + deviations[labels, None] * rng.standard_normal((n, d)), labels
    make_curves = {"rings": _make_rings, "spirals": _make_spirals, "moons": _make_moons}[family]
    points, labels, gap = make_curves(n, rng)
    noise = gap * rng.uniform(0.05, 0.15)
    rows = noise * min(1, 2 / np.sqrt(d)) * rng.standard_normal((n, d))
    rows[:, :2] = np.c_[points.real, points.imag] + noise * rng.standard_normal((n, 2))
    return rows @ np.linalg.qr(rng.standard_normal((d, d)))[0], labels


def draw_known_labels(labels, count, seed):
    """Return `labels` with −1 for all but `count` random rows of each class."""
    rng, known = np.random.default_rng(seed), np.full(len(labels), -1)
    for label in np.unique(labels):
        known[rng.choice(np.flatnonzero(labels == label), count, replace=False)] = label
    return known
