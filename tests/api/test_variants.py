"""One conformance suite over every variant, and tests of each variant's specific behavior."""

import json

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist, pdist
from scipy.special import softmax, xlogy
from scipy.stats import multivariate_normal
from sklearn.datasets import load_sample_image
from sklearn.metrics import adjusted_rand_score

import dfcm
from dfcm.kernels.affine_transform import AffineTransform
from dfcm.kernels.clusters import Clusters
from dfcm.reference import memberships
from dfcm.variants import BY_NAME, Entropy, GustafsonKessel, Noise, Possibilistic, registry
from dfcm.variants.base import _RENAMED_HOOKS, FCM
from support.helpers import CountedRows, fit_estimator, make_blobs, save_zarr

X, _, CENTERS = make_blobs(500, 3, spread=1.5)
# The spatial variant needs a grid, and the multi-center variant takes no initial centers, so they
# are tested in test_spatial.py and test_multi_center.py.
parametrize_variants = pytest.mark.parametrize(
    "variant", [name for name in BY_NAME if name not in ("spatial", "multi-center")]
)


def fit_reference_entropy(centers, temperature, step_count):
    for step in range(step_count + 1):
        distances = cdist(X, centers, "sqeuclidean")
        u = softmax(-distances / temperature, axis=1)
        if step == step_count:
            return centers, u, (u * distances + temperature * xlogy(u, u)).sum()
        centers = u.T @ X / u.sum(axis=0)[:, None]


def fit_reference_gath_geva(centers, m, step_count, factor):
    """The initial covariances are spherical after the features are multiplied by `factor`."""
    k, d = centers.shape
    variance = cdist(X * factor, centers * factor, "sqeuclidean").min(axis=1).mean() / d
    covariances, priors = [np.diag(variance / factor**2)] * k, np.full(k, 1 / k)
    for step in range(step_count + 1):
        densities = [
            multivariate_normal.pdf(X, *gaussian)
            for gaussian in zip(centers, covariances, strict=True)
        ]
        distances = 1 / (priors * np.column_stack(densities))
        u = memberships(distances, m)
        if step == step_count:
            return centers, u, (u * np.log(distances) + (m - 1) * xlogy(u, u)).sum()
        centers, priors = u.T @ X / u.sum(axis=0)[:, None], u.mean(axis=0)
        covariances = [np.cov(X.T, aweights=column, ddof=0) for column in u.T]


def fit_reference(model, initial_centers, m, step_count):
    """Apply the variant's published formulas. Return centers, memberships and the objective."""
    if model.variant == "entropy":
        return fit_reference_entropy(initial_centers, model.temperature_, step_count)
    if model.variant == "gath-geva":
        return fit_reference_gath_geva(
            initial_centers, m, step_count, model.model_.transform.factor
        )
    centers, (k, d) = initial_centers, initial_centers.shape
    norms = [np.eye(d)] * k
    for step in range(step_count + 1):
        distances = np.column_stack(
            [
                np.einsum("ia,ab,ib->i", X - center, norm, X - center)
                for center, norm in zip(centers, norms, strict=True)
            ]
        )
        if model.variant == "noise":
            distances = np.column_stack([distances, np.full(len(X), model.delta_**2)])
        u = memberships(distances, m)
        center_weights, objective = u[:, :k] ** m, (u**m * distances).sum()
        if model.variant == "possibilistic":
            typicality = 1 / (1 + distances / model.gamma_)
            center_weights += typicality**2
            objective += (typicality**2 * distances + model.gamma_ * (1 - typicality) ** 2).sum()
        if step == step_count:
            return centers, u[:, :k], objective
        centers = center_weights.T @ X / center_weights.sum(axis=0)[:, None]
        if model.variant == "gustafson-kessel":
            covariances = [
                (column * (X - center).T) @ (X - center) / column.sum()
                for column, center in zip(center_weights.T, centers, strict=True)
            ]
            norms = [
                np.linalg.det(covariance) ** (1 / d) * np.linalg.inv(covariance)
                for covariance in covariances
            ]


@parametrize_variants
@pytest.mark.parametrize("m", [1.5, 2])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_distributed_fit_equals_reference(cluster, small_blocks, variant, m):
    lazy_array = da.from_array(X, chunks=(77, 2))
    model = fit_estimator(
        lazy_array, variant=variant, m=m, init=CENTERS + 1, solver="plain", tol=0, max_iter=4
    )
    centers, u, objective = fit_reference(model, CENTERS + 1, m, 4)
    assert_allclose(model.cluster_centers_, centers, atol=1e-9)
    assert_allclose(model.predict_proba(lazy_array), u, atol=1e-9)
    assert model.objective_ == pytest.approx(objective, rel=1e-9)


