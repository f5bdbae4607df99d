"""Simulate each scenario of Zhang (2006), section 3.2, in NumPy and without the library.

Features are standard normal, there is no intercept, and the noise has variance 1. Whatever the
tasks share has a size of about 1 per coefficient.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import oracles
from numpy.random import Generator
from oracles import Factors, Potential

TASKS, ROWS = 400, 10
CLUSTERS, RANK = 3, 2
CONCENTRATION = 2.0
# Standard deviations: around a shared mean, in a cluster, off a subspace, and per unit of time.
TASK_SD, CLUSTER_SD, RESIDUAL_SD, DRIFT_SD = 0.5, 0.3, 0.2, 0.1


class Simulation(NamedTuple):
    """Rows, the true coefficients, their posterior mean under the true prior, and its structure."""

    x: np.ndarray
    y: np.ndarray
    coef: np.ndarray
    oracle: np.ndarray
    truth: dict[str, np.ndarray]

    @property
    def labels(self) -> np.ndarray:
        """The tasks' labels, in increasing order."""
        return self.truth.get("times", np.arange(len(self.coef)))


def noisy(rng: Generator, features: int) -> Simulation:
    covariance = TASK_SD**2 * _correlation(rng, features)
    return _mixture(rng, [1.0], rng.normal(size=(1, features)), [covariance])


def clusters(rng: Generator, features: int) -> Simulation:
    weights, means = [1 / CLUSTERS] * CLUSTERS, rng.normal(size=(CLUSTERS, features))
    return _mixture(rng, weights, means, [CLUSTER_SD**2 * np.eye(features)] * CLUSTERS)


def thesis_mixture(rng: Generator, features: int) -> Simulation:
    """Section 7.3.1, which sets its own sizes: 100 tasks, and 2 features of variance 2."""
    means = np.array([[2.0, 2.0], [2.0, -2.0], [-2.0, 2.0]])
    covariances = [np.array([[0.5, 0.4], [0.4, 0.5]]), np.eye(2) / 2, np.eye(2) / 2]
    return _mixture(rng, [0.5, 0.3, 0.2], means, covariances, tasks=100, feature_sd=np.sqrt(2))


def outliers(rng: Generator, features: int) -> Simulation:
    """One task in twenty lies ten times as far from the mean as the others."""
    means = np.tile(rng.normal(size=features), (2, 1))
    covariances = [(sd * CLUSTER_SD) ** 2 * np.eye(features) for sd in (1, 10)]
    return _mixture(rng, [0.95, 0.05], means, covariances)


def relevant_dimensions(rng: Generator, features: int) -> Simulation:
    relevant = _few(rng, features)
    simulation = _mixture(rng, [1.0], np.zeros((1, features)), [np.diag(relevant * 1.0)])
    return simulation._replace(truth={"relevant": relevant})


def subspace(rng: Generator, features: int) -> Simulation:
    return _normal_sources(rng, _dense_factors(rng, features))


def sparse_basis(rng: Generator, features: int) -> Simulation:
    used = np.column_stack([_few(rng, features) for _ in range(RANK)])
    basis = used * rng.choice([-1, 1], used.shape) * rng.uniform(0.5, 1.5, used.shape)
    return _normal_sources(rng, Factors(rng.normal(size=features), basis, RESIDUAL_SD))


def sparse_sources(rng: Generator, features: int) -> Simulation:
    return _laplace_sources(rng, _dense_factors(rng, features))


def shared_component(rng: Generator, features: int) -> Simulation:
    return _normal_sources(rng, Factors(rng.normal(size=features), TASK_SD * np.eye(features), 0))


def sparse_shared_component(rng: Generator, features: int) -> Simulation:
    base = rng.laplace(0, np.sqrt(0.5), features)
    return _laplace_sources(rng, Factors(base, TASK_SD * np.eye(features), 0))


def duplicated(rng: Generator, features: int) -> Simulation:
    return _repeated_sources(rng, Factors(np.zeros(features), np.eye(features), 0))


def duplicated_sources(rng: Generator, features: int) -> Simulation:
    return _repeated_sources(rng, _dense_factors(rng, features))


