"""The fits whose files in tests/files must open in every later release.

Running this script writes the folder of the current format version. That folder may be written
again until a release has that version, and never afterwards. `version-1-more` holds further files
that release 0.1.0 wrote, for the cases that `version-1` lacks.
"""

import json
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import saved
from scipy import sparse

import mtl_ppl as mtl
from mtl_ppl.storage.netcdf import VERSION
from mtl_ppl.unsupervised import LDA, CorrelatedTopics, NoveltyDetector

FOLDER = Path(__file__).with_name("files")


def noise(*shape, key):
    """Return numbers from -1 to 1 that no change to a random generator can move."""
    return np.sin((key + np.arange(np.prod(shape))) ** 2 * 0.7).reshape(shape)


def table(key, task):
    x, z, e = noise(3, len(task), key=key)
    y = np.cos(task) + (1 + task % 2) * x - z + e / 2
    kind = np.array(["a", "b", "c"])[np.arange(len(task)) % 3]
    day = pd.Timestamp("2024-01-01", tz="Europe/Paris") + pd.to_timedelta(task, unit="D")
    frame = pd.DataFrame({"y": y, "x": x, "z": z, "kind": kind, "g": task, "day": day, "up": y > 0})
    frame["w"] = 1.5 + np.cos(np.arange(len(task)))
    frame["trip"] = np.arange(len(task)) // 3
    frame["picked"] = y + 2 * e == (frame["y"] + 2 * e).groupby([task, frame["trip"]]).transform(
        "max"
    )
    return frame.assign(grade=np.digitize(y + e, [-1, 1]), count=np.round(np.exp(y / 2 + 2 * e)))


