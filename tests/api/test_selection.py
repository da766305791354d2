"""Validity indices, and the selection of k."""

import json

import numpy as np
import pytest
from scipy.cluster.hierarchy import ward
from scipy.spatial.distance import cdist
from sklearn.metrics import silhouette_samples

import dfcm
from dfcm.engine.merge_tree import MergeTree
from dfcm.engine.sampling import Sample
from dfcm.kernels.affine_transform import AffineTransform
from dfcm.kernels.clusters import Clusters
from support.helpers import CountedRows, fit_estimator, make_blobs


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-4)])
@pytest.mark.parametrize("m", [1.4, 2])
def test_indices_equal_their_formulas(small_blocks, dtype, tolerance, m):
    X = (make_blobs(700, 5, 4, spread=4)[0] + 300).astype(dtype)
    model = fit_estimator(X, 4, m=m)
    rows = CountedRows(np.insert(X, [3, 400], np.nan, axis=0))
    indices = model.validity(rows)
    assert rows.pass_count == 2

    X, centers = X.astype(float), model.cluster_centers_
    D, center_distances = (
        cdist(X, centers, "sqeuclidean"),
        cdist(centers, centers) + np.diag([np.inf] * 4),
    )
    u = dfcm.reference.memberships(D, m)
    J, mass, sorted_memberships = (u**m * D).sum(), (u**m).sum(axis=0), np.sort(u)
    widths = np.sqrt((u**m * D).sum(axis=0) / mass)
    silhouettes = silhouette_samples(X, u.argmax(axis=1), metric="sqeuclidean")
    coefficient = (u**2).sum() / len(X)
    assert indices == pytest.approx(
        {
            "partition_coefficient": coefficient,
            "modified_partition_coefficient": 1 - 4 / 3 * (1 - coefficient),
            "partition_entropy": -(u * np.log(u)).sum() / len(X),
            "xie_beni": J / (len(X) * center_distances.min() ** 2),
            "fukuyama_sugeno": J - mass @ ((centers - X.mean(axis=0)) ** 2).sum(axis=1),
            "davies_bouldin": ((widths[:, None] + widths) / center_distances).max(axis=1).mean(),
            "fuzzy_silhouette": np.average(
                silhouettes, weights=sorted_memberships[:, -1] - sorted_memberships[:, -2]
            ),
        },
        rel=tolerance,
    )


def test_separation_indices_of_one_cluster_are_nan():
    X = make_blobs()[0]
    indices = fit_estimator(X, 1).validity(X)
    assert indices["partition_coefficient"] == 1
    assert np.isnan([indices["xie_beni"], indices["fuzzy_silhouette"]]).all()


@pytest.mark.parametrize(("d", "k", "spread"), [(2, 4, 0.4), (4, 7, 0.6), (16, 5, 2), (64, 9, 3)])
def test_select_finds_the_true_k(d, k, spread):
    selection = dfcm.select(X := make_blobs(3000, d, k, spread)[0], range(2, 13), random_state=0)
    assert selection.best.n_clusters == k
    assert selection.stands_out
    assert selection.table["k"].tolist() == list(range(2, 13))
    assert selection.table["m"].nunique() == 1
    single_fit = fit_estimator(X, k)
    assert selection.best.m_ == single_fit.m_
    assert selection.best.objective_ == pytest.approx(single_fit.objective_)
    assert not selection.table["coincident"].any()


def test_sweep_takes_at_most_eight_passes_and_resumes(uncached, tmp_path):
    X = make_blobs(300_000, 4, 5)[0]
    selection = dfcm.select(rows := CountedRows(X), random_state=0)
    assert rows.pass_count == selection.best.n_passes_ <= 8
    assert selection.best.converged_
    row = selection.table.set_index("k").loc[5]
    indices = fit_estimator(X, 5, m=row["m"]).validity(X)
    assert row[list(indices)].to_dict() == pytest.approx(indices, rel=1e-4)

    with pytest.raises(ConnectionError):
        dfcm.select(CountedRows(X, fail_after=4), random_state=0, checkpoint=tmp_path)
    resumed = dfcm.select(resumed_rows := CountedRows(X), random_state=0, checkpoint=tmp_path)
    assert resumed.table.equals(selection.table)
    assert resumed_rows.pass_count == rows.pass_count - 3


def test_verdict_reports_a_near_tie():
    centers = np.array([[0, 0], [20, 0], [0, 20], [20, 20], [20, 27]])
    X = centers.repeat(400, axis=0) + np.random.default_rng(0).normal(size=(2000, 2))
    selection = dfcm.select(X, range(2, 9), random_state=0)
    assert {selection.best.n_clusters, *selection.near_ties} == {4, 5}
    assert f"Almost as high: k={selection.near_ties[0]}." in selection.verdict


def test_verdict_reports_both_levels_of_nested_clusters():
    square = np.array([[0, 0], [4, 0], [0, 4], [4, 4]])
    X = np.vstack([square, square + 200]).repeat(200, axis=0)
    X = X + np.random.default_rng(0).normal(0, 0.4, X.shape)
    selection = dfcm.select(X, range(2, 11), random_state=0)
    assert {selection.best.n_clusters, selection.runners_up[0]} == {2, 8}
    assert "k=8" in selection.verdict


