"""The report and its plots."""

import base64
import io
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import threading
from html.parser import HTMLParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure
from PIL import Image
from sklearn.datasets import make_blobs
from sklearn.exceptions import ConvergenceWarning, NotFittedError

import dfcm
from dfcm import diagnostics, report
from dfcm.jobs.prediction import create_scorer
from dfcm.jobs.reading import open_for_model
from dfcm.report import charts
from dfcm.report.estimates import SampleEstimates, standardize_centers
from support.helpers import fit_estimator

FAILURE_TEXT = "could not be drawn"
SAMPLE_PLOTS = [
    report.plot_sizes,
    report.plot_projection,
    report.plot_ambiguity,
    report.plot_overlap,
]
SPECIAL_NAMES = [
    "<script>alert(1)</script>",
    '"><img src="x" onerror="alert(1)">' + "'" * 9,
    r"$\notacommand{$",
    "温度 🌡",
    "long " * 200,
    "bell\a and\nnewline",
    "_hidden &amp; 100%",
]


class ParsedPage(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    @property
    def images(self):
        return [attributes for tag, attributes in self.tags if tag == "img"]

    @property
    def figures(self):
        return [a.get("alt") or a["aria-label"] for tag, a in self.tags if tag in ("img", "svg")]


def decode_image(image):
    return Image.open(io.BytesIO(base64.b64decode(image["src"].partition(",")[2])))


def create_rows(n=300, d=3, k=3, spread=1.0):
    return make_blobs(n, d, centers=k, cluster_std=spread, random_state=1)[0]


def compute_data_profile(model, data):
    source = open_for_model(model.model_, data)
    return diagnostics.compute_profile(source, create_scorer(model.model_, source))


def render_page(model, data=None):
    profile = None if data is None else compute_data_profile(model, data)
    source = report.render(model, profile=profile)
    page = ParsedPage(source)
    assert not re.search(r'[" ML(,:]-?(nan|inf)\b', source)
    assert FAILURE_TEXT not in page.text
    assert not re.search(r"\b(nan|inf)\b", page.text)
    return page


def create_axes():
    return Figure().add_subplot()


@pytest.fixture(scope="module")
def model():
    return fit_estimator(
        pd.DataFrame(create_rows(spread=2.5), columns=["length", "width", "depth"])
    )


@pytest.fixture(scope="module")
def selection():
    return dfcm.select(create_rows(), range(2, 6), random_state=0)


@pytest.fixture(scope="module")
def raster_source():
    bands = np.random.default_rng(0).normal(size=(3, 20, 30))
    bands[:, :, 15:] += 20
    bands[:, :4] = np.nan
    return dfcm.open_data(xr.DataArray(bands, dims=("band", "y", "x")), feature_dim="band")


@pytest.fixture(scope="module")
def raster_model(raster_source):
    return fit_estimator(raster_source, 2)


def test_page_reports_input_skipped_rows_and_selected_parameters(tmp_path):
    frame = pd.DataFrame(create_rows(), columns=["length", "width", "depth"]).assign(colour="red")
    frame.loc[:6, "width"] = np.nan
    frame.to_csv(path := tmp_path / "<b>$x$ & y.csv", index=False)
    fitted = fit_estimator(path)
    path.unlink()  # rendering must not read the input again
    text = render_page(fitted).text
    for expected in (
        path.name,
        "293 rows of 3 features",
        "7 rows, 2.3% of 300",
        "width7",
        "'colour'",
        fitted.model_.m_reason,
        "Converged after",
        "computed from all rows",
    ):
        assert expected in text
    assert "estimated from" not in text


def test_page_reports_non_convergence():
    with pytest.warns(ConvergenceWarning):
        fitted = fit_estimator(
            create_rows(spread=4), 3, solver="plain", init="k-means++", max_iter=1
        )
    assert "did not converge" in render_page(fitted).text


def test_estimates_are_exact_where_the_sample_is_the_input(model):
    memberships = model.predict_proba(
        pd.DataFrame(create_rows(spread=2.5), columns=model.feature_names_in_)
    )
    order = np.argsort(-memberships, axis=1)[:, :2]
    first, second = np.take_along_axis(memberships, order, axis=1).T
    estimates = SampleEstimates.from_model(model)
    np.testing.assert_allclose(estimates.cluster_fractions, np.bincount(model.labels_) / 300)
    np.testing.assert_allclose(
        estimates.mean_memberships, [first[model.labels_ == j].mean() for j in range(3)]
    )
    assert estimates.ambiguous_fraction == pytest.approx(np.mean(second >= first / 2))
    largest_overlap = estimates.find_overlaps(1)[0]
    in_pair = np.isin(order, largest_overlap[:2])
    is_ambiguous = in_pair.all(axis=1) & (second >= first / 2)
    assert largest_overlap.fraction == pytest.approx(is_ambiguous.sum() / in_pair[:, 0].sum())


def test_sample_estimates_are_close_and_marked_as_estimates():
    X = make_blobs([24_000, 5_000, 1_000], 3, random_state=1)[0]
    fitted = fit_estimator(X)
    np.testing.assert_allclose(
        SampleEstimates.from_model(fitted).cluster_fractions,
        np.bincount(fitted.labels_) / len(X),
        atol=0.02,
    )
    assert "estimated from a sample of" in render_page(fitted).text


def test_profiles_are_standard_scores_and_zero_for_a_constant_column():
    X = np.column_stack([create_rows(d=2) * [1, 1e6], np.full(300, 0.1)])
    fitted = fit_estimator(X, scale="standard")
    expected = (fitted.cluster_centers_ - X.mean(axis=0))[:, :2] / X[:, :2].std(axis=0)
    np.testing.assert_allclose(
        standardize_centers(fitted), np.column_stack([expected, np.zeros(3)])
    )


def insert_nans(X):
    X[::5, 0] = X[1::7, 2] = np.nan
    return X


LATTICE = np.indices((40, 25), float).reshape(2, -1).T
EDGE_CASES = {
    "one cluster": (create_rows(), 1, {}),
    "one feature": (create_rows(d=1), 2, {}),
    "one row": (np.ones((1, 3)), 1, {}),
    "identical rows": (np.ones((20, 2)), 1, {}),
    "zero objective": (np.repeat(np.eye(3), 5, axis=0), 3, {}),
    "hard": (create_rows(), 3, {"m": 1}),
    "constant columns": (np.column_stack([create_rows(d=1), np.ones((300, 9))]), 2, {}),
    "far from zero": (create_rows(d=2) + 1e12, 3, {}),
    "wide": (create_rows(400, 384, 100), 100, {"m": 1.1, "metric": "cosine"}),
    "1000 clusters": (np.vstack([LATTICE, LATTICE + 0.1]), 1000, {"m": 1.5, "init": LATTICE}),
    "row scale": (create_rows(d=5), 3, {"scale": "row"}),
    "missing values": (insert_nans(create_rows()), 3, {"missing": "partial"}),
    "gustafson-kessel": (create_rows(), 3, {"variant": "gustafson-kessel"}),
    "possibilistic": (create_rows(), 3, {"variant": "possibilistic"}),
    "all noise": (
        create_rows(),
        3,
        {"variant": dfcm.variants.Noise(1e-9), "tol": 0, "max_iter": 1},
    ),
}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("case", EDGE_CASES)
def test_edge_cases_render(case):
    X, k, parameters = EDGE_CASES[case]
    fitted = fit_estimator(X, k, **parameters)
    for page in (render_page(fitted), render_page(fitted, X)):
        assert f"{k:,} fuzzy cluster" in page.text
        assert len(page.figures) >= 2


def test_noise_has_its_own_fraction_and_does_not_widen_the_axis_limits():
    X = np.vstack([create_rows(), [[1e4, 0, 0], [0, -1e4, 0]]])
    fitted = fit_estimator(X, variant="noise")
    estimates = SampleEstimates.from_model(fitted)
    assert estimates.noise_fraction == pytest.approx(np.mean(fitted.labels_ < 0))
    assert estimates.cluster_fractions.sum() + estimates.noise_fraction == pytest.approx(1)
    assert f"noise{estimates.noise_fraction:.1%}" in render_page(fitted).text
    assert f"noise{estimates.noise_fraction:.1%}" in render_page(fitted, X).text
    ax = report.plot_projection(fitted, create_axes())
    assert np.abs([ax.get_xlim(), ax.get_ylim()]).max() < 100
    assert "far rows not shown: 2" in [text.get_text() for text in ax.texts]


@pytest.mark.parametrize(
    "names", [SPECIAL_NAMES[2:4], SPECIAL_NAMES, [*SPECIAL_NAMES, "a", "b"]], ids=len
)
def test_column_names_are_escaped(names):
    frame = pd.DataFrame(create_rows(d=len(names)), columns=names)
    frame.iloc[0] = np.nan
    fitted = fit_estimator(frame)
    page = render_page(fitted)
    assert all(name in page.text for name in names if name.isprintable() and len(name) < 30)
    assert not any(tag == "script" or "onerror" in attributes for tag, attributes in page.tags)
    assert not page.images
    assert "\a" not in page.text

    ax = report.plot_centres(fitted, create_axes())
    ax.figure.draw_without_rendering()
    labels = [label.get_text() for label in ax.get_xticklabels()]
    assert r"$\notacommand{$" in labels
    assert max(map(len, labels)) <= 22


def test_failing_figure_does_not_affect_other_figures(model, monkeypatch, caplog):
    def raise_error(*_):
        raise RuntimeError("<no ink>")

    complete_page = render_page(model)
    monkeypatch.setattr(charts, "create_projection_chart", raise_error)
    page = ParsedPage(report.render(model))
    assert f"{FAILURE_TEXT} (RuntimeError: <no ink>)" in page.text
    assert len(page.figures) == len(complete_page.figures) - 1
    assert FAILURE_TEXT in caplog.text


def test_the_same_fit_gives_the_same_bytes(tmp_path):
    report.save(fit_estimator(create_rows(d=12)), tmp_path / "new" / "report.html")
    assert (tmp_path / "new" / "report.html").read_bytes() == report.render(
        fit_estimator(create_rows(d=12))
    ).encode()


def test_a_resumed_fit_gives_the_same_bytes(tmp_path):
    np.save(path := tmp_path / "rows.npy", create_rows(100_000))
    first, resumed = (
        report.render(fit_estimator(path, checkpoint=tmp_path / "passes")) for _ in range(2)
    )
    assert first == resumed


def test_sweep_shows_its_indices_and_verdict(selection, tmp_path):
    report.save(selection, tmp_path / "report.html")
    page = ParsedPage((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert selection.verdict in page.text
    assert FAILURE_TEXT not in page.text
    assert "A plot of Xie-Beni" in page.figures
    best_k_line, curve = report.plot_indices(selection, create_axes()).lines
    assert best_k_line.get_xdata()[0] == selection.best.n_clusters
    np.testing.assert_array_equal(curve.get_xydata(), selection.table[["k", "fuzzy_silhouette"]])
    with pytest.raises(dfcm.InputError, match="xie_beni"):
        report.plot_indices(selection, create_axes(), "dunn")


def test_raster_has_a_label_map(raster_model, model):
    assert "A map of the labels" in render_page(raster_model).figures
    colors = report.plot_label_map(raster_model, create_axes()).images[0].get_array()
    assert not colors[:4].any()
    assert (colors[4:, :15] == charts.labels_to_rgba(np.array(0))).all()
    assert (colors[4:, 15:] == charts.labels_to_rgba(np.array(1))).all()
    with pytest.raises(dfcm.InputError, match="Only a raster"):
        report.plot_label_map(model, create_axes())


@pytest.mark.parametrize("plot", [*SAMPLE_PLOTS, report.plot_centres, report.plot_convergence])
def test_plots_draw_on_the_given_axes(model, plot):
    ax = create_axes()
    assert plot(model, ax) is ax
    ax.figure.draw_without_rendering()
    assert ax.has_data()
    with pytest.raises(NotFittedError):
        plot(dfcm.FuzzyCMeans(), ax)


def test_projection_opacity_increases_with_membership(model):
    opacity = report.plot_projection(model, create_axes()).collections[0].get_facecolors()[:, 3]
    assert np.corrcoef(opacity, SampleEstimates.from_model(model).max_memberships)[0, 1] > 0.99


def test_model_without_a_sample_supports_only_center_and_convergence_plots(model, tmp_path):
    model.save(tmp_path / "model.json")
    for restored in (dfcm.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(model))):
        assert report.plot_centres(restored, create_axes()).has_data()
        assert report.plot_convergence(restored, create_axes()).has_data()
        for function in (*SAMPLE_PLOTS, report.plot_label_map, report.render):
            with pytest.raises(dfcm.InputError, match="loaded or unpickled"):
                function(restored)


def test_matplotlib_is_imported_lazily_and_its_global_state_is_unchanged():
    script = """
import sys, numpy, dfcm, dfcm.report
model = dfcm.FuzzyCMeans(2).fit(numpy.arange(120.0).reshape(10, 12))
dfcm.report.render(model)
assert "matplotlib" not in sys.modules
import matplotlib.figure
before = matplotlib.rcParams.copy()
dfcm.report.plot_centres(model, matplotlib.figure.Figure().add_subplot())
assert "matplotlib.pyplot" not in sys.modules
assert matplotlib.rcParams.copy() == before
assert dfcm.report.plot_sizes(model).figure is sys.modules["matplotlib.pyplot"].gcf()
"""
    environment = os.environ | {"MPLBACKEND": "agg"}
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, env=environment)
    assert result.returncode == 0, result.stderr.decode()


def test_log_transformed_feature_is_marked_in_the_axis_label():
    fitted = fit_estimator(
        pd.DataFrame(np.exp(create_rows(d=2) / 3), columns=["spend", "age"]), log="spend"
    )
    ax = report.plot_projection(fitted, create_axes())
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("log(1 + spend)", "age")
    center_offsets = ax.collections[1].get_offsets()
    np.testing.assert_allclose(center_offsets[:, 0], np.log1p(fitted.cluster_centers_[:, 0]))


def test_findings_precede_the_cluster_descriptions():
    fitted = fit_estimator(create_rows())
    fitted.model_.findings.append("<i>Income</i> decides the clusters.")
    text = render_page(fitted).text
    assert text.index("<i>Income</i> decides") < text.index("What each cluster is")


def test_passthrough_columns_describe_clusters_and_are_escaped():
    X, groups = make_blobs(300, 2, centers=[[0, 0], [9, 9]], random_state=1)
    frame = pd.DataFrame(X, columns=["a", "b"]).assign(
        churn=np.where(groups & (np.arange(300) % 2), "Yes", "No"),
        text=[f"{SPECIAL_NAMES[0]} {i}" for i in range(300)],
        **{SPECIAL_NAMES[0]: np.array(SPECIAL_NAMES)[np.where(np.arange(300) % 9, groups, 5)]},
    )
    source = dfcm.open_data(frame, keep=list(frame.columns[2:]))
    fitted = fit_estimator(source, 2)
    page, typical = render_page(fitted, source), fitted.predict_proba(source).argmax(axis=0)
    rate = (frame.churn[groups == 1] == "Yes").mean()
    for expected in ("churn = Yes", f"{rate:.1%}", f"{SPECIAL_NAMES[0]} (", *frame.text[typical]):
        assert expected in page.text
    assert not any(tag == "script" or "onerror" in attributes for tag, attributes in page.tags)


def test_embedding_clusters_are_described_by_exemplar_texts():
    frame = pd.DataFrame({"text": [f"query {i}" for i in range(300)], "v": list(create_rows(d=20))})
    source = dfcm.open_data(frame, columns=["v"], keep=["text"])
    text = render_page(fit_estimator(source), source).text
    assert "most typical row" in text
    assert not re.search(r"v\[\d+\] =", text)


def test_row_scaled_fit_has_profile_panels_and_core_rows():
    frame = pd.DataFrame(insert_nans(create_rows(d=6))).add_prefix("t")
    source = dfcm.open_data(frame.assign(gene=[f"G{i}" for i in range(300)]), keep=["gene"])
    fitted = fit_estimator(source, scale="row", missing="partial")
    page = render_page(fitted, source)
    assert sum("profiles of cluster" in figure for figure in page.figures) == 3
    assert f"Core: G{fitted.predict_proba(source)[:, 0].argmax()}," in page.text
    for axes in (create_axes(), Figure().subplots(2, 2)):
        panels = report.plot_profiles(fitted, axes)
        for panel, center in zip(panels, fitted.cluster_centers_, strict=True):
            np.testing.assert_allclose(panel.lines[-1].get_ydata(), center)
            assert len({tuple(line.get_color()) for line in panel.lines}) > 10
    with pytest.raises(dfcm.InputError, match="as many axes"):
        report.plot_profiles(fitted, Figure().subplots(2))


def test_profile_label_map_has_the_color_of_each_label(raster_model, raster_source):
    source, labels, confidence = map(decode_image, render_page(raster_model, raster_source).images)
    assert source.size == confidence.size == (30, 20)
    expected = charts.labels_to_rgba(raster_model.labels_) * (raster_model.labels_ >= 0)[..., None]
    np.testing.assert_allclose(np.asarray(labels.convert("RGBA")) / 255, expected)


# The report's Content-Security-Policy forbids scripts, so a wrapper page reads the image widths.
WRAPPER_HTML = """<!doctype html><link rel="icon" href="data:,"><pre></pre>
<iframe src="/report.html" onload="document.querySelector('pre').textContent = JSON.stringify(
  [...this.contentDocument.images].map(image => image.naturalWidth))"></iframe>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="there is no chromium on PATH")
def test_browser_renders_the_page_without_further_requests(raster_model, raster_source, tmp_path):
    profile = compute_data_profile(raster_model, raster_source)
    source, requests = report.render(raster_model, profile=profile), []
    files = {"/": WRAPPER_HTML, "/report.html": source}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(files.get(self.path, "").encode())

    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        *(f"--user-data-dir={tmp_path}", "--enable-logging=stderr", "--dump-dom"),
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
    ]
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        command = ["chromium", *flags, f"http://127.0.0.1:{server.server_port}/"]
        try:
            result = subprocess.run(
                command, capture_output=True, text=True, timeout=120, check=True
            )
        finally:
            server.shutdown()

    widths = json.loads(re.search(r"<pre>(.*?)</pre>", result.stdout)[1])
    assert widths == [30] * 3
    assert requests == ["/", "/report.html"]
    # The Content-Security-Policy blocks any other request, which the browser would log to stderr.
    assert "default-src 'none'" in source
    assert ":CONSOLE" not in result.stderr