OLD, NEW = table(0, np.arange(72) // 12), table(500, np.array([1, 1, 9, 9, 9, 9]))
NEW[["x", "z"]] *= 0.9
SIZES = pd.DataFrame({"size": noise(10, key=3)})
WIDE = sparse.csr_array(noise(18, 101, key=1) * (noise(18, 101, key=9) > 0.95))
WIDE_Y, WIDE_TASK = WIDE @ noise(101, key=5) + noise(18, key=7) / 3, np.arange(18) // 5
COUNTS = np.round(4 * (noise(8, 6, key=2) + 1) * (np.add.outer(range(8), range(6)) % 2 + 0.2))


def own_prior(space):
    pull = numpyro.sample("pull", dist.Normal().expand([space.num_features]).to_event(1))
    with space.plate:
        trait = numpyro.sample("trait", dist.Exponential())
    return space.from_standard(dist.Normal(trait[:, None] + space.covariates * pull).to_event(1))


def own_likelihood(eta):
    return dist.StudentT(4, eta, numpyro.sample("noise", dist.HalfNormal(1)))


def prior_that_calls_the_zoo(space):
    share = numpyro.sample("share", dist.Beta(2.0, 2.0))
    with numpyro.handlers.scope(prefix="a"):
        noisy = mtl.Noisy()(space)
    with numpyro.handlers.scope(prefix="b"):
        relevant = mtl.RelevantDimensions()(space)
    return dist.MixtureGeneral(dist.Categorical(jnp.array([share, 1 - share])), [noisy, relevant])


def scaled_by_task(space):
    return space.from_standard(dist.MultivariateStudentT(4, mtl.parts.mean(space), np.eye(2)))


def scaled_by_term(space):
    mean = mtl.parts.mean(space)
    with space.plate:
        own = numpyro.sample("own", dist.HalfCauchy().expand([2]).to_event(1))
    return space.from_standard(dist.Normal(mean, own).to_event(1))


class Case(NamedTuple):
    make: Callable[[], Any]
    data: tuple[Any, ...] = (NEW,)
    task: Any = None
    passed: dict[str, Any] | None = None
    rows: bool = False
    is_rough: bool = False  # whether the file's posterior is approximate

    def results(self, fit, adapt):
        if isinstance(fit, mtl.Fit):
            fit = fit.adapt(*self.data, task=self.task) if adapt else fit
            known = (self.data[0][:2],) if self.data[0] is NEW and not adapt else self.data
            return saved.results(fit, *known, task=self.task)
        method = getattr(fit, "transform", None) or fit.stream
        return {"documents": np.ravel(method(COUNTS[::-1]))}


def fit(formula, prior, likelihood, engine=mtl.EM(), priors=None, **columns):  # noqa: B008
    tasks = mtl.Tasks.from_formula(formula, OLD, **columns)
    return mtl.Model(prior, likelihood, priors).fit(tasks, engine, progress=False)


def wide(prior, engine):
    tasks = mtl.Tasks(WIDE[:15], WIDE_Y[:15] > 0, WIDE_TASK[:15])
    return mtl.Model(prior, mtl.Bernoulli()).fit(tasks, engine)


def diagonal():
    with mock.patch("mtl_ppl.solvers.wide.route._MOST_WORK", 0):
        return wide(mtl.SharedComponent("laplace", "laplace"), mtl.MAP())


def by_terms():
    tasks = mtl.Tasks.from_formula(PLAIN, OLD)
    with mock.patch("mtl_ppl.solvers.wide.route._work_by_rows", return_value=np.inf):
        return mtl.Model(mtl.Noisy("isotropic"), mtl.Gaussian()).fit(tasks, mtl.EM(solver="wide"))


def curves():
    tasks = mtl.Tasks.from_multioutput(OLD[["x"]][:12], OLD["y"].to_numpy().reshape(6, 12).T)
    return mtl.Model(mtl.ProcessClusters(2, ["rbf", "linear"], rank=2), mtl.Gaussian()).fit(tasks)


def selection():
    tasks = mtl.Tasks(OLD[["x", "z"]], OLD["y"], OLD["g"])
    return mtl.Model(mtl.JointSparse(2, 1.0), mtl.Gaussian()).fit(tasks, mtl.MAP())


def in_time():
    tasks = mtl.Tasks.from_formula("y ~ x + (1 | kind) + (1 | day)", OLD)
    model = mtl.Model(mtl.Noisy(), mtl.Gaussian(), groups={"day": mtl.Evolving()})
    return model.fit(tasks, mtl.MAP(), progress=False)


def detector():
    found = NoveltyDetector("soft").fit(COUNTS, np.arange(8) % 4)
    found.stream(COUNTS)
    return found


PLAIN, SHORT = "y ~ x + z + (x | g)", mtl.NUTS(1, 50, 10)
CROSSED = PLAIN + " + (1 | kind)"
WIDE_NEW = {"data": (WIDE[15:], WIDE_Y[15:] > 0), "task": WIDE_TASK[15:]}
CASES = {
    "transforms": Case(
        lambda: fit(
            "up ~ scale(x) + poly(z, 2) + C(kind, contr.sum) + offset(z / 9) + (1 | day)",
            mtl.Clusters(2),
            mtl.Bernoulli(),
            priors={"common": dist.StudentT(3, 0, 2)},
        ),
        rows=True,
    ),
    "evolving": Case(
        lambda: fit("y ~ bs(x, df=3) + (1 | day)", mtl.Evolving(), mtl.Gaussian(True), SHORT)
    ),
    "sources": Case(lambda: fit(PLAIN, mtl.SparseSources(1), mtl.Gaussian())),
    "atoms": Case(lambda: fit(PLAIN, mtl.Duplicated(truncation=4), mtl.Gaussian())),
    "point": Case(lambda: fit(PLAIN, mtl.Noisy(), mtl.Gaussian(), mtl.MAP())),
    "variational": Case(
        lambda: fit("y ~ (1 | up)", mtl.Pooled(), mtl.Gaussian(), mtl.SVI(), {"noise_sd": 1.0})
    ),
    "custom": Case(
        lambda: fit(PLAIN, own_prior, mtl.Likelihood(own_likelihood), covariates=SIZES),
        passed={"prior": own_prior, "likelihood": own_likelihood},
    ),
    "curves": Case(curves, (NEW[["x"]], noise(6, 6, key=4))),
    "wide": Case(lambda: wide(mtl.Subspace(1), mtl.EM()), **WIDE_NEW, is_rough=True),
    "diagonal": Case(diagonal, **WIDE_NEW),
    "selection": Case(selection, (NEW[["x", "z"]], NEW["y"]), NEW["g"] % 6),
    "lda": Case(lambda: LDA(2).fit(COUNTS), rows=True),
    "correlated": Case(lambda: CorrelatedTopics(2).fit(COUNTS, engine=SHORT, progress=False)),
    "detector": Case(detector, rows=True),
    "mixture": Case(
        lambda: fit(
            "grade ~ x + z + (x | g)",
            mtl.Mixture([mtl.Independent(), mtl.Noisy()]),
            mtl.Ordinal(),
            priors={"1.slope_scale": 0.5},
        ).adapt(table(300, np.array([0, 0, 7, 7, 7]))),
    ),
    "replaced": Case(
        lambda: fit(
            "y ~ x + z + (x + z | g)",
            mtl.Noisy("diagonal"),
            mtl.Gaussian(),
            priors={"slope_scale": dist.Exponential(2.0)},
        )
    ),
    "cell_means": Case(lambda: fit("y ~ 0 + kind + x + (x | g)", mtl.Noisy(), mtl.Gaussian())),
    "undetermined": Case(
        lambda: fit(
            "I(count * (kind != 'b')) ~ kind + z + I(2 * z) + (1 | g)", mtl.Noisy(), mtl.Poisson()
        )
    ),
    "weighted": Case(
        lambda: fit(PLAIN, mtl.Noisy(), mtl.Gaussian(), weights="w", weight_type="precision"),
        rows=True,
    ),
    "by_terms": Case(by_terms, rows=True),
    "one_scale": Case(
        lambda: fit(PLAIN, scaled_by_task, mtl.Gaussian()), passed={"prior": scaled_by_task}
    ),
    "termwise": Case(
        lambda: fit(PLAIN, scaled_by_term, mtl.Gaussian()), passed={"prior": scaled_by_term}
    ),
    "calls_zoo": Case(
        lambda: fit(PLAIN, prior_that_calls_the_zoo, mtl.Gaussian()),
        passed={"prior": prior_that_calls_the_zoo},
    ),
    "choices": Case(
        lambda: fit(
            "picked ~ x + z + (x | g)", mtl.Noisy(), mtl.DiscreteChoice(), choice_set="trip"
        ),
        rows=True,
    ),
    "classes": Case(lambda: fit("grade ~ x + (1 | g)", mtl.Noisy("isotropic"), mtl.Categorical())),
    "crossed": Case(lambda: fit(CROSSED, mtl.Noisy(), mtl.Gaussian(), mtl.EM(False)), rows=True),
    "crossed_summary": Case(lambda: fit(CROSSED, mtl.Noisy(), mtl.Gaussian()), is_rough=True),
    "crossed_mode": Case(in_time, is_rough=True),
    "crossed_draws": Case(lambda: fit(CROSSED, mtl.Noisy(), mtl.Gaussian(), SHORT), is_rough=True),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")  # so few draws and tasks are not to be trusted
    folder = FOLDER / f"version-{VERSION}"
    folder.mkdir(exist_ok=True)
    for name in sys.argv[1:] or CASES:
        case = CASES[name]
        made = case.make()
        made.save(folder / f"{name}.nc", rows=case.rows)
        # Adapting is taken from the file, since a fit with no rows may have to approximate.
        loaded = mtl.load(folder / f"{name}.nc", **case.passed or {})
        source = loaded if case.is_rough else made
        expected = {"loaded": case.results(source, False), "adapted": case.results(loaded, True)}
        text = json.dumps(expected, default=lambda x: [float(f"{v:.11g}") for v in x])
        (folder / f"{name}.json").write_text(text + "\n")
