"""Run the tutorials and recipes, and replace their printed outputs and figures.

A `text` block that directly follows a `python` block holds what that code prints. Numbers that the
prose quotes are not changed, so read the difference afterwards.
"""

import argparse
import contextlib
import io
import re
import shutil
import tempfile
import time
from pathlib import Path

import matplotlib.pyplot as plt

HERE = Path(__file__).resolve().parent
PAGES = [*sorted(HERE.parent.glob("tutorial-*.md")), HERE.parent / "recipes.md"]
BLOCK = re.compile(r"(```python\n(.*?)```\n)(?:\n```text\n.*?```\n)?", re.DOTALL)


def refresh(page: Path) -> None:
    namespace: dict[str, object] = {"__name__": "__main__"}

    def with_output(block: re.Match[str]) -> str:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(block[2], namespace)
        output = "".join(f"{line.rstrip()}\n" for line in printed.getvalue().splitlines())
        return f"{block[1]}\n```text\n{output}```\n" if output else block[1]

    text = page.read_text("utf-8")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        text = BLOCK.sub(with_output, text)
        for figure in Path(folder).glob("*.png"):
            shutil.copy(figure, HERE)
    plt.close("all")
    page.write_text(text, "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", type=Path, default=PAGES, help="by default, all")
    for page in parser.parse_args().pages:
        start = time.perf_counter()
        refresh(page)
        print(f"{page.name}: {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
