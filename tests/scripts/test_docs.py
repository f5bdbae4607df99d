"""The manual matches the code, and the package installs."""

import re
import runpy
import shutil
import zipfile

import nbformat
import pytest
from running import ROOT, code_in, run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_reference_is_that_of_the_docstrings():
    script = runpy.run_path(str(ROOT / "docs/write_reference.py"))
    assert script["PAGE"].read_text("utf-8") == script["reference"](), "Write it again."


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`+[^`]*`+", "", page.read_text("utf-8"))
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text("utf-8")


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_is_small_and_has_its_outputs(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert any("image/png" in output.get("data", ()) for cell in cells for output in cell.outputs)
    assert path.stat().st_size < 200_000


@pytest.mark.slow
def test_the_readme_runs_from_a_wheel_that_holds_only_the_package(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    run("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        wheel.extractall(site)
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    modules = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("mtl_ppl/**/*.py")}
    assert names == modules | {"mtl_ppl/py.typed", "mtl_ppl/__init__.pyi"}
    output = run("-c", f"{code_in(PAGES[0])}\nprint(mtl.__file__)", cwd=site)
    assert output.splitlines()[-1] == str(site / "mtl_ppl/__init__.py")
