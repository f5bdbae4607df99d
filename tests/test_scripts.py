"""The demo, the study, the benchmark and the code in the docs all run."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if "```python" in page.read_text("utf-8")
]


def run(*arguments):
    result = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def first_number(output, label):
    return float(re.search(rf"^{re.escape(label)} +(-?[\d.]+)", output, re.MULTILINE)[1])


def test_demo(tmp_path):
    output = run("demo.py", "--plot", tmp_path / "plot.png")
    separate, pooled, shared = (
        first_number(output, x) for x in ("separate", "pooled", "multi-task")
    )
    assert shared < min(separate, pooled) - 0.01
    assert "NUTS: converged" in output
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_movielens_study_on_simulated_ratings(tmp_path):
    rng, folder = np.random.default_rng(0), tmp_path / "movielens100k"
    genres = pd.DataFrame(rng.binomial(1, 0.2, (200, 19))).add_prefix("genre")
    user, movie = np.repeat(range(120), 30), rng.integers(200, size=3600)
    rating = rng.normal(3 + rng.normal(size=120)[user] + genres["genre0"].to_numpy()[movie], 0.5)
    folder.mkdir()
    genres.rename_axis("movie").to_csv(folder / "movies.csv.gz")
    pd.DataFrame({"user": user, "movie": movie, "rating": rating}).to_csv(folder / "ratings.csv.gz")
    output = run("models/movielens.py", "--data", tmp_path, "--seeds", "2")
    assert first_number(output, "Noisy()") < first_number(output, "Ridge per user, tuned")


def test_benchmark():
    output = run("inference/speed.py", "--workloads", "W1", "--repeats", "1")
    assert first_number(output, "repeat call") > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_in_the_docs(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    run("-c", "\n".join(blocks))
