"""One process of a fit that is spread over several. Start it once for each rank.

Each process reads its own file, whose tasks are in no other. The fit is saved every so many steps,
and a process that finds its saved fit goes on from there.
"""

import argparse
from pathlib import Path

import jax
import pandas as pd

import mtl_ppl as mtl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("address", help="host:port of the process with rank 0")
parser.add_argument("count", type=int, help="the number of processes")
parser.add_argument("rank", type=int)
parser.add_argument("formula")
parser.add_argument("data", type=Path, help="this process's rows, as CSV")
parser.add_argument("--steps", type=int, default=50, help="between saves")
given = parser.parse_args()

jax.distributed.initialize(
    given.address,
    given.count,
    given.rank,
    cluster_detection_method="deactivate",
    coordinator_bind_address=given.address,
    heartbeat_timeout_seconds=20,  # how long JAX waits before it gives a silent process up
)
tasks = mtl.Tasks.from_formula(given.formula, pd.read_csv(given.data))
model, path = mtl.Model(mtl.Noisy(), mtl.Gaussian()), given.data.with_suffix(".nc")
fit = mtl.load(path) if path.exists() else None
while True:
    fit = model.fit(tasks, mtl.EM(max_steps=given.steps), init=fit, distributed=True)
    fit.save(path, rows=True)  # or False, which leaves out any task of one or two rows
    if fit.stop_reason != "step limit reached":
        break
print(fit)
