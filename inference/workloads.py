"""Simulated workloads, and a scorer for any library's estimates that uses none of them."""

from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special


class Estimate(NamedTuple):
    mean: np.ndarray
    covariance: np.ndarray
    noise_sd: float | None


class Workload(NamedTuple):
    """An intercept and standard normal features, all varying by task, with equal-sized tasks."""

    tasks: int
    rows: int
    features: int
    logistic: bool = False

    @property
    def columns(self) -> list[str]:
        return [f"x{index}" for index in range(1, self.features)]

    @property
    def formula(self) -> str:
        terms = " + ".join(self.columns)
        return f"y ~ {terms} + ({terms} | task)"

    def coefficients(self, rng: np.random.Generator) -> np.ndarray:
        mean, sd = rng.normal(0, 0.5, self.features), rng.uniform(0.4, 0.6, self.features)
        directions = rng.normal(size=(self.features, 2 * self.features))
        directions *= (sd / np.linalg.norm(directions, axis=1))[:, None]
        return rng.multivariate_normal(mean, directions @ directions.T, self.tasks)

    def simulate(self, seed: int) -> pd.DataFrame:
        rng = np.random.default_rng(seed)
        coef = self.coefficients(rng)
        task = np.repeat(np.arange(self.tasks), self.rows)
        x = rng.normal(size=(len(task), self.features - 1))
        eta = coef[task, 0] + (x * coef[task, 1:]).sum(axis=1)
        y = rng.binomial(1, special.expit(eta)) if self.logistic else rng.normal(eta)
        return pd.DataFrame(x, columns=self.columns).assign(y=y, task=task)

    def log_likelihood(self, frame: pd.DataFrame, estimate: Estimate) -> float:
        """Return the log-likelihood of an estimate, with the coefficients integrated out."""
        x = np.c_[np.ones(len(frame)), frame[self.columns]].reshape(self.tasks, self.rows, -1)
        y = frame["y"].to_numpy(dtype=float).reshape(self.tasks, self.rows)
        variances, axes = np.linalg.eigh(estimate.covariance)
        centre, loading = x @ estimate.mean, x @ (axes * np.sqrt(variances.clip(0)))
        if self.logistic:
            return sum(map(_logistic_evidence, y, centre, loading))
        covariance = loading @ loading.mT + estimate.noise_sd**2 * np.eye(self.rows)
        residual = (y - centre)[..., None]
        distance = (residual * np.linalg.solve(covariance, residual)).sum()
        return -(distance + np.linalg.slogdet(2 * np.pi * covariance)[1].sum()) / 2


class Clustered(Workload):
    """Tasks within 0.3 of one of four standard normal means."""

    clusters = 4

    def labels(self, rng: np.random.Generator) -> np.ndarray:
        return rng.integers(self.clusters, size=self.tasks)

    def coefficients(self, rng: np.random.Generator) -> np.ndarray:
        labels = self.labels(rng)
        return rng.normal(rng.normal(size=(self.clusters, self.features))[labels], 0.3)


class Drifting(Workload):
    """Tasks on a random walk, with steps of standard deviation 0.1."""

    def coefficients(self, rng: np.random.Generator) -> np.ndarray:
        return rng.normal(0, 0.1, (self.tasks, self.features)).cumsum(axis=0)


def _logistic_evidence(y: np.ndarray, centre: np.ndarray, loading: np.ndarray) -> float:
    """Integrate one task's standard normal sources out, by 5-point adaptive quadrature."""
    size = loading.shape[1]
    mode = np.zeros(size)
    for _ in range(20):
        p = special.expit(centre + loading @ mode)
        curvature = np.eye(size) + loading.T * (p * (1 - p)) @ loading
        mode += np.linalg.solve(curvature, loading.T @ (y - p) - mode)
    nodes, weights = np.polynomial.hermite_e.hermegauss(5)
    grid = np.array(list(product(range(5), repeat=size)))
    root = np.linalg.cholesky(np.linalg.inv(curvature))
    sources = mode + nodes[grid] @ root.T
    terms = special.log_expit((2 * y - 1) * (centre + sources @ loading.T)).sum(axis=1)
    terms += (np.log(weights / weights.sum())[grid] + (nodes[grid] ** 2 - sources**2) / 2).sum(1)
    return special.logsumexp(terms) + np.log(np.diagonal(root)).sum()


WORKLOADS = {
    "W1": Workload(1_000, 20, 5),
    "W2": Workload(1_000, 50, 20),
    "W3": Workload(100_000, 10, 5),
    "W4": Workload(1_000, 50, 5, logistic=True),
}
W7 = Clustered(1_000, 20, 5)