def evolving(rng: Generator, features: int) -> Simulation:
    drift = DRIFT_SD**2 * _correlation(rng, features)
    return _walking_sources(rng, Factors(np.zeros(features), np.eye(features), 0), drift)


def evolving_sources(rng: Generator, features: int) -> Simulation:
    return _walking_sources(rng, _dense_factors(rng, features), DRIFT_SD**2 * np.eye(RANK))


def _mixture(
    rng: Generator,
    weights: list[float],
    means: np.ndarray,
    covariances: list[np.ndarray],
    tasks: int = TASKS,
    feature_sd: float = 1.0,
) -> Simulation:
    labels = rng.choice(len(weights), tasks, p=weights)
    draws = [rng.multivariate_normal(*part, tasks) for part in zip(means, covariances, strict=True)]
    coef = np.array(draws)[labels, np.arange(tasks)]
    x, y = _observe(rng, coef, feature_sd)
    oracle = oracles.mixture(x, y, np.array(weights), means, np.array(covariances))
    return Simulation(x, y, coef, oracle, {"clusters": labels})


def _latent(
    rng: Generator,
    factors: Factors,
    sources: np.ndarray,
    infer: Callable[[Potential], np.ndarray],
    **truth: np.ndarray,
) -> Simulation:
    coef = rng.normal(factors.mean + sources @ factors.basis.T, factors.spread)
    x, y = _observe(rng, coef)
    oracle = factors.posterior_mean(x, y, infer(factors.potential(x, y)))
    return Simulation(x, y, coef, oracle, {"mean": factors.mean, "basis": factors.basis, **truth})


def _normal_sources(rng: Generator, factors: Factors) -> Simulation:
    sources = rng.normal(size=(TASKS, factors.basis.shape[1]))
    return _latent(rng, factors, sources, oracles.normal)


def _laplace_sources(rng: Generator, factors: Factors) -> Simulation:
    sources = rng.laplace(0, np.sqrt(0.5), (TASKS, factors.basis.shape[1]))
    return _latent(rng, factors, sources, lambda potential: oracles.laplace(potential, rng))


def _repeated_sources(rng: Generator, factors: Factors) -> Simulation:
    """Each task repeats an earlier one, or is new with probability α / (α + earlier tasks)."""
    labels = np.zeros(TASKS, dtype=int)
    for k in range(1, TASKS):
        is_new = rng.random() < CONCENTRATION / (CONCENTRATION + k)
        labels[k] = labels.max() + 1 if is_new else labels[rng.integers(k)]
    atoms = rng.normal(size=(labels.max() + 1, factors.basis.shape[1]))

    def infer(potential: Potential) -> np.ndarray:
        return oracles.dirichlet_process(potential, CONCENTRATION, labels, rng)

    return _latent(rng, factors, atoms[labels], infer, clusters=labels)


def _walking_sources(rng: Generator, factors: Factors, drift: np.ndarray) -> Simulation:
    """The gaps between tasks are exponential with mean 1."""
    gaps = np.r_[0, rng.exponential(size=TASKS - 1)]
    steps = np.sqrt(gaps)[:, None] * rng.multivariate_normal(np.zeros(len(drift)), drift, TASKS)
    sources, times = rng.normal(size=len(drift)) + steps.cumsum(axis=0), gaps.cumsum()

    def infer(potential: Potential) -> np.ndarray:
        return oracles.random_walk(potential, times, drift)

    return _latent(rng, factors, sources, infer, times=times, drift=drift)


def _observe(
    rng: Generator, coef: np.ndarray, feature_sd: float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    x = rng.normal(0, feature_sd, (len(coef), ROWS, coef.shape[1]))
    return x, rng.normal(np.einsum("knf,kf->kn", x, coef))


def _dense_factors(rng: Generator, features: int) -> Factors:
    basis = rng.normal(size=(features, RANK)) / np.sqrt(RANK)
    return Factors(rng.normal(size=features), basis, RESIDUAL_SD)


def _correlation(rng: Generator, features: int) -> np.ndarray:
    directions = rng.normal(size=(features, 2 * features))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return directions @ directions.T


def _few(rng: Generator, features: int) -> np.ndarray:
    """Mark a fifth of the features, and at least two."""
    return rng.permutation(features) < max(2, features // 5)
