"""Wide data for the tests, and the slow and obvious posterior of all the coefficients at once."""

from typing import NamedTuple

import numpy as np
from scipy import sparse, special, stats

import mtl_ppl as mtl

PRIORS = [
    mtl.Independent(),
    mtl.Pooled(),
    mtl.Noisy("isotropic"),
    mtl.Noisy("diagonal"),
    mtl.Subspace(2),
    mtl.SparseSources(2),
    mtl.SparseBasis(2),
    mtl.SharedComponent(),
    mtl.SharedComponent("laplace", "laplace"),
    mtl.RelevantDimensions(),
]


class Rows(NamedTuple):
    X: sparse.csr_array
    y: np.ndarray
    task: np.ndarray

    def take(self, rows):
        return Rows(*(part[rows] for part in self))

    def tasks(self, **more):
        return mtl.Tasks(*self, **more)


def coefficients(rng, tasks=4, features=120):
    return 0.25 * (rng.normal(size=features) + 0.7 * rng.normal(size=(tasks, features)))


def simulate(likelihood=None, seed=0, rows=15, coef=None, density=0.15):
    """Return rows whose tasks are interleaved, and whose last feature is never used."""
    rng = np.random.default_rng(seed)
    coef = coefficients(np.random.default_rng(0)) if coef is None else coef
    task = rng.permutation(np.arange(rows * len(coef)) % len(coef))
    shape = len(task), coef.shape[1]
    X = rng.normal(size=shape) * (rng.random(shape) < density)
    X[:, -1] = 0
    eta = (X * coef[task]).sum(axis=1)
    if isinstance(likelihood, mtl.Bernoulli):
        y = rng.binomial(1, special.expit(2 * eta))
    else:
        y = rng.normal(eta + 1, 0.5)
    return Rows(sparse.csr_array(X), y, task)


def expanded(rows, num_tasks):
    """Return the design over all the tasks' coefficients, each task's intercept first."""
    X = np.c_[np.ones(len(rows.task)), rows.X.toarray()]
    return (np.eye(num_tasks)[rows.task][:, :, None] * X[:, None]).reshape(
        len(X), num_tasks * X.shape[1]
    )


def prior_covariance(shared, num_tasks, size):
    """Return that of all the coefficients under `standardize=False`, from a fit's `shared`."""
    square = {name: x.values**2 for name, x in shared.items()}
    is_slope = np.arange(size) > 0
    unrelated = "mean" not in shared and "relevance" not in shared
    slopes = square.get("mean_scale", 25.0 if "mean" in shared else 0.0)
    mean = np.where(is_slope, slopes, 0.0 if unrelated else 25.0)
    if "relevance" in shared or "variance" in shared:
        own = shared.get("relevance", shared.get("variance")).values
    elif "slope_scale" in shared:
        own = np.where(is_slope, square["slope_scale"], square.get("intercept_scale", 2.5**2))
    else:
        own = np.diagonal(shared["covariance"]) if "covariance" in shared else np.zeros(size)
    return np.kron(np.ones((num_tasks,) * 2), np.diag(mean)) + np.kron(
        np.eye(num_tasks), np.diag(own)
    )


def posterior(design, y, prior, noise_sd):
    """Return the coefficients' mean and covariance, and the log evidence."""
    marginal = design @ prior @ design.T + noise_sd**2 * np.eye(len(y))
    gain = np.linalg.solve(marginal, design @ prior).T
    evidence = stats.multivariate_normal(cov=marginal).logpdf(y)
    return gain @ y, prior - gain @ design @ prior, evidence
