"""The manual matches the code, and the package installs."""

import inspect
import pkgutil
import re
import shutil
import zipfile

import nbformat
import pytest
from numpyro.distributions import Distribution
from running import ROOT, code_in, run

import mtl_ppl as mtl
from mtl_ppl.engines.base import Engine
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.priors.base import Prior

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
REFERENCE = (ROOT / "docs/reference.md").read_text("utf-8")
DIRECTIVES = re.findall(r"^::: (\S+)", REFERENCE, re.MULTILINE)
SUBMODULES = mtl.parts, mtl.plots, mtl.sklearn, mtl.unsupervised


def test_every_public_name_is_in_the_reference():
    assert {f"mtl_ppl.{name}" for name in mtl.__all__} <= set(DIRECTIVES)
    assert set(mtl.__all__) <= set(re.findall(r"^\| `(\w+)` \|", REFERENCE, re.MULTILINE))
    # A module's directive brings in the whole of its `__all__`.
    assert {module.__name__ for module in SUBMODULES} <= set(DIRECTIVES)


def public_members(cls):
    """Return the methods and properties that the reference shows, by name."""
    if issubclass(cls, (Prior, BaseLikelihood, Engine, Distribution)):
        return {}
    ours = [base for base in cls.__mro__ if base.__module__.startswith("mtl_ppl")]
    members = {name: getattr(cls, name) for base in ours for name in vars(base) if name[0] != "_"}
    return {
        f"{cls.__name__}.{name}": member
        for name, member in members.items()
        if isinstance(member, property) or inspect.isroutine(member)
    }


def test_everything_in_the_reference_has_a_docstring():
    names = DIRECTIVES + [f"{m.__name__}.{name}" for m in SUBMODULES for name in m.__all__]
    public = {name: pkgutil.resolve_name(name) for name in names}
    for cls in list(filter(inspect.isclass, public.values())):
        # A dataclass with no docstring is given its signature as one.
        assert not (cls.__doc__ or "").startswith(f"{cls.__name__}("), cls
        public |= public_members(cls)
    assert [name for name, thing in public.items() if not inspect.getdoc(thing)] == []


def test_every_page_is_in_the_navigation():
    settings = (ROOT / "mkdocs.yml").read_text("utf-8")
    navigation = re.search(r"^nav:\n((?: .*\n)+)", settings, re.MULTILINE)[1]
    listed = {ROOT / name for name in re.findall(r"\S+\.(?:md|ipynb)$", navigation, re.MULTILINE)}
    assert listed == {*PAGES, *NOTEBOOKS, ROOT / "CHANGELOG.md"}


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


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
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
