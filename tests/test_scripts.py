"""The demo, the benchmarks and the code in the docs all run."""

import re

import nbclient
import nbformat
import pytest
from running import ROOT, first_number, numbers, run

pytestmark = pytest.mark.slow
PAGES = [
    page
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if "```python" in page.read_text("utf-8")
]


def test_demo(tmp_path):
    output = run("demo.py", "--plot", tmp_path / "plot.png")
    separate, pooled, shared = (
        first_number(output, x) for x in ("separate", "pooled", "multi-task")
    )
    assert shared < min(separate, pooled) - 0.01
    assert "NUTS: converged" in output
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_benchmark():
    output = run("inference/speed.py", "--workloads", "W1", "--repeats", "1")
    assert first_number(output, "repeat call") > 0


def test_zoo_benchmark():
    output = run("inference/zoo_speed.py", "--tasks", "200", "--repeats", "1")
    assert first_number(output, "right cluster, mean") > 0.85
    assert "time over flexmix's" in output or "flexmix is not installed: skipped" in output
    # Least squares on one task's 20 rows would give about 0.07.
    assert max(numbers(output, "coefficients' squared error")) < 0.02


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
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
def test_code_in_the_docs(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    run("-c", "\n".join(blocks))
