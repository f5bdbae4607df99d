"""The demo, the benchmarks and the code in the docs all run."""

import re
import shutil
from pathlib import Path

import nbclient
import nbformat
import pytest
from running import ROOT, code_in, first_number, numbers, run

pytestmark = pytest.mark.slow
# The README's code is run from a wheel, in test_docs.
PAGES = sorted(filter(code_in, ROOT.glob("docs/*.md")))


def test_demo(tmp_path):
    output = run("demo.py", "--plot", tmp_path / "plot.png")
    separate, pooled, shared = (
        first_number(output, x) for x in ("separate", "pooled", "multi-task")
    )
    assert shared < min(separate, pooled) - 0.01
    assert "NUTS: converged" in output
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def benchmark(tmp_path, *options):
    """Return the rows that the benchmark writes in a copy of its page, by their first cells."""
    page = Path(shutil.copy(ROOT / "docs/speed.md", tmp_path))
    output = run("inference/benchmark.py", "--page", page, "--repeats", "1", *options)
    lines = [line for line in output.splitlines() if line.startswith("|")]
    assert "\n".join(lines[:3]) in page.read_text("utf-8")
    assert page.read_text("utf-8").count("<!--") == 18
    cells = [[cell.strip(" *") for cell in line.split("|")[1:-1]] for line in lines]
    return {row[0] or row[1]: row for row in cells}


@pytest.mark.exhaustive
def test_races(tmp_path):
    options = ["--workloads", "W1", "W6", "--share", "0.1", "--peers", "scikit-learn"]
    rows = benchmark(tmp_path, "--parts", "races", *options)
    assert float(rows["W1"][2].split()[0]) > 0
    assert -1e-4 < float(rows["scikit-learn"][-1]) < 1
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.exhaustive
def test_benchmarks_of_small_models_and_choices(tmp_path):
    rows = benchmark(tmp_path, "--share", "0.05", "--parts", "day", "choices", "--peers")
    assert rows["mtl_ppl, nothing on disk"][1] == rows["mtl_ppl, later process"][1] == "35"
    assert float(rows["mtl_ppl, repeat call"][1].removesuffix(" s")) > 0


@pytest.mark.exhaustive
def test_benchmarks_of_scale(tmp_path):
    rows = benchmark(tmp_path, "--share", "0.01", "--parts", "cluster", "serving", "efficiency")
    assert float(rows["Two, on half the cores each"][-1]) < 1e-6
    assert rows["Bernoulli"][1].endswith(" ms")
    assert 0 < int(rows["W4"][-1].removesuffix("%")) < 100


NOTEBOOKS = [
    pytest.param(path, marks=[pytest.mark.exhaustive] * (path.stem != "full_bayes"), id=path.name)
    for path in sorted(ROOT.glob("notebooks/*.ipynb"))
]


@pytest.mark.parametrize("path", NOTEBOOKS)
def test_notebook(path):
    notebook = nbclient.execute(nbformat.read(path, 4), cwd=path.parent, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert not [output["text"] for output in outputs if "Warning" in output.get("text", "")]


def test_every_prior_has_its_picture(tmp_path):
    run("docs/zoo/draw.py", "--to", tmp_path)
    shown = re.findall(r"\(zoo/(\w+\.png)\)", (ROOT / "docs/zoo.md").read_text("utf-8"))
    assert sorted(shown) == sorted(path.name for path in tmp_path.iterdir())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_in_the_docs(page, tmp_path):
    run("-c", code_in(page), cwd=tmp_path)


@pytest.mark.exhaustive
def test_import_benchmark():
    assert first_number(run("inference/import_speed.py", "--repeats", "1"), "with every name") > 0


@pytest.mark.heavy
@pytest.mark.exhaustive
def test_sampling_benchmark(tmp_path):
    rows = benchmark(
        tmp_path, "--parts", "samplers", "--workloads", "W1", "--steps", "40", "--peers"
    )
    assert int(rows["W1"][2].split()[0]) > 20


@pytest.mark.exhaustive
def test_nuts_is_calibrated():
    output = run("inference/calibration.py", "--only", "Noisy", "--runs", "40", "--jobs", "1")
    for quantity in ("first task's intercept", "mean slope", "slopes' variance", "noise_sd"):
        assert first_number(output, quantity) > 0.002


@pytest.mark.exhaustive
def test_coverage_study():
    output = run("inference/intervals.py", "--tasks", "5", "--runs", "10", "--jobs", "1")
    assert first_number(output, "NUTS, 5 tasks") > 80
    assert first_number(output, "EM, 5 tasks") > 80
    assert numbers(output, "NUTS, 5 tasks")[4] < 50


@pytest.mark.exhaustive
def test_coverage_of_fixed_truths():
    setting = ["--responses", "Gaussian", "--tasks", "5", "--engines", "ML", "EM"]
    output = run("inference/fixed_truths.py", *setting, "--runs", "20", "--jobs", "1")
    ml, em = (numbers(output, f"Gaussian, 5 tasks, {engine}") for engine in ("ML", "EM"))
    assert em[0] > max(ml[0], 80)
    assert em[8] > 70 > ml[8]


@pytest.mark.exhaustive
def test_convergence_study():
    output = run("inference/mixing.py", "--only", "Dyestuff2", "--seeds", "0")
    assert first_number(output, "Dyestuff2") < 1.05


@pytest.mark.heavy
@pytest.mark.exhaustive
def test_a_held_rotation_leaves_the_posterior_exact():
    output = run("inference/exactness.py", "--only", "Subspace", "--draws", "500")
    assert first_number(output, "Subspace") < 4