@parametrize_variants
def test_fit_is_independent_of_chunking(variant, small_blocks):
    models = [fit_estimator(da.from_array(X, chunks=rows), variant=variant) for rows in (13, 500)]
    assert_allclose(*(model.cluster_centers_ for model in models), atol=1e-9)


@parametrize_variants
def test_integer_weights_equal_repeated_rows(variant):
    counts = np.random.default_rng(0).integers(0, 4, len(X))
    weighted = fit_estimator(X, variant=variant, sample_weight=counts)
    repeated = fit_estimator(X.repeat(counts, axis=0), variant=variant)
    assert_allclose(weighted.cluster_centers_, repeated.cluster_centers_, atol=1e-9)
    assert weighted.validity(X, counts) == pytest.approx(
        repeated.validity(X.repeat(counts, axis=0))
    )


@parametrize_variants
@pytest.mark.parametrize("solver", ["auto", "plain"])
def test_objective_is_non_increasing(variant, solver):
    history = fit_estimator(X, variant=variant, solver=solver, init=CENTERS + 2).objective_history_
    assert len(history) > 3
    assert (np.diff(history) <= 1e-12 * history[0]).all()


@parametrize_variants
def test_save_and_load_round_trip(variant, tmp_path):
    model = fit_estimator(X, variant=BY_NAME[variant](), scale="standard")
    model.save(tmp_path / "model.json")
    loaded = dfcm.load(tmp_path / "model.json")
    assert loaded.variant == model.variant
    np.testing.assert_equal(dict(loaded.assign(X)), dict(model.assign(X)))


@parametrize_variants
def test_fit_converges_in_few_passes_and_resumes_from_checkpoint(variant, tmp_path, uncached):
    data = make_blobs(300_000, 3, 4, spread=2)[0]
    uninterrupted = fit_estimator(data, 4, variant=variant)
    assert uninterrupted.converged_
    assert uninterrupted.n_passes_ <= 8
    with pytest.raises(ConnectionError):
        fit_estimator(CountedRows(data, fail_after=2), 4, variant=variant, checkpoint=tmp_path)
    resumed = fit_estimator(rows := CountedRows(data), 4, variant=variant, checkpoint=tmp_path)
    assert_array_equal(resumed.cluster_centers_, uninterrupted.cluster_centers_)
    assert rows.pass_count == uninterrupted.n_passes_ - 1


@parametrize_variants
def test_select_command_writes_variant_outputs(variant, cli, tmp_path):
    store = save_zarr(tmp_path / "x.zarr", X)
    result = cli(
        "select", store, "-k", "2:4", "--variant", variant, "-o", tmp_path / "out", "--json"
    )
    summary = json.loads(result.stdout)
    assert summary["n_clusters"] == 3
    written = xr.open_zarr(tmp_path / "out/memberships.zarr")
    assert set(written.data_vars) == {"label", *BY_NAME[variant].output_names}
    assert_allclose(
        written["membership"],
        fit_estimator(X, variant=variant, m=summary["m"]).predict_proba(X),
        atol=1e-6,
    )


@pytest.mark.parametrize(
    "parameters", [{"missing": "partial"}, {"metric": "cosine"}, {"scale": "row"}]
)
def test_incompatible_parameter_raises_input_error(parameters):
    with pytest.raises(
        dfcm.InputError, match=f"'gustafson-kessel' cannot be used with {next(iter(parameters))}="
    ):
        fit_estimator(X, variant="gustafson-kessel", **parameters)


@pytest.mark.parametrize(
    "create_variant",
    [
        lambda: Noise(0),
        lambda: Entropy(0),
        lambda: Possibilistic(eta=1),
        lambda: GustafsonKessel(0.5),
    ],
)
def test_out_of_range_parameter_raises_input_error(create_variant):
    with pytest.raises(dfcm.InputError, match="must be a number"):
        create_variant()


