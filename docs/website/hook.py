"""The MkDocs hook that makes the repository's Markdown into a website.

The website has the same layout as the repository, so a relative link means the same in both.
Notebooks and linked source files become pages, and maths becomes MathML, which needs no script.
"""

import html
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from latex2mathml.converter import convert
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import get_plugin_logger
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
PAGES = "README.md", "CHANGELOG.md", "docs/*.md"
ASSETS = "docs/**/*.png", "docs/**/*.css"
LANGUAGES = {".py": "python", ".pyi": "python", ".R": "r"}

log = get_plugin_logger("manual")


class ConvertedPage(File):
    """A page that is made from a notebook, a source file or a folder, and keeps its path."""

    def is_documentation_page(self) -> bool:
        return True


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Replace the files that MkDocs found in docs/ by files at their paths in the repository."""

    def add(kind: type[File], path: Path, markdown: str | None = None) -> File:
        file = kind(name_of(path), str(ROOT), config.site_dir, config.use_directory_urls)
        if markdown is not None:
            file.content_string = markdown
        files.append(file)
        return file

    for file in [file for file in files if file.src_dir == config.docs_dir]:
        files.remove(file)
    for path in matching(*PAGES, *ASSETS):
        add(File, path)
    for path in matching("notebooks/*.ipynb"):
        add(ConvertedPage, path, notebook_page(path))
    for path in sorted(linked_sources(files)):
        add(ConvertedPage, path, source_page(path)).inclusion = InclusionLevel.NOT_IN_NAV
    return files


def on_page_content(content: str, page: Page, **_: Any) -> str:
    """Render the maths, and show an escaped bar in a table's code as GitHub does."""

    def mathml(match: re.Match[str]) -> str:
        tag, latex = match[1], html.unescape(match[2])
        latex = latex.replace("{aligned}", "{align*}")  # the converter knows only the second
        markup = convert(latex, display="block" if tag == "div" else "inline")
        if unknown := re.findall(r">(\\[A-Za-z]+|&)<", markup):
            log.warning(f"{page.file.src_uri} has LaTeX that cannot be rendered: {unknown}")
        return f'<{tag} class="arithmatex">{markup}</{tag}>'

    content = re.sub(r'(?s)<(span|div) class="arithmatex">(.*?)</\1>', mathml, content)
    return re.sub(r"(?s)<table>.*?</table>", lambda table: table[0].replace(r"\|", "|"), content)


def matching(*patterns: str) -> list[Path]:
    return [path for pattern in patterns for path in sorted(ROOT.glob(pattern))]


def name_of(path: Path) -> str:
    return path.relative_to(ROOT).as_posix()


def fenced(code: str, language: str) -> str:
    # Four backticks, since the code may itself contain three.
    return f"````{language}\n{code.rstrip()}\n````"


def linked_sources(files: Files) -> set[Path]:
    """Return the source files and folders that pages link to, and the files in those folders."""
    linked = {
        (ROOT / file.src_uri).parent.joinpath(target).resolve()
        for file in files.documentation_pages()
        for target in re.findall(r"\]\(([\w./-]+)[#)]", file.content_string)
    }
    linked = {path for path in linked if ROOT in path.parents}
    folders = {path for path in linked if path.is_dir()}
    inside = {path for folder in folders for path in folder.iterdir()}
    return folders | set(filter(is_source, linked | inside))


def is_source(path: Path) -> bool:
    return path.is_file() and path.suffix in LANGUAGES


def source_page(path: Path) -> str:
    """Return a source file, or a folder's list of them, as a page that the search leaves out."""
    if path.is_dir():
        sources = sorted(filter(is_source, path.iterdir()))
        body = "\n".join(f"- [`{file.name}`]({path.name}/{file.name})" for file in sources)
    else:
        body = fenced(path.read_text("utf-8"), LANGUAGES[path.suffix])
    return f"---\nsearch:\n  exclude: true\n---\n\n# `{name_of(path)}`\n\n{body}\n"


def notebook_page(path: Path) -> str:
    """Return a notebook as Markdown, with the outputs that it has stored."""

    def blocks() -> Iterator[str]:
        for cell in json.loads(path.read_text("utf-8"))["cells"]:
            source = "".join(cell["source"])
            yield fenced(source, "python") if cell["cell_type"] == "code" else source
            for output in cell.get("outputs", ()):
                yield f'<div class="cell-output">{output_html(output)}</div>'
        yield f"To run this page, open `{name_of(path)}` in Jupyter."

    return "\n\n".join(blocks())


def output_html(output: dict[str, Any]) -> str:
    data = output.get("data") or {"text/plain": output["text"]}
    if "image/png" in data:
        encoded = "".join(data["image/png"]).strip()
        return f'<img alt="The plot that this code draws" src="data:image/png;base64,{encoded}">'
    if "text/html" in data:
        # Without pandas's own styles and class, a table takes those of the theme.
        markup = re.sub(r"(?s)<style scoped>.*?</style>", "", "".join(data["text/html"]))
        return re.sub(r"<table [^>]*dataframe[^>]*>", "<table>", markup)
    return f"<pre><samp>{html.escape(''.join(data['text/plain']))}</samp></pre>"
