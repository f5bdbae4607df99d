"""How often the 90% intervals of `contrast` and `summary` hold a truth that is fixed.

The data sets are those of fixed_truths.py. A contrast is the average change in the expected
response when x goes from 0 to 1: in the fitted tasks, in each of them, in the typical task and in a
new one.
"""

import numpy as np
import pandas as pd
from fixed_truths import (
    COMMON,
    CORRELATION,
    ENGINES,
    MEAN,
    RESPONSES,
    SD,
    run_study,
    simulated_frame,
)
from replicates import quiet_fit
from scipy import special

import mtl_ppl as mtl

TRUTHS = {
    "sd(Intercept | task)": SD[0],
    "sd(x | task)": SD[1],
    "cor(Intercept, x | task)": CORRELATION,
}


def held(table: pd.DataFrame, truth: np.ndarray | float) -> float:
    return float(np.mean((table["lower"] <= truth) & (truth <= table["upper"])))


def score(setting: tuple[str, int, str], seed: int) -> dict[str, float]:
    response, num_tasks, engine = setting
    frame, coef = simulated_frame(response, num_tasks, seed)
    tasks = mtl.Tasks.from_formula("y ~ x + z + (x | task)", frame)
    fit = quiet_fit(mtl.Model(mtl.Noisy(), RESPONSES[response][0]), tasks, ENGINES[engine], seed)
    a, b = frame.assign(x=1.0), frame.assign(x=0.0)

    def change(intercept: np.ndarray, slope: np.ndarray) -> pd.Series:
        mean = special.expit if response == "binary" else np.positive
        return mean(intercept + slope + COMMON * frame["z"]) - mean(intercept + COMMON * frame["z"])

    own = change(*coef[frame["task"]].T)
    _, (newcomer,) = simulated_frame(response, 1, seed + 10**6)
    return {
        "fitted tasks": held(fit.contrast(a, b), own.mean()),
        "each task": held(fit.contrast(a, b, by="task"), own.groupby(frame["task"]).mean()),
        "typical": held(fit.contrast(a, b, at="typical"), change(*MEAN).mean()),
        "new": held(fit.contrast(a, b, at="new"), change(*newcomer).mean()),
        "sds and correlation": held(fit.summary().loc[list(TRUTHS)], list(TRUTHS.values())),
    }


if __name__ == "__main__":
    run_study(score, __doc__, 400, [15], ["Gaussian", "binary"], ["EM"])