@pytest.mark.parametrize(("k", "d", "seed"), [(2, 2, 0), (3, 2, 1), (4, 2, 2), (3, 4, 3)])
def test_gustafson_kessel_separates_elongated_parallel_clusters(k, d, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(k, size=2000)
    rows = rng.normal(size=(2000, d)) * [10, *[0.25] * (d - 1)]
    rows[:, 1] += 2.5 * labels
    rows = rows @ np.linalg.qr(rng.normal(size=(d, d)))[0]
    assert adjusted_rand_score(labels, fit_estimator(rows, k).labels_) < 0.3
    assert (
        adjusted_rand_score(labels, fit_estimator(rows, k, variant="gustafson-kessel").labels_)
        > 0.95
    )


@pytest.mark.parametrize(
    ("n", "d", "outlier_range"), [(2000, 2, 100), (2000, 8, 1e4), (200_000, 3, 300)]
)
def test_noise_centers_are_robust_to_outliers(n, d, outlier_range):
    inliers = make_blobs(n, d, 4, spread=0.5, seed=3)[0]
    outliers = np.random.default_rng(0).uniform(-outlier_range, outlier_range, (n // 20, d))
    expected = fit_estimator(inliers, 4).cluster_centers_
    model = fit_estimator(np.vstack([inliers, outliers]), 4, variant="noise")
    assert cdist(expected, model.cluster_centers_).min(axis=1).max() < 0.05 * pdist(expected).min()
    assert (model.labels_[n:] == -1).mean() > 0.9
    assert (model.labels_[:n] == -1).mean() < 0.01


def make_unequal_gaussians(seed):
    """Randomly rotated clusters: broad (60,000 rows), elongated (15,000) and compact (4,000)."""
    rng, sizes = np.random.default_rng(seed), [60_000, 15_000, 4_000]
    labels = np.repeat([0, 1, 2], sizes)
    rows = rng.normal(size=(len(labels), 2)) * np.array([[4, 2], [5, 0.2], [0.2, 0.2]])[labels]
    rows += np.array([[0, 0], [2, 7], [-3, -6.5]])[labels]
    return rows @ np.linalg.qr(rng.normal(size=(2, 2)))[0], labels


@pytest.mark.parametrize("seed", range(3))
def test_gath_geva_separates_clusters_of_unequal_size_and_density(seed):
    rows, labels = make_unequal_gaussians(seed)
    model = fit_estimator(rows, variant="gath-geva", random_state=seed)
    assert adjusted_rand_score(labels, model.labels_) > 0.95
    assert_allclose(np.sort(model.priors_), np.bincount(labels)[::-1] / len(rows), atol=0.005)
    assert adjusted_rand_score(labels, fit_estimator(rows).labels_) < 0.5
    assert model.objective_ == pytest.approx(-model.score(rows), rel=1e-6)


def test_gath_geva_objective_is_negative_log_likelihood_without_overflow():
    rows = X * [1000, 1, 30] + 1e6
    model = fit_estimator(rows, variant="gath-geva", m=2)
    components = zip(model.priors_, model.cluster_centers_, model.covariances_, strict=True)
    density = sum(
        prior * multivariate_normal.pdf(rows, *gaussian) for prior, *gaussian in components
    )
    assert model.objective_ == pytest.approx(-np.log(density).sum(), rel=1e-9)
    assert_allclose(model.predict_proba(rows[:9] * 1e6).sum(axis=1), 1)


@pytest.mark.parametrize("units", [[1e6, 1, 1], [1, 1e-9, 1e9]])
def test_gath_geva_is_invariant_to_feature_units(units):
    expected, model = (fit_estimator(rows, variant="gath-geva") for rows in (X, X * units))
    assert_allclose(model.predict_proba(X * units), expected.predict_proba(X), atol=1e-6)
    assert_allclose(model.covariances_ / np.outer(units, units), expected.covariances_, atol=1e-6)


@pytest.mark.parametrize("variant", ["gath-geva", "gustafson-kessel"])
@pytest.mark.parametrize("offset", [[1e8, 1e8, 1e8], [1e8, 0, 0]], ids=["diagonal", "one feature"])
@pytest.mark.parametrize("sample_rows", [3000, 600], ids=["unsampled", "sampled"])
def test_covariances_with_a_distant_cluster(variant, offset, sample_rows, set_sample_rows):
    set_sample_rows(sample_rows)
    means = np.array([[0, 0, 0], [60, 60, 60], offset])
    groups = means[:, None] + np.random.default_rng(0).normal(size=(3, 1000, 3))
    model = fit_estimator(np.vstack(groups), variant=variant, m=1.2, scale=None)
    assert model.converged_
    expected = [np.cov(group.T, bias=True) for group in groups]
    assert_allclose(model.covariances_[model.predict(means)], expected, atol=1e-3)


@pytest.mark.parametrize("d", [1, 2, 5, 9, 17])
def test_recentered_second_moments_equal_numpy(d):
    rng, variant = np.random.default_rng(d), GustafsonKessel()
    rows, (old_centers, new_centers) = rng.normal(size=(300, d)), rng.normal(size=(2, 5, d))
    state = np.hstack([old_centers, [np.eye(d).ravel()] * 5])
    clusters = Clusters(variant, AffineTransform.create_identity(d), 2.0, state)
    weights = memberships(cdist(rows, old_centers, "sqeuclidean"), 2) ** 2
    offsets = rows[:, None] - new_centers
    expected = np.einsum("ij,ija,ijb->jab", weights, offsets, offsets)[:, *np.triu_indices(d)]
    sums = variant.recenter_sums(clusters.compute_sums(rows).values, old_centers, new_centers)
    assert_allclose(sums[:, d + 1 :], expected, atol=1e-10)


def test_passes_of_another_sums_version_are_not_replayed(tmp_path, monkeypatch, caplog):
    parameters = {"variant": "gustafson-kessel", "solver": "plain", "checkpoint": tmp_path}
    caplog.set_level("INFO", "dfcm")
    with monkeypatch.context() as patch:
        patch.setattr(GustafsonKessel, "sums_version", 1)
        fit_estimator(X, **parameters)
    fit_estimator(X, **parameters)
    assert "taken from the checkpoint" not in caplog.text
    fit_estimator(X, **parameters)
    assert "taken from the checkpoint" in caplog.text


def test_stored_parameter_names_are_stable():
    assert [registry.to_stored(variant()) for variant in BY_NAME.values()] == [
        {"name": "fcm"},
        {"name": "entropy", "temperature": None},
        {"name": "gath-geva"},
        {"name": "gustafson-kessel", "max_condition": 1e10},
        {"name": "noise", "delta": None},
        {"name": "possibilistic", "a": 1, "b": 1, "eta": 2, "gamma": None},
        {"name": "spatial", "window": 3, "alpha": 1},
        {"name": "multi-center", "n_subclusters": None},
    ]


@pytest.mark.parametrize(
    "stored",
    [
        None,
        {},
        {"name": ["noise"]},
        {"name": "noise"},
        {"name": "noise", "delta": 1, "radius": 1},
        {"name": "noise", "delta": "1"},
        {"name": "noise", "delta": True},
        {"name": "noise", "delta": 10**400},
        {"name": "spatial", "window": 3.5, "alpha": 1},
    ],
)
def test_invalid_stored_variant_raises_input_error(stored):
    with pytest.raises(dfcm.InputError, match="The model's variant"):
        registry.from_stored(stored)


@pytest.mark.parametrize("variant", ["gath-geva", "entropy"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_zero_variance_clusters(variant, dtype):
    corners = np.array([[0, 0, 5], [0, 1, 5], [3, 1, 5]], dtype)
    model = fit_estimator(corners.repeat([50, 5, 20], axis=0), variant=variant)
    assert_allclose(model.cluster_centers_[model.predict(corners)], corners, atol=1e-6)
    assert_allclose(model.predict_proba(corners).max(axis=1), 1)


@pytest.mark.parametrize(("dtype", "d"), [("f4", 3), ("f4", 200), ("f8", 200)])
def test_explicit_temperature_is_in_input_units(dtype, d):
    rows = (make_blobs(500, d, spread=3)[0] * 10).astype(dtype)
    model = fit_estimator(rows, variant=Entropy(temperature=1000 * d))
    distances = cdist(rows, model.cluster_centers_, "sqeuclidean")
    assert model.temperature_ == pytest.approx(1000 * d)
    assert_allclose(model.predict_proba(rows), softmax(-distances / (1000 * d), axis=1), atol=1e-5)


def assert_centers_are_weighted_medians(model, rows, weights=None):
    distances = cdist(rows, model.cluster_centers_, "cityblock")
    u = memberships(distances, model.m_)
    center_weights = u.T**model.m_ * (1 if weights is None else weights)
    medians = [
        np.quantile(rows, 0.5, axis=0, weights=column, method="inverted_cdf")
        for column in center_weights
    ]
    radius = np.sqrt(rows.var(axis=0, dtype=float).sum())
    assert np.linalg.norm(model.cluster_centers_ - medians, axis=1).max() < 2e-3 * radius
    assert model.objective_ == pytest.approx((center_weights.T * distances).sum(), rel=1e-6)
    assert_allclose(model.predict_proba(rows), u, atol=1e-4 if rows.itemsize < 8 else 1e-9)
    assert_allclose(model.transform(rows), distances, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("m", [1.5, 2])
def test_distributed_manhattan_centers_are_weighted_medians(cluster, small_blocks, m):
    weights = np.random.default_rng(0).uniform(0, 2, len(X))
    model = fit_estimator(da.from_array(X, chunks=(77, 2)), 3, weights, metric="manhattan", m=m)
    assert_centers_are_weighted_medians(model, X, weights)


@pytest.mark.parametrize("dtype", ["f4", "i2"], ids=["continuous", "tied"])
def test_manhattan_converges_in_few_passes(dtype, uncached):
    rows = (make_blobs(200_000, 3, 4, spread=2)[0] * 5).astype(dtype)
    model = fit_estimator(rows, 4, metric="manhattan")
    assert model.converged_
    assert model.n_passes_ <= 10
    assert_centers_are_weighted_medians(model, rows)


def test_manhattan_needs_few_passes_on_photo(uncached):
    rng, pixels = np.random.default_rng(0), load_sample_image("china.jpg").reshape(-1, 3)
    rows = (rng.choice(pixels, 600_000) + rng.normal(0, 2, (600_000, 3))).astype("f4") / 256
    model = fit_estimator(rows, 6, metric="manhattan")
    assert model.n_passes_ <= 8
    assert_centers_are_weighted_medians(model, rows)


@pytest.mark.parametrize("seed", range(12))
def test_manhattan_converges_to_medians_on_small_float32_input(seed):
    rows = make_blobs(300, 4, 4, spread=3, seed=seed, dtype="f4")[0]
    assert_centers_are_weighted_medians(fit_estimator(rows, 4, metric="manhattan"), rows)


def test_manhattan_from_the_command_line(cli, tmp_path):
    store = save_zarr(tmp_path / "x.zarr", X)
    cli("select", store, "-k", "2:4", "--metric", "manhattan", "-o", tmp_path / "out")
    model = dfcm.load(tmp_path / "out")
    assert_centers_are_weighted_medians(model, X)
    assert_allclose(model.transform(X), cdist(X, model.cluster_centers_, "cityblock"))
    with pytest.raises(dfcm.InputError, match="'noise' cannot be used with metric='manhattan'"):
        fit_estimator(X, metric="manhattan", variant="noise")


def test_manhattan_centers_are_robust_to_outliers():
    rows, _, centers = make_blobs(5000, 3, 4, spread=0.5, seed=3)
    rows[:3] = 600 * np.eye(3)
    assert cdist(centers, fit_estimator(rows, 4).cluster_centers_).min(axis=1).max() > 1
    model = fit_estimator(rows, 4, metric="manhattan")
    assert cdist(centers, model.cluster_centers_).min(axis=1).max() < 0.1


def test_typicality_detects_outlier_with_high_membership():
    model = fit_estimator(X, variant=Possibilistic(b=2, eta=3), m=2)
    rows = np.vstack([X[:5], [[900, 900, 900]]])
    result, distances = model.assign(rows), cdist(rows, model.cluster_centers_, "sqeuclidean")
    assert_allclose(result.typicality, 1 / (1 + np.sqrt(2 * distances / model.gamma_)))
    assert result.typicality[-1].max() < 0.01 < 0.3 < result.membership[-1].max()


@parametrize_variants
def test_default_m_recovers_true_labels(variant):
    rows, labels, _ = make_blobs(100_000, 12, 5, spread=2)
    model = fit_estimator(rows, 5, variant=variant)
    assert adjusted_rand_score(labels, model.labels_) > 0.99
    assert model.n_passes_ <= 8


@pytest.mark.parametrize(("old_name", "new_name"), _RENAMED_HOOKS.items())
def test_subclass_with_old_hook_name_raises_type_error(old_name, new_name):
    assert hasattr(FCM, new_name)
    with pytest.raises(TypeError, match=f"Custom .* Rename {old_name} to {new_name}"):
        type("Custom", (FCM,), {old_name: None})


def test_old_hook_name_inherited_from_mixin_raises_type_error():
    mixin = type("Mixin", (), {"weigh": None})
    with pytest.raises(TypeError, match="Rename weigh to compute_memberships"):
        type("Custom", (mixin, Noise), {})
