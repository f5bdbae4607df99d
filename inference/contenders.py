"""Each library's way from a workload's data to a fit, at its default tolerance."""

import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from timing import Fitted, Library
from workloads import Clustered, Crossed, Drifting, Estimate, Selection, Workload

Fit = Callable[[Any], Fitted]


def mtl_ppl(workload: Workload, dtype: str = "float64") -> Fit:
    from mtl_ppl import EM, Bernoulli, Clusters, Evolving, Gaussian, Model, Noisy, Tasks

    prior = {Clustered: Clusters(Clustered.clusters), Drifting: Evolving()}.get(type(workload))

    def fit(frame: pd.DataFrame) -> Fitted:
        model = Model(prior or Noisy(), Bernoulli() if workload.logistic else Gaussian())
        tasks = Tasks.from_formula(workload.formula, frame)
        found = model.fit(tasks, EM(hyperprior=False, dtype=dtype), progress=False)
        if not found.converged:
            raise RuntimeError(found.stop_reason)
        if prior or isinstance(workload, Crossed):
            return Fitted(lambda: found.log_evidence)
        return Fitted(lambda: Estimate(*(np.array(found.shared.get(n)) for n in Estimate._fields)))

    return fit


class Glmm:
    """It needs the labels as text, and converting them is not timed."""

    def __init__(self, workload: Workload) -> None:
        self.workload, self.fit = workload, import_module("glmm").fit

    def prepare(self, frame: pd.DataFrame) -> pd.DataFrame:
        return frame.astype({"task": str}) if "task" in frame else frame

    def __call__(self, frame: pd.DataFrame) -> Fitted:
        workload = self.workload
        if workload.logistic:
            found = self.fit(frame, workload.formula, "binomial")
        else:
            found = self.fit(frame, workload.formula, reml=False)
        if isinstance(workload, Crossed):
            return Fitted(lambda: found.loglik)

        def estimate() -> Estimate:
            sd, correlation = found.stddev_corr(0)
            return Estimate(found.beta, np.outer(sd, sd) * correlation, found.dispersion**0.5)

        return Fitted(estimate)


def mixedlm(workload: Workload) -> Fit:
    from mixedlm import families, glmer, lmer

    def fit(frame: pd.DataFrame) -> Fitted:
        if workload.logistic:
            found = glmer(workload.formula, frame, family=families.Binomial())
        else:
            found = lmer(workload.formula, frame, REML=False)
        if isinstance(workload, Crossed):
            return Fitted(lambda: -found.deviance / 2)
        noise_sd = None if workload.logistic else found.sigma
        return Fitted(lambda: Estimate(found.beta, found.VarCorr().groups["task"].cov, noise_sd))

    return fit


def statsmodels(workload: Workload) -> Fit:
    from statsmodels.api import MixedLM

    warnings.simplefilter("ignore")
    terms = " + ".join(workload.columns)

    def fit(frame: pd.DataFrame) -> Fitted:
        model = MixedLM.from_formula(f"y ~ {terms}", frame, f"~ {terms}", groups="task")
        found = model.fit(reml=False)
        return Fitted(
            lambda: Estimate(found.fe_params.values, found.cov_re.values, found.scale**0.5)
        )

    return fit


def gpboost(workload: Workload) -> Fit:
    """Its covariance is diagonal."""
    from gpboost import GPModel

    def fit(frame: pd.DataFrame) -> Fitted:
        x = frame[workload.columns].to_numpy()
        model = GPModel(
            likelihood="bernoulli_logit",
            group_data=frame["task"].to_numpy(),
            group_rand_coef_data=x,
            ind_effect_group_rand_coef=[1] * x.shape[1],
        )
        model.fit(frame["y"].to_numpy(), np.c_[np.ones(len(x)), x])
        return Fitted(
            lambda: Estimate(
                np.ravel(model.get_coef()), np.diag(np.ravel(model.get_cov_pars())), None
            )
        )

    return fit


class RProcess:
    """One R process serves all the calls, and times them itself, with the rows already read."""

    def __init__(self, package: str, setting: str) -> None:
        command = ["Rscript", Path(__file__).with_name("peers.R"), package, setting]
        self.r = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def _ask(self, line: str) -> str:
        print(line, file=self.r.stdin, flush=True)
        return self.r.stdout.readline()

    def read(self, frame: pd.DataFrame) -> None:
        with tempfile.NamedTemporaryFile(suffix=".csv") as file:
            frame.to_csv(file.name, index=False)
            self._ask(file.name)

    def fit(self, formula: str) -> list[float]:
        return list(map(float, self._ask(formula).split()))


class InR:
    def __init__(self, package: str, workload: Workload) -> None:
        self.workload, self.formula = workload, workload.formula
        setting = "binomial" if workload.logistic else "gaussian"
        if package == "flexmix":
            self.formula = f"y ~ {' + '.join(workload.columns)} | task"
            setting = str(Clustered.clusters)
        self.r = RProcess(package, setting)

    def prepare(self, frame: pd.DataFrame) -> None:
        self.r.read(frame)

    def __call__(self, _: None) -> Fitted:
        seconds, log_likelihood, *values = self.r.fit(self.formula)
        if isinstance(self.workload, Clustered | Crossed):
            return Fitted(lambda: log_likelihood, seconds)
        size = self.workload.features
        mean, covariance, (noise_sd,) = np.split(values, [size, -1])
        return Fitted(lambda: Estimate(mean, covariance.reshape(size, -1), noise_sd), seconds)


def joint_sparse(workload: Selection) -> Fit:
    from mtl_ppl import MAP, Gaussian, JointSparse, Model, Tasks

    def fit(data: tuple[np.ndarray, np.ndarray, float]) -> Fitted:
        X, Y, strength = data
        model = Model(JointSparse(2, strength), Gaussian(), standardize=False)
        coef = model.fit(Tasks.from_multioutput(X, Y), MAP(), progress=False).coef
        return Fitted(coef.to_numpy)

    return fit


def multi_task_lasso(module: str, workload: Selection, **settings: float) -> Fit:
    estimator = import_module(module).MultiTaskLasso

    def fit(data: tuple[np.ndarray, np.ndarray, float]) -> Fitted:
        X, Y, strength = data
        lasso = estimator(strength / len(X), **settings).fit(X, Y)
        return Fitted(lambda: np.c_[lasso.intercept_, lasso.coef_])

    return fit


IN_R = ("lme4", "glmmTMB", "flexmix")
PEERS: dict[str, Library] = {
    "glmm": Glmm,
    "mixedlm": mixedlm,
    "statsmodels": statsmodels,
    "gpboost": gpboost,
    "scikit-learn": partial(multi_task_lasso, "sklearn.linear_model"),
    # Its default stops short of our objective.
    "scikit-learn, tol=1e-6": partial(multi_task_lasso, "sklearn.linear_model", tol=1e-6),
    "skglm": partial(multi_task_lasso, "skglm"),
    **{package: partial(InR, package) for package in IN_R},
}


@cache
def version_of(peer: str) -> str | None:
    """Return None if the peer is not installed."""
    if (peer := peer.partition(",")[0]) not in (*IN_R, "bayesm"):
        return version(peer) if find_spec(peer.replace("scikit-", "sk").lower()) else None
    if not shutil.which("Rscript"):
        return None
    command = ["Rscript", "-e", f"cat(format(packageVersion('{peer}')))"]
    return subprocess.run(command, capture_output=True, text=True).stdout or None
