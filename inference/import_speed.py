"""Time importing mtl_ppl, in fresh processes that have imported NumPyro and pandas already.

The bytecode is cached in a temporary folder, as an install would have it.
"""

import argparse
import os
import subprocess
import sys
import tempfile

import numpy as np

SCRIPT = """
from time import perf_counter as now
times = [now()]
import numpyro, pandas
times.append(now())
import mtl_ppl
times.append(now())
from mtl_ppl import *
print(*times, now())
"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        _, *lines = (
            subprocess.check_output([sys.executable, "-c", SCRIPT], env=env, text=True)
            for _ in range(parser.parse_args().repeats + 1)
        )
    theirs, bare, names = np.median(np.diff(np.loadtxt(lines, ndmin=2)), axis=0)
    print(f"NumPyro and pandas  {theirs:.3f} s")
    for label, ours in (("import mtl_ppl", bare), ("with every name", bare + names)):
        print(f"{label:19} {ours:.3f} s more, or {ours / theirs:.2f} of their time")
