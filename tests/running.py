"""Run one of the repository's scripts, and read what it prints."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run(*arguments, cwd=ROOT):
    result = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def code_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


def numbers(output, label, after=""):
    """Return the numbers on the first line that starts with a label, below the text `after`."""
    line = re.search(rf"^{re.escape(label)} +(.*)", output[output.index(after) :], re.MULTILINE)
    return [float(number) for number in re.findall(r"-?\d+\.\d+", line[1])]


def first_number(output, label, after=""):
    return numbers(output, label, after)[0]
