"""The compiled kernels against numpy, at every vector and tile boundary."""

import os
import subprocess
import sys
from dataclasses import replace

import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.spatial.distance import cdist

from dfcm import InputError, reference
from dfcm.kernels import validity
from dfcm.kernels.affine_transform import AffineTransform
from dfcm.kernels.clusters import Clusters
from dfcm.kernels.cpu import compilation
from dfcm.kernels.cpu.compilation import get_kernel, stage
from dfcm.kernels.cpu.dispatch import convert_rows
from dfcm.kernels.moments import compute_moments
from dfcm.variants import GustafsonKessel, Noise
from dfcm.variants.base import FCM

LAYOUTS = {
    "C": np.ascontiguousarray,
    "Fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "reversed": lambda X: X[::-1].copy()[::-1],
    "narrowed": lambda X: np.hstack([X, np.full_like(X, 99)])[:, : X.shape[1]],
    "big-endian": lambda X: X.astype(X.dtype.newbyteorder(">")),
}


def create_identity_transform(d, **options):
    return AffineTransform(np.zeros(d), np.ones(d), **options)


@settings(max_examples=300)
@given(
    n=st.sampled_from([1, 15, 33, 64, 255, 256, 257, 700]),
    d=st.sampled_from([1, 2, 3, 4, 5, 15, 16, 17, 40, 128, 150, 193]),
    k=st.sampled_from([1, 2, 4, 5, 19]),
    m=st.sampled_from([1.0, 1.05, 1.2, 1.3, 1.5, 2.0, 3.7]),
    dtype=st.sampled_from(["f8", "f4", "f2", "u1", "i1", "i2", "u2", "i8"]),
    layout=st.sampled_from(list(LAYOUTS)),
)
def test_sums_and_memberships_equal_numpy(n, d, k, m, dtype, layout):
    rng = np.random.default_rng(n * d + k)
    X = LAYOUTS[layout](rng.uniform(0 if dtype[0] == "u" else -20, 20, (n, d)).astype(dtype))
    centers, weights = rng.uniform(-20, 20, (k, d)), rng.uniform(0, 2, n)
    clusters = Clusters(FCM(), create_identity_transform(d), m, centers)
    distances = cdist(X, centers, "sqeuclidean")
    u = reference.memberships(distances, m)
    center_weights = (u**m).T * weights
    tolerance = 1e-11 if dtype[1] == "8" else 1e-4

    sums = clusters.compute_sums(X, weights)
    rows = clusters.evaluate_rows(X, "memberships", "distances", "ranking")
    expected = center_weights @ np.column_stack([X.astype(float), np.ones(n)])
    assert_allclose(sums.values, expected, atol=tolerance * np.abs(expected).max())
    assert sums.objective == pytest.approx(
        (center_weights.T * distances).sum(), rel=tolerance, abs=tolerance
    )
    assert_allclose(rows.memberships.T, u, atol=tolerance)
    assert_allclose(rows.distances.T, distances, rtol=tolerance, atol=tolerance)
    assert_allclose(rows.ranking[1], distances.min(axis=1), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_moments_of_offset_data_with_missing_values(dtype):
    X = np.random.default_rng(0).normal(300, 1.1, (400_000, 2)).astype(dtype)
    X[::7, 1] = np.nan
    transform = AffineTransform(np.zeros(2), np.ones(2))
    first, second = (compute_moments(half, None, transform, True)[0] for half in np.split(X, 2))
    moments, complete_rows = first + second, X[~np.isnan(X[:, 1])].astype(float)
    assert_allclose(moments.mean, complete_rows.mean(axis=0), rtol=1e-8)
    assert_allclose(moments.scatter / moments.mass, complete_rows.var(axis=0), rtol=1e-6)
    assert_allclose(
        [moments.low, moments.high], [complete_rows.min(axis=0), complete_rows.max(axis=0)]
    )
    assert moments.missing_counts.tolist() == [0, len(X) - len(complete_rows)]


@pytest.mark.parametrize("fill_value", [-9999, -3.4e38, 9.97e36])
@pytest.mark.parametrize("fill_weighting", ["full", "tiny", "zero", "missing"])
@pytest.mark.parametrize("per_feature", [False, True])
def test_moments_of_block_dominated_by_fill_value(fill_value, fill_weighting, per_feature):
    X = np.random.default_rng(0).normal(0.01, 0.001, (1000, 2)).astype("f4")
    X[:600], weights = fill_value, np.ones(1000)
    weights[:600] = {"full": 1, "tiny": 1e-9}.get(fill_weighting, 0)
    sample_weight = weights
    if fill_weighting == "missing":
        X[:600, 1], sample_weight = np.nan, None
    moments, squared_distances = compute_moments(
        X, sample_weight, create_identity_transform(2), per_feature
    )
    rows, weights = X[weights > 0].astype(float), weights[weights > 0]
    mean = np.average(rows, axis=0, weights=weights)
    assert_allclose(moments.mean, mean, rtol=1e-6)
    assert_allclose(moments.scatter, weights @ (rows - mean) ** 2, rtol=1e-5)
    assert np.array_equal([moments.low, moments.high], [rows.min(axis=0), rows.max(axis=0)])
    assert np.isfinite(squared_distances[600:]).all()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("d", "min_coverage", "min_value_count"), [(4, 0.5, 2), (10, 0.3, 3), (17, 0.5, 9), (3, 0, 1)]
)
def test_row_below_min_coverage_is_excluded(dtype, d, min_coverage, min_value_count):
    # Row i has i non-missing values.
    X = np.where(np.arange(d) < np.arange(d + 1)[:, None], 2, np.nan).astype(dtype)
    transform = create_identity_transform(d, partial=True, min_coverage=min_coverage)
    clusters = Clusters(FCM(), transform, 2.0, np.zeros((1, d)))
    assert clusters.compute_labels(clusters.evaluate_rows(X, "ranking").ranking).tolist() == (
        [-1] * min_value_count + [0] * (d + 1 - min_value_count)
    )
    present_counts = (X == X)[min_value_count:].sum(axis=0)
    assert_allclose(clusters.compute_sums(X).values[0], [*(2 * present_counts), *present_counts])
    assert_allclose(compute_moments(X, None, transform, False)[0].mass, present_counts)