@pytest.mark.parametrize("distribution", ["uniform", "normal"])
def test_verdict_reports_no_best_k_for_unclustered_data(distribution):
    X = getattr(np.random.default_rng(0), distribution)(size=(3000, 2))
    assert dfcm.select(X, range(2, 9), random_state=0).verdict.startswith("No k stands out")


@pytest.mark.parametrize(("n", "d", "k"), [(300, 4, 3), (6000, 8, 100)])
def test_select_without_a_range_finds_k_and_fits_it_fully(n, d, k):
    selection = dfcm.select(X := make_blobs(n, d, k)[0], random_state=0)
    assert selection.best.n_clusters == k and selection.stands_out
    assert selection.table["k"].tolist() == list(range(max(k - 2, 2), k + 3))
    assert selection.verdict == f"k={k} has the sharpest elbow."
    single_fit = fit_estimator(X, k)
    assert selection.best.m_ == single_fit.m_
    assert selection.best.objective_ == pytest.approx(single_fit.objective_)


@pytest.mark.parametrize(
    ("distribution", "d"), [("uniform", 2), ("normal", 8), ("exponential", 20)]
)
def test_select_without_a_range_reports_unclustered_data(distribution, d):
    X = getattr(np.random.default_rng(0), distribution)(size=(2000, d))
    selection = dfcm.select(X, random_state=0)
    assert selection.verdict.startswith("No k stands out") and not selection.stands_out
    single_fit = fit_estimator(X, selection.best.n_clusters)
    assert selection.best.objective_ == pytest.approx(single_fit.objective_)


def test_k_that_counts_single_outliers_does_not_stand_out():
    X = np.vstack([make_blobs(1000, 6, 4)[0], np.random.default_rng(0).normal(0, 100, (6, 6))])
    selection = dfcm.select(X, random_state=0)
    assert selection.best.n_clusters == 4 or not selection.stands_out


def test_select_without_a_range_stays_within_the_distinct_rows():
    X = np.array([[0.0, 0], [0, 9], [9, 0]])
    assert dfcm.select(X.repeat(50, axis=0), random_state=0).best.n_clusters == 3
    assert dfcm.select(X, random_state=0).table["k"].tolist() == [2]
    with pytest.raises(dfcm.InputError, match="distinct rows"):
        dfcm.select(np.ones((50, 2)))
    with pytest.raises(dfcm.InputError, match="Omit init"):
        dfcm.select(X, init=X[:2])


def test_wide_range_has_every_row_for_a_few_evaluations_of_each(monkeypatch):
    X, work, run_on_tiles = make_blobs(40_000, 3, 5, spread=0.5)[0], [], Clusters.run_on_tiles

    def record_work(self, rows, *args, **options):
        work.append(rows.shape[0] * self.k)
        return run_on_tiles(self, rows, *args, **options)

    monkeypatch.setattr(Clusters, "run_on_tiles", record_work)
    selection = dfcm.select(X, counts := range(2, 25), m=2, random_state=0)
    assert sum(work) < 10 * len(X) * sum(counts)
    assert selection.table["k"].tolist() == list(counts) and selection.best.n_clusters == 5
    assert selection.best.objective_ == pytest.approx(fit_estimator(X, 5, m=2).objective_)
    expected = fit_estimator(X, 12, m=2).objective_
    assert selection.table.loc[12, "objective"] == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("params", [{"metric": "cosine"}, {"missing": "partial"}], ids=str)
def test_screened_objective_is_that_of_a_fit(params):
    X = make_blobs(600, 4, 3)[0]
    if "missing" in params:
        X[::5, 0] = np.nan
    table = dfcm.select(X, m=2, random_state=0, **params).table
    expected = fit_estimator(X, 2, m=2, **params).objective_
    assert not table.loc[2, "converged"]
    assert table.loc[2, "objective"] == pytest.approx(expected, rel=1e-3)


def test_merge_tree_equals_wards_linkage():
    points = np.random.default_rng(0).normal(size=(20, 3))
    sample = Sample(points, np.ones(20), AffineTransform.create_identity(3))
    tree = MergeTree.from_sample(sample, 10, np.random.default_rng(0), is_thorough=False)
    np.testing.assert_allclose(-np.diff(tree.costs[1:])[::-1], ward(points)[:, 2] ** 2 / 2)
    np.testing.assert_allclose(tree.compute_centers(1), [points.mean(axis=0)])


def test_command_line_finds_its_own_range(tmp_path, cli):
    np.save(path := tmp_path / "x.npy", make_blobs(1000, 8, 15)[0])
    command = "select", path, "-o", tmp_path / "out", "--seed", 0
    assert "k=15 has the sharpest elbow." in cli(*command).stdout
    assert "k=15 has the sharpest elbow." in (tmp_path / "out/report.html").read_text()
    rerun = json.loads(cli(*command, "--json").stdout)
    assert rerun["already_done"] and rerun["n_clusters"] == 15
