"""Tasks of the kind that each prior of the gallery describes, simulated with NumPy alone."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

import mtl_ppl as mtl

Generator = np.random.Generator


class Truth(NamedTuple):
    deviations: np.ndarray  # tasks by terms, from the average coefficients
    covariates: pd.DataFrame | None = None


def lkj(rng: Generator, K: int, F: int) -> Truth:
    # The correlations of a Wishart matrix with F + 3 degrees of freedom have the law LKJ(2).
    root = rng.normal(size=(F, F + 3))
    root *= (rng.uniform(0.3, 0.8, F) / np.linalg.norm(root, axis=1))[:, None]
    return Truth(rng.normal(size=(K, F + 3)) @ root.T)


def multivariate_t(rng: Generator, K: int, F: int) -> Truth:
    return Truth(0.5 * lkj(rng, K, F).deviations / np.sqrt(rng.chisquare(3, (K, 1)) / 3))


def horseshoe(rng: Generator, K: int, F: int) -> Truth:
    return Truth(rng.normal(0, 0.05 * stats.halfcauchy.rvs(size=(K, F), random_state=rng)))


def spike_and_slab(rng: Generator, K: int, F: int) -> Truth:
    return Truth(rng.normal(0, np.where(rng.random((K, F)) < 0.2, 1.2, 0.01)))


def hierarchy(rng: Generator, K: int, F: int) -> Truth:
    group = np.arange(K) % 15
    deviations = rng.normal(0, 0.6, (15, F))[group] + rng.normal(0, 0.25, (K, F))
    return Truth(deviations, pd.DataFrame({"group": [f"g{index:02}" for index in group]}))


def regression(rng: Generator, K: int, F: int) -> Truth:
    covariates = pd.DataFrame(rng.normal(size=(K, 2)), columns=["age", "income"])
    return Truth(rng.normal(covariates.to_numpy() @ rng.normal(0, 0.4, (2, F)), 0.25), covariates)


def gated_experts(rng: Generator, K: int, F: int) -> Truth:
    covariates = pd.DataFrame(rng.normal(size=(K, 2)), columns=["age", "income"])
    expert = rng.binomial(1, special.expit(covariates.to_numpy() @ [2.5, -1.0]))
    return Truth(rng.normal(rng.normal(0, 0.8, (2, F))[expert], 0.25), covariates)


def spatial(rng: Generator, K: int, F: int) -> Truth:
    """The field is a Gaussian process, which the prior's bumps only approximate."""
    places = rng.uniform(0, 100, (K, 2))
    kernel = np.exp(-((places[:, None] - places) ** 2).sum(axis=2) / (2 * 25**2))
    field = np.linalg.cholesky(kernel + 1e-8 * np.eye(K)) @ rng.normal(0, 0.6, (K, F))
    return Truth(rng.normal(field, 0.2), pd.DataFrame(places, columns=["east", "north"]))


def sparse_clusters(rng: Generator, K: int, F: int) -> Truth:
    return Truth(rng.laplace(rng.normal(0, 0.8, (2, F))[rng.binomial(1, 0.4, K)], 0.2))


def neural_decoder(rng: Generator, K: int, F: int) -> Truth:
    """The tasks lie near an arc of a helix."""
    position = rng.normal(size=K)
    helix = np.c_[np.cos(1.2 * position), np.sin(1.2 * position), 0.3 * position]
    axes = np.linalg.qr(rng.normal(size=(max(F, 3), 3))).Q[:F]
    return Truth(rng.normal(1.5 * helix @ axes.T, 0.05))


class Simulated(NamedTuple):
    """Rows of an intercept and standard normal features, with noise of sd 1."""

    frame: pd.DataFrame
    formula: str
    coef: np.ndarray
    covariates: pd.DataFrame | None

    @classmethod
    def of(cls, name: str, K: int, rows: int, F: int, seed: int) -> "Simulated":
        rng = np.random.default_rng(seed)
        simulate: Callable[[Generator, int, int], Truth] = globals()[name]
        truth = simulate(rng, K, F)
        coef, task = truth.deviations + rng.normal(0, 0.5, F), np.repeat(np.arange(K), rows)
        x = pd.DataFrame(rng.normal(size=(len(task), F - 1))).add_prefix("x")
        y = rng.normal(coef[task, 0] + (coef[task, 1:] * x.to_numpy()).sum(axis=1))
        terms = " + ".join(x.columns)
        return cls(
            x.assign(y=y, task=task), f"y ~ {terms} + ({terms} | task)", coef, truth.covariates
        )

    def tasks(self, with_covariates: bool = True) -> mtl.Tasks:
        covariates = self.covariates if with_covariates else None
        return mtl.Tasks.from_formula(self.formula, self.frame, covariates=covariates)

    def error(self, fit: mtl.Fit) -> float:
        """Return the mean squared error of the tasks' coefficients."""
        return float(((fit.coef.to_numpy() - self.coef) ** 2).mean())
