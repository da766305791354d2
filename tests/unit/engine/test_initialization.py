"""The default initialization, and the parameters that apply to every solver."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score

import dfcm
from dfcm.engine import initialization
from support.helpers import fit_estimator, make_blobs

parametrize_solvers = pytest.mark.parametrize("solver", ["auto", "plain", "sample"])
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def make_multimodal_table(seed):
    """150 rows in 12 blobs, on which 7 centers have several local minima."""
    rng = np.random.default_rng(seed)
    return rng.normal(rng.uniform(0, 12, (12, 2))[np.arange(150) % 12])


@pytest.mark.parametrize("seed", range(6))
def test_default_init_matches_best_of_ten_random_inits(seed):
    rows = make_multimodal_table(seed)
    model = fit_estimator(rows, 7)
    random_fits = [
        fit_estimator(rows, 7, m=model.m_, init="random", random_state=i) for i in range(10)
    ]
    assert model.objective_ <= 1.001 * min(random_fit.objective_ for random_fit in random_fits)


def test_restarts_do_not_depend_on_row_order_or_chunks(monkeypatch):
    rows = make_multimodal_table(1)
    model = fit_estimator(rows, 7)
    reordered = fit_estimator(da.from_array(rows[::-1], chunks=17), 7)
    assert_allclose(reordered.cluster_centers_, model.cluster_centers_, atol=1e-9)
    monkeypatch.setattr(initialization, "compute_budget", lambda *_: 0)
    assert fit_estimator(rows, 7).objective_ > 1.001 * model.objective_


def test_selected_k_gets_same_restarts_as_single_fit():
    rows = make_multimodal_table(1)
    best_model = dfcm.select(rows, range(5, 16), random_state=0).best
    assert best_model.objective_ == pytest.approx(
        fit_estimator(rows, best_model.n_clusters).objective_, rel=1e-6
    )


@pytest.mark.parametrize(
    ("k", "feature_count", "seed"), [(2, 64, 1), (2, 128, 0), (2, 128, 8), (3, 64, 3), (3, 128, 3)]
)
def test_heavy_tailed_outlier_gets_no_center(k, feature_count, seed):
    rng, labels = np.random.default_rng(seed), np.arange(600 * k) % k
    noise = rng.normal(size=(len(labels), feature_count))
    noise *= rng.standard_t(5, (len(labels), 1))
    rows = noise + 0.3 * rng.normal(size=(k, feature_count))[labels]
    model = fit_estimator(rows, k, random_state=seed)
    assert np.bincount(model.labels_, minlength=k).min() > 400
    assert adjusted_rand_score(labels, model.labels_) > 0.5


@pytest.mark.parametrize("seed", range(3))
def test_every_sparse_topic_is_recovered(seed):
    rng, labels = np.random.default_rng(seed), np.arange(3000) % 10
    topic_words = 300 * labels[:, None] + rng.integers(300, size=(3000, 20))
    words = np.hstack([topic_words, rng.integers(10_000, size=(3000, 20))])
    counts = sparse.csr_array((np.ones(words.size), words.ravel(), 40 * np.arange(3001)))
    model = fit_estimator(counts, 10, metric="cosine", random_state=seed)
    assert adjusted_rand_score(labels, model.labels_) > 0.98


@pytest.fixture(params=[600, 5000], ids=["unsampled", "sampled"])
def rows(request, set_sample_rows):
    set_sample_rows(1000)
    return make_blobs(request.param, spread=4)[0]


@parametrize_solvers
@pytest.mark.parametrize("max_iter", [1, 3])
def test_solver_stops_at_max_iter_and_reports_it(rows, solver, max_iter):
    with pytest.warns(ConvergenceWarning, match=f"max_iter={max_iter}"):
        model = fit_estimator(rows, solver=solver, max_iter=max_iter, tol=0)
    assert (model.n_iter_, model.converged_) == (max_iter, False)
    assert len(model.objective_history_) == max_iter + 1
    assert model.objective_history_[-1] == model.objective_


@parametrize_solvers
@pytest.mark.parametrize("stop", ["objective", "membership"])
def test_solver_respects_tol(rows, solver, stop):
    loose, tight = (fit_estimator(rows, solver=solver, stop=stop, tol=tol) for tol in (1e-2, 1e-9))
    assert (loose.converged_, tight.converged_) == (True, True)
    assert loose.n_iter_ < tight.n_iter_
    assert tight.objective_history_[-1] == pytest.approx(tight.objective_history_[-2], rel=1e-8)


@parametrize_solvers
def test_solver_respects_stop(rows, solver):
    """Near a minimum, the objective changes with the square of the memberships' change."""
    by_objective = fit_estimator(rows, solver=solver, stop="objective", tol=1e-9)
    by_membership = fit_estimator(rows, solver=solver, stop="membership", tol=1e-9)
    assert by_membership.converged_
    assert by_membership.n_iter_ > by_objective.n_iter_


@parametrize_solvers
def test_solver_respects_init_and_m(rows, solver):
    expected = fit_estimator(rows, m=1.7).cluster_centers_[[2, 0, 1]]
    model = fit_estimator(rows, solver=solver, m=1.7, init=expected + 1)
    assert model.m_ == model.model_.clusters.m == 1.7
    assert_allclose(model.cluster_centers_, expected, atol=0.8)


def test_m_is_not_lowered_before_convergence(caplog):
    rows = make_blobs(2000, 2, 10, spread=5)[0]
    with pytest.warns(dfcm.CoincidentCentresWarning):
        model = fit_estimator(rows, 10, solver="plain", init="random", max_iter=1)
    assert_array_equal([model.m_, model.n_iter_, model.n_passes_], [2, 1, 3])
    assert "lowered" not in caplog.text
