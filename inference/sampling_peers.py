"""Race NUTS against bayesm on a mixture, and against Bambi on crossed factors.

    python inference/sampling_peers.py [mixture] [crossed] [--seeds 3]

The score and the timing are those of sampling_speed.py. bayesm is Debian's r-cran-bayesm. It has a
noise level for each task, where the data and our model have one for all. Its steps are cheap, so
its chains take four times as many, and its components are matched across draws by their means.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sampling_speed import CHAINS, Sampler, measure, with_bambi, with_mtl_ppl
from scipy import optimize
from timing import in_fresh_process

sys.path.append(str(Path(__file__).parent.parent / "models"))
import scenarios

STEPS, FEATURES = 500, 5


class Mixture:
    """The scenario `clusters`: 400 tasks of 10 rows and 5 terms, in three groups."""

    logistic = False
    columns = " + ".join(f"x{index}" for index in range(FEATURES))
    formula = f"y ~ 0 + {columns} + (0 + {columns} | task)"

    def simulate(self, seed: int) -> pd.DataFrame:
        data = scenarios.clusters(np.random.default_rng(seed), FEATURES)
        frame = pd.DataFrame(np.concatenate(data.x)).add_prefix("x")
        return frame.assign(y=data.y.ravel(), task=np.repeat(data.labels, data.y.shape[1]))


class Crossed:
    """4,000 rows of 200 users and 50 items, which each have an intercept."""

    logistic = False
    formula = "y ~ x + (1 | user) + (1 | item)"

    def simulate(self, seed: int) -> pd.DataFrame:
        rng = np.random.default_rng(seed)
        user, item, x = (
            np.repeat(range(200), 20),
            rng.integers(50, size=4000),
            rng.normal(size=4000),
        )
        y = rng.normal(x / 2 + rng.normal(0, 0.7, 200)[user] + rng.normal(0, 0.5, 50)[item])
        return pd.DataFrame({"y": y, "x": x, "user": user.astype(str), "item": item.astype(str)})


def with_clusters(workload: Mixture, steps: int) -> Sampler:
    import mtl_ppl as mtl

    return with_mtl_ppl(workload, steps, mtl.Clusters(scenarios.CLUSTERS))


def with_bayesm(workload: Mixture, steps: int) -> Sampler:
    count = scenarios.CLUSTERS

    def sample(frame: pd.DataFrame, seed: int) -> Callable[[], list[Any]]:
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
            frame.to_csv(rows := Path(folder, "rows.csv"), index=False)

            def chain(number: int) -> np.ndarray:
                script, output = Path(__file__).with_name("bayesm.R"), Path(folder, str(number))
                settings = [count, STEPS, steps, CHAINS * seed + number]
                command = ["Rscript", script, rows, *map(str, settings), output]
                one_thread = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
                subprocess.run(command, check=True, capture_output=True, env=one_thread)
                return np.fromfile(output).reshape(steps, -1)

            draws = np.concatenate(list(pool.map(chain, range(CHAINS))))
        by_component = np.dstack(
            [draws[:, :count], draws[:, count:].reshape(len(draws), count, -1)]
        )
        return lambda: [matched(by_component)]

    return sample


def matched(draws: np.ndarray) -> np.ndarray:
    """Put each draw's components in the order of the last draw's, by their means."""
    means = draws[:, :, 1 : 1 + FEATURES]
    distances = ((means[:, None] - means[-1, :, None]) ** 2).sum(axis=3)
    orders = [optimize.linear_sum_assignment(own)[1] for own in distances]
    return np.stack([draw[order] for draw, order in zip(draws, orders, strict=True)])


RACES = {
    "mixture": (Mixture(), {"mtl_ppl": (with_clusters, STEPS), "bayesm": (with_bayesm, 4 * STEPS)}),
    "crossed": (Crossed(), {"mtl_ppl": (with_mtl_ppl, STEPS), "Bambi": (with_bambi, STEPS)}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="*", default=list(RACES))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    for race in arguments.races:
        (workload, libraries), rates = RACES[race], []
        for name, (library, steps) in libraries.items():
            seeds = range(arguments.seeds)
            runs = [in_fresh_process(measure, library, workload, steps, seed) for seed in seeds]
            print(
                race, name, "[ESS, seconds] of each call:", np.round(runs, 1).tolist(), flush=True
            )
            rates.append(np.array(runs)[:, :, 0] / np.array(runs)[:, :, 1])
        for call, leads in zip(("first", "repeat"), (rates[0] / rates[1]).T, strict=True):
            print(f"{race}, {call} call: our lead on each data set is {np.round(leads, 3)}")


if __name__ == "__main__":
    main()
