"""Fit choices by mtl_ppl, bayesm and xlogit, and predict each person's held-out ones.

Every frame has the columns `person`, `choice`, `chosen` and the attributes x0, x1, ... People are
numbered from 0, and the rows of a choice are together. All sets have the same size.
"""

import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

BAYESM_STEPS, XLOGIT_DRAWS = 20_000, 1000
_TASTE_DRAWS = 1 << 14


class Fitted(NamedTuple):
    seconds: float
    predict: Callable[[pd.DataFrame], np.ndarray]  # each row's probability within its set


def simulate(
    seed: int, people: int = 1000, choices: int = 15, size: int = 4, terms: int = 6, sd: float = 1.0
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return choices, and each person's tastes, which have a random correlation matrix."""
    rng = np.random.default_rng(seed)
    factor = rng.normal(size=(terms, 2 * terms))
    factor *= sd / np.linalg.norm(factor, axis=1, keepdims=True)
    tastes = rng.normal(size=terms) + rng.normal(size=(people, 2 * terms)) @ factor.T
    x = rng.normal(size=(people, choices, size, terms))
    utility = np.einsum("pcjt,pt->pcj", x, tastes) + rng.gumbel(size=x.shape[:3])
    person, choice, _ = np.indices(utility.shape).reshape(3, -1)
    chosen = (utility == utility.max(axis=2, keepdims=True)).ravel().astype(int)
    frame = pd.DataFrame(x.reshape(-1, terms)).add_prefix("x")
    return frame.assign(person=person, choice=choice, chosen=chosen), tastes


def tasks_of(frame: pd.DataFrame):
    import mtl_ppl as mtl

    terms = " + ".join(frame.filter(regex="^x"))
    formula = f"chosen ~ {terms} + ({terms} | person)"
    return mtl.Tasks.from_formula(formula, frame, choice_set="choice")


def with_mtl_ppl(frame: pd.DataFrame, prior=None, engine=None) -> Fitted:
    import mtl_ppl as mtl

    start = time.perf_counter()
    model = mtl.Model(prior or mtl.Noisy(), mtl.DiscreteChoice())
    fit = model.fit(tasks_of(frame), engine or mtl.EM(), progress=False)
    return Fitted(time.perf_counter() - start, fit.predict)


def with_bayesm(frame: pd.DataFrame, seed: int = 0) -> Fitted:
    """Its time is that of the sampler's call alone."""
    x, person = _by_set(frame)
    with tempfile.TemporaryDirectory() as folder:
        rows, output = Path(folder, "rows.csv"), Path(folder, "draws")
        frame.to_csv(rows, index=False)
        script = Path(__file__).with_name("bayesm_choice.R")
        command = ["Rscript", script, rows, *map(str, [x.shape[1], BAYESM_STEPS, seed]), output]
        subprocess.run(command, check=True, capture_output=True)
        written = np.fromfile(output)
    draws = written[1:].reshape(-1, person.max() + 1, x.shape[2])

    def predict(new: pd.DataFrame) -> np.ndarray:
        x, person = _by_set(new)
        each = (special.softmax(np.einsum("njt,nt->nj", x, own[person]), axis=1) for own in draws)
        return (sum(each) / len(draws)).ravel()

    return Fitted(written[0], predict)


def with_xlogit(frame: pd.DataFrame) -> Fitted:
    """Its tastes are uncorrelated, and it has no posterior of a person's.

    So draws from its fitted distribution are weighted by each person's choices, which is not timed.
    """
    import xlogit

    (x, person), names = _by_set(frame), list(frame.filter(regex="^x"))
    num_sets, size, _ = x.shape
    start, model = time.perf_counter(), xlogit.MixedLogit()
    model.fit(
        frame[names],
        frame["chosen"],
        names,
        alts=np.tile(np.arange(size), num_sets),
        ids=np.arange(num_sets).repeat(size),
        panels=frame["person"],
        randvars=dict.fromkeys(names, "n"),
        n_draws=XLOGIT_DRAWS,
        batch_size=100,
        skip_std_errs=True,
        verbose=0,
    )
    seconds = time.perf_counter() - start
    mean, sd = np.split(model.coeff_, 2)
    tastes = mean + sd * stats.qmc.MultivariateNormalQMC(0 * mean, rng=0).random(_TASTE_DRAWS)
    chosen = frame["chosen"].to_numpy().reshape(num_sets, size) > 0

    def predict(new: pd.DataFrame) -> np.ndarray:
        new_x, new_person = _by_set(new)
        result = np.empty(new_x.shape[:2])
        for one in np.unique(new_person):
            own = special.log_softmax(x[person == one] @ tastes.T, axis=1)[chosen[person == one]]
            at_draws = special.softmax(new_x[new_person == one] @ tastes.T, axis=1)
            result[new_person == one] = at_draws @ special.softmax(own.sum(axis=0))
        return result.ravel()

    return Fitted(seconds, predict)


def scores(fitted: Fitted, held_out: pd.DataFrame) -> pd.DataFrame:
    """Return the `person` of each held-out choice, its log probability, and whether it is a hit."""
    x, person = _by_set(held_out)
    chances = fitted.predict(held_out).reshape(x.shape[:2])
    own = chances.ravel()[held_out["chosen"].to_numpy() > 0]
    return pd.DataFrame(
        {"person": person, "log score": np.log(own), "hit rate": own == chances.max(axis=1)}
    )


def _by_set(frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the attributes as sets by alternatives by terms, and each set's person."""
    x, num_sets = frame.filter(regex="^x").to_numpy(), int(frame["chosen"].sum())
    return x.reshape(num_sets, -1, x.shape[1]), frame["person"].to_numpy()[:: len(x) // num_sets]