def test_every_float16_is_converted_exactly():
    float16_values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)[None]
    np.testing.assert_array_equal(
        convert_rows(float16_values, np.dtype("f4")), float16_values.astype("f4")
    )


@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize("m", [1.0, 1.2])
@pytest.mark.parametrize(("d", "k", "spread"), [(300, 70, 1e-3), (1700, 3, 1), (130, 20, 0.3)])
def test_wide_float32_rows_keep_precision_far_from_origin(cosine, m, d, k, spread):
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(k, d)) + 3 + 1000 * (np.arange(k) % 2)[:, None] * (not cosine)
    X = (centers[np.arange(600) % k] + rng.normal(0, spread, (600, d))).astype("f4")
    transform = create_identity_transform(d, cosine=cosine)
    points = (
        Clusters(FCM(), transform, m, centers).evaluate_rows(X, "points").points.T.astype(float)
    )
    X[-1, -1], X[-2] = np.nan, 0 if cosine else np.nan
    clusters, points = Clusters(FCM(), transform, m, points[:k]), points[:-2]
    distances = cdist(points, points[:k], "sqeuclidean")
    center_weights = reference.memberships(distances, m).T ** m

    sums, actual = clusters.compute_sums(X), clusters.evaluate_rows(X, "distances").distances.T
    atol = 1e-9 if cosine else 0  # rounding error of the row norms
    assert_allclose(actual[:-2], distances, rtol=5e-6, atol=atol)
    assert np.isnan(actual[-2:]).all()
    assert sums.row_count == 598
    assert sums.objective == pytest.approx((center_weights.T * distances).sum(), rel=1e-6)
    expected = center_weights @ np.column_stack([points, np.ones(598)])
    assert_allclose(sums.values, expected, atol=1e-6 * expected.max())


