"""Choices and classes for the tests, in one shape each."""

import numpy as np
import pandas as pd
from scipy import special

import mtl_ppl as mtl

CHOICE = "y ~ x1 + x2 + z + (x1 + x2 | g)"
CLASS = "y ~ x + z + (x | g)"


def simulate_choices(size=4, people=20, sets=8, ragged=True):
    """Return shuffled rows, in sets of up to `size`."""
    rng = np.random.default_rng(0)
    g, trip, _ = np.indices((people, sets, size)).reshape(3, -1)
    x1, x2, z = rng.normal([5, -2, 0], [1, 2, 1], (len(g), 3)).T
    tastes = rng.normal([-1, 0.4], [0.8, 0.3], (people, 2))[g]
    utility = tastes[:, 0] * x1 + tastes[:, 1] * x2 + 0.7 * z + rng.gumbel(size=len(g))
    frame = pd.DataFrame({"g": g, "trip": trip, "x1": x1, "x2": x2, "z": z, "utility": utility})
    frame = frame[rng.random(len(g)) > 0.2 * ragged].sample(frac=1, random_state=0)
    best = frame.groupby(["g", "trip"])["utility"].transform("max")
    return frame.assign(y=frame.pop("utility") == best).reset_index(drop=True)


def simulate_classes(names=("bus", "car", "train"), people=20, rows=12):
    rng = np.random.default_rng(0)
    g = np.arange(people).repeat(rows)
    x, z = rng.normal([5, 3], [2, 1], (len(g), 2)).T
    coef = rng.normal(size=(3, len(names))) + rng.normal(0, 0.7, (people, 1, len(names)))
    utility = coef[g, 0] + coef[g, 1] * (x[:, None] - 5) / 2 + coef[0, 2] * (z[:, None] - 3)
    y = np.array(names)[(utility + rng.gumbel(size=utility.shape)).argmax(axis=1)]
    return pd.DataFrame({"g": g, "x": x, "z": z, "y": y})


def choice_tasks(frame, formula=CHOICE, **columns):
    return mtl.Tasks.from_formula(formula, frame, choice_set="trip", **columns)


def fit_choices(frame, prior=None, engine=None, formula=CHOICE, **columns):
    model = mtl.Model(prior or mtl.Noisy(), mtl.DiscreteChoice())
    return model.fit(choice_tasks(frame, formula, **columns), engine or mtl.EM(), progress=False)


def fit_classes(frame, prior=None, engine=None, formula=CLASS):
    model = mtl.Model(prior or mtl.Noisy(), mtl.Categorical())
    return model.fit(mtl.Tasks.from_formula(formula, frame), engine or mtl.EM(), progress=False)


def softmax_by_set(frame, utility):
    return (
        pd.Series(utility)
        .groupby([frame["g"].values, frame["trip"].values])
        .transform(special.softmax)
        .to_numpy()
    )
