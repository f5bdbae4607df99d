"""What the library prints can be written to any console, and its files open on any platform."""

import ast
import io
from contextlib import redirect_stderr
from pathlib import Path

import wide_twins as twins

import mtl_ppl as mtl

PACKAGE = Path(mtl.__file__).parent
SOURCES = [*PACKAGE.rglob("*.py"), Path(__file__).parents[1] / "demo.py"]
# These modules draw their text on figures, or match it in the user's data.
NEVER_PRINTED = ("plots/*.py", "plot.py", "evaluation/drawing.py", "data/text.py")


def nodes_of(path):
    return list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))


def test_every_string_that_could_be_printed_is_ascii():
    found = []
    for path in SOURCES:
        nodes = nodes_of(path)
        is_printed = not any(map(path.match, NEVER_PRINTED))
        roots = [node for node in nodes if isinstance(node, ast.Raise)]
        texts = nodes if is_printed else [node for root in roots for node in ast.walk(root)]
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        found += [
            (path.name, node.value)
            for node in texts
            if isinstance(node, ast.Constant) and isinstance(node.value, str)
            if node not in docstrings and not node.value.isascii()
        ]
    assert not found


def test_a_fit_and_its_progress_bar_print_to_an_ascii_stream():
    stream = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    tasks = twins.simulate(mtl.Bernoulli()).tasks()
    with redirect_stderr(stream):
        fit = mtl.Model(mtl.Pooled(), mtl.Bernoulli()).fit(tasks, progress=True)
    print(tasks, fit, fit.shared, file=stream)
    assert b"EM: " in stream.buffer.getvalue()
    assert b"log evidence ~ " in stream.buffer.getvalue()