def compute_all_outputs(clusters, rows, weights):
    """Return every kernel output for one block."""
    sums = clusters.compute_sums(rows, weights, clusters.with_state(clusters.state * 1.1))
    hard_moments = validity.HardClusterMoments(
        clusters.centers * 0.9, np.ones(clusters.k), np.full(clusters.k, 50)
    )
    return [
        *vars(sums).values(),
        *clusters.evaluate_rows(rows, "distances", "memberships", "ranking"),
        *(
            validity.compute_validity_sums(clusters, moments, rows, weights)
            for moments in (None, hard_moments)
        ),
    ]


def make_sparse_rows(n, d):
    """Return weighted rows with one dense column near 1000, one all-zero row and one NaN."""
    rng = np.random.default_rng(d)
    X = rng.normal(1, 2, (n, d)) * (rng.random((n, d)) < 0.1)
    X[:, 0] = rng.normal(1000, 1, n)
    X[-1], X[-2, -1] = 0, np.nan
    return X, rng.integers(0, 4, n) / 2


@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(
    ("variant", "m", "k", "d"),
    [(FCM(), 1.0, 1, 1), (FCM(), 3.7, 5, 40), (Noise(), 1.5, 4, 9), (FCM(), 1.2, 21, 200)],
)
def test_sparse_outputs_equal_dense_outputs(cosine, scaled, variant, m, k, d):
    X, weights = make_sparse_rows(700, d)
    transform = create_identity_transform(d, cosine=cosine)
    if scaled:
        transform = replace(transform, origin=X[:-2].mean(axis=0), factor=1 / X[:-2].std(axis=0))
    centers = Clusters(FCM(), transform, m, X[:1]).evaluate_rows(X[:k], "points").points.T
    if cosine and scaled:  # the distance from a row to its own center is then rounding error
        centers = centers + 0.01
    clusters = Clusters(
        variant,
        transform,
        m,
        np.hstack([centers, np.ones((k, 1))[:, : variant.count_extra_columns(d)]]),
    )
    actual, expected = (
        compute_all_outputs(clusters, rows, weights) for rows in (sparse.csr_array(X), X)
    )
    for actual_output, expected_output in zip(actual, expected, strict=True):
        assert_allclose(actual_output, expected_output, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("cosine", [False, True])
def test_sparse_moments_equal_numpy(cosine):
    X, weights = make_sparse_rows(700, 30)
    weights[-1] = 0
    actual, squared_distances = compute_moments(
        sparse.csr_matrix(X), weights, create_identity_transform(30, cosine=cosine), False
    )
    rows, weights = X[:-2][weights[:-2] > 0], weights[:-2][weights[:-2] > 0]
    rows /= np.linalg.norm(rows, axis=1, keepdims=True) if cosine else 1
    mean = np.average(rows, axis=0, weights=weights)
    assert_allclose(actual.mean, mean)
    assert_allclose(actual.scatter, weights @ (rows - mean) ** 2)
    assert_allclose([actual.low, actual.high], [rows.min(axis=0), rows.max(axis=0)])
    assert actual.missing_counts.tolist() == [0] * 29 + [1]
    assert np.isnan(squared_distances).tolist() == [False] * 698 + [True, cosine]


def test_duplicate_sparse_entries_are_summed_without_modifying_input():
    rows = sparse.csr_matrix((np.array([200, 1, 100], "u1"), [1, 0, 1], [0, 3]), shape=(1, 2))
    clusters = Clusters(FCM(), create_identity_transform(2), 2.0, np.zeros((1, 2)))
    assert clusters.compute_sums(rows).values.tolist() == [[1, 300, 1]]
    assert rows.indices.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("variant", "transform_options", "value", "feature", "message"),
    [
        (FCM(), {"partial": True}, 1, 1, "missing='partial' cannot be used with sparse"),
        (FCM(), {"standardize_rows": True}, 1, 1, "scale='row' cannot be used with sparse"),
        (GustafsonKessel(), {}, 1, 1, "'gustafson-kessel' cannot be used with sparse"),
        (FCM(), {}, np.inf, 1, "Feature 1 .* holds inf"),
        (FCM(), {}, 1, 2, "damaged"),
    ],
)
def test_unsupported_sparse_input_raises_input_error(
    variant, transform_options, value, feature, message
):
    rows = sparse.csr_array(([value], [feature], [0, 1]), shape=(1, 2))
    transform = create_identity_transform(2, **transform_options)
    with pytest.raises(InputError, match=message):
        Clusters(variant, transform, 2.0, np.zeros((1, 2))).compute_sums(rows)


def build_calling_loop(add_constant):
    def call_stage(value):
        return add_constant(value)

    return call_stage


def define_stage_with_exec(constant):
    namespace = {"__name__": "notebook"}
    exec(f"def add_constant(value): return value + {constant}", namespace)
    return stage(namespace["add_constant"])


def define_stage_as_closure(constant):
    return stage(lambda value: value + constant)


@pytest.mark.parametrize("define_stage", [define_stage_with_exec, define_stage_as_closure])
def test_stage_not_determined_by_source_file_is_not_cached(define_stage, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    for constant in (3, 5):
        assert (
            get_kernel(build_calling_loop, np.dtype("f8"), define_stage(constant))(1)
            == 1 + constant
        )
    assert not list(tmp_path.rglob("*.nbi"))


def test_concurrent_processes_share_compilation_cache(tmp_path):
    program = (
        "import gc; gc.disable(); import numpy as np; from dfcm.variants.base import *;"
        "c = create_hard_clusters(np.ones((1, 1)), AffineTransform(np.zeros(1), np.ones(1)));"
        "print(c.evaluate_rows(np.full((1, 1), 3, '{}'), 'distances').distances.item())"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_OPT": "0"}

    def run_concurrently(*dtypes, **overrides):
        commands = [[sys.executable, "-c", program.format(dtype)] for dtype in dtypes]
        processes = [
            subprocess.Popen(command, env=environment | overrides, stdout=subprocess.PIPE)
            for command in commands
        ]
        assert [float(process.communicate()[0]) for process in processes] == [4] * len(dtypes)
        return {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*.nbc")}

    cache_mtimes = run_concurrently("f4", "f8", "f4")
    assert len(cache_mtimes) == 2
    assert run_concurrently("f4", "f8") == cache_mtimes
    run_concurrently("f4", NUMBA_CPU_NAME="generic")
    assert len(list(tmp_path.rglob("*.nbi"))) == 3  # each CPU target has its own index file


@pytest.mark.parametrize("registers", [(32, 2), (16, 4)], ids=["AVX2", "NEON"])
def test_kernels_with_narrower_registers(registers, tmp_path):
    """LLVM compiles any vector width for any CPU, so other targets' layouts can be tested here."""
    program = f"""
from dfcm.kernels.cpu import compilation
compilation.REGISTER_BYTES, compilation.VECTOR_REGISTERS = {registers}
import conftest, test_kernels
from dfcm.kernels.cpu import simd
assert simd.REGISTER_BYTES == compilation.REGISTER_BYTES
test_kernels.test_sums_and_memberships_equal_numpy()
test_kernels.test_moments_of_offset_data_with_missing_values("f4")
"""
    environment = dict(os.environ)
    if registers != (compilation.REGISTER_BYTES, compilation.VECTOR_REGISTERS):
        environment |= {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_OPT": "0"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)  # for conftest and support
    command = [sys.executable, "-c", program]
    assert subprocess.run(command, cwd=os.path.dirname(__file__), env=environment).returncode == 0


@pytest.mark.parametrize(("features", "register_bytes"), [("+avx,+avx2,-avx512f", 32), ("", 16)])
def test_vector_width_follows_numba_target(features, register_bytes):
    program = "from dfcm.kernels.cpu.compilation import *; print(REGISTER_BYTES)"
    environment = os.environ | {"NUMBA_CPU_FEATURES": features}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment)
    assert int(output) == register_bytes
